"""The `ladder` entry point: builds the parser from llm_ladder.commands, and reports errors."""

import argparse
import io
import sys
from importlib import import_module

from llm_ladder.errors import UsageError

COMMAND_NAMES = ("prepare", "generate", "plan", "plot", "watch", "upgrade", "copy")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ladder", description="Before and after training.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name in COMMAND_NAMES:
        command = import_module(f"llm_ladder.commands.{name}")
        subparser = subparsers.add_parser(
            name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False
        )
        command.add_arguments(subparser)
    return parser


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    """Parse a command line. Only a command that declares `flags` receives unknown arguments."""
    parser = build_parser()
    args, unknown_arguments = parser.parse_known_args(arguments)
    if "flags" in args:
        args.flags = unknown_arguments
    elif unknown_arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    return args


def main() -> None:
    args = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may not encode the user's text.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        import_module(f"llm_ladder.commands.{args.command}").run(args)
    except (UsageError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
