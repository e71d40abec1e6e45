"""Removes from the training data every record that the sources of --exclude also have."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from llm_ladder.data.packing import split_examples
from llm_ladder.data.workers import TaskResult
from llm_ladder.formats.prepared import Row, encode_batch, read_row_file


@dataclass
class RecordExcluder:
    excluded_ids: set[int] = field(default_factory=set)
    removed_ids: set[int] = field(default_factory=set)

    def add_rows(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self.excluded_ids.update(np.abs(row["record_ids"]).tolist())

    def filter_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            record_ids = np.abs(row["record_ids"]).tolist()
            if matches := self.excluded_ids.intersection(record_ids):
                self.removed_ids |= matches
                is_kept = np.array([record_id not in matches for record_id in record_ids])
                yield from remove_records(row, is_kept)
            else:
                yield row

    def filter_result(self, result: TaskResult) -> TaskResult:
        """Return `result`, or a copy with a file of its own. The cached file stays valid."""
        assert result.path
        rows = list(self.filter_rows(read_row_file(result.path)))
        token_count = sum(len(row["tokens"]) for row in rows)
        if token_count == result.counts.token_count:
            return result
        if not rows:
            return result._replace(path=None)
        path = result.path.with_suffix(".filtered")
        batch = encode_batch(rows, rows[0]["tokens"].dtype.type)
        with pa.ipc.new_stream(path, batch.schema) as writer:
            writer.write_batch(batch)
        return result._replace(path=path, counts=replace(result.counts, token_count=token_count))


def remove_records(row: Row, is_kept: np.ndarray) -> Iterator[Row]:
    """Yield what remains of `row`. A prepared sequence of text does not say where records end."""
    if "record_starts" in row:
        lengths = np.diff(row["record_starts"], append=len(row["tokens"]))
    else:
        lengths = np.array([len(example["tokens"]) for example in split_examples(row)])
    if len(lengths) != len(is_kept) or not is_kept.any():
        return
    token_mask = is_kept.repeat(lengths)
    new_row = {
        name: values[is_kept if name.startswith("record_") else token_mask]
        for name, values in row.items()
    }
    if "record_starts" in row:
        new_row["record_starts"] = np.cumsum(lengths[is_kept]) - lengths[is_kept]
    yield new_row
