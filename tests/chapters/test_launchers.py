"""The launchers on one node. test_readmes.py and test_cluster.py train through them."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest
from support.cluster import wait_until
from support.fake_gpus import ALL_GPUS_VISIBLE, fake_driver, fake_torch
from support.faults import inject_fault, slow_down_steps
from support.harness import (
    CHAPTERS,
    ROOT,
    TOY,
    Job,
    format_flags,
    include_if_all,
    is_alive,
    only_if_all,
    run_chapter,
)

from llm_ladder.formats.metrics import read_metrics

DIRECTORIES = [ROOT / layout.chapter for layout in CHAPTERS]
CHAPTER_01, CHAPTER_02, CHAPTER_03, *_, CHAPTER_07 = DIRECTORIES

RECORD_RANK = """
import json, os, sys
names = "MALLOC_MMAP_MAX_ GLIBC_TUNABLES MASTER_ADDR GLOO_SOCKET_IFNAME BOUND_CORES".split()
record = {name: os.environ.get(name) for name in names}
record |= {"flags": sys.argv[1:], "is_forked": "torch" in sys.modules}
with open(f"rank {os.environ.get('RANK', 0)}", "w") as file:
    json.dump(record, file)
"""
# Like a rank that waits in a collective, this one does not respond to signals.
BLOCK_RANK = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
print("blocked", flush=True)
time.sleep(999)
"""


def fake_gpus(count, extra_code="", status=0, **options):
    """Return the launcher's environment. Its ranks and its count of GPUs do not import torch."""
    code = fake_torch(count, **options) + extra_code
    condition = "'RANK' not in os.environ and '--count-gpus' not in sys.orig_argv"
    prelude = f"{fake_driver(count, status)}\nimport os, sys\nif {condition}: exec({code!r})"
    return inject_fault(prelude) | ALL_GPUS_VISIBLE


def write_script(directory, source):
    """Return the environment in which launch.sh runs `source`."""
    (directory / "script.py").write_text(source)
    return {"SCRIPT": str(directory / "script.py")}


def launch_copy(chapter, directory, flags=(), env=None):
    """Return the job and each rank's record. The copy's path has a space in it."""
    copy = shutil.copytree(chapter, directory / "my project")
    (copy / "train_llm.py").write_text(RECORD_RANK)
    job = Job([copy / "launch.sh", *flags], directory, directory, env).wait_for_success()
    return job, [json.loads(path.read_text()) for path in sorted(directory.glob("rank *"))]


# ---- Start-up


@pytest.mark.parametrize(
    ("name", "first_index"), [("launch.py", 0), ("launch_ranks.py", 1), ("launch.sh", 2)]
)
def test_chapters_have_identical_copies(name, first_index):
    assert len({(directory / name).read_text() for directory in DIRECTORIES[first_index:]}) == 1


@pytest.mark.parametrize("layout", CHAPTERS[:3], ids=str)
def test_cpu_ranks_get_unchanged_flags_malloc_settings_and_loopback(layout, tmp_path):
    flags = ["--out", 'it\'s a "run" $HOME *', "--data", "", "--cpu-offload"]
    job, ranks = launch_copy(ROOT / layout.chapter, tmp_path, flags)
    assert [rank["flags"] for rank in ranks] == [flags] * max(layout.ranks, 1)
    assert job.output == ""
    for rank in ranks:
        assert rank["MALLOC_MMAP_MAX_"] == "0" and "tcache_count=0" in rank["GLIBC_TUNABLES"]
        if layout.ranks:
            assert rank["MASTER_ADDR"] == "127.0.0.1"
            assert rank["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")
            assert rank["is_forked"] == (sys.platform == "linux")


@pytest.mark.cold
@pytest.mark.parametrize(("chapter", "rank_count"), [(CHAPTER_01, 1), (CHAPTER_02, 3)])
def test_gpu_ranks_keep_the_default_allocator_and_are_not_forked(chapter, rank_count, tmp_path):
    _, ranks = launch_copy(chapter, tmp_path, env=fake_gpus(3))
    settings = [(rank["MALLOC_MMAP_MAX_"], rank["GLIBC_TUNABLES"]) for rank in ranks]
    assert settings == [(None, None)] * rank_count
    assert chapter == CHAPTER_01 or not any(rank["is_forked"] for rank in ranks)


