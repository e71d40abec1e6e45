"""Finds the parts of a chat record from which the template produces no token."""

from collections.abc import Iterator
from typing import Any

from llm_ladder.chat.conversations import (
    REASONING_FIELDS,
    Conversation,
    InvalidRecordError,
    Message,
)
from llm_ladder.chat.templates import ChatTemplate, Options, dump_json

STANDARD_FIELDS = ("role", "content", "tool_calls", *REASONING_FIELDS)


class UnusedFieldFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self.is_rendered: dict[str, bool] = {}  # by field; the first record that has it decides

    def find_all(self, conversation: Conversation, history: list[Message], prompt: str) -> set[str]:
        """Describe each unused part. `prompt` is that of the conversation's last answer."""
        descriptions = {f"the column '{name}'" for name in conversation.unused_columns}
        turns = history[: conversation.answer_indices[-1] + 1]
        if len(turns) < len(history):
            descriptions.add("the turns after the last answer")
        descriptions.update(self.find_omitted_turns(conversation, history, prompt))
        fields = {key for turn in turns for key in turn if key not in STANDARD_FIELDS}
        for key in sorted(fields | conversation.options.keys()):
            if key not in self.is_rendered:
                self.is_rendered[key] = self.affects_rendering(key, turns, conversation.options)
            if not self.is_rendered[key]:
                descriptions.add(f"the field '{key}'")
        return descriptions

    def find_omitted_turns(
        self, conversation: Conversation, history: list[Message], prompt: str
    ) -> Iterator[str]:
        answer_indices = set(conversation.answer_indices)
        search_start = 0
        for index, message in enumerate(conversation.messages[: conversation.answer_indices[-1]]):
            if index in answer_indices:
                continue
            parts = {"text": history[index]["content"] or ""}
            if message["role"] == "assistant":
                reasoning, _, content = self.template.split_answer(message)
                parts = {"text": content, "reasoning": reasoning}
            for name, part in parts.items():
                offset = find_text(prompt, part.strip(), search_start)
                if offset < 0:
                    yield f"the {name} of some '{message['role']}' turns"
                search_start = max(search_start, offset)

    def affects_rendering(self, key: str, turns: list[Message], options: Options) -> bool:
        render = self.template.render
        reduced_turns = [remove_key(turn, key) for turn in turns]
        reduced_options = remove_key(options, key)
        try:
            prompt = render(turns[:-1], True, options)
            if prompt != render(reduced_turns[:-1], True, reduced_options):
                return True
            return render(turns, False, options) != render(reduced_turns, False, reduced_options)
        except InvalidRecordError:
            return True


def find_text(prompt: str, text: str, preferred_start: int) -> int:
    """Return the offset of `text` or of its JSON escape in `prompt`, or -1."""
    for start in (preferred_start, 0):  # Resuming the search keeps a long chat linear.
        for form in (text, dump_json(text)[1:-1]):
            if (offset := prompt.find(form, start)) >= 0:
                return offset
    return -1


def remove_key(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}
