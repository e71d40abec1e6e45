"""The lora extra, compared with a plain loop on peft's own model."""

import json
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from support.extras import (
    ROWS,
    SCHEDULE,
    STEP_COUNT,
    assert_lora_exports,
    assert_same_logits,
    create_peft_optimizer,
    create_settings,
    load_adapter,
    run_with_resume,
    write_initial_adapter,
)
from support.families import FAMILIES
from support.harness import (
    ROOT,
    TOY,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    run_chapter,
    start_ladder,
)
from support.toys import load_exported_model, read_stored_tensors, train_reference

ONE_RANK, TWO_RANKS = Layout("lora", 1), Layout("lora", 2)
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8}
OTHER_FAMILIES = ("gpt2", "gpt_neox", "mixtral", "qwen3_moe", "deepseek_v3", "mistral3")


@pytest.mark.parametrize(
    ("layout", "resume_layout", "family"),
    [
        (ONE_RANK, Layout("lora", 3, "--recompute"), "qwen2"),
        *include_if_all(*((TWO_RANKS, None, family) for family in OTHER_FAMILIES)),
        *include_if_all((Layout("lora", 4, "--replicas 2 --micro-batch-size 1"), None, "phi3")),
    ],
    ids=str,
)
def test_lora_matches_peft_through_a_resume(layout, resume_layout, family, toy_model, out):
    model = toy_model(family, **FAMILIES[family])
    job = run_with_resume(layout, out, resume_layout, **create_settings(model, lora_rank=2))
    optimizer = create_peft_optimizer(write_initial_adapter(model))
    expected, trained = train_reference(model, ROWS, STEP_COUNT, **SCHEDULE, optimizer=optimizer)
    assert_same_run(job.metrics, expected)
    assert_lora_exports(out, load_exported_model(model), trained)
    assert read_stored_tensors(out / "model").keys() == read_stored_tensors(model).keys()
    metadata = dcp.FileSystemReader(out / "checkpoints/step-000006").read_metadata()
    assert all(".lora_" in key for key in metadata.state_dict_metadata)


def test_lora_run_of_format_2_resumes_as_the_same_run(tmp_path):
    fixtures = shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path / "fixtures")
    job = run_chapter(TWO_RANKS, fixtures / "lora-run", directory=fixtures, **dict.fromkeys(TOY))
    lines = (fixtures / "lora-run.jsonl").read_text().splitlines()
    assert_same_run(job.metrics, [json.loads(line) for line in lines])


ASSERT_SHARDS_AND_DTYPES = """
def build_optimizer(model, args, original=build_optimizer):
    for weight in model.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
        assert len(weight.to_local()) <= (len(weight) + 1) // 2
    return original(model, args)
"""


@pytest.mark.parametrize("dtype", [torch.float32, *include_if_all(torch.bfloat16)], ids=str)
@only_if_all
def test_base_trains_in_bf16_and_is_exported_with_its_stored_digits(dtype, toy_model, out):
    model, edit = toy_model(dtype=dtype), append_code(ASSERT_SHARDS_AND_DTYPES)
    job = run_chapter(TWO_RANKS, out, edit=edit, model=model, precision="bf16")
    assert job.metrics[-1]["loss"] < job.metrics[0]["loss"] - 0.1  # at the default --lr
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(out / "adapter", dtype=torch.float32)
    expected = {k: t.to(dtype) for k, t in adapted.merge_and_unload().state_dict().items()}
    torch.testing.assert_close(read_stored_tensors(out / "model"), expected)


def test_resume_rejects_one_changed_value_of_the_base_and_another_rank(toy_model, tmp_path, out):
    model = shutil.copytree(toy_model(), tmp_path / "base")
    run_chapter(ONE_RANK, out, stop_at_step=1, **create_settings(model))
    message = get_error_message(ONE_RANK, out, **create_settings(model, lora_rank=4))
    assert "cannot change --lora-rank from 16 to 4" in message
    tensors = {name: tensor.clone() for name, tensor in read_stored_tensors(model).items()}
    tensors["model.layers.2.input_layernorm.weight"][5] += 1
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    message = get_error_message(TWO_RANKS, out, **create_settings(model))
    assert "a weight of --model has changed" in message


def test_adapter_of_a_text_part_fits_the_whole_multimodal_model_too(toy_model, out):
    model = toy_model("qwen3_5", **FAMILIES["qwen3_5"])
    run_chapter(ONE_RANK, out, model=model, max_steps=2, lr=1e-2)
    merged = load_exported_model(out / "model")
    whole = transformers.AutoModelForImageTextToText.from_pretrained(model, use_kernels=False)
    assert type(whole) is not type(merged)
    assert_lora_exports(out, whole, merged)
    assert_same_logits(load_adapter(load_exported_model(model), out / "adapter"), merged)
    start_ladder("generate", out / "adapter", "--prompt", "a").wait_for_success()


@pytest.mark.parametrize(
    ("family", "changes", "adapted_layer"),
    [("falcon", {}, "query_key_value"), ("falcon_h1", MAMBA, "mamba.in_proj")],
    ids=["falcon", "falcon_h1"],
)
@only_if_all
def test_lora_adapts_linear_subclasses_and_mamba(family, changes, adapted_layer, toy_model, out):
    model = toy_model(family, num_hidden_layers=1, **changes)
    run_chapter(ONE_RANK, out, model=model, max_steps=2, lr=1e-2)
    assert any(adapted_layer in name for name in read_stored_tensors(out / "adapter"))
    merged = load_exported_model(out / "model")
    assert_lora_exports(out, load_exported_model(model), merged)


def test_lora_rejects_a_model_from_scratch(out):
    assert "LoRA adapts a trained model" in get_error_message(ONE_RANK, out)


def test_lora_rejects_an_adapter_as_its_model(toy_model, tmp_path, out):
    model = shutil.copytree(toy_model(), tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(load_exported_model(model), config).save_pretrained(model)
    assert "holds a peft adapter" in get_error_message(ONE_RANK, out, model=model)


def test_new_run_does_not_replace_an_adapter(toy_model, out):
    (out / "adapter").mkdir(parents=True)
    assert "would replace" in get_error_message(ONE_RANK, out, model=toy_model())


UNFREEZE_NORM = """
def build_model(job, original=build_model):
    model = original(job)
    model.model.norm.requires_grad_()
    return model
"""


def test_lora_rejects_an_unfrozen_base_weight_before_training(toy_model, out):
    message = get_error_message(ONE_RANK, out, model=toy_model(), edit=append_code(UNFREEZE_NORM))
    assert "model.norm.weight is no adapter" in message
    assert not (out / "metrics.jsonl").exists()
