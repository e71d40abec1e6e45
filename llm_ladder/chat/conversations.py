"""Converts a record in any of the common chat schemas to OpenAI-style messages."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm_ladder.data.columns import Record, normalize_keys
from llm_ladder.errors import UsageError, translate_errors

type Message = dict[str, Any]

REASONING_FIELD = "reasoning_content"  # where a parsed message keeps its reasoning
REASONING_FIELDS = (REASONING_FIELD, "thinking", "reasoning")
TEXT_PART_TYPES = ("text", "input_text", "output_text", "refusal", *REASONING_FIELDS)
MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
)
ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
SCHEMA_ERRORS = (ValueError, TypeError, KeyError, AttributeError)


class InvalidRecordError(Exception):
    """The record is skipped. The report counts skipped records by this exception's message."""


class Conversation(NamedTuple):
    messages: list[Message]
    answer_indices: list[int]  # of the messages to train on
    options: dict[str, Any]  # the template's other variables, such as tools
    unused_columns: list[str]


@dataclass(frozen=True)
class ChatColumns:
    """The values of --messages-column, --prompt-column and --completion-column, in lower case."""

    messages: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def list_candidates(self) -> list[tuple[str, ...]]:
        """Return each column of messages, and each pair of columns, that a record may have."""
        if self.prompt or self.completion:
            return [
                (self.prompt or prompt, self.completion or completion)
                for prompt, completion in PAIR_COLUMNS
            ]
        if self.messages and self.messages != "messages":
            return [(self.messages,)]
        return [*((name,) for name in MESSAGE_COLUMNS), *PAIR_COLUMNS]

    def find_columns(self, record: Record) -> tuple[str, ...] | None:
        """Return the first candidate that `record` has, preferring one with a non-empty answer."""
        present = [names for names in self.list_candidates() if record.keys() >= set(names)]
        non_empty = [names for names in present if record[names[-1]] not in (None, "")]
        return next(iter(non_empty + present), None)


def create_missing_column_error(name: str, record: Record, location: str) -> UsageError:
    return UsageError(
        f"{location}: there is no column '{name}'. The columns are {list(record)!r:.300}: name two "
        "with --prompt-column and --completion-column, or one with --messages-column or "
        "--text-column."
    )


def parse_conversation(record: Record, columns: ChatColumns, location: str) -> Conversation:
    names = columns.find_columns(record)
    if not names:
        expected_names = columns.list_candidates()[-len(PAIR_COLUMNS) :][0]
        missing_name = next(name for name in expected_names if name not in record)
        raise create_missing_column_error(missing_name, record, location)
    # Each step below removes the columns that it uses.
    remaining = {name: cell for name, cell in record.items() if cell not in (None, "", [], {})}
    messages = pop_messages(remaining, names, location)
    if "system" in remaining and not (messages and messages[0]["role"] in ("system", "developer")):
        content = convert_to_text(remaining.pop("system"), location)
        messages.insert(0, {"role": "system", "content": content})
    reasoning_columns = [name for name in REASONING_FIELDS if name in remaining]
    ends_with_answer = bool(messages) and messages[-1]["role"] == "assistant"
    if reasoning_columns and ends_with_answer and REASONING_FIELD not in messages[-1]:
        reasoning = remaining.pop(reasoning_columns[0])
        messages[-1][REASONING_FIELD] = convert_to_text(reasoning, location)
    answer_indices = pop_answer_indices(messages, location)
    options = pop_template_options(remaining, location)
    return Conversation(messages, answer_indices, options, list(remaining))


def pop_messages(remaining: Record, names: tuple[str, ...], location: str) -> list[Message]:
    remedy = 'Give each turn the form {"role": ..., "content": ...}.'
    with translate_errors(f"{location}: '{names[-1]}' is malformed", remedy, SCHEMA_ERRORS):
        if len(names) == 1:
            turns = parse_turns(remaining.pop(names[0], None))
        else:
            turns = pop_pair(remaining, names[0], names[1], location)
        messages = [parse_message(turn, location) for turn in turns]
    return [
        message for message in messages if message["role"] != "system" or message["content"].strip()
    ]


def pop_answer_indices(messages: list[Message], location: str) -> list[int]:
    """Remove each message's `weight`, and return the indices of the messages to train on."""
    answer_indices = []
    for index, message in enumerate(messages):
        weight = message.pop("weight", 1)
        if weight not in (0, 1):
            raise UsageError(f"{location}: a turn has weight {weight!r:.40}. Use 0 or 1.")
        if message["role"] == "assistant" and weight and index > 0:
            answer_indices.append(index)
    return answer_indices


def parse_json_cell(cell: Any) -> Any:
    """Parse a list or an object that a table stores as JSON text."""
    return json.loads(cell) if isinstance(cell, str) else cell


def parse_turns(cell: Any) -> list[Message]:
    turns = parse_json_cell(cell) or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError("it is not a list of turns")
    return turns


