"""How earlier releases made a run's rows from its records, and chose its validation rows.

Their bugs are kept, since runs depend on them. Do not share this code with the current packer.
"""

import io
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, chain, groupby
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from llm_ladder.data.columns import Record, normalize_keys
from llm_ladder.errors import translate_errors
from llm_ladder.formats import legacy_files, prepared
from llm_ladder.formats.prepared import Row
from llm_ladder.models.tokenizer import get_bos_ids

CHUNK_CHARACTERS = 8192


@dataclass(frozen=True)
class LegacyRun:
    settings: Record  # with `data` and `eval_data` as lists
    tokenizer: Any
    semantics: int  # the checkpoint format under which the run began
    is_release_0_1: bool  # whether that release wrote the newest checkpoint

    def read_rows(self, split: str) -> Iterator[Row]:
        """Yield the rows of --data or --eval-data. Memory-mapped directories came first."""
        names = self.settings["data" if split == "train" else "eval_data"]
        mapped_names = list(filter(is_memory_mapped, names))
        for name in mapped_names:
            yield from prepared.read_rows(Path(name))
        column = self.settings["text_column"].lower()
        tables = [self.read_records(name, split) for name in names if name not in mapped_names]
        records: Iterable[Record] = chain.from_iterable(tables)
        if not names:
            records = [{column: topics[key]} for key in sorted(topics)]
        with translate_errors(f"cannot read {' '.join(names)}", "Restore the run's data."):
            for is_tokenized, group in groupby(records, lambda record: "input_ids" in record):
                if is_tokenized:
                    yield from map(convert_tokenized_record, group)
                else:
                    yield from self.pack_documents(record[column] or "" for record in group)

    def read_records(self, name: str, split: str) -> Iterator[Record]:
        if prepared.is_prepared(name):
            records = legacy_files.read_table_records(Path(name, "rows.parquet"))
        else:
            records = legacy_files.read_records(name, split, self.settings, self.is_release_0_1)
        return map(normalize_keys, records)

    def pack_documents(self, documents: Iterable[Any]) -> Iterator[Row]:
        length = self.settings["seq_len"]
        bos_ids = get_bos_ids(self.tokenizer)
        options = {"split_special_tokens": not self.settings["special_tokens"]}
        stream = list(bos_ids)
        for batch in batched(chain.from_iterable(map(split_document, documents)), 256):
            texts = [text for text, _ in batch]
            all_ids = self.tokenizer(texts, add_special_tokens=False, **options).input_ids
            for ids, (_, is_last) in zip(all_ids, batch, strict=True):
                stream += [*ids, self.tokenizer.eos_token_id, *bos_ids] if is_last else ids
            end = len(stream) // length * length
            for tokens in np.reshape(stream[:end], (-1, length)):
                yield {"tokens": tokens}
            del stream[:end]
        remainder = stream[: len(stream) - len(bos_ids)]
        if len(remainder) > 1 and self.semantics > 1:
            yield {"tokens": np.array(remainder)}

    def choose_validation_indices(self, row_count: int) -> np.ndarray:
        """Return the rows of --data that the run did not train on."""
        spare_count = max(row_count - self.settings["global_batch_size"], 0)
        count = min(math.ceil(row_count * 0.02), 512, spare_count)
        if self.settings["eval_fraction"] is not None:
            count = math.ceil(round(row_count * self.settings["eval_fraction"], 6))
        if self.settings["eval_data"]:
            count = 0
        if self.semantics == 1 or count == 0:
            return np.arange(row_count - count, row_count)
        boundaries = np.arange(count + 1) * row_count // count
        return np.random.RandomState(0).randint(boundaries[:-1], boundaries[1:])


def is_memory_mapped(name: str) -> bool:
    return prepared.is_prepared(name) and prepared.read_manifest(Path(name))["format"] > 1


def split_document(document: Any) -> Iterator[tuple[str, bool]]:
    """Yield the chunks of a string or an open file, each with whether it is the last."""
    file = io.StringIO(document) if isinstance(document, str) else document
    text = file.read(CHUNK_CHARACTERS)
    if len(text) < CHUNK_CHARACTERS and not text.strip():
        return
    while following_text := file.read(CHUNK_CHARACTERS):
        match = re.match(r"(?s).*\S(?= )", text)
        chunk = match[0] if match else text
        yield chunk, False
        text = text[len(chunk) :] + following_text
    yield text, True


def convert_tokenized_record(record: Record) -> Row:
    token_ids = record["input_ids"]
    columns = {"tokens": token_ids, "labels": record.get("labels") or token_ids}
    if "position_ids" in record:
        columns["positions"] = record["position_ids"]
    is_real = np.array(record.get("attention_mask") or [1] * len(token_ids), bool)
    return {name: np.array(values, np.int32)[is_real] for name, values in columns.items()}
