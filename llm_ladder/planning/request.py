"""Reads what the user wants to train: the model's config, the data's size and the flags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedConfig

from llm_ladder.chapters import CHAPTER_NAMES, get_chapter_directory
from llm_ladder.errors import UsageError
from llm_ladder.formats.prepared import is_prepared, read_manifest
from llm_ladder.models.config import get_max_length, load_config
from llm_ladder.models.files import TOKENIZER_FILES, list_weight_files, resolve_model_directory
from llm_ladder.models.tokenizer import load_tokenizer
from llm_ladder.patches import get_extras_directory
from llm_ladder.planning.data_size import DataSize, measure_data
from llm_ladder.planning.flags import Settings, parse_flags
from llm_ladder.planning.model_shape import ModelShape, measure_model
from llm_ladder.planning.scripts import DEFAULT_LORA_RANK, get_extras

DEFAULT_SEQ_LEN = 4096
MAX_VOCABULARY_PADDING = 1024


@dataclass(frozen=True)
class Request:
    shape: ModelShape
    settings: Settings  # as given, with --seq-len filled in
    chapter: int | None = None
    token_count: float | None = None  # --tokens
    data_size: DataSize | None = None  # None if it is unknown
    is_tokenized: bool = False
    searches_ep: bool = False  # whether the planner chooses --ep
    missing_flags: tuple[str, ...] = ()  # those that only the user can add to the command
    notes: tuple[str, ...] = ()

    @property
    def sequence_count(self) -> int | None:
        return self.data_size.sequence_count if self.data_size else None

    def replace_settings(self, **changes: Any) -> Self:
        return replace(self, settings=add_flags(self.settings, **changes))


def add_flags(settings: Settings, **values: Any) -> Settings:
    """Set flags as if the user had given them."""
    return replace(settings, **values, given=settings.given.union(values))


def find_built_in_config(name: str) -> tuple[str, Path] | None:
    """Return the Hub id and the config of a model that the planner knows without the Hub."""
    if Path(name).exists():
        return None
    organization, _, repository = name.lower().rpartition("/")
    if organization in ("", "meta-llama"):
        repository = repository.removeprefix("meta-")
        configs = get_chapter_directory(CHAPTER_NAMES[-1]) / "configs"
        path = configs / f"{repository.removesuffix('-instruct')}.json"
        if path.exists():
            return name if organization else f"meta-llama/{repository.title()}", path
    if organization in ("", "qwen") and repository.startswith("qwen"):
        path = get_extras_directory() / "moe/configs" / f"{repository}.json"
        if path.exists():
            return name if organization else f"Qwen/{repository.title()}", path
    return None


def has_tokenizer(directory: Path) -> bool:
    return any(any(directory.glob(pattern)) for pattern in TOKENIZER_FILES)


def resize_vocabulary(config: PreTrainedConfig, tokenizer_name: str) -> None:
    """From scratch, the scripts size the embedding for the tokenizer."""
    token_count = len(load_tokenizer(resolve_model_directory(tokenizer_name)))
    text_config = config.get_text_config()
    if not 0 <= text_config.vocab_size - token_count < MAX_VOCABULARY_PADDING:
        text_config.vocab_size = token_count
        text_config.pad_token_id = None  # It may lie outside the new vocabulary.


def choose_seq_len(settings: Settings, config: PreTrainedConfig, prepared_length: int) -> int:
    max_length = get_max_length(config)
    seq_len = settings.seq_len or prepared_length or min(DEFAULT_SEQ_LEN, max_length)
    if seq_len > max_length:
        raise UsageError(f"--seq-len {seq_len} is above the model's {max_length}. Use less.")
    if seq_len < prepared_length:
        raise UsageError(
            f"--data was prepared for --seq-len {prepared_length}. Use that, or leave it out."
        )
    return seq_len


def check_run_length(settings: Settings, token_count: float | None) -> None:
    if settings.eval_only:
        raise UsageError("--eval-only trains nothing, and the planner predicts only training.")
    if token_count and (settings.max_steps or settings.epochs):
        other_flag = "--max-steps" if settings.max_steps else "--epochs"
        raise UsageError(f"--tokens and {other_flag} both set the run's length. Give only one.")


def apply_extra_defaults(request: Request) -> Request:
    settings = request.settings
    extras = get_extras(settings)
    if {"lora", "qlora"}.intersection(extras):
        if settings.from_scratch:
            raise UsageError("LoRA adapts a trained model. Name one that has weights with --model.")
        return request.replace_settings(lora_rank=settings.lora_rank or DEFAULT_LORA_RANK)
    if settings.from_scratch and request.shape.expert_count and "moe" not in extras:
        note = "Only the moe extra balances the experts' load, so only it trains them from scratch."
        request = replace(request, searches_ep=True, notes=(*request.notes, note))
        return request.replace_settings(ep=1)
    return request


def read_request(
    arguments: Sequence[str], chapter: int | None = None, token_count: float | None = None
) -> Request:
    """`arguments` are the flags of chapter 07 and of the extras."""
    settings = parse_flags(arguments)
    check_run_length(settings, token_count)
    if Path(settings.model).name == "config.json":  # The scripts take the directory.
        settings = replace(settings, model=str(Path(settings.model).parent))
    if settings.model == "tiny":
        settings = replace(settings, from_scratch=True)
    if built_in := find_built_in_config(settings.model):
        hub_id, model_path = built_in
        settings = replace(settings, model=hub_id)
    else:
        model_path = resolve_model_directory(settings.model, settings.revision)
    config = load_config(model_path)

    notes = []
    is_local = Path(settings.model).exists()
    if is_local and not settings.from_scratch and not list_weight_files(model_path):
        settings = add_flags(settings, from_scratch=True)
        notes.append(f"{settings.model} has no weights, so the command trains --from-scratch.")

    prepared_names = [name for name in settings.data if is_prepared(name)]
    tokenizer_name = settings.tokenizer or next(iter(prepared_names), None)
    if tokenizer_name and settings.from_scratch:
        resize_vocabulary(config, tokenizer_name)
    if not tokenizer_name and has_tokenizer(model_path):
        tokenizer_name = str(model_path)
    missing_flags = [] if settings.data else ["--data"]
    if is_local and not tokenizer_name:
        missing_flags.append("--tokenizer")

    manifests = {name: read_manifest(Path(name)) for name in prepared_names}
    prepared_length = max((manifest["seq_len"] for manifest in manifests.values()), default=0)
    settings = replace(settings, seq_len=choose_seq_len(settings, config, prepared_length))
    # A prepared mixture that repeats sequences has a validation split of its own.
    bundled_names = [name for name, manifest in manifests.items() if manifest.get("held_out")]
    settings = replace(settings, eval_data=settings.eval_data or bundled_names)
    request = Request(
        shape=measure_model(config),
        settings=settings,
        chapter=chapter,
        token_count=token_count,
        data_size=measure_data(settings, tokenizer_name),
        is_tokenized=bool(prepared_names),
        missing_flags=tuple(missing_flags),
        notes=tuple(notes),
    )
    return apply_extra_defaults(request)
