"""The runs whose GPU memory is measured on the null GPU, and compared with the planner's."""

import json
import random
import re
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CHAPTER_07 = ROOT / "07-llama-405b"
# The null GPU's memory is 2 GB below the nominal size, which the planner leaves to CUDA and NCCL.
DATACENTER_GB = 78
DESKTOP_GB = 22


class Case(NamedTuple):
    config: dict[str, Any]
    chapter: int
    node_count: int
    gpus_per_node: int
    flags: str
    memory_gb: float = 400


def read_llama_config(size: str) -> dict[str, Any]:
    return json.loads((CHAPTER_07 / f"configs/llama-3.1-{size}.json").read_text())


def read_recipe(size: str, node_count: int, directory: Path = CHAPTER_07) -> Case:
    _, _, *flags = (directory / f"recipes/{size}.flags").read_text().split()  # without --model
    return Case(read_llama_config(size), 7, node_count, 8, " ".join(flags), DATACENTER_GB)


def format_batch(batch_size: int, micro_batch_size: int = 1, seq_len: int = 4096) -> str:
    return (
        f"--seq-len {seq_len} --global-batch-size {batch_size} "
        f"--micro-batch-size {micro_batch_size}"
    )


def get_documented_cases() -> dict[str, Case]:
    """Return the runs that the docs say fit."""
    llama_8b = read_llama_config("8b")
    llama_70b = read_llama_config("70b")
    llama_3b = llama_8b | {
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "head_dim": 128,
        "tie_word_embeddings": True,
    }
    smollm2 = llama_8b | {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_key_value_heads": 32,
        "head_dim": 64,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    qwen3 = llama_3b | {  # Qwen3-0.6B
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "vocab_size": 151936,
    }
    offload = "--recompute --cpu-offload"
    lora = "--recompute --lora-rank 16"
    desktop_cases = {
        "1.7b-desktop": Case(smollm2, 4, 1, 2, f"{format_batch(16, 8, 2048)} --recompute"),
        "8b-offload": Case(llama_8b, 7, 1, 1, f"{format_batch(2)} {offload}"),
        "8b-lora": Case(llama_8b, 4, 1, 1, f"{format_batch(2, 1, 2048)} {lora}"),
    }
    datacenter_cases = {
        "8b": read_recipe("8b", 1),
        "70b": read_recipe("70b", 4),
        "405b": read_recipe("405b", 8),
        "405b-fp8": read_recipe("405b", 8, ROOT / "extras/fp8"),
        "3b-alone": Case(llama_3b, 1, 1, 1, format_batch(2)),
        "3b-ddp": Case(llama_3b, 2, 1, 2, format_batch(4)),
        # These two have more targets in a micro-batch than the loss takes at a time.
        "3b-chunks": Case(llama_3b, 4, 1, 8, f"{format_batch(160, 10)} --recompute"),
        "0.6b-chunks": Case(qwen3, 1, 1, 1, f"{format_batch(6, 3)} --no-compile"),
        "8b-pp": Case(llama_8b, 5, 2, 8, f"{format_batch(128)} --pp 2 --recompute"),
        "8b-tp": Case(llama_8b, 6, 1, 8, f"{format_batch(16, 1, 16384)} --tp 4"),
        "8b-fp8": Case(llama_8b, 7, 1, 8, f"{format_batch(64)} --precision fp8"),
        "8b-long": Case(llama_8b, 4, 1, 8, f"{format_batch(2, 1, 131072)} --recompute --cp 8"),
        "70b-offload": Case(llama_70b, 7, 1, 8, f"{format_batch(16)} {offload}"),
        "70b-lora": Case(llama_70b, 4, 1, 8, f"{format_batch(16)} {lora}"),
        "8b-lora-fp8": Case(
            llama_8b, 4, 1, 1, f"{format_batch(4, 2)} --lora-rank 16 --precision fp8"
        ),
        "8b-lora-long": Case(llama_8b, 4, 1, 8, f"{format_batch(2, 1, 131072)} {lora} --cp 8"),
    }
    return {
        **{name: case._replace(memory_gb=DATACENTER_GB) for name, case in datacenter_cases.items()},
        **{name: case._replace(memory_gb=DESKTOP_GB) for name, case in desktop_cases.items()},
        "8b-qlora": Case(llama_8b, 4, 1, 1, f"{format_batch(2, 1, 2048)} {lora} --quantize", 10),
        "70b-qlora": Case(llama_70b, 4, 1, 2, f"{format_batch(4)} {lora} --quantize", 46),
    }


RANDOM_LAYOUTS = [
    (1, ""),
    (2, ""),
    (7, ""),
    (7, "--recompute --cpu-offload"),
    (7, "--tp 2"),
    (7, "--pp 2"),
    (7, "--replicas 2 --recompute"),
    (7, "--tp 4 --recompute --cpu-offload"),
    (7, "--pp 2 --tp 2 --schedule interleaved"),
    (7, "--pp 2 --schedule gpipe --recompute"),
    (7, "--precision fp8"),
    (4, "--lora-rank 64"),
    (4, "--cp 4"),
    (7, "--precision fp8 --tp 2"),
]


def generate_random_case(generator: random.Random, chapter: int, layout: str) -> Case:
    choose = generator.choice
    is_sharded = chapter > 2
    hidden_size = choose([1024, 2048, 4096, 8192] if is_sharded else [1024, 2048, 4096])
    micro_batch_size = choose([1, 2, 4])
    config = {
        "model_type": choose(["llama", "mistral", "qwen2", "qwen3"]),
        "hidden_size": hidden_size,
        "intermediate_size": hidden_size * choose([5, 7, 8]) // 2,
        "num_hidden_layers": choose([4, 6, 8]),
        "num_attention_heads": hidden_size // 128,
        "num_key_value_heads": choose([4, 8]),
        "vocab_size": choose([32000, 128256, 151936]),
        "max_position_embeddings": 8192,
        "tie_word_embeddings": choose([True, False]),
        "sliding_window": None,
    }
    node_count = choose([1, 2, 4]) if is_sharded else 1
    gpus_per_node = 8 if is_sharded else chapter
    dp_size = node_count * gpus_per_node
    for group_size in re.findall(r"--[ptc]p (\d+)", layout):
        dp_size //= int(group_size)
    micro_batch_count = choose([2, 4] if "--pp" in layout else [1, 2])
    batch_size = dp_size * micro_batch_size * micro_batch_count
    batch = format_batch(batch_size, micro_batch_size, seq_len=choose([512, 2048, 4096]))
    return Case(config, chapter, node_count, gpus_per_node, f"{batch} {layout}".strip())


def get_cases(seed: int = 7) -> dict[str, Case]:
    """Return the documented cases by name, and the random ones by number."""
    generator = random.Random(seed)
    cases = get_documented_cases()
    for number, (chapter, layout) in enumerate(RANDOM_LAYOUTS, 1):
        cases[str(number)] = generate_random_case(generator, chapter, layout)
    return cases
