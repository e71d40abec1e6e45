"""`ladder watch`: a live run in the terminal, with the GPUs of its nodes."""

import argparse
from pathlib import Path

from llm_ladder.commands.arguments import create_number_parser

SUMMARY = "follow a live run in the terminal"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run directory")
    add("--hosts", help="a hosts file, or comma-separated host names: also show their GPUs")
    add("--interval", type=create_number_parser(float, 0.1), default=2, help="seconds (default: 2)")
    add("--once", action="store_true", help="print one view and exit")


def run(args: argparse.Namespace) -> None:
    from llm_ladder.monitoring.gpu_status import parse_hosts
    from llm_ladder.monitoring.view import watch_run

    hosts = [] if args.hosts is None else parse_hosts(args.hosts)
    watch_run(args.run, hosts, args.interval, args.once)
