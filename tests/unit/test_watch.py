"""`ladder watch`, and the curves of `ladder plot`. test_cluster.py also watches over ssh."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from support.cluster import format_nvidia_smi, install_nvidia_smi
from support.faults import slow_down_steps
from support.harness import CHAPTERS, only_if_all, read_files, start_chapter, start_ladder

from llm_ladder.monitoring import run_lock
from llm_ladder.monitoring.run_status import RunMonitor
from llm_ladder.monitoring.view import describe_state, format_run

TIMESTAMP = "01-04 12:00:00"
HEALTHY_GPUS = "0, 99, 70000, 650.5, 61\n1, 98, 70000, 640.0, 63"


def write_run(out, step_count, log="", age_s=0, step_s=2.0, start_step=0):
    """Write `step_count` of 100 steps of 1,000 tokens. The launch's first step takes 90 s."""
    out.mkdir(exist_ok=True)
    (out / "train.log").write_text(f"{TIMESTAMP} 9 rows; at step {start_step} of 100\n{log}")
    with (out / "metrics.jsonl").open("w") as file:
        for step in range(1, step_count + 1):
            seconds = 90 if step == start_step + 1 else step_s
            record = {"step": step, "loss": 10 / step, "step_s": seconds, "sample": "text"}
            record |= {"tokens_per_s": 1000 / seconds, "mfu": 0.4}
            if step == 2:
                record["eval_loss"] = 3.5
            print(json.dumps(record), file=file)
    for name in ("train.log", "metrics.jsonl"):
        os.utime(out / name, (time.time() - age_s,) * 2)


