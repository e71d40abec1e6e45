"""Loads a tokenizer, and writes its files with the repairs that training and serving need."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import transformers
from transformers import PreTrainedTokenizerBase

from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.models.config import silence_transformers
from llm_ladder.models.files import TOKENIZER_FILES, copy_files, read_json, write_json

COMMON_EOS_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")


def load_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    """Load a directory or a bare tokenizer.json. The result always has an EOS token."""
    tokenizer = read_tokenizer(path)
    add_missing_eos(tokenizer)
    return tokenizer


def read_tokenizer(path: Path) -> PreTrainedTokenizerBase:
    silence_transformers()
    has_only_sentencepiece = any(path.glob("*.model")) and not (path / "tokenizer.json").exists()
    with translate_errors(f"cannot load a tokenizer from {path}", "Name one with --tokenizer."):
        try:
            if path.is_file():
                tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
            else:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    path, trust_remote_code=False
                )
            if len(tokenizer) <= len(tokenizer.all_special_ids):
                raise ValueError("it has no vocabulary")
        except Exception as error:
            if has_only_sentencepiece and not find_spec("sentencepiece"):
                raise UsageError(
                    f"{path} has only a SentencePiece tokenizer. "
                    "Run: pip install sentencepiece protobuf"
                ) from error
            raise
    return tokenizer


def add_missing_eos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """A bare tokenizer.json does not name its EOS token. Returns whether one had to be chosen."""
    if tokenizer.eos_token is not None:
        return False
    vocabulary = tokenizer.get_vocab()
    candidates = [token for token in COMMON_EOS_TOKENS if token in vocabulary]
    tokenizer.add_special_tokens({"eos_token": (candidates or COMMON_EOS_TOKENS)[0]})
    return True


def get_bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return [BOS] if the tokenizer prepends it to a text, and otherwise []."""
    first_ids = tokenizer("a").input_ids[:1]
    return first_ids if first_ids == [tokenizer.bos_token_id] else []


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, source: Path, destination: Path) -> None:
    """Copy the files of `source`, with the EOS token and chat template that `tokenizer` has now.

    The result loads in transformers 4.57 and 5. `save_pretrained` would rewrite the pre-tokenizer.
    """
    copy_files(source, TOKENIZER_FILES, destination)
    settings = read_json(destination / "tokenizer_config.json")
    if source.is_file():
        shutil.copyfile(source, destination / "tokenizer.json")
    if source.is_file() or settings.get("tokenizer_class") == "TokenizersBackend":
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"  # valid in transformers 4 and 5
    if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 expects a dict
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")

    original = load_tokenizer(source)
    if tokenizer.eos_token != original.eos_token or "eos_token" not in settings:
        settings["eos_token"] = tokenizer.eos_token
        map_path = destination / "special_tokens_map.json"
        if special_tokens := read_json(map_path):
            write_json(map_path, special_tokens | {"eos_token": tokenizer.eos_token})
    if tokenizer.chat_template != original.chat_template:
        for path in destination.glob("*chat_template*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        settings.pop("chat_template", None)
        tokenizer.save_chat_templates(destination, {}, None, save_jinja_files=True)
    write_json(destination / "tokenizer_config.json", settings)
