"""Time the chapters beside their baselines, and print a table for each suite.

The variants of a case take turns, and each figure is the median of their runs. Each run is saved to
--json as it ends, and the same command then continues with the missing ones.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.hardware import Hardware, detect_hardware
from benchmarks.processes import ROOT, CommandError
from benchmarks.results import ResultFile
from benchmarks.scripts import get_chapter_script
from benchmarks.suite import Case, MissingInputError, SuiteContext
from benchmarks.suites import GPU_SUITE_NAMES, SUITES
from benchmarks.tables import replace_generated_text

# These flags change the figures of a case without changing its name.
CONDITION_FLAGS = ("smoke", "model", "layers", "steps")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, help=f"default: all; on a GPU, {GPU_SUITE_NAMES}")
    add("--match", default="", help="a regex for the runs to make, such as '30x576.*Chapter 01'")
    add("--repeats", type=int, default=3, help="runs of each variant (default: 3)")
    add("--steps", type=int, default=3, help="timed steps of a run (default: 3)")
    add("--model", default="HuggingFaceTB/SmolLM2-135M", help="for tokenization and fine-tuning")
    add("--layers", type=int, help="fine-tune only the first so many blocks of --model")
    add(
        "--csv", type=Path, help="prompts and completions in its first two columns, for fine-tuning"
    )
    add("--rows", type=int, default=64, help="of --csv to train on (default: 64)")
    add("--text", type=Path, nargs="+", default=[], help="corpora for the muon suite")
    add("--released", type=Path, help="a checkout of an earlier release, to run as a baseline")
    add("--smoke", action="store_true", help="toy sizes, to test this program")
    add("--json", type=Path, default=Path("runs/benchmark.json"), help="default: %(default)s")
    add("--discard", action="store_true", help="first discard the saved runs that are selected")
    add("--update-docs", action="store_true", help="only write the saved results into docs/")
    args = parser.parse_args()
    scripts = [get_chapter_script(1, args.released)] if args.released else []
    for path in filter(None, [args.csv, *args.text, *scripts]):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    if min(args.repeats, args.steps, args.rows) < 1:
        parser.error("--repeats, --steps and --rows must be positive")
    return args


def check_conditions(results: ResultFile, args: argparse.Namespace, hardware: Hardware) -> None:
    """Refuse to add runs to those of other hardware or other flags."""
    conditions: dict[str, Any] = {"hardware": str(hardware)}
    conditions |= {f"--{name}": getattr(args, name) for name in CONDITION_FLAGS}
    for name, value in conditions.items():
        if (saved := results.conditions.setdefault(name, value)) != value:
            sys.exit(f"error: {args.json} has {name} {saved}, not {value}. Name another --json.")


def run_case(suite: str, case: Case, results: ResultFile, args: argparse.Namespace) -> list[str]:
    """Make the case's missing runs, and return a message for each variant that has failed."""
    runs = {name: results.get_runs(suite, case.name, name) for name in case.variants}
    labels = {name: f"{suite}: {case.name}: {name}" for name in case.variants}
    names = [name for name in case.variants if re.search(args.match, labels[name])]
    for name in names if args.discard else []:
        runs[name].clear()
    failures: dict[str, str] = {}
    for index in range(min(args.repeats, case.max_run_count or args.repeats)):
        for name in [name for name in names if len(runs[name]) == index and name not in failures]:
            start_time = time.perf_counter()
            try:
                runs[name].append(case.variants[name](index))
            except CommandError as error:
                print(error.output[-8000:], file=sys.stderr)
                failures[name] = f"{labels[name]}: {error}"
            results.save()
            seconds = time.perf_counter() - start_time
            print(f"{labels[name]}: run {index + 1} took {seconds:.0f} s", file=sys.stderr)
    case.medians.update(results.get_medians(suite).get(case.name, {}))
    return list(failures.values())


def run_suite(
    name: str, results: ResultFile, args: argparse.Namespace, hardware: Hardware
) -> list[str]:
    failures = []
    with tempfile.TemporaryDirectory() as directory:
        try:
            for case in SUITES[name].create_cases(SuiteContext(args, hardware, Path(directory))):
                failures += run_case(name, case, results, args)
        except MissingInputError as error:
            print(f"{name} is skipped: it needs {error}.", file=sys.stderr)
        except CommandError as error:
            print(error.output[-8000:], file=sys.stderr)
            failures.append(f"{name}: {error}")
    return failures


def format_tables(results: ResultFile, suite_names: list[str]) -> dict[str, str]:
    medians = {name: results.get_medians(name) for name in suite_names}
    return {name: SUITES[name].format_results(each) for name, each in medians.items() if each}


def update_docs(results: ResultFile) -> None:
    if not results.runs or results.conditions["--smoke"]:
        sys.exit(f"error: {results.path} has no results, or only those of --smoke.")
    texts = format_tables(results, list(SUITES))
    texts["hardware"] = f"Measured on {results.conditions['hardware']}."
    for path in sorted(ROOT.glob("docs/*.md")):
        for name, text in texts.items():
            replace_generated_text(path, name, text)


def main() -> None:
    args = parse_arguments()
    results = ResultFile(args.json)
    if args.update_docs:
        return update_docs(results)
    hardware = detect_hardware()
    check_conditions(results, args, hardware)
    suite_names = args.suites or list(GPU_SUITE_NAMES if hardware.gpu_count else SUITES)
    failures = [
        failure for name in suite_names for failure in run_suite(name, results, args, hardware)
    ]
    print(f"Measured on {hardware}.")
    for name, table in format_tables(results, suite_names).items():
        print(f"\n## {name}\n\n{table}")
    if failures:
        sys.exit("\n".join(f"error: {failure}" for failure in failures))


if __name__ == "__main__":
    main()
