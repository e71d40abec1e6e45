"""Chapter 03's launchers on two hosts, with real sshd and Slurm."""

import json
import re
import time
from contextlib import ExitStack

import pytest
from support.cluster import format_nvidia_smi, start_cluster, wait_until
from support.faults import inject_fault, run_in_step, slow_down_steps
from support.harness import (
    CHAPTERS,
    ROOT,
    TOY,
    assert_same_run,
    format_flags,
    include_if_all,
    only_if_all,
    run_chapter,
)

from llm_ladder.formats.metrics import read_metrics

pytestmark = pytest.mark.cluster
CHAPTER_03 = ROOT / CHAPTERS[2].chapter
CHECK_ENV = {"SCRIPT": str(CHAPTER_03 / "check_cluster.py"), "RANKS": "1", "RESTARTS": "0"}
LONG_RUN = {
    "max_steps": 30,
    "lr": 1e-4,
}  # At a high learning rate, so many steps would amplify rounding.


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def hosts(shared_directory):
    with ExitStack() as cleanup:
        yield start_cluster(shared_directory, cleanup)


@pytest.fixture(scope="module")
def expected_metrics(tmp_path_factory):
    return run_chapter(CHAPTERS[2], tmp_path_factory.mktemp("expected"), **LONG_RUN).metrics


@pytest.fixture
def out(tmp_path):
    return tmp_path / 'it\'s a "run" $HOME; *'


def create_flags(out, **settings):
    return format_flags(TOY | LONG_RUN | {"out": out} | settings)


def is_stopped_and_saved(out, signal):
    """Return whether the job's last step is saved, and logged as the one it stopped after."""
    step = read_metrics(out)[-1]["step"]
    is_logged = f"stopped after step {step} by {signal}" in (out / "train.log").read_text()
    return is_logged and (out / f"checkpoints/step-{step:06d}").is_dir()


def start_on_each_host(hosts, out, directory, arguments, **env):
    env = {"NODES": "2", "HEAD": "node1", "RANKS": "1", "RESTARTS": "0"} | env
    return [
        host.start([CHAPTER_03 / "launch.sh", *arguments], out, directory, env) for host in hosts
    ]


@only_if_all
def test_elastic_job_continues_without_a_failed_node(
    hosts, shared_directory, expected_metrics, tmp_path, out
):
    """Each host also has a cache of its own, which it fills once."""
    env = inject_fault(slow_down_steps(gate := tmp_path / "gate", 1)) | {
        "HF_HOME": str(shared_directory / "local/cache")
    }
    env |= {"NODES": "1:2", "RESTARTS": "3"}
    env |= {"PET_RDZV_CONF": "last_call_timeout=5,keep_alive_interval=1"}
    first, second = start_on_each_host(hosts, out, tmp_path, create_flags(out, save_every=3), **env)
    first.wait_until(lambda: "on 2 cpu ranks" in first.output and first.checkpoints)
    second.kill()
    gate.unlink()
    assert_same_run(first.wait_for_success().metrics, expected_metrics)
    assert re.search(r"on 1 cpu ranks.*at step [1-9]", first.output, re.S)
    for host in hosts:
        assert (
            host.run("find", shared_directory / "local/cache", "-name", "*.arrow").count("\n") == 1
        )


# gloo notices a dead peer at once, but NCCL does not. So rank 0 sleeps, as if in a collective.
BLOCK = "print('blocked', flush=True); time.sleep(3600)"


def test_job_restarts_after_a_crash_while_another_rank_is_blocked(
    hosts, expected_metrics, tmp_path, out
):
    prelude = slow_down_steps(tmp_path / "slow", 0.5) + run_in_step(0, BLOCK, tmp_path / "gate")
    env = inject_fault(prelude) | {"GRACE": "3600", "RESTARTS": "3"}
    first, second = start_on_each_host(hosts, out, tmp_path, create_flags(out, save_every=3), **env)
    first.wait_until(lambda: first.checkpoints)
    (tmp_path / "gate").touch()
    first.wait_until(lambda: "blocked" in first.output)
    (tmp_path / "gate").unlink()
    (tmp_path / "slow").unlink()
    hosts[1].run("bash", "-c", f"kill -KILL {first.get_pid(1)}")
    wait_until(lambda: re.search(r"at step [1-9].*\bstep \d+  loss", first.output, re.S), 120)
    assert_same_run(first.wait_for_success().metrics, expected_metrics, tolerance=0)
    assert "rank 1 on node2 exited with status -9" in second.wait_for_success().output


def test_run_rejects_an_output_directory_that_is_not_shared(hosts, shared_directory, tmp_path):
    out = shared_directory / "local/run"
    first, second = start_on_each_host(hosts, out, tmp_path, create_flags(out))
    assert "rank 1 on node2" in first.get_error_message() and second.wait() != 0


