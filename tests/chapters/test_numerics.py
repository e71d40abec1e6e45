"""Chapter 01 computes what transformers and plain AdamW do; the others compute what it does."""

import re

import pytest
import torch
from support.faults import UNSET_IS_NAN
from support.harness import (
    AXES,
    CHAPTERS,
    SINGLE,
    VARIANTS,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    replace_code,
    run_chapter,
    run_suggested_prepare,
)
from support.toys import (
    VOCABULARY_SIZE,
    assert_same_export,
    compute_reference_loss,
    create_packed_rows,
    load_exported_model,
    train_reference,
    write_jsonl,
)
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
SCHEDULE = {"lr": 1e-3, "warmup_steps": 2, "max_grad_norm": 0.5}


def test_chapter_01_matches_a_plain_loop_on_the_models_own_loss(toy_model, out):
    """The sweep in tests/sweep does this for all other families."""
    model, rows = toy_model(tie_word_embeddings=False), create_packed_rows(12)
    eval_rows = create_packed_rows(5, seed=9, max_examples=1)
    data = write_jsonl(out.parent / "train.jsonl", rows)
    eval_data = write_jsonl(out.parent / "validation.jsonl", eval_rows)
    job = run_chapter(
        SINGLE, out, model=model, data=data, eval_data=eval_data, max_steps=5, **SCHEDULE
    )
    expected, trained = train_reference(model, rows, 5, **SCHEDULE)
    expected[-1]["eval_loss"] = compute_reference_loss(trained, eval_rows).item()
    assert_same_run(job.metrics, expected)
    assert min(line["grad_norm"] for line in expected) > SCHEDULE["max_grad_norm"]
    exported = load_exported_model(out / "model")
    exported.set_attn_implementation("eager")
    assert compute_reference_loss(exported, rows).item() == pytest.approx(
        compute_reference_loss(trained, rows).item(), abs=1e-4
    )


def create_longrope_model(toy_model):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 64.0]}
    changes = {"original_max_position_embeddings": 16, "initializer_range": 0.3}
    return toy_model("phi3", rope_parameters=rope, **changes)


@pytest.mark.parametrize("family", ["lfm2", "phi3"])
def test_packed_data_that_would_leak_is_refused_with_a_command_that_unpacks_it(
    family, toy_model, tmp_path, out
):
    """LFM2's convolutions cross examples. LongRoPE would use one table for a whole sequence."""
    layer_types = ["conv", "full_attention"] * 2
    model = (
        create_longrope_model(toy_model)
        if family == "phi3"
        else toy_model(family, layer_types=layer_types)
    )
    rows = [row for row in create_packed_rows(12) if row["labels"] == row["input_ids"]]
    example_count = sum(row["position_ids"].count(0) for row in rows)
    settings = {"model": model, "eval_fraction": 0, "max_steps": 1, "micro_batch_size": 1}
    settings["global_batch_size"] = example_count
    message = get_error_message(
        SINGLE, out, data=write_jsonl(tmp_path / "rows.jsonl", rows), **settings
    )
    assert "would mix packed examples" in message
    job = run_chapter(SINGLE, out, data=run_suggested_prepare(message, tmp_path), **settings)
    expected = compute_reference_loss(load_exported_model(model), rows).item()
    assert job.metrics[0]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("longest", [16, 28])
