"""Converts a record that has `input_ids` to a row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_ladder.chat.conversations import parse_json_cell
from llm_ladder.data.columns import Record
from llm_ladder.errors import UsageError
from llm_ladder.formats.prepared import IGNORE_INDEX, Row, compute_record_id

TARGET_MASKS = ("completion_mask", "assistant_masks")  # TRL's: 0 means "not a target"
TOKENIZED_COLUMNS = ("input_ids", "labels", "position_ids", "attention_mask", *TARGET_MASKS)
# These also change what is trained on, by conventions that differ between libraries.
UNSUPPORTED_COLUMNS = ("loss_mask", "seq_lengths")


@dataclass(frozen=True)
class TokenizedConverter:
    vocab_size: int
    max_length: int  # of the model
    ignored_columns: tuple[str, ...] = ()

    def convert_record(self, record: Record, location: str) -> Row:
        for name in UNSUPPORTED_COLUMNS:
            if name in record and name not in self.ignored_columns:
                raise UsageError(
                    f"{location}: '{name}' is not supported. Express it as labels and "
                    f"position_ids, or pass --ignore-column={name}."
                )
        tokens = parse_integers(record, "input_ids", location)
        arrays = {}
        for name in TOKENIZED_COLUMNS[1:]:
            if record.get(name) not in (None, "") and name not in self.ignored_columns:
                arrays[name] = parse_integers(record, name, location)
                if len(arrays[name]) != len(tokens):
                    raise UsageError(
                        f"{location}: '{name}' has {len(arrays[name])} values, and 'input_ids' "
                        f"has {len(tokens)}."
                    )
        row = {"tokens": tokens, "labels": arrays.get("labels", tokens)}
        for name in arrays.keys() & set(TARGET_MASKS):
            row["labels"] = np.where(arrays[name], row["labels"], IGNORE_INDEX)
        if "position_ids" in arrays:
            row["positions"] = arrays["position_ids"]
        if "attention_mask" in arrays:
            row = {name: values[arrays["attention_mask"] != 0] for name, values in row.items()}
        self.check_ranges(row, location)
        return row | {"record_ids": np.array([compute_record_id(row["tokens"])])}

    def check_ranges(self, row: Row, location: str) -> None:
        targets = row["labels"][row["labels"] != IGNORE_INDEX]
        token_ids = np.concatenate([row["tokens"], targets])
        invalid_ids = token_ids[(token_ids < 0) | (token_ids >= self.vocab_size)]
        if invalid_ids.size:
            raise UsageError(
                f"{location}: token id {invalid_ids[0]} is outside the model's {self.vocab_size} "
                "embeddings. Tokenize the data with the model's own tokenizer."
            )
        positions = row.get("positions", np.zeros(0))
        has_invalid_position = ((positions < 0) | (positions >= self.max_length)).any()
        if has_invalid_position or len(row["tokens"]) > self.max_length:
            raise UsageError(
                f"{location}: the sequence has positions outside the model's {self.max_length}."
            )


def parse_integers(record: Record, name: str, location: str) -> np.ndarray:
    cell: Any = record.get(name)
    try:
        values = np.asarray(parse_json_cell(cell))
        if values.ndim == 1 and (values.dtype.kind in "biu" or not values.size):
            return values.astype(np.int64)
    except ValueError:  # invalid JSON, or a ragged list
        pass
    raise UsageError(f"{location}: '{name}' is {cell!r:.40}, which is not a list of integers.")
