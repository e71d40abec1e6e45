"""The outputs of a run: metrics, logs, traces, trackers and the model."""

import json
import os
import pty
import shutil
import subprocess
from contextlib import suppress

import pytest
import transformers
from support.harness import (
    ROOT,
    SINGLE,
    TOY,
    format_flags,
    get_error_message,
    only_if_all,
    run_chapter,
    sampled_chapters,
)
from support.toys import load_exported_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

METRIC_KEYS = {"step", "loss", "grad_norm", "lr", "tokens_per_s", "mfu", "peak_memory_gb", "step_s"}


@sampled_chapters
def test_run_directory_has_metrics_log_trace_and_model(layout, toy_model, tmp_path):
    source, out = toy_model(), tmp_path / "a \"b\" 'c' \\d \te\nf\x01 %s [g]"
    job = run_chapter(layout, out, model=source, eval_every=4, profile=True)
    assert all(set(line) >= METRIC_KEYS and line["mfu"] is None for line in job.metrics)
    assert [line["step"] for line in job.metrics if "eval_loss" in line] == [4, 6]
    first = job.metrics[0]
    assert first["tokens_per_s"] * first["step_s"] == pytest.approx(12 * 32)
    assert 0.1 < first["peak_memory_gb"] < 10
    for text in (job.output, (out / "train.log").read_text()):
        assert text.count("step 5  loss") == 1 and "\r" not in text
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 3
    assert any(event["name"] == "Optimizer.step#AdamW.step" for event in events)
    assert len(list(out.glob("trace*.json"))) == max(layout.ranks, 1)
    assert json.loads((out / "model/training.json").read_text())["step"] == 6
    exported, original = map(transformers.AutoTokenizer.from_pretrained, (out / "model", source))
    assert exported("some text") == original("some text")


@sampled_chapters
@only_if_all
def test_generation_settings_reach_the_export(layout, toy_model, tmp_path, out):
    model = shutil.copytree(toy_model(), tmp_path / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [1, 2], "temperature": 0.6}')
    run_chapter(layout, out, model=model, max_steps=1)
    exported = load_exported_model(out / "model").generation_config
    assert (exported.eos_token_id, exported.temperature) == ([1, 2], 0.6)


@only_if_all
def test_terminal_gets_a_progress_bar_instead_of_lines(out):
    controller, terminal = pty.openpty()
    command = ["python3", ROOT / SINGLE.chapter / "train_llm.py", *format_flags(TOY | {"out": out})]
    env = os.environ | {"TQDM_NCOLS": "100", "TQDM_NROWS": "20"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=env):
        os.close(terminal)
        screen = b""
        with suppress(OSError):
            while chunk := os.read(controller, 4096):
                screen += chunk
    assert b"6/6" in screen and b"eval_loss" in screen and b"step 5  loss" not in screen
    assert "step 5  loss" in (out / "train.log").read_text()


def test_tensorboard_gets_each_step_once(out):
    run_chapter(SINGLE, out, log_with="tensorboard", stop_at_step=3)
    job = run_chapter(SINGLE, out, log_with="tensorboard")
    events = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([m["loss"] for m in job.metrics])


def test_wandb_gets_the_metrics(out):
    job = run_chapter(SINGLE, out, log_with="wandb")
    (record,) = out.glob("wandb/offline-run-*/*.wandb")
    assert str(job.metrics[-1]["eval_loss"]).encode() in record.read_bytes()


def test_missing_tracker_is_refused_before_training(out):
    prelude = "import sys; sys.modules['wandb'] = None"
    assert "cannot start wandb" in get_error_message(SINGLE, out, log_with="wandb", prelude=prelude)
