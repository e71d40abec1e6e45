"""The layouts that the scripts accept. Contract tests hold these rules equal to the scripts'."""

import math
from collections.abc import Callable

from llm_ladder.errors import UsageError
from llm_ladder.planning.flags import Settings, format_flag
from llm_ladder.planning.hardware import GPUS, Cluster
from llm_ladder.planning.model_shape import LLAMA_LIKE_FAMILIES, ModelShape
from llm_ladder.planning.pipeline import count_stages
from llm_ladder.planning.scripts import get_extras

FP8_ALIGNMENT = 16  # The FP8 kernels need matrix dimensions that are multiples of this.
MOE_FAMILIES = (
    "deepseek_v3",
    "glm4_moe",
    "gpt_oss",
    "mixtral",
    "olmoe",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_next",
)


def list_divisors(number: int, maximum: int | None = None) -> list[int]:
    return [n for n in range(1, min(number, maximum or number) + 1) if number % n == 0]


def get_dp_size(settings: Settings, cluster: Cluster) -> int:
    """Return the number of ranks, or groups of ranks, that read different sequences."""
    return max(cluster.world_size // (settings.pp * settings.tp * settings.cp), 1)


def uses_zero_bubble(settings: Settings) -> bool:
    return settings.pp > 1 and settings.schedule == "zero-bubble"


def require_llama_like(shape: ModelShape, feature: str) -> None:
    if not shape.is_llama_like:
        raise UsageError(
            f"{feature} does not support the {shape.family} family. Leave it out, or use one of "
            f"{', '.join(LLAMA_LIKE_FAMILIES)}."
        )


def check_parallelism(settings: Settings, shape: ModelShape, cluster: Cluster) -> None:
    def require(name: str, reason: str, is_valid: Callable[[int], bool]) -> None:
        value = getattr(settings, name)
        if not is_valid(value):
            choices = list(filter(is_valid, range(1, cluster.world_size + 1)))
            raise UsageError(f"{format_flag(name)} {value} {reason}. Use one of {choices}.")

    def require_divisor(name: str, counts: dict[str, int]) -> None:
        dividends = " and ".join(f"the {count} {noun}" for noun, count in counts.items())
        common = math.gcd(*counts.values())
        require(name, f"must divide {dividends}", lambda size: common % size == 0)

    if settings.cpu_offload and settings.pp > 1:
        raise UsageError(
            "--pp keeps a stage's weights and gradients on the GPU throughout a step, so it does "
            "not combine with --cpu-offload. Use --tp, or leave one of them out."
        )
    if settings.pp > 1 or settings.tp > 1:
        require_llama_like(shape, "--pp or --tp")
    tp_counts = {"GPUs of a node": cluster.gpus_per_node, "key-value heads": shape.kv_head_count}
    require_divisor("tp", tp_counts)
    if remainder := -settings.seq_len % settings.tp:
        padded_length = settings.seq_len + remainder
        raise UsageError(
            f"--tp {settings.tp} must divide --seq-len. Use --seq-len {padded_length}."
        )

    rank_count = cluster.world_size // settings.tp
    require_divisor("pp", {"ranks that --tp leaves": rank_count})

    def has_enough_blocks(pp: int) -> bool:
        stage_count = count_stages(pp, settings.schedule)
        return rank_count % pp == 0 and (pp == 1 or stage_count <= shape.block_count)

    reason = f"with {settings.schedule} needs more than the model's {shape.block_count} layers"
    require("pp", reason, has_enough_blocks)
    if uses_zero_bubble(settings) and settings.compile:
        raise UsageError(
            "zero-bubble does not support --compile. Leave it out, or use --schedule interleaved."
        )
    require_divisor("replicas", {"data-parallel ranks": rank_count // settings.pp})

    if "cp" in settings.given:
        require_llama_like(shape, "--cp")
        if shape.longrope_threshold < math.inf:
            raise UsageError("--cp does not support LongRoPE. Leave it out.")
        require_divisor("cp", {"ranks": cluster.world_size, "attention heads": shape.head_count})
    if "moe" in get_extras(settings):
        if shape.family not in MOE_FAMILIES or not shape.expert_count:
            raise UsageError(
                "the moe extra, which has --ep and trains experts from scratch, does not support "
                f"{shape.family}. It needs the experts of {', '.join(MOE_FAMILIES)}."
            )
        shard_count = cluster.world_size // settings.replicas
        require_divisor("ep", {"ranks of a replica": shard_count, "experts": shape.expert_count})


def check_fp8(settings: Settings, shape: ModelShape, cluster: Cluster) -> None:
    if not cluster.gpu.fp8:
        names = ", ".join(name for name, gpu in GPUS.items() if gpu.fp8)
        raise UsageError(f"the {cluster.gpu.name} does not support FP8. These do: {names}.")
    require_llama_like(shape, "--precision fp8")
    if uses_zero_bubble(settings):
        raise UsageError(
            "--precision fp8 does not support zero-bubble. Use --schedule interleaved."
        )
    dimensions = {
        "hidden size": shape.hidden_size,
        "query size": shape.query_size / settings.tp,
        "key size": shape.key_size / settings.tp,
        "intermediate size": shape.intermediate_size / settings.tp,
    }
    for name, size in dimensions.items():
        if size % FP8_ALIGNMENT:
            raise UsageError(
                f"--precision fp8 needs dimensions that are multiples of {FP8_ALIGNMENT}, and a "
                f"rank's {name} is {size:g}. Use --precision bf16, or a lower --tp."
            )


def check_layout(settings: Settings, shape: ModelShape, cluster: Cluster) -> None:
    check_parallelism(settings, shape, cluster)
    if settings.uses_fp8:
        check_fp8(settings, shape, cluster)


def list_micro_batch_sizes(settings: Settings, shape: ModelShape, cluster: Cluster) -> list[int]:
    """Return the valid values of --micro-batch-size, of which there is at least one."""
    batch_size = settings.global_batch_size
    dp_size = get_dp_size(settings, cluster)
    if batch_size % dp_size:
        raise UsageError(
            f"--global-batch-size {batch_size} does not divide among {dp_size} ranks. Use a "
            f"multiple, such as {batch_size + -batch_size % dp_size}."
        )
    rank_batch_size = batch_size // dp_size
    needs_rounds = settings.schedule in ("interleaved", "zero-bubble")  # of --pp micro-batches

    def fills_pipeline(size: int) -> bool:
        count = rank_batch_size // size
        return count % settings.pp == 0 if needs_rounds else count >= settings.pp

    maximum = 1 if settings.seq_len > shape.longrope_threshold else None
    sizes = list(filter(fills_pipeline, list_divisors(rank_batch_size, maximum)))
    if not sizes:
        valid_batch_size = (rank_batch_size + -rank_batch_size % settings.pp) * dp_size
        raise UsageError(
            f"{settings.schedule} needs {'a multiple of' if needs_rounds else 'at least'} "
            f"{settings.pp} micro-batches from a pipeline's {rank_batch_size} sequences. "
            f"Use --global-batch-size {valid_batch_size}."
        )
    return sizes
