"""The sizes of a model that the planner's formulas need. No weights are read."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.models.loading import create_meta_model, get_blocks

MAX_BLOCK_COUNT = 2000
# These are an embedding, blocks, a norm and an LM head, with no operation in between.
LLAMA_LIKE_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class ModelShape:
    """A `block_` field is the mean over the text decoder's blocks."""

    family: str
    parameter_count: int
    unused_parameters: int  # those that text never reaches, such as a vision tower's blocks
    tensor_counts: tuple[tuple[int, int], ...]  # each size of parameter tensor, and its frequency
    head_parameters: int
    is_tied: bool
    block_count: int
    block_parameters: float
    block_active_parameters: float  # those that one token is multiplied with
    block_expert_parameters: float
    block_linear_parameters: float  # the weights of linear layers
    block_linear_features: float  # the sum of the linear layers' input and output features
    max_linear_parameters: int  # of one linear layer
    hidden_size: int
    intermediate_size: int  # as the config of a Llama-like family states it
    head_count: int
    kv_head_count: int
    head_dim: int
    expert_count: int  # 0 for a dense model
    experts_per_token: int
    moe_block_count: int
    linear_attention_size: float  # the size of linear attention's values, as a mean over blocks
    has_qk_norm: bool
    has_eager_attention: bool  # which materializes a score for each pair of tokens
    has_logit_softcap: bool
    longrope_threshold: float  # A longer sequence needs a micro-batch of its own.

    @property
    def is_llama_like(self) -> bool:
        return self.family in LLAMA_LIKE_FAMILIES

    @property
    def query_size(self) -> int:
        return self.head_count * self.head_dim

    @property
    def key_size(self) -> int:
        return self.kv_head_count * self.head_dim

    @property
    def active_mlp_size(self) -> float:
        """The intermediate size of a gated MLP with as many active parameters, in any family."""
        attention_parameters = 2 * self.hidden_size * (self.query_size + self.key_size)
        return max(self.block_active_parameters - attention_parameters, 0) / (3 * self.hidden_size)

    @property
    def vocab_size(self) -> int:
        return self.head_parameters // self.hidden_size

    @property
    def active_parameters(self) -> float:
        return self.block_count * self.block_active_parameters + self.head_parameters

    @property
    def other_parameters(self) -> float:
        """Those outside the blocks, the embedding and the LM head."""
        vocabulary_parameters = (1 if self.is_tied else 2) * self.head_parameters
        in_blocks = self.unused_parameters + self.block_count * self.block_parameters
        return max(self.parameter_count - in_blocks - vocabulary_parameters, 0)


def count_parameters(modules: Iterable[nn.Module]) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters())


def get_decoder_blocks(model: PreTrainedModel) -> list[nn.Module]:
    family = model.config.model_type
    decoder_modules = set(model.get_decoder().modules())
    blocks = [block for block in get_blocks(model) if block in decoder_modules]
    if not blocks:
        raise UsageError(f"cannot plan for the {family} family, which names no blocks.")
    modules = [module for block in blocks for module in block.modules()]
    causal_flags = [module.is_causal for module in modules if hasattr(module, "is_causal")]
    if causal_flags and not any(causal_flags):
        raise UsageError(f"the {family} family attends to later tokens. Use a causal model.")
    return blocks


def get_expert_weights(block: nn.Module) -> list[nn.Parameter]:
    """transformers stacks the experts' matrices along the first axis."""
    weights = block.named_parameters()
    return [weight for name, weight in weights if "experts" in name and weight.ndim == 3]


def get_longrope_threshold(text_config: PreTrainedConfig) -> float:
    rope = getattr(text_config, "rope_parameters", None) or {}
    is_longrope = rope.get("rope_type") == "longrope"
    return rope["original_max_position_embeddings"] if is_longrope else math.inf


def measure_model(config: PreTrainedConfig) -> ModelShape:
    text_config = config.get_text_config()
    context = f"cannot plan for the {config.model_type} family"
    with translate_errors(context, "Use a causal transformer."):
        if not 0 < text_config.num_hidden_layers <= MAX_BLOCK_COUNT:
            raise UsageError(
                f"num_hidden_layers is {text_config.num_hidden_layers}. "
                f"The planner takes 1 to {MAX_BLOCK_COUNT}."
            )
        model = create_meta_model(config)
        hidden_size = text_config.hidden_size
        head_count = text_config.num_attention_heads
    values = text_config.to_dict()

    blocks = get_decoder_blocks(model)
    block_count = len(blocks)
    block_parameters = count_parameters(blocks)
    linear_weights = [
        module.get_parameter("weight")
        for block in blocks
        for module in block.modules()
        if type(module) in (nn.Linear, Conv1D)
    ]
    expert_weights = [weight for block in blocks for weight in get_expert_weights(block)]
    expert_parameters = sum(weight.numel() for weight in expert_weights)
    expert_count = len(expert_weights[0]) if expert_weights else 0
    experts_per_token = (getattr(text_config, "num_experts_per_tok", 1) or 1) if expert_count else 0
    inactive_parameters = expert_parameters * (1 - experts_per_token / max(expert_count, 1))
    linear_attention_count = (values.get("layer_types") or []).count("linear_attention")
    value_size = values.get("linear_num_value_heads", 0) * values.get("linear_value_head_dim", 0)
    return ModelShape(
        family=config.model_type,
        parameter_count=model.num_parameters(),
        unused_parameters=count_parameters(get_blocks(model)) - block_parameters,
        tensor_counts=tuple(Counter(weight.numel() for weight in model.parameters()).items()),
        head_parameters=model.get_output_embeddings().weight.numel(),
        is_tied=bool(model.all_tied_weights_keys),
        block_count=block_count,
        block_parameters=block_parameters / block_count,
        block_active_parameters=(block_parameters - inactive_parameters) / block_count,
        block_expert_parameters=expert_parameters / block_count,
        block_linear_parameters=sum(weight.numel() for weight in linear_weights) / block_count,
        block_linear_features=sum(sum(weight.shape) for weight in linear_weights) / block_count,
        max_linear_parameters=max((weight.numel() for weight in linear_weights), default=0),
        hidden_size=hidden_size,
        intermediate_size=values.get("intermediate_size") or 0,
        head_count=head_count,
        kv_head_count=values.get("num_key_value_heads") or head_count,
        head_dim=values.get("head_dim") or hidden_size // head_count,
        expert_count=expert_count,
        experts_per_token=experts_per_token,
        moe_block_count=sum(1 for block in blocks if get_expert_weights(block)),
        linear_attention_size=linear_attention_count * value_size / block_count,
        has_qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        has_eager_attention=model.config.get_text_config()._attn_implementation == "eager",
        has_logit_softcap=bool(values.get("final_logit_softcapping")),
        longrope_threshold=get_longrope_threshold(text_config),
    )
