"""`ladder generate`: a trained model's answer to a prompt."""

import argparse

from llm_ladder.commands.arguments import create_number_parser

SUMMARY = "print a trained model's answer to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL_DIR", help="a run's model, adapter or checkpoint, or a Hub id")
    add("--prompt", required=True, help="the text, or - to read it from standard input")
    add("--system", help="a system turn to put first")
    add("--think", action=argparse.BooleanOptionalAction, help="default: as the template has it")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=create_number_parser(int, 1), default=256, help="default: 256")
    add(
        "--temperature",
        type=create_number_parser(float, 0),
        default=0,
        help="above 0: sample (default: 0)",
    )
    add(
        "--top-p",
        type=create_number_parser(float, 0, 1),
        default=1.0,
        help="when sampling (default: 1)",
    )
    add("--seed", type=int, help="when sampling (default: a new one)")


def run(args: argparse.Namespace) -> None:
    from llm_ladder.models.generation import print_answer

    print_answer(args)
