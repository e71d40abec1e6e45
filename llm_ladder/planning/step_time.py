"""Predicts the seconds of a step. benchmarks/calibration/published.py checks the constants."""

from typing import NamedTuple

from llm_ladder.planning.communication import (
    BANDWIDTH_EFFICIENCY,
    get_gradient_shard_parameters,
    get_local_parameters,
    predict_transfer_seconds,
)
from llm_ladder.planning.tensor_sizes import estimate_block_activations, get_expert_load
from llm_ladder.planning.workload import NF4_BYTES_PER_WEIGHT, Workload

MATMUL_EFFICIENCY = 0.68  # the fraction of the GPU's peak FLOPs in large matmuls
FP8_MATMUL_EFFICIENCY = 0.6  # of its peak in FP8, which is twice as high
ATTENTION_EFFICIENCY = 0.35  # of its peak, counting only the causal half of the scores
EXPOSED_FRACTION = 0.2  # of communication that overlaps computation, what still costs time
HOST_GB_PER_S = 22  # one rank's share of the host's memory bandwidth

# These depend on whether the model is compiled.
ACTIVATION_PASSES = {True: 3, False: 10}  # over a block's activations, outside matmuls
LOGIT_BYTES = {True: 6, False: 40}  # read and written by the loss for each logit
FP8_CAST_BYTES = {True: 6, False: 40}  # read and written to scale and round one value
NF4_CAST_BYTES = {True: NF4_BYTES_PER_WEIGHT + 4, False: 36}  # to dequantize a weight; an estimate
LAUNCH_SECONDS = {True: 0.001, False: 0.002}  # the host's time for a block's kernels; an estimate

# The bytes that are read and written for each weight.
GPU_UPDATE_BYTES = 40  # 4 for the norm, 8 for clipping, and 28 for AdamW
HOST_ADAMW_BYTES = 32  # With grad_scale, it also writes the clipped gradient back.
HOST_NORM_BYTES = 4
HOST_ACCUMULATE_BYTES = 12
HOST_COPY_BYTES = 4  # read by a forward pass's copy to the GPU
UPDATE_LEAD_BLOCKS = 2  # A block prefetches the next one, so it waits for both to be updated.


class StepModel(NamedTuple):
    """The defaults describe our scripts. Other values describe other projects' published runs."""

    recomputed_fraction: float | None = None  # of the blocks' matmuls; by default, from the flags
    serial_update_bytes: float | None = None  # for each weight, in an update that overlaps nothing
    chunks_loss: bool = True
    includes_launch_time: bool = True


def get_recomputed_fraction(workload: Workload, model: StepModel) -> float:
    if model.recomputed_fraction is None:
        return float(workload.settings.recompute)
    return model.recomputed_fraction


def predict_effective_flops(
    workload: Workload, model: StepModel, block_count: int, has_head: bool
) -> float:
    """Return one rank's FLOPs for a micro-batch, each divided by its kernel's efficiency."""
    shape = workload.shape
    settings = workload.settings
    recomputed = get_recomputed_fraction(workload, model)
    # A matrix takes one matmul in the forward pass and two in the backward pass, or one if frozen.
    matmul_count = 2 if settings.lora_rank else 3
    efficiency = 2 * FP8_MATMUL_EFFICIENCY if settings.uses_fp8 else MATMUL_EFFICIENCY
    active_parameters = shape.block_active_parameters
    if settings.ep > 1:  # All ranks wait for the one with the most routed tokens.
        routed = shape.block_expert_parameters * shape.experts_per_token / shape.expert_count
        active_parameters += routed * (get_expert_load(workload) - 1)
    block_flops = 2 * (matmul_count + recomputed) * active_parameters / efficiency
    block_flops += 2 * (3 + recomputed) * workload.block_adapter_parameters / MATMUL_EFFICIENCY
    recomputes_attention = recomputed == 1 and not workload.uses_long_context
    attention_flops = 2 * shape.query_size * settings.seq_len * (3.5 + recomputes_attention)
    flops = block_count * (block_flops + attention_flops / ATTENTION_EFFICIENCY)
    if has_head:
        recomputed_logits = workload.recomputed_logit_fraction if model.chunks_loss else 0
        flops += 2 * (matmul_count + recomputed_logits) * shape.head_parameters / MATMUL_EFFICIENCY
    return flops * workload.micro_batch_tokens / settings.tp


