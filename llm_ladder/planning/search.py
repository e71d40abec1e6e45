"""Ranks the layouts that fit, and chooses one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from llm_ladder.planning import layouts
from llm_ladder.planning.command import format_layout
from llm_ladder.planning.estimate import Estimate
from llm_ladder.planning.flags import LAYOUT_FLAGS
from llm_ladder.planning.hardware import Cluster
from llm_ladder.planning.remedies import find_remedies
from llm_ladder.planning.request import Request

THROUGHPUT_TOLERANCE = 0.05  # A smaller difference is within the prediction's error.
AMPLE_MEMORY_FRACTION = 2 / 3  # Using less of a GPU than this is no further advantage.
COMPLEXITY_PENALTY = 0.1  # the fraction of a GPU that --pp or --tp must free to be preferred
ALTERNATIVE_COUNT = 4
COMPILE_SECONDS = 60  # an estimate of what compiling the blocks and the loss adds to a launch


class SearchResult(NamedTuple):
    best: Estimate
    alternatives: list[Estimate]  # They all fit.
    remedies: list[str]  # if `best` does not fit


def get_tie_breakers(estimate: Estimate) -> tuple[bool, float, int, float]:
    """Offload is the last resort: its time depends on the host, which the planner knows least."""
    settings = estimate.workload.settings
    feature_count = (settings.pp > 1) + (settings.tp > 1)
    memory_cost = max(estimate.gpu_memory_fraction, AMPLE_MEMORY_FRACTION)
    memory_cost += COMPLEXITY_PENALTY * feature_count
    return settings.cpu_offload, memory_cost, estimate.workload.script.chapter, -estimate.throughput


def rank_estimates(estimates: Iterable[Estimate]) -> Iterator[Estimate]:
    """Yield those that fit, best first. Of the fastest, the best has the most free memory."""
    remaining = [estimate for estimate in estimates if estimate.fits]
    while remaining:
        threshold = (1 - THROUGHPUT_TOLERANCE) * max(each.throughput for each in remaining)
        fastest = [estimate for estimate in remaining if estimate.throughput >= threshold]
        best = min(fastest, key=get_tie_breakers)
        remaining.remove(best)
        yield best


def select_best(estimates: list[Estimate]) -> Estimate:
    """Return the best estimate that fits, or else the one that needs the least GPU memory."""
    smallest = min(estimates, key=lambda estimate: estimate.gpu_memory_fraction)
    return next(rank_estimates(estimates), smallest)


def search_layouts(request: Request, cluster: Cluster) -> SearchResult:
    requested = None
    if request.settings.given.intersection(LAYOUT_FLAGS):
        workloads = layouts.create_requested_workloads(request, cluster)
        requested = select_best(list(map(Estimate, workloads)))
        if requested.fits:
            unsharded = map(Estimate, layouts.create_unsharded_workloads(request, cluster))
            return SearchResult(requested, list(islice(rank_estimates(unsharded), 1)), [])
    workloads = list(layouts.iterate_candidates(request, cluster))
    # If no layout is valid, this raises the error of the simplest one.
    workloads = workloads or layouts.create_requested_workloads(request, cluster)
    estimates = list(map(Estimate, workloads))
    best = requested or select_best(estimates)
    others = (each for each in rank_estimates(estimates) if each.workload != best.workload)
    alternatives = list(islice(others, ALTERNATIVE_COUNT))
    if best.fits:
        return SearchResult(best, alternatives, [])
    if alternatives:
        workload = alternatives[0].workload
        flags = f"--chapter {workload.script.chapter} {format_layout(workload)}"
        return SearchResult(best, alternatives, [f"Another layout in place of yours: {flags}"])
    suffix = ", without your layout flags" if requested else ""
    remedies = [remedy + suffix for remedy in find_remedies(request, cluster, estimates)]
    return SearchResult(best, [], remedies or ["A smaller model"])


def find_plan(request: Request, cluster: Cluster) -> SearchResult:
    """Search with compilation, unless the run is so short that it would not recover that time."""
    result = search_layouts(request, cluster)
    compiled_seconds = result.best.run_seconds
    if request.settings.compile is not None or not result.best.fits or compiled_seconds is None:
        return result
    workload = result.best.workload
    uncompiled = Estimate(replace(workload, settings=replace(workload.settings, compile=False)))
    slowdown_seconds = compiled_seconds * (uncompiled.step_seconds / result.best.step_seconds - 1)
    if uncompiled.fits and slowdown_seconds < COMPILE_SECONDS:
        return search_layouts(request.replace_settings(compile=False), cluster)
    return result
