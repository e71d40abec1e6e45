"""`ladder plot`: the curves of runs and their differences, or the timeline of one step."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from llm_ladder.commands.arguments import create_number_parser
from llm_ladder.errors import UsageError

SUMMARY = "plot runs' curves and print their largest difference, or plot a timeline"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parse_rank = create_number_parser(int, 0)
    add("runs", nargs="+", type=Path, metavar="RUN", help="run directories")
    add("--out", type=Path, help="image to write (default: only print the figures)")
    add("--timeline", action="store_true", help="show a step of a --profile run, and its straggler")
    add("--ranks", nargs="+", type=parse_rank, help="of the timeline (default: up to 16)")


def run(args: argparse.Namespace) -> None:
    if args.out and not find_spec("matplotlib"):
        raise UsageError("--out needs matplotlib. Run: pip install matplotlib")
    if args.out and args.out.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"--out {args.out} must end in .png, .svg or .pdf.")
    if args.ranks and not args.timeline:
        raise UsageError("--ranks chooses the ranks of a timeline. Add --timeline.")
    if args.timeline and len(args.runs) > 1:
        raise UsageError("--timeline shows one run at a time.")
    if args.timeline:
        plot_timeline(args.runs[0], args.ranks, args.out)
    else:
        plot_curves(args.runs, args.out)
    if args.out:
        print(f"wrote {args.out}")


def plot_curves(run_directories: list[Path], image_path: Path | None) -> None:
    from llm_ladder.formats.metrics import read_metrics
    from llm_ladder.monitoring.curves import draw_curves, format_comparison

    runs = {str(directory): read_metrics(directory) for directory in run_directories}
    print(*format_comparison(runs), sep="\n")
    if image_path:
        draw_curves(runs, image_path)


def plot_timeline(run_directory: Path, ranks: list[int] | None, image_path: Path | None) -> None:
    from llm_ladder.profiling.report import format_report
    from llm_ladder.profiling.timeline import read_timeline

    timeline = read_timeline(run_directory, ranks)
    print(format_report(run_directory, timeline))
    if image_path:
        from llm_ladder.profiling.picture import draw_timeline

        draw_timeline(timeline.steps, image_path, f"One step of {run_directory.resolve().name}")
