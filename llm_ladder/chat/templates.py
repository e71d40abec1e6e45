"""Renders an answer's prompt with a chat template, and the text that the model must then generate.

Templates are written for prompts, so many omit a part of an answer. Nothing here is specific to a
family: probes show what a template does, and placeholders show where each part of an answer goes.
"""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from llm_ladder.chat.conversations import (
    REASONING_FIELD,
    REASONING_FIELDS,
    InvalidRecordError,
    Message,
)

type Options = dict[str, Any]

# For a model without a template. The prompt ends at the colon, since a space joins the next word.
PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] | trim }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
THINKING_OPTIONS = ("enable_thinking", "thinking")  # the variables that enable reasoning

# Placeholders, which replace the user's text while a template is rendered.
QUESTION_MARKER = "zqquestionqz"
REASONING_MARKER = "zqreasoningqz"
CONTENT_MARKER = "zqcontentqz"
CALL_MARKER = "zqcall{}qz"

PROBE_QUESTION: Message = {"role": "user", "content": QUESTION_MARKER}
PROBE_ANSWER: Message = {"role": "assistant", "content": CONTENT_MARKER}
PROBE_CALL_ID = "a" * 9  # Mistral's templates reject any other length.
PROBE_FUNCTION = {"name": CALL_MARKER.format(0), "arguments": {"key": REASONING_MARKER}}
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": PROBE_CALL_ID, "type": "function", "function": PROBE_FUNCTION}],
}
PROBE_SCHEMA = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
PROBE_TOOL = {"type": "function", "function": PROBE_SCHEMA}


class Exchange(NamedTuple):
    prompt: str
    answer: str  # including its stop token
    remark: str | None = None  # for the report, if the answer is not in the template's own form


class AnswerParts(NamedTuple):
    reasoning: str
    think_block: str  # with the author's white space, and REASONING_MARKER for the reasoning
    content: str


