"""The host's CPU time for a step on the null GPU, beside the planner's time for an H100."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.processes import ROOT, Command, Figures, get_baseline_script, get_python_command
from benchmarks.scripts import copy_extra, get_chapter_script, read_micro_batch_size
from benchmarks.steps import Recording, StepCounts, record_steps
from benchmarks.suite import Case, MissingInputError, Suite, SuiteContext
from benchmarks.tables import SuiteResults, format_figures, format_table
from benchmarks.workloads import LARGE, MEDIUM, SMALL, Workload
from llm_ladder.planning.prediction import predict_gpu_seconds

NULL_GPU_PYTHON = ROOT / ".venv-null-gpu/bin/python"
H100_MEMORY_GB = 85
# The baselines get our micro-batch, whether or not it would fit their larger activations.
BASELINE_MEMORY_GB = 1000
# The planner prices attention over whole sequences, so packed ones are priced as this length.
PACKED_SEQ_LEN = 256
STEP_COUNTS = StepCounts(2, 9)  # A variant has one run, whose steps are cheap beside its start-up.
# Compiling a whole model takes minutes, so only these runs have baselines.
BASELINE_RUNS = {"135M pretraining", "135M LoRA", "1B SFT", "8B LoRA", "toy SFT"}
OURS = "Ours"

SMOKE = Workload("toy", models.TOY, "SFT", 2, 256, is_packed=True)


def list_runs() -> list[tuple[Workload, int]]:
    """Return each workload with its chapter. LoRA runs the lora extra, which is chapter 04's."""
    runs = []
    for pretraining in (SMALL, MEDIUM, LARGE):
        sft = replace(pretraining, task="SFT", is_packed=True)
        lora = replace(sft, task="LoRA")
        if pretraining is LARGE:  # Its training state needs several GPUs.
            runs += [(replace(workload, rank_count=4), 4) for workload in (pretraining, sft)]
        else:
            runs += [(pretraining, 1), (replace(pretraining, rank_count=2), 4)]
            runs += [(sft, 1), (replace(sft, rank_count=2), 2)]
        runs += [(lora, 4), (replace(lora, rank_count=2), 4)]
    # No code is tuned on these two, so that they test whether the results carry over.
    runs.append((Workload("360M", models.SMOLLM2_360M, "SFT", 16, 2048, is_packed=True), 1))
    runs.append((Workload("3B", models.LLAMA_3B, "LoRA", 8, 2048, rank_count=2), 4))
    return runs


def record_on_null_gpu(
    context: SuiteContext, command: Command, rank_count: int | None, options: Command
) -> Recording:
    launcher = [NULL_GPU_PYTHON, ROOT / "tests/system/null_gpu/run.py", "--gpus", rank_count or 1]
    python = [*launcher, *options, "--", *get_python_command(rank_count, "python")]
    variables = {"HF_DATASETS_CACHE": str(context.directory / "datasets"), "OMP_NUM_THREADS": "1"}
    return record_steps(python, command, STEP_COUNTS, variables)


def get_host_figures(recording: Recording) -> Figures:
    """CPU time counts all threads, and not the time that another rank has this core."""
    return {
        "host ms": 1000 * recording.get_median("cpu_time"),
        "launches": recording.get_median("launches"),
        "syncs": recording.get_median("syncs") + recording.get_median("event_waits"),
    }


def predict_gpu_ms(context: SuiteContext, workload: Workload, chapter: int, size: int) -> float:
    if workload.is_packed:
        factor = workload.seq_len // PACKED_SEQ_LEN
        workload = replace(
            workload, seq_len=PACKED_SEQ_LEN, batch_size=workload.batch_size * factor
        )
        size *= factor
    flags = [*workload.get_shape_flags(context.directory), "--micro-batch-size", size]
    return 1000 * predict_gpu_seconds(list(map(str, flags)), chapter, workload.rank_count)


def get_flags(context: SuiteContext, workload: Workload) -> Command:
    return workload.get_flags(context.directory, STEP_COUNTS.total)


def measure_ours(
    context: SuiteContext, workload: Workload, chapter: int, run_index: int
) -> Figures:
    script = get_chapter_script(chapter)
    if workload.task == "LoRA":
        script = copy_extra("lora", context.directory)
    rank_count = workload.rank_count if chapter > 1 else None
    with context.create_directory() as out:
        command = [script, *get_flags(context, workload), "--out", out]
        recording = record_on_null_gpu(
            context, command, rank_count, ["--memory-gb", H100_MEMORY_GB]
        )
        size = read_micro_batch_size(Path(out))
    gpu_ms = predict_gpu_ms(context, workload, chapter, size)
    return get_host_figures(recording) | {"GPU ms": gpu_ms, "micro-batch size": size}


def measure_baseline(
    context: SuiteContext, workload: Workload, command: Command, size: int, run_index: int
) -> Figures:
    options: Command = ["--memory-gb", BASELINE_MEMORY_GB]
    options += ["--packed-rows"] if workload.is_packed else []
    command = [*command, *get_flags(context, workload), "--micro-batch-size", size]
    with context.create_directory() as out:
        command += ["--precision", "bf16", "--out", out]
        return get_host_figures(record_on_null_gpu(context, command, None, options))


def create_cases(context: SuiteContext) -> Iterator[Case]:
    if not NULL_GPU_PYTHON.exists():
        raise MissingInputError("`make null-gpu`")
    trainer = get_baseline_script("hf_trainer")
    baselines: dict[str, Command] = {
        "Trainer": [trainer, "--compile"],
        "Liger": [trainer, "--liger"],
        "TRL": [get_baseline_script("trl_sft")],
    }
    for workload, chapter in [(SMOKE, 1)] if context.args.smoke else list_runs():
        name = str(workload)
        if workload.rank_count > 1:
            name = re.sub("ranks$", "DDP" if chapter == 2 else "FSDP", name)
        case = Case(
            name, {OURS: partial(measure_ours, context, workload, chapter)}, max_run_count=1
        )
        yield case
        has_baselines = f"{workload.model_name} {workload.task}" in BASELINE_RUNS
        if has_baselines and workload.rank_count == 1 and OURS in case.medians:
            measure = partial(measure_baseline, context, workload)
            size = int(case.medians[OURS]["micro-batch size"])
            variants = {k: partial(measure, command, size) for k, command in baselines.items()}
            yield Case(name, dict(variants), max_run_count=1)


def format_results(results: SuiteResults) -> str:
    baselines = ["Trainer", "Liger", "TRL"]
    rows = []
    for name, case in results.items():
        cells = [
            format_figures(case.get(OURS, {}), (x,))
            for x in ("GPU ms", "host ms", "launches", "syncs")
        ]
        cells += [format_figures(case.get(baseline, {}), ("host ms",)) for baseline in baselines]
        rows.append([name, *cells])
    return format_table(["Run", "GPU", "Host", "Launches", "Syncs", *baselines], rows)


SUITE = Suite(create_cases, format_results)
