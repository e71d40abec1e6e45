"""A packed sequence costs only what its examples cost. The sweep checks its results."""

import re

import pytest
import torch
from support.harness import SINGLE, append_code, include_if_all, run_chapter
from support.toys import load_exported_model, write_jsonl
from sweep.models import save_family_model

EXAMPLE_LENGTHS = [[9, 1, 14], [24]]
COUNT_PAIRS = """
import torch.nn.functional as F
def attend(q, k, *args, attend=F.scaled_dot_product_attention, **options):
    print("pairs:", len(q) * q.shape[2] * k.shape[2], flush=True)
    return attend(q, k, *args, **options)
F.scaled_dot_product_attention = attend
"""


@pytest.fixture
def packed_data(tmp_path):
    positions = [[n for length in row for n in range(length)] for row in EXAMPLE_LENGTHS]
    rows = [{"input_ids": [*range(3, 27)], "position_ids": row} for row in positions]
    settings = {"seq_len": 24, "global_batch_size": 2, "eval_fraction": 0, "max_steps": 1}
    return settings | {"data": write_jsonl(tmp_path / "rows.jsonl", rows)}


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3_text",
        "gpt2",
        *include_if_all("mistral", "gpt_neox", "deepseek_v3", "mistral3"),
    ],
)
def test_attention_pairs_only_the_tokens_of_one_example(family, packed_data, tmp_path, out):
    model = save_family_model(family, tmp_path / "model")
    job = run_chapter(SINGLE, out, model=model, prelude=COUNT_PAIRS, **packed_data)
    pair_count = sum(map(int, re.findall(r"pairs: (\d+)", job.output)))
    assert pair_count == 2 * (9**2 + 1 + 14**2 + 24**2)  # The model has two layers.


PRINT_GENERATION = append_code("""
def export_model(model, job):
    input_ids = torch.arange(3, 51).view(2, 24)
    print("generated:", model.eval().generate(input_ids, max_new_tokens=6).tolist())
""")


def test_generation_with_the_trained_model_is_unchanged(packed_data, toy_model, out):
    model = toy_model("mistral", sliding_window=5)
    job = run_chapter(SINGLE, out, model=model, lr=0, edit=PRINT_GENERATION, **packed_data)
    input_ids = torch.arange(3, 51).view(2, 24)
    expected = load_exported_model(model).generate(input_ids, max_new_tokens=6)
    assert f"generated: {expected.tolist()}" in job.output