def pop_pair(
    remaining: Record, prompt_column: str, answer_column: str, location: str
) -> list[Message]:
    """Return the turns of a prompt and its answer. Only the answer's turns are trained on."""
    prompt = remaining.pop(prompt_column, None)
    answer = remaining.pop(answer_column, None)
    if prompt_column == "instruction":  # Alpaca and Dolly store the task's input separately.
        inputs = [remaining.pop(name) for name in ("input", "context") if name in remaining]
        if inputs:
            parts = [part for part in (prompt, *inputs) if part is not None]
            prompt = "\n\n".join(convert_to_text(part, location) for part in parts)
    prompt_turns = [turn | {"weight": 0} for turn in convert_to_turns(prompt, "user")]
    return prompt_turns + convert_to_turns(answer, "assistant")


def convert_to_turns(cell: Any, role: str) -> list[Message]:
    """A cell of a pair is the content of one turn or, as in TRL, a list of turns."""
    if isinstance(cell, list) and all("role" in turn or "from" in turn for turn in cell):
        return cell
    return [{"role": role, "content": cell}]


def parse_message(turn: Message, location: str) -> Message:
    fields = {
        key: value for key, value in normalize_keys(turn).items() if value not in (None, "", [])
    }
    role_name = fields.pop("role", None) or fields.pop("from", None)
    if not role_name:
        raise ValueError("a turn has no role")
    role_name = role_name.strip().lower()
    if role_name not in ROLES:
        raise UsageError(
            f"{location}: a turn has the role '{role_name}'. Use system, user, assistant or tool."
        )
    role = ROLES[role_name]
    content = fields.pop("content" if "content" in fields else "value", None)
    reasoning_parts = []
    if role == "assistant":
        reasoning_parts = [fields.pop(key) for key in REASONING_FIELDS if key in fields]
    tool_calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role_name == "function_call":  # ShareGPT stores the call as the turn's content.
        tool_calls = content
        content = None
    if is_part_list(content):
        reasoning_parts += [get_part_text(part) for part in content if is_reasoning_part(part)]
        content = "".join(get_part_text(part) for part in content if not is_reasoning_part(part))
    elif role == "tool" and content is not None and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False)

    refusal = fields.pop("refusal", None)
    content = convert_to_text(content, location) + convert_to_text(refusal, location)
    message = {"role": role, "content": content} | fields
    reasoning_texts = [convert_to_text(part, location).strip() for part in reasoning_parts]
    if reasoning := "\n\n".join(dict.fromkeys(reasoning_texts)):
        message[REASONING_FIELD] = reasoning
    if tool_calls := parse_json_cell(tool_calls):
        message["tool_calls"] = [parse_tool_call(call) for call in wrap_in_list(tool_calls)]
    return message


def wrap_in_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_part_list(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    )


def is_reasoning_part(part: dict[str, Any]) -> bool:
    return part["type"] in REASONING_FIELDS


def get_part_text(part: dict[str, Any]) -> str:
    if part["type"] not in TEXT_PART_TYPES:
        raise InvalidRecordError(f"with a part that is not text ({part['type']!s:.20})")
    return part["text" if "text" in part else part["type"]]


def convert_to_text(cell: Any, location: str) -> str:
    if type(cell) not in (str, int, type(None)):  # 1.50 and true have no unique spelling.
        raise UsageError(f"{location}: {cell!r:.40} is not text. Quote it.")
    return "" if cell is None else str(cell)


def parse_tool_call(call: dict[str, Any]) -> dict[str, Any]:
    """Servers pass a template the arguments as an object, though OpenAI's API sends JSON text."""
    function = dict(call.get("function", call))
    envelope = call if "function" in call else {}
    if not envelope and "id" in function:
        envelope = {"id": function.pop("id")}
    parameters = function.pop("parameters", None)
    try:
        arguments = parse_json_cell(function.pop("arguments", parameters) or {})
    except ValueError:
        raise InvalidRecordError("with a tool call whose arguments are not JSON") from None
    function |= {"name": str(function["name"]), "arguments": arguments}
    return {"type": "function"} | envelope | {"function": function}


def pop_template_options(remaining: Record, location: str) -> dict[str, Any]:
    """Remove and return the columns that are variables of the chat template."""
    options: dict[str, Any] = {}
    context = f"{location}: 'tools' or 'chat_template_kwargs' is malformed"
    with translate_errors(context, "Write it as JSON.", SCHEMA_ERRORS):
        options |= parse_json_cell(remaining.pop("chat_template_kwargs", {}))
        cell = remaining.pop("tools", None) or remaining.pop("functions", None)
        if tools := parse_json_cell(cell):
            options["tools"] = [parse_tool(tool) for tool in wrap_in_list(tools)]
    return options


def parse_tool(cell: Any) -> dict[str, Any]:
    tool = dict(parse_json_cell(cell))
    return tool if "type" in tool else {"type": "function", "function": tool}
