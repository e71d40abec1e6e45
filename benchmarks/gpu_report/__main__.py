"""Write one page of what a real GPU says of the chapters, offline. The main results come first.

The page is rewritten whenever a job ends, so a run that is cut short still leaves one. A log beside
it has each job's end time, and the output of those that failed.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path

from benchmarks.gpu_report import recipes, throughput, values
from benchmarks.gpu_report.context import ReportContext
from benchmarks.gpu_report.jobs import JobRunner
from benchmarks.gpu_report.page import Section
from benchmarks.hardware import detect_hardware
from llm_ladder.planning.hardware import GPUS

type StartSection = Callable[[ReportContext], Section]

# The sections of a stage run together. Ranks that share the GPU would delay the timed jobs.
STAGES: list[dict[str, StartSection]] = [
    {
        "values": values.start_values,
        "throughput": throughput.start_throughput,
        "recipes": recipes.start_recipes,
    },
    {"layouts": values.start_layouts, "extras": values.start_extras},
    {"variants": throughput.start_variants, "extra-recipes": recipes.start_extra_recipes},
    {"compilation": throughput.start_compilation},
]
SECTION_NAMES = [name for stage in STAGES for name in stage]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks.gpu_report", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu-report.md"), help="default: %(default)s")
    add("--sections", nargs="+", choices=SECTION_NAMES, default=SECTION_NAMES, help="default: all")
    add("--match", default="", help="a regex for the rows to run, such as '1B.*Chapter 01'")
    add(
        "--minutes",
        type=float,
        default=15,
        help="then the remaining jobs are skipped (default: 15)",
    )
    add("--workers", type=int, default=os.cpu_count(), help="jobs at a time (default: one a core)")
    add("--profile", action="store_true", help="log the kernels of one step of each timed job")
    add("--gpu", choices=GPUS, help="the planner's name for this GPU (default: detected)")
    add("--smoke", action="store_true", help="one toy of each kind, to test this program")
    args = parser.parse_args()
    if args.workers < 1 or args.minutes <= 0:
        parser.error("--workers and --minutes must be positive")
    if args.smoke:
        args.sections = ["values", "throughput"]
    return args


def run_stages(context: ReportContext, args: argparse.Namespace) -> str:
    """Run the selected sections, and return the finished page."""
    runner = context.runner
    parts: list[Section | str] = [f"# GPU report\n\nMeasured on {context.hardware}.\n"]
    deadline = runner.start_time + 60 * args.minutes

    def write_page() -> None:
        args.out.write_text("\n".join(map(str, parts)))

    for stage in STAGES:
        if not (names := [name for name in stage if name in args.sections]):
            continue
        parts += [section for name in names if (section := stage[name](context)).rows]
        runner.allow_timed_jobs()
        while pending := [future for future in runner.futures if not future.done()]:
            write_page()
            timeout = None if runner.is_stopped else max(deadline - time.time(), 0)
            wait(pending, timeout, FIRST_COMPLETED)
            if time.time() >= deadline:
                runner.stop_processes()
        parts.append(f"Finished after {time.time() - runner.start_time:.0f} s.\n")
        write_page()
    return args.out.read_text()


def main() -> None:
    args = parse_arguments()
    hardware = detect_hardware()
    if not hardware.gpu_count:
        sys.exit("error: torch finds no GPU here.")
    if not (planner_gpu := args.gpu or hardware.find_planner_gpu()):
        sys.exit(f"error: the planner does not know the {hardware.name}. Name a similar --gpu.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    log_path = args.out.with_name(f"{args.out.name}.log")
    log_path.write_text("")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        runner = JobRunner(hardware.memory_gb, args.workers, Path(name), log_path, args.profile)
        context = ReportContext(hardware, planner_gpu, runner, Path(name), args.match, args.smoke)
        try:
            page = run_stages(context, args)
        except KeyboardInterrupt:
            sys.exit(f"error: interrupted. {args.out} has the results so far.")
        finally:
            runner.stop_processes()
            runner.allow_timed_jobs()
    print(f"{page}\nThe page is in {args.out}, and the log in {log_path}.")
    sys.exit("FAILED" in page or ("TOO LARGE" in page and not hardware.is_null_gpu))


if __name__ == "__main__":
    main()
