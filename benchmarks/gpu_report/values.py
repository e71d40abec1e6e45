"""The sections that compare a toy run's loss and gradient norm on the GPU with the CPU's."""

import json
import random
import re
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu_report.context import ReportContext
from benchmarks.gpu_report.jobs import SkippedError
from benchmarks.gpu_report.page import PendingCells, Section
from benchmarks.inputs import IGNORE_INDEX, write_jsonl
from benchmarks.models import create_config, write_config, write_model
from benchmarks.processes import (
    LADDER,
    ROOT,
    Command,
    CommandError,
    Variables,
    get_python_command,
    prepend_path,
)
from benchmarks.scripts import copy_extra, get_chapter_script
from llm_ladder import patches

type Metrics = list[dict[str, Any]]

TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2, "fp16": 5e-3, "fp8": 3e-2}  # as in the tests on a CPU
TOY_FLAGS = ["--seq-len", 32, "--global-batch-size", 12, "--max-steps", 6, "--lr", 3e-4]
EXACT_FLAGS = ["--precision", "fp32", "--no-compile"]
RANK_MEMORY_GB = 1.2
DENSE_CONFIG = create_config(4, 128, 384, num_attention_heads=4, num_key_value_heads=2)
MOE_CONFIG = DENSE_CONFIG | {"model_type": "qwen3_moe", "head_dim": 32, "moe_intermediate_size": 64}
MOE_CONFIG |= {"num_experts": 4, "num_experts_per_tok": 2}
LAYOUTS = [(5, ["--pp", 2]), (6, ["--tp", 2]), (7, ["--cpu-offload", "--recompute"])]
EXTRA_FLAGS = {"long-context": ["--cp", 2, "--recompute"], "moe": ["--ep", 2, "--from-scratch"]}
UNSUPPORTED_PATTERN = "needs (peft|torchao)|cannot multiply in FP8"
DESCRIPTION = """\
The largest difference in loss or gradient norm from {reference} on the CPU in fp32, over six steps
on packed sequences. The fp32 run is uncompiled, and resumes after step 3."""
HEADINGS = ["Script", "fp32", "Compiled, in 16 bits or FP8"]


@dataclass(frozen=True)
class Layout:
    name: str
    script: Path
    rank_count: int
    flags: Command = field(default_factory=list)


def write_packed_sequences(path: Path) -> Path:
    """Write three examples a sequence, with very uneven numbers of targets."""
    generator = random.Random(0)
    position_ids = [*range(5), *range(15), *range(10)]
    records = []
    for _ in range(60):
        input_ids = generator.choices(range(3, 300), k=len(position_ids))
        target_fraction = generator.random()
        labels = [x if generator.random() < target_fraction else IGNORE_INDEX for x in input_ids]
        records.append({"input_ids": input_ids, "labels": labels, "position_ids": position_ids})
    return write_jsonl(path, records)


def prepare_preference_pairs(context: ReportContext, model: Path) -> Path:
    generator = random.Random(0)
    records = []
    for _ in range(200):
        first, second = generator.sample(range(1000), 2)
        answers = {"chosen": f" {first + second}", "rejected": f" {first - second}"}
        records.append({"prompt": f"{first}+{second}", **answers})
    directory = context.runner.create_directory()
    source = write_jsonl(directory / "pairs.jsonl", records)
    command = [*LADDER, "prepare", source, "--model", model, "--seq-len", 32]
    context.runner.run_untimed("prepare pairs", [*command, "--out", directory / "pairs"], {}, 0)
    return directory / "pairs"


def write_inputs(context: ReportContext, extras: list[str]) -> Command:
    directory = context.runner.create_directory()
    if "moe" in extras:
        model = write_config(MOE_CONFIG, directory / "model")
    else:
        model = write_model(DENSE_CONFIG, directory / "model")
    if "dpo" in extras:
        return ["--model", model, "--data", prepare_preference_pairs(context, model)]
    return ["--model", model, "--data", write_packed_sequences(directory / "sequences.jsonl")]