def append_metrics(out, *records):
    with (out / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def get_status(out):
    return RunMonitor(out).get_status()


def format_view(out):
    return "\n".join(format_run(out, get_status(out)))


@only_if_all
def test_watch_follows_a_real_run_through_a_pause_until_it_finishes(tmp_path, out):
    settings = {"max_steps": 40, "save_every": 2}
    job = start_chapter(CHAPTERS[2], out, prelude=slow_down_steps(tmp_path / "gate"), **settings)
    job.wait_until(lambda: "saved step" in job.output)
    watch = start_ladder("watch", out, "--interval", 0.1)
    pattern = r"training\nstep +\d+ of 40.*\nloss.*\nthroughput.*\ntime left.*\nlast save +step \d+"
    watch.wait_until(lambda: re.search(pattern, watch.output))
    os.kill(job.get_pid(0), signal.SIGUSR1)
    step = job.wait_for_success().metrics[-1]["step"]
    watch.wait_until(lambda: f"stopped after step {step} by SIGUSR1" in watch.output)
    job = start_chapter(CHAPTERS[2], out, **settings).wait_for_success()
    last_view = watch.wait_for_success().output.split("\n\n")[-1]
    assert "finished" in last_view
    assert "40 of 40 (100%)" in last_view
    assert "step 40," in last_view
    assert f"loss       {job.metrics[-1]['loss']:.4f}" in last_view


def test_watch_excludes_the_first_step_and_writes_nothing(out):
    write_run(out, step_count=10, start_step=4)
    for name in ("step-000004", "step-000008", "step-000009.old"):
        (out / "checkpoints" / name).mkdir(parents=True)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')
    before = read_files(out)
    output = start_ladder("watch", out, "--once").wait_for_success().output
    assert output.splitlines()[:5] == [
        f"{out}: training",
        "step       10 of 100 (10%)",
        "loss       1.0000, validation 3.5000 at step 2",
        "throughput 500 tokens/s, 2 s a step, MFU 40%",
        "time left  about 3 min 0 s",
    ]
    assert "last save  step 8," in output
    assert read_files(out) == before


def test_remaining_time_is_unknown_after_only_the_first_step(out):
    write_run(out, step_count=5, start_step=4)
    assert get_status(out).remaining_seconds is None


@pytest.mark.parametrize(
    ("settings", "is_stalled"),
    [
        ({"step_count": 10, "age_s": 400}, True),
        ({"step_count": 10, "age_s": 400, "step_s": 200}, False),
        ({"step_count": 10, "age_s": 100, "start_step": 10}, False),
        ({"step_count": 0, "age_s": 4000}, True),
        (
            {
                "step_count": 10,
                "age_s": 4000,
                "log": f"{TIMESTAMP} stopped after step 10 by SIGTERM\n",
            },
            False,
        ),
        ({"step_count": 10, "age_s": 4000, "log": f"{TIMESTAMP} wrote a run/model\n"}, False),
        (
            {
                "step_count": 10,
                "age_s": 4000,
                "log": f"{TIMESTAMP} a/model holds step 10 already\n",
            },
            False,
        ),
        (
            {"step_count": 10, "age_s": 400, "log": f"{TIMESTAMP} step 10  sample wrote a/model\n"},
            True,
        ),
    ],
)
def test_watch_reports_a_stall_only_for_unexplained_inactivity(settings, is_stalled, out):
    write_run(out, **settings)
    output = format_view(out)
    assert ("STALLED" in output, "WARNING" in output) == (is_stalled, is_stalled)


@pytest.mark.parametrize(
    ("log", "state"),
    [
        (["error: step 9 has loss nan"], "FAILED (step 9 has loss nan)"),
        (["error: a holds step 3 already", "saved step 8"], "FAILED (a holds step 3 already)"),
        (["interrupted. No step is saved yet."], "interrupted. No step is saved yet."),
        (["error: no space", "9 rows; at step 8 of 100"], "training"),
        (["error: another job is using --out", "step 10  loss 1"], "training"),
    ],
)
def test_watch_shows_a_failure_until_the_run_resumes(log, state, out):
    write_run(out, step_count=10, log="".join(f"{TIMESTAMP} {line}\n" for line in log))
    status = get_status(out)
    assert (describe_state(status), status.is_finished) == (state, False)
    assert (status.remaining_seconds is None) == (state != "training")


def test_watch_distinguishes_a_killed_job_from_a_hung_one(out):
    write_run(out, step_count=10, age_s=400)
    command = ["flock", "--no-fork", out / ".lock", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert re.search("STALLED.*is alive", format_view(out), re.S)
        write_run(out, step_count=11)
        monitor = RunMonitor(out)
        assert describe_state(monitor.get_status()) == "training"
        job.kill()
    assert describe_state(monitor.get_status()) == "NOT RUNNING"
    # A new monitor cannot rule out a hidden lock on another node, so the job must be overdue.
    assert describe_state(get_status(out)) == "training"
    write_run(out, step_count=11, age_s=400)
    assert re.search("NOT RUNNING.*killed", format_view(out), re.S)


def test_watch_does_not_show_a_refused_job_as_preparing(out):
    out.mkdir(exist_ok=True)
    with (out / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert describe_state(get_status(out)).startswith("preparing")
    assert describe_state(get_status(out)).startswith("not training")


def test_is_locked_detects_a_byte_range_lock_as_under_nfs(out):
    write_run(out, step_count=3)
    with (out / ".lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        probe = f"import runpy, pathlib; print(runpy.run_path({run_lock.__file__!r})"
        probe += f"['is_locked'](pathlib.Path({str(out)!r})))"
        assert subprocess.check_output(["python3", "-Sc", probe], text=True) == "True\n"


def test_monitor_never_acquires_the_lock(out):
    write_run(out, step_count=3)
    (out / ".lock").touch()

    def acquire_lock(*_):  # before and after every call that the monitor makes
        with (out / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    sys.setprofile(acquire_lock)
    try:
        lock_state = get_status(out).is_locked
    finally:
        sys.setprofile(None)
    assert lock_state is False


def test_monitor_rewinds_after_a_resume_from_an_earlier_step(out):
    write_run(out, step_count=10, age_s=400)
    monitor = RunMonitor(out)
    assert (monitor.get_status().step, monitor.get_status().is_stalled) == (10, True)
    write_run(out, step_count=4, start_step=4, age_s=400)  # as from a file server with a slow clock
    assert (monitor.get_status().step, monitor.get_status().is_stalled) == (4, False)


@pytest.fixture
def watch_nodes(tmp_path, out, monkeypatch):
    """A function from each host's nvidia-smi program to the node table, through a mock ssh."""

    def get_table(**programs):
        for host, program in programs.items():
            (tmp_path / host).write_text(program)
        (ssh := tmp_path / "my ssh").write_text(f'exec sh "{tmp_path}/$3"')
        write_run(out, step_count=3)
        monkeypatch.setenv("SSH", f"sh '{ssh}'")
        command = ["ladder", "watch", out, "--once", "--hosts", ",".join(programs)]
        return subprocess.check_output(command, text=True).split("\n\n")[1].splitlines()

    return get_table


def test_watch_marks_no_equal_nodes_and_tolerates_missing_metrics(watch_nodes):
    table = watch_nodes(
        a=format_nvidia_smi("Welcome!\n" + HEALTHY_GPUS),
        b=format_nvidia_smi(HEALTHY_GPUS.replace("650.5", "[N/A]")),
    )
    assert [line.split() for line in table[1:]] == [
        ["a", "2", "98-99%", "73", "GB", "640-650", "W", "61-63", "C"],
        ["b", "2", "98-99%", "73", "GB", "640", "W", "61-63", "C"],
    ]


@pytest.mark.parametrize(
    ("output", "exit_status", "description"),
    [
        (HEALTHY_GPUS.replace("98", "0"), 0, "GPU 1: utilization 0%, against 99%"),
        (HEALTHY_GPUS.replace("70000", "500"), 0, "GPU 0, 1: memory 1 GB, against 73 GB"),
        (HEALTHY_GPUS.replace("640.0", "300"), 0, "GPU 1: power 300 W, against 650 W"),
        (HEALTHY_GPUS.replace("63", "88"), 0, "GPU 1: temperature 88 C, against 61 C"),
        (HEALTHY_GPUS.splitlines()[0], 0, "1 GPUs, against 2"),
        ("GPU is \x1blost\n" + HEALTHY_GPUS, 15, r"GPU is \x1blost"),
    ],
)
def test_watch_marks_the_outlier_node(output, exit_status, description, watch_nodes):
    table = watch_nodes(a=format_nvidia_smi(HEALTHY_GPUS), b=format_nvidia_smi(output, exit_status))
    assert [line[:3] for line in table[1:3]] == ["  a", "! b"]
    assert table[3:] == [f"! b: {description}"]


def test_watch_queries_localhost_without_ssh(tmp_path, out):
    write_run(out, step_count=3)
    env = (
        os.environ
        | install_nvidia_smi(tmp_path, format_nvidia_smi(HEALTHY_GPUS))
        | {"SSH": "false"}
    )
    command = ["ladder", "watch", out, "--once", "--hosts", "localhost"]
    assert re.search(r"localhost +2 +98-99%", subprocess.check_output(command, env=env, text=True))


def test_watch_rejects_invalid_arguments(tmp_path, out):
    assert "there is no run in" in start_ladder("watch", tmp_path).get_error_message()
    write_run(out, step_count=3)
    for hosts in ("no/such file", "a,-v", " , "):
        assert "--hosts" in start_ladder("watch", out, f"--hosts={hosts}").get_error_message()


def test_watch_shows_null_losses_and_omits_skipped_steps_from_the_throughput(out):
    write_run(out, step_count=10)
    skipped_step = {"step": 11, "loss": None, "grad_norm": None, "eval_loss": None}
    append_metrics(out, skipped_step | {"step_s": 0.001, "tokens_per_s": 1e6})
    assert format_view(out).splitlines()[1:4] == [
        "step       11 of 100 (11%)",
        "loss       null, validation null at step 11",
        "throughput 500 tokens/s, 2 s a step, MFU 40%",
    ]


def test_watch_names_the_ranks_that_dumped_no_stack(out):
    def write_stack_file(rank, pid, text, age_s):
        path = out / "stuck" / f"rank {rank} on node-{rank} (pid {pid}).txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (time.time() - age_s,) * 2)

    write_run(out, step_count=10, age_s=400)
    write_stack_file(0, 20, "", age_s=500)
    write_stack_file(1, 11, "the stack of an earlier launch", age_s=900)
    write_stack_file(1, 21, "", age_s=500)
    write_stack_file(2, 22, "the stack of a slow step that has finished", age_s=450)
    assert "rank(s)" not in format_view(out)
    write_stack_file(0, 20, "a new stack", age_s=100)
    with (out / "train.log").open("a") as file:
        print(f"{TIMESTAMP} error: a collective timed out", file=file)
    assert format_view(out).splitlines()[-2:] == [
        f"The stacks of 1 rank(s) are in {out / 'stuck'}.",
        "No stack from 2 rank(s), which may be dead: "
        "rank 1 on node-1 (pid 21), rank 2 on node-2 (pid 22)",
    ]


def test_plot_skips_text_values_and_reports_null_mismatches(tmp_path, out):
    write_run(out, step_count=3)
    append_metrics(
        out,
        {"step": 4, "loss": 1, "eval_loss": "skipped"},
        {"step": 5, "loss": None},
        {"step": 6, "loss": float("nan")},
    )
    other = tmp_path / "other $run$ \x01"
    write_run(other, step_count=6)
    job = start_ladder("plot", out, other, "--out", tmp_path / "a.png").wait_for_success()
    assert f"{out}: loss null at step 6" in job.output
    assert "largest difference in loss: 1.5e+00, at step 4" in job.output
    assert "loss is null in only some runs at 2 step(s), first at 5" in job.output
    assert "largest difference in eval_loss: 0.0e+00, at step 2" in job.output


def test_plot_names_an_invalid_metrics_line(out):
    write_run(out, step_count=3)
    append_metrics(out, {"step": 4})
    assert "metrics.jsonl, line 4: invalid" in start_ladder("plot", out).get_error_message()
