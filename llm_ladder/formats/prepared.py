"""Reads and writes prepared directories: prepared.json, rows-*.arrow and a tokenizer's files."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from llm_ladder.errors import UsageError, translate_errors

FORMAT = 3
MANIFEST_FILE = "prepared.json"
TOKEN_COLUMNS = ("tokens", "labels", "positions")  # one value for each token
FORMAT_1_COLUMNS = {"input_ids": "tokens", "labels": "labels", "position_ids": "positions"}
IGNORE_INDEX = -100  # the label of a token that is not trained on
TOKENS_PER_BATCH = 2**23  # A chapter's start-up time grows with the number of record batches.
BATCHES_PER_FILE = 64
MIN_ROW_TOKENS = 128  # the overhead of a row as a Python object, expressed in tokens

# One sequence. Text has no labels or positions, and formats 1 and 2 have no record_ids.
type Row = dict[str, np.ndarray]


@dataclass
class RowStatistics:
    """The manifest's counts. The field names are its keys."""

    rows: int = 0
    tokens: int = 0
    trained: int = 0
    max_token: int = 0
    longest: int = 0


def is_prepared(path: str | Path) -> bool:
    return os.path.isfile(Path(path, MANIFEST_FILE))


def compute_checksum(row: Row) -> int:
    columns = [row[name] for name in TOKEN_COLUMNS if name in row]
    return zlib.crc32(np.concatenate(columns, dtype=np.int64).data)


def compute_record_id(token_ids: Any) -> int:
    """Return the 63-bit hash by which the chapters keep validation records out of training."""
    return xxhash.xxh64_intdigest(np.asarray(token_ids, np.int32).tobytes()) >> 1


def get_token_dtype(vocab_size: int) -> type:
    return np.uint16 if vocab_size <= 2**16 else np.int32


def has_chats(manifest: dict[str, Any]) -> bool:
    """Format 1 has only chats, and format 2 shows them by tokens that are not trained on."""
    if "chats" in manifest:
        return manifest["chats"]
    return manifest["format"] == 1 or manifest["trained"] < manifest["tokens"]


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST_FILE
    with translate_errors(f"{path} is corrupt", "Prepare the data again."):
        manifest = json.loads(path.read_text())
        if manifest["format"] > FORMAT:
            raise UsageError(
                f"{directory} has format {manifest['format']}. Use a newer llm-ladder."
            )
        if missing_keys := {"model", "seq_len", "rows"} - manifest.keys():
            raise ValueError(f"it lacks '{min(missing_keys)}'")
    return manifest


def write_manifest(directory: Path, statistics: RowStatistics, **entries: Any) -> None:
    """Write prepared.json. It marks the directory as complete, so write it last."""
    manifest = {"format": FORMAT, **entries, **asdict(statistics)}
    (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2))


def read_rows(directory: Path) -> Iterator[Row]:
    """Yield the rows of a prepared directory of any format."""
    manifest = read_manifest(directory)
    pattern = "rows.parquet" if manifest["format"] == 1 else "rows-*.arrow"
    row_count = 0
    for path in sorted(directory.glob(pattern)):
        for row in read_row_file(path):
            row_count += 1
            yield row
    if row_count != manifest["rows"]:
        raise UsageError(
            f"{directory} has {row_count:,} of its {manifest['rows']:,} rows. Copy it again."
        )


def read_checksums(directory: Path) -> np.ndarray:
    """Return the stored checksum of each row of format 2 or 3, without reading the tokens."""
    paths = sorted(directory.glob("rows-*.arrow"))
    tables = [pa.ipc.open_stream(pa.memory_map(str(path))).read_all() for path in paths]
    return np.concatenate([table["checksum"].to_numpy() for table in tables])


def read_row_file(path: Path) -> Iterator[Row]:
    """Yield the rows of one file, verifying the checksums that formats 2 and 3 store."""
    remedy = "Copy it or prepare it again."
    with translate_errors(f"{path} is corrupt", remedy), path.open("rb") as file:
        if path.suffix == ".parquet":
            for batch in pq.ParquetFile(file).iter_batches(256):
                yield from decode_batch(batch.rename_columns(FORMAT_1_COLUMNS))
            return
        for batch in pa.ipc.open_stream(file):
            rows = decode_batch(batch)
            if list(map(compute_checksum, rows)) != batch["checksum"].to_pylist():
                raise ValueError("a row does not match its checksum")
            yield from rows


def decode_batch(batch: pa.RecordBatch) -> list[Row]:
    rows: list[Row] = [{} for _ in range(len(batch))]
    for name in batch.schema.names:
        if name != "checksum":
            ends = np.cumsum(batch[name].value_lengths())
            cells = np.split(batch[name].flatten().to_numpy(), ends[:-1])
            for row, cell in zip(rows, cells, strict=True):
                row[name] = cell
    return rows


def encode_batch(rows: list[Row], token_dtype: type) -> pa.RecordBatch:
    """Convert rows that all have the same columns, and add their checksums."""
    dtypes = {"tokens": token_dtype, "record_ids": np.int64}
    columns = {}
    for name in rows[0]:
        cells = [row[name] for row in rows]
        offsets = pa.array(np.cumsum([0, *map(len, cells)]), pa.int32())
        values: np.ndarray = np.concatenate(
            cells, dtype=dtypes.get(name, np.int32), casting="unsafe"
        )
        columns[name] = pa.ListArray.from_arrays(offsets, values)
    columns["checksum"] = pa.array(map(compute_checksum, rows), pa.int64())
    return pa.record_batch(columns)


def group_into_batches(rows: Iterable[Row]) -> Iterator[list[Row]]:
    batch: list[Row] = []
    token_count = 0
    for row in rows:
        if batch and (token_count >= TOKENS_PER_BATCH or row.keys() != batch[0].keys()):
            yield batch
            batch = []
            token_count = 0
        batch.append(row)
        token_count += max(len(row["tokens"]), MIN_ROW_TOKENS)
    if batch:
        yield batch


def write_rows(rows: Iterable[Row], directory: Path, token_dtype: type) -> RowStatistics:
    """Write rows-*.arrow. A new file begins where the columns change."""
    statistics = RowStatistics()
    batches = enumerate(encode_batch(batch, token_dtype) for batch in group_into_batches(rows))
    files = groupby(batches, lambda item: (item[0] // BATCHES_PER_FILE, item[1].schema))
    for file_index, ((_, schema), indexed_batches) in enumerate(files):
        with pa.ipc.new_stream(directory / f"rows-{file_index:06d}.arrow", schema) as writer:
            for _, batch in indexed_batches:
                writer.write_batch(batch)
                update_statistics(statistics, batch)
    return statistics


def update_statistics(statistics: RowStatistics, batch: pa.RecordBatch) -> None:
    tokens = batch["tokens"].values.to_numpy()
    labels = batch["labels"].values.to_numpy() if "labels" in batch.schema.names else tokens
    statistics.rows += len(batch)
    statistics.tokens += len(tokens)
    statistics.trained += int(np.count_nonzero(labels >= 0))
    statistics.max_token = max(statistics.max_token, int(tokens.max(initial=0)))
    lengths = batch["tokens"].value_lengths().to_numpy()
    statistics.longest = max(statistics.longest, int(lengths.max()))
