"""Rewrite a patch in extras/ from an edited copy of its script, keeping its description."""

import argparse
import difflib
import re
from pathlib import Path

from llm_ladder import patches
from llm_ladder.errors import UsageError

# Edits are read as patches. Extras get only the context that locates a hunk, so that they combine.
EDIT_CONTEXT_LINES = 2


def find_heading(lines: list[str]) -> str:
    """Return the last top-level definition in `lines`, such as " def main"."""
    headings = re.findall(r"^(?:def|class) \w+", "".join(lines), re.MULTILINE)
    return f" {headings[-1]}" if headings else ""


def format_hunks(old_source: str, new_source: str, context_lines: int) -> str:
    """Return a unified diff in which each hunk's text occurs once when that hunk is applied."""
    old, new = old_source.splitlines(keepends=True), new_source.splitlines(keepends=True)
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    output = []
    for group in matcher.get_grouped_opcodes(context_lines):
        _, old_start, _, new_start, _ = group[0]
        _, _, old_end, _, new_end = group[-1]
        current_source = "".join(new[:new_start] + old[old_start:])
        # Earlier hunks are applied by now, so additional context comes from the new text.
        start = new_start
        while current_source.count("".join(new[start:new_start] + old[old_start:old_end])) > 1:
            start -= 1
        extra_count = new_start - start
        old_range = f"{old_start - extra_count + 1},{old_end - old_start + extra_count}"
        heading = find_heading(old[:old_start])
        output.append(f"@@ -{old_range} +{start + 1},{new_end - start} @@{heading}\n")
        output += [f" {line}" for line in new[start:new_start]]
        for tag, old_first, old_last, new_first, new_last in group:
            prefix = " " if tag == "equal" else "-"
            output += [prefix + line for line in old[old_first:old_last]]
            output += [f"+{line}" for line in new[new_first:new_last] if tag != "equal"]
    return "".join(output)


def write_patch(patch: Path, new_source: str) -> None:
    header = patch.read_text().partition("\n@@ ")[0].rstrip("\n")
    context_lines = 0 if patches.is_extra(patch) else EDIT_CONTEXT_LINES
    hunks = format_hunks(patches.read_base_source(patch), new_source, context_lines)
    patch.write_text(f"{header}\n{hunks}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=patches.find_patches())
    parser.add_argument("script", type=Path, help="the edited train_llm.py of `ladder copy NAME`")
    args = parser.parse_args()
    patch = patches.find_patches()[args.name]
    write_patch(patch, args.script.read_text())
    try:
        patches.check_lesson_only(patch)
    except UsageError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
