"""The sizes, on one rank, of the tensors that make up a GPU's memory peak."""

from typing import NamedTuple

from llm_ladder.planning.workload import Workload

LINEAR_ATTENTION_BYTES = 88  # for each value; measured on transformers' uncompiled fp32 code
# An estimate of the busiest expert-parallel rank's tokens, relative to the mean.
EXPERT_IMBALANCE = 1.25
# The bytes that dequantizing one NF4 weight allocates, by whether it is compiled.
DEQUANTIZATION_BYTES = {True: 2, False: 16}


class BlockActivations(NamedTuple):
    """The bytes that one block saves of a micro-batch for the backward pass."""

    attention: float
    mlp: float


def get_expert_load(workload: Workload) -> float:
    return EXPERT_IMBALANCE if workload.settings.ep > 1 else 1


def estimate_attention_bytes(workload: Workload, is_compiled: bool) -> float:
    """Return the saved bytes for one token, without attention's input and its norm."""
    shape = workload.shape
    item_size = workload.item_size
    projection_size = shape.query_size + shape.key_size
    size: float = 2 * item_size * projection_size
    if shape.has_qk_norm:
        size += (item_size if is_compiled else 4 + item_size) * projection_size
    if shape.has_eager_attention:
        score_bytes = 2 * item_size + (0 if is_compiled else 4)
        size += score_bytes * shape.head_count * workload.settings.seq_len
    size += LINEAR_ATTENTION_BYTES * shape.linear_attention_size
    has_gqa_kernel = item_size == 2 and workload.gpu.bf16 and not shape.has_eager_attention
    repeated_size = workload.kv_copy_count * shape.key_size if has_gqa_kernel else shape.query_size
    size += 2 * item_size * (repeated_size - shape.key_size)  # of the keys and the values
    if workload.uses_long_context:  # The output is saved before its all-to-all, and after it.
        size += item_size * shape.query_size
    return size


def estimate_block_activations(workload: Workload, is_compiled: bool) -> BlockActivations:
    shape = workload.shape
    settings = workload.settings
    item_size = workload.item_size
    # Without FSDP the weights stay in fp32, and so does the residual stream.
    residual_size = item_size if workload.is_sharded else 4
    input_copies: tuple[float, float] = (1, 1)  # of the inputs of attention and of the MLP
    if is_compiled:  # It saves the inputs and outputs of matmuls, and recomputes the rest.
        norm_sizes = residual_size, item_size
        mlp_tensor_count = 3
        # FP8 also recomputes a matmul's input, or saves it in 8 bits if TP has gathered it.
        if settings.uses_fp8 and not settings.lora_rank:
            input_copies = (0.5, 0.5) if settings.tp > 1 else (0, 0)
            mlp_tensor_count = 2
    else:  # A norm saves its input in fp32, and that input normalized.
        norm_sizes = 4 + residual_size, 4 + residual_size
        mlp_tensor_count = 4
        if residual_size != item_size:  # Autocast makes a copy for each matmul.
            input_copies = 3, 2
    # An expert saves its input and its output. Under --ep, so is the output's all-to-all result.
    routed_size = (3 if settings.ep > 1 else 2) * shape.experts_per_token * shape.hidden_size
    mlp_size = mlp_tensor_count * shape.active_mlp_size + routed_size
    inner_sizes = (
        estimate_attention_bytes(workload, is_compiled),
        item_size * mlp_size * get_expert_load(workload),
    )

    def get_total(index: int) -> float:
        """TP divides everything but the gathered input."""
        split_bytes = (norm_sizes[index] * shape.hidden_size + inner_sizes[index]) / settings.tp
        input_bytes = input_copies[index] * item_size * shape.hidden_size
        return workload.micro_batch_tokens * (split_bytes + input_bytes)

    return BlockActivations(attention=get_total(0), mlp=get_total(1))


