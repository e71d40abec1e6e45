"""One layout of a run, and the quantities that follow from it directly."""

import math
from dataclasses import dataclass
from functools import cached_property

from llm_ladder.planning.flags import Settings
from llm_ladder.planning.hardware import Cluster, Gpu
from llm_ladder.planning.model_shape import ModelShape
from llm_ladder.planning.pipeline import count_stages, split_blocks
from llm_ladder.planning.rules import get_dp_size
from llm_ladder.planning.scripts import FSDP_CHAPTER, Script

# Four bits, one 8-bit scaler for each block of 64 weights, and an fp32 factor for 256 scalers.
NF4_BYTES_PER_WEIGHT = 1 / 2 + 1 / 64 + 4 / (64 * 256)
# The most logits that exist at a time, by whether the loss is compiled.
MAX_LOGITS = {True: 2**31, False: 2**29}


@dataclass(frozen=True)
class Workload:
    shape: ModelShape
    settings: Settings  # with the layout and the batch size filled in
    cluster: Cluster
    script: Script
    step_count: int | None = None  # the steps that the command takes, if that is known

    @property
    def gpu(self) -> Gpu:
        return self.cluster.gpu

    @property
    def is_sharded(self) -> bool:
        return self.script.chapter >= FSDP_CHAPTER

    @property
    def uses_long_context(self) -> bool:
        """That extra has its own attention and recomputation, even with --cp 1."""
        return "long-context" in self.script.extras

    @property
    def item_size(self) -> int:
        """The bytes of an activation or of a gathered weight."""
        return 4 if self.settings.precision == "fp32" else 2

    # ---- Ranks and batches

    @property
    def replica_count(self) -> int:
        return self.settings.replicas if self.is_sharded else self.cluster.world_size

    @property
    def shard_count(self) -> int:
        """The number of ranks over which FSDP shards one weight."""
        model_parallel_size = self.settings.pp * self.settings.tp
        return self.cluster.world_size // model_parallel_size // self.replica_count

    @property
    def micro_batch_tokens(self) -> int:
        """The tokens that one rank has of a micro-batch."""
        local_length = math.ceil(self.settings.seq_len / self.settings.cp)
        return self.settings.micro_batch_size * local_length

    @property
    def micro_batch_count(self) -> int:
        """The micro-batches of one rank in a step."""
        dp_size = get_dp_size(self.settings, self.cluster)
        return self.settings.global_batch_size // dp_size // self.settings.micro_batch_size

    @property
    def kv_copy_count(self) -> int:
        """--cp repeats the keys and values until their heads divide among its ranks."""
        return self.settings.cp // math.gcd(self.shape.kv_head_count, self.settings.cp)

    @property
    def step_tokens(self) -> int:
        return self.settings.global_batch_size * self.settings.seq_len

    @property
    def loss_chunk_tokens(self) -> int:
        """The most targets whose logits exist at a time."""
        if not self.shape.is_llama_like or self.settings.tp > 1:
            return self.micro_batch_tokens
        limit = max(MAX_LOGITS[self.settings.compile] // self.shape.vocab_size, 1)
        return min(limit, self.micro_batch_tokens)

    @property
    def recomputed_logit_fraction(self) -> float:
        """The backward pass recomputes the logits of all chunks but one."""
        return 1 - self.loss_chunk_tokens / self.micro_batch_tokens

    @cached_property
    def stage_sizes(self) -> list[list[int]]:
        """For each pipeline rank, the number of blocks in each of its stages."""
        shape = self.shape
        pp = self.settings.pp
        if pp == 1:
            return [[shape.block_count]]
        stage_count = count_stages(pp, self.settings.schedule)
        head_cost = shape.head_parameters / shape.block_parameters
        stages = split_blocks(shape.block_count, head_cost, stage_count)
        return [[len(stage) for stage in stages[rank::pp]] for rank in range(pp)]

    # ---- Parameters

    @property
    def block_adapter_parameters(self) -> float:
        return self.settings.lora_rank * self.shape.block_linear_features

    @property
    def block_quantization_savings(self) -> float:
        """The bytes by which NF4 shrinks one block."""
        if not self.settings.quantize:
            return 0
        return self.shape.block_linear_parameters * (self.item_size - NF4_BYTES_PER_WEIGHT)

    @property
    def block_remote_parameters(self) -> float:
        """A block's experts that other ranks own under --ep. This rank never gathers them."""
        return self.shape.block_expert_parameters * (1 - 1 / self.settings.ep)

    @property
    def trainable_parameters(self) -> float:
        if self.settings.lora_rank:
            return self.shape.block_count * self.block_adapter_parameters
        return self.shape.parameter_count - self.shape.unused_parameters

    @property
    def checkpoint_bytes(self) -> float:
        """The fp32 weights, and AdamW's two moments. With LoRA, only those of the adapters."""
        unused_bytes = 0 if self.settings.lora_rank else 4 * self.shape.unused_parameters
        return 12 * self.trainable_parameters + unused_bytes

    @property
    def frozen_bytes(self) -> float:
        """LoRA's base model."""
        if not self.settings.lora_rank:
            return 0
        savings = self.shape.block_count * self.block_quantization_savings
        return self.item_size * self.shape.parameter_count - savings

    @property
    def state_bytes(self) -> float:
        return self.checkpoint_bytes + self.frozen_bytes

    @property
    def flops_per_token(self) -> float:
        """As the scripts count them for MFU (PaLM, appendix B). A frozen weight takes 4, not 6."""
        shape = self.shape
        matmul_flops = (4 if self.settings.lora_rank else 6) * shape.active_parameters
        return matmul_flops + 12 * shape.block_count * shape.query_size * self.settings.seq_len
