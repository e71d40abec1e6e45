"""`ladder upgrade`: a run of an earlier release becomes one that the current chapters resume."""

import argparse
from pathlib import Path

SUMMARY = "migrate a run of an earlier release, so that it resumes as the same run"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory")


def run(args: argparse.Namespace) -> None:
    from llm_ladder.formats.upgrade import upgrade_run

    upgrade_run(args.run)
