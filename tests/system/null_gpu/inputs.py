"""The models and the data. They are as small as real kernels allow, since compiling is the cost."""

import json
import random
from pathlib import Path
from typing import Any

SEQ_LEN = 128
TOY: dict[str, Any] = {
    "vocab_size": 384,  # that of the byte tokenizer
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
}


def save_model(directory: Path, family: str, changes: dict[str, object]) -> None:
    import transformers

    config = transformers.AutoConfig.for_model(family, **TOY | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    transformers.ByT5Tokenizer().save_pretrained(directory)


def save_rows(path: Path, count: int, packed: bool, length: int = SEQ_LEN) -> Path:
    """Write rows whose target counts differ, as in fine-tuning, so no two steps have one shape."""
    generator = random.Random(count)
    with path.open("w") as file:
        for _ in range(count):
            ids = generator.choices(range(3, 300), k=generator.randint(length // 2, length))
            prompt_length = generator.randint(1, length // 4)
            boundary = generator.randint(length // 4, len(ids) - 2)
            row = {"input_ids": ids, "labels": [-100] * prompt_length + ids[prompt_length:]}
            if packed:
                row["position_ids"] = [*range(boundary), *range(len(ids) - boundary)]
            print(json.dumps(row), file=file)
    return path
