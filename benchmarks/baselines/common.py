"""What the baselines share: the chapters' flags and optimizer, and the loading of a model."""

import argparse
import os
from typing import Any

import datasets
import torch
import transformers

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The chapters' optimizer and schedule, so that validation losses are comparable.
OPTIMIZER_SETTINGS: dict[str, Any] = {
    "adam_beta2": 0.95,
    "weight_decay": 0.1,
    "warmup_steps": 0.05,
    "lr_scheduler_type": "cosine_with_min_lr",
    "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    add = parser.add_argument
    for flag in ("--model", "--data", "--out"):
        add(flag, required=True)
    for flag in ("--seq-len", "--global-batch-size", "--micro-batch-size", "--lora-rank"):
        add(flag, type=int)
    for flag in ("--from-scratch", "--compile"):
        add(flag, action="store_true")
    add("--eval-fraction", choices=["0"], help="the baselines hold out no sequences of --data")
    add("--max-steps", type=int, default=-1, help="default: one epoch")
    add("--save-every", type=int, default=0)
    add("--seed", type=int, default=0)
    add("--precision", choices=DTYPES, default="fp32")
    add("--lr", type=float, default=5e-5)
    return parser


def get_rank_batch_size(args: argparse.Namespace) -> int:
    return args.global_batch_size // int(os.environ.get("WORLD_SIZE", 1))


def load_sequences(path: str) -> datasets.Dataset:
    return datasets.Dataset.from_json(path).with_format("numpy")


def load_model(args: argparse.Namespace, **options: Any) -> Any:
    """Trained weights are in fp32, as in the chapters. In bf16 they would lose small updates."""
    dtype = DTYPES[args.precision] if args.lora_rank else torch.float32
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    model_class = transformers.AutoModelForCausalLM
    transformers.set_seed(args.seed)
    if args.from_scratch:
        return model_class.from_config(config, dtype=dtype)
    if torch.cuda.is_available():
        options["device_map"] = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    options |= {"config": config, "dtype": dtype, "use_kernels": False}
    return model_class.from_pretrained(args.model, **options)


def create_lora_config(args: argparse.Namespace) -> Any:
    """Return the adapters of the lora extra, or None without --lora-rank."""
    if not args.lora_rank:
        return None
    import peft

    options = {"r": args.lora_rank, "lora_alpha": 32, "target_modules": "all-linear"}
    return peft.LoraConfig(task_type="CAUSAL_LM", **options)


def disable_adapter_input_casts(model: Any) -> None:
    """peft casts each adapter's input to fp32, which autocast would at once cast back."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def get_trainer_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the TrainingArguments that match the flags, with the fastest choice for the rest."""
    micro_batch_size = args.micro_batch_size or get_rank_batch_size(args)
    settings = {
        "output_dir": args.out,
        "per_device_train_batch_size": micro_batch_size,
        "gradient_accumulation_steps": get_rank_batch_size(args) // micro_batch_size,
        "max_steps": args.max_steps,
        "num_train_epochs": 1,
        "use_cpu": not torch.cuda.is_available(),
        "bf16": args.precision == "bf16",
        "fp16": args.precision == "fp16",
        "torch_compile": args.compile,
        "learning_rate": args.lr,
        "seed": args.seed,
        "save_strategy": "steps" if args.save_every else "no",
        "save_steps": args.save_every,
        "save_total_limit": 2,
        "gradient_checkpointing": False,
        "logging_nan_inf_filter": False,  # It would wait for the GPU after each micro-batch.
        "ddp_find_unused_parameters": False,
    }
    return settings | OPTIMIZER_SETTINGS
