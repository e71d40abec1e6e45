"""Packs whole examples, or a stream of text, into sequences of up to a given length."""

import random
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from llm_ladder.formats.prepared import TOKEN_COLUMNS, Row, compute_record_id

# Examples are packed a window at a time. It has the larger of these sizes.
WINDOW_TOKENS = 2**19
WINDOW_SEQUENCES = 128


def pack_best_fit(examples: list[Row], length: int) -> list[list[Row]]:
    """Put the examples, longest first, each into the fullest sequence that it fits."""
    sequences: list[list[Row]] = []
    capacities: list[tuple[int, int]] = []  # (free tokens, sequence index), sorted
    for example in sorted(examples, key=lambda example: -len(example["tokens"])):
        token_count = len(example["tokens"])
        index = bisect_left(capacities, (token_count, 0))
        if index == len(capacities):
            capacities.append((length, len(sequences)))
            sequences.append([])
        free_tokens, sequence_index = capacities.pop(index)
        sequences[sequence_index].append(example)
        insort(capacities, (free_tokens - token_count, sequence_index))
    random.Random(0).shuffle(sequences)  # so that any range of them has examples of every length
    return sequences


def group_into_windows(examples: Iterable[Row], length: int) -> Iterator[list[Row]]:
    window: list[Row] = []
    token_count = 0
    for example in examples:
        window.append(example)
        token_count += len(example["tokens"])
        if token_count >= max(WINDOW_TOKENS, WINDOW_SEQUENCES * length):
            yield window
            window = []
            token_count = 0
    if window:
        yield window


def pack_examples(examples: Iterable[Row], length: int) -> Iterator[Row]:
    for window in group_into_windows(examples, length):
        for sequence in pack_best_fit(window, length):
            row = {
                name: np.concatenate([example[name] for example in sequence])
                for name in ("tokens", "labels", "record_ids")
            }
            positions = [x.get("positions", np.arange(len(x["tokens"]))) for x in sequence]
            yield row | {"positions": np.concatenate(positions)}


def pack_text(segments: Iterable[Row], length: int) -> Iterator[Row]:
    """Join the workers' text segments, and cut the stream. Only the last sequence may be short."""
    tokens = np.zeros(0, np.uint16)
    record_ids = np.zeros(0, np.int64)
    record_starts = np.zeros(0, np.int64)  # negative for a record that began before `tokens`

    def slice_row(start: int, end: int) -> Row:
        first_index = np.searchsorted(record_starts, start, "right") - 1
        row_ids = record_ids[first_index : np.searchsorted(record_starts, end)].copy()
        if record_starts[first_index] < start:
            row_ids[0] = -row_ids[0]
        return {"tokens": tokens[start:end], "record_ids": row_ids}

    for segment in segments:
        record_starts = np.concatenate([record_starts, segment["record_starts"] + len(tokens)])
        record_ids = np.concatenate([record_ids, segment["record_ids"]])
        tokens = np.concatenate([tokens, segment["tokens"]])
        end = len(tokens) // length * length
        for start in range(0, end, length):
            yield slice_row(start, start + length)
        first_pending = np.searchsorted(record_starts, end, "right") - 1
        tokens = tokens[end:]
        record_ids = record_ids[first_pending:]
        record_starts = record_starts[first_pending:] - end
    if len(tokens):
        yield slice_row(0, len(tokens))


def split_examples(row: Row) -> list[Row]:
    """Return the token columns of each example. One begins wherever the positions jump."""
    jumps = np.flatnonzero(np.diff(row.get("positions", [])) != 1) + 1
    boundaries = [0, *jumps, len(row["tokens"])]
    names = [name for name in TOKEN_COLUMNS if name in row]
    return [{name: row[name][start:end] for name in names} for start, end in pairwise(boundaries)]


def add_record_ids(row: Row) -> Row:
    """Give a row of format 1 or 2 an id for each example, or one id if it is text."""
    if "record_ids" in row:
        return row
    record_ids = [compute_record_id(example["tokens"]) for example in split_examples(row)]
    return row | {"record_ids": np.array(record_ids)}


def unpack_row(row: Row) -> Iterator[Row]:
    """Yield a row for each example. A chapter takes a row without positions for one example."""
    if "positions" not in row:
        yield row
        return
    examples = split_examples(row)
    record_ids = row["record_ids"]
    if len(record_ids) != len(examples):  # A tokenized record has one id for all its examples.
        record_ids = np.array([record_ids[0]] + [-record_ids[0]] * (len(examples) - 1))
    for index, example in enumerate(examples):
        if not example["positions"][:1].any():
            del example["positions"]
        yield example | {"record_ids": record_ids[index : index + 1]}