def test_each_example_gets_the_longrope_table_of_its_own_length(longest, toy_model, out):
    """Neither padding nor a long neighbor may switch a short example to the long table."""
    model = create_longrope_model(toy_model)
    rows = [
        {"input_ids": (ids := list(range(5, 5 + n))), "labels": ids} for n in (9, 14, 15, longest)
    ]
    settings = {"global_batch_size": 4, "micro_batch_size": 4, "eval_fraction": 0}
    data = write_jsonl(out.parent / "rows.jsonl", rows)
    job = run_chapter(SINGLE, out, model=model, data=data, max_steps=1, **settings)
    assert job.metrics[0]["loss"] == pytest.approx(
        compute_reference_loss(load_exported_model(model), rows).item(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("layout", "tied"),
    [(layout, tied) for layout in AXES[:3] for tied in (True, False)]
    + [(layout, tied) for layout in AXES[3:] for tied in (True, *include_if_all(False))]
    + [(layout, index % 2 == 0) for index, layout in enumerate(VARIANTS)],
    ids=lambda value: {True: "tied", False: "untied"}.get(value, str(value)),
)
def test_layout_matches_chapter_01(layout, tied, chapter_01, toy_model, uneven, out):
    settings = uneven | {"model": toy_model(tie_word_embeddings=tied), "lr": 1e-3}
    expected = chapter_01(**settings)
    job = run_chapter(layout, out, prelude=UNSET_IS_NAN, **settings)
    assert_same_run(job.metrics, expected.metrics)
    assert "Warning" not in job.output
    assert_same_export(out, expected.out)


@only_if_all
def test_norm_of_a_large_gradient_is_exact(toy_model, tmp_path, out):
    """After one step without clipping, AdamW's first moment is a tenth of the gradient."""
    model = toy_model(vocab_size=2**17, hidden_size=128, num_hidden_layers=1)
    job = run_chapter(SINGLE, out, model=model, max_steps=1, max_grad_norm=0, eval_fraction=0)
    dcp_to_torch_save(out / "checkpoints/step-000001", tmp_path / "state")
    moments = [t for name, t in torch.load(tmp_path / "state").items() if name.endswith("exp_avg")]
    exact = 10 * torch.cat([moment.flatten() for moment in moments]).double().norm().item()
    assert job.metrics[0]["grad_norm"] == pytest.approx(exact, rel=5e-6)


def test_ddp_draws_the_dropout_masks_of_chapter_01(chapter_01, toy_model, out):
    model = toy_model("gpt2")
    assert_same_run(
        run_chapter(CHAPTERS[1], out, model=model).metrics, chapter_01(model=model).metrics
    )


@only_if_all
def test_unused_weights_do_not_stall_ddp(chapter_01, toy_model, out):
    model = toy_model("gpt2", add_cross_attention=True, **NO_DROPOUT)
    assert_same_run(
        run_chapter(CHAPTERS[1], out, model=model).metrics, chapter_01(model=model).metrics
    )


@pytest.mark.parametrize("size", [1, 12, None])
def test_micro_batch_size_does_not_change_the_run(size, chapter_01, uneven, out):
    job = run_chapter(SINGLE, out, micro_batch_size=size, **uneven)
    assert_same_run(job.metrics, chapter_01(**uneven).metrics)


@pytest.mark.parametrize(
    ("layout", "precision", "tolerance"),
    [(layout, "bf16", 3e-2) for layout in [SINGLE, CHAPTERS[6], *include_if_all(*CHAPTERS[1:6])]]
    + [
        (layout, "fp16", 5e-3)
        for layout in [SINGLE, CHAPTERS[4], *include_if_all(*CHAPTERS[1:4], *CHAPTERS[5:])]
    ],
    ids=str,
)
def test_16_bit_runs_stay_close_to_fp32(layout, precision, tolerance, chapter_01, uneven, out):
    """The tolerances are two roundings of a number near 5. The learning rate is low, or Adam
    would amplify each rounding from step to step."""
    job = run_chapter(layout, out, precision=precision, lr=3e-4, **uneven)
    expected = chapter_01(lr=3e-4, **uneven).metrics
    assert_same_run(job.metrics, expected, tolerance)
    assert job.metrics[-1]["loss"] != expected[-1]["loss"]


@pytest.mark.parametrize(
    "layout",
    [
        SINGLE,
        *include_if_all(CHAPTERS[1], Layout("04-fsdp", 2, "--recompute"), CHAPTERS[4]),
        *include_if_all(Layout("07-llama-405b", 2, "--tp 2 --cpu-offload --recompute")),
    ],
    ids=str,
)
def test_compiled_run_matches_the_eager_run(layout, chapter_01, uneven, out):
    prelude = (
        "import logging, torch; torch._logging.set_logs(dynamo=logging.INFO, graph_breaks=True)"
    )
    job = run_chapter(layout, out, no_compile=None, compile=True, prelude=prelude, **uneven)
    assert_same_run(job.metrics, chapter_01(**uneven).metrics)
    assert "start tracing forward" in job.output
    # On a CPU, packed attention loops over the examples outside the graph.
    reasons = re.findall(r"Graph Break Reason: (?:.*\n){1,8}", job.output)
    assert reasons and all("attend_by_example" in reason for reason in reasons), job.output


def test_zero_bubble_refuses_to_compile(out):
    """From a cache that another schedule had filled, it would get wrong gradients."""
    layout = Layout("05-pipeline-parallel", 2, "--pp 2 --schedule zero-bubble")
    assert "excludes --compile" in get_error_message(layout, out, no_compile=None, compile=True)


REPORT_CHUNKS = """
def token_loss(logits, targets, token_loss=token_loss):
    print(f"a chunk of {len(targets)} targets\\n", end="", flush=True)
    return token_loss(logits, targets)
"""


@pytest.mark.parametrize("layout", [*CHAPTERS[:2], *CHAPTERS[3:5], CHAPTERS[6]], ids=str)
def test_loss_in_several_chunks_matches_the_whole_loss(layout, chapter_01, toy_model, uneven, out):
    """A chunk has up to 2**29 logits, which the edit lowers to those of 7 targets."""
    settings = uneven | {"model": toy_model(tie_word_embeddings=layout != SINGLE), "lr": 1e-3}
    limit_chunks = replace_code(("2 ** (31 if args.compile else 29)", str(7 * VOCABULARY_SIZE)))
    job = run_chapter(
        layout,
        out,
        edit=lambda source: append_code(REPORT_CHUNKS)(limit_chunks(source)),
        **settings,
    )
    assert_same_run(job.metrics, chapter_01(**settings).metrics)
    assert max(map(int, re.findall(r"a chunk of (\d+) targets", job.output))) == 7


SAVE_DROPOUT_MASK = """
import os, torch, torch.nn.functional as F
def attend(q, k, v, *args, attend=F.scaled_dot_product_attention, **options):
    if not os.path.exists(path := f"mask-{os.environ['RANK']}"):
        with torch.random.fork_rng(), torch.no_grad():  # These values give the attention weights.
            identity = torch.eye(v.shape[2]).expand(*v.shape[:2], -1, -1)
            torch.save(attend(q, k, identity, *args, **options) == 0, path)
    return attend(q, k, v, *args, **options)
F.scaled_dot_product_attention = attend
"""


@pytest.mark.parametrize(
    "layout",
    [CHAPTERS[5], *include_if_all(Layout(CHAPTERS[5].chapter, 4, "--tp 2 --pp 2"))],
    ids=str,
)
def test_each_tp_rank_draws_its_own_dropout_masks(layout, toy_model, tmp_path, out):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5] * 32}] * 12)
    settings = {"model": toy_model(attention_dropout=0.5), "data": data, "max_steps": 1}
    run_chapter(layout, out, prelude=SAVE_DROPOUT_MASK, directory=tmp_path, **settings)
    is_visible = torch.ones(32, 32, dtype=torch.bool).tril()
    first, second = (torch.load(tmp_path / f"mask-{rank}")[..., is_visible] for rank in (0, 1))
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.05)
