"""Prints what `ladder prepare` trains on, what it leaves out, and the training command."""

import math
import os
import shlex
from pathlib import Path
from typing import Any

from llm_ladder.chapters import CHAPTER_NAMES, get_chapter_directory
from llm_ladder.chat.encoding import Example, format_example
from llm_ladder.data.counts import REMARKS, SKIPPED, UNUSED, RecordCounts
from llm_ladder.data.mixing import Mixture
from llm_ladder.data.pairs import format_pair
from llm_ladder.data.sources import Source
from llm_ladder.data.target_model import TargetModel
from llm_ladder.formats.prepared import Row, RowStatistics, read_manifest

MAX_LISTED_ITEMS = 20
DEFAULT_BATCH_SIZE = 16
MAX_BATCH_TOKENS = 2**22


def format_findings(counts: RecordCounts, category: str) -> list[str]:
    findings = counts.findings[category].most_common()
    lines = [
        f"{count:,} {finding} (first: {counts.first_locations[finding]})"
        for finding, count in findings[:MAX_LISTED_ITEMS]
    ]
    if other_count := sum(count for _, count in findings[MAX_LISTED_ITEMS:]):
        lines.append(f"{other_count:,} for other reasons")
    return lines


def print_example(target: TargetModel, row: Row) -> None:
    tokenizer = target.template.tokenizer
    if target.tokenizer.chat_template:
        template_name = "the model's chat template"
    else:
        template_name = "a plain template, as the model has none"
    example = Example(row["tokens"].tolist(), row["labels"].tolist())
    print(f"An example in {template_name}. Only the [[marked]] part is trained on:\n")
    print(format_example(tokenizer, example), end="\n\n")
    if target.replaced_stop_token:
        print(
            f"The model never learned to stop at {target.replaced_stop_token}, so answers end with "
            f"its own {tokenizer.eos_token}, in the saved template too."
        )


def print_pair(tokenizer: Any, row: Row) -> None:
    print("A preference pair. Only the [[marked]] parts are scored:\n")
    print(format_pair(tokenizer, row), end="\n\n")


def print_files(heading: str, files: list[Path]) -> None:
    if not files:
        return
    names = ", ".join(map(str, files[:MAX_LISTED_ITEMS]))
    omitted_count = len(files) - MAX_LISTED_ITEMS
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    print(f"{heading} {names}{suffix}.")


def print_input(sources: list[Source], counts: RecordCounts) -> None:
    for source in sources:
        if source.dataset is not None and source.split:
            print(f"Read the {source.split} split of {source.name}.")
    expanded_sources = [source for source in sources if source.files != [Path(source.name)]]
    print_files("Read", [file for source in expanded_sources for file in source.files])
    print_files("Did not read", [file for source in sources for file in source.unread_files])
    if record_count := counts.used_count + counts.findings[SKIPPED].total():
        print(f"Used {counts.used_count:,} of {record_count:,} records.")
    for line in format_findings(counts, SKIPPED):
        print(f"  Left out {line}")
    for line in format_findings(counts, REMARKS):
        print(f"  Used {line}")
    for finding, count in counts.findings[UNUSED].most_common():
        location = counts.first_locations[finding]
        print(f"  No token comes from {finding}, in {count:,} (first: {location})")


def print_output(
    target: TargetModel, mixture: Mixture, statistics: RowStatistics, chat_tokenizer: Any
) -> None:
    args = target.args
    if args.weights or args.tokens:
        for source in mixture.sources:
            share = source.taken_tokens / statistics.tokens
            epochs = source.taken_tokens / source.token_count
            print(
                f"{share:6.1%} of the tokens are from {source.name}: {source.taken_tokens:,}, "
                f"which is {epochs:.3g} times its {source.token_count:,}."
            )
    if chat_tokenizer and args.packing and not target.uses_packing:
        print(
            f"Packed examples would affect each other in this {target.config.model_type} model, "
            "so each has a sequence of its own."
        )
    length = read_manifest(args.out)["seq_len"]
    fill_fraction = statistics.tokens / statistics.rows / length
    stop_note = f" Answers stop at {chat_tokenizer.eos_token}." if chat_tokenizer else ""
    print(
        f"Packed into {statistics.rows:,} sequences of {length} tokens, {fill_fraction:.1%} full. "
        f"{statistics.trained:,} of {statistics.tokens:,} tokens are trained on.{stop_note}"
    )


def suggest_batch_size(sequence_count: int, length: int) -> int:
    """Return a power of two near the data's square root, so that the step count grows too."""
    batch_size = min(math.sqrt(sequence_count) / 4, MAX_BATCH_TOKENS / length)
    return 2 ** int(math.log2(max(batch_size, 1)))


def format_path(path: str | Path) -> str:
    """Keep a path that begins with a dash from being parsed as a flag."""
    return os.path.join(".", path) if str(path).startswith("-") else str(path)


def print_command(
    target: TargetModel, statistics: RowStatistics, validation_directory: str | None
) -> None:
    args = target.args
    launcher = get_chapter_directory(CHAPTER_NAMES[0]) / "launch.sh"
    if launcher.is_relative_to(Path.cwd()):
        launcher = launcher.relative_to(Path.cwd())
    command = [str(launcher)] if os.access(launcher, os.X_OK) else ["bash", str(launcher)]
    has_pairs = read_manifest(args.out).get("pairs")
    command = ["my-dpo/launch.sh"] if has_pairs else command
    command += ["--model", format_path(args.mended_model or args.model)]
    if args.tokenizer or target.lacked_eos:  # A chapter may need the repaired copy.
        command += ["--tokenizer", format_path(args.out)]
    if target.from_scratch and args.model != "tiny":
        command.append("--from-scratch")
    command += ["--data", format_path(args.out)]
    if validation_directory:
        command += ["--eval-data", format_path(args.out / validation_directory)]
    # For little data, a chapter lowers its batch size and adds epochs by itself.
    batch_size = suggest_batch_size(statistics.rows, args.seq_len)
    if batch_size > DEFAULT_BATCH_SIZE:
        command += ["--global-batch-size", str(batch_size)]
    command += ["--out", f"runs/{args.out.resolve().name}"]
    if has_pairs:
        print(f"Wrote {args.out}: give it to the dpo extra as --data:\n\nladder copy dpo my-dpo")
    else:
        print(f"Wrote {args.out}: give it to any chapter as --data. On one device:\n")
    print(shlex.join(command))
