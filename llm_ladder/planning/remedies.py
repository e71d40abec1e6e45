"""Finds changes to a request, each of which makes some layout fit."""

import math
from collections.abc import Iterator
from dataclasses import replace

from llm_ladder.planning.estimate import USABLE_HOST_FRACTION, Estimate
from llm_ladder.planning.hardware import GPUS, Cluster
from llm_ladder.planning.layouts import iterate_candidates
from llm_ladder.planning.request import Request
from llm_ladder.planning.rules import list_divisors
from llm_ladder.planning.scripts import DEFAULT_LORA_RANK, LAST_CHAPTER

LARGER_GPUS = ("l40s", "h100", "h200", "b200")
MAX_DOUBLING_COUNT = 9
MIN_SEQ_LEN = 256

type Change = tuple[str, Request, Cluster]  # the flags that make it, and its result


def iterate_later_chapters(request: Request, cluster: Cluster) -> Iterator[Change]:
    for chapter in range((request.chapter or LAST_CHAPTER) + 1, LAST_CHAPTER + 1):
        yield f"--chapter {chapter}", replace(request, chapter=chapter), cluster


def iterate_larger_clusters(request: Request, cluster: Cluster) -> Iterator[Change]:
    """Double the GPUs of one node up to eight, and then the nodes."""
    for _ in range(MAX_DOUBLING_COUNT):
        if cluster.node_count == 1 and cluster.gpus_per_node <= 4:
            cluster = replace(cluster, gpus_per_node=2 * cluster.gpus_per_node)
        else:
            cluster = replace(cluster, node_count=2 * cluster.node_count)
        flags = f"--nodes {cluster.node_count} --gpus-per-node {cluster.gpus_per_node}"
        yield flags, request, cluster


def iterate_larger_gpus(request: Request, cluster: Cluster) -> Iterator[Change]:
    for name in LARGER_GPUS:
        if GPUS[name].memory_gb > cluster.gpu.memory_gb:
            yield f"--gpu {name}", request, replace(cluster, gpu=GPUS[name])


def iterate_shorter_sequences(request: Request, cluster: Cluster) -> Iterator[Change]:
    if request.is_tokenized:  # Its sequences have their length already.
        return
    seq_len = 2 ** ((request.settings.seq_len - 1).bit_length() - 1)
    while seq_len >= MIN_SEQ_LEN:
        yield f"--seq-len {seq_len}", request.replace_settings(seq_len=seq_len), cluster
        seq_len //= 2


def iterate_context_parallelism(request: Request, cluster: Cluster) -> Iterator[Change]:
    for cp in list_divisors(cluster.world_size, request.shape.head_count)[1:]:
        yield f"--cp {cp}", request.replace_settings(cp=cp), cluster


def iterate_expert_parallelism(request: Request, cluster: Cluster) -> Iterator[Change]:
    if request.shape.expert_count:
        for ep in list_divisors(cluster.world_size, request.shape.expert_count)[1:]:
            yield f"--ep {ep}", request.replace_settings(ep=ep), cluster


def iterate_adapters(request: Request, cluster: Cluster) -> Iterator[Change]:
    if not request.settings.from_scratch:
        rank = request.settings.lora_rank or DEFAULT_LORA_RANK
        request = request.replace_settings(lora_rank=rank)
        yield f"--lora-rank {rank}", request, cluster
        yield f"--lora-rank {rank} --quantize", request.replace_settings(quantize=True), cluster


CHANGE_KINDS = {
    "A later chapter": iterate_later_chapters,
    "More GPUs": iterate_larger_clusters,
    "A larger GPU": iterate_larger_gpus,
    "Shorter sequences": iterate_shorter_sequences,
    "Context parallelism": iterate_context_parallelism,
    "Expert parallelism": iterate_expert_parallelism,
    "Training only adapters": iterate_adapters,
}


def has_fitting_layout(request: Request, cluster: Cluster) -> bool:
    return any(Estimate(workload).fits for workload in iterate_candidates(request, cluster))


def find_remedies(request: Request, cluster: Cluster, estimates: list[Estimate]) -> Iterator[str]:
    """Yield the smallest sufficient change of each kind. None of `estimates` fits."""
    host_sizes = [each.host_gb for each in estimates if each.gpu_memory_fraction <= 1]
    if host_sizes:
        yield f"More host memory: --host-gb {math.ceil(min(host_sizes) / USABLE_HOST_FRACTION) + 1}"
    for description, iterate_changes in CHANGE_KINDS.items():
        for flags, changed_request, changed_cluster in iterate_changes(request, cluster):
            if has_fitting_layout(changed_request, changed_cluster):
                yield f"{description}: {flags}"
                break