@only_if_all
def test_run_resumes_after_a_full_disk(hosts, expected_metrics, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    hosts[0].run("mount", "-t", "tmpfs", "-o", "size=5m", "tmpfs", disk)  # under two checkpoints
    command = [CHAPTER_03 / "launch.sh", *create_flags(disk, save_every=3, keep=1)]
    message = hosts[0].start(command, disk, tmp_path, {}).get_error_message()
    assert "no space left on" in message.lower()
    assert hosts[0].run("ls", disk / "checkpoints") == "step-000003\n"
    hosts[0].run("mount", "-o", "remount,size=50m", disk)
    job = (
        hosts[0]
        .start([CHAPTER_03 / "launch.sh", *create_flags(disk)], tmp_path, tmp_path, {})
        .wait_for_success()
    )
    hosts[0].run("cp", disk / "metrics.jsonl", tmp_path)
    assert "at step 3 of" in job.output
    assert_same_run(job.metrics, expected_metrics, tolerance=0)


@pytest.fixture
def run_ssh_launcher(hosts, shared_directory, tmp_path):
    (tmp_path / "my hosts").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n node1 # head\r\nnode2")

    def run_launcher(action, *arguments, check=True, **env):
        env = {"SSH": f"ssh -F {shared_directory}/ssh.conf", "RANKS": "1"} | env
        arguments = CHAPTER_03 / "launch_ssh.sh", action, "my hosts", *arguments
        return hosts[0].run(*arguments, directory=tmp_path, env=env, check=check)

    return run_launcher


def run_watch(hosts, shared_directory, run_directory, *arguments):
    env = {"SSH": f"ssh -F {shared_directory}/ssh.conf"}
    return hosts[0].run("ladder", "watch", run_directory, "--once", *arguments, env=env)


def test_watch_queries_each_node_over_ssh(hosts, shared_directory, tmp_path):
    (tmp_path / "train.log").touch()
    (tmp_path / "my hosts").write_bytes(b"\xef\xbb\xbf# ours\r\n node1 # head\r\nroot@node2\nnode3")
    healthy_gpus = "0, 99, 70000, 650.5, 61\n1, 98, 70000, 640.0, 63"
    install = 'mkdir local/bin; printf %s "$0" >local/bin/nvidia-smi; chmod +x local/bin/*'
    for host, output in zip(hosts, [healthy_gpus, healthy_gpus.replace("63", "88")], strict=True):
        host.run("bash", "-ec", install, format_nvidia_smi(output), directory=shared_directory)
    view = run_watch(hosts, shared_directory, tmp_path, "--hosts", tmp_path / "my hosts")
    assert re.search(r"^  node1 +2 +98-99% +73 GB +640-650 W +61-63 C$", view, re.M)
    assert "! root@node2: GPU 1: temperature 88 C, against 61 C" in view
    assert "! node3: ssh: Could not resolve hostname node3" in view


def test_ssh_starts_stops_and_follows_a_job(
    run_ssh_launcher, hosts, shared_directory, expected_metrics, tmp_path, out
):
    run_ssh_launcher(
        "start", *create_flags(out), **inject_fault(slow_down_steps(gate := tmp_path / "gate", 2))
    )
    assert "is running" in run_ssh_launcher("start", *create_flags(out), check=False)
    wait_until((out / "metrics.jsonl").exists)
    wait_until(lambda: (out / "metrics.jsonl").stat().st_size)
    assert re.search(
        r"training\nstep +\d+ of 30.*tokens/s", run_watch(hosts, shared_directory, out), re.S
    )
    run_ssh_launcher("stop")
    assert "by SIGTERM" in run_watch(hosts, shared_directory, out)
    assert [host.list_python_processes() for host in hosts] == [[], []]
    (checkpoint,) = (out / "checkpoints").iterdir()
    assert is_stopped_and_saved(out, "SIGTERM") and len(list(checkpoint.glob("*.distcp"))) == 2
    gate.unlink()
    run_ssh_launcher("start", *create_flags(out))
    output = run_ssh_launcher("logs")
    assert re.search(r"^node1: .*by SIGTERM.*^node1: .*wrote", output, re.S | re.M)
    assert_same_run(
        run_chapter(CHAPTERS[2], out, **LONG_RUN).metrics, expected_metrics, tolerance=0
    )


def test_ssh_forwards_the_variables_of_the_network_and_the_compiler(run_ssh_launcher, tmp_path):
    names = ["LD_LIBRARY_PATH", "FI_PROVIDER", "OFI_NCCL_PROTOCOL"]
    names += ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
    variables = {name: f"{tmp_path}/{name} $x" for name in names}
    script = tmp_path / "script.py"
    script.write_text("import json, os; json.dump(dict(os.environ), open(os.uname()[1], 'w'))")
    run_ssh_launcher("start", SCRIPT=str(script), UNRELATED="1", **variables)
    run_ssh_launcher("logs")
    for name in ("node1", "node2"):
        environment = json.loads((tmp_path / name).read_text())
        assert {name: environment.get(name) for name in names} == variables
        assert "UNRELATED" not in environment


@only_if_all
def test_check_cluster_over_ssh_names_each_problem(
    run_ssh_launcher, hosts, shared_directory, tmp_path
):
    """node2 has another transformers, slow matmuls and its own --out."""
    hosts[1].run("mkdir", package := shared_directory / "local/transformers-1.0.dist-info")
    hosts[1].run(
        "bash", "-c", "printf 'Name: transformers\\nVersion: 1.0' > METADATA", directory=package
    )
    slow = """
import socket, time, torch
if socket.gethostname() == "node2":
    torch.Tensor.__matmul__ = lambda a, b: time.sleep(0.2)
"""
    path = f"{inject_fault(slow)['PYTHONPATH']}:{shared_directory / 'local'}"
    run_ssh_launcher(
        "start", "--out", shared_directory / "local/runs", PYTHONPATH=path, **CHECK_ENV
    )
    output = run_ssh_launcher("logs")
    for problem in ("node2 has transformers 1.0", "node2 does not share", "rank 1 on node2 is"):
        assert f"PROBLEM: {problem}" in output
    assert "3 problem(s) found" in output


class SlurmJob:
    def __init__(self, host, directory, arguments, minutes, env):
        self.host, options = host, ["--parsable", "--nodes", 2, "--time", minutes]
        command = (
            "sbatch",
            *options,
            CHAPTER_03 / "launch.sbatch",
            CHAPTER_03 / "launch.sh",
            *arguments,
        )
        self.id = host.run(*command, directory=directory, env={"RANKS": "1"} | env).strip()
        self.log = directory / f"slurm-{self.id}.out"

    def get_field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.host.run("scontrol", "show", "job", self.id))[1]

    def wait_for_end(self):
        wait_until(lambda: self.get_field("JobState") in ("COMPLETED", "FAILED"))
        return self.get_field("JobState"), int(self.get_field("Restarts"))


