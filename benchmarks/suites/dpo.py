"""The dpo extra beside TRL, in pairs a second. Both have computed their references beforehand."""

import random
import string
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import models
from benchmarks.inputs import write_jsonl
from benchmarks.processes import LADDER, Command, Figures, get_baseline_script, run_command
from benchmarks.scripts import LONG_RUN_FLAGS, copy_extra
from benchmarks.steps import StepCounts
from benchmarks.suite import Case, Suite, SuiteContext
from benchmarks.tables import format_variant_columns
from llm_ladder.formats.prepared import read_manifest

# The mean tokens of a prompt and of an answer. Six such pairs nearly fill 2,048 tokens.
LENGTHS = [(264, 33), (32, 149)]
PAIRS_PER_UNIT, TOKENS_PER_UNIT = 6, 2048
STEPS_PER_EPOCH = 4
CPU_CONFIG = models.create_config(8, 384, 8_000)  # Its LM head has the share of SmolLM2-135M's.


def write_pairs(path: Path, count: int, prompt_length: int, answer_length: int) -> Path:
    """Write texts of 0.5 to 1.5 times these lengths. The tokenizer has a token for each byte."""
    generator = random.Random(0)
    columns = {}
    means = {"prompt": prompt_length, "chosen": answer_length, "rejected": answer_length}
    for name, mean in means.items():
        lengths = np.linspace(0.5 * mean, 1.5 * mean, count).round().astype(int).tolist()
        generator.shuffle(lengths)
        columns[name] = ["".join(generator.choices(string.ascii_letters, k=n)) for n in lengths]
    return write_jsonl(path, ({name: columns[name][i] for name in columns} for i in range(count)))


def time_epoch(
    context: SuiteContext,
    command: Command,
    rank_count: int | None,
    step_count: int,
    pair_count: int,
    run_index: int,
) -> Figures:
    """The steps differ in their lengths, so a whole epoch is timed, after one that compiles."""
    recording = context.record_training(command, StepCounts(step_count, step_count), rank_count)
    return {
        "pairs/s": pair_count / sum(recording.list_increments("time")),
        "pairs a CPU second": pair_count / sum(recording.list_increments("cpu_time")),
        "peak GB": recording.peak_gb,
    }


def create_cases(context: SuiteContext) -> Iterator[Case]:
    config, unit_count = (models.LLAMA_1B, 4) if context.hardware.gpu_count else (CPU_CONFIG, 1)
    config = models.TOY if context.args.smoke else config
    model = models.write_model(config, context.directory / "model")
    flags = ["--model", model, "--precision", context.hardware.precision, "--eval-fraction", 0]
    flags += ["--lr", 1e-6, *LONG_RUN_FLAGS, *([] if context.args.smoke else ["--compile"])]
    batch_size = PAIRS_PER_UNIT * unit_count
    pair_count = batch_size * STEPS_PER_EPOCH
    for prompt_length, answer_length in LENGTHS[:1] if context.args.smoke else LENGTHS:
        data = context.directory / f"pairs-{prompt_length}"
        pairs = write_pairs(data.with_suffix(".jsonl"), pair_count, prompt_length, answer_length)
        prepare_flags = ["--model", model, "--seq-len", TOKENS_PER_UNIT * unit_count, "--out", data]
        run_command([*LADDER, "prepare", pairs, *prepare_flags])
        ours = [copy_extra("dpo", context.directory), *flags, "--data", data]
        ours += ["--global-batch-size", 1]
        sequence_count = read_manifest(data)["rows"]
        variants = {"Ours": partial(time_epoch, context, ours, 1, sequence_count, pair_count)}
        trl = [get_baseline_script("trl_dpo"), *flags, "--data", pairs]
        trl += ["--global-batch-size", batch_size]
        for name, options in (("grouped", ["--grouped"]), ("by pair", ["--micro-batch-size", 1])):
            arguments = context, [*trl, *options], None, STEPS_PER_EPOCH, pair_count
            variants[f"TRL, {name}"] = partial(time_epoch, *arguments)
        yield Case(f"{prompt_length} and {answer_length}", dict(variants))


SUITE = Suite(create_cases, partial(format_variant_columns, "Prompt and answer", ("pairs/s",)))
