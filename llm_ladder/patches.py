"""Finds and applies the patches in extras/, each of which changes a chapter's train_llm.py."""

import ast
import re
from pathlib import Path

from llm_ladder.chapters import get_chapter_directory
from llm_ladder.errors import UsageError

UTILITIES_MARKER = "# ==== Utilities"  # the line on which a chapter's lesson ends
# The sets of extras that have tests. Patches that apply cleanly can still compute a wrong gradient.
TESTED_COMBINATIONS = {
    "lora+long-context": ("lora", "long-context"),
    "lora+fp8": ("lora", "fp8-04"),
    "lora+dpo": ("lora", "dpo"),
    "qlora+dpo": ("qlora", "dpo"),
    "moe+muon": ("moe", "muon"),
}


def get_extras_directory() -> Path:
    """Return extras/ of an installed package, or of a checkout."""
    package = Path(__file__).resolve().parent
    return package / "extras" if (package / "extras").exists() else package.parent / "extras"


def find_patches() -> dict[str, Path]:
    return {path.stem: path for path in sorted(get_extras_directory().glob("*/*.patch"))}


def resolve_patches(name: str) -> list[Path]:
    """Return the patches of NAME or NAME+NAME in order of application, or [] for another name."""
    patches = find_patches()
    if "+" not in name:
        return [patches[name]] if name in patches else []
    for combination, patch_names in TESTED_COMBINATIONS.items():
        if sorted(name.split("+")) in (sorted(combination.split("+")), sorted(patch_names)):
            return [patches[patch_name] for patch_name in patch_names]
    raise UsageError(
        f"{name} is not a tested combination. Name one of {', '.join(TESTED_COMBINATIONS)}."
    )


def get_base_chapter(patch: Path) -> str:
    return re.findall(r"^--- a/(.+)/train_llm\.py$", patch.read_text(), re.MULTILINE)[0]


def is_extra(patch: Path) -> bool:
    """An extra has its own directory: NAME/NAME.patch, or NAME/NAME-04.patch for chapter 04.

    The everyday edits share one directory and README.
    """
    return re.sub(r"-\d\d$", "", patch.stem) == patch.parent.name


def list_required_patches(patch: Path) -> list[Path]:
    """Return the patches that must be applied first, which a line "Requires: NAME" names."""
    names = re.findall(r"^Requires: (\S+)$", patch.read_text(), re.MULTILINE)
    return [find_patches()[name] for name in names]


def read_base_source(patch: Path, chapter_source: str | None = None) -> str:
    """Return the text that `patch` applies to: its chapter's script with the required patches."""
    script = get_chapter_directory(get_base_chapter(patch)) / "train_llm.py"
    source = chapter_source or script.read_text()
    for required_patch in list_required_patches(patch):
        source = apply_patch(required_patch, source)
    return source


def build_patched_source(*patches: Path) -> str:
    """Return the train_llm.py of the patches' common chapter, with all of them applied."""
    source = read_base_source(patches[0])
    for patch in patches:
        source = apply_patch(patch, source)
    return source


def read_hunks(patch: Path) -> list[tuple[str, str]]:
    """Return the text of each hunk before and after the change, context lines included."""
    hunks = []
    for hunk in re.split(r"^@@ .*\n", patch.read_text(), flags=re.MULTILINE)[1:]:
        lines = hunk.splitlines()
        old_text = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("+"))
        new_text = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("-"))
        hunks.append((old_text, new_text))
    return hunks


def apply_patch(patch: Path, source: str) -> str:
    """Locate each hunk by its text, not its line numbers, so that other edits do not matter."""
    for old_text, new_text in read_hunks(patch):
        if source.count(old_text) != 1:
            raise UsageError(
                f"{patch.name} does not apply to {get_base_chapter(patch)} at: "
                f"{old_text.strip()!r:.80}"
            )
        source = source.replace(old_text, new_text)
    return source


def check_lesson_only(patch: Path) -> None:
    """Reject a patch that changes the module's docstring or the utilities: it would not combine."""
    original = read_base_source(patch)
    patched = apply_patch(patch, original)
    if ast.get_docstring(ast.parse(patched)) != ast.get_docstring(ast.parse(original)):
        raise UsageError(f"{patch.name} changes the module's docstring.")
    utilities = original[original.index(f"\n{UTILITIES_MARKER}") :]
    if not patched.endswith(utilities):
        raise UsageError(f"{patch.name} changes the code below '{UTILITIES_MARKER}'.")
