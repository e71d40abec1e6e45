"""Reads the same step from several ranks' traces, and aligns their clocks."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llm_ladder.errors import UsageError
from llm_ladder.profiling.steps import RankStep, Span, read_step
from llm_ladder.profiling.stragglers import Straggler, find_straggler, measure_wait_time

DEFAULT_RANK_COUNT = 16  # the ranks that are shown without --ranks, besides the straggler


class Timeline(NamedTuple):
    steps: list[RankStep]  # of the shown ranks, with times counted from the step's start
    compared_rank_count: int  # the ranks among which the straggler was searched
    straggler: Straggler | None


def get_trace_path(run_directory: Path, rank: int) -> Path:
    return run_directory / (f"trace-{rank}.json" if rank else "trace.json")


def choose_default_ranks(world_size: int) -> list[int]:
    """Return evenly spaced ranks, including the first and the last."""
    count = min(world_size, DEFAULT_RANK_COUNT)
    return [index * (world_size - 1) // max(count - 1, 1) for index in range(count)]


def shift_step(step: RankStep, origin: float) -> RankStep:
    def shift_spans(spans: list[Span]) -> list[Span]:
        return [span._replace(start=span.start - origin, end=span.end - origin) for span in spans]

    return replace(
        step,
        start=step.start - origin,
        end=step.end - origin,
        computation=shift_spans(step.computation),
        communication=shift_spans(step.communication),
        background_updates=shift_spans(step.background_updates),
    )


def read_aligned_step(run_directory: Path, rank: int, reference: RankStep) -> RankStep:
    """Read the step that `reference` has of rank 0, with times counted from its start."""
    path = get_trace_path(run_directory, rank)
    step = read_step(path, reference.number) if rank else reference
    if step.host == reference.host:
        origin = reference.start + (reference.base_time - step.base_time)
    else:  # Another node's clock may be skewed, but all ranks start a step together.
        origin = step.start
    step = shift_step(step, origin)
    overlaps_reference = step.start < reference.end - reference.start and step.end > 0
    if step.rank != rank or step.world_size != reference.world_size or not overlaps_reference:
        raise UsageError(
            f"{path} is not rank {rank} of the launch that wrote trace.json. "
            "Run again with --profile."
        )
    return step


def check_ranks(run_directory: Path, ranks: list[int], world_size: int) -> None:
    if max(ranks) >= world_size:
        raise UsageError(f"--ranks has {max(ranks)}, but the run's last rank is {world_size - 1}.")
    paths = [get_trace_path(run_directory, rank) for rank in ranks]
    if missing_names := [path.name for path in paths if not path.is_file()]:
        raise UsageError(
            f"the run had {world_size} ranks, but {run_directory} lacks "
            f"{', '.join(missing_names)}. Copy each from its node, or choose others with --ranks."
        )


def read_timeline(run_directory: Path, ranks: list[int] | None = None) -> Timeline:
    """Without `ranks`, search all traces for the straggler, and show it among a sample of ranks."""
    first_path = get_trace_path(run_directory, 0)
    if not first_path.is_file():
        raise UsageError(
            f"{first_path} does not exist. Name the --out directory of a run that took five steps "
            "or more with --profile."
        )
    reference = read_step(first_path)
    shown_ranks = sorted(set(ranks or choose_default_ranks(reference.world_size)))
    check_ranks(run_directory, shown_ranks, reference.world_size)

    steps = {}
    wait_times = {}
    for rank in shown_ranks if ranks else range(reference.world_size):
        if get_trace_path(run_directory, rank).is_file():
            step = read_aligned_step(run_directory, rank, reference)
            wait_times[rank] = measure_wait_time(step)
            if rank in shown_ranks:  # The spans of all ranks would take too much memory.
                steps[rank] = step
    straggler = find_straggler(wait_times, reference.end - reference.start)
    if straggler and straggler.rank not in steps:
        steps[straggler.rank] = read_aligned_step(run_directory, straggler.rank, reference)
    return Timeline([steps[rank] for rank in sorted(steps)], len(wait_times), straggler)