def train_toy(
    context: ReportContext,
    layout: Layout,
    inputs: Future[Command],
    launches: list[Command],
    is_on_gpu: bool = True,
) -> Metrics:
    """Start the launcher once for each list of flags in `launches`, in one run directory."""
    variables: Variables = {"RANKS": str(layout.rank_count)}
    launcher: Command = [layout.script.with_name("launch.sh")]
    if not is_on_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    elif layout.rank_count > context.hardware.gpu_count:  # launch.sh would refuse that.
        launcher = [*get_python_command(layout.rank_count), layout.script]
        variables["GLOO_SOCKET_IFNAME"] = "lo"
        variables["PYTHONPATH"] = prepend_path("PYTHONPATH", ROOT / "benchmarks/shared_gpu")
    out = context.runner.create_directory()
    command = [*launcher, *layout.flags, *TOY_FLAGS, *inputs.result()]
    memory_gb = RANK_MEMORY_GB * layout.rank_count * is_on_gpu
    for flags in launches:
        name = " ".join(
            map(str, [layout.name, "on the GPU" if is_on_gpu else "on the CPU", *flags])
        )
        try:
            context.runner.run_untimed(name, [*command, *flags, "--out", out], variables, memory_gb)
        except CommandError as error:
            if re.search(UNSUPPORTED_PATTERN, str(error)):
                raise SkippedError(error) from error
            raise
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def format_difference(tolerance: float, expected: Metrics, actual: Metrics) -> list[str]:
    """A step that overflowed in fp16 has no gradient norm."""
    pairs = [
        (a[k], b[k]) for a, b in zip(expected, actual, strict=True) for k in ("loss", "grad_norm")
    ]
    difference = max(abs(a - b) for a, b in pairs if b is not None)
    return [f"{difference:.0e}" + (", TOO LARGE" if difference > tolerance else "")]


def compare_layout(
    context: ReportContext,
    layout: Layout,
    inputs: Future[Command],
    reference: Future[Metrics],
    precision: str,
) -> list[str | PendingCells]:
    launches = {
        "fp32": [[*EXACT_FLAGS, "--stop-at-step", 3], EXACT_FLAGS],
        precision: [["--precision", precision, "--compile"]],
    }
    row: list[str | PendingCells] = [layout.name]
    for name, flags in launches.items():
        run = context.runner.submit_untimed(train_toy, context, layout, inputs, flags)
        row.append(PendingCells([reference, run], partial(format_difference, TOLERANCES[name])))
    return row


def create_chapter_layout(number: int, rank_count: int, flags: Command) -> Layout:
    name = " ".join(map(str, [f"Chapter {number:02} on {rank_count}", *flags]))
    return Layout(name, get_chapter_script(number), rank_count, flags)


def compare_chapters(context: ReportContext, title: str, layouts: list[Layout]) -> Section:
    section = Section(title, DESCRIPTION.format(reference="chapter 01"), HEADINGS)
    if layouts := [layout for layout in layouts if context.is_selected(layout.name)]:
        submit = context.runner.submit_untimed
        inputs = submit(write_inputs, context, [])
        chapter_01 = create_chapter_layout(1, 1, [])
        reference = submit(train_toy, context, chapter_01, inputs, [EXACT_FLAGS], False)
        precision = context.hardware.precision
        section.rows += [compare_layout(context, x, inputs, reference, precision) for x in layouts]
    return section


def start_values(context: ReportContext) -> Section:
    numbers = [1] if context.is_smoke else [1, 4]
    return compare_chapters(context, "Values", [create_chapter_layout(n, 1, []) for n in numbers])


def start_layouts(context: ReportContext) -> Section:
    """With one GPU, the two ranks share it, which chapter 02 cannot do."""
    ddp_chapter = 2 if context.hardware.gpu_count > 1 else 3
    choices: list[tuple[int, Any]] = [(ddp_chapter, []), (4, []), *LAYOUTS]
    layouts = [create_chapter_layout(number, 2, flags) for number, flags in choices]
    return compare_chapters(context, "Layouts", layouts)


def list_extras() -> list[str]:
    """Return the name of each extra and of each tested combination."""
    paths = patches.find_patches()
    names = [name for name, path in paths.items() if patches.is_extra(path)]
    combinations = patches.TESTED_COMBINATIONS.items()
    return names + [name for name, parts in combinations if paths.keys() >= set(parts)]


def start_extras(context: ReportContext) -> Section:
    section = Section("Extras", DESCRIPTION.format(reference="the same script"), HEADINGS)
    submit = context.runner.submit_untimed
    for name in list_extras():
        if context.is_selected(row_name := f"{name} on 2"):
            extras = name.split("+")
            flags = [flag for extra in extras for flag in EXTRA_FLAGS.get(extra, [])]
            layout = Layout(row_name, copy_extra(name, context.directory), 2, flags)
            inputs = submit(write_inputs, context, extras)
            reference = submit(train_toy, context, layout, inputs, [EXACT_FLAGS], False)
            precision = "fp8" if "fp8" in name else context.hardware.precision
            section.rows.append(compare_layout(context, layout, inputs, reference, precision))
    return section
