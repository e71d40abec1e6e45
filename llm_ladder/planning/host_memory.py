"""Predicts the host memory that the ranks of one node need."""

import math

from llm_ladder.planning.workload import Workload

FIRST_ASYNC_SAVE_CHAPTER = 3
EXPORT_BLOCK_COUNT = 2  # The export holds this many blocks at a time.


def has_periodic_save(workload: Workload) -> bool:
    """Return whether the run may save before its last step."""
    interval = workload.settings.save_every
    return 0 < interval < (workload.step_count or math.inf)


def predict_offload_bytes(workload: Workload) -> float:
    """Return one rank's weights, gradients and AdamW moments. A save makes no copy of them."""
    rank_count = workload.cluster.world_size // workload.replica_count
    shard_bytes = 0
    pinned_bytes = 0
    for parameter_count, tensor_count in workload.shape.tensor_counts:
        size = 4 * math.ceil(parameter_count / rank_count)
        shard_bytes += tensor_count * size
        pinned_bytes += tensor_count * 2 ** (size - 1).bit_length()  # torch rounds these up.
    gradient_set_count = 2 if workload.micro_batch_count > 1 else 1  # the sum, and its next term
    return (1 + gradient_set_count) * pinned_bytes + 2 * shard_bytes


def predict_rank_bytes(workload: Workload) -> float:
    shape = workload.shape
    settings = workload.settings
    loading_bytes = 0 if workload.is_sharded else 4 * shape.parameter_count  # the model in fp32
    if workload.script.chapter < FIRST_ASYNC_SAVE_CHAPTER:
        return loading_bytes

    state_bytes = 0.0
    if settings.cpu_offload:
        state_bytes = predict_offload_bytes(workload)
    elif has_periodic_save(workload):  # It stages a copy. The last save does not.
        state_bytes = (
            workload.checkpoint_bytes * workload.replica_count / workload.cluster.world_size
        )
    export_bytes = EXPORT_BLOCK_COUNT * 4 * max(shape.block_parameters, shape.head_parameters)
    if settings.lora_rank:  # Merging needs all adapters, and their product for one block.
        export_bytes += 4 * (workload.trainable_parameters + shape.block_parameters)
    return max(loading_bytes, state_bytes + export_bytes)


def predict_host_bytes(workload: Workload) -> float:
    return workload.cluster.gpus_per_node * predict_rank_bytes(workload)
