"""The throughput of a training step, on one device and on two ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import mean, median

from benchmarks import models
from benchmarks.inputs import write_sequences
from benchmarks.models import Config, create_config, write_model
from benchmarks.processes import Command, Figures, get_baseline_script
from benchmarks.scripts import LONG_RUN_FLAGS, get_chapter_script
from benchmarks.steps import StepCounts
from benchmarks.suite import RELEASED, Case, MissingInputError, Suite, SuiteContext
from benchmarks.tables import format_variant_columns

WARM_UP_STEP_COUNT = 2


@dataclass(frozen=True)
class Shape:
    config: Config
    batch_size: int
    seq_len: int
    is_packed: bool = False

    def __str__(self) -> str:
        model = f"{self.config['num_hidden_layers']}x{self.config['hidden_size']}"
        batch = f"{self.batch_size}x{self.seq_len}" + (", packed" if self.is_packed else "")
        return f"{model}, {self.config['vocab_size'] // 1000}k, {batch}"

    def write_inputs(self, context: SuiteContext, step_count: int) -> Command:
        """Return the flags that every variant takes."""
        model = write_model(self.config, context.directory / "model")
        sizes = self.batch_size * (step_count + 2), self.config["vocab_size"], self.seq_len
        data = write_sequences(context.directory / "data.jsonl", *sizes, self.is_packed)
        flags = ["--model", model, "--data", data, "--eval-fraction", 0, *LONG_RUN_FLAGS]
        flags += ["--seq-len", self.seq_len, "--global-batch-size", self.batch_size]
        return [*flags, "--precision", context.hardware.precision]


# The first shape of each list is also that of the two ranks.
CPU_SHAPES = [
    Shape(create_config(4, 256, 32_000), 8, 256),
    Shape(create_config(4, 128, 128_256), 1, 2048),
    Shape(create_config(8, 384, 8_000), 2, 1024),
    Shape(create_config(8, 384, 8_000), 2, 1024, is_packed=True),
    Shape(models.SMOLLM2_135M, 2, 256),
]
GPU_SHAPES = [Shape(models.LLAMA_1B, 4, 4096), Shape(create_config(4, 1024, 128_256), 1, 2048)]
SMOKE_SHAPES = [Shape(models.TOY, 2, 64)]
# A layout's chapter and flags, and the flags of the same layout in `accelerate`.
LAYOUTS: dict[str, tuple[int, Command, Command | None]] = {
    "02, DDP": (2, [], []),
    "04, FSDP": (4, [], ["--fsdp"]),
    "05, pipeline": (5, ["--pp", 2], None),
    "06, tensor parallelism": (6, ["--tp", 2], None),
    "07, offload": (7, ["--cpu-offload"], None),
}


def get_shapes(context: SuiteContext) -> list[Shape]:
    if context.args.smoke:
        return SMOKE_SHAPES
    return GPU_SHAPES if context.hardware.gpu_count else CPU_SHAPES


def time_steps(
    context: SuiteContext, shape: Shape, command: Command, rank_count: int | None, run_index: int
) -> Figures:
    counts = StepCounts(WARM_UP_STEP_COUNT, context.args.steps)
    recording = context.record_training(command, counts, rank_count)
    average = mean if context.hardware.gpu_count else median  # A GPU is awaited only at the ends.
    return {
        "tokens/s": shape.batch_size * shape.seq_len / average(recording.list_increments("time")),
        "CPU seconds a step": recording.get_median("cpu_time"),
        "peak GB": recording.peak_gb,
    }


def create_variants(
    context: SuiteContext, shape: Shape, commands: dict[str, Command], rank_count: int | None
) -> dict[str, Callable[[int], Figures]]:
    flags = shape.write_inputs(context, WARM_UP_STEP_COUNT + context.args.steps)
    return {
        name: partial(time_steps, context, shape, [*command, *flags], rank_count)
        for name, command in commands.items()
    }


def get_compile_flags(context: SuiteContext) -> Command:
    return [] if context.args.smoke else ["--compile"]


def create_one_device_cases(context: SuiteContext) -> Iterator[Case]:
    compile_flags = get_compile_flags(context)
    trainer = get_baseline_script("hf_trainer")
    commands = {
        "Chapter 01": [get_chapter_script(1), *compile_flags],
        "Trainer": [trainer, *compile_flags],
        "Trainer, uncompiled": [trainer],
    }
    if context.args.released:
        commands[RELEASED] = [get_chapter_script(1, context.args.released), *compile_flags]
    for shape in get_shapes(context):
        # On packed sequences, Trainer would also compute the attention between examples.
        selected = {k: x for k, x in commands.items() if not (shape.is_packed and trainer in x)}
        yield Case(str(shape), create_variants(context, shape, selected, None))


def create_two_rank_cases(context: SuiteContext) -> Iterator[Case]:
    if context.hardware.gpu_count == 1:
        raise MissingInputError("two GPUs, or none")
    compile_flags = get_compile_flags(context)
    for name, (number, flags, accelerate_flags) in LAYOUTS.items():
        commands = {"Chapter": [get_chapter_script(number), *flags, *compile_flags]}
        if accelerate_flags is not None:
            accelerate = [get_baseline_script("accelerate_loop"), *accelerate_flags]
            commands["`accelerate`"] = [*accelerate, *compile_flags]
        if context.args.released:
            script = get_chapter_script(number, context.args.released)
            commands[RELEASED] = [script, *flags, *compile_flags]
        yield Case(name, create_variants(context, get_shapes(context)[0], commands, 2))


ONE_DEVICE = Suite(create_one_device_cases, partial(format_variant_columns, "Shape", ("tokens/s",)))
TWO_RANKS = Suite(create_two_rank_cases, partial(format_variant_columns, "Layout", ("tokens/s",)))
