"""The host's work in chapter 07's offloaded update, with one micro-batch a step."""

import json
from collections.abc import Iterator
from functools import partial

from benchmarks.models import TOY, create_config
from benchmarks.processes import ROOT, Command, Figures, get_python_command, run_command
from benchmarks.scripts import get_chapter_script
from benchmarks.suite import RELEASED, Case, Suite, SuiteContext
from benchmarks.suites.throughput import Shape
from benchmarks.tables import format_variant_columns

SHAPE = Shape(create_config(4, 2048, 2000), 1, 8)  # Its state is far larger than a CPU's caches.
STEP_COUNT = 5


def measure_update(context: SuiteContext, command: Command, run_index: int) -> Figures:
    probe = [*get_python_command(1), ROOT / "benchmarks/update_probe.py"]
    variables = context.get_variables() | {"CUDA_VISIBLE_DEVICES": ""}
    with context.create_directory() as out:
        output = run_command([*probe, *command, "--out", out], variables)
    return json.loads(output.splitlines()[-1])


def create_cases(context: SuiteContext) -> Iterator[Case]:
    shape = Shape(TOY, 1, 8) if context.args.smoke else SHAPE
    flags = [*shape.write_inputs(context, STEP_COUNT), "--cpu-offload"]
    flags += ["--max-grad-norm", 1e-3]  # So that every step is clipped.
    scripts = {"Chapter 07": get_chapter_script(7)}
    if context.args.released:
        scripts[RELEASED] = get_chapter_script(7, context.args.released)
    variants = {name: partial(measure_update, context, [x, *flags]) for name, x in scripts.items()}
    yield Case("Clipped", dict(variants))


SUITE = Suite(
    create_cases, partial(format_variant_columns, "Update", ("bytes a weight", "seconds"))
)
