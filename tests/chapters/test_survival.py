"""After kills, signals, hangs and disk errors, a job of chapter 03 or later resumes exactly."""

import os
import random
import re
import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest
from support.faults import inject_fault, run_in_step, slow_down_steps
from support.harness import (
    CHAPTERS,
    ROOT,
    TOY,
    Job,
    Layout,
    append_code,
    assert_same_run,
    format_flags,
    get_error_message,
    include_if_all,
    is_alive,
    only_if_all,
    read_files,
    run_chapter,
    sample_chapters_from,
    start_chapter,
)

MULTI_NODE = CHAPTERS[2]
LONG_RUN = {"max_steps": 20}
KILLS = int(os.environ.get("KILLS", 4))


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run_chapter(MULTI_NODE, tmp_path_factory.mktemp("uninterrupted"), **LONG_RUN).metrics


def test_kills_at_random_moments_lose_nothing(tmp_path, out):
    settings = {"max_steps": 8 * KILLS, "save_every": 1, "keep": 1}
    generator, kills_during_saves, newest = random.Random(0), 0, ""
    for _ in range(KILLS):
        job = start_chapter(MULTI_NODE, out, **settings)
        job.wait_until(lambda job=job: "saved step" in job.output)
        time.sleep(generator.uniform(0, 0.1))
        if generator.random() < 0.6:
            job.wait_until((out / ".writing").exists)
        job.kill()
        kills_during_saves += (out / ".writing").exists() or (out / ".deleting").exists()
        assert job.checkpoints[-1] > newest
        newest = job.checkpoints[-1]
    print(f"{kills_during_saves} of {KILLS} kills fell inside a save")
    expected = run_chapter(MULTI_NODE, tmp_path / "expected", **settings | {"save_every": 0})
    assert_same_run(run_chapter(MULTI_NODE, out, **settings).metrics, expected.metrics, tolerance=0)


@sample_chapters_from("03")
def test_signal_to_one_rank_saves_and_stops_all(layout, chapter_01, tmp_path, out):
    prelude = slow_down_steps(tmp_path / "gate")
    for rank, number, status in [
        (1, signal.SIGUSR1, 0),
        (0, signal.SIGTERM, 1),
        (1, signal.SIGINT, 1),
    ]:
        job = start_chapter(layout, out, prelude=prelude, **LONG_RUN)
        job.wait_until(lambda job=job: "  loss " in job.output)
        os.kill(job.get_pid(rank), number)
        assert job.wait() == status
        assert f"stopped after step {len(job.metrics)} by {number.name}" in job.output
        assert job.checkpoints[-1] == f"step-{len(job.metrics):06d}"
    assert_same_run(run_chapter(layout, out, **LONG_RUN).metrics, chapter_01(**LONG_RUN).metrics)


@pytest.mark.cold
def test_sigusr1_repeated_until_exit_is_still_a_pause(tmp_path, out):
    """As under launch.sbatch. Python drops its signal handlers well before its process ends."""
    job = start_chapter(
        MULTI_NODE, out, cold=True, env=inject_fault(slow_down_steps(tmp_path / "gate")), **LONG_RUN
    )
    job.wait_until(lambda: "  loss " in job.output)
    rank = psutil.Process(job.get_pid(1))
    with suppress(psutil.NoSuchProcess):
        job.wait_until(lambda: rank.send_signal(signal.SIGUSR1) or not is_alive(rank))
    assert job.wait() == 0, job.output
    assert "by SIGUSR1" in job.output


@pytest.mark.cold
def test_launcher_restarts_after_a_killed_rank_and_saves_on_sigterm(uninterrupted, tmp_path, out):
    command = [
        ROOT / MULTI_NODE.chapter / "launch.sh",
        *format_flags(TOY | LONG_RUN | {"out": out}),
    ]
    env = inject_fault(slow_down_steps(tmp_path / "gate")) | {"RESTARTS": "1"}
    job = Job([*command, "--save-every", 2], out, tmp_path, env)
    job.wait_until(lambda: "saved step" in job.output)
    os.kill(job.get_pid(1), signal.SIGKILL)
    job.wait_until(lambda: "  loss " in "".join(job.output.split(" at step ")[2:]))
    job.process.terminate()
    assert job.wait() != 0 and "by SIGTERM" in job.output
    assert job.checkpoints[-1] == f"step-{len(job.metrics):06d}"
    assert_same_run(run_chapter(MULTI_NODE, out, **LONG_RUN).metrics, uninterrupted, tolerance=0)


def wait_for_rank_0_to_exit(job):
    rank_0 = psutil.Process(job.get_pid(0))
    return job.wait_until(lambda: not is_alive(rank_0), seconds=60)


