"""The muon extra beside compiled Trainer: the time that each takes to reach a validation loss."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.inputs import write_jsonl
from benchmarks.models import TOY, create_config, write_config
from benchmarks.processes import (
    Command,
    Figures,
    get_baseline_script,
    get_python_command,
    measure_command,
)
from benchmarks.scripts import copy_extra
from benchmarks.suite import Case, MissingInputError, Suite, SuiteContext
from benchmarks.tables import SuiteResults, format_variant_columns

CONFIG = create_config(4, 128, 384)
BATCH_SIZE = 16
SEQ_LEN = 128
LEARNING_RATES = (1e-3, 2e-3, 4e-3)  # Trainer gets the best of these.
STEP_COUNT = 600  # Muon gets a third of them.
VALIDATION_INTERVAL = 50  # in sequences
BYTE_ID_OFFSET = 3  # The byte tokenizer's first ids are special tokens.
SWEEP_SUFFIX = ", learning rates"


def write_byte_sequences(text: Path, directory: Path) -> Command:
    """Write a text's bytes as training and validation sequences, and return their flags."""
    ids = [byte + BYTE_ID_OFFSET for byte in text.read_bytes()]
    starts = range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)
    sequences = list(dict.fromkeys(tuple(ids[start : start + SEQ_LEN]) for start in starts))
    validation = sequences[::VALIDATION_INTERVAL]
    del validation[len(validation) // 8 * 8 :]  # Trainer drops an incomplete batch of eight.
    del sequences[::VALIDATION_INTERVAL]
    flags = []
    for flag, part in {"--data": sequences, "--eval-data": validation}.items():
        records = ({"input_ids": sequence, "labels": sequence} for sequence in part)
        flags += [flag, write_jsonl(directory / f"{flag.lstrip('-')}.jsonl", records)]
    return flags


def write_adamw_script(muon_script: Path) -> Path:
    """Write the extra without Muon: AdamW with the extra's schedule and embedding learning rate."""
    before, after = muon_script.read_text().split('"muon": True')
    path = muon_script.with_name("train_with_adamw.py")
    path.write_text(f'{before}"muon": False{after}')
    return path


def train(context: SuiteContext, command: Command, step_count: int, seed: int) -> Figures:
    """The index of a run is its seed."""
    with context.create_directory() as out:
        flags = ["--max-steps", step_count, "--seed", seed, "--out", out]
        seconds = measure_command([*command, *flags], context.get_variables())["seconds"]
        last_line = Path(out, "metrics.jsonl").read_text().splitlines()[-1]
    return {"seconds": seconds, "validation loss": json.loads(last_line)["eval_loss"]}


def create_corpus_cases(context: SuiteContext, text: Path) -> Iterator[Case]:
    is_smoke = context.args.smoke
    model = write_config(TOY if is_smoke else CONFIG, context.directory / "model")
    flags = ["--model", model, "--from-scratch", *write_byte_sequences(text, context.directory)]
    flags += ["--seq-len", SEQ_LEN, "--global-batch-size", BATCH_SIZE, "--save-every", 0]
    flags += ["--precision", context.hardware.precision]
    trainer = [*get_python_command(None), get_baseline_script("hf_trainer"), *flags]
    trainer += [] if is_smoke else ["--compile"]
    step_count = 12 if is_smoke else STEP_COUNT

    # The sweep also fills the compiler's cache.
    rates = LEARNING_RATES[:1] if is_smoke else LEARNING_RATES
    variants = {
        str(lr): partial(train, context, [*trainer, "--lr", lr], step_count) for lr in rates
    }
    sweep = Case(text.stem + SWEEP_SUFFIX, dict(variants), max_run_count=1)
    yield sweep
    if not sweep.medians:
        return
    lr_flags = ["--lr", min(sweep.medians, key=lambda lr: sweep.medians[lr]["validation loss"])]

    script = copy_extra("muon", context.directory)
    muon = [*get_python_command(1), script, *flags, "--eval-every", 0]
    adamw = [*get_python_command(1), write_adamw_script(script), *flags, "--eval-every", 0]
    short_count = step_count // 3
    variants = {
        f"`muon`, {short_count} steps": partial(train, context, muon, short_count),
        f"Trainer, {step_count} steps": partial(train, context, trainer + lr_flags, step_count),
    }
    yield Case(text.stem, dict(variants))
    ablation = partial(train, context, adamw + lr_flags, step_count)
    yield Case(text.stem, {f"AdamW, {step_count} steps": ablation}, max_run_count=1)


def create_cases(context: SuiteContext) -> Iterator[Case]:
    if not context.args.text:
        raise MissingInputError("--text")
    for text in context.args.text:
        yield from create_corpus_cases(context, text)


def format_results(results: SuiteResults) -> str:
    results = {name: case for name, case in results.items() if not name.endswith(SWEEP_SUFFIX)}
    return format_variant_columns("Corpus", ("seconds", "validation loss"), results)


SUITE = Suite(create_cases, format_results)
