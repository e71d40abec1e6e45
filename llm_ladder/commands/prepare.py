"""`ladder prepare`: text, chats and token ids become the sequences that a chapter trains on."""

import argparse
from pathlib import Path

from llm_ladder.commands.arguments import create_number_parser
from llm_ladder.errors import UsageError

SUMMARY = "turn chats, prompts with answers, preference pairs or text into training data"
MAX_TOKENS = 1e12


def parse_condition(text: str) -> tuple[str, str]:
    column, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"{text} does not have the form COLUMN=VALUE")
    return column.strip().lower(), value.strip().lower()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="*",
        metavar="SOURCE",
        help="file, directory, glob, Hub id or prepared directory (default: the built-in text)",
    )
    add("--model", required=True, help="Hub id or directory of the model to be trained")
    add("--tokenizer", help="Hub id, directory or tokenizer.json (default: the model's)")
    add("--seq-len", type=create_number_parser(int, 2), required=True, help="tokens a sequence")
    add("--out", type=Path, required=True, help="a new directory, to give to --data")
    add("--prompt-column", help="default: prompt")
    add("--completion-column", help="default: completion")
    add("--messages-column", help="of chats (default: messages)")
    add("--pairs", action="store_true", help="read `chosen` and `rejected`, even beside a chat")
    add("--text-column", help="of plain text (default: text)")
    add(
        "--drop-where",
        action="append",
        default=[],
        type=parse_condition,
        metavar="COLUMN=VALUE",
        help="leave out the records with this value, such as label=false",
    )
    add(
        "--ignore-column",
        action="append",
        default=[],
        metavar="COLUMN",
        help="train on a record even if this column seems to reject it",
    )
    add(
        "--exclude",
        nargs="*",
        action="extend",
        default=[],
        metavar="SOURCE",
        help="validation data: leave out every record that it has too",
    )
    add("--special-tokens", action="store_true", help="read `</s>` in plain text as that token")
    add("--quotes", choices=["csv", "literal"], help="whether a table's cells are quoted")
    add("--data-config", help="subset of a Hub dataset")
    add("--split", default="train", help="of a directory or Hub dataset (default: train)")
    add(
        "--no-packing",
        dest="packing",
        action="store_false",
        help="one example a sequence (default: only if the model needs that)",
    )
    add(
        "--weights",
        nargs="+",
        type=create_number_parser(float, 1e-9),
        help="each source's share of the tokens",
    )
    add(
        "--tokens",
        type=create_number_parser(float, 1),
        help="size of the result, up to 1e12 (default: no sequence is repeated)",
    )
    add("--workers", type=create_number_parser(int, 1), help="processes (default: one a core)")
    add("--from-scratch", action="store_true", help="the model's weights will not be used")
    add("--mended-model", type=Path, metavar="DIR", help="copy it there, with embeddings for all")


def run(args: argparse.Namespace) -> None:
    if args.tokens and args.tokens > MAX_TOKENS:
        raise UsageError(
            f"--tokens {args.tokens:g} is above the limit of {MAX_TOKENS:g} for one directory. "
            "Prepare several, or repeat the data with a chapter's --epochs."
        )
    from llm_ladder.data.preparation import prepare_data

    prepare_data(args)
