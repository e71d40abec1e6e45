"""Assigns the files of a directory to splits, by names that can only mean a split."""

import glob
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from llm_ladder.data.file_types import (
    CODECS,
    RECORD_SUFFIXES,
    SOURCE_CODE_SUFFIXES,
    get_suffix,
)
from llm_ladder.errors import UsageError

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
    "test": "test",
    "eval": "test",
}
# A directory of one of these names is a split only if there is also a training split.
AMBIGUOUS_DIRECTORIES = ("dev", "eval", "training")
SHARD_SUFFIX = re.compile(r"(?:[-_.]?\d+(?:-of-\d+(?:-[0-9a-f]+)?)?)+$")
WORD = re.compile(r"[^\W\d_]+")


def choose_split(available_splits: Collection[str], split: str, source_name: str) -> str:
    """Return `split` or its synonym. `validation` falls back to `test`, and then to `train`."""
    fallbacks = ["test", "train"] if split == "validation" else []
    for candidate in [split, *fallbacks]:
        canonical_name = SPLIT_NAMES.get(candidate, candidate)
        synonyms = [name for name in available_splits if SPLIT_NAMES.get(name) == canonical_name]
        if candidate in available_splits or synonyms:
            return candidate if candidate in available_splits else synonyms[0]
    raise UsageError(
        f"{source_name} has the splits {list(available_splits)}. Name one with --split."
    )


def get_name_parts(relative_path: Path) -> list[str]:
    """Return the directories and the stem: [en, test] for en/Test-00000-of-00002.json.gz."""
    path = Path(str(relative_path).lower())
    if path.suffix in CODECS:
        path = path.with_suffix("")
    return [*path.parent.parts, SHARD_SUFFIX.sub("", path.stem)]


def get_exact_split(relative_path: Path, has_training_split: bool) -> str | None:
    """Return the split that a directory or the whole stem names, as in test/ or test.jsonl."""
    *directories, stem = get_name_parts(relative_path)
    if not has_training_split:
        if get_suffix(relative_path) in SOURCE_CODE_SUFFIXES:
            return None
        directories = [name for name in directories if name not in AMBIGUOUS_DIRECTORIES]
    names = (
        directories if get_suffix(relative_path) in SOURCE_CODE_SUFFIXES else [*directories, stem]
    )
    splits = [SPLIT_NAMES[name] for name in names if name in SPLIT_NAMES]
    # In train/test.txt, the outermost name decides.
    return splits[0] if splits else None


def get_split_word(relative_path: Path) -> tuple[str, str] | None:
    """Return the split that a word names, and the name around it: (test, c4-*) for c4-test.json."""
    if get_suffix(relative_path) in SOURCE_CODE_SUFFIXES:
        return None
    name = "/".join(get_name_parts(relative_path))
    words = [match for match in WORD.finditer(name) if match[0] in SPLIT_NAMES]
    if not words:
        return None
    pattern = WORD.sub(lambda match: "*" if match[0] in SPLIT_NAMES else match[0], name)
    return SPLIT_NAMES[words[0][0]], pattern


def group_by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """A word within a name means a split only if a training file mirrors it, as c4-train does."""
    relative_paths = {file: file.relative_to(root) for file in files}
    split_words = {file: get_split_word(path) for file, path in relative_paths.items()}
    named_splits = set(filter(None, split_words.values()))
    mirrored_patterns = {
        pattern
        for split, pattern in named_splits
        if split != "train"
        if ("train", pattern) in named_splits
    }
    has_training_split = bool(mirrored_patterns) or any(
        get_exact_split(path, False) == "train" for path in relative_paths.values()
    )
    groups: dict[str, list[Path]] = {}
    for file, relative_path in relative_paths.items():
        split = get_exact_split(relative_path, has_training_split)
        word_split, pattern = split_words[file] or (None, None)
        if split is None and pattern in mirrored_patterns:
            split = word_split
        is_doubtful = has_training_split or get_suffix(file) in RECORD_SUFFIXES
        if split is None and word_split not in (None, "train") and is_doubtful:
            all_files = shlex.quote(f"{glob.escape(str(root))}/**")
            raise UsageError(
                f"cannot tell whether {file} is {word_split} data. If it is, move it into "
                f"{root / str(word_split)}/. To read every file, name the glob {all_files}."
            )
        if split is None and has_training_split and get_suffix(file) in SOURCE_CODE_SUFFIXES:
            continue  # such as the script that downloaded the splits
        groups.setdefault(split or "train", []).append(file)
    return groups
