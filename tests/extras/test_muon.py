"""The muon extra, compared with a plain loop that uses a singular value decomposition."""

from functools import partial

import pytest
import torch
from support.extras import ROWS, STEP_COUNT, create_settings, run_with_resume
from support.families import FAMILIES
from support.harness import (
    Layout,
    assert_same_run,
    include_if_all,
    only_if_all,
    replace_code,
    run_chapter,
)
from support.muon import PARTS, SHARES, PlainMuon
from support.toys import read_stored_tensors, train_reference

SCHEDULE = {"lr": 1e-2, "warmup_steps": 2, "max_grad_norm": 0.5}
CHANGES = FAMILIES | {"falcon": {}, "cohere": {"use_qk_norm": True}}
CHANGES["gpt_oss"] = FAMILIES["gpt_oss"] | {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        (Layout("muon", 3), "phi3"),  # Three ranks divide neither 64 rows nor 4 matrices.
        (Layout("muon", 2), "qwen3_moe"),
        (Layout("muon", 1), "gpt_neox"),
        *include_if_all(*((Layout("muon", 3), family) for family in PARTS if family != "phi3")),
        *include_if_all((Layout("muon", 4, "--replicas 2 --micro-batch-size 1"), "qwen2")),
    ],
    ids=str,
)
def test_muon_matches_a_plain_loop_on_each_matrix_of_a_weight(layout, family, toy_model, out):
    model = toy_model(family, **CHANGES[family])
    rows = [{key: row[key] for key in ("input_ids", "labels")} for row in ROWS]  # unpacked
    job = run_chapter(layout, out, **create_settings(model, rows, **SCHEDULE))
    oracle = {"optimizer": partial(PlainMuon, PARTS[family]), "shares": SHARES}
    assert_same_run(job.metrics, train_reference(model, rows, STEP_COUNT, **SCHEDULE, **oracle)[0])


def test_muon_run_of_format_2_keeps_fused_weights_whole(toy_model, out):
    model = toy_model("phi3")
    edit = replace_code(("    semantics: int = 3", "    semantics: int = 2"))
    run_chapter(
        Layout("muon", 1), out, stop_at_step=3, edit=edit, **create_settings(model, **SCHEDULE)
    )
    job = run_chapter(Layout("muon", 1), out, **create_settings(model, **SCHEDULE))
    oracle = {"optimizer": partial(PlainMuon, {}), "shares": SHARES}
    assert_same_run(job.metrics, train_reference(model, ROWS, STEP_COUNT, **SCHEDULE, **oracle)[0])


@only_if_all
def test_muon_learns_with_its_defaults_and_resumes_exactly(tmp_path, out):
    layout = Layout("muon", 2)
    whole = run_chapter(layout, tmp_path / "whole", precision="bf16")
    resumed = run_with_resume(layout, out, precision="bf16")
    assert_same_run(resumed.metrics, whole.metrics, tolerance=0)
    tensors, expected = (read_stored_tensors(path / "model") for path in (out, whole.out))
    torch.testing.assert_close(tensors, expected, atol=0, rtol=0)
    assert whole.metrics[-1]["loss"] < whole.metrics[0]["loss"] - 1
