"""SFT, LoRA and QLoRA beside TRL: one epoch, from a CSV file's first two columns to a model."""

import csv
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.processes import (
    LADDER,
    ROOT,
    Command,
    Figures,
    Variables,
    get_baseline_script,
    get_python_command,
    prepend_path,
    run_command,
)
from benchmarks.scripts import copy_extra, get_chapter_script
from benchmarks.suite import Case, MissingInputError, Suite, SuiteContext
from benchmarks.tables import format_variant_columns

VALIDATION_ROW_COUNT = 32  # They follow the rows that are trained on.
VALIDATION_SEQ_LEN = 1024
TORCHAO_DIRECTORY = Path(sys.prefix, "torchao")  # The Makefile installs it off the default path.
SAVE_FIRST_BLOCKS = """
import sys, transformers
name, layer_count, out = sys.argv[1:]
options = {"num_hidden_layers": int(layer_count), "use_kernels": False}
transformers.AutoModelForCausalLM.from_pretrained(name, **options).save_pretrained(out)
transformers.AutoTokenizer.from_pretrained(name).save_pretrained(out)
"""


@dataclass(frozen=True)
class Method:
    name: str
    extra: str | None
    seq_len: int
    packed_batch_size: int
    padded_batch_size: int  # With examples of 250 tokens, a step then has as many tokens.


METHODS = [
    Method("LoRA", "lora", 2048, 1, 8),
    Method("QLoRA", "qlora", 2048, 1, 8),
    Method("SFT", None, 2048, 1, 8),
    Method("SFT", None, 512, 2, 4),
]


@dataclass(frozen=True)
class Inputs:
    model: Path | str
    train_csv: Path
    validation_data: Path  # a prepared directory


def write_csv(path: Path, rows: list[list[str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("prompt", "completion"), *rows])
    return path


def write_inputs(context: SuiteContext) -> Inputs:
    args = context.args
    with args.csv.open(encoding="utf-8-sig", newline="") as file:
        records = islice(csv.reader(file), 1, 1 + args.rows + VALIDATION_ROW_COUNT)
        rows = [record[:2] for record in records]
    if len(rows) < args.rows + VALIDATION_ROW_COUNT:
        raise MissingInputError(f"{args.rows + VALIDATION_ROW_COUNT} rows in --csv")
    model = context.directory / "model" if args.layers else args.model
    if args.layers:
        run_command([sys.executable, "-c", SAVE_FIRST_BLOCKS, args.model, args.layers, model])
    validation_csv = write_csv(context.directory / "validation.csv", rows[args.rows :])
    validation_data = context.directory / "validation"
    flags = ["--model", model, "--seq-len", VALIDATION_SEQ_LEN, "--out", validation_data]
    run_command([*LADDER, "prepare", validation_csv, *flags])
    train_csv = write_csv(context.directory / "train.csv", rows[: args.rows])
    return Inputs(model, train_csv, validation_data)


def evaluate_model(context: SuiteContext, inputs: Inputs, model: Path) -> float:
    """Chapter 01 scores every variant's model. It trains on nothing, so any --data will do."""
    flags = ["--model", model, "--eval-data", inputs.validation_data, "--eval-only"]
    command = [sys.executable, get_chapter_script(1), *flags, "--out", model.parent / "evaluation"]
    output = run_command(command, context.get_variables())
    return json.loads(output.splitlines()[-1])["eval_loss"]


def get_variables(context: SuiteContext, method: Method, directory: Path) -> Variables:
    variables = context.get_variables() | {"HF_DATASETS_CACHE": str(directory / "datasets")}
    if method.extra == "qlora":
        variables["PYTHONPATH"] = prepend_path("PYTHONPATH", ROOT, TORCHAO_DIRECTORY)
    return variables


def create_commands(
    context: SuiteContext, inputs: Inputs, method: Method, variant: str, directory: Path
) -> list[Command]:
    flags: Command = ["--model", inputs.model, "--seq-len", method.seq_len]
    prepare = [*LADDER, "prepare", inputs.train_csv, *flags, "--out", directory / "prepared"]
    flags += ["--lr", 1e-3, "--lora-rank", 16] if method.extra else ["--lr", 1e-4]
    flags += ["--precision", context.hardware.precision, "--out", directory / "run"]
    flags += ["--eval-fraction", 0, "--global-batch-size"]
    if variant == "Ours":
        script = [sys.executable, get_chapter_script(1)]
        if method.extra:
            script = [*get_python_command(1), copy_extra(method.extra, context.directory)]
        data_flags = ["--data", directory / "prepared"]
        return [prepare, [*script, *data_flags, *flags, method.packed_batch_size]]
    trl = [sys.executable, get_baseline_script("trl_sft"), "--data", inputs.train_csv]
    trl += ["--quantize"] if method.extra == "qlora" else []
    if variant == "TRL, packed":
        return [[*trl, "--packing", *flags, method.packed_batch_size]]
    return [[*trl, *flags, method.padded_batch_size]]


def fine_tune(
    context: SuiteContext, inputs: Inputs, method: Method, variant: str, run_index: int
) -> Figures:
    with context.create_directory() as name:
        directory = Path(name)
        commands = create_commands(context, inputs, method, variant, directory)
        start_time = time.perf_counter()
        for command in commands:
            run_command(command, get_variables(context, method, directory))
        figures = {"seconds": time.perf_counter() - start_time}
        if run_index == 0:  # The other runs have the same seed, and so the same loss.
            figures["validation loss"] = evaluate_model(context, inputs, directory / "run/model")
    return figures


def create_cases(context: SuiteContext) -> Iterator[Case]:
    if not context.args.csv:
        raise MissingInputError("--csv")
    inputs = write_inputs(context)
    size = f"{context.args.rows} rows"
    size += f", {context.args.layers} layers" if context.args.layers else ""
    for method in METHODS[:1] if context.args.smoke else METHODS:
        run = partial(fine_tune, context, inputs, method)
        variants = {name: partial(run, name) for name in ("Ours", "TRL, packed", "TRL, grouped")}
        yield Case(f"{method.name}, {size}, {method.seq_len}", dict(variants))


SUITE = Suite(create_cases, partial(format_variant_columns, "Run", ("seconds", "validation loss")))
