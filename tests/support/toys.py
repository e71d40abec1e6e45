"""Small models and data, and the plain training loop that chapter 01 is compared with."""

import json
import math
import random

import torch
import transformers
from safetensors.torch import load_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY_SIZE = 389  # odd, and enough for the byte tokenizer
SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}


def create_config(family, **changes):
    defaults = AutoConfig.for_model(family)
    names = {*vars(defaults), *defaults.attribute_map}
    shape = {name: value for name, value in SHAPE.items() if name in names}
    return AutoConfig.for_model(family, **shape | changes)


def save_model(directory, family, dtype=torch.float32, seed=0, text=None, **changes):
    """For a multimodal family, `text` has the family and the changes of its language model."""
    torch.manual_seed(seed)
    if text:
        config = AutoConfig.for_model(
            family, text_config=create_config(**text).to_dict(), **changes
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(create_config(family, **changes))
    for parameter in model.parameters():  # zero biases and unit gains would hide mistakes
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(directory)
    return save_tokenizer(directory)


def save_tokenizer(directory):
    """Save a tokenizer with one token for each byte."""
    tokens = ["<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    ends = dict.fromkeys(["bos_token", "eos_token", "unk_token"], "</s>")
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], **ends).save_pretrained(directory)
    return directory


def create_packed_rows(count, seed=0, max_examples=3):
    """Return packed sequences of up to 32 tokens, of which from none to all are targets."""
    generator, rows = random.Random(seed), []
    for _ in range(count):
        row = {"input_ids": [], "labels": [], "position_ids": []}
        example_count = generator.randint(1, max_examples)
        fraction = generator.choice([0, 0.1, 0.5, 1])
        for _ in range(example_count):
            ids = generator.choices(range(3, 300), k=generator.randint(3, 32 // example_count))
            row["input_ids"] += ids
            row["labels"] += [token if generator.random() < fraction else -100 for token in ids]
            row["position_ids"] += range(len(ids))
        rows.append(row)
    return rows


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def compute_reference_loss(model, rows, extra=None):
    """Return the mean of the model's own loss, with a forward pass for each example. `extra`
    maps the logits of the positions with a target to a further, summed loss."""
    total, count = 0, 0
    for row in rows:
        positions = row.get("position_ids", range(len(row["input_ids"])))
        starts = [index for index, position in enumerate(positions) if position == 0]
        for begin, end in zip(starts, [*starts[1:], None], strict=True):
            ids, labels = (torch.tensor([row[key][begin:end]]) for key in ("input_ids", "labels"))
            if targets := int((labels[:, 1:] != -100).sum()):
                output = model(input_ids=ids, labels=labels, use_cache=False)
                total += targets * output.loss
                total += extra(output.logits[:, :-1][labels[:, 1:] != -100]) if extra else 0
                count += targets
    return total / count


def build_adamw(model, lr):
    groups = [{"params": [p], "weight_decay": 0.1 if p.ndim > 1 else 0} for p in model.parameters()]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), eps=1e-8)


def train_reference(
    directory,
    rows,
    steps,
    lr,
    warmup_steps,
    max_grad_norm,
    optimizer=build_adamw,
    shares=None,
    extra=None,
):
    """Full-batch training that shares no code with the chapters. Returns (metrics, model)."""
    model = load_exported_model(directory, dtype=torch.float32, attn_implementation="eager").train()
    optimizer, decay = optimizer(model, lr), steps - warmup_steps
    cosine = [0.1 + 0.9 * math.cos(math.pi / 2 * i / (decay - 1)) ** 2 for i in range(decay)]
    shares = shares or [(index + 1) / warmup_steps for index in range(warmup_steps)] + cosine
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: [*shares, 0][index])
    metrics = []
    for step, share in enumerate(shares, 1):
        loss = compute_reference_loss(model, rows, extra)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm).item()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        metrics.append({"step": step, "loss": loss.item(), "grad_norm": norm, "lr": lr * share})
    return metrics, model.eval()


def load_exported_model(directory, **options):
    """Load an exported model, which must have no missing and no unexpected weight."""
    is_causal = (
        type(AutoConfig.from_pretrained(directory)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )
    auto_class = AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    options |= {"output_loading_info": True, "use_kernels": False}
    model, report = auto_class.from_pretrained(directory, **options)
    assert not any(report.values()), report
    return model


def assert_same_export(out, expected_out):
    """Compare the logits of the models that two runs have exported."""
    input_ids = torch.arange(3, 35)[None]
    models = [load_exported_model(directory / "model") for directory in (out, expected_out)]
    torch.testing.assert_close(*[model(input_ids).logits for model in models], atol=1e-4, rtol=0)


def read_stored_tensors(directory):
    """Return a model directory's tensors, under their names in its files."""
    files = sorted(directory.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
