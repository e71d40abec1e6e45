"""Checkpoints are complete or absent, and a resumed run equals an uninterrupted one."""

import json
import os
import random
import shlex
import shutil
import signal
import zlib
from pathlib import Path

import pytest
from support.harness import (
    ALL_CHAPTERS,
    CHAPTERS,
    ROOT,
    SINGLE,
    TOY,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    read_files,
    run_chapter,
    sampled_chapters,
    start_chapter,
    start_ladder,
)
from support.toys import create_packed_rows, load_exported_model, write_jsonl

FIXTURES = ROOT / "tests/fixtures"


def read_weight_files(job):
    return [path.read_bytes() for path in sorted(job.out.glob("model/*.safetensors"))]


# From three ranks on, the order of an all-reduce's sums shows in the last bits.
@pytest.mark.parametrize(
    "layout", [SINGLE, Layout("02-ddp", 3), CHAPTERS[6], *include_if_all(*CHAPTERS[4:6])], ids=str
)
def test_resuming_is_exact_with_dropout_and_across_epochs(layout, toy_model, uneven, tmp_path):
    settings = uneven | {"model": toy_model(attention_dropout=0.3), "max_steps": 8, "lr": 1e-2}
    uninterrupted = run_chapter(layout, tmp_path / "uninterrupted", **settings)
    for stop in (2, 6, None) if layout == SINGLE else (5, None):
        job = run_chapter(layout, tmp_path / "parts", stop_at_step=stop, **settings)
        assert len(job.metrics) == (stop or 8)
    assert_same_run(job.metrics, uninterrupted.metrics, tolerance=0)
    assert read_weight_files(job) == read_weight_files(uninterrupted)


def test_run_resumes_across_all_chapters(chapter_01, uneven, out):
    layouts = [
        SINGLE,
        Layout("05-pipeline-parallel", 3, "--pp 3"),
        Layout("06-tensor-parallel", 4, "--tp 2"),
        Layout("04-fsdp", 3),
        Layout("02-ddp", 2),
        Layout("06-tensor-parallel", 4, "--tp 2 --pp 2 --schedule interleaved"),
        Layout("03-multi-node", 1),
        SINGLE,
    ]
    for stop, layout in enumerate(layouts, 1):
        job = run_chapter(layout, out, max_steps=len(layouts), stop_at_step=stop, **uneven)
    assert_same_run(job.metrics, chapter_01(max_steps=len(layouts), **uneven).metrics)


KILL_AT = """
import os, shutil, torch.distributed.checkpoint as dcp
real, calls = {function}, []
def exit_at_call(*args, **kwargs):
    calls.append({argument!r} in str(args))
    if sum(calls) == {count}:
        os._exit(9)
    return real(*args, **kwargs)
{function} = exit_at_call
"""


@pytest.mark.parametrize(
    ("function", "argument", "count"),
    [
        ("dcp.FileSystemWriter.finish", "", 2),  # tensors written, index not
        ("os.rename", "step-000004", 1),  # complete, but not yet renamed
        ("os.rename", ".deleting", 1),  # renamed, the old one not yet pruned
        ("os.unlink", "run.json", 1),  # halfway through pruning
        ("os.replace", "training.json", 1),  # during the export
    ],
)
def test_kill_during_a_save_loses_nothing(function, argument, count, chapter_01, out):
    prelude = KILL_AT.format(function=function, argument=argument, count=count)
    killed = start_chapter(SINGLE, out, save_every=2, keep=1, prelude=prelude)
    assert killed.wait() == 9
    assert killed.checkpoints
    for name in killed.checkpoints:
        assert {"run.json", ".metadata"} < set(os.listdir(out / "checkpoints" / name))
    job = run_chapter(SINGLE, out, save_every=2, keep=1)
    assert "at step 0" not in job.output
    assert_same_run(job.metrics, chapter_01().metrics, tolerance=0)
    assert read_weight_files(job) == read_weight_files(chapter_01())
    assert job.checkpoints == ["step-000006"]
    assert [path.name for path in out.rglob(".*") if path.is_dir()] == []


def test_start_removes_what_a_kill_during_pruning_left(out):
    """The restart has no step left, so it never prunes again."""
    prelude = KILL_AT.format(function="os.unlink", argument="run.json", count=1)
    assert start_chapter(SINGLE, out, save_every=3, keep=1, prelude=prelude).wait() == 9
    assert read_files(out / ".deleting")
    assert run_chapter(SINGLE, out).checkpoints == ["step-000006"]
    assert not (out / ".deleting").exists()


