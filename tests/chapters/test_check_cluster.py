"""check_cluster.py on one rank. test_cluster.py runs it on two nodes."""

import json
import math
import re
import runpy

import pytest
from support.cluster import format_nvidia_smi, install_nvidia_smi
from support.fake_gpus import ALL_GPUS_VISIBLE, fake_torch
from support.harness import ROOT, Job
from support.planner import get_plan

SCRIPT = ROOT / "03-multi-node/check_cluster.py"
CONFIG_8B = ROOT / "07-llama-405b/configs/llama-3.1-8b.json"
# A checkpoint of this model has 96.4 GB, and its export 16.1 GB.
MODEL_8B = ["--model", CONFIG_8B]

RESOURCES = """
import os, psutil, shutil, time, types
psutil.virtual_memory = lambda: types.SimpleNamespace(available={memory_gb} * 10**9)
shutil.disk_usage = lambda path: types.SimpleNamespace(free={disk_gb} * 10**9)
os.urandom = lambda size, real=os.urandom: real(min(size, 1024))
time.monotonic = lambda real=time.monotonic: real() * 1000  # The write test ends after 10 ms.
"""


def run_check(directory, *flags, prelude="", env=None):
    """Return the job, and the problems that it has printed."""
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    env = rank | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"} | (env or {})
    command = ["python3", SCRIPT, "--out", directory / "run", *flags]
    job = Job(command, directory / "run", directory, env, prelude=prelude, cold=False)
    status = job.wait()
    problems = re.findall(r"^PROBLEM: (.*)", job.output, re.M)
    assert status == (2 if problems else 0), job.output
    return job, problems


def check_run(directory, *flags, memory_gb=1000, disk_gb=1000, grace=10**9, env=None):
    prelude = RESOURCES.format(memory_gb=memory_gb, disk_gb=disk_gb)
    # The memory limit of the cgroup in which the tests run must not count.
    prelude += "import pathlib; pathlib.Path.read_text = lambda path, *a, "
    prelude += (
        "real=pathlib.Path.read_text, **k: '' if 'cgroup' in str(path) else real(path, *a, **k)"
    )
    env = {"GRACE": str(grace)} | (env or {})
    return run_check(directory, *flags, prelude=prelude, env=env)


def write_checkpoint(out, step, **settings):
    directory = out / f"checkpoints/step-{step:06d}"
    directory.mkdir(parents=True)
    (directory / "run.json").write_text(json.dumps({"settings": settings}))


# ---- GPUs


@pytest.mark.parametrize(
    ("output", "status", "expected"),
    [
        ("550.54.15\n550.54.15", 0, r"driver 550\.54\.15.*CUDA 13\.0.*driver 580.*cu126"),
        ("470.82.01", 0, r"driver 470\.82\.01.*Update the driver"),
        ("580.65.06", 0, r"driver 580\.65\.06.*new enough"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "version mismatch"),
    ],
)
def test_check_names_the_driver_and_the_wheel(output, status, expected, tmp_path):
    env = install_nvidia_smi(tmp_path, format_nvidia_smi(output, status)) | ALL_GPUS_VISIBLE
    prelude = RESOURCES.format(memory_gb=1, disk_gb=1) + fake_torch(8, is_available=False)
    _, (problem,) = run_check(tmp_path, prelude=prelude, env=env)
    assert re.search(expected, problem)


def test_check_accepts_the_cpu_on_request_and_leaves_no_file(tmp_path):
    env = install_nvidia_smi(tmp_path, format_nvidia_smi("550.54.15"))
    job, problems = check_run(tmp_path, env=env | {"CUDA_VISIBLE_DEVICES": ""})
    assert problems == [] and list(job.out.iterdir()) == []


FAILING_KERNEL = """
def fail(*arguments, **options):
    raise RuntimeError("CUDA error: {error}\\nCUDA kernel errors might be asynchronously reported")
torch.cuda.set_device = lambda index: None
torch.ones = fail
"""


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("no kernel image is available for execution on the device", r"V100.*sm_70.*cu126"),
        ("out of memory", r"GPU 0 of \S+ fails: CUDA error: out of memory$"),
    ],
)
def test_check_names_a_gpu_that_runs_no_kernel(error, expected, tmp_path):
    prelude = RESOURCES.format(memory_gb=1, disk_gb=1) + fake_torch(1, True, (7, 0), "V100")
    prelude += FAILING_KERNEL.format(error=error)
    _, (problem,) = run_check(tmp_path, prelude=prelude, env=ALL_GPUS_VISIBLE)
    assert re.search(expected, problem)


