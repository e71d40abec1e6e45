"""Opens a trained model for inference: a model directory, a checkpoint or a peft adapter."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.formats import checkpoints
from llm_ladder.models.config import silence_transformers
from llm_ladder.models.files import (
    ADAPTER_CONFIG_FILE,
    list_weight_files,
    read_json,
    resolve_model_directory,
)
from llm_ladder.models.loading import create_meta_model, get_weights, load_model
from llm_ladder.models.tokenizer import load_tokenizer

MAX_VOCAB_PADDING = 1024


class TrainedModel(NamedTuple):
    directory: Path  # has generation_config.json, if the model has one
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    load: Callable[[], Any]  # reads the weights, which can take minutes


def open_trained_model(name: str) -> TrainedModel:
    silence_transformers()
    if checkpoints.is_checkpoint(Path(name)):
        return open_checkpoint(Path(name))
    if Path(name, ADAPTER_CONFIG_FILE).is_file():
        return open_adapter(Path(name))
    directory = resolve_model_directory(name)
    config = read_config(directory, name, has_weights=bool(list_weight_files(directory)))
    load = partial(load_complete_model, name, config)
    return TrainedModel(directory, config, load_tokenizer(directory), load)


def read_config(directory: Path, name: str, has_weights: bool) -> PreTrainedConfig:
    if has_weights and not (directory / "config.json").exists():
        raise UsageError(
            f"{name} is a plain state dict without config.json, as a run writes for a module of "
            "your own. Load it into that module."
        )
    remedy = "Name a run's model directory or a checkpoint, such as runs/01-single-gpu/model."
    with translate_errors(f"cannot load a model from {name}", remedy):
        return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def load_complete_model(
    name: str, config: PreTrainedConfig, revision: str | None = None, **options: Any
) -> PreTrainedModel:
    """transformers would fill a missing weight with random numbers."""
    directory = resolve_model_directory(name, revision, with_weights=True)
    # accelerate fills one GPU after another with whole blocks. Many CPUs only emulate 16 bits.
    options |= {"device_map": "auto"} if torch.cuda.is_available() else {"dtype": torch.float32}
    remedy = "Name a model directory that has all its weights."
    with translate_errors(f"cannot load a model from {name}", remedy):
        model, report = load_model(
            directory, config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    missing_names = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if missing_names:
        raise UsageError(
            f"{name} lacks {len(missing_names)} of its config's weights, or has them in another "
            f"shape (first: {min(missing_names)}). {remedy}"
        )
    return model


# ---- Checkpoints


def open_checkpoint(checkpoint: Path) -> TrainedModel:
    settings = checkpoints.get_settings(checkpoints.read_run_record(checkpoint))
    if "lora_rank" in settings:
        raise UsageError(
            f"{checkpoint} holds only LoRA's adapters. Name the run's model or adapter directory."
        )
    has_model_files = (checkpoint / "model").is_dir()  # Release 0.1.0 only named the model.
    directory = (
        checkpoint / "model" if has_model_files else resolve_model_directory(settings["model"])
    )
    config = read_config(directory, str(checkpoint), has_weights=has_model_files)
    tokenizer = load_tokenizer(checkpoints.find_tokenizer_path(checkpoint, settings))
    if not has_model_files and settings["from_scratch"] and settings["tokenizer"]:
        text_config = config.get_text_config()  # The run fitted the config to that tokenizer.
        text_config.eos_token_id = tokenizer.eos_token_id
        if not 0 <= text_config.vocab_size - len(tokenizer) < MAX_VOCAB_PADDING:
            text_config.vocab_size = len(tokenizer)
    return TrainedModel(directory, config, tokenizer, partial(load_checkpoint, checkpoint, config))


def load_checkpoint(checkpoint: Path, config: PreTrainedConfig) -> PreTrainedModel:
    """The model stays on the CPU, since the run may still be using the GPUs."""
    model = create_meta_model(config)
    # A run unties weights whose stored values differ, whatever the source's config says.
    stored_keys = checkpoints.list_keys(checkpoint)
    for tied_names in model.all_tied_weights_keys.items():
        if all(f"model.{name}" in stored_keys for name in tied_names):
            config.tie_word_embeddings = False
            config.get_text_config().tie_word_embeddings = False
            model = create_meta_model(config)
    weights = {
        name: torch.empty_like(tensor, device="cpu") for name, tensor in get_weights(model).items()
    }
    state = {f"model.{name}": tensor for name, tensor in weights.items()}
    checkpoints.load_tensors(state, checkpoint)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    return model.eval()


# ---- Adapters


def open_adapter(directory: Path) -> TrainedModel:
    if not find_spec("peft"):
        raise UsageError(f"{directory} holds a peft adapter. Run: pip install peft")
    with translate_errors(f"cannot read {directory / ADAPTER_CONFIG_FILE}"):
        adapter_settings = read_json(directory / ADAPTER_CONFIG_FILE)
    base_name = adapter_settings.get("base_model_name_or_path")
    revision = adapter_settings.get("revision")
    if list_weight_files(directory):
        base_name = str(directory)
    if not base_name:
        raise UsageError(f"{directory / ADAPTER_CONFIG_FILE} has no base_model_name_or_path.")
    base_directory = resolve_model_directory(base_name, revision)
    config = read_config(base_directory, base_name, has_weights=False)
    # The adapter's own files have the template and the stop tokens that it was trained with.
    has_tokenizer = any(directory.glob("tokenizer*"))
    has_stop_ids = (directory / "generation_config.json").exists()
    return TrainedModel(
        directory if has_stop_ids else base_directory,
        config,
        load_tokenizer(directory if has_tokenizer else base_directory),
        partial(load_adapter, directory, base_name, revision, config),
    )


def load_adapter(
    directory: Path, base_name: str, revision: str | None, config: PreTrainedConfig
) -> PreTrainedModel:
    import peft

    with translate_errors(f"cannot load the adapter in {directory}"):
        adapter_names = peft.load_peft_weights(str(directory), device="cpu")
    options = {}
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_multimodal and any(".language_model." in name for name in adapter_names):
        options["model_class"] = transformers.AutoModelForImageTextToText
    with tempfile.TemporaryDirectory() as link_directory:
        if base_name == str(directory):  # transformers would load the adapter too, unchecked.
            for path in directory.resolve().iterdir():
                if not path.name.startswith("adapter_"):
                    Path(link_directory, path.name).symlink_to(path)
            base_name = link_directory
        base_model = load_complete_model(base_name, config, revision, **options)
    with translate_errors(f"cannot apply the adapter in {directory} to its base model"):
        adapter_config = peft.PeftConfig.from_pretrained(str(directory))
        if adapter_config.is_prompt_learning:
            raise ValueError("prompt tuning is not supported")
        model = peft.PeftModel(base_model, adapter_config)
        result = model.load_adapter(str(directory), "default")
        # The lora extra also stores each weight under the name that it has in the text model.
        whole_names = [name for name in adapter_names if ".language_model." in name]
        aliases = {name.replace(".language_model.", ".") for name in whole_names}
        unexpected_names = {name.replace(".default.", ".") for name in result.unexpected_keys}
        if unmatched_names := [*(unexpected_names - aliases), *result.missing_keys]:
            raise ValueError(f"only one of them has {min(unmatched_names)}")
    return model.get_base_model().eval()