@only_if_all
def test_suspended_rank_has_the_only_empty_stack_file(uninterrupted, tmp_path, out):
    prelude = slow_down_steps(tmp_path / "gate")
    job = start_chapter(MULTI_NODE, out, prelude=prelude, timeout=5, save_every=2, **LONG_RUN)
    job.wait_until(lambda: "saved step" in job.output)
    os.kill(pid := job.get_pid(1), signal.SIGSTOP)
    wait_for_rank_0_to_exit(job).kill()
    is_empty = {file.stem: not file.read_text() for file in out.glob("stuck/rank*")}
    assert [name for name in is_empty if is_empty[name]] == [
        f"rank 1 on {socket.gethostname()} (pid {pid})"
    ]
    assert_same_run(run_chapter(MULTI_NODE, out, **LONG_RUN).metrics, uninterrupted, tolerance=0)


def test_hung_rank_dumps_its_stack(tmp_path, out):
    prelude = slow_down_steps(tmp_path / "gate") + run_in_step(
        1, "time.sleep(999)", tmp_path / "hang"
    )
    job = start_chapter(MULTI_NODE, out, prelude=prelude, timeout=5, **LONG_RUN)
    job.wait_until(lambda: job.metrics)
    (tmp_path / "hang").touch()
    wait_for_rank_0_to_exit(job)
    hung_ranks = [file.name for file in out.glob("stuck/*") if "injected_fault" in file.read_text()]
    assert len(hung_ranks) == 1 and hung_ranks[0].startswith("rank 1 on")
    assert all(file.read_text() for file in out.glob("stuck/rank*"))


@only_if_all
def test_preparation_may_outlast_the_timeout(out):
    prelude = """
import os, time, datasets
def from_generator_slowly(*args, real=datasets.Dataset.from_generator, **kwargs):
    time.sleep(6 * (os.environ["RANK"] == "0"))
    return real(*args, **kwargs)
datasets.Dataset.from_generator = from_generator_slowly
"""
    assert len(run_chapter(MULTI_NODE, out, prelude=prelude, timeout=4).metrics) == 6


BLOCK_SAVES = """
import os, time, torch.distributed.checkpoint as dcp
def write_data(*args, real=dcp.FileSystemWriter.write_data, **kwargs):
    while os.path.exists({gate!r}):
        time.sleep(0.01)
    return real(*args, **kwargs)
dcp.FileSystemWriter.write_data = write_data
"""


@pytest.mark.parametrize("layout", [MULTI_NODE, CHAPTERS[4], *include_if_all(CHAPTERS[5])], ids=str)
@only_if_all
def test_training_continues_while_a_save_is_written(layout, tmp_path, out):
    (gate := tmp_path / "gate").touch()
    job = start_chapter(layout, out, prelude=BLOCK_SAVES.format(gate=str(gate)), save_every=3)
    job.wait_until(lambda: len(job.metrics) == 6)
    assert job.checkpoints == []
    gate.unlink()
    expected = job.wait_for_success().metrics
    (out / "checkpoints/step-000006").rename(tmp_path / "away")
    assert_same_run(run_chapter(layout, out).metrics, expected, tolerance=0)  # From step 3's copy


@only_if_all
def test_reused_staging_memory_holds_the_later_step(tmp_path, out):
    expected = run_chapter(CHAPTERS[3], out, save_every=2).metrics
    (out / "checkpoints/step-000006").rename(tmp_path / "away")
    job = run_chapter(CHAPTERS[3], out)
    assert "at step 4 of" in job.output
    assert_same_run(job.metrics, expected, tolerance=0)


@only_if_all
def test_failed_write_is_reported_and_keeps_the_previous_checkpoint(uninterrupted, out):
    run_chapter(MULTI_NODE, out, stop_at_step=2, keep=1, **LONG_RUN)
    before = read_files(out / "checkpoints")
    prelude = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))"
    message = get_error_message(MULTI_NODE, out, prelude=prelude, save_every=4, keep=1, **LONG_RUN)
    assert "cannot save" in message and "File too large" in message
    assert read_files(out / "checkpoints") == before
    assert_same_run(run_chapter(MULTI_NODE, out, **LONG_RUN).metrics, uninterrupted, tolerance=0)


@only_if_all
def test_corrupt_checkpoint_never_deletes_the_previous_one(uninterrupted, tmp_path, out):
    run_chapter(MULTI_NODE, out, stop_at_step=4, save_every=2, **LONG_RUN)
    older, newest = sorted(out.glob("checkpoints/*"))
    before = read_files(older)
    for name, size in [
        ("__1_0.distcp", -9),
        ("__0_0.distcp", 0),
        (".metadata", 0),
        ("run.json", 9),
    ]:
        expected = (newest / name).read_bytes()
        (newest / name).write_bytes(expected[:size]) if size else (newest / name).unlink()
        assert "step-000004 is corrupt" in get_error_message(MULTI_NODE, out, keep=1, **LONG_RUN)
        (newest / name).write_bytes(expected)
    assert read_files(older) == before
    newest.rename(tmp_path / "away")
    assert_same_run(run_chapter(MULTI_NODE, out, **LONG_RUN).metrics, uninterrupted, tolerance=0)


