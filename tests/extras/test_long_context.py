"""The long-context extra, compared with chapter 01 and with a plain loop."""

import pytest
from support.extras import (
    ROWS,
    SCHEDULE,
    STEP_COUNT,
    assert_lora_exports,
    create_peft_optimizer,
    create_settings,
    run_with_resume,
    write_initial_adapter,
)
from support.harness import (
    CHAPTERS,
    SINGLE,
    Layout,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    run_chapter,
)
from support.toys import load_exported_model, train_reference

NAME = "long-context"
WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}


@pytest.mark.parametrize(
    ("layout", "family", "changes"),
    [
        (Layout(NAME, 4, "--cp 2 --recompute --micro-batch-size 6"), "qwen3", WINDOWS),
        *include_if_all(
            (Layout(NAME, 4, "--cp 4 --micro-batch-size 6"), "mistral", {"sliding_window": 11}),
            (Layout(NAME, 4, "--cp 2 --replicas 2"), "qwen2", {"tie_word_embeddings": True}),
            (Layout(NAME, 1), "llama", {}),
        ),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
def test_long_context_matches_chapter_01(
    layout, family, changes, chapter_01, toy_model, uneven, out
):
    """The sequences are packed, and four heads share two KV heads."""
    settings = uneven | {"model": toy_model(family, **changes)}
    assert_same_run(run_chapter(layout, out, **settings).metrics, chapter_01(**settings).metrics)


@only_if_all
def test_long_context_trades_checkpoints_with_the_chain(toy_model, out):
    """Three ranks divide neither the 32 tokens of a sequence nor the two KV heads."""
    model = toy_model(num_attention_heads=6, hidden_size=48)
    settings = create_settings(model)
    run_chapter(SINGLE, out, stop_at_step=2, **settings)
    run_chapter(Layout(NAME, 3, "--cp 3 --micro-batch-size 12"), out, stop_at_step=4, **settings)
    job = run_chapter(Layout(CHAPTERS[3].chapter, 1), out, **settings)
    assert_same_run(job.metrics, train_reference(model, ROWS, STEP_COUNT, **SCHEDULE)[0])


def test_two_ranks_share_one_sequence_beyond_yarns_original_length(toy_model, out):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    changes = {"max_position_embeddings": 16, "rope_parameters": rope | {"rope_theta": 1e4}}
    model = toy_model("mistral", sliding_window=20, **changes)
    rows = [dict.fromkeys(["input_ids", "labels"], tuple(range(3, 35)))]
    settings = create_settings(model, rows, global_batch_size=1, micro_batch_size=None)
    job = run_chapter(Layout(NAME, 2, "--cp 2"), out, **settings)
    assert_same_run(job.metrics, train_reference(model, rows, STEP_COUNT, **SCHEDULE)[0])


def test_lora_with_long_context_matches_peft_through_a_resume(toy_model, out):
    model = toy_model()
    layout = Layout("lora+long-context", 2, "--cp 2 --recompute --micro-batch-size 6")
    job = run_with_resume(layout, out, **create_settings(model, lora_rank=2))
    optimizer = create_peft_optimizer(write_initial_adapter(model))
    expected, trained = train_reference(model, ROWS, STEP_COUNT, **SCHEDULE, optimizer=optimizer)
    assert_same_run(job.metrics, expected)
    assert_lora_exports(out, load_exported_model(model), trained)


PRINT_ATTENTION_KERNELS = """
import os, torch
operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

def run_kernel(keys, *inputs, kernel=torch.library.get_kernel(operator, "CPU"), **options):
    os.write(1, b"attention kernel")
    return kernel.call_boxed(keys, *inputs, **options)

torch.attention_library = torch.library.Library("aten", "IMPL")
torch.attention_library.impl(operator, run_kernel, "CPU", with_keyset=True)
"""


@only_if_all
def test_recompute_runs_attention_only_once(toy_model, out):
    rows = [dict.fromkeys(["input_ids", "labels"], tuple(range(n, n + 32))) for n in range(12)]
    settings = create_settings(toy_model(), rows, max_steps=1, prelude=PRINT_ATTENTION_KERNELS)
    job = run_chapter(Layout(NAME, 2, "--cp 2 --recompute --micro-batch-size 6"), out, **settings)
    assert job.output.count("attention kernel") == 2 * 12 * 4  # ranks, sequences and blocks


@pytest.mark.parametrize(
    ("flags", "family", "message"),
    [("--cp 3", "llama", "Use one of [1]"), ("", "gpt2", "cannot split the sequences of gpt2")],
)
def test_long_context_rejects_what_it_cannot_split(flags, family, message, toy_model, out):
    assert message in get_error_message(Layout(NAME, 1, flags), out, model=toy_model(family))
