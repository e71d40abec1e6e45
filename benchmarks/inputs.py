"""Writes the benchmarks' synthetic data."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

IGNORE_INDEX = -100
EXAMPLE_LENGTHS = (64, 512)  # The range of a packed example's tokens. Half of them are targets.


def write_jsonl(path: Path, records: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_text(path: Path, megabytes: float) -> Path:
    """Write randomly drawn lines of Python's reference text."""
    lines = "\n".join(topics.values()).splitlines(keepends=True)
    generator = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            file.writelines(generator.choices(lines, k=1000))
    return path


def create_sequence(
    generator: np.random.Generator, vocab_size: int, seq_len: int, is_packed: bool
) -> dict[str, list[int]]:
    """Return random tokens with the frequencies of Zipf's law, as text or as packed examples."""
    input_ids = (vocab_size ** generator.random(seq_len)).astype(int).tolist()
    if not is_packed:
        return {"input_ids": input_ids, "labels": input_ids}
    position_ids: list[int] = []
    labels: list[int] = []
    while (start := len(labels)) < seq_len:
        length = min(int(generator.integers(*EXAMPLE_LENGTHS)), seq_len - start)
        prompt_length = (length + 1) // 2
        position_ids += range(length)
        labels += [IGNORE_INDEX] * prompt_length + input_ids[start + prompt_length : start + length]
    return {"input_ids": input_ids, "labels": labels, "position_ids": position_ids}


def write_sequences(
    path: Path, count: int, vocab_size: int, seq_len: int, is_packed: bool = False
) -> Path:
    generator = np.random.default_rng(0)
    sequences = (create_sequence(generator, vocab_size, seq_len, is_packed) for _ in range(count))
    return write_jsonl(path, sequences)
