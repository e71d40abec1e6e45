"""Parses and formats the training scripts' flags. A contract test keeps the two equal."""

import argparse
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from llm_ladder.errors import UsageError

LAYOUT_FLAGS = ("micro_batch_size", "replicas", "recompute", "pp", "schedule", "tp", "cpu_offload")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


def flag(value_type: type, default: Any = None, chapter: int | None = 1, **options: Any) -> Any:
    """Declare a flag. `chapter` is the first that has it, or None for the flag of an extra."""
    return field(default=default, metadata={"type": value_type, "chapter": chapter, **options})


@dataclass(frozen=True)
class Settings:
    """A default of None is filled in for each layout, or is left to the script."""

    model: str = flag(str, "tiny")
    revision: str | None = flag(str)
    from_scratch: bool = flag(bool, False)
    tokenizer: str | None = flag(str)
    data: Sequence[str] = flag(str, ())
    data_config: str | None = flag(str)
    text_column: str = flag(str, "text")
    special_tokens: bool = flag(bool, False)
    eval_data: Sequence[str] = flag(str, ())
    eval_fraction: float | None = flag(float, limit=1)
    seq_len: int = flag(int, minimum=2)
    global_batch_size: int = flag(int, minimum=1)
    max_steps: int | None = flag(int, minimum=1)
    epochs: float | None = flag(float, minimum=1e-9)
    skip_steps: Sequence[int] = flag(int, ())
    lr: float | None = flag(float)
    warmup_steps: int | None = flag(int)
    weight_decay: float = flag(float, 0.1)
    max_grad_norm: float = flag(float, 1.0)
    seed: int = flag(int, 0)
    precision: str = flag(str, choices=("fp8", "bf16", "fp16", "fp32"))
    eval_every: int = flag(int, 100)
    save_every: int = flag(int, 500)
    keep: int = flag(int, 2, minimum=1)
    out: str | None = flag(str)
    stop_at_step: int | None = flag(int, minimum=1)
    eval_only: bool = flag(bool, False)
    micro_batch_size: int = flag(int, minimum=1)
    compile: bool = flag(bool)
    log_with: str | None = flag(str, choices=("tensorboard", "wandb"))
    profile: bool = flag(bool, False)
    timeout: int = flag(int, 600, chapter=3, minimum=1)
    replicas: int = flag(int, 1, chapter=4, minimum=1)
    recompute: bool = flag(bool, False, chapter=4)
    pp: int = flag(int, 1, chapter=5, minimum=1)
    schedule: str = flag(str, "1f1b", chapter=5, choices=SCHEDULES)
    tp: int = flag(int, 1, chapter=6, minimum=1)
    cpu_offload: bool = flag(bool, False, chapter=7)

    lora_rank: int = flag(int, 0, chapter=None, minimum=1)  # 0 if all weights train
    lora_alpha: int | None = flag(int, chapter=None, minimum=1)
    cp: int = flag(int, 1, chapter=None, minimum=1)
    ep: int = flag(int, 1, chapter=None, minimum=1)
    balance_weight: float | None = flag(float, chapter=None)
    bias_rate: float | None = flag(float, chapter=None)
    quantize: bool = flag(bool, False, chapter=None)  # No script has it: it selects `qlora`.

    given: frozenset[str] = frozenset()  # the names of the flags on the command line

    @property
    def uses_fp8(self) -> bool:
        """If so, everything but the blocks' matmuls is in bf16."""
        return self.precision == "fp8"


DEFAULTS = Settings()
FLAG_OPTIONS = {each.name: each.metadata for each in fields(Settings) if each.metadata}


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def format_arguments(values: dict[str, Any]) -> list[str]:
    """Return the command-line arguments that set each flag in `values`."""
    arguments = []
    for name, value in values.items():
        items = [str(item) for item in (value if isinstance(value, list) else [value])]
        if isinstance(value, bool):
            arguments.append(format_flag(name if value else f"no_{name}"))
        elif any(item.startswith("-") for item in items):  # It would be parsed as a flag.
            arguments += [f"{format_flag(name)}={item}" for item in items]
        else:
            arguments += [format_flag(name), *items]
    return arguments


def build_flag_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, argument_default=argparse.SUPPRESS
    )
    for name, options in FLAG_OPTIONS.items():
        value_type = options["type"]
        if value_type is bool:
            parser.add_argument(format_flag(name), action=argparse.BooleanOptionalAction)
        elif getattr(DEFAULTS, name) == ():
            parser.add_argument(format_flag(name), type=value_type, action="extend", nargs="+")
        else:
            parser.add_argument(format_flag(name), type=value_type, choices=options.get("choices"))
    return parser


def check_range(name: str, value: float) -> None:
    minimum = FLAG_OPTIONS[name].get("minimum", 0)
    limit = FLAG_OPTIONS[name].get("limit", math.inf)
    if not minimum <= value < limit:
        upper_bound = f", and below {limit}" if limit < math.inf else ""
        raise UsageError(f"{format_flag(name)} is {value}. Use {minimum} or more{upper_bound}.")


def parse_flags(arguments: Sequence[str]) -> Settings:
    try:
        namespace, unknown_arguments = build_flag_parser().parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(str(error)) from None
    if unknown_arguments:
        raise UsageError(f"unrecognized arguments: {' '.join(unknown_arguments)}")
    values = vars(namespace)
    for name, value in values.items():
        if type(value) in (int, float):
            check_range(name, value)
    if "max_steps" in values and "epochs" in values:
        raise UsageError("--max-steps and --epochs both set the run's length. Give only one.")
    return Settings(**values, given=frozenset(values))
