"""Chapters 01 to 04: each figure of a roofline, a table or an answer follows from its formula."""

import math

import pytest
import torch
from support.exercises import (
    BANDWIDTH_EFFICIENCY,
    H100,
    H100_FLOPS,
    H100_PEAK_FLOPS,
    NVLINK_BYTES_PER_S,
    assert_answer_contains,
    assert_readme_contains,
    count_activation_bytes,
    count_block_parameters,
    count_parameters,
    list_answers,
    read_llama_config,
)

LLAMAS = [read_llama_config(size) for size in ("8b", "70b", "405b")]
LLAMA_8B = LLAMAS[0]
MEMORY_BYTES_PER_S = H100.memory_gb_per_s * 1e9


def format_estimate(value):
    """Round `value` to two significant digits."""
    return f"{float(f'{value:.2g}'):,g}"


def format_table_row(values, unit):
    cells = [f"{value:,.0f}" if value >= 10 else f"{value:.1f}" for value in values]
    return "| " + " | ".join(f"{cell} {unit}" for cell in cells) + " |"


def get_network_bytes_per_s(gbit_per_s):
    return gbit_per_s * 1e9 / 8 * BANDWIDTH_EFFICIENCY


def format_roofline(sent_bytes, bytes_per_s):
    """Return the tokens whose backward pass takes as long as sending `sent_bytes` a parameter."""
    return format_estimate(sent_bytes / bytes_per_s / (4 / H100_FLOPS))


@pytest.mark.parametrize("chapter_number", [1, 2, 3, 4])
def test_chapter_has_three_folded_answers(chapter_number):
    assert len(list_answers(chapter_number)) == 3


def test_01_memory_table_and_roofline():
    state = [16 * count_parameters(config) / 1e9 for config in LLAMAS]
    activations = [c["num_hidden_layers"] * count_activation_bytes(c) / 1e6 for c in LLAMAS]
    assert_readme_contains(1, format_table_row(state, "GB"), format_table_row(activations, "MB"))
    assert_readme_contains(1, f"{4096 * LLAMA_8B['vocab_size'] * 4 / 1e9:.1f} GB in fp32")
    assert_readme_contains(1, f"below {H100_PEAK_FLOPS / MEMORY_BYTES_PER_S:.0f} tokens")
    assert_readme_contains(1, f"{H100_FLOPS / 1e12:.0f} TFLOP/s")


def test_01_bf16_rounds_a_small_update_away():
    weight = torch.tensor(0.02, dtype=torch.bfloat16)
    assert weight + 3e-5 == weight == weight - 3e-5
    spacing = (weight.nextafter(torch.ones_like(weight)) - weight).item()
    assert_answer_contains(1, 1, "No.", f"{spacing:.5f} apart", f"below {spacing / 2:.5f}")


def test_01_size_of_attention_scores():
    block_gb = 8192**2 * LLAMA_8B["num_attention_heads"] * 2 / 1e9
    total_gb = block_gb * LLAMA_8B["num_hidden_layers"]
    assert_answer_contains(1, 2, f"{block_gb:.1f} GB", f"{total_gb:.0f} GB")


def test_01_tokens_that_outweigh_the_update():
    token_count = 10 * ((16 + 12) / MEMORY_BYTES_PER_S) / (6 / H100_FLOPS)
    assert_answer_contains(1, 3, f"{format_estimate(token_count)} tokens")


def test_02_problem_and_roofline():
    assert_readme_contains(2, f"{6e18 / (0.4 * H100_PEAK_FLOPS) / 3600:.1f} hours")
    assert_readme_contains(2, f"about {NVLINK_BYTES_PER_S / 1e9:.0f} GB/s")
    assert_readme_contains(2, f"below {format_roofline(8, NVLINK_BYTES_PER_S)} tokens")


def test_02_ranks_take_micro_batches_in_turn():
    micro_batches = [f"{start} and {start + 1}" for start in range(0, 16, 2)]
    assert_answer_contains(2, 1, ", and then ".join(micro_batches[1::4]))


def test_02_all_reduce_time_and_the_batch_that_outweighs_it():
    sent_bytes = 2 * 7 / 8 * 4e9
    nvlink_s = sent_bytes / NVLINK_BYTES_PER_S
    pcie_s = sent_bytes / 25e9
    assert_answer_contains(2, 2, f"{nvlink_s * 1e3:.0f} ms", f"{pcie_s * 1e3:.0f} ms")
    assert_answer_contains(2, 3, f"{format_estimate(10 * pcie_s * H100_FLOPS / 6e9)} tokens")


def test_03_problem_and_roofline():
    assert_readme_contains(3, f"every {100 * 24 / 32:.0f} hours")
    assert_readme_contains(3, f"below {format_roofline(8, get_network_bytes_per_s(3200))} tokens")
    assert_readme_contains(3, f"needs {format_roofline(8, get_network_bytes_per_s(100))}")


def test_03_bandwidth_that_hides_the_all_reduce():
    bytes_per_s = 2 * H100_FLOPS / 8192
    gbit_per_s = format_estimate(bytes_per_s / get_network_bytes_per_s(1))
    assert_answer_contains(3, 1, f"{bytes_per_s / 1e9:.0f} GB/s", f"{gbit_per_s} Gbit/s")


@pytest.mark.parametrize("pause_s", [30, 2])
def test_03_save_interval_minimizes_wasted_time(pause_s):
    wasted = {minutes: pause_s / 60 / minutes + minutes / 2 / 4500 for minutes in range(1, 4500)}
    best = min(wasted, key=wasted.get)
    assert_answer_contains(3, 2, f"every {best} minutes, wasting {wasted[best]:.1%}")


def test_03_save_duration():
    assert_answer_contains(3, 3, f"{3 * 12} GB take {3 * 12 / 0.5:.0f} s")


def test_04_memory_table_and_roofline():
    state, activations, recomputed = [], [], []
    for config, gpu_count in zip(LLAMAS, (8, 32, 64), strict=True):
        block_count = config["num_hidden_layers"]
        block_gb = 4096 * count_activation_bytes(config) / 1e9
        state.append(16 * count_parameters(config) / gpu_count / 1e9)
        activations.append(block_count * block_gb)
        recomputed.append(block_count * 4096 * 2 * config["hidden_size"] / 1e9 + block_gb)
    assert_readme_contains(
        4, *(format_table_row(x, "GB") for x in (state, activations, recomputed))
    )
    assert_readme_contains(4, f"below {format_roofline(6, NVLINK_BYTES_PER_S)} tokens")
    assert_readme_contains(4, f"below {format_roofline(6, get_network_bytes_per_s(100))} over")


def test_04_nodes_for_llama_70b():
    gpu_count = math.ceil(16 * count_parameters(LLAMAS[1]) / 40e9)
    assert_answer_contains(4, 1, f"{gpu_count} GPUs", f"{math.ceil(gpu_count / 8)} nodes")


def test_04_cost_of_not_resharding():
    parameter_count = LLAMA_8B["num_hidden_layers"] * count_block_parameters(LLAMA_8B)
    token_count = format_roofline(4, NVLINK_BYTES_PER_S)
    assert_answer_contains(4, 2, f"{2 * parameter_count / 1e9:.0f} GB", f"{token_count} tokens")


def test_04_hybrid_sharding_network_volume():
    billions = count_parameters(LLAMA_8B) / 1e9
    sizes_gb = [8 * 8 * 31 / 32, 2 * 3 / 4 * 4, 16 / 32, 16 / 8]
    assert_answer_contains(4, 3, *(f"{size * billions:.0f} GB" for size in sizes_gb))
