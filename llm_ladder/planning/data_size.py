"""Counts the sequences in --data, from which the length of an epoch follows."""

import glob
import json
import re
from collections.abc import Iterable, Iterator
from itertools import batched, groupby
from pathlib import Path
from typing import Any, NamedTuple

from llm_ladder.data.columns import ReaderOptions, Record, normalize_keys
from llm_ladder.data.file_types import open_text, translate_read_errors
from llm_ladder.data.readers import read_file
from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.formats.prepared import is_prepared, read_manifest
from llm_ladder.models.files import resolve_model_directory
from llm_ladder.models.tokenizer import get_bos_ids, load_tokenizer
from llm_ladder.planning.flags import Settings

MAX_EXACT_BYTES = 2**24  # Files up to this total size are tokenized, and larger ones are sampled.
SAMPLE_COUNT = 32
SAMPLE_BYTES = 2**17
# The files that the scripts read without `ladder prepare`, and those of them that allow seeking.
READABLE_PATTERN = re.compile(r"\.(txt|md|jsonl?)(\.gz|\.bz2|\.zst)?$|\.(parquet|arrow)$")
SEEKABLE_SUFFIXES = (".txt", ".md", ".jsonl")


class DataSize(NamedTuple):
    sequence_count: int  # including those that will be held out for validation
    is_estimate: bool = False


class SequenceCounter:
    def __init__(self, settings: Settings, tokenizer_name: str) -> None:
        self.settings = settings
        self.column = settings.text_column.lower()  # The readers normalize column names.
        self.tokenizer: Any = load_tokenizer(resolve_model_directory(tokenizer_name))

    def get_text(self, record: Record) -> str:
        text = record.get(self.column)
        if isinstance(text, Path):
            with translate_read_errors(text), open_text(text) as file:
                return file.read()
        if not isinstance(text, str):
            raise UsageError(
                f"a record in --data has no text in the column {self.settings.text_column!r}. "
                "Set --text-column, or plan with the output of `ladder prepare`."
            )
        return text

    def count_tokens(self, records: Iterable[Record]) -> int:
        """Count the documents' tokens, with each one's BOS and EOS."""
        special_count = len(get_bos_ids(self.tokenizer)) + 1
        split_special_tokens = not self.settings.special_tokens
        token_count = 0
        for texts in batched(filter(str.strip, map(self.get_text, records)), 256):
            encoded = self.tokenizer(
                list(texts), add_special_tokens=False, split_special_tokens=split_special_tokens
            )
            token_count += sum(len(ids) + special_count for ids in encoded.input_ids)
        return token_count

    def count_tokenized_records(self, records: Iterable[Record]) -> int:
        lengths = [
            sum(record["attention_mask"])
            if "attention_mask" in record
            else len(record["input_ids"])
            for record in records
        ]
        if (longest := max(lengths)) > self.settings.seq_len:
            raise UsageError(f"--data has a sequence of {longest} tokens. Use --seq-len {longest}.")
        return len(lengths)

    def count_sequences(self, records: Iterable[Record], is_sample: bool = False) -> float:
        """Text is joined and cut into sequences. A record with `input_ids` is one sequence."""
        sequence_count = 0.0
        for is_tokenized, group in groupby(records, lambda record: "input_ids" in record):
            if is_tokenized:
                sequence_count += self.count_tokenized_records(group)
            elif is_sample:
                sequence_count += self.count_tokens(group) / self.settings.seq_len
            else:  # A remainder of one token has no target, and is dropped.
                full_count, remainder = divmod(self.count_tokens(group), self.settings.seq_len)
                sequence_count += full_count + (remainder > 1)
        return sequence_count

    def read_records(self, paths: list[Path]) -> Iterator[Record]:
        options = ReaderOptions(self.column, frozenset({self.column, "input_ids"}))
        for path in paths:
            yield from (record for _, record in read_file(path, str(path), options))

    def read_sample(self, path: Path, offset: int) -> tuple[list[Record], int]:
        """Return the records that follow byte `offset`, and the bytes that they take."""
        with translate_errors(f"cannot read {path}"), path.open("rb") as file:
            file.seek(offset)
            if path.suffix != ".jsonl":
                content = file.read(SAMPLE_BYTES)
                return [{self.column: content.decode(errors="ignore")}], len(content)
            file.readline()  # The offset is within a line.
            lines = file.readlines(SAMPLE_BYTES)
            records = [normalize_keys(json.loads(line)) for line in lines if line.strip()]
            return records, sum(map(len, lines))

    def estimate_sequences(self, sizes: dict[Path, int]) -> float:
        """Extrapolate from samples that are evenly spaced over all the files' bytes."""
        stride = sum(sizes.values()) // SAMPLE_COUNT
        offset = stride // 2
        densities = []
        for path, size in sizes.items():
            while offset < size:
                records, byte_count = self.read_sample(path, offset)
                if byte_count:
                    densities.append(self.count_sequences(records, is_sample=True) / byte_count)
                offset += stride
            offset -= size
        return sum(sizes.values()) * sum(densities) / max(len(densities), 1)


def list_files(names: list[str]) -> list[Path] | None:
    """Return None if a name is a Hub dataset, or something that needs `ladder prepare`."""
    paths = []
    for name in names:
        matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))
        if not matches or not all(map(READABLE_PATTERN.search, matches)):
            return None
        paths += [Path(match).absolute() for match in matches]
    return list(dict.fromkeys(paths))


def measure_data(settings: Settings, tokenizer_name: str | None) -> DataSize | None:
    """Return None if the size is unknown without downloading or decompressing the data."""
    prepared_names = [name for name in settings.data if is_prepared(name)]
    prepared_count = sum(read_manifest(Path(name))["rows"] for name in prepared_names)
    other_names = [name for name in settings.data if name not in prepared_names]
    if not other_names:
        return DataSize(prepared_count) if prepared_names else None
    paths = list_files(other_names)
    if not paths or not tokenizer_name:
        return None
    sizes = {path: path.stat().st_size for path in paths}
    counter = SequenceCounter(settings, tokenizer_name)
    if sum(sizes.values()) <= MAX_EXACT_BYTES:
        return DataSize(prepared_count + int(counter.count_sequences(counter.read_records(paths))))
    if any(path.suffix not in SEEKABLE_SUFFIXES for path in paths):
        return None
    estimated_count = round(counter.estimate_sequences(sizes))
    return DataSize(prepared_count + estimated_count, is_estimate=True) if estimated_count else None
