"""Predicts a GPU's peak memory, as the largest of several snapshots taken during a step."""

from collections.abc import Iterator
from typing import NamedTuple

from llm_ladder.planning.tensor_sizes import TensorSizes
from llm_ladder.planning.workload import Workload

# cuBLAS's workspaces, and the unused ends of the allocator's pools for small tensors.
FIXED_RESERVED_BYTES = 0.1e9


class Snapshot(NamedTuple):
    """The bytes that are allocated at one moment."""

    state: float
    gradients: float = 0  # that are reduced or accumulated
    weights: float = 0  # that are gathered or cast
    new_gradients: float = 0  # with their communication buffers
    activations: float = 0
    loss: float = 0


# The keys of `gpu_components_gb`, in the order of Snapshot's fields.
SHARDED_LABELS = (
    "master weights and AdamW",
    "sharded gradients",
    "gathered weights",
    "whole gradients and their buffers",
    "activations",
    "loss",
)
UNSHARDED_LABELS = (
    "master weights and AdamW",
    "gradients",
    "16-bit weights",
    "new gradients",
    "activations",
    "loss",
)


def iterate_unsharded_snapshots(workload: Workload, sizes: TensorSizes) -> Iterator[Snapshot]:
    """For one GPU, or for DDP, whose buckets are the only gradients and are never freed."""
    shape = workload.shape
    state = workload.state_bytes
    block = sizes.block_parameters
    head = sizes.head_parameters
    accumulated: float = 0
    if workload.script.chapter > 1:
        accumulated = 4 * shape.parameter_count
    elif workload.micro_batch_count > 1:
        accumulated = 4 * workload.trainable_parameters
    cast_size = 2 if workload.item_size == 2 else 0  # Autocast saves each matrix in 16 bits.
    cast_blocks = cast_size * shape.block_count * block
    saved = shape.block_count * sizes.saved_per_block + sizes.final_norm
    yield Snapshot(
        state, accumulated, cast_blocks + cast_size * head, 0, saved, sizes.loss_backward
    )
    yield Snapshot(state, accumulated, cast_blocks, (4 + cast_size) * head, saved)

    # A new gradient is accumulated at once, but a tied LM head's waits for the embedding's.
    pending = 4 * head if shape.is_tied or not accumulated else 0
    for finished_count in (0, shape.block_count - 1):
        gradients = accumulated or 4 * finished_count * block
        remaining_count = shape.block_count - finished_count - 1
        saved = remaining_count * sizes.saved_per_block
        weights = cast_size * (remaining_count + 1) * block
        yield Snapshot(state, gradients, weights, pending + block, saved + sizes.mlp_backward)
        weights = cast_size * (remaining_count + 0.25) * block
        new_gradients = pending + 4 * block
        yield Snapshot(state, gradients, weights, new_gradients, saved + sizes.attention_backward)

    gradients = accumulated or 4 * workload.trainable_parameters
    embedding_gradients = 4 * head * (shape.is_tied + bool(accumulated))
    yield Snapshot(state, gradients, 0, embedding_gradients, 2 * sizes.hidden_states)


