"""The peak memory of the largest CPU rank in a layout, from loading the weights to the export.

The same layout with the built-in toy model is subtracted, which leaves what the model costs.
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from benchmarks import models
from benchmarks.processes import Figures, get_python_command, measure_command
from benchmarks.scripts import get_chapter_script
from benchmarks.suite import Case, Suite, SuiteContext
from benchmarks.tables import format_variant_columns

CONFIG = models.create_config(24, 768, 4096, intermediate_size=2560)
LAYOUTS = {"DDP on 2": (2, 2), "FSDP on 2": (4, 2), "FSDP on 4": (4, 4)}  # a chapter, and its ranks
FLAGS = ["--max-steps", 2, "--seq-len", 8, "--global-batch-size", 8, "--eval-fraction", 0]
# glibc then returns freed tensors to the kernel, so resident memory is live memory.
VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "MALLOC_MMAP_THRESHOLD_": "65536"}


def write_model(config: models.Config, directory: Path) -> Path:
    """Each weight has bytes of its own in this file, since mapped pages count as memory."""
    weights = models.create_overlapping_weights(config)
    path = models.write_config(config, directory) / "model.safetensors"
    save_file({name: weight.clone() for name, weight in weights.items()}, path, {"format": "pt"})
    return directory


def measure_peak_gb(
    context: SuiteContext, chapter: int, rank_count: int, model: Path | str
) -> float:
    command = [*get_python_command(rank_count), get_chapter_script(chapter), *FLAGS]
    with context.create_directory() as out:
        command += ["--precision", "fp32", "--model", model, "--out", out]
        return measure_command(command, VARIABLES)["peak GB"]


def create_cases(context: SuiteContext) -> Iterator[Case]:
    config = models.TOY if context.args.smoke else CONFIG
    model = write_model(config, context.directory / "model")
    weight_count = sum(map(math.prod, models.list_weight_shapes(config).values()))

    def measure_layout(chapter: int, rank_count: int, run_index: int) -> Figures:
        measure = partial(measure_peak_gb, context, chapter, rank_count)
        return {"bytes a weight": (measure(model) - measure("tiny")) * 1e9 / weight_count}

    variants = {name: partial(measure_layout, *layout) for name, layout in LAYOUTS.items()}
    yield Case(f"{weight_count / 1e6:.0f}M", dict(variants), max_run_count=1)


SUITE = Suite(create_cases, partial(format_variant_columns, "Model", ("bytes a weight",)))
