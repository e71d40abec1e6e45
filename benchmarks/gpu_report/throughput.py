"""The sections that time whole scripts on one GPU, beside their baselines and the planner."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

from benchmarks import models
from benchmarks.gpu_report.context import ReportContext, add_memory_margin
from benchmarks.gpu_report.jobs import ProbedJob, ProbedResult
from benchmarks.gpu_report.page import PendingCells, Section
from benchmarks.processes import Command, Variables, get_baseline_script
from benchmarks.scripts import copy_extra, get_chapter_script, read_micro_batch_size
from benchmarks.steps import Recording, StepCounts
from benchmarks.workloads import LARGE, MEDIUM, SMALL, Workload
from llm_ladder.planning.estimate import Estimate

LARGE_LORA = replace(LARGE, task="LoRA")
MEDIUM_SFT = replace(MEDIUM, task="SFT", is_packed=True)
SMOKE = Workload("toy", models.TOY, "pretraining", 2, 64)
# The scripts' defaults on 80 GB. The baselines and the warm-up jobs are given the same.
MICRO_BATCH_SIZES = {"135M": 32, "1B": 8, "8B": 1, "toy": 2}
STEP_COUNTS = {"135M": StepCounts(3, 12), "1B": StepCounts(2, 4), "8B": StepCounts(1, 2)}
STEP_COUNTS["toy"] = StepCounts(2, 2)
WARM_UP_CHANGES = {"num_hidden_layers": 2, "vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2}
BASELINE_MEMORY_FACTOR = 1.4
# The scripts start as torchrun would start them, with a port that the kernel chooses.
SINGLE_RANK_VARIABLES = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
SINGLE_RANK_VARIABLES |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
HEADINGS = ["Run", "Script", "Micro-batch", "Tokens/s", "MFU", "Peak GB", "First step"]
HEADINGS += ["Planned tokens/s", "Planned GB"]
DESCRIPTION = """\
A run is a model with random weights, a task, and sequences x tokens a step. Our scripts have their
default flags for a long run. MFU is of the data sheet's peak. "First step" includes the loading of
the weights, and compilation with warm caches unless the row says otherwise."""


@dataclass(frozen=True)
class Program:
    name: str
    script: Path
    flags: Command = field(default_factory=list)
    chapter: int = 1  # in the planner
    planner_flags: Command = field(default_factory=list)
    variables: Variables = field(default_factory=dict)
    is_baseline: bool = False
    has_warm_up: bool = True
    required_modules: tuple[str, ...] = ()


def create_chapter(number: int) -> Program:
    variables = SINGLE_RANK_VARIABLES if number > 1 else {}
    return Program(f"Chapter {number:02}", get_chapter_script(number), [], number, [], variables)


def create_extra(context: ReportContext, name: str, *modules: str) -> Program:
    script = copy_extra(name, context.directory)
    return replace(create_chapter(4), name=name, script=script, required_modules=modules)


def create_trainer(name: str, flag: str, *modules: str) -> Program:
    script = get_baseline_script("hf_trainer")
    return Program(f"Trainer, {name}", script, [flag], is_baseline=True, required_modules=modules)


BLOCKS_TRAINER = create_trainer("compiled blocks and loss", "--compile-blocks")
LIGER_TRAINER = create_trainer("Liger", "--liger", "liger_kernel")
COMPILED_TRAINER = replace(create_trainer("compiled whole", "--compile"), has_warm_up=False)


def predict_program(
    context: ReportContext, workload: Workload, program: Program, micro_batch_size: int
) -> Estimate:
    flags = [*workload.get_shape_flags(context.directory), *program.planner_flags]
    flags += ["--micro-batch-size", micro_batch_size]
    return context.predict_run(flags, 4 if workload.task == "LoRA" else program.chapter)


def choose_micro_batch_size(context: ReportContext, workload: Workload, program: Program) -> int:
    """Halve the size for 80 GB until the planner says that it fits. Return 0 if none does."""
    size = MICRO_BATCH_SIZES[workload.model_name]
    while size and predict_program(context, workload, program, size).gpu_memory_fraction > 1:
        size //= 2
    return size


def create_job(
    context: ReportContext, workload: Workload, program: Program, micro_batch_size: int
) -> ProbedJob:
    counts = STEP_COUNTS[workload.model_name]
    command = [program.script, *program.flags, *workload.get_flags(context.directory, counts.total)]
    estimate = predict_program(context, workload, program, micro_batch_size)
    memory_gb = add_memory_margin(estimate)
    if program.is_baseline:
        command += ["--precision", context.hardware.precision]
        command += ["--micro-batch-size", micro_batch_size]
        memory_gb = add_memory_margin(estimate, BASELINE_MEMORY_FACTOR)
    first_gpu = {"CUDA_VISIBLE_DEVICES": context.first_gpu}  # Trainer would use them all.
    name = f"{workload}: {program.name}"
    return ProbedJob(name, command, memory_gb, counts, first_gpu | program.variables)


def create_warm_up_job(
    context: ReportContext, workload: Workload, program: Program, micro_batch_size: int
) -> ProbedJob:
    """Two blocks and a small vocabulary compile the same block, in a fraction of the memory."""
    workload = replace(workload, config=workload.config | WARM_UP_CHANGES)
    job = create_job(context, workload, program, micro_batch_size)
    command = [*job.command, "--micro-batch-size", micro_batch_size]
    return replace(job, name=f"warm-up of {job.name}", command=command, counts=StepCounts(0, 1))


def format_throughput(tokens_per_second: float, recording: Recording) -> str:
    has_compiled = any(recording.list_increments("compilations"))
    return f"{tokens_per_second:,.0f}" + (", while compiling" if has_compiled else "")


def format_result(
    context: ReportContext, workload: Workload, program: Program, size: int, result: ProbedResult
) -> list[str]:
    size = size if program.is_baseline else read_micro_batch_size(result.out)
    estimate = predict_program(context, workload, program, size)
    recording = result.recording
    tokens_per_second = workload.step_tokens / mean(recording.list_increments("time"))
    flops = tokens_per_second * estimate.workload.flops_per_token
    cells = [str(size), format_throughput(tokens_per_second, recording)]
    cells += [f"{flops / estimate.workload.gpu.tflops / 1e12:.1%}", f"{recording.peak_gb:.1f}"]
    cells.append(f"{recording.first_step_seconds:.0f} s")
    predictions = [f"{estimate.throughput:,.0f}", f"{estimate.peak_gb:.1f}"]
    return cells + (["", ""] if program.is_baseline else predictions)


def find_obstacle(workload: Workload, program: Program) -> str | None:
    modules = [*program.required_modules, *(["peft"] if workload.task == "LoRA" else [])]
    return next((f"{name} is not installed" for name in modules if not find_spec(name)), None)


def time_programs(
    context: ReportContext, title: str, runs: list[tuple[Workload, Program]]
) -> Section:
    section = Section(title, DESCRIPTION, HEADINGS)
    for workload, program in runs:
        if not context.is_selected(f"{workload}: {program.name}"):
            continue
        size = choose_micro_batch_size(context, workload, program)
        result: Future[ProbedResult]
        if obstacle := find_obstacle(workload, program) if size else "too large for this GPU":
            result = context.runner.skip_job(obstacle)
        else:
            if program.has_warm_up:
                context.runner.submit_warm_up(create_warm_up_job(context, workload, program, size))
            result = context.runner.submit_timed(create_job(context, workload, program, size))
        format_cells = partial(format_result, context, workload, program, size)
        cells = PendingCells([result], format_cells, len(HEADINGS) - 2)
        section.rows.append([str(workload), program.name, cells])
    return section


def start_throughput(context: ReportContext) -> Section:
    if context.is_smoke:
        chapter = replace(create_chapter(1), has_warm_up=False)
        return time_programs(context, "Throughput", [(SMOKE, chapter), (SMOKE, BLOCKS_TRAINER)])
    programs = [create_chapter(1), create_chapter(4), BLOCKS_TRAINER, LIGER_TRAINER]
    runs = [(workload, program) for workload in (SMALL, MEDIUM) for program in programs]
    programs = [create_extra(context, "lora"), BLOCKS_TRAINER, LIGER_TRAINER]
    return time_programs(context, "Throughput", runs + [(LARGE_LORA, x) for x in programs])


def start_compilation(context: ReportContext) -> Section:
    """Time what compilation costs and what it saves, which decides when it is the default."""
    chapter = replace(create_chapter(1), has_warm_up=False)
    flags = ["--no-compile"]
    eager = replace(chapter, name="Chapter 01 --no-compile", flags=flags, planner_flags=flags)
    runs = [(SMALL, COMPILED_TRAINER)]
    for workload in (SMALL, MEDIUM):
        cache = context.runner.create_directory()
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache)}
        variables["TORCHINDUCTOR_COMPILE_THREADS"] = "8"
        cold = replace(chapter, name="Chapter 01, empty caches", variables=variables)
        runs += [(workload, cold), (workload, eager)]
    return time_programs(context, "Compilation", runs)


def start_variants(context: ReportContext) -> Section:
    """Time packed SFT, and the extras that change the throughput of one GPU."""
    runs = [(MEDIUM_SFT, x) for x in (create_chapter(1), BLOCKS_TRAINER, LIGER_TRAINER)]
    fp8_flags = ["--precision", "fp8"]
    extras: list[tuple[Workload, str, Command, Command, tuple[str, ...]]] = [
        (MEDIUM, "fp8-04", fp8_flags, fp8_flags, ("torchao",)),
        (MEDIUM, "muon", [], [], ()),
        (LARGE_LORA, "qlora", [], ["--quantize"], ("torchao",)),
    ]
    for workload, name, flags, planner_flags, modules in extras:
        program = create_extra(context, name, *modules)
        runs.append((workload, replace(program, flags=flags, planner_flags=planner_flags)))
    return time_programs(context, "Variants", runs)