class ToolCallFormat(NamedTuple):
    arguments_as_json: bool
    empty_content: str | None  # the content of a message that has only tool calls


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template()
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self.reserved_options = {"messages", *parameters} - {"tools", "documents"}
        # Each probe below depends on the results of those before it.
        self.needs_content_parts = False
        self.needs_content_parts = QUESTION_MARKER not in self.render_probe(PROBE_ANSWER)
        if CONTENT_MARKER not in self.render([PROBE_QUESTION, PROBE_ANSWER], False, {}):
            raise InvalidRecordError("it omits the answer")
        self.reasoning_field = self.find_reasoning_field()
        self.opening_tag, self.closing_tag = self.find_think_tags()
        opening = re.escape(self.opening_tag)
        closing = re.escape(self.closing_tag)
        self.leading_empty_block = re.compile(rf"\A\s*({opening})?\s*{closing}\s*")
        self.trailing_tags = re.compile(rf"({opening}\s*)?({closing}\s*)?\Z")
        self.tool_call_format: ToolCallFormat | None = None
        self.detect_tool_call_format()
        # The tokens at which an answer ends, and those to append if the template writes none.
        self.stop_tokens: list[str] = [tokenizer.eos_token]
        self.answer_stop_token: str = tokenizer.eos_token
        self.call_stop_token: str = tokenizer.eos_token

    def render(self, messages: list[Message], add_generation_prompt: bool, options: Options) -> str:
        # A record's options are template variables. They must not become arguments of the call.
        variables = {
            name: value for name, value in options.items() if name not in self.reserved_options
        }
        if self.needs_content_parts:
            messages = list(map(wrap_content_in_parts, messages))
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
            )
        except Exception as error:  # A template is a program, and can raise any exception.
            raise InvalidRecordError(f"refused by the chat template: {error!s:.120}") from None

    def render_probe(self, *turns: Message) -> str:
        """Render PROBE_QUESTION and `turns`. Returns "" if the template rejects them."""
        # A tokenizer with several templates selects the one for calls only if it is given tools.
        has_several_templates = isinstance(self.tokenizer.chat_template, dict)
        needs_tools = has_several_templates and "tool_calls" in turns[0]
        options = {"tools": [PROBE_TOOL]} if needs_tools else {}
        with suppress(InvalidRecordError):
            return self.render([PROBE_QUESTION, *turns], False, options)
        return ""

    def find_reasoning_field(self) -> str | None:
        for name in REASONING_FIELDS:
            if REASONING_MARKER in self.render_probe(PROBE_ANSWER | {name: REASONING_MARKER}):
                return name
        return None

    def find_think_tags(self) -> tuple[str, str]:
        if self.reasoning_field:
            text = self.render_probe(PROBE_ANSWER | {self.reasoning_field: REASONING_MARKER})
            before, _, after = text.partition(REASONING_MARKER)
            opening_match = re.search(r"[<\[][^<\[]*\Z", before)
            closing_tag = after.partition(CONTENT_MARKER)[0].strip()
            if opening_match and closing_tag and QUESTION_MARKER not in opening_match[0]:
                return opening_match[0].strip(), closing_tag
        names = re.findall(r"</([\w:]*(?:think|thought|reason)\w*)>", self.source)
        name = names[0] if names and "think" not in names else "think"
        return f"<{name}>", f"</{name}>"

    def detect_tool_call_format(self) -> None:
        """Set `tool_call_format` to the first format that the template renders, or to None."""
        for arguments_as_json in (False, True):
            for empty_content in ("", None):
                self.tool_call_format = ToolCallFormat(arguments_as_json, empty_content)
                text = self.render_probe(self.adapt_message(PROBE_CALL))
                has_call = CALL_MARKER.format(0) in text and REASONING_MARKER in text
                # A dict's repr in the output means that the template expected JSON text.
                if has_call and "{'key'" not in text:
                    return
        self.tool_call_format = None

    def split_answer(self, answer: Message) -> AnswerParts:
        """Take an answer's reasoning from its field, or from a think block in its content."""
        content = answer["content"]
        field_text = answer.get(REASONING_FIELD, "")
        for opening_tag, closing_tag in (
            ("<think>", "</think>"),
            (self.opening_tag, self.closing_tag),
        ):
            inner_text, is_closed, tail = content.partition(closing_tag)
            is_opened = inner_text.lstrip().startswith(opening_tag)
            # If the prompt opens the block, the model generates only the closing tag.
            is_opened_by_prompt = opening_tag not in inner_text and closing_tag in self.source
            if not is_closed or not (is_opened or is_opened_by_prompt):
                continue
            if is_opened:
                inner_text = inner_text.lstrip().removeprefix(opening_tag)
            content = tail.lstrip("\n")
            separator = tail[: len(tail) - len(content)]
            reasoning = "\n\n".join(dict.fromkeys(filter(None, [field_text, inner_text.strip()])))
            masked_text = mask_text(inner_text, REASONING_MARKER)
            if field_text and not inner_text.strip():
                masked_text += REASONING_MARKER
            think_block = self.opening_tag + masked_text + self.closing_tag + separator
            return AnswerParts(reasoning, think_block, content)
        think_block = f"{self.opening_tag}\n{REASONING_MARKER}\n{self.closing_tag}\n\n"
        return AnswerParts(field_text, think_block if field_text else "", content)

    def adapt_message(self, message: Message) -> Message:
        """Return a copy of `message` in the schema that this template reads."""
        message = dict(message)
        if message["role"] == "developer" and "developer" not in self.source:
            message["role"] = "system"
        if message["role"] == "assistant" and self.reasoning_field:
            parts = self.split_answer(message)
            message["content"] = parts.content
            message.pop(REASONING_FIELD, None)
            if parts.reasoning:
                message[self.reasoning_field] = parts.reasoning
        if message.get("tool_calls") and self.tool_call_format:
            message["content"] = message["content"] or self.tool_call_format.empty_content
            if self.tool_call_format.arguments_as_json:
                message["tool_calls"] = [
                    map_function_field(call, "arguments", dump_json)
                    for call in message["tool_calls"]
                ]
        elif calls := message.pop("tool_calls", None):
            texts = [f"<tool_call>\n{dump_json(call['function'])}\n</tool_call>" for call in calls]
            message["content"] = "\n".join(filter(None, [message["content"], *texts]))
        return message

    def opens_think_block(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening_tag)

    def closes_think_block(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing_tag)

    def render_exchange(
        self, history: list[Message], answer: Message, options: Options
    ) -> Exchange:
        """Return the inference prompt of the adapted `history`, and each part of `answer` once."""
        reasoning, think_block, content = self.split_answer(answer)
        if content.lstrip().startswith(self.opening_tag) and self.closing_tag not in content:
            raise InvalidRecordError("with a think block that never closes")
        prompt = self.render(history, True, options)
        remark = None
        if reasoning and self.closes_think_block(prompt):
            prompt, options, remark = self.enable_thinking(history, prompt, options)

        calls = answer.get("tool_calls", [])
        call_markers = [CALL_MARKER.format(index) for index in range(len(calls))]
        turn = answer | {REASONING_FIELD: REASONING_MARKER} if reasoning else dict(answer)
        if calls:
            turn["tool_calls"] = [
                map_function_field(call, "name", f"{{}}{marker}".format)
                for call, marker in zip(calls, call_markers, strict=True)
            ]
            if not self.tool_call_format:
                remark = remark or "with tool calls written as text, as the template has no form"

        def render_with_content(content: str) -> str:
            nonlocal remark
            text = self.render_turn(history, prompt, turn | {"content": content}, options)
            markers = [marker for marker in (REASONING_MARKER, CONTENT_MARKER) if marker in content]
            if calls and not all(marker in text for marker in markers + call_markers):
                remark = remark or "with words before a tool call, which the template omits"
                text = content + self.render_turn(history, prompt, turn | {"content": ""}, options)
            return text

        masked_content = mask_text(content, CONTENT_MARKER)
        text = render_with_content(masked_content)
        omits_reasoning = bool(reasoning) and REASONING_MARKER not in text
        omits_empty_block = not reasoning and bool(think_block) and not self.reasoning_field
        if omits_reasoning or omits_empty_block:
            # Insert the think block where the content begins, so that the template cannot strip it.
            turn.pop(REASONING_FIELD, None)
            text = render_with_content(REASONING_MARKER + masked_content)
            text = self.leading_empty_block.sub("", text)
            text = text.replace(REASONING_MARKER, think_block, 1)
        text = self.balance_think_tags(prompt, text)
        text = self.end_with_stop_token(text, bool(calls))

        parts = {REASONING_MARKER: reasoning, CONTENT_MARKER: content.strip()}
        required_markers = [marker for marker, part in parts.items() if part] + call_markers
        if not all(marker in text for marker in required_markers):
            raise InvalidRecordError("with an answer of which the chat template omits a part")
        parts |= dict.fromkeys(call_markers, "")
        text = re.sub("|".join(parts), lambda match: parts[match[0]], text)
        return Exchange(prompt, text, remark)

    def enable_thinking(
        self, history: list[Message], prompt: str, options: Options
    ) -> tuple[str, Options, str]:
        """Return a prompt that does not close the think block, with its options and a remark."""
        for name in THINKING_OPTIONS:
            new_options = {name: True} | options
            new_prompt = self.render(history, True, new_options)
            if not self.closes_think_block(new_prompt):
                remark = f"with reasoning, for which a server must be sent {name}=true"
                return new_prompt, new_options, remark
        remark = "with reasoning after the empty think block that the template always writes"
        return prompt, options, remark

    def render_turn(
        self, history: list[Message], prompt: str, turn: Message, options: Options
    ) -> str:
        """Return the template's text for `turn`, from where generation begins."""
        turn = self.adapt_message(turn)
        text = self.render([*history, turn], False, options)
        if text.startswith(prompt):
            return text[len(prompt) :]
        # Either the template rewrote the history, or the prompt ends in think tags that the
        # complete turn lacks. With PROBE_QUESTION as the history, only the latter can happen.
        header = self.render([PROBE_QUESTION], True, options).rpartition(QUESTION_MARKER)[2]
        header = self.trailing_tags.sub("", header)
        text = self.render([PROBE_QUESTION, turn], False, options).rpartition(QUESTION_MARKER)[2]
        prefix_length = len(get_common_prefix(header, text))
        if header[prefix_length:].strip() and "tool_calls" not in turn:  # The headers differ too.
            first_parts = (self.opening_tag, REASONING_MARKER, CONTENT_MARKER)
            offsets = [text.find(part) for part in first_parts if part in text]
            return text[min(offsets, default=prefix_length) :]
        return text[prefix_length:]

    def balance_think_tags(self, prompt: str, text: str) -> str:
        """Adjust `text` so that `prompt + text` has well-formed think blocks."""
        if self.closes_think_block(prompt):
            return self.leading_empty_block.sub("", text)
        if not self.opens_think_block(prompt):
            return text
        separator = prompt[len(prompt.rstrip()) :]
        if text.lstrip().startswith(self.opening_tag):
            return text.lstrip().removeprefix(self.opening_tag).removeprefix(separator)
        if self.closing_tag in text:
            return text
        return separator + self.closing_tag + 2 * separator + text

    def end_with_stop_token(self, text: str, has_tool_calls: bool) -> str:
        """Truncate `text` after its first stop token, or append one if it has none."""
        if match := re.search("|".join(map(re.escape, self.stop_tokens)), text):
            return text[: match.end()]
        return text + (self.call_stop_token if has_tool_calls else self.answer_stop_token)

    def split_generated_text(self, prompt: str, text: str) -> tuple[str, str]:
        """Return the reasoning and the answer in a model's output, without the template's tags."""
        before, opening_tag, after = text.partition(self.opening_tag)
        if self.closing_tag in text:
            reasoning, _, answer = text.partition(self.closing_tag)
            inner_text = reasoning.partition(self.opening_tag)[2]
            return inner_text or reasoning.replace(opening_tag, ""), answer
        if self.opens_think_block(prompt):  # Generation stopped inside the think block.
            return text, ""
        header = self.find_answer_header()
        if header and text.lstrip().startswith(header):
            return "", text.lstrip().removeprefix(header)
        if opening_tag and (header or not before.strip()):
            return after, ""
        return "", text

    def find_answer_header(self) -> str:
        """Return what the model generates before a plain answer, such as a channel's name."""
        prompt = self.render([PROBE_QUESTION], True, {}).rpartition(QUESTION_MARKER)[2]
        prompt = self.trailing_tags.sub("", prompt)
        turn = self.render_probe(PROBE_ANSWER).rpartition(QUESTION_MARKER)[2]
        turn_start = turn.partition(CONTENT_MARKER)[0]
        return turn_start.removeprefix(get_common_prefix(prompt, turn_start)).strip()


def wrap_content_in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def get_common_prefix(first: str, second: str) -> str:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return first[:index]
    return first[: len(second)]


def mask_text(text: str, marker: str) -> str:
    """Replace `text` by `marker`, keeping the surrounding white space for the template to trim."""
    return text.replace(text.strip(), marker, 1) if text.strip() else text


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def map_function_field(
    call: dict[str, Any], key: str, transform: Callable[[Any], Any]
) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {key: transform(function[key])}}
