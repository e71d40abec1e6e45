"""Bring the patches in extras/ up to date with uncommitted edits of their chapters."""

import subprocess
import sys
import tempfile
from pathlib import Path

from llm_ladder import patches

from . import ROOT
from .write_patch import write_patch


def merge_chapter_edit(patch: Path) -> str | None:
    """Return the patched script with the chapter's edit merged into it, or None on a conflict."""
    name = f"{patches.get_base_chapter(patch)}/train_llm.py"
    committed = subprocess.check_output(["git", "show", f"HEAD:{name}"], cwd=ROOT, text=True)
    with tempfile.TemporaryDirectory() as directory:
        ancestor, merged = Path(directory, "ancestor"), Path(directory, "merged")
        ancestor.write_text(committed)
        merged.write_text(patches.apply_patch(patch, patches.read_base_source(patch, committed)))
        result = subprocess.run(["git", "merge-file", merged, ancestor, ROOT / name])
        return None if result.returncode else merged.read_text()


def main() -> None:
    # A required patch is rewritten before those that require it, and none before all are merged.
    paths = sorted(patches.find_patches().values(), key=patches.list_required_patches)
    sources = {patch: merge_chapter_edit(patch) for patch in paths}
    if conflicts := [patch.stem for patch, source in sources.items() if source is None]:
        sys.exit(f"Your edit conflicts with {', '.join(conflicts)}. No patch was changed.")
    for patch, source in sources.items():
        write_patch(patch, str(source))


if __name__ == "__main__":
    main()
