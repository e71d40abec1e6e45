"""Collects the files of a standalone copy: a chapter's, its launchers, and those of any extras."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from llm_ladder import patches
from llm_ladder.chapters import CHAPTER_NAMES, get_chapter_directory
from llm_ladder.errors import UsageError

DOCUMENTATION_PATTERNS = ("*.md", "*.svg")
FILE_PATTERNS = (
    *DOCUMENTATION_PATTERNS,
    "*.py",
    "*.sh",
    "*.sbatch",
    "configs/*.json",
    "recipes/*.flags",
)
CLUSTER_CHAPTER = CHAPTER_NAMES[2]  # Later chapters use its launchers.
CLUSTER_PATTERNS = ("check_cluster.py", "*.sh", "*.sbatch")
SCRIPT = Path("train_llm.py")
# Code comes first in the pattern, so that `blocks[0](x)` is not taken for a link.
CODE_OR_LINK = re.compile(
    r"^ *```.*?^ *```|`[^`\n]*`|!?\[(?P<text>[^\[\]]*)\]\((?P<target>[^()\s]+)\)",
    re.MULTILINE | re.DOTALL,
)

# A file's path in the copy, and its path in the repository, such as 04-fsdp/launch.sh.
type FileMap = dict[Path, Path]


def locate_file(repository_path: Path) -> Path:
    """Return the file's path in a checkout, or in an installed package."""
    top_directory, *parts = repository_path.parts
    if top_directory == "extras":
        return patches.get_extras_directory().joinpath(*parts)
    return get_chapter_directory(top_directory).joinpath(*parts)


def list_files(repository_directory: Path, patterns: tuple[str, ...]) -> FileMap:
    directory = locate_file(repository_directory)
    paths = [path for pattern in patterns for path in sorted(directory.glob(pattern))]
    names = [path.relative_to(directory) for path in paths]
    return {name: repository_directory / name for name in names}


def list_chapter_files(chapter: str) -> FileMap:
    files = list_files(Path(chapter), FILE_PATTERNS)
    if chapter > CLUSTER_CHAPTER:
        return list_files(Path(CLUSTER_CHAPTER), CLUSTER_PATTERNS) | files
    return files


def list_extra_files(extra_patches: list[Path]) -> FileMap:
    """If two extras have a file of one name, the second is renamed, as in README-muon.md."""
    files: FileMap = {}
    for patch in extra_patches:
        extra = patch.parent.name
        # An extra's recipes and programs are written for the chapter of its main patch.
        patterns = FILE_PATTERNS if patch.stem == extra else DOCUMENTATION_PATTERNS
        for name, origin in list_files(Path("extras", extra), patterns).items():
            unique_name = name.with_stem(f"{name.stem}-{extra}") if name in files else name
            files[unique_name] = origin
    return files


def rewrite_links(markdown: str, name: Path, files: FileMap) -> str:
    """Point each relative link at the copied file, or reduce it to its text if there is none."""
    copied_names = {origin: copied_name for copied_name, origin in files.items()}

    def rewrite_link(match: re.Match[str]) -> str:
        url = urlsplit(match["target"] or "")
        if url.scheme or not url.path:
            return match[0]
        origin = Path(os.path.normpath(files[name].parent / url.path))
        if origin not in copied_names:
            return match["text"]
        new_path = os.path.relpath(copied_names[origin], name.parent)
        return match[0].replace(f"]({url.path}", f"]({new_path}")

    return CODE_OR_LINK.sub(rewrite_link, markdown)


def collect_contents(name: str) -> dict[Path, bytes]:
    """Return the content of each file in a copy of a chapter, an edit, or one or two extras."""
    patch_paths = patches.resolve_patches(name)
    if not patch_paths and name not in CHAPTER_NAMES:
        names = [*CHAPTER_NAMES, *patches.find_patches(), *patches.TESTED_COMBINATIONS]
        raise UsageError(f"there is no {name}. Name one of {', '.join(names)}.")
    files = list_chapter_files(patches.get_base_chapter(patch_paths[0]) if patch_paths else name)
    if extra_patches := list(filter(patches.is_extra, patch_paths)):
        # An extra's README replaces the chapter's, which alone explains these files.
        files.pop(Path("by_hand.py"), None)
        files.pop(Path("timeline.svg"), None)
        files |= list_extra_files(extra_patches)

    contents = {path: locate_file(origin).read_bytes() for path, origin in files.items()}
    for path in files:
        if path.suffix == ".md":
            contents[path] = rewrite_links(contents[path].decode(), path, files).encode()
    if patch_paths:
        contents[SCRIPT] = patches.build_patched_source(*patch_paths).encode()
    return contents


def write_contents(contents: dict[Path, bytes], directory: Path) -> None:
    """Write all files below `directory`, or none if one of them exists."""
    paths = [directory / name for name in contents]
    if existing := [str(path) for path in paths if os.path.lexists(path)]:
        raise UsageError(f"nothing was copied, since it would replace {', '.join(existing)}.")
    for path, content in zip(paths, contents.values(), strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o777 if path.suffix == ".sh" else 0o666, exist_ok=False)
        path.write_bytes(content)
