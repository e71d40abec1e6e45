"""Carry an uncommitted edit of one chapter's train_llm.py into all the chapters after it."""

import argparse
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from . import ROOT, list_chapters


def merge_edit(source: Path, target: Path, base: str) -> bool:
    """Apply to `target` what changed in `source` since `base`. Return False on a conflict."""
    name = source.relative_to(ROOT).as_posix()
    before = subprocess.run(["git", "show", f"{base}:{name}"], cwd=ROOT, stdout=subprocess.PIPE)
    if before.returncode:
        sys.exit(f"{name} is not in {base}. Commit a new chapter before carrying from it.")
    with tempfile.NamedTemporaryFile() as ancestor:
        ancestor.write(before.stdout)
        ancestor.flush()
        labels = ["-L", target.parent.name, "-L", base, "-L", source.parent.name]
        command = ["git", "merge-file", *labels, str(target), ancestor.name, str(source)]
        return subprocess.run(command).returncode == 0


def main() -> None:
    names = [chapter.name for chapter in list_chapters()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chapter", type=lambda path: Path(path).name, choices=names)
    parser.add_argument("--base", default="HEAD", help="the commit before the edit")
    args = parser.parse_args()
    for source, target in pairwise(list_chapters()[names.index(args.chapter) :]):
        if not merge_edit(source / "train_llm.py", target / "train_llm.py", args.base):
            sys.exit(
                f"Conflict in {target.name}/train_llm.py. Resolve it, then continue with:\n"
                f"  python -m scripts.chain.carry {target.name} --base {args.base}"
            )
        print(f"carried into {target.name}")


if __name__ == "__main__":
    main()