def test_partial_last_line_of_metrics_is_dropped(chapter_01, out):
    run_chapter(SINGLE, out, stop_at_step=3)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 1}\n{"step": 5, "lo')
    assert_same_run(run_chapter(SINGLE, out).metrics, chapter_01().metrics, tolerance=0)


def test_finished_run_stays_finished_and_can_be_extended(out):
    first = run_chapter(SINGLE, out, save_every=2).metrics
    assert run_chapter(SINGLE, out).metrics == first
    job = run_chapter(SINGLE, out, max_steps=9, save_every=2)
    assert job.metrics[:6] == first and len(job.metrics) == 9
    assert job.checkpoints == ["step-000008", "step-000009"]


def test_resume_replays_no_earlier_steps(out):
    run_chapter(SINGLE, out)
    late_step = 10**9  # no replay would ever get here
    checkpoint = (out / "checkpoints/step-000006").rename(out / f"checkpoints/step-{late_step}")
    saved = json.loads((checkpoint / "run.json").read_text())
    saved["progress"]["step"] = late_step
    (checkpoint / "run.json").write_text(json.dumps(saved))
    assert run_chapter(SINGLE, out, max_steps=late_step + 1).metrics[-1]["step"] == late_step + 1


def test_resume_with_a_changed_identity_is_refused_by_flag(toy_model, tmp_path, out):
    settings = {
        "model": shutil.copytree(toy_model(), tmp_path / "model"),
        "data": write_jsonl(tmp_path / "data.jsonl", create_packed_rows(40)),
    }
    run_chapter(SINGLE, out, stop_at_step=2, **settings)
    before = read_files(out)
    for flag, change in {
        "--model": {"model": toy_model(seed=1)},  # the same config with other weights
        "--from-scratch": {"from_scratch": True},
        "--seed": {"seed": 1},
        "--seq-len": {"seq_len": 48},
        "--global-batch-size": {"global_batch_size": 4},
        "--eval-fraction": {"eval_fraction": 0.5},
    }.items():
        assert flag in get_error_message(SINGLE, out, **settings | change)
    write_jsonl(settings["data"], create_packed_rows(40)[::-1])  # same name and size
    assert "--data" in get_error_message(SINGLE, out, **settings)
    assert read_files(out) == before

    moved = {
        "model": settings["model"].rename(tmp_path / "moved"),
        "data": write_jsonl(tmp_path / "moved.jsonl", create_packed_rows(40)),
    }
    assert len(run_chapter(SINGLE, out, **moved).metrics) == 6


def test_truncated_checkpoint_is_refused(out):
    run_chapter(SINGLE, out, save_every=2, stop_at_step=4)
    os.truncate(out / "checkpoints/step-000004/__0_0.distcp", 1000)
    before = read_files(out)
    assert "step-000004 is corrupt" in get_error_message(SINGLE, out)
    assert read_files(out) == before


def test_resume_keeps_omitted_settings_and_logs_changed_ones(chapter_01, out):
    settings = {"lr": 1e-2, "weight_decay": 0.5, "warmup_steps": 2, "save_every": 1, "keep": 9}
    run_chapter(SINGLE, out, stop_at_step=2, **settings)
    job = run_chapter(SINGLE, out, stop_at_step=5, **dict.fromkeys(TOY))
    assert_same_run(job.metrics[:4], chapter_01(**settings).metrics[:4], tolerance=0)
    assert len(job.checkpoints) == 5 and "changed" not in job.output
    job = run_chapter(SINGLE, out, lr=2e-2)
    assert "changed --lr from 0.01 to 0.02" in job.output
    assert job.metrics[-1]["lr"] == pytest.approx(2e-3)


def test_finished_run_refuses_settings_that_would_have_no_effect(chapter_01, out):
    before = read_files(shutil.copytree(chapter_01().out, out))
    for name, value in {"lr": 1, "weight_decay": 0, "max_steps": 4, "stop_at_step": 2}.items():
        assert f"--{name.replace('_', '-')}" in get_error_message(SINGLE, out, **{name: value})
    assert read_files(out) == before


def test_ctrl_c_names_the_last_saved_step(out):
    job = start_chapter(SINGLE, out, max_steps=10**6, save_every=3)
    job.wait_until(lambda: "saved step" in job.output)
    os.kill(job.process.pid, signal.SIGINT)
    assert job.wait() == 130 and "Traceback" not in job.output
    assert f"The last checkpoint is {out / 'checkpoints' / job.checkpoints[-1]}" in job.output


def test_model_without_checkpoints_is_not_overwritten(out):
    run_chapter(SINGLE, out)
    shutil.rmtree(out / "checkpoints")
    assert "a model or metrics but no checkpoint" in get_error_message(SINGLE, out)


@sampled_chapters
def test_second_job_on_the_same_directory_is_refused(layout, out):
    first = start_chapter(layout, out, max_steps=10**6)
    first.wait_until(lambda: first.metrics)
    assert "Is another job using it?" in get_error_message(layout, out)
    steps = len(first.metrics)
    first.wait_until(lambda: len(first.metrics) > steps)


@sampled_chapters
def test_fp16_overflow_skips_the_update_and_halves_the_scale(layout, toy_model, tmp_path):
    # With one target a step, the loss scale is not divided down, and so it overflows.
    rows = [{"input_ids": [5, 6, 7], "labels": [-100, -100, -100]}] * 11
    data = write_jsonl(tmp_path / "data.jsonl", [*rows, {"input_ids": [5, 6], "labels": [5, 6]}])
    settings = {"model": toy_model(), "data": data, "precision": "fp16", "max_steps": 9}
    settings["eval_fraction"] = 0
    uninterrupted = run_chapter(layout, tmp_path / "uninterrupted", **settings).metrics
    assert (
        uninterrupted[0]["grad_norm"] is None
        and uninterrupted[1]["loss_scale"] == uninterrupted[0]["loss_scale"] / 2
    )
    assert (
        uninterrupted[-1]["grad_norm"] > 0 and uninterrupted[-1]["loss"] < uninterrupted[0]["loss"]
    )

    run_chapter(layout, tmp_path / "parts", stop_at_step=1, **settings)
    skipped, source = (
        load_exported_model(tmp_path / "parts/model"),
        load_exported_model(toy_model()),
    )
    assert all(a.equal(b) for a, b in zip(skipped.parameters(), source.parameters(), strict=True))
    assert_same_run(
        run_chapter(layout, tmp_path / "parts", **settings).metrics, uninterrupted, tolerance=0
    )


FLIP_COUNT = 8 if ALL_CHAPTERS else 2  # For each file
PRINT_STATE = """
optimizers = []
def build_optimizer(model, args, build_optimizer=build_optimizer):
    optimizers.append(build_optimizer(model, args))
    return optimizers[0]
def export_model(model, job):
    tensors = [*model.parameters(), *(t for s in optimizers[0].state.values() for t in s.values())]
    checksums = [zlib.crc32(t.detach().numpy().tobytes()) for t in tensors]
    print("state:", checksums, job.args, job.progress)
"""


def test_flipped_bit_never_loads_as_another_value(toy_model, out):
    """The finished run only loads its checkpoint, and the edit prints all that was loaded."""
    run_chapter(SINGLE, out, model=toy_model(num_hidden_layers=1), max_steps=1)
    edit = append_code(PRINT_STATE)
    settings = dict.fromkeys(TOY) | {"edit": edit}
    expected = run_chapter(SINGLE, out, **settings).output.partition("state:")[2]
    generator, refused_count = random.Random(0), 0
    for name in ["__0_0.distcp", ".metadata", "run.json"] * FLIP_COUNT:
        path = out / "checkpoints/step-000001" / name
        corrupted = bytearray(original := path.read_bytes())
        corrupted[generator.randrange(len(original))] ^= 1 << generator.randrange(8)
        path.write_bytes(corrupted)
        if (job := start_chapter(SINGLE, out, **settings)).wait():
            refused_count += "step-000001" in job.get_error_message()
        else:
            assert job.output.partition("state:")[2] == expected
        path.write_bytes(original)
    assert expected and refused_count >= 2.5 * FLIP_COUNT


def test_checkpoint_metadata_cannot_run_code(chapter_01, tmp_path, out):
    checkpoint = shutil.copytree(chapter_01().out, out) / "checkpoints/step-000006"
    metadata = b"cos\nmkdir\n(V%s\ntR." % bytes(marker := tmp_path / "ran")
    (checkpoint / ".metadata").write_bytes(metadata)
    record = json.loads((checkpoint / "run.json").read_text())
    content = metadata + json.dumps([record["identity"], record["settings"]]).encode()
    (checkpoint / "run.json").write_text(json.dumps(record | {"checksum": zlib.crc32(content)}))
    assert "refers to os.mkdir" in get_error_message(SINGLE, out)
    assert not marker.exists()


def resume_fixture(layout, out, directory, **settings):
    """Start with no flag but --out, in the directory that has the run's model and data."""
    return start_chapter(layout, out, directory=directory, **dict.fromkeys(TOY) | settings)


def read_expected_metrics(directory, name):
    return [json.loads(line) for line in (directory / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("layout", [SINGLE, CHAPTERS[6]], ids=str)
@pytest.mark.parametrize("name", ["text-run", "prepared-run", "cohere-run"])
def test_run_of_format_2_resumes_as_the_same_run(name, layout, out):
    directory = FIXTURES / "format-2"
    shutil.copytree(directory / name, out)
    # The run must also keep its rules through a checkpoint of the current format.
    if layout == SINGLE:
        resume_fixture(layout, out, directory, stop_at_step=7).wait_for_success()
    job = resume_fixture(layout, out, directory).wait_for_success()
    assert_same_run(job.metrics, read_expected_metrics(directory, name))


@pytest.mark.parametrize(
    "name",
    [
        "format-1/text-run",
        "format-2/directory-run",
        "format-2/qwen3_5-run",
        *include_if_all("format-1/prepared-run"),
    ],
)
def test_older_run_is_refused_with_an_upgrade_command_that_works(name, tmp_path):
    directory = shutil.copytree((FIXTURES / name).parent, tmp_path / "old runs")
    out = directory / Path(name).name
    message = resume_fixture(SINGLE, out, directory).get_error_message()
    words = shlex.split(message.rpartition(": ladder ")[2])
    assert words[0] == "upgrade", message
    start_ladder(*words, directory=directory).wait_for_success()
    job = resume_fixture(SINGLE, out, directory).wait_for_success()
    assert_same_run(job.metrics, read_expected_metrics(directory, out.name))