class FsdpMemory:
    """The snapshots of FSDP without a pipeline."""

    def __init__(self, workload: Workload, sizes: TensorSizes) -> None:
        self.workload = workload
        self.sizes = sizes
        settings = workload.settings
        shard_count = workload.shard_count
        self.state = 0 if settings.cpu_offload else workload.state_bytes / settings.tp / shard_count
        # With replicas, even an offloaded gradient stays on the GPU until the backward pass ends.
        self.keeps_gradients = not settings.cpu_offload or settings.replicas > 1
        self.all_gradients = 4 * workload.trainable_parameters / settings.tp / shard_count
        has_accumulated = workload.micro_batch_count > 1 and not settings.cpu_offload
        self.accumulated = self.all_gradients if has_accumulated else 0
        self.head = workload.item_size * sizes.head_parameters
        # The root's weights stay gathered from the forward pass until the backward pass ends.
        self.root_parameters = sizes.head_parameters + workload.shape.other_parameters
        self.root = workload.item_size * self.root_parameters

    def get_gather_buffer(self, size: float) -> float:
        """An all-gather writes to a buffer, from which the weights are then copied."""
        return size if self.workload.shard_count > 1 else 0

    def get_gradients(self, reduced_bytes: float) -> float:
        return self.accumulated or (reduced_bytes if self.keeps_gradients else 0)

    def get_reduction_peak(self, parameter_count: float, shard_bytes: float) -> float:
        """The fp32 input coexists first with the 16-bit gradient, and then with the output."""
        return 4 * parameter_count + max(self.workload.item_size * parameter_count, shard_bytes)

    def iterate_forward_snapshots(self) -> Iterator[Snapshot]:
        shape = self.workload.shape
        sizes = self.sizes
        # The pass starts by gathering the root and the next group, with one buffer at a time.
        groups = self.root, sizes.gathered_block if shape.is_tied else self.head
        weights = sum(groups) + self.get_gather_buffer(max(groups))
        yield Snapshot(self.state, self.accumulated, weights)
        weights = self.root + self.get_gather_buffer(sizes.gathered_block)
        saved = shape.block_count * sizes.saved_per_block + sizes.final_norm
        yield Snapshot(self.state, self.accumulated, weights, 0, saved, sizes.loss_backward)

    def iterate_block_snapshots(self, finished_count: int) -> Iterator[Snapshot]:
        """The backward pass of one block, after that of `finished_count` others."""
        shape = self.workload.shape
        sizes = self.sizes
        remaining_count = shape.block_count - finished_count - 1
        prefetched = sizes.gathered_block
        if not remaining_count:
            prefetched = 0 if shape.is_tied else self.head
        weights = self.root + sizes.gathered_block + self.get_gather_buffer(prefetched)
        gradients = self.get_gradients(finished_count * sizes.block_gradient_shard)
        saved = remaining_count * sizes.saved_per_block
        # The LM head's gradient waits for the root, and the previous block is still being reduced.
        parameter_count = sizes.trainable_block_parameters
        head_gradient = self.workload.item_size * sizes.trainable_head_parameters
        pending = head_gradient + (4 * parameter_count if finished_count else 0)
        block_gradient = self.workload.item_size * parameter_count
        for new_gradients, activations in (
            (pending + block_gradient / 4, sizes.mlp_backward),
            (pending + block_gradient, sizes.attention_backward),
        ):
            yield Snapshot(self.state, gradients, weights, new_gradients, saved + activations)
        weights -= sizes.gathered_block
        reduction = self.get_reduction_peak(parameter_count, sizes.block_gradient_shard)
        yield Snapshot(self.state, gradients, weights, head_gradient + reduction, saved)

    def iterate_embedding_snapshots(self) -> Iterator[Snapshot]:
        """The embedding's gradient, its reduction, and the root's reduction."""
        workload = self.workload
        sizes = self.sizes
        gradients = self.get_gradients(workload.shape.block_count * sizes.block_gradient_shard)
        # Under TP, the embedding's gradient spans the whole vocabulary.
        tp_excess = self.head * (workload.settings.tp - 1)
        embedding = 0 if workload.shape.is_tied else self.head  # if it is a group of its own
        new_gradients = 4 * sizes.block_parameters + 2 * self.root + tp_excess
        weights = self.head + embedding
        yield Snapshot(self.state, gradients, weights, new_gradients, sizes.hidden_states)

        root_shard = 4 * self.root_parameters / workload.shard_count
        new_gradients = self.get_reduction_peak(self.root_parameters, root_shard)
        if embedding:
            new_gradients += embedding + tp_excess
        yield Snapshot(self.state, gradients, embedding, new_gradients)
        gradients = self.get_gradients(self.all_gradients - root_shard)
        yield Snapshot(self.state, gradients, 0, 4 * self.root_parameters + root_shard)

    def iterate_snapshots(self) -> Iterator[Snapshot]:
        yield from self.iterate_forward_snapshots()
        indices = range(self.workload.shape.block_count)
        for finished_count in {*indices[:2], *indices[-2:]}:
            yield from self.iterate_block_snapshots(finished_count)
        if not self.workload.settings.lora_rank:
            yield from self.iterate_embedding_snapshots()


def count_in_flight(workload: Workload, pp_rank: int) -> int:
    """Return the most micro-batches, summed over its stages, whose activations a rank holds."""
    pp = workload.settings.pp
    count = workload.micro_batch_count
    return {
        "gpipe": count,
        "1f1b": min(pp - pp_rank, count),
        "interleaved": min(pp + 2 * (pp - 1 - pp_rank) + 1, 2 * count),
        "zero-bubble": min(pp, count),
    }[workload.settings.schedule]