def predict_weight_traffic(workload: Workload, block_count: int) -> float:
    """Return the bytes that one micro-batch reads and writes to cast, gather and reduce weights."""
    shape = workload.shape
    item_size = workload.item_size
    if workload.settings.lora_rank:  # FSDP copies out of its two all-gathers.
        return 4 * workload.frozen_bytes
    if not workload.is_sharded:  # Weights are cast down, and gradients cast up and accumulated.
        return (4 + 4 * item_size + 12) * shape.parameter_count
    if workload.settings.pp > 1:  # Unsharded gradients are accumulated in fp32.
        return (item_size + 8) * block_count * shape.block_parameters / workload.settings.tp
    # FSDP copies out of each all-gather and into each reduce-scatter, and accumulates shards.
    shard_parameters = shape.parameter_count / workload.settings.tp / workload.shard_count
    return (5 * item_size + 4) * get_local_parameters(workload) + 20 * shard_parameters


def predict_memory_traffic(
    workload: Workload, model: StepModel, block_count: int, has_head: bool
) -> float:
    """Return the bytes that one rank's memory-bound kernels read and write for a micro-batch."""
    shape = workload.shape
    settings = workload.settings
    tokens = workload.micro_batch_tokens
    recomputed = get_recomputed_fraction(workload, model)
    activations = estimate_block_activations(workload, is_compiled=False)
    block_bytes = ACTIVATION_PASSES[settings.compile] * sum(activations)
    linear_values = tokens * shape.block_linear_features / settings.tp  # inputs and outputs
    if settings.uses_fp8:
        # Each forward pass casts the inputs and the weights, and the backward pass the gradients.
        # Under TP, each rank casts the whole inputs and output gradients of attention and MLP.
        activation_values = linear_values + 4 * tokens * shape.hidden_size * (1 - 1 / settings.tp)
        cast_count = (1 + recomputed / 2) * activation_values
        cast_count += (2 + recomputed) * shape.block_parameters / settings.tp
        block_bytes += FP8_CAST_BYTES[settings.compile] * cast_count
    if settings.lora_rank:  # The adapters read the linear layers' inputs and outputs again.
        block_bytes += workload.item_size * (3 + recomputed) * linear_values
    if settings.quantize:
        cast_count = (2 + recomputed) * shape.block_linear_parameters
        block_bytes += NF4_CAST_BYTES[settings.compile] * cast_count
    total = block_count * block_bytes + predict_weight_traffic(workload, block_count)
    if has_head:
        total += LOGIT_BYTES[settings.compile] * tokens * shape.vocab_size / settings.tp
    return total


def get_memory_bandwidth(workload: Workload) -> float:
    return workload.gpu.memory_gb_per_s * 1e9 * BANDWIDTH_EFFICIENCY


def predict_micro_batch_seconds(workload: Workload, model: StepModel, pp_rank: int) -> float:
    """Return the computation of one micro-batch on one rank of a pipeline."""
    settings = workload.settings
    block_count = sum(workload.stage_sizes[pp_rank])
    has_head = pp_rank == settings.pp - 1
    uses_tensor_cores = settings.precision == "fp16" or (
        workload.item_size == 2 and workload.gpu.bf16
    )
    peak_flops = workload.gpu.tflops * 1e12 / (1 if uses_tensor_cores else 16)
    flops = predict_effective_flops(workload, model, block_count, has_head)
    traffic = predict_memory_traffic(workload, model, block_count, has_head)
    gpu_seconds = flops / peak_flops + traffic / get_memory_bandwidth(workload)
    if not model.includes_launch_time:
        return gpu_seconds
    # FSDP and TP each take about as long to launch as the block's own kernels.
    launch_count = 1 + workload.is_sharded + (settings.tp > 1)
    return max(gpu_seconds, block_count * launch_count * LAUNCH_SECONDS[settings.compile])


