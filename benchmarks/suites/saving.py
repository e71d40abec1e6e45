"""How long a save blocks the training loop."""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.models import TOY, create_config
from benchmarks.processes import Command, Figures, get_baseline_script
from benchmarks.scripts import get_chapter_script
from benchmarks.steps import StepCounts
from benchmarks.suite import Case, Suite, SuiteContext
from benchmarks.suites.throughput import GPU_SHAPES, Shape
from benchmarks.tables import format_variant_columns

SAVE_INTERVAL = 4
STEP_COUNTS = StepCounts(0, 4 * SAVE_INTERVAL + 1)
CPU_SHAPE = Shape(create_config(8, 512, 32_000), 1, 256)


def measure_pause(
    context: SuiteContext, command: Command, rank_count: int | None, run_index: int
) -> Figures:
    """The first save is left out, since it allocates the host's copy."""
    steps = context.record_training(command, STEP_COUNTS, rank_count, ("--forward-times",)).steps
    saved_steps = steps[2 * SAVE_INTERVAL - 1 :: SAVE_INTERVAL]
    return {"seconds": median(step["next_forward_time"] - step["time"] for step in saved_steps)}


def create_cases(context: SuiteContext) -> Iterator[Case]:
    shape = GPU_SHAPES[0] if context.hardware.gpu_count else CPU_SHAPE
    shape = Shape(TOY, 1, 64) if context.args.smoke else shape
    flags = [*shape.write_inputs(context, STEP_COUNTS.total), "--save-every", SAVE_INTERVAL]
    chapter = [get_chapter_script(3), "--no-compile", *flags]
    trainer = [get_baseline_script("hf_trainer"), *flags]
    variants = {
        "Chapter 03": partial(measure_pause, context, chapter, 1),
        "Trainer": partial(measure_pause, context, trainer, None),
    }
    yield Case(str(shape), dict(variants))


SUITE = Suite(create_cases, partial(format_variant_columns, "Shape", ("seconds",)))
