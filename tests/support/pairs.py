"""Toy preference pairs in each of TRL's forms, and TRL's own trainer as their oracle."""

import json
import random
import string
import tempfile

import datasets
import torch
from transformers import AutoTokenizer

from support.chats import create_chat, start_prepare
from support.toys import build_adamw, write_jsonl

FORMS = ["plain", "plain-implicit", "chat", "chat-implicit"]


def create_pairs(count, form="plain", seed=0):
    """Return pairs of very uneven lengths, up to 64 tokens. The two answers differ at once."""
    generator = random.Random(seed)

    def create_text(max_length):
        return "".join(generator.choices(string.ascii_letters, k=generator.randint(1, max_length)))

    pairs = []
    for index in range(count):
        prompt = f"{seed}.{index}{create_text(16)}"
        answers = {"chosen": f"+{create_text(8)}", "rejected": f"-{create_text(8)}"}
        if form.startswith("chat"):
            prompt = create_chat(prompt, "")[:1]
            answers = {name: create_chat("", text)[1:] for name, text in answers.items()}
        if form.endswith("implicit"):
            pairs.append({name: prompt + answer for name, answer in answers.items()})
        else:
            pairs.append({"prompt": prompt} | answers)
    return pairs


def prepare_pairs(directory, model, pairs, *flags):
    source = write_jsonl(directory.with_suffix(".jsonl"), pairs)
    return start_prepare(directory, model, source, flags=flags)


def read_manifest(directory):
    return json.loads((directory / "prepared.json").read_text())


def create_trainer(model, reference_model, tokenizer_directory, pairs, eval_pairs=(), **options):
    """Return a DPOTrainer whose batch is all of `pairs`."""
    from trl import DPOConfig, DPOTrainer

    optimizers = options.pop("optimizers", (None, None))
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_length": None}
    options |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    options |= {"per_device_train_batch_size": len(pairs), "per_device_eval_batch_size": 64}
    return DPOTrainer(
        model,
        reference_model,
        args=DPOConfig(tempfile.mkdtemp(), dataloader_pin_memory=False, **options),
        train_dataset=datasets.Dataset.from_list(pairs),
        eval_dataset=datasets.Dataset.from_list(eval_pairs) if eval_pairs else None,
        processing_class=AutoTokenizer.from_pretrained(tokenizer_directory, pad_token="<pad>"),
        optimizers=optimizers,
    )


def train_with_trl(model, reference_model, directory, pairs, eval_pairs, lr, shares, **options):
    """Train `model` in place, and return TRL's log under the names of metrics.jsonl."""
    optimizer = build_adamw(model, lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: [*shares, 0][index])
    options |= {"optimizers": (optimizer, schedule), "max_steps": len(shares)}
    trainer = create_trainer(model, reference_model, directory, pairs, eval_pairs, **options)
    trainer.train()
    metrics = trainer.state.log_history[: len(shares)]
    metrics[-1] |= trainer.evaluate()
    names = {"learning_rate": "lr"}
    for prefix in ("", "eval_"):
        names[f"{prefix}rewards/margins"] = f"{prefix}reward_margin"
        names[f"{prefix}rewards/accuracies"] = f"{prefix}reward_accuracy"
    return [{names.get(key, key): value for key, value in line.items()} for line in metrics]