@pytest.mark.cold
@only_if_all
def test_crash_is_named_in_torchruns_summary(out):
    env = inject_fault(run_in_step(1, "raise KeyError('injected')", out / "train.log"))
    job = start_chapter(MULTI_NODE, out, cold=True, env=env)
    assert job.wait() != 0
    root_cause = job.output.partition("Root Cause")[2]
    assert "rank      : 1" in root_cause and "KeyError: 'injected'" in root_cause, job.output


def start_two_agents(directories, **settings):
    """Two torchruns on loopback, each in its own working directory, like two nodes."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    rendezvous = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port]
    script = [ROOT / MULTI_NODE.chapter / "train_llm.py", *format_flags(TOY | settings)]
    return [
        Job(
            ["torchrun", *rendezvous, "--node-rank", node, *script],
            settings["out"],
            directory,
            cold=False,
        )
        for node, directory in enumerate(directories)
    ]


@only_if_all
def test_two_agents_must_share_the_run_directory_and_the_data(uninterrupted, tmp_path, out):
    directories = [tmp_path / "a", tmp_path / "b"]
    for directory in directories:
        directory.mkdir()
        (directory / "text.txt").write_text(f"the text of {directory.name} " * 200)
    for settings, cause in [
        ({"out": "run"}, "--out"),
        ({"out": out, "data": "text.txt"}, "--data"),
    ]:
        first, second = start_two_agents(directories, **settings)
        assert (
            f"rank 1 on {socket.gethostname()}" in first.get_error_message()
            and cause in first.get_error_message()
        )
        assert second.wait() != 0
    first, second = start_two_agents(directories, out=out, **LONG_RUN)
    second.wait_for_success()
    assert_same_run(first.wait_for_success().metrics, uninterrupted, tolerance=0)


REPORT_STAGING = """
from torch.distributed.checkpoint.staging import StateDictStager
def stage(*args, stage=StateDictStager.stage, **kwargs):
    print("staged a copy", flush=True)
    return stage(*args, **kwargs)
StateDictStager.stage = stage
"""


def test_last_save_stages_no_copy_of_the_state(tmp_path, out):
    prelude = REPORT_STAGING + slow_down_steps(tmp_path / "gate")
    job = start_chapter(CHAPTERS[3], out, prelude=prelude, **LONG_RUN)
    job.wait_until(lambda: job.metrics)
    os.kill(job.get_pid(1), signal.SIGUSR1)
    assert job.wait_for_success().checkpoints and "staged a copy" not in job.output
    last_step = len(job.metrics) + 2
    job = run_chapter(
        CHAPTERS[3], out, prelude=REPORT_STAGING, save_every=1, stop_at_step=last_step, **LONG_RUN
    )
    assert job.output.count("saved step") == 2
    assert job.output.count("staged a copy") == 2  # One of the two saves, on both ranks


# On a GPU, Inductor compiles kernels in this pool, also for the first evaluation. A CPU run has no
# such kernels, so the edit submits a task from each loss computation.
USE_COMPILE_WORKERS = """
def token_loss(logits, targets, token_loss=token_loss):
    from torch._inductor.async_compile import AsyncCompile
    torch._inductor.config.compile_threads = 2
    print("compile worker", AsyncCompile.process_pool().submit(os.getpid).result(), flush=True)
    while os.path.exists("gate"):
        time.sleep(0.01)
    return token_loss(logits, targets)
"""


def test_pause_signal_to_all_processes_spares_the_compile_workers(tmp_path, out):
    (tmp_path / "gate").touch()
    prelude = "import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN)"  # As launchers do
    settings = {"edit": append_code(USE_COMPILE_WORKERS), "prelude": prelude, "eval_every": 1}
    job = start_chapter(Layout(MULTI_NODE.chapter, 1), out, directory=tmp_path, **settings)
    job.wait_until(lambda: re.search(r"compile worker \d+\n", job.output))
    processes = job.list_process_tree()
    assert int(re.search(r"compile worker (\d+)", job.output)[1]) in [p.pid for p in processes]
    for process in processes:
        process.send_signal(signal.SIGUSR1)
    (tmp_path / "gate").unlink()
    assert job.wait_for_success().checkpoints == ["step-000001"]
    assert "eval_loss" in job.metrics[0] and "by SIGUSR1" in job.output
