"""Instantiates a model, with its weights or on the meta device, and inspects its structure."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict

from llm_ladder.errors import UsageError
from llm_ladder.models.files import list_weight_files


def get_model_class(config: PreTrainedConfig) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and not config.is_encoder_decoder:
        return transformers.AutoModelForImageTextToText
    raise UsageError(
        f"the {config.model_type} family is not a causal language model. Use one that is."
    )


def get_model_options(config: PreTrainedConfig) -> dict[str, Any]:
    options = {"config": deepcopy(config), "trust_remote_code": False}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # SDPA does not soft-cap attention scores.
    return options


def load_model(
    directory: Path, config: PreTrainedConfig, model_class: Any = None, **options: Any
) -> Any:
    """Call `from_pretrained` with `options`. No code from the Hub runs, not even a kernel."""
    options |= get_model_options(config)
    model_class = model_class or get_model_class(config)
    return model_class.from_pretrained(directory, use_kernels=False, **options)


def create_meta_model(config: PreTrainedConfig) -> PreTrainedModel:
    """Return the model with real buffers, and with fp32 parameters on the meta device."""
    with init_empty_weights(include_buffers=False):
        options = get_model_options(config)
        model = get_model_class(config).from_config(**options, dtype=torch.float32)
    model.tie_weights()
    return model


def load_stored_tensors(directory: Path) -> dict[str, Tensor]:
    """Return the tensors under their stored names, memory-mapped: only what is used is read."""
    tensors: dict[str, Tensor] = {}
    for path in list_weight_files(directory):
        tensors |= load_state_dict(path, disable_mmap=False)
    return tensors


def get_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the state dict, with a tied weight under its first name only."""
    names = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in model.state_dict().items() if name in names}


def get_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Return the transformer blocks, including those of a vision tower."""
    class_names = set(model._no_split_modules or ["GradientCheckpointingLayer"])
    blocks = [
        module
        for module in model.modules()
        if any(base.__name__ in class_names for base in type(module).__mro__)
    ]
    nested_modules = {module for block in blocks for module in list(block.modules())[1:]}
    return [block for block in blocks if block not in nested_modules]
