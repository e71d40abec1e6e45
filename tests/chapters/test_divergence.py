"""A run that diverges stops with a remedy that works, and keeps its last good outputs."""

import json
import re

import pytest
from support.harness import (
    CHAPTERS,
    SINGLE,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    read_files,
    run_chapter,
    sampled_chapters,
    start_chapter,
)
from support.probes import RECORD_INPUTS, get_model_inputs
from support.toys import write_jsonl


def read_outputs(out):
    return read_files(out / "checkpoints") | read_files(out / "model")


def assert_strict_json(path):
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


@sampled_chapters
def test_non_finite_step_stops_the_run_and_keeps_the_outputs(layout, out):
    run_chapter(layout, out, stop_at_step=2, keep=1)
    outputs_before = read_outputs(out)
    job = start_chapter(layout, out, keep=1, lr=1e30)
    message = job.get_error_message()
    assert "step 4 has loss" in message and "Lower --lr" in message and "fp16" not in message
    assert len(job.metrics) == 3
    assert read_outputs(out) == outputs_before


@sampled_chapters
def test_non_finite_validation_loss_is_neither_saved_nor_exported(layout, out):
    """Step 3 has a finite loss, and its update makes the weights too large for fp16."""
    run_chapter(layout, out, stop_at_step=2, keep=1, precision="fp16")
    outputs_before = read_outputs(out)
    message = get_error_message(layout, out, stop_at_step=3, lr=1e6, precision="fp16")
    assert "step 3 has validation loss nan" in message and "avoid fp16" in message
    assert read_outputs(out) == outputs_before
    assert_strict_json(out / "metrics.jsonl")
    assert "error: step 3" in (out / "train.log").read_text()


# Row 17 is the only one with this target.
POISON_ROW_17 = append_code("""
def token_loss(logits, targets, token_loss=token_loss):
    return token_loss(logits, targets) * (math.nan if 217 in targets else 1)
""")


@pytest.mark.parametrize("layout", [SINGLE, CHAPTERS[6], *include_if_all(*CHAPTERS[1:5])], ids=str)
def test_error_names_the_bad_batch_and_skip_steps_gets_past_it(layout, tmp_path, out):
    rows = [{"input_ids": [5, 200 + number]} for number in range(72)]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    settings = {"data": data, "eval_fraction": 0, "edit": POISON_ROW_17, "save_every": 1}
    message = get_error_message(layout, out, **settings)
    step = int(re.search(r"add --skip-steps (\d+)", message)[1])
    row_numbers = json.loads(re.search(r"Its sequences are (\[.*\])", message)[1])
    assert 17 in row_numbers and len(row_numbers) == 12

    job = run_chapter(layout, out, skip_steps=step, **settings)
    assert [line["step"] for line in job.metrics if line["loss"] is None] == [step]
    assert len(job.metrics) == 6
    assert_strict_json(out / "metrics.jsonl")


def test_skipped_steps_are_recorded_and_shift_no_other_batch(chapter_01, out):
    expected = chapter_01(skip_steps=[2, 4, 5], prelude=RECORD_INPUTS)
    batches = get_model_inputs(chapter_01(prelude=RECORD_INPUTS), is_training=True)
    assert get_model_inputs(expected, True) == batches[:12] + batches[24:36] + batches[60:]

    run_chapter(SINGLE, out, skip_steps=[2, 5], stop_at_step=2)
    run_chapter(SINGLE, out, skip_steps=4, stop_at_step=3)
    assert "a new one of --skip-steps" in get_error_message(SINGLE, out, skip_steps=1)
    assert_same_run(run_chapter(SINGLE, out).metrics, expected.metrics, tolerance=0)
