"""Reads a file or a dataset of any supported type as records with normalized column names."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from llm_ladder.data.columns import (
    LocatedRecord,
    ReaderOptions,
    Record,
    check_unique_names,
    normalize_keys,
)
from llm_ladder.data.file_types import (
    ARROW_SUFFIXES,
    JSON_SUFFIXES,
    SPREADSHEET_SUFFIXES,
    get_suffix,
    open_text,
    translate_read_errors,
)
from llm_ladder.data.json_files import read_json_file
from llm_ladder.data.spreadsheets import read_spreadsheet

ARROW_FILE_MAGIC = b"ARROW1"


def read_file(path: Path, label: str, options: ReaderOptions) -> Iterator[LocatedRecord]:
    """Yield the file's records. A text file is one record, with the path in place of its text."""
    suffix = get_suffix(path)
    with translate_read_errors(path):
        if suffix in ARROW_SUFFIXES:
            rows = (row for batch in read_batches(path) for row in batch.to_pylist())
            yield from read_table(rows, label, options)
        elif suffix in SPREADSHEET_SUFFIXES:
            yield from read_spreadsheet(path, label, options)
        elif suffix in JSON_SUFFIXES:
            with open_text(path) as file:
                yield from read_json_file(file, label, options)
        else:
            yield LocatedRecord(label, {options.text_column: path})


def read_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        if get_suffix(path) == ".parquet":
            yield from pq.ParquetFile(file).iter_batches(256)
        elif file.peek().startswith(ARROW_FILE_MAGIC):
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def read_table(
    rows: Iterable[Record], label: str, options: ReaderOptions
) -> Iterator[LocatedRecord]:
    for row_number, row in enumerate(rows, 1):
        if row_number == 1:
            check_unique_names(list(row), label, options)
        record = {name: remove_null_fields(cell) for name, cell in row.items()}
        yield LocatedRecord(f"{label}, row {row_number}", normalize_keys(record))


def remove_null_fields(value: Any) -> Any:
    """Arrow gives each struct the fields of all others in its column, such as another tool's."""
    if isinstance(value, dict):
        return {key: remove_null_fields(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):  # not token ids
        return [remove_null_fields(item) for item in value]
    return value
