"""Reads JSON Lines, JSON arrays and wrapped arrays, holding one record in memory at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from llm_ladder.data.columns import (
    MAX_RECORD_CHARACTERS,
    LocatedRecord,
    ReaderOptions,
    check_unique_names,
    create_size_error,
    normalize_keys,
)
from llm_ladder.errors import UsageError

READ_CHARACTERS = 2**20
MAX_LITERAL_CHARACTERS = 16  # A buffer that ends in `fals` or `\ud83d\ud` fails this far back.
NON_SPACE = re.compile(r"\S")
SIZE_REMEDY = "A .json file that is one object counts as one record: convert it to JSON Lines."


class JsonStream:
    """Decodes consecutive JSON values from a file, and tracks the line number."""

    def __init__(self, file: TextIO, label: str, options: ReaderOptions) -> None:
        self.file = file
        self.label = label
        self.options = options
        self.decoder = json.JSONDecoder(object_pairs_hook=self.create_object)
        self.buffer = ""
        self.offset = 0
        self.line_number = 1  # at `offset`
        self.discarded_columns = 0  # of the buffer's first line

    @property
    def location(self) -> str:
        return f"{self.label}, line {self.line_number}"

    def create_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):  # json would keep only the last value of a key.
            check_unique_names([key for key, _ in pairs], self.location, self.options)
        return result

    def advance(self, new_offset: int) -> None:
        self.line_number += self.buffer.count("\n", self.offset, new_offset)
        self.offset = new_offset

    def get_column(self, offset: int) -> int:
        line_start = self.buffer.rfind("\n", 0, offset) + 1
        return offset - line_start + (0 if line_start else self.discarded_columns)

    def read_more(self) -> bool:
        """Discard the consumed text, and double the rest. Returns False at the end of the file."""
        pending_text = self.buffer[self.offset :]
        if len(pending_text) > MAX_RECORD_CHARACTERS:
            raise create_size_error(self.location, SIZE_REMEDY)
        size = max(len(pending_text), READ_CHARACTERS)
        new_text = self.file.read(min(size, MAX_RECORD_CHARACTERS + 1 - len(pending_text)))
        if new_text:
            self.discarded_columns = self.get_column(self.offset)
            self.buffer = pending_text + new_text
            self.offset = 0
        return bool(new_text)

    def peek(self) -> str:
        """Skip white space, and return the next character, or "" at the end of the file."""
        while not (match := NON_SPACE.search(self.buffer, self.offset)):
            self.advance(len(self.buffer))
            if not self.read_more():
                return ""
        self.advance(match.start())
        return match[0]

    def accept(self, character: str) -> bool:
        """Consume `character` if it comes next."""
        if self.peek() != character:
            return False
        self.offset += 1
        return True

    def decode_value(self) -> tuple[str, Any]:
        """Return the location of the next value, and the value."""
        self.peek()
        location = self.location
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.offset)
            except json.JSONDecodeError as error:
                is_near_end = error.pos >= len(self.buffer) - MAX_LITERAL_CHARACTERS
                may_be_incomplete = is_near_end or error.msg.startswith("Unterminated string")
                if not (may_be_incomplete and self.read_more()):
                    raise self.create_syntax_error(error.msg, error.pos) from None
            except (RecursionError, ValueError) as error:  # deep nesting, or a huge integer
                raise UsageError(f"{location}: invalid JSON ({error!s:.80}).") from None
            else:
                self.advance(end)
                return location, value

    def create_syntax_error(self, message: str, offset: int) -> UsageError:
        offset = max(min(offset, len(self.buffer.rstrip())), self.offset)
        line_number = self.line_number + self.buffer.count("\n", self.offset, offset)
        cause = re.sub(r"( starting)? at$", "", message[0].lower() + message[1:])
        cause += f" at column {self.get_column(offset) + 1}"
        if line_number != self.line_number:
            cause += f", in the value that begins on line {self.line_number}"
        return UsageError(f"{self.label}, line {line_number}: invalid JSON ({cause}).")

    def decode_array_elements(self) -> Iterator[tuple[str, Any]]:
        """Decode the elements of an array whose opening bracket has been consumed."""
        row_number = 0
        while not self.accept("]"):
            if row_number and not self.accept(","):
                raise self.create_syntax_error("expecting ',' or ']'", self.offset)
            row_number += 1
            location, value = self.decode_value()
            yield f"{location} (row {row_number})", value


def read_json_file(file: TextIO, label: str, options: ReaderOptions) -> Iterator[LocatedRecord]:
    stream = JsonStream(file, label, options)
    while stream.peek():
        if stream.accept("["):
            values = stream.decode_array_elements()
        else:
            values = unwrap_records(*stream.decode_value(), options)
        for location, value in values:
            if not isinstance(value, dict):
                raise UsageError(f"{location}: {value!r:.40} is not a JSON object.")
            record = normalize_keys(value)
            if len(record) < len(value):
                check_unique_names(list(value), location, options)
            yield LocatedRecord(location, record)


def unwrap_records(location: str, value: Any, options: ReaderOptions) -> Iterator[tuple[str, Any]]:
    """Yield the records of a wrapper such as {"version": 1, "data": [...]}, or else `value`."""

    def is_record(candidate: Any) -> bool:
        return isinstance(candidate, dict) and not options.known_columns.isdisjoint(
            normalize_keys(candidate)
        )

    if not isinstance(value, dict) or is_record(value):
        yield location, value
        return
    keys = [
        key for key, item in value.items() if isinstance(item, list) and item and is_record(item[0])
    ]
    if len(keys) != 1:
        yield location, value
        return
    for row_number, record in enumerate(value[keys[0]], 1):
        yield f"{location} (row {row_number} of '{keys[0]}')", record
