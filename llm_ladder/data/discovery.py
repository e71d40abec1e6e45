"""Finds the files to read for a path or a glob, and those that are left unread."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from llm_ladder.data.file_types import KNOWN_SUFFIXES, RECORD_SUFFIXES, get_suffix
from llm_ladder.data.splits import choose_split, group_by_split
from llm_ladder.errors import UsageError
from llm_ladder.formats.prepared import MANIFEST_FILE

# These patterns match whole names, never a word within one.
DOCUMENTATION_NAME = re.compile(
    r"(readme|licen[cs]e|notice|copying)\.(txt|md|rst)|requirements\.txt"
)
METADATA_NAME = re.compile(r"((ts)?config|package(-lock)?|dataset_infos?)\.json")
# A directory with all files of one set is a run, a model, a tokenizer or prepared data.
ARTIFACT_FILES = (
    {"train.log", "metrics.jsonl"},
    {"config.json", "generation_config.json"},
    {"config.json", "model.safetensors"},
    {"tokenizer_config.json"},
    {MANIFEST_FILE},
)
SUPPORTED_TYPES = f"text, Markdown, source code or {', '.join(RECORD_SUFFIXES)}"


class FileSelection(NamedTuple):
    files: list[Path]
    unread_files: list[Path]
    split: str | None = None


def get_file_identity(path: Path) -> tuple[int, int]:
    """Return a key that is equal for all links to one file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def select_files(name: str, split: str) -> FileSelection:
    root = Path(name)
    if root.is_file():
        check_named_file(root)
        return FileSelection([root], [])
    if root.is_dir():
        all_files = remove_links(list(walk_directory(root, set())))
        data_files = select_data_files(root, all_files)
    else:
        matches = glob.glob(name, recursive=True)
        all_files = remove_links([Path(match) for match in matches if os.path.isfile(match)])
        if not all_files:
            raise UsageError(f"there is no file or directory {name}. Check the path.")
        data_files = [file for file in all_files if get_suffix(file) in KNOWN_SUFFIXES]
    if not data_files:
        raise UsageError(f"{name} has no file of a known type: {SUPPORTED_TYPES}.")
    if not root.is_dir():
        return FileSelection(data_files, sorted(set(all_files) - set(data_files)))
    groups = group_by_split(root, data_files)
    split = choose_split(groups, split, name)
    return FileSelection(groups[split], sorted(set(all_files) - set(groups[split])), split)


def check_named_file(path: Path) -> None:
    """A named file of an unknown type is read as text, unless its name says that it is not."""
    suffixes = {suffix.lower() for suffix in path.suffixes}
    not_text = {*RECORD_SUFFIXES, ".xlsx", ".xls", ".ods", ".docx", ".pdf", ".zip", ".tar", ".xz"}
    if get_suffix(path) not in KNOWN_SUFFIXES and suffixes & not_text:
        raise UsageError(f"{path} is not of a known type. Convert it to {SUPPORTED_TYPES}.")


def walk_directory(directory: Path, visited: set[tuple[int, int]]) -> Iterator[Path]:
    """Yield the files that are not hidden, following links but entering no directory twice."""
    visited.add(get_file_identity(directory))
    for path in sorted(directory.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if get_file_identity(path) not in visited:
                yield from walk_directory(path, visited)
        elif path.is_file():
            yield path
        elif path.is_symlink() and get_suffix(path) in KNOWN_SUFFIXES:
            raise UsageError(f"{path} is a link to a missing file. Fix it or remove it.")


def remove_links(files: list[Path]) -> list[Path]:
    """Return `files` in order of name, with each file under its first name only."""
    first_names: dict[tuple[int, int], Path] = {}
    for file in sorted(files):
        first_names.setdefault(get_file_identity(file), file)
    return list(first_names.values())


def select_data_files(root: Path, files: list[Path]) -> list[Path]:
    names_by_directory: dict[Path, set[str]] = {}
    for file in files:
        names_by_directory.setdefault(file.parent, set()).add(file.name)
    artifact_directories = {
        directory
        for directory, names in names_by_directory.items()
        if directory != root and any(names >= artifact for artifact in ARTIFACT_FILES)
    }
    files = [file for file in files if not METADATA_NAME.fullmatch(file.name.lower())]
    # A README in these directories describes the data. Elsewhere it is a document.
    described_directories = {file.parent for file in files if get_suffix(file) in RECORD_SUFFIXES}
    described_directories.add(root)

    def is_data(file: Path) -> bool:
        if get_suffix(file) not in KNOWN_SUFFIXES:
            return False
        if DOCUMENTATION_NAME.fullmatch(file.name.lower()) and file.parent in described_directories:
            return False
        return artifact_directories.isdisjoint(file.parents)

    return list(filter(is_data, files))
