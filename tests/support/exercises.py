"""Finds computed figures in the chapters' READMEs, and holds the constants that they share."""

import json
import re

from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.planning.communication import BANDWIDTH_EFFICIENCY
from llm_ladder.planning.hardware import GPUS
from llm_ladder.planning.step_time import MATMUL_EFFICIENCY
from support.harness import ROOT

H100 = GPUS["h100"]
H100_PEAK_FLOPS = H100.tflops * 1e12
H100_FLOPS = round(MATMUL_EFFICIENCY * H100_PEAK_FLOPS, -13)  # 670 TFLOP/s, as in chapter 01
NVLINK_BYTES_PER_S = H100.link_gb_per_s * 1e9 * BANDWIDTH_EFFICIENCY


def read_llama_config(size):
    """Return the config of Llama 3.1 for `size`, which is "8b", "70b" or "405b"."""
    return json.loads((ROOT / f"07-llama-405b/configs/llama-3.1-{size}.json").read_text())


def get_key_size(config):
    return config["hidden_size"] * config["num_key_value_heads"] // config["num_attention_heads"]


def count_block_parameters(config):
    hidden_size = config["hidden_size"]
    attention = 2 * hidden_size * (hidden_size + get_key_size(config))
    return attention + 3 * hidden_size * config["intermediate_size"] + 2 * hidden_size


def count_parameters(config):
    """Count the blocks, the embedding, the untied LM head and the last norm."""
    outside_blocks = (2 * config["vocab_size"] + 1) * config["hidden_size"]
    return config["num_hidden_layers"] * count_block_parameters(config) + outside_blocks


def count_activation_bytes(config):
    """Return the bytes that one uncompiled block keeps for one token, by chapter 01's formula."""
    return 20 * config["hidden_size"] + 4 * get_key_size(config) + 8 * config["intermediate_size"]


def read_readme(chapter_number):
    """Return the chapter's README with each run of whitespace as one space."""
    return " ".join((ROOT / CHAPTER_NAMES[chapter_number - 1] / "README.md").read_text().split())


def list_answers(chapter_number):
    return re.findall(r"<details>(.*?)</details>", read_readme(chapter_number))


def assert_contains(text, figures):
    """A figure must not be part of a longer number: "2 GB" is not found in "32 GB"."""
    for figure in figures:
        pattern = rf"(?<![\d.,]){re.escape(figure)}(?![.,]?\d)"
        assert re.search(pattern, text), f"{figure!r} is not in: {text}"


def assert_answer_contains(chapter_number, exercise_number, *figures):
    assert_contains(list_answers(chapter_number)[exercise_number - 1], figures)


def assert_readme_contains(chapter_number, *figures):
    assert_contains(read_readme(chapter_number), figures)
