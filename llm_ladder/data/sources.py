"""Resolves a name on the command line to files, a dataset or a prepared directory."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets

from llm_ladder.data.columns import LocatedRecord, ReaderOptions
from llm_ladder.data.discovery import get_file_identity, select_files
from llm_ladder.data.file_types import RECORD_SUFFIXES, get_suffix
from llm_ladder.data.readers import read_file, read_table
from llm_ladder.data.splits import choose_split
from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.formats.prepared import is_prepared
from llm_ladder.models.files import read_json


@dataclass
class Source:
    """Exactly one of `files`, `dataset` and `prepared_directory` is set."""

    name: str
    files: list[Path] = field(default_factory=list)
    dataset: Any = None
    prepared_directory: Path | None = None
    unread_files: list[Path] = field(default_factory=list)
    split: str | None = None  # the one that is read, of a directory or a dataset

    def read_tables(self, options: ReaderOptions) -> Iterator[Iterator[LocatedRecord]]:
        """Yield the records of each file, or of the dataset."""
        has_unique_names = len({file.name for file in self.files}) == len(self.files)
        for file in self.files:
            yield read_file(file, file.name if has_unique_names else str(file), options)
        if self.dataset is not None:
            yield read_table(self.dataset, self.name, options)


def get_built_in_source() -> Source:
    """Return the chapters' default data: Python's language reference."""
    return Source("the built-in text", dataset=[{"text": topics[key]} for key in sorted(topics)])


def is_saved_dataset(name: str) -> bool:
    """Return whether `save_to_disk` wrote this directory. Other programs write state.json too."""
    if os.path.isfile(Path(name, "dataset_dict.json")):
        return True
    try:
        return "_data_files" in read_json(Path(name, "state.json"))
    except (OSError, ValueError, TypeError):
        return False


def resolve_source(name: str, data_config: str | None, split: str) -> Source:
    if is_prepared(name):
        return Source(name, prepared_directory=Path(name))
    is_saved = is_saved_dataset(name)
    has_file_suffix = get_suffix(Path(name)) in (*RECORD_SUFFIXES, ".txt", ".md")
    is_path = os.path.exists(name) or name.startswith(("/", ".")) or has_file_suffix
    if not is_saved and (is_path or glob.has_magic(name)):
        selection = select_files(name, split)
        return Source(
            name, selection.files, unread_files=selection.unread_files, split=selection.split
        )
    if is_saved:
        with translate_errors(f"cannot load the dataset saved in {name}", "Save it again."):
            dataset = datasets.load_from_disk(name)
    else:
        with translate_errors(
            f"{name} is neither a local path nor a Hub dataset that can be read",
            "Check the name, --data-config and `hf auth login`.",
        ):
            dataset = datasets.load_dataset(name, data_config)
    if not isinstance(dataset, dict):
        return Source(name, dataset=dataset.with_format(None))
    split = choose_split(dataset, split, name)
    return Source(name, dataset=dataset[split].with_format(None), split=split)


def check_distinct(sources: list[Source]) -> None:
    """Reject a file or a dataset that two sources share, under any name."""
    seen_keys: set[object] = set()
    for source in sources:
        for path in source.files or [Path(source.name)]:
            key = get_file_identity(path) if path.exists() else path
            if key in seen_keys:
                raise UsageError(
                    f"{path} is named twice, so it would be read twice. To give it more weight, "
                    "use --weights and --tokens."
                )
            seen_keys.add(key)
