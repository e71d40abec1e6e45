"""Resolves a model's name to a local directory, and reads the files in it."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from llm_ladder.errors import translate_errors

TOKENIZER_FILES = [
    "tokenizer*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken*",
    "special_tokens_map.json",
    "added_tokens.json",
    "*chat_template*",
]
CONFIG_FILES = ["config.json", "generation_config.json", "*processor*.json"]
ADAPTER_CONFIG_FILE = "adapter_config.json"
LICENSE_FILES = ["LICENSE*", "NOTICE*"]
# The name of an unsharded weight file, and the pattern that also matches shards and their index.
WEIGHT_FILES = {"model.safetensors": "model*.safetensors*", "pytorch_model.bin": "pytorch_*.bin*"}
TINY_CONFIG = {
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": 0,
}


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty dict if the file does not exist."""
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write `content` to `path`. A file that already has this content keeps its bytes."""
    if content != read_json(path):
        path.write_text(json.dumps(content, indent=2, default=str))


def copy_files(source: Path, patterns: list[str], destination: Path) -> None:
    """Copy the files that match `patterns`, and the chat templates in matching directories."""
    destination.mkdir(parents=True, exist_ok=True)
    for path in {path for pattern in patterns for path in source.glob(pattern)}:
        if path.is_dir():
            copy_files(path, ["*.jinja"], destination / path.name)
        else:
            shutil.copyfile(path, destination / path.name)


def list_weight_files(directory: Path) -> list[Path]:
    """Return the model's weight files. A shard that the index names may be missing."""
    for name in WEIGHT_FILES:
        if (directory / name).exists():
            return [directory / name]
        if index := read_json(directory / f"{name}.index.json"):
            return [directory / shard for shard in sorted(set(index["weight_map"].values()))]
    return []


def resolve_model_directory(
    name: str, revision: str | None = None, with_weights: bool = False
) -> Path:
    """Return the local path of `tiny`, of a path or of a Hub id, downloading what is not cached."""
    if name == "tiny":
        directory = huggingface_hub.cached_assets_path("llm-ladder", "tiny")
        write_json(directory / "config.json", TINY_CONFIG)
        write_json(directory / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})
        return directory
    if os.path.exists(name):
        return Path(name)
    with translate_errors(
        f"{name} is neither a directory nor a Hub model that can be read",
        "Check the name; for a gated model, run `hf auth login`.",
    ):
        return download_model(name, revision, with_weights)


def download_model(name: str, revision: str | None, with_weights: bool) -> Path:
    def download_snapshot(patterns: list[str], cached_only: bool) -> Path:
        directory = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*.model", "*/*.json"],
            local_files_only=cached_only,
        )
        return Path(directory)

    def is_complete(directory: Path) -> bool:
        paths = list_weight_files(directory) if with_weights else list(directory.glob("tokenizer*"))
        return bool(paths) and all(path.exists() for path in [*paths, directory / "config.json"])

    if huggingface_hub.is_offline_mode():
        return download_snapshot(["config.json"], cached_only=False)
    # A repository may hold both weight formats. Only the first that exists is downloaded.
    weight_patterns = [[pattern] for pattern in WEIGHT_FILES.values()] if with_weights else [[]]
    alternatives = [CONFIG_FILES + TOKENIZER_FILES + patterns for patterns in weight_patterns]
    for patterns in alternatives:
        with suppress(OSError):
            directory = download_snapshot(patterns, cached_only=True)
            if is_complete(directory):
                return directory
    for patterns in alternatives:
        directory = download_snapshot(patterns + LICENSE_FILES, cached_only=False)
        if is_complete(directory):
            break
    return directory