@pytest.mark.parametrize("chapter", [CHAPTER_01, CHAPTER_07, *include_if_all(*DIRECTORIES[1:6])])
def test_help_equals_the_scripts_and_imports_no_library(chapter, tmp_path):
    env = inject_fault("import sys; sys.modules['torch'] = sys.modules['datasets'] = None")
    job = Job([chapter / "launch.sh", "--seed", 1, "--help"], tmp_path, tmp_path, env)
    script = Job(["python3", chapter / "train_llm.py", "--help"], tmp_path, tmp_path, cold=False)
    words = job.wait_for_success().output.partition("[-h]")[2].split()
    assert "--seq-len" in words
    assert words == script.wait_for_success().output.partition("[-h]")[2].split()


@pytest.mark.parametrize("env", [{"RANKS": "0"}, {"RANKS": "two"}, {"GRACE": "5m"}], ids=str)
def test_launcher_rejects_an_invalid_variable(env, tmp_path):
    message = Job([CHAPTER_03 / "launch.sh"], tmp_path, tmp_path, env).get_error_message()
    assert message.startswith(f"error: {min(env)} is")


# GPU 0 is on a NUMA node with core 5, and GPU 1 has no entry in sysfs.
NUMA_TOPOLOGY = """
import torch.numa.binding
def get_cores(numa_options, **index):
    if list(index.values()) == [1]:
        raise FileNotFoundError("numa_node")
    assert numa_options.affinity_mode == "node"
    return {5}
torch.numa.binding._get_logical_cpus_to_bind_to = get_cores
"""


@pytest.mark.cold
def test_offloading_ranks_are_bound_to_numa_nodes_where_possible(tmp_path):
    numactl = tmp_path / "numactl"
    numactl.write_text('#!/bin/sh\nexport BOUND_CORES="$1"; shift; exec "$@"')
    numactl.chmod(0o755)
    env = fake_gpus(2, NUMA_TOPOLOGY) | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    job, ranks = launch_copy(CHAPTER_07, tmp_path, ["--cpu-offload"], env)
    assert [rank["BOUND_CORES"] for rank in ranks] == ["--physcpubind=5", None]
    assert re.fullmatch(r"warning: a rank on \S+ is not bound to a NUMA node: .*\n", job.output)


# ---- GPUs that torch cannot use

FAILING_INIT = """
def fail():
    raise {error}
torch.cuda.init = fail
"""
OLD_DRIVER = FAILING_INIT.format(
    error="RuntimeError('The driver is too old (found version 12040)')"
)
CPU_BUILD = FAILING_INIT.format(error="AssertionError('Torch not compiled with CUDA enabled')")
MISMATCH = FAILING_INIT.format(error="RuntimeError('Error 803: unsupported display driver')")


@pytest.mark.cold
@pytest.mark.parametrize(
    ("chapter", "options", "expected"),
    [
        (CHAPTER_03, {"count": 8, "extra_code": OLD_DRIVER}, r"too old.*12040.*cu126"),
        (CHAPTER_01, {"count": 1, "extra_code": CPU_BUILD}, r"not compiled with CUDA.*on the CPU"),
        (CHAPTER_01, {"count": 0, "extra_code": MISMATCH, "status": 803}, r"Error 803"),
        (
            CHAPTER_01,
            {"count": 1, "capability": (7, 0), "name": "V100"},
            r"no kernels for the V100",
        ),
    ],
    ids=["old driver", "CPU build", "broken driver", "old GPU"],
)
def test_launcher_rejects_a_gpu_that_torch_cannot_use(chapter, options, expected, tmp_path, out):
    job = Job([chapter / "launch.sh", "--out", out], out, tmp_path, fake_gpus(**options))
    assert re.search(expected, job.get_error_message())
    assert len(job.output.splitlines()) == 1 and not out.exists()


# ---- Failures


