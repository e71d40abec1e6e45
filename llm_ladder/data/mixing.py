"""Takes from each source its share of the tokens, evenly from all over the source."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from llm_ladder.errors import UsageError
from llm_ladder.formats.prepared import Row

# The size of the validation split, as in the chapters.
VALIDATION_FRACTION = 0.02
MAX_VALIDATION_ROWS = 512


@dataclass
class MixtureSource:
    name: str
    read_rows: Callable[[], Iterator[Row]]
    token_count: int
    bytes_per_token: float
    requested_tokens: float = 0  # for training
    validation_tokens: float = 0
    taken_tokens: int = 0

    def choose_validation_rows(self, avoided_ids: set[int]) -> dict[int, Row]:
        """Return evenly spaced rows by index, never the first or one with an avoided record."""
        rows = {}
        deficit = 0.0
        for index, row in enumerate(self.read_rows()):
            length = len(row["tokens"])
            deficit += length * self.validation_tokens / self.token_count
            if index and deficit >= length / 2 and avoided_ids.isdisjoint(list_record_ids(row)):
                deficit -= length
                # A copy does not keep the row's whole record batch in memory.
                rows[index] = {name: values.copy() for name, values in row.items()}
        return rows

    def sample_training_rows(
        self, validation_indices: set[int], excluded_ids: set[int]
    ) -> Iterator[Row]:
        def is_available(index: int, row: Row) -> bool:
            if index in validation_indices:
                return False
            return not excluded_ids or excluded_ids.isdisjoint(list_record_ids(row))

        available_tokens = self.token_count
        if validation_indices or excluded_ids:
            indexed_rows = enumerate(self.read_rows())
            available_tokens = sum(
                len(row["tokens"]) for index, row in indexed_rows if is_available(index, row)
            )
        if not available_tokens:
            raise UsageError(
                f"every sequence of {self.name} repeats a validation record. Remove the duplicate "
                "records, or leave out --tokens."
            )
        deficit = 0.0
        for index, row in enumerate(self.read_rows()):
            if not is_available(index, row):
                continue
            length = len(row["tokens"])
            deficit += length * self.requested_tokens / available_tokens
            while deficit >= length / 2:
                deficit -= length
                self.taken_tokens += length
                yield row
        if not self.taken_tokens:
            raise UsageError(f"{self.name} would give no sequence. Raise its weight, or --tokens.")


class Mixture:
    """If it repeats rows, it has its own validation split: a chapter's would have their copies."""

    def __init__(
        self,
        sources: list[MixtureSource],
        weights: list[float] | None,
        total_tokens: float | None,
        length: int,
    ) -> None:
        self.sources = sources
        self.validation_indices: list[set[int]] = [set() for _ in sources]
        self.excluded_ids: set[int] = set()
        weights = weights or [source.token_count for source in sources]
        shares = [weight / sum(weights) for weight in weights]
        pairs = list(zip(sources, shares, strict=True))
        max_unique_tokens = min(source.token_count / share for source, share in pairs)
        self.repeats_rows = total_tokens is not None and total_tokens > max_unique_tokens + 0.5
        for source, share in pairs:
            source.requested_tokens = share * (total_tokens or max_unique_tokens)
            size = min(
                share * MAX_VALIDATION_ROWS * length, VALIDATION_FRACTION * source.token_count
            )
            source.validation_tokens = min(max(size, length), source.token_count / 2)

    def estimate_bytes(self) -> float:
        return sum(source.requested_tokens * source.bytes_per_token for source in self.sources)

    def find_duplicate_ids(self) -> set[int]:
        """Return the records that begin more than once, within a source or across sources."""
        id_bytes = bytearray()
        for source in self.sources:
            for row in source.read_rows():
                id_bytes += row["record_ids"].astype(np.int64).tobytes()
        record_ids = np.frombuffer(id_bytes, np.int64)
        unique_ids, counts = np.unique(record_ids[record_ids > 0], return_counts=True)
        return set(unique_ids[counts > 1].tolist())

    def reserve_validation_rows(self) -> list[Row]:
        """Prefer rows whose records are unique. Otherwise their copies are not trained on."""
        duplicate_ids = self.find_duplicate_ids()
        validation_rows = []
        for source, indices in zip(self.sources, self.validation_indices, strict=True):
            rows = source.choose_validation_rows(duplicate_ids)
            rows = rows or source.choose_validation_rows(set())
            indices.update(rows)
            for row in rows.values():
                self.excluded_ids |= duplicate_ids.intersection(list_record_ids(row))
                validation_rows.append(row)
        if not validation_rows:
            raise UsageError("there is too little data for a validation split. Leave out --tokens.")
        return validation_rows

    def sample_training_rows(self) -> Iterator[Row]:
        for source, indices in zip(self.sources, self.validation_indices, strict=True):
            yield from source.sample_training_rows(indices, self.excluded_ids)


def list_record_ids(row: Row) -> list[int]:
    return np.abs(row["record_ids"]).tolist()
