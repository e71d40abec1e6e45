"""How earlier releases found and read a run's data. Their bugs are kept, since runs depend on them.

Release 0.3.0 read data as 0.2.0 did. Do not share this code with the current readers.
"""

import csv
import glob
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import datasets
import pyarrow as pa

from llm_ladder.data.columns import Record
from llm_ladder.data.readers import read_batches
from llm_ladder.errors import UsageError

SUFFIXES_0_1 = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")
SUFFIXES_0_3 = (*SUFFIXES_0_1, ".arrow")
SPLIT_WORDS_0_3 = {"validation": {"validation", "valid", "val", "dev"}, "test": {"test", "eval"}}
NOT_DATA_0_3 = r"(readme|licen[cs]e|notice|requirements)\b|(metrics.jsonl|dataset_infos?.json)$"


def read_records(name: str, split: str, settings: Record, is_release_0_1: bool) -> Iterator[Record]:
    """Yield the records behind one name. A text file's record has an open file as its text."""
    path = Path(name)
    is_saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    looks_local = get_suffix_0_3(path) in SUFFIXES_0_3 or re.search(r"^[/.]|[*?[]", name)
    column = settings["text_column"].lower()
    if is_saved:
        yield from select_split(datasets.load_from_disk(name), split)
    elif not (path.exists() or looks_local):
        revision = settings.get("data_revisions", {}).get(name)
        dataset = datasets.load_dataset(name, settings["data_config"], revision=revision)
        yield from select_split(dataset, split)
    elif not (path.exists() or glob.glob(name, recursive=True)):
        raise UsageError(f"there is no {name}. Run this in the directory where the run started.")
    elif is_release_0_1:
        for file in find_files_0_1(path):
            yield from read_file_0_1(file, column)
    else:
        for file in find_files_0_3(name, split):
            yield from read_file_0_3(file, column)


def select_split(splits: Any, split: str) -> Any:
    if not isinstance(splits, dict):
        return splits
    candidates = ["validation", "test", "train"] if split == "validation" else [split]
    for candidate in candidates:
        if candidate in splits:
            return splits[candidate]
    raise ValueError(f"it has no {split} split")


def read_table_records(path: Path) -> Iterator[Record]:
    for batch in read_batches(path):
        yield from batch.to_pylist()


# ---- Release 0.1.0: every file of a directory, and spreadsheets


def find_files_0_1(root: Path) -> list[Path]:
    paths = [path for path in sorted(root.rglob("*")) if "/." not in f"/{path.relative_to(root)}"]
    return [p for p in paths or [root] if p.is_file() and p.suffix.lower() in SUFFIXES_0_1]


def read_file_0_1(path: Path, column: str) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        match path.suffix.lower():
            case ".txt":
                yield {column: file}
            case ".parquet":
                yield from read_table_records(path)
            case ".json" | ".jsonl":
                first_line = file.readline()
                if first_line.lstrip().startswith("["):
                    yield from json.loads(first_line + file.read())
                else:
                    yield from map(json.loads, filter(str.strip, chain([first_line], file)))
            case _:
                csv.field_size_limit(2**31 - 1)
                header = next((line for line in file if line.strip()), "")
                delimiter = max("\t" if path.suffix == ".tsv" else ",;\t", key=header.count)
                yield from csv.DictReader(chain([header], file), delimiter=delimiter, strict=True)


# ---- Release 0.3.0: splits by any word of a path, globs and compressed files


def get_suffix_0_3(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|zst)$", "", path.name)).suffix.lower()


def find_files_0_3(name: str, split: str) -> list[Path]:
    root = Path(name)
    pattern = glob.escape(name) if root.exists() else name
    if root.is_dir():
        pattern += "/**"
    files = sorted(map(Path, filter(os.path.isfile, glob.glob(pattern, recursive=True))))
    files = sorted({file.resolve(): file for file in reversed(files)}.values())
    if not root.is_dir():
        return [file for file in files if get_suffix_0_3(file) in (*SUFFIXES_0_3, ".md")]
    marker_files = [file for file in files if file.name in ("train.log", "config.json")]
    skipped_directories = {file.parent for file in marker_files} - {root}
    splits: dict[str, list[Path]] = {}
    for file in files:
        if re.match(NOT_DATA_0_3, file.name.lower()) or skipped_directories & set(file.parents):
            continue
        if get_suffix_0_3(file) in SUFFIXES_0_3:
            words = set(re.split(r"[-_./\d]", str(file.relative_to(root)).lower()))
            matches = [key for key, split_words in SPLIT_WORDS_0_3.items() if words & split_words]
            splits.setdefault(matches[0] if matches else "train", []).append(file)
    return select_split(splits, split)


def read_file_0_3(path: Path, column: str) -> Iterator[Record]:
    suffix = get_suffix_0_3(path)
    if suffix in (".parquet", ".arrow"):
        yield from read_table_records(path)
        return
    with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
        if suffix in (".txt", ".md"):
            yield {column: file}
            return
        for value in read_json_values_0_3(file):
            if suffix == ".json" and isinstance(value, dict) and column not in value:
                lists = [item for item in value.values() if is_record_list(item)]
                value = lists[0] if len(lists) == 1 else value
            yield from value if isinstance(value, list) else [value]


def read_json_values_0_3(file: TextIO) -> Iterable[Any]:
    first_line = next((line for line in file if line.strip()), "")
    if first_line.strip().startswith("{") and first_line.strip().endswith("}"):
        return map(json.loads, filter(str.strip, chain([first_line], file)))
    return [json.loads(first_line + file.read())] if first_line else []


def is_record_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)
