"""Builds a toy model of any family by shrinking the family's default config."""

import re

import torch
import transformers
from support.toys import VOCABULARY_SIZE, save_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sweep.overrides import DEFAULT_REPAIRS, OVERRIDES, VARIANTS

# mistral3 stands for the multimodal families that are not in the causal-LM mapping.
ALL_FAMILIES = sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "mistral3", *VARIANTS])
MAX_PARAMETER_COUNT = 5_000_000
LAYER_COUNT = 2
WINDOW_SIZE = 5  # Less than most examples' length, so that a wrong window changes the loss.

# The first pattern that matches the whole name of an integer or float key gives its value.
TOY_VALUES = {
    r".*(drop|jitter|noise).*": 0.0,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
    r".*_token_(id|index)": VOCABULARY_SIZE - 1,
    r"(unpadded_|decoder_)?vocab_size(_per_layer_input)?": VOCABULARY_SIZE,
    r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length": 64,
    r"original_max_position_embeddings": 64,
    r"sliding_window(_size)?|attention_(chunk|window)_size": WINDOW_SIZE,
    r"(keep_)?window_size|local_attention": WINDOW_SIZE,
    r"vision_output_dim|projector_\w+_dim|adapter_(in|out)\w+|output_channels": 32,
    r"nemo_conv_channels|\w+_out_channel|downsample_hidden_size": 32,
    r"(out_)?hidden_size|d_model|n_embd|emb_dim|(input_|output_)?embedding_(size|dim)": 32,
    r"word_embed_proj_dim|lru_width|attention_hidden_size": 32,
    r"(moe|shared|shared_experts?|moe_shared_expert)_intermediate_size|expert_ffn_hidden_size": 16,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_ff|dff|dim_ff|d_inner|mlp_dim": 48,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|num_blocks": LAYER_COUNT,
    r"depth|num_global_layers": 1,
    r"(swa_)?num_(key_value|kv)_heads|index_num_heads|num_query_groups": 2,
    r"linear_num_key_heads|mamba_n_groups": 2,
    r"index(er)?_n_heads": 16,  # With few heads, many scores tie at 0, and top-k is arbitrary.
    r".*_heads|n_head": 4,
    r"qk_head_dim|mamba_(d_head|head_dim)": 16,
    r".*head_dim|d_head|dim_head|d_kv|kv_channels|.*_rank|hidden_size_per_layer_input": 8,
    r"rotary_dim|.*state_size|mamba_d_state|(mamba_)?chunk_size": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|zero_expert_num": 2,
    r"(n_routed|num|num_local|moe_num)_experts": 4,
    r"n_groups?|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    r"index_topk|floor_scale|log_scaling_n_floor": 6,
}
# These get their toy values even if the default is None.
REQUIRED_KEYS = ("sliding_window", "head_dim", "num_key_value_heads")
REQUIRED_KEYS += ("n_routed_experts", "num_experts_per_tok")


def shrink_list(values, layer_count):
    """Shorten a list with a value for each layer, and keep each distinct value."""
    distinct = [value for index, value in enumerate(values) if value not in values[:index]]
    return (distinct * layer_count)[:layer_count]


def get_toy_changes(config, overrides):
    """Return the keyword arguments that turn a default config into a toy."""
    changes = {}
    layer_count = overrides.get("num_hidden_layers", LAYER_COUNT)
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            own_overrides = OVERRIDES.get(value.model_type, {}) | (overrides.get(key) or {})
            changes[key] = {"model_type": value.model_type} | get_toy_changes(value, own_overrides)
        elif key == "rope_parameters" and "llama_4_scaling_beta" in (value or ()):
            changes[key] = value | {"original_max_position_embeddings": 4}
        elif key == "is_decoder":
            changes[key] = True
        elif type(value) in (int, float) or key in REQUIRED_KEYS:
            matches = [v for pattern, v in TOY_VALUES.items() if re.fullmatch(pattern, key)]
            changes |= {key: type(0 if value is None else value)(matches[0])} if matches else {}
        elif isinstance(value, list) and len(value) == getattr(config, "num_hidden_layers", None):
            changes[key] = shrink_list(value, layer_count)
        elif key == "eos_token_id":
            changes[key] = 1
    if "kv_lora_rank" in changes:  # Latent attention has a key for each head.
        changes["num_key_value_heads"] = 4
    nested_keys = {key for key in changes if isinstance(changes[key], dict) and overrides.get(key)}
    return changes | {key: value for key, value in overrides.items() if key not in nested_keys}


def create_family_config(family):
    model_type = family.partition("/")[0]
    defaults = AutoConfig.for_model(model_type, **DEFAULT_REPAIRS.get(model_type, {}))
    overrides = OVERRIDES.get(model_type, {}) | VARIANTS.get(family, {})
    return type(defaults)(**get_toy_changes(defaults, overrides))


def get_source_class(config):
    """Return the class that published checkpoints have: the multimodal one, if there is one."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def save_family_model(family, directory):
    config = create_family_config(family)
    with torch.device("meta"):
        parameter_count = get_source_class(config).from_config(config).num_parameters()
    assert parameter_count <= MAX_PARAMETER_COUNT, f"it has {parameter_count:,} parameters"
    torch.manual_seed(0)
    model = get_source_class(config).from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # Zero biases and unit gains would hide errors.
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    save_tokenizer(directory)
    return directory