# ---- What a run needs


@pytest.mark.parametrize(
    "flags",
    ["--save-every 10", "--save-every 0", "--cpu-offload", "--cpu-offload --micro-batch-size 4"],
)
def test_host_memory_equals_the_planners_estimate(flags, tmp_path):
    flags = f"--global-batch-size 4 --micro-batch-size 1 --max-steps 20 {flags}".split()
    plan = get_plan("--model", "llama-3.1-8b", "--chapter", 7, "--gpus-per-node", 1, *flags)
    _, (problem,) = check_run(tmp_path, *MODEL_8B, *flags, memory_gb=1)
    required_gb = float(re.search(r"would need (\S+) GB of host memory, of 1.0 GB", problem)[1])
    assert required_gb == pytest.approx(plan["host_gb_per_node"], abs=0.1)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/job/step\n", {"job/memory.max": "7", "job/step/memory.max": "max"}, 7),
        ("5:cpu:/\n4:memory:/job\n", {"memory/job/memory.limit_in_bytes": "9"}, 9),
        ("0::/\n", {"memory.max": "8"}, 8),
        ("0::/job\n", {}, math.inf),
    ],
    ids=["v2 parent", "v1", "container", "no limit"],
)
def test_memory_limit_is_the_lowest_of_the_cgroups(membership, files, expected, tmp_path):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert runpy.run_path(str(SCRIPT))["read_memory_limit"](membership, tmp_path) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "3 checkpoint(s) of 96.4 GB and the export need 305.1"),
        ("--max-steps 500", "need 112.4"),
    ],
)
def test_check_rejects_a_disk_without_space_for_the_checkpoints(flags, expected, tmp_path):
    _, (problem,) = check_run(tmp_path, *MODEL_8B, *flags.split(), disk_gb=100)
    assert expected in problem


def test_resumed_run_needs_space_for_one_more_checkpoint_and_reuses_stale_files(tmp_path):
    write_checkpoint(tmp_path / "run", 500, model=str(CONFIG_8B), keep=1, revision=None)
    (tmp_path / "run/.writing").mkdir()
    with (tmp_path / "run/.writing/shard").open("w") as file:
        file.truncate(20 * 10**9)  # a sparse file
    job, problems = check_run(tmp_path, disk_gb=100)
    assert problems == [] and "needs 112.4 GB, of 120.0 GB free" in job.output


@pytest.mark.parametrize(
    ("program", "output"),
    [
        ("lfs", "/a/long/mount/point\n    1000000* 900000 3000000 6d 12 0 0 -"),
        ("quota", "Filesystem blocks quota limit grace\n  nfs:/home 1000000  0 3000000   12 0 0"),
    ],
)
def test_check_rejects_an_insufficient_quota(program, output, tmp_path):
    env = install_nvidia_smi(tmp_path, format_nvidia_smi(output))
    (tmp_path / "bin/nvidia-smi").rename(tmp_path / "bin" / program)
    _, (problem,) = check_run(tmp_path, *MODEL_8B, env=env)
    assert "its quota has 2.0 GB free" in problem


def test_slow_save_prevents_a_new_run_but_not_a_resume(tmp_path):
    (tmp_path / "train.py").write_text("import sys; print('training with', *sys.argv[1:])")
    flags = ["--train", tmp_path / "train.py", *MODEL_8B, "--data", "a", "b"]
    job, (problem,) = check_run(tmp_path, *flags, grace=1)
    assert re.match(r"a save of 96.4 GB takes about \d+ s, .* after GRACE=1 s", problem)
    assert "training with" not in job.output
    write_checkpoint(job.out, 500)
    job, problems = check_run(tmp_path, *flags, grace=1)
    assert problems == [] and "warning: a save of 96.4 GB" in job.output
    assert f"training with --out {job.out} --model {CONFIG_8B} --data a b\n" in job.output


def test_check_names_a_model_whose_config_is_missing(tmp_path):
    _, (problem,) = check_run(tmp_path, "--model", tmp_path)
    assert problem.startswith(f"cannot read the config of --model {tmp_path}")
