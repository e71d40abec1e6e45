"""Predicts the communication volume of a step, and the time that it takes."""

from llm_ladder.planning.hardware import Cluster
from llm_ladder.planning.tensor_sizes import get_expert_load
from llm_ladder.planning.workload import Workload

BANDWIDTH_EFFICIENCY = 0.8  # the fraction of a link's or a memory's specified bandwidth
PCIE_GB_PER_S = 25  # between a GPU and pinned host memory


def get_local_parameters(workload: Workload) -> float:
    """Return the parameters that one rank computes with, before FSDP shards them."""
    shape = workload.shape
    remote_parameters = shape.block_count * workload.block_remote_parameters
    return (shape.parameter_count - remote_parameters) / workload.settings.pp / workload.settings.tp


def get_gradient_shard_parameters(workload: Workload) -> float:
    return workload.trainable_parameters * workload.replica_count / workload.cluster.world_size


def predict_fsdp_bytes(workload: Workload) -> float:
    shape = workload.shape
    settings = workload.settings
    # A rank sends all but its own shard. That is 1/shard_count of the model, with or without --ep.
    local_parameters = get_local_parameters(workload)
    own_parameters = shape.parameter_count / settings.pp / settings.tp / workload.shard_count
    sent_fraction = 1 - own_parameters / local_parameters
    gathered_bytes = workload.item_size * local_parameters
    reduced_bytes = 4 * local_parameters
    if settings.lora_rank:
        gathered_bytes = workload.frozen_bytes + workload.item_size * workload.trainable_parameters
        reduced_bytes = 4 * workload.trainable_parameters
    if settings.pp > 1:  # A pipeline gathers and reduces once a step.
        return (gathered_bytes + reduced_bytes) * sent_fraction
    return workload.micro_batch_count * (2 * gathered_bytes + reduced_bytes) * sent_fraction


def predict_volume(workload: Workload) -> dict[str, float]:
    """Return the bytes that one GPU sends in a step, by the keys of `traffic_gb_per_step`."""
    shape = workload.shape
    settings = workload.settings
    micro_batch_count = workload.micro_batch_count
    step_tokens = micro_batch_count * workload.micro_batch_tokens
    hidden_bytes = step_tokens * shape.hidden_size * workload.item_size
    pass_count = 3 if settings.recompute else 2
    shard_bytes = 4 * get_gradient_shard_parameters(workload)

    sync_count = micro_batch_count if settings.cpu_offload else 1
    tp_bytes = 4 * pass_count * shape.block_count / settings.pp * hidden_bytes
    # Each pass exchanges the queries, keys, values and output.
    exchanged_size = 2 * (shape.query_size + workload.kv_copy_count * shape.key_size)
    cp_bytes = pass_count * shape.block_count * step_tokens * exchanged_size * workload.item_size
    # Each pass sends a token to each of its experts, and the experts' outputs back.
    ep_bytes = 2 * pass_count * shape.moe_block_count * shape.experts_per_token * hidden_bytes
    return {
        "fsdp": predict_fsdp_bytes(workload),
        "replicas": sync_count * 2 * shard_bytes * (1 - 1 / workload.replica_count),
        "tensor": tp_bytes * (1 - 1 / settings.tp),
        "context": cp_bytes * (1 - 1 / settings.cp),
        "experts": ep_bytes * (1 - 1 / settings.ep),
        "pipeline": 2 * len(workload.stage_sizes[0]) * hidden_bytes if settings.pp > 1 else 0,
        # Each micro-batch copies the fp32 shard to the GPU twice, and its gradient back.
        "host": 3 * micro_batch_count * shard_bytes if settings.cpu_offload else 0,
    }


def get_ring_bandwidth(cluster: Cluster, group_size: int, stride: int) -> float:
    """Return a GPU's bytes per second in a group whose ranks lie `stride` apart."""
    gb_per_s = cluster.gpu.link_gb_per_s
    if group_size * stride > cluster.gpus_per_node:  # Rings that leave a node share its network.
        ring_count = min(stride, cluster.gpus_per_node)
        gb_per_s = min(gb_per_s, cluster.network_gbps / 8 / ring_count)
    return gb_per_s * 1e9 * BANDWIDTH_EFFICIENCY


def get_all_to_all_bandwidth(cluster: Cluster, group_size: int) -> float:
    """If an all-to-all leaves the node, all of the node's GPUs share its network."""
    leaves_node = group_size > cluster.gpus_per_node
    return get_ring_bandwidth(cluster, group_size, cluster.gpus_per_node if leaves_node else 1)


def predict_transfer_seconds(workload: Workload) -> dict[str, float]:
    """Return the seconds of each entry of `predict_volume`, without any overlap."""
    cluster = workload.cluster
    settings = workload.settings
    shard_count = workload.shard_count
    bandwidths = {
        "fsdp": get_ring_bandwidth(cluster, shard_count, settings.tp),
        "replicas": get_ring_bandwidth(cluster, workload.replica_count, settings.tp * shard_count),
        "tensor": get_ring_bandwidth(cluster, settings.tp, 1),
        "context": get_all_to_all_bandwidth(cluster, settings.cp),
        "experts": get_all_to_all_bandwidth(cluster, settings.ep) / get_expert_load(workload),
        "pipeline": get_ring_bandwidth(cluster, settings.pp, cluster.world_size // settings.pp),
        "host": PCIE_GB_PER_S * 1e9,
    }
    if settings.ep > 1 and shard_count > max(settings.ep, cluster.gpus_per_node):
        # The experts, which are most of the volume, are gathered in --ep rings at once.
        bandwidths["fsdp"] = get_ring_bandwidth(cluster, shard_count // settings.ep, settings.ep)
    return {name: size / bandwidths[name] for name, size in predict_volume(workload).items()}
