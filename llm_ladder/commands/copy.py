"""`ladder copy`: a standalone copy of a chapter, with any patches applied."""

import argparse
import shlex
from pathlib import Path

from llm_ladder.copying import collect_contents, write_contents

SUMMARY = "put a chapter, with all that its launchers need, into a directory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a chapter (04-fsdp), an extra (lora), two extras (lora+dpo) or an edit (z-loss)",
    )
    parser.add_argument("directory", type=Path, metavar="DIR")


def run(args: argparse.Namespace) -> None:
    contents = collect_contents(Path(args.name).name.removesuffix(".patch"))
    write_contents(contents, args.directory)
    launcher = shlex.quote(str(args.directory.absolute() / "launch.sh"))
    print(f"Copied {len(contents)} files. Train with: {launcher}")
