"""The Llama configs that the benchmarks train, with random weights, so nothing is downloaded."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import ROOT

type Config = dict[str, Any]

RANDOM_VALUE_COUNT = 2**22
OFFSET_STEP = 1024  # between the starts of two matrices in the shared storage


def create_config(layer_count: int, hidden_size: int, vocab_size: int, **changes: Any) -> Config:
    config = {
        "model_type": "llama",
        "num_hidden_layers": layer_count,
        "hidden_size": hidden_size,
        "intermediate_size": 3 * hidden_size,
        "num_attention_heads": hidden_size // 64,
        "num_key_value_heads": hidden_size // 64,
        "vocab_size": vocab_size,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
    return config | changes


def create_tied_config(*sizes: int, intermediate_size: int, kv_head_count: int) -> Config:
    changes = {"intermediate_size": intermediate_size, "num_key_value_heads": kv_head_count}
    return create_config(*sizes, **changes, tie_word_embeddings=True)


TOY = create_config(2, 128, 384)
SMOLLM2_135M = create_tied_config(30, 576, 49_152, intermediate_size=1536, kv_head_count=3)
SMOLLM2_360M = create_tied_config(32, 960, 49_152, intermediate_size=2560, kv_head_count=5)
LLAMA_1B = create_tied_config(16, 2048, 128_256, intermediate_size=8192, kv_head_count=8)
LLAMA_3B = create_tied_config(28, 3072, 128_256, intermediate_size=8192, kv_head_count=8)
LLAMA_3B["num_attention_heads"] = 24
LLAMA_8B = json.loads((ROOT / "07-llama-405b/configs/llama-3.1-8b.json").read_text())


def list_weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    hidden_size = config["hidden_size"]
    intermediate_size = config["intermediate_size"]
    kv_size = hidden_size // config["num_attention_heads"] * config["num_key_value_heads"]
    block_shapes = {
        "input_layernorm": (hidden_size,),
        "self_attn.q_proj": (hidden_size, hidden_size),
        "self_attn.k_proj": (kv_size, hidden_size),
        "self_attn.v_proj": (kv_size, hidden_size),
        "self_attn.o_proj": (hidden_size, hidden_size),
        "post_attention_layernorm": (hidden_size,),
        "mlp.gate_proj": (intermediate_size, hidden_size),
        "mlp.up_proj": (intermediate_size, hidden_size),
        "mlp.down_proj": (hidden_size, intermediate_size),
    }
    shapes = {
        "model.embed_tokens": (config["vocab_size"], hidden_size),
        "model.norm": (hidden_size,),
    }
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block_shapes.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def create_overlapping_weights(
    config: Config, dtype: torch.dtype = torch.bfloat16
) -> dict[str, torch.Tensor]:
    """Return matrices that are views of one storage, so that an 8B model's file takes 1 GB.

    They are random because a GPU multiplies zeros faster than other values.
    """
    shapes = list_weight_shapes(config)
    value_count = max(map(math.prod, shapes.values())) + OFFSET_STEP * len(shapes)
    generator = torch.Generator().manual_seed(0)
    values = 0.02 * torch.randn(min(value_count, RANDOM_VALUE_COUNT), generator=generator)
    storage = values.to(dtype).repeat(math.ceil(value_count / len(values)))
    weights = {}
    for index, (name, shape) in enumerate(shapes.items()):
        matrix = storage.narrow(0, OFFSET_STEP * index, math.prod(shape)).view(shape)
        weights[name] = matrix if len(shape) > 1 else torch.ones(shape, dtype=dtype)
    return weights


def write_config(config: Config, directory: Path) -> Path:
    """Write a model directory for --from-scratch. Its byte tokenizer fits any vocabulary."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    return directory


def write_model(config: Config, directory: Path, dtype: torch.dtype = torch.bfloat16) -> Path:
    """Write a model directory with weights. A CPU run must cast them, or they would overlap."""
    write_config(config, directory)
    torch.save(create_overlapping_weights(config, dtype), directory / "pytorch_model.bin")
    return directory
