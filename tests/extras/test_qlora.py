"""The qlora extra, compared with a plain loop on peft's model, whose base torchao has rounded."""

import pytest
import torch
from support.extras import (
    ADD_TORCHAO,
    ROWS,
    SCHEDULE,
    STEP_COUNT,
    assert_lora_exports,
    create_peft_optimizer,
    create_settings,
    run_with_resume,
    write_initial_adapter,
)
from support.families import FAMILIES
from support.harness import (
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    run_chapter,
)
from support.toys import (
    compute_reference_loss,
    create_packed_rows,
    load_exported_model,
    train_reference,
    write_jsonl,
)

ONE_RANK, TWO_RANKS = Layout("qlora", 1), Layout("qlora", 2)
IMPORT_TORCHAO = f"{ADD_TORCHAO}; import torchao"  # The forked ranks then share the import.
EVAL_ROWS = create_packed_rows(5, seed=1)


@pytest.mark.parametrize(
    ("layout", "resume_layout", "family"),
    [
        (Layout("qlora", 3, "--recompute"), ONE_RANK, "qwen2"),
        *include_if_all(*((TWO_RANKS, None, name) for name in ("llama", "gpt2", "qwen3_moe"))),
    ],
    ids=str,
)
def test_qlora_matches_peft_on_a_rounded_base_through_a_resume(
    layout, resume_layout, family, toy_model, round_to_nf4, out
):
    model = toy_model(family, **FAMILIES[family])
    eval_data = write_jsonl(out.parent / "validation.jsonl", EVAL_ROWS)
    settings = create_settings(model, lora_rank=2, eval_data=eval_data, prelude=IMPORT_TORCHAO)
    job = run_with_resume(layout, out, resume_layout, **settings)
    rounded, optimizer = round_to_nf4(model), create_peft_optimizer(write_initial_adapter(model))
    expected, trained = train_reference(rounded, ROWS, STEP_COUNT, **SCHEDULE, optimizer=optimizer)
    merged_loss = compute_reference_loss(load_exported_model(out / "model"), EVAL_ROWS)
    expected[-1]["eval_loss"] = merged_loss.item()
    assert_same_run(job.metrics, expected)
    assert_lora_exports(out, load_exported_model(rounded), trained)
    unrounded_loss = compute_reference_loss(load_exported_model(model), ROWS).item()
    assert abs(job.metrics[0]["loss"] - unrounded_loss) > 5e-4


ASSERT_FOUR_BITS = """
def evaluate(model_loss, job, original=evaluate):
    layers = [layer.base_layer for layer in get_adapted_layers(model_loss).values()]
    weight_count = sum(layer.shape.numel() for layer in layers)
    own_bytes = sum(p.to_local().nbytes for layer in layers for p in layer.parameters())
    assert 8 * own_bytes / weight_count == 4.125 / job.world.size
    return original(model_loss, job)
"""


@only_if_all
@pytest.mark.parametrize("compile_flag", ["no_compile", "compile"])
def test_qlora_keeps_half_of_four_bits_a_rank_and_learns_in_bf16(compile_flag, toy_model, out):
    settings = {"model": toy_model(dtype=torch.bfloat16), "precision": "bf16", "no_compile": None}
    settings |= {"edit": append_code(ASSERT_FOUR_BITS), "prelude": IMPORT_TORCHAO}
    job = run_chapter(TWO_RANKS, out, **settings | {compile_flag: True})
    assert job.metrics[-1]["eval_loss"] < job.metrics[0]["loss"] - 0.1
    assert load_exported_model(out / "model").dtype == torch.bfloat16


# FSDP in torch 2.11 makes each shard trainable at first, and casts integers for its all-gather.
IMITATE_TORCH_2_11 = """
import torch
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

def init_sharded_param(self, param, *arguments, original=FSDPParam._init_sharded_param):
    torch.nn.Parameter(param.detach())
    original(self, param, *arguments)

def init_dtype_attrs(self, policy, *arguments, original=FSDPParam.init_dtype_attrs):
    original(self, policy, *arguments)
    self.param_dtype = None if self.orig_dtype == policy.param_dtype else policy.param_dtype

FSDPParam._init_sharded_param, FSDPParam.init_dtype_attrs = init_sharded_param, init_dtype_attrs
"""


@only_if_all
def test_qlora_is_the_same_run_where_fsdp_takes_no_integers(toy_model, tmp_path, out):
    settings = {"model": toy_model(), "precision": "bf16", "max_steps": 2}
    expected = run_chapter(TWO_RANKS, tmp_path / "expected", prelude=IMPORT_TORCHAO, **settings)
    job = run_chapter(TWO_RANKS, out, prelude=IMPORT_TORCHAO + IMITATE_TORCH_2_11, **settings)
    assert_same_run(job.metrics, expected.metrics)


def test_qlora_names_a_missing_torchao(toy_model, out):
    options = {"model": toy_model(), "prelude": "import sys; sys.modules['torchao'] = None"}
    assert "pip install torchao" in get_error_message(ONE_RANK, out, **options)


@only_if_all
def test_qlora_rejects_a_matrix_that_is_no_whole_number_of_blocks(toy_model, out):
    options = {"model": toy_model(intermediate_size=47), "prelude": ADD_TORCHAO}
    assert "1504 weights, no multiple of 64" in get_error_message(ONE_RANK, out, **options)
