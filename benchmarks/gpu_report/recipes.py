"""The sections that run one rank of each recipe with rehearse.py."""

import json
import shutil
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import linear_regression, mean

from benchmarks.gpu_report.context import GPUS_PER_NODE, ReportContext, add_memory_margin
from benchmarks.gpu_report.jobs import ProbedJob, ProbedResult
from benchmarks.gpu_report.page import PendingCells, Section
from benchmarks.gpu_report.throughput import WARM_UP_CHANGES
from benchmarks.models import Config, write_config
from benchmarks.processes import ROOT, Command
from benchmarks.scripts import copy_extra, get_chapter_script
from benchmarks.steps import StepCounts
from llm_ladder.patches import find_patches
from llm_ladder.planning.estimate import Estimate
from llm_ladder.planning.request import find_built_in_config

REHEARSAL = get_chapter_script(7).with_name("rehearse.py")
NODE_COUNTS = {"70b": 4, "405b": 8}  # The other recipes are for one node.
REDUCED_LAYER_COUNTS = (3, 5)  # for a recipe that offloads
STEP_COUNTS = StepCounts(1, 1)
HEADINGS = ["Recipe", "GPUs", "Tokens/s/GPU", "Peak GB", "Reserved GB"]
HEADINGS += ["Planned tokens/s/GPU", "Planned GB"]
DESCRIPTION = f"""\
One rank runs one micro-batch a step, and its collectives return at once. So the planner's figures
are for that step without the network. A recipe that offloads is extrapolated linearly from
{REDUCED_LAYER_COUNTS[0]} and {REDUCED_LAYER_COUNTS[1]} layers."""


@dataclass(frozen=True)
class Recipe:
    name: str
    rehearsal: Path
    flags: Command  # without --model, and with a global batch of one micro-batch for each rank
    config: Config
    node_count: int
    rank_tokens: float  # of a step


def read_recipe(name: str, path: Path, rehearsal: Path) -> Recipe:
    lines = [line.split() for line in path.read_text().splitlines()]
    values = {flag: arguments for flag, *arguments in lines}
    built_in = find_built_in_config(values.pop("--model")[0])
    assert built_in, f"{path} names a model without a bundled config"
    node_count = NODE_COUNTS.get(path.stem, 1)
    gpu_count = node_count * GPUS_PER_NODE
    dp_size = gpu_count // int(values.get("--tp", ["1"])[0])
    batch_size = int(values["--micro-batch-size"][0]) * dp_size
    values["--global-batch-size"] = [str(batch_size)]
    flags = [word for flag, arguments in values.items() for word in (flag, *arguments)]
    rank_tokens = batch_size * int(values["--seq-len"][0]) / gpu_count
    return Recipe(
        name, rehearsal, flags, json.loads(built_in[1].read_text()), node_count, rank_tokens
    )


def get_flags(context: ReportContext, recipe: Recipe, changes: Config) -> Command:
    model = write_config(recipe.config | changes, context.runner.create_directory())
    return ["--model", model, "--from-scratch", *recipe.flags]


def create_job(context: ReportContext, recipe: Recipe, changes: Config) -> ProbedJob:
    flags = get_flags(context, recipe, changes)
    memory_gb = add_memory_margin(context.predict_run(flags, None, recipe.node_count))
    # With --cpu-offload, a step's update happens in the next step's forward pass.
    command = [recipe.rehearsal, "--nodes", recipe.node_count, "--steps", STEP_COUNTS.total + 2]
    name = f"recipe {recipe.name} with {(recipe.config | changes)['num_hidden_layers']} layers"
    return ProbedJob(name, command + flags, memory_gb, STEP_COUNTS)


def format_results(
    recipe: Recipe, estimate: Estimate, layer_counts: list[int], *results: ProbedResult
) -> list[str]:
    def extrapolate(values: list[float]) -> float:
        if len(values) == 1:
            return values[0]
        slope, intercept = linear_regression(layer_counts, values)
        return intercept + slope * recipe.config["num_hidden_layers"]

    recordings = [result.recording for result in results]
    seconds = extrapolate([mean(recording.list_increments("time")) for recording in recordings])
    peak_gb = extrapolate([recording.peak_gb for recording in recordings])
    reserved = f"{recordings[0].reserved_gb:.1f}" if len(recordings) == 1 else ""
    planned_seconds = estimate.step_seconds - estimate.step_components["communication"]
    cells = [f"{recipe.rank_tokens / seconds:,.0f}", f"{peak_gb:.1f}", reserved]
    return [*cells, f"{recipe.rank_tokens / planned_seconds:,.0f}", f"{estimate.peak_gb:.1f}"]


def rehearse_recipe(context: ReportContext, recipe: Recipe) -> PendingCells:
    runner = context.runner
    layer_counts = [recipe.config["num_hidden_layers"]]
    if "--cpu-offload" in recipe.flags:
        layer_counts = list(REDUCED_LAYER_COUNTS)
    is_fp8 = "fp8" in recipe.flags
    if is_fp8 and not find_spec("torchao"):
        return PendingCells([runner.skip_job("torchao is not installed")], list, len(HEADINGS) - 2)
    estimate = context.predict_run(get_flags(context, recipe, {}), None, recipe.node_count)
    if estimate.gpu_memory_fraction > 1:
        return PendingCells([runner.skip_job("too large for this GPU")], list, len(HEADINGS) - 2)
    job = create_job(context, recipe, WARM_UP_CHANGES)
    runner.submit_warm_up(replace(job, name=f"warm-up of {job.name}", counts=StepCounts(0, 1)))
    jobs = [create_job(context, recipe, {"num_hidden_layers": count}) for count in layer_counts]
    format_cells = partial(format_results, recipe, estimate, layer_counts)
    return PendingCells([*map(runner.submit_timed, jobs)], format_cells, len(HEADINGS) - 2)


def rehearse_recipes(context: ReportContext, title: str, recipes: list[Recipe]) -> Section:
    section = Section(title, DESCRIPTION, HEADINGS)
    for recipe in recipes:
        if context.is_selected(f"recipe {recipe.name}"):
            gpu_count = recipe.node_count * GPUS_PER_NODE
            section.rows.append([recipe.name, str(gpu_count), rehearse_recipe(context, recipe)])
    return section


def start_recipes(context: ReportContext) -> Section:
    paths = sorted(REHEARSAL.parent.glob("recipes/*.flags"), key=lambda path: int(path.stem[:-1]))
    recipes = [read_recipe(path.stem, path, REHEARSAL) for path in paths]
    return rehearse_recipes(context, "Recipes", recipes)


def start_extra_recipes(context: ReportContext) -> Section:
    recipes = []
    for path in sorted(ROOT.glob("extras/*/recipes/*.flags")):
        if (extra := path.parent.parent.name) in find_patches():
            rehearsal = copy_extra(extra, context.directory).with_name(REHEARSAL.name)
            shutil.copyfile(REHEARSAL, rehearsal)
            recipes.append(read_recipe(f"{extra} {path.stem}", path, rehearsal))
    return rehearse_recipes(context, "Recipes of extras", recipes)