def test_crash_is_restarted_and_its_summary_names_the_rank_and_host(tmp_path):
    env = write_script(tmp_path, "import os; os._exit(7 * int(os.environ['RANK']))")
    job = Job([CHAPTER_03 / "launch.sh"], tmp_path, tmp_path, env | {"RESTARTS": "1"})
    assert job.wait() == 1
    assert job.output.count(f"rank 1 on {os.uname().nodename} exited with status 7") == 2
    assert re.search(r"Root Cause.*host +: \S+\s+rank +: 1 .*exitcode +: 7", job.output, re.S)


@pytest.mark.cold
def test_usage_error_is_the_only_output_and_is_not_retried(tmp_path, out):
    command = [CHAPTER_03 / "launch.sh", "--out", out, "--data", "missing.txt"]
    job = Job(command, out, tmp_path, {"RESTARTS": "3"})
    assert job.wait() == 1
    assert job.output == "error: there is no file missing.txt.\n"


@only_if_all
@pytest.mark.cold
def test_crash_restarts_a_blocked_rank_of_the_same_node_despite_a_long_grace(tmp_path):
    source = f"""
import os, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    if os.environ["RANK"] == "0":
        exec({BLOCK_RANK!r})
    time.sleep(1)
    os._exit(1)
"""
    env = write_script(tmp_path, source) | {"GRACE": "3600", "RESTARTS": "1"}
    job = Job([CHAPTER_03 / "launch.sh"], tmp_path, tmp_path, env)
    wait_until(lambda: not job.process.is_alive(), timeout=120)
    assert "blocked" in job.wait_for_success().output


@pytest.mark.cold
@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
@pytest.mark.parametrize("gpu_count", [0, 2], ids=["forked", "executed"])
def test_sigkill_of_the_launcher_ends_its_ranks(gpu_count, tmp_path):
    env = write_script(tmp_path, BLOCK_RANK) | (fake_gpus(gpu_count) if gpu_count else {})
    job = Job([CHAPTER_03 / "launch.sh"], tmp_path, tmp_path, env)
    job.wait_until(lambda: job.output.count("blocked") == 2)
    launcher, *ranks = job.list_process_tree()
    try:
        launcher.kill()
        wait_until(lambda: not any(map(is_alive, ranks)), timeout=30)
    finally:
        for rank in filter(is_alive, ranks):
            rank.kill()


@pytest.mark.cold
def test_repeated_sigterm_waits_for_grace_and_then_kills_the_ranks(tmp_path):
    source = BLOCK_RANK.replace(
        "time.sleep(999)",
        "signal.sigwait([signal.SIGTERM]); print('saving'); time.sleep(1); print('saved')\n"
        "time.sleep(999)",
    )
    env = write_script(tmp_path, source) | {"RANKS": "1", "GRACE": "5"}
    job = Job([CHAPTER_03 / "launch.sh"], tmp_path, tmp_path, env)
    job.wait_until(lambda: "blocked" in job.output)
    os.kill(job.process.pid, signal.SIGTERM)
    job.wait_until(lambda: "saving" in job.output)
    while job.process.is_alive():
        os.kill(job.process.pid, signal.SIGTERM)
        job.process.join(0.05)
    assert job.wait() == 143 and "saved" in job.output


def test_restart_keeps_the_dumps_of_a_hang(out):
    (out / "stuck").mkdir(parents=True)
    (out / "stuck/nccl-trace-1").write_text("a dump")
    run_chapter(CHAPTERS[2], out, max_steps=1)
    assert [path.read_text() for path in out.glob("stuck-*/*")] == ["a dump"]
    assert not (out / "stuck/nccl-trace-1").exists()


# ---- Ctrl-C


