"""`ladder prepare` beside `datasets.map`, and how the size of prepared data affects start-up.

Each figure is of a whole process, imports included.
"""

import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.inputs import write_text
from benchmarks.models import create_config, write_config
from benchmarks.processes import (
    LADDER,
    Command,
    Figures,
    get_baseline_script,
    measure_command,
    run_command,
)
from benchmarks.scripts import get_chapter_script
from benchmarks.suite import Case, Suite, SuiteContext
from benchmarks.tables import format_figure_columns

SEQ_LEN = 1024
TEXT_MEGABYTES = (5, 50)
TOKEN_COUNTS = (10**6, 10**9)
FIGURE_NAMES = ("seconds", "CPU seconds", "peak GB")


def get_prepare_command(context: SuiteContext, *arguments: object) -> Command:
    return [*LADDER, "prepare", "--model", context.args.model, "--seq-len", SEQ_LEN, *arguments]


def measure_tokenization(context: SuiteContext, command: Command, run_index: int) -> Figures:
    with context.create_directory() as directory:
        variables = {"HF_DATASETS_CACHE": f"{directory}/cache"}
        figures = measure_command([*command, "--out", f"{directory}/out"], variables)
        disk_bytes = sum(path.stat().st_size for path in Path(directory).rglob("*.arrow"))
    return figures | {"disk MB": disk_bytes / 1e6}


def create_tokenization_cases(context: SuiteContext) -> Iterator[Case]:
    for megabytes in (0.1,) if context.args.smoke else TEXT_MEGABYTES:
        text = write_text(context.directory / "text.txt", megabytes)
        baseline = [sys.executable, get_baseline_script("datasets_map"), "--data", text]
        commands = {
            "`ladder prepare`": get_prepare_command(context, text),
            "`datasets.map`": [*baseline, "--model", context.args.model, "--seq-len", SEQ_LEN],
        }
        variants = {k: partial(measure_tokenization, context, x) for k, x in commands.items()}
        yield Case(f"{megabytes} MB", dict(variants))


def measure_first_step(context: SuiteContext, model: Path, data: Path, run_index: int) -> Figures:
    flags = ["--model", model, "--from-scratch", "--data", data, "--max-steps", 1]
    flags += ["--global-batch-size", 1, "--precision", "fp32"]
    with context.create_directory() as out:
        return measure_command([sys.executable, get_chapter_script(1), *flags, "--out", out])


def create_startup_cases(context: SuiteContext) -> Iterator[Case]:
    """Each directory repeats one small text, and so has the same small validation split."""
    model = write_config(create_config(1, 64, 384), context.directory / "model")
    text = write_text(context.directory / "text.txt", 1)
    for token_count in TOKEN_COUNTS[:1] if context.args.smoke else TOKEN_COUNTS:
        data = context.directory / str(token_count)
        run_command(get_prepare_command(context, text, "--tokens", token_count, "--out", data))
        actual_count = json.loads((data / "prepared.json").read_text())["tokens"]
        variants = {"Chapter 01, one step": partial(measure_first_step, context, model, data)}
        yield Case(f"{actual_count / 1e6:,.0f} million tokens", dict(variants))


TOKENIZATION = Suite(
    create_tokenization_cases, partial(format_figure_columns, "Text", (*FIGURE_NAMES, "disk MB"))
)
DATA_STARTUP = Suite(create_startup_cases, partial(format_figure_columns, "Data", FIGURE_NAMES))
