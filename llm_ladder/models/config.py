"""Loads a model's config, and derives limits from it."""

import sys
from pathlib import Path

import numpy as np
import transformers
from transformers import PreTrainedConfig

from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.models.files import ADAPTER_CONFIG_FILE, read_json


def silence_transformers() -> None:
    """Disable transformers' warnings, and its progress bars unless stderr is a terminal."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def load_config(path: Path) -> PreTrainedConfig:
    """Load a trainable model's config from its directory or from a config.json."""
    silence_transformers()
    if (path / ADAPTER_CONFIG_FILE).exists() and not (path / "config.json").exists():
        raise UsageError(f"{path} holds a peft adapter. Name its base model, or a merged one.")
    with translate_errors(f"cannot read the config of {path}", "Name a `transformers` model."):
        config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise UsageError(f"the model in {path} is quantized. Train its unquantized release.")
    return config


def get_max_length(config: PreTrainedConfig) -> int:
    """Return the longest sequence that the model accepts, or sys.maxsize if it has no limit."""
    max_length = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return max_length if max_length > 0 else sys.maxsize


def read_stop_ids(directory: Path, config: PreTrainedConfig) -> list[int]:
    """Return the ids of the tokens at which the model was trained to stop."""
    path = directory / "generation_config.json"
    with translate_errors(f"cannot read {path}"):
        generation_settings = read_json(path)
    values = [
        getattr(config.get_text_config(), "eos_token_id", None),
        getattr(config, "eos_token_id", None),
        generation_settings.get("eos_token_id"),
    ]
    stop_ids = [int(index) for value in values if value is not None for index in np.ravel(value)]
    return list(dict.fromkeys(stop_ids))
