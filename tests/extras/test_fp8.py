"""The fp8 extra, emulated on a CPU. tests/system/null_gpu/verify_fp8.py covers its GPU path."""

import copy
import json
import random
import shutil

import pytest
import torch
from support.extras import (
    ADD_TORCHAO,
    TORCHAO_DIRECTORY,
    create_settings,
    load_adapter,
    run_with_resume,
    write_initial_adapter,
)
from support.harness import (
    SINGLE,
    Layout,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    run_chapter,
)
from support.toys import build_adamw, load_exported_model, read_stored_tensors

STEP_COUNT, LR = 4, 1e-3
ROWS = [{"input_ids": random.Random(n).choices(range(3, 300), k=30)} for n in range(4)]
# The largest difference in loss and in gradient norm that FP8's rounding may cause in these runs.
FP8_TOLERANCE = 3e-2


@pytest.fixture(scope="module")
def settings(toy_model):
    """Each step has all the rows, and each row is a micro-batch, so their order cannot matter.
    A row's 30 tokens are no multiple of 16, and the model's sizes still are with --tp 2."""
    model = toy_model("qwen2", intermediate_size=64, head_dim=16, num_hidden_layers=2)
    options = {"max_steps": STEP_COUNT, "warmup_steps": STEP_COUNT, "lr": LR, "save_every": 2}
    options |= {"seq_len": 30, "global_batch_size": 4, "micro_batch_size": 1, "max_grad_norm": 1}
    prelude = f"{ADD_TORCHAO}; import torchao.float8"  # The forked ranks then share the import.
    return create_settings(model, ROWS, precision="fp8", prelude=prelude, **options)


@pytest.fixture(scope="module")
def whole_run(settings, tmp_path_factory):
    return run_chapter(Layout("fp8-04", 2), tmp_path_factory.mktemp("whole"), **settings)


@pytest.fixture
def float8(monkeypatch):
    monkeypatch.syspath_prepend(TORCHAO_DIRECTORY)
    from torchao import float8

    return float8


def train_mixed_precision(master, float8=None):
    """A bf16 copy of the model computes, and the fp32 one is updated."""
    model, optimizer, metrics = copy.deepcopy(master), build_adamw(master, LR), []
    if float8:
        options = {"config": float8.Float8LinearConfig(emulate=True)}
        options["module_filter_fn"] = lambda _, name: "lora_" not in name
        float8.convert_to_float8_training(model.model.layers, **options)
    pairs = list(zip(master.parameters(), model.parameters(), strict=True))
    trained_pairs = [(exact, rounded) for exact, rounded in pairs if exact.requires_grad]
    for step in range(1, STEP_COUNT + 1):
        for exact, rounded in pairs:
            rounded.data = exact.data.bfloat16()
            exact.grad = torch.zeros_like(exact) if exact.requires_grad else None
        total_loss = 0
        for row in ROWS:
            ids = torch.tensor([row["input_ids"]])
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids, use_cache=False).loss / len(ROWS)
            loss.backward()
            total_loss += loss.item()
            for exact, rounded in trained_pairs:
                exact.grad += rounded.grad
                rounded.grad = None
        norm = torch.nn.utils.clip_grad_norm_(master.parameters(), 1).item()
        for group in optimizer.param_groups:
            group["lr"] = LR * (step / STEP_COUNT)
        optimizer.step()
        metrics.append({"step": step, "loss": total_loss, "grad_norm": norm, "lr": group["lr"]})
    return metrics


def copy_at_step_2(job, out):
    shutil.copytree(job.out, out, ignore=shutil.ignore_patterns(f"step-{STEP_COUNT:06d}"))
    return out


def read_saved_precision(job):
    record = json.loads((job.out / "checkpoints" / job.checkpoints[-1] / "run.json").read_text())
    return "fp8" if record["settings"].get("fp8") else record["settings"]["precision"]