def test_slurm_saves_before_the_limit_and_requeues(hosts, expected_metrics, tmp_path, out):
    gate = tmp_path / "gate"
    env = inject_fault(slow_down_steps(gate, 3))  # Slurm checks its time limits twice a minute.
    # With a limit of 5 minutes, the warning of launch.sbatch is due at once.
    job = SlurmJob(hosts[0], tmp_path, create_flags(out), 5, env | {"GRACE": "60"})
    wait_until(lambda: job.get_field("Restarts") == "1")
    gate.unlink()
    hosts[0].run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.wait_for_end() == ("COMPLETED", 1)
    assert re.search(
        r"stopped after step (\d+) by SIGUSR1.*at step \1 of", job.log.read_text(), re.S
    )
    assert_same_run(
        run_chapter(CHAPTERS[2], out, **LONG_RUN).metrics, expected_metrics, tolerance=0
    )
    assert "wrote" in job.log.read_text()


def test_slurm_preempts_pauses_and_cancels_without_losing_a_step(
    hosts, expected_metrics, tmp_path, out
):
    """The ways to stop a job that docs/clusters.md lists, one after another in one run."""
    env = inject_fault(slow_down_steps(tmp_path / "gate", 2))

    def wait_for_next_step():
        def count_steps():
            return (out / "metrics.jsonl").read_text().count("\n")

        wait_until((out / "metrics.jsonl").exists)
        initial_count = count_steps()
        wait_until(lambda: count_steps() > initial_count)

    job = SlurmJob(hosts[0], tmp_path, create_flags(out), 60, env)
    wait_for_next_step()
    urgent = "--partition", "urgent", "--nodes", 2, "--exclusive"
    hosts[0].run("srun", *urgent, "true")
    assert is_stopped_and_saved(out, "SIGTERM"), job.log.read_text()
    assert job.get_field("Restarts") == "1", job.log.read_text()

    wait_for_next_step()
    assert job.get_field("PreemptTime") == "None"  # or a later failure would be requeued too
    hosts[0].run("scancel", "--signal", "USR1", job.id)
    assert job.wait_for_end() == ("COMPLETED", 1)
    assert is_stopped_and_saved(out, "SIGUSR1"), job.log.read_text()

    job = SlurmJob(hosts[0], tmp_path, create_flags(out), 60, env)
    wait_for_next_step()
    hosts[0].run("scancel", job.id)
    wait_until(lambda: job.get_field("JobState") == "CANCELLED")
    assert is_stopped_and_saved(out, "SIGTERM"), job.log.read_text()
    assert_same_run(
        run_chapter(CHAPTERS[2], out, **LONG_RUN).metrics, expected_metrics, tolerance=0
    )