class Terminal:
    """Runs a launcher as the foreground job of a pseudo-terminal."""

    def __init__(self, chapter, out, env):
        self.descriptor, device = pty.openpty()
        self.output = ""
        command = [chapter / "launch.sh", *format_flags(TOY | {"out": out, "max_steps": 500})]
        log_in = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
        self.process = psutil.Popen(
            [sys.executable, "-c", log_in, *command], stdin=device, env=os.environ | env
        )
        os.close(device)
        self.reader = threading.Thread(target=self.read_output)
        self.reader.start()

    def read_output(self):
        with suppress(OSError):  # Linux raises this when the other side has closed.
            while text := os.read(self.descriptor, 4096):
                self.output += text.decode(errors="replace")

    def wait_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output

    def press_ctrl_c(self):
        os.write(self.descriptor, b"\x03")

    def wait(self):
        status = self.process.wait(240)
        self.reader.join(240)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                process.kill()
        self.wait()
        os.close(self.descriptor)


def has_trained(out):
    return (out / "metrics.jsonl").exists() and (out / "metrics.jsonl").stat().st_size > 0


@pytest.mark.cold
@pytest.mark.parametrize("chapter", [CHAPTER_02, CHAPTER_03], ids=["02", "03"])
def test_ctrl_c_exits_without_a_traceback(chapter, tmp_path, out):
    with Terminal(chapter, out, inject_fault(slow_down_steps(tmp_path / "gate"))) as terminal:
        terminal.wait_until(lambda: has_trained(out))
        terminal.press_ctrl_c()
        assert terminal.wait() == 130, terminal.output
    assert "Traceback" not in terminal.output, terminal.output
    if chapter == CHAPTER_03:
        step = read_metrics(out)[-1]["step"]
        assert f"stopped after step {step} by SIGINT" in terminal.output
        assert (out / f"checkpoints/step-{step:06d}").is_dir()


def test_second_ctrl_c_kills_blocked_ranks(tmp_path, out):
    env = write_script(tmp_path, BLOCK_RANK) | {"GRACE": "999"}
    with Terminal(CHAPTER_03, out, env) as terminal:
        terminal.wait_until(lambda: terminal.output.count("blocked") == 2)
        ranks = terminal.process.children()
        terminal.press_ctrl_c()
        terminal.wait_until(lambda: "Ctrl-C again" in terminal.output)
        assert [is_alive(rank) for rank in ranks] == [True, True]
        terminal.press_ctrl_c()
        assert terminal.wait() == 130 and "Traceback" not in terminal.output
        assert not any(map(is_alive, ranks))


# ---- launch_llama.sh


def submit_recipe(directory, **env):
    """Run the 405B recipe's launcher with a stub for sbatch that prints its arguments."""
    (directory / "sbatch").write_text('#!/bin/sh\necho "$SCRIPT" "$@"')
    (directory / "sbatch").chmod(0o755)
    env = os.environ | env | {"PATH": f"{directory}:{os.environ['PATH']}"}
    command = [CHAPTER_07 / "launch_llama.sh", "405b", "slurm"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("time_limit", ["60", "59:08", "1:00:00", "0-1", "0-0:09"])
def test_recipe_rejects_a_time_limit_at_or_below_grace(time_limit, tmp_path):
    result = submit_recipe(tmp_path, SBATCH_TIMELIMIT=time_limit)
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"error: SBATCH_TIMELIMIT is \d+ s, .* GRACE, 3600 s.\n", result.stderr)


@pytest.mark.parametrize("time_limit", ["61", "01:00:09", "1-0", "UNLIMITED", "0"])
def test_recipe_accepts_a_time_limit_above_grace(time_limit, tmp_path):
    assert f"--time {time_limit} " in submit_recipe(tmp_path, SBATCH_TIMELIMIT=time_limit).stdout


def test_recipe_checks_the_cluster_unless_check_is_0(tmp_path):
    assert re.match(
        r"\S+/check_cluster.py .* --train \S+/train_llm.py", submit_recipe(tmp_path).stdout
    )
    assert "check_cluster.py" not in submit_recipe(tmp_path, CHECK="0").stdout


# ---- make demo


def test_demo_shows_a_failing_chapters_output(tmp_path):
    fault = "import os, sys\nif '--out' in sys.orig_argv: os.write(2, b'it broke'); os._exit(3)"
    job = Job(["python3", ROOT / "scripts/demo.py"], tmp_path, tmp_path, inject_fault(fault))
    assert job.wait() == 1
    assert re.search(r"01-single-gpu failed.*it broke", job.output, re.S)