def test_fp8_matches_a_plain_loop_with_torchao(whole_run, settings, float8):
    expected = train_mixed_precision(load_exported_model(settings["model"]), float8)
    assert_same_run(whole_run.metrics, expected)


def test_fp8_follows_bf16_but_is_not_the_same_run(whole_run, settings):
    in_bf16 = train_mixed_precision(load_exported_model(settings["model"]))
    assert_same_run(whole_run.metrics, in_bf16, FP8_TOLERANCE)
    with pytest.raises(AssertionError):
        assert_same_run(whole_run.metrics, in_bf16, 1e-3)


def test_chapter_07_resumes_in_fp8_with_offload_as_the_same_run(whole_run, settings, out):
    layout = Layout("fp8", 2, "--cpu-offload --recompute")
    job = run_chapter(layout, copy_at_step_2(whole_run, out), **settings | {"precision": None})
    assert_same_run(job.metrics, whole_run.metrics)


@only_if_all
def test_tensor_parallelism_with_offload_resumes_within_the_tolerance(whole_run, settings, out):
    """It adds partial products in bf16, so some numbers then round to another FP8 value."""
    layout = Layout("fp8", 2, "--tp 2 --cpu-offload --recompute")
    job = run_chapter(layout, copy_at_step_2(whole_run, out), **settings)
    assert read_saved_precision(job) == "fp8"
    assert_same_run(job.metrics, whole_run.metrics, FP8_TOLERANCE)


@only_if_all
@pytest.mark.parametrize(("layout", "precision"), [(SINGLE, None), (Layout("fp8-04", 1), "bf16")])
def test_fp8_trades_checkpoints_with_bf16(layout, precision, whole_run, settings, out):
    plain_settings = settings | {"precision": precision, "stop_at_step": 3}
    job = run_chapter(layout, copy_at_step_2(whole_run, out), **plain_settings)
    assert read_saved_precision(job) == "bf16"
    job = run_chapter(Layout("fp8", 2, "--pp 2"), out, **settings)
    assert read_saved_precision(job) == "fp8"
    assert_same_run(job.metrics, whole_run.metrics, FP8_TOLERANCE)
    source_names = read_stored_tensors(settings["model"]).keys()
    assert read_stored_tensors(out / "model").keys() == source_names


def test_lora_with_fp8_matches_peft_with_torchao_through_a_resume(settings, float8, out):
    layouts = Layout("lora+fp8", 2), Layout("lora+fp8", 1)
    job = run_with_resume(layouts[0], out, layouts[1], lora_rank=2, **settings)
    master = load_exported_model(settings["model"]).requires_grad_(False)
    load_adapter(master, write_initial_adapter(settings["model"]), is_trainable=True)
    assert_same_run(job.metrics, train_mixed_precision(master, float8))
    adapted = load_adapter(load_exported_model(settings["model"]), out / "adapter")
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(load_exported_model(out / "model").state_dict(), expected)


def test_fp8_names_a_missing_torchao(out):
    options = {"precision": "fp8", "prelude": "import sys; sys.modules['torchao'] = None"}
    assert "pip install torchao" in get_error_message(Layout("fp8-04", 1), out, **options)


@pytest.mark.parametrize(
    ("family", "changes", "flags", "cause"),
    [
        ("llama", {}, "--tp 2", "k_proj has 8 rows. Use --precision bf16, or a lower --tp"),
        *include_if_all(
            ("llama", {"intermediate_size": 40}, "", "has one of [40, 32]"),
            ("llama", {}, "--pp 2 --schedule zero-bubble", "zero-bubble is never compiled"),
            ("gpt2", {}, "", "does not know the gpt2 family"),
        ),
    ],
)
def test_fp8_rejects_an_unsuitable_model_or_layout(family, changes, flags, cause, toy_model, out):
    options = {"model": toy_model(family, **changes), "precision": "fp8", "prelude": ADD_TORCHAO}
    assert cause in get_error_message(Layout("fp8", 2, flags), out, **options)
