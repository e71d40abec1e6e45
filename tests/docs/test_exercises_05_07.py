"""Chapters 05 to 07: each figure of a roofline, a table or an answer follows from its formula."""

import itertools
import runpy
from functools import cache

import pytest
from support.exercises import (
    BANDWIDTH_EFFICIENCY,
    H100,
    H100_FLOPS,
    NVLINK_BYTES_PER_S,
    assert_answer_contains,
    assert_readme_contains,
    count_activation_bytes,
    count_block_parameters,
    count_parameters,
    get_key_size,
    list_answers,
    read_llama_config,
)
from support.harness import ROOT
from support.planner import get_plan

from llm_ladder.planning import step_time
from llm_ladder.planning.communication import PCIE_GB_PER_S
from llm_ladder.planning.pipeline import split_blocks

LLAMAS = LLAMA_8B, LLAMA_70B, LLAMA_405B = [read_llama_config(n) for n in ("8b", "70b", "405b")]
GPU_COUNT = 64
SHARD_PARAMETERS = count_parameters(LLAMA_405B) / GPU_COUNT
HOST_BYTES_PER_S = step_time.HOST_GB_PER_S * 1e9
LAMBDA_BATCH_FLAGS = ("--global-batch-size", 64, "--micro-batch-size", 2)


@cache
def plan_recipe(name, *flags, node_count=8, directory="07-llama-405b"):
    recipe = (ROOT / directory / f"recipes/{name}.flags").read_text().split()
    return get_plan("--nodes", node_count, *recipe, *flags)


def compute_idle_fraction(rank_count, micro_batch_count):
    return (rank_count - 1) / (micro_batch_count + rank_count - 1)


def compute_tp_overhead(config, degree, bytes_per_s):
    """Return the time of a block's eight collectives, divided by that of its computation."""
    sent_bytes = 8 * 2 * config["hidden_size"] * (degree - 1) / degree
    flops = 6 * count_block_parameters(config) / degree
    return (sent_bytes / bytes_per_s) / (flops / H100_FLOPS)


@pytest.mark.parametrize("chapter_number", [5, 6, 7])
def test_chapter_has_three_folded_answers(chapter_number):
    assert len(list_answers(chapter_number)) == 3


def test_05_problem_and_roofline():
    fsdp_bytes = 8 * count_parameters(LLAMA_70B)
    fsdp_seconds = fsdp_bytes / (100e9 / 8 * BANDWIDTH_EFFICIENCY)
    assert_readme_contains(5, f"{fsdp_bytes / 1e9:.0f} GB, or {fsdp_seconds:.0f} seconds")
    assert_readme_contains(5, f"{2 * LLAMA_70B['hidden_size'] * 4096 / 1e6:.0f} MB")
    stage_seconds = 6 * count_parameters(LLAMA_8B) / 2 / H100_FLOPS
    assert_readme_contains(5, f"{4 * LLAMA_8B['hidden_size'] / stage_seconds / 1e9:.2f} GB/s")


def test_05_idle_share_of_a_deep_pipeline():
    required_count = next(n for n in itertools.count(8) if compute_idle_fraction(8, n) < 0.1)
    idle_share = f"{compute_idle_fraction(8, 8):.0%}"
    assert_answer_contains(5, 1, idle_share, f"{required_count} micro-batches")


def test_05_even_split_is_slower_than_split_blocks():
    head_cost = LLAMA_8B["vocab_size"] * LLAMA_8B["hidden_size"] / count_block_parameters(LLAMA_8B)
    *counts, last_count = map(len, split_blocks(LLAMA_8B["num_hidden_layers"], head_cost, 4))
    slowdown = (8 + head_cost) / max(*counts, last_count + head_cost) - 1
    block_counts = f"{', '.join(map(str, counts))} and {last_count} blocks"
    assert_readme_contains(5, f"{head_cost:.1f} of them")
    assert_answer_contains(5, 2, f"{8 + head_cost:.1f} blocks", block_counts, f"{slowdown:.0%}")


def test_05_activations_under_each_schedule():
    token_bytes = count_activation_bytes(LLAMA_8B)
    micro_batch_gb = token_bytes * 16 * 4096 / 1e9
    assert_readme_contains(5, f"{token_bytes / 1e6:.1f} MB")
    assert_answer_contains(5, 3, *(f"{count * micro_batch_gb:.0f} GB" for count in (1, 16, 2)))


def test_06_matrix_shapes_and_roofline():
    hidden_size = LLAMA_8B["hidden_size"]
    for size in (hidden_size, get_key_size(LLAMA_8B), LLAMA_8B["intermediate_size"]):
        inputs = f"{hidden_size:,} \N{MULTIPLICATION SIGN}"
        assert_readme_contains(6, f"| {inputs} {size:,} | {inputs} {size // 4:,} |")
    assert_readme_contains(6, f"{10 * count_block_parameters(LLAMA_405B) / 1e9:.0f} GB")
    for degree in (2, 8):
        cells = [f"{compute_tp_overhead(each, degree, NVLINK_BYTES_PER_S):.0%}" for each in LLAMAS]
        assert_readme_contains(6, f"| `--tp {degree}` | {' | '.join(cells)} |")