def predict_exposed_seconds(
    workload: Workload, transfers: dict[str, float], compute: float
) -> float:
    """Return the communication time that `compute` seconds of computation do not hide."""
    blocking = sum(transfers[name] for name in ("tensor", "context", "experts", "pipeline"))
    overlapping = transfers["fsdp"] + transfers["replicas"]
    if workload.settings.pp > 1:  # It happens before the first and after the last micro-batch.
        return blocking + overlapping
    # DDP overlaps only the last micro-batch's backward pass.
    window = compute if workload.is_sharded else compute / workload.micro_batch_count * 2 / 3
    exposed = max(EXPOSED_FRACTION * overlapping, overlapping - window)
    return blocking + exposed + max(transfers["host"] - compute, 0)


def predict_offloaded_update_seconds(workload: Workload, passes_seconds: float) -> float:
    """Return the time that the GPU waits for the host, in a step whose passes take that long.

    AdamW runs block by block during the next step's first forward pass, and the sum of a
    micro-batch's gradients during the next one's. That pass's copies share the host's bandwidth.
    """
    shape = workload.shape
    micro_batch_count = workload.micro_batch_count
    seconds_per_byte = get_gradient_shard_parameters(workload) / (HOST_GB_PER_S * 1e9)
    pass_count = 4 if workload.settings.recompute else 3  # The backward pass counts twice.
    forward = passes_seconds / micro_batch_count / pass_count

    # The forward pass starts when its first weights are updated, and ends after its last ones are.
    lead_fraction = min(UPDATE_LEAD_BLOCKS / shape.block_count, 1)
    block_fraction = shape.block_count * shape.block_parameters / shape.parameter_count
    start_delay = HOST_ADAMW_BYTES * seconds_per_byte * (1 - block_fraction * (1 - lead_fraction))
    update = (HOST_ADAMW_BYTES + HOST_COPY_BYTES) * seconds_per_byte
    seconds = max(start_delay, update - forward * (1 - lead_fraction))
    if micro_batch_count == 1:  # The GPU takes the norm before it offloads the gradients.
        gradient_bytes = 4 * get_gradient_shard_parameters(workload)
        return seconds + gradient_bytes / get_memory_bandwidth(workload)
    # Nothing overlaps the last sum, or the norm, which exists only on the host.
    seconds += (HOST_ACCUMULATE_BYTES + HOST_NORM_BYTES) * seconds_per_byte
    accumulation = (HOST_ACCUMULATE_BYTES + HOST_COPY_BYTES) * seconds_per_byte
    return seconds + (micro_batch_count - 2) * max(accumulation - forward, 0)


def predict_update_seconds(workload: Workload, model: StepModel, passes_seconds: float) -> float:
    is_offloaded = workload.settings.cpu_offload
    if is_offloaded and model.serial_update_bytes is None:
        return predict_offloaded_update_seconds(workload, passes_seconds)
    bandwidth = HOST_GB_PER_S * 1e9 if is_offloaded else get_memory_bandwidth(workload)
    bytes_per_weight = model.serial_update_bytes or GPU_UPDATE_BYTES
    return bytes_per_weight * get_gradient_shard_parameters(workload) / bandwidth


def predict_step_components(workload: Workload, model: StepModel | None = None) -> dict[str, float]:
    """Return the seconds that add up to a step, by the keys of `step_components_s`."""
    model = model or StepModel()
    settings = workload.settings
    micro_batch_count = workload.micro_batch_count
    micro_batch_seconds = max(
        predict_micro_batch_seconds(workload, model, pp_rank) for pp_rank in range(settings.pp)
    )
    compute = micro_batch_count * micro_batch_seconds
    transfers = predict_transfer_seconds(workload)
    communication = predict_exposed_seconds(workload, transfers, compute)
    bubble_divisor = {"interleaved": 2, "zero-bubble": 3}.get(settings.schedule, 1)
    bubble_fraction = (settings.pp - 1) / micro_batch_count / bubble_divisor
    return {
        "compute": compute,
        "communication": communication,
        "pipeline bubble": bubble_fraction * (compute + transfers["tensor"]),
        "update": predict_update_seconds(workload, model, compute + communication),
    }