def iterate_pipeline_snapshots(
    workload: Workload, sizes: TensorSizes, pp_rank: int
) -> Iterator[Snapshot]:
    """A stage's weights stay gathered, and its gradients unsharded in fp32, throughout a step."""
    settings = workload.settings
    stage_count = len(workload.stage_sizes[pp_rank])
    block_count = sum(workload.stage_sizes[pp_rank])
    is_last = pp_rank == settings.pp - 1
    end_count = (pp_rank == 0) + is_last  # the embedding and the LM head
    parameter_count = block_count * sizes.block_parameters + end_count * sizes.head_parameters
    largest_group = max(sizes.block_parameters, sizes.head_parameters if end_count else 0)
    state = 12 * parameter_count / workload.shard_count
    weights = workload.item_size * parameter_count
    receive_count = workload.micro_batch_count * (2 * stage_count - end_count)
    receive_buffers = receive_count * sizes.hidden_states
    saved_per_stage = block_count / stage_count * sizes.saved_per_block + 2 * sizes.hidden_states
    loss_backward = sizes.loss_backward if is_last else 0
    head_gradient = workload.item_size * sizes.head_parameters if is_last else 0

    # Gradients exist only after the first backward pass, when fewer micro-batches may remain.
    first_count = count_in_flight(workload, pp_rank)
    later_count = min(first_count, stage_count * workload.micro_batch_count - 1)
    for gradients, in_flight_count in ((0, first_count), (4 * parameter_count, later_count)):
        saved = receive_buffers + in_flight_count * saved_per_stage
        pending_logits = 0.0
        if is_last:
            loss_count = in_flight_count if settings.schedule in ("gpipe", "zero-bubble") else 1
            saved += loss_count * sizes.final_norm
            pending_logits = (loss_count - 1) * sizes.saved_logits
        yield Snapshot(state, 0, weights, gradients, saved, pending_logits + loss_backward)
        activations = saved + sizes.mlp_backward - sizes.saved_per_block
        yield Snapshot(state, 0, weights, gradients + head_gradient, activations, pending_logits)
        gradients += workload.item_size * largest_group
        yield Snapshot(state, 0, weights, gradients, saved - saved_per_stage, pending_logits)

    reduced = 4 * largest_group / workload.shard_count
    yield Snapshot(state, reduced, weights, 4 * (parameter_count + largest_group), receive_buffers)


def predict_peak_components(workload: Workload) -> dict[str, float]:
    """Return the bytes of each component at the peak. In a pipeline, that of the fullest rank."""
    sizes = TensorSizes(workload)
    if not workload.is_sharded:
        peak = max(iterate_unsharded_snapshots(workload, sizes), key=sum)
        return dict(zip(UNSHARDED_LABELS, peak, strict=True))
    if workload.settings.pp == 1:
        snapshots = list(FsdpMemory(workload, sizes).iterate_snapshots())
    else:
        snapshots = []
        for pp_rank in range(workload.settings.pp):
            snapshots += iterate_pipeline_snapshots(workload, sizes, pp_rank)
    return dict(zip(SHARDED_LABELS, max(snapshots, key=sum), strict=True))


def predict_reserved_bytes(workload: Workload, peak_bytes: float) -> float:
    """Add the caching allocator's overhead, which grows with the largest tensor.

    The allocator caches freed memory for each CUDA stream, and a free block may be too small for
    the next tensor. The factors are fitted to benchmarks/calibration/allocator.json.
    """
    settings = workload.settings
    sizes = TensorSizes(workload)
    reduction_output = 0.0
    if settings.lora_rank:  # Its largest tensors are gathered weights, and not fp32 gradients.
        largest = max(workload.item_size * sizes.head_parameters, sizes.gathered_block)
    else:
        largest = 4 * max(sizes.head_parameters, sizes.block_parameters)
        if workload.is_sharded:
            reduction_output = largest / workload.shard_count
    factor = 2.3
    if settings.pp > 1:
        factor = 3.3
    elif workload.is_sharded and not settings.lora_rank:
        factor = 2.8
    elif settings.lora_rank and workload.shard_count == 1:  # No all-gather has buffers of its own.
        factor = 1
    fragmentation = factor * max(largest, sizes.saved_logits)
    return 1.01 * peak_bytes + fragmentation + reduction_output + FIXED_RESERVED_BYTES


def estimate_runtime_gb(workload: Workload) -> float:
    """Return the GPU memory outside torch's allocator: CUDA's context and NCCL's buffers."""
    return 1 if workload.cluster.world_size == 1 else 2