def test_slurm_job_with_a_usage_error_prints_one_line_and_is_not_retried(hosts, tmp_path, out):
    job = SlurmJob(hosts[0], tmp_path, create_flags(out, data="missing.txt"), 60, {})
    assert job.wait_for_end() == ("FAILED", 0)
    # Slurm adds its own lines, and c10d warns because the test cluster has no reverse DNS.
    pattern = r"^srun: |slurmstepd|hostname of the client socket"
    lines = [line for line in job.log.read_text().splitlines() if not re.search(pattern, line)]
    assert lines == ["error: there is no file missing.txt."]


def test_slurm_rejects_a_time_limit_at_grace(hosts, tmp_path, out):
    job = SlurmJob(hosts[0], tmp_path, create_flags(out), 10, {"GRACE": "600"})
    assert job.wait_for_end() == ("FAILED", 0)
    assert re.fullmatch(r"error: the time limit is 600 s, .* --time.\n", job.log.read_text())
    assert not out.exists()


# Inductor starts its workers in step 1, and needs them again to compile the first evaluation. On a
# CPU it has no work for them, so this submits a task at both moments.
COMPILE_WORKERS = """
import os, time, torch
def run_on_worker():
    from torch._inductor.async_compile import AsyncCompile
    if os.environ["RANK"] == "0":
        return AsyncCompile.process_pool().submit(os.getpid).result(timeout=120)
def step(optimizer, real=torch.optim.AdamW.step):
    if os.environ["RANK"] == "0":
        print("compile worker", run_on_worker(), flush=True)
    while os.path.exists({gate!r}):
        time.sleep(0.1)
    return real(optimizer)
def evaluate(module, real=torch.nn.Module.eval):
    if not torch.is_grad_enabled():
        print("evaluating with worker", run_on_worker(), flush=True)
    return real(module)
torch.optim.AdamW.step = step
torch.nn.Module.eval = evaluate
"""


def test_slurm_pause_at_the_first_evaluation_spares_the_compile_workers(hosts, tmp_path, out):
    gate = tmp_path / "gate"
    gate.touch()
    env = inject_fault(COMPILE_WORKERS.format(gate=str(gate)))
    env |= {"TORCHINDUCTOR_COMPILE_THREADS": "2", "RESTARTS": "0"}
    job = SlurmJob(hosts[0], tmp_path, create_flags(out, eval_every=1), 60, env)
    wait_until(lambda: job.log.exists() and "compile worker" in job.log.read_text())
    hosts[0].run("scancel", "--signal", "USR1", job.id)
    time.sleep(2)  # scancel returns before the signal is delivered.
    gate.unlink()
    assert job.wait_for_end() == ("COMPLETED", 0), job.log.read_text()
    assert re.search(r"evaluating with worker \d", job.log.read_text())
    assert is_stopped_and_saved(out, "SIGUSR1")
    wait_until(lambda: not any(host.list_python_processes() for host in hosts), timeout=60)


@pytest.mark.parametrize("method", ["slurm", *include_if_all("ssh")])
def test_405b_launcher_checks_the_cluster_and_trains_another_model(
    method, hosts, shared_directory, chapter_01, toy_model, uneven, tmp_path, out
):
    settings = uneven | {"model": toy_model()}
    arguments = format_flags(TOY | settings | {"out": out, "tp": 1})
    (tmp_path / "hosts").write_text("node1\nnode2\n")
    env = {"NODES": "2", "RANKS": "1", "SSH": f"ssh -F {shared_directory}/ssh.conf"}

    def run_launcher(*arguments):
        launcher = ROOT / CHAPTERS[6].chapter / "launch_llama.sh"
        return hosts[0].run(launcher, "405b", *arguments, directory=tmp_path, env=env)

    if method == "slurm":
        job = run_launcher("slurm", *arguments).split()[-1]
        wait_until(lambda: not hosts[0].run("squeue", "--noheader", "--jobs", job))
        output = (tmp_path / f"slurm-{job}.out").read_text()
    else:
        run_launcher("ssh", "hosts", *arguments)
        output = run_launcher("logs", "hosts")
    checks = r"node2: the run needs.*2 of 2 ranks share.*a save of.*node2: \S+ TFLOP/s.*0 problem"
    assert re.search(f"{checks}.*rank 1 on node2.*wrote", output, re.S), output
    assert "exited with status" not in output
    assert_same_run(read_metrics(out), chapter_01(**settings).metrics)
    saved_settings = json.loads((out / "checkpoints/step-000006/run.json").read_text())["settings"]
    assert (
        saved_settings["cpu_offload"],
        saved_settings["recompute"],
        saved_settings["timeout"],
    ) == (True, True, 3600)
