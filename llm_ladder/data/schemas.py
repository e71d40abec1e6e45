"""Decides by its columns whether a table holds text, chats, preference pairs or token ids."""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from pathlib import Path

from llm_ladder.chat.conversations import MESSAGE_COLUMNS, PAIR_COLUMNS, ChatColumns
from llm_ladder.data.columns import Record
from llm_ladder.data.pairs import ANSWER_COLUMNS, find_prompt_column, is_plain_pair


class RecordKind(Enum):
    """Each kind has an encoder in encoders.py, and a packer in packing.py."""

    TEXT = auto()
    CHAT = auto()
    TOKENIZED = auto()
    PLAIN_PAIR = auto()
    CHAT_PAIR = auto()

    @property
    def is_pair(self) -> bool:
        return self in (RecordKind.PLAIN_PAIR, RecordKind.CHAT_PAIR)


@dataclass(frozen=True)
class Schema:
    """The column flags, in lower case."""

    chat_columns: ChatColumns = ChatColumns()
    named_text_column: str | None = None  # If it is set, every source is text.
    reads_pairs: bool = False  # --pairs

    @property
    def text_column(self) -> str:
        return self.named_text_column or "text"

    def list_known_columns(self) -> frozenset[str]:
        if self.named_text_column:
            return frozenset([self.named_text_column, "input_ids"])
        default_names = chain(MESSAGE_COLUMNS, ANSWER_COLUMNS, *PAIR_COLUMNS)
        chat_names = chain(*self.chat_columns.list_candidates())
        return frozenset([*default_names, *chat_names, "text", "input_ids"])

    def detect_kind(self, record: Record, location: str) -> RecordKind:
        """Return the kind of the table whose first record this is."""
        if isinstance(record.get(self.text_column), Path):
            return RecordKind.TEXT
        has_text = self.text_column in record
        has_token_ids = "input_ids" in record
        if self.named_text_column:
            return RecordKind.TOKENIZED if has_token_ids and not has_text else RecordKind.TEXT
        if self.reads_pairs or self.has_only_pair(record):
            is_plain = is_plain_pair(record, self.chat_columns.prompt)
            return RecordKind.PLAIN_PAIR if is_plain else RecordKind.CHAT_PAIR
        if self.chat_columns != ChatColumns() or self.chat_columns.find_columns(record):
            return RecordKind.CHAT
        # Beside its text, input_ids may be another tokenizer's. It matters only if it has labels.
        if has_token_ids and (not has_text or "labels" in record):
            return RecordKind.TOKENIZED
        return RecordKind.TEXT if has_text else RecordKind.CHAT

    def has_only_pair(self, record: Record) -> bool:
        """A record that is also a chat, such as one with `messages`, needs --pairs."""
        columns = self.chat_columns
        is_chat = columns.messages or columns.completion or columns.find_columns(record)
        return record.keys() >= set(ANSWER_COLUMNS) and not is_chat

    def list_used_columns(self, kind: RecordKind, record: Record) -> tuple[str, ...]:
        if kind.is_pair:  # A column such as score_rejected rates an answer, not the record.
            names = [name for name in record if any(word in name for word in ANSWER_COLUMNS)]
            return (*names, find_prompt_column(record, self.chat_columns.prompt) or "prompt")
        if kind == RecordKind.CHAT:
            return self.chat_columns.find_columns(record) or ()
        return (self.text_column,) if kind == RecordKind.TEXT else ("input_ids", "labels")