def test_06_relu_of_partial_sums_is_wrong():
    example = runpy.run_path(str(ROOT / "06-tensor-parallel/by_hand.py"))
    terms = example["X"][1] * example["UP"][:, 2]
    assert_answer_contains(6, 1, f"are {terms[0]:.0f} and {terms[1]:.0f}")
    assert_answer_contains(6, 1, f"sum is {terms.sum().relu():.0f}")
    assert_answer_contains(6, 1, f"`relu` is {terms.relu().sum():.0f}")


def test_06_size_of_gathered_logits():
    logits_gb = 16384 * LLAMA_8B["vocab_size"] * 4 / 1e9
    assert_answer_contains(6, 2, f"{logits_gb:.1f} GB", f"{16384 * 3 * 4 / 1e3:.0f} kB")


def test_06_overhead_across_nodes():
    bytes_per_s = 400e9 / 8 * BANDWIDTH_EFFICIENCY
    assert_answer_contains(6, 3, f"{NVLINK_BYTES_PER_S / bytes_per_s:.0f} times lower")
    assert_answer_contains(6, 3, f"{compute_tp_overhead(LLAMA_70B, 8, bytes_per_s):.1f} times")


def test_07_problem_and_roofline():
    assert_readme_contains(7, f"{16 * count_parameters(LLAMA_405B) / 1e9:,.0f} GB")
    assert_readme_contains(7, f"{GPU_COUNT * H100.memory_gb:,} GB")
    assert_readme_contains(7, f"{SHARD_PARAMETERS / 1e9:.1f} billion")
    update_bytes = step_time.HOST_ADAMW_BYTES + step_time.HOST_COPY_BYTES
    for byte_count, gb_per_s, link in (
        (step_time.HOST_COPY_BYTES, PCIE_GB_PER_S, "PCIe"),
        (update_bytes, step_time.HOST_GB_PER_S, "host memory"),
    ):
        token_count = byte_count * H100_FLOPS / (2 * GPU_COUNT * gb_per_s * 1e9)
        rounded = float(f"{token_count:.2g}")
        assert_readme_contains(7, f"{byte_count} | {gb_per_s} GB/s of {link} | {rounded:,g} tokens")


@pytest.mark.parametrize(("name", "node_count"), [("8b", 1), ("70b", 4), ("405b", 8)])
def test_07_recipe_table_matches_the_planner(name, node_count):
    plan = plan_recipe(name, node_count=node_count)
    assert_readme_contains(7, f"{plan['gpu_peak_gb']:.0f} GB | {plan['tokens_per_s_per_gpu']:,.0f}")


def test_07_predictions_for_405b_match_the_planner():
    plan = plan_recipe("405b", "--tokens", 1e9)
    disk_gb = 2 * plan["checkpoint_gb"] + 2 * plan["parameters"] / 1e9
    sizes = plan["host_gb_per_node"], plan["checkpoint_gb"], disk_gb
    assert_readme_contains(7, *(f"{gb:,.0f} GB" for gb in sizes), f"{plan['hours']:.0f} hours")
    fp8_throughput = plan_recipe("405b", directory="extras/fp8")["tokens_per_s_per_gpu"]
    assert_readme_contains(7, f"about {round(fp8_throughput, -1):.0f}")
    assert not plan_recipe("405b", "--tp", 1, "--micro-batch-size", 2)["fits"]


def test_07_throughput_without_the_overlap():
    plan = plan_recipe("405b", *LAMBDA_BATCH_FLAGS)
    overlapped = f"{plan['tokens_per_s_per_gpu']:.0f}"
    passes_seconds = plan["step_s"] - plan["step_components_s"]["update"]
    update_seconds = 40 * SHARD_PARAMETERS / HOST_BYTES_PER_S
    serial = f"{4096 / (passes_seconds + update_seconds):.0f} tokens/s/GPU"
    assert_readme_contains(7, f"{passes_seconds:.1f} s", f"predicts {overlapped}")
    assert_answer_contains(7, 1, f"{update_seconds:.1f} s", f"{serial} instead of {overlapped}")


def test_07_second_micro_batch_exposes_the_sum_and_the_norm():
    plans = [plan_recipe("405b", "--global-batch-size", size) for size in (128, 256)]
    single, double = (plan["tokens_per_s_per_gpu"] for plan in plans)
    assert_readme_contains(7, f"gives {single:.0f} tokens/s/GPU", f"but {double:.0f} for 256")
    exposed_bytes = step_time.HOST_ACCUMULATE_BYTES + step_time.HOST_NORM_BYTES
    assert_answer_contains(7, 2, f"{exposed_bytes * SHARD_PARAMETERS / HOST_BYTES_PER_S:.1f} s")


def test_07_pause_on_slow_storage():
    plan = plan_recipe("405b", "--tokens", 1e9)
    save_seconds = plan["checkpoint_gb"] / 2
    pause_seconds = 2 * save_seconds + plan["step_s"]
    assert_readme_contains(7, f"a step takes {plan['step_s']:.0f} s")
    assert_answer_contains(7, 3, *(f"{s / 60:.0f} minutes" for s in (save_seconds, pause_seconds)))