class TensorSizes:
    """An attribute that ends in `_parameters` is a count. All others are bytes."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        token_bytes = workload.shape.hidden_size * workload.item_size
        self.hidden_states = workload.micro_batch_tokens * token_bytes
        self.set_weight_sizes()
        self.set_activation_sizes()
        self.set_loss_sizes()

    def set_weight_sizes(self) -> None:
        workload = self.workload
        shape = workload.shape
        tp = workload.settings.tp
        adapter_parameters = workload.block_adapter_parameters
        # What FSDP gathers of one block, and the part of it that gets a gradient.
        base_parameters = shape.block_parameters / tp - workload.block_remote_parameters
        self.block_parameters = base_parameters + adapter_parameters
        self.trainable_block_parameters = adapter_parameters or base_parameters
        self.gathered_block = workload.item_size * self.block_parameters
        self.gathered_block -= workload.block_quantization_savings
        sharded_parameters = adapter_parameters or shape.block_parameters / tp
        self.block_gradient_shard = 4 * sharded_parameters / workload.shard_count
        self.head_parameters = shape.head_parameters / tp
        self.trainable_head_parameters = 0 if adapter_parameters else self.head_parameters

    def set_activation_sizes(self) -> None:
        workload = self.workload
        shape = workload.shape
        settings = workload.settings
        item_size = workload.item_size
        tokens = workload.micro_batch_tokens
        attention, mlp = estimate_block_activations(workload, settings.compile)
        # Under TP, a weight's FP8 scale needs an all-reduce, which the compiler does not recompute.
        # So it saves the FP8 weights for the backward pass, unsharded.
        if settings.uses_fp8 and settings.compile and settings.tp > 1:
            attention += self.block_parameters
        self.saved_per_block = attention + mlp
        if settings.recompute:
            self.saved_per_block = self.hidden_states / settings.tp
        if settings.recompute and workload.uses_long_context:  # It also saves attention's output.
            self.saved_per_block += tokens * (item_size * shape.query_size + 4 * shape.head_count)

        # A block's backward pass starts with the MLP, whose activations then get gradients.
        mlp_gradient = item_size * tokens * shape.active_mlp_size / settings.tp
        mlp_gradients = (1 if settings.compile else 2) * mlp_gradient
        mlp_gradients += shape.experts_per_token * self.hidden_states * get_expert_load(workload)
        self.mlp_backward = attention + mlp + mlp_gradients + 2 * self.hidden_states
        if settings.quantize:
            self.mlp_backward += (
                DEQUANTIZATION_BYTES[settings.compile] * shape.max_linear_parameters
            )
        self.attention_backward = attention + 4 * self.hidden_states
        if shape.has_eager_attention:
            score_count = tokens * shape.head_count * settings.seq_len
            self.attention_backward += (item_size if settings.compile else 8) * score_count
        self.final_norm = self.hidden_states * ((1 + 4 / item_size) / settings.tp + 3)

    def set_loss_sizes(self) -> None:
        workload = self.workload
        settings = workload.settings
        item_size = workload.item_size
        logit_count = workload.loss_chunk_tokens * workload.shape.vocab_size / settings.tp
        # Compiled, the loss saves the logits and computes their gradient. Uncompiled, it saves
        # their log-softmax in fp32, and computes two gradients of that size.
        logit_bytes = 2 * item_size if settings.compile else 12
        if settings.tp > 1:  # The parallel loss is decomposed, and makes more fp32 copies.
            logit_bytes = item_size + 8 if settings.compile else 16
        if workload.shape.has_logit_softcap:  # Its tanh saves its output.
            logit_bytes += item_size
        self.saved_logits = (item_size if settings.compile else 4) * logit_count
        head_gradient = item_size * self.trainable_head_parameters
        head_backward = item_size * logit_count + head_gradient
        self.loss_backward = max(logit_bytes * logit_count, head_backward)
        if workload.recomputed_logit_fraction:  # The other chunks have left a gradient.
            self.loss_backward += head_gradient
