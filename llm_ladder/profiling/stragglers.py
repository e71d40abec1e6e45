"""Finds the rank that the others wait for.

A collective ends on all ranks at about the same time, so it lasts longest on the rank that entered
it first. The straggler is therefore the rank that spends the least time blocked on communication.
This needs no common clock, and holds under FSDP too, where all ranks' passes take equally long.
"""

from statistics import median
from typing import NamedTuple

from llm_ladder.profiling.intervals import IntervalSet
from llm_ladder.profiling.steps import RankStep

MIN_DELAY_FRACTION = 0.1  # of the step; a smaller difference between ranks is treated as noise


class Straggler(NamedTuple):
    rank: int
    delay: float  # the median wait time of the other ranks, minus its own


def measure_wait_time(step: RankStep) -> float:
    """Return the time in collectives and receives during which the rank computes nothing."""
    # Under gloo, a send lasts until its handle is waited on, which may be much later.
    spans = [span for span in step.communication if span.kind not in ("send", "copy")]
    return (IntervalSet(spans) - IntervalSet(step.computation)).duration


def find_straggler(wait_times: dict[int, float], step_duration: float) -> Straggler | None:
    """`wait_times` has the result of `measure_wait_time` for each rank."""
    if len(wait_times) < 2:
        return None
    rank, *other_ranks = sorted(wait_times, key=wait_times.__getitem__)
    delay = median(wait_times[other] for other in other_ranks) - wait_times[rank]
    return Straggler(rank, delay) if delay >= MIN_DELAY_FRACTION * step_duration else None
