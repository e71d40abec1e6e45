"""Turns a request into workloads: the layout that its flags give, or every plausible one."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from llm_ladder.errors import UsageError
from llm_ladder.planning import rules
from llm_ladder.planning.flags import Settings
from llm_ladder.planning.hardware import Cluster
from llm_ladder.planning.request import Request
from llm_ladder.planning.run_length import choose_batch_size, count_steps
from llm_ladder.planning.scripts import FSDP_CHAPTER, get_extras, select_script
from llm_ladder.planning.workload import Workload

MAX_MICRO_BATCH_TOKENS = 2**17  # on one rank; the search tries no larger micro-batch
MAX_SEARCHED_PP = 64
SEARCHED_PP_COUNT = 4
MAX_SEARCHED_TP = 8


def fill_defaults(request: Request, cluster: Cluster, layout: dict[str, Any]) -> Settings:
    batch_size = choose_batch_size(request.settings, cluster, request.sequence_count)
    settings = replace(request.settings, global_batch_size=batch_size, **layout)
    if settings.precision is None:
        settings = replace(settings, precision="bf16" if cluster.gpu.bf16 else "fp16")
    if settings.compile is None:
        settings = replace(settings, compile=not rules.uses_zero_bubble(settings))
    if request.token_count:
        max_steps = math.ceil(request.token_count / (batch_size * settings.seq_len))
        settings = replace(settings, max_steps=max_steps)
    return settings


def create_workloads(
    request: Request, cluster: Cluster, is_sharded: bool, **layout: Any
) -> list[Workload]:
    """Return a workload for each valid micro-batch size, or raise the script's UsageError."""
    settings = fill_defaults(request, cluster, layout)
    script = select_script(settings, cluster, is_sharded, request.chapter)
    rules.check_layout(settings, request.shape, cluster)
    step_count = count_steps(settings, request.sequence_count)
    sizes = rules.list_micro_batch_sizes(settings, request.shape, cluster)
    if settings.micro_batch_size:  # The scripts lower a size that exceeds a rank's sequences.
        rank_batch_size = settings.global_batch_size // rules.get_dp_size(settings, cluster)
        size = min(settings.micro_batch_size, rank_batch_size)
        if size not in sizes:
            raise UsageError(
                f"--micro-batch-size {size} is not valid for a rank's {rank_batch_size} sequences "
                f"in this layout. Use one of {sizes}."
            )
        sizes = [size]
    max_size = max(MAX_MICRO_BATCH_TOKENS * settings.cp // settings.seq_len, sizes[0])
    return [
        Workload(
            request.shape, replace(settings, micro_batch_size=size), cluster, script, step_count
        )
        for size in sizes
        if size <= max_size
    ]


def create_requested_workloads(request: Request, cluster: Cluster) -> list[Workload]:
    """Layout flags imply FSDP, unless --chapter names a chapter without it."""
    has_extras = bool(get_extras(request.settings))
    is_sharded = has_extras or (request.chapter or FSDP_CHAPTER) >= FSDP_CHAPTER
    return create_workloads(request, cluster, is_sharded)


def create_unsharded_workloads(request: Request, cluster: Cluster) -> list[Workload]:
    """Return the same flags in a chapter without FSDP, if there is one and --chapter is not set."""
    if not request.chapter:
        with suppress(UsageError):
            return create_workloads(request, cluster, is_sharded=False)
    return []


def iterate_layouts(request: Request, cluster: Cluster) -> Iterator[dict[str, Any]]:
    pp_sizes = rules.list_divisors(cluster.world_size, MAX_SEARCHED_PP)[1 : 1 + SEARCHED_PP_COUNT]
    pipelines = [(1, "1f1b"), *product(pp_sizes, ("1f1b", "interleaved"))]
    choices: dict[str, Any] = {
        "replicas": sorted({1, cluster.node_count}),  # FSDP over all GPUs, or within each node
        "recompute": (False, True),
        "tp": rules.list_divisors(cluster.gpus_per_node, MAX_SEARCHED_TP),
        "cpu_offload": (False, True),
    }
    if request.searches_ep:
        choices["ep"] = rules.list_divisors(cluster.world_size, request.shape.expert_count)
    for (pp, schedule), values in product(pipelines, product(*choices.values())):
        layout = dict(zip(choices, values, strict=True))
        yield layout | {"pp": pp, "schedule": schedule, "micro_batch_size": None}


def iterate_candidates(request: Request, cluster: Cluster) -> Iterator[Workload]:
    """Yield every valid workload that is worth estimating, ignoring the given layout flags."""
    for is_sharded, layout in product((False, True), iterate_layouts(request, cluster)):
        with suppress(UsageError):
            yield from create_workloads(request, cluster, is_sharded, **layout)
