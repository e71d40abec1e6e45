"""Reads the sources in the main process, and groups their records into tasks for the workers."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from llm_ladder.chat.conversations import create_missing_column_error
from llm_ladder.data.chunking import TextEncoder
from llm_ladder.data.columns import (
    MAX_RECORD_CHARACTERS,
    LocatedRecord,
    ReaderOptions,
    create_size_error,
)
from llm_ladder.data.counts import SKIPPED, UNUSED, RecordCounts
from llm_ladder.data.file_types import (
    RECORD_SUFFIXES,
    get_suffix,
    open_text,
    translate_read_errors,
)
from llm_ladder.data.schemas import RecordKind, Schema
from llm_ladder.data.sources import Source
from llm_ladder.data.verdicts import VerdictFilter
from llm_ladder.errors import UsageError

TASK_CHARACTERS = 2**20  # about half a second of work
MAX_TEXTS_PER_TASK = 16384
MAX_RECORDS_PER_TASK = 512  # of the other kinds


class Item(NamedTuple):
    kind: RecordKind
    location: str
    value: Any  # a record; for text, a document or a Chunk of one that exceeds a task
    size: int  # in characters


class Task(NamedTuple):
    source_index: int
    kind: RecordKind
    items: list[tuple[str, Any]]  # the location and the value of each Item


@dataclass
class TaskReader:
    schema: Schema
    verdict_filter: VerdictFilter
    text_encoder: TextEncoder
    quotes: str | None = None
    counts: RecordCounts = field(default_factory=RecordCounts)

    @property
    def options(self) -> ReaderOptions:
        return ReaderOptions(self.schema.text_column, self.schema.list_known_columns(), self.quotes)

    def read_tasks(self, sources: list[Source]) -> Iterator[Task]:
        """The tasks depend on the input alone, so any number of workers gives the same rows."""
        for source_index, source in enumerate(sources):
            for kind, items in groupby(self.read_items(source), lambda item: item.kind):
                max_items = MAX_TEXTS_PER_TASK if kind == RecordKind.TEXT else MAX_RECORDS_PER_TASK
                batch = []
                batch_size = 0
                for item in items:
                    batch.append((item.location, item.value))
                    batch_size += max(item.size, TASK_CHARACTERS // max_items)
                    if batch_size > 0.9 * TASK_CHARACTERS:
                        yield Task(source_index, kind, batch)
                        batch = []
                        batch_size = 0
                if batch:
                    yield Task(source_index, kind, batch)

    def read_items(self, source: Source) -> Iterator[Item]:
        self.skip_documents_beside_chats(source)
        kinds: set[RecordKind] = set()
        for table in source.read_tables(self.options):
            kind = None
            for location, record in table:
                if kind is None:
                    kind = self.schema.detect_kind(record, location)
                    kinds.add(kind)
                    if RecordKind.CHAT in kinds and len(kinds) > 1:
                        raise UsageError(
                            f"{source.name} has both chats and plain text, and {location} is the "
                            "first of the other kind. To train on both, name each as a source."
                        )
                yield from self.convert_record(kind, LocatedRecord(location, record))

    def skip_documents_beside_chats(self, source: Source) -> None:
        """In a directory of chats, Markdown files and scripts describe the data."""
        record_files = [file for file in source.files if get_suffix(file) in RECORD_SUFFIXES]
        documents = [
            file for file in source.files if get_suffix(file) not in (*RECORD_SUFFIXES, ".txt")
        ]
        if not (source.split and record_files and documents):
            return
        first_table = next(Source(source.name, record_files).read_tables(self.options))
        first = next(first_table, None)
        if first and self.schema.detect_kind(first.record, first.location) != RecordKind.TEXT:
            source.files = sorted(set(source.files) - set(documents))
            source.unread_files = sorted(source.unread_files + documents)

    def convert_record(self, kind: RecordKind, located_record: LocatedRecord) -> Iterator[Item]:
        location, record = located_record
        if condition := self.verdict_filter.find_drop_condition(record):
            self.counts.add_findings(SKIPPED, [f"with {condition}"], location)
            return
        used_columns = self.schema.list_used_columns(kind, record)
        self.verdict_filter.check_record(record, used_columns, location, kind == RecordKind.TEXT)
        if kind == RecordKind.TEXT:
            yield from self.convert_text(located_record)
            return
        size = len(repr(record))
        if size > MAX_RECORD_CHARACTERS:
            raise create_size_error(location)
        yield Item(kind, location, record, size)

    def convert_text(self, located_record: LocatedRecord) -> Iterator[Item]:
        location, record = located_record
        column = self.schema.text_column
        if column not in record:
            raise create_missing_column_error(column, record, location)
        if len(record) > 1:
            unused = [f"the column '{name}'" for name in record if name and name != column]
            self.counts.add_findings(UNUSED, unused, location)
        cell = "" if record[column] is None else record[column]
        if isinstance(cell, Path):
            with translate_read_errors(cell), open_text(cell) as file:
                for chunk in self.text_encoder.split_document(file, location):
                    yield Item(RecordKind.TEXT, location, chunk, len(chunk.text))
            return
        if not isinstance(cell, str):
            raise UsageError(
                f"{location}: '{column}' is {cell!r:.40}, which is not text. Name a column of "
                "text with --text-column."
            )
        if len(cell) > MAX_RECORD_CHARACTERS:
            raise create_size_error(location)
        check_unicode(cell, location)
        if len(cell) <= TASK_CHARACTERS:
            yield Item(RecordKind.TEXT, location, cell, len(cell))
            return
        for chunk in self.text_encoder.split_document(io.StringIO(cell), location):
            yield Item(RecordKind.TEXT, location, chunk, len(chunk.text))


def check_unicode(text: str, location: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{location}: invalid Unicode ({text[error.start]!a} is half of a surrogate pair, as "
            "of a truncated emoji)."
        ) from None
