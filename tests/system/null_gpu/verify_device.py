"""The null GPU itself, through run.py, as CONTRIBUTING.md shows it."""

import re
import subprocess
import sys

import pytest
from device import HERE
from jobs import ROOT


def run_on_null_gpus(flags, *command):
    arguments = [sys.executable, HERE / "run.py", *flags.split(), "--", *command]
    return subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=3600)


MEMORY = """
import resource, torch
assert (torch.cuda.device_count(), torch.cuda.get_device_capability()) == (3, (8, 6))
on_gpu = torch.ones(10**10, device="cuda:0")
on_host = torch.zeros(10**9, pin_memory=True).normal_().copy_(on_gpu[: 10**9])
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2e6  # in kB
assert torch.ones(4).mul_(2).tolist() == [2] * 4  # small tensors of the host are still computed
torch.ones(10**10, device="cuda:0")
"""


@pytest.mark.parametrize("expandable", [True, pytest.param(False, marks=pytest.mark.full)])
def test_memory_runs_out_without_costing_the_host_any(expandable, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", f"expandable_segments:{expandable}")
    result = run_on_null_gpus(
        "--gpus 3 --memory-gb 60 --sm 86 --hollow-host", "python", "-c", MEMORY
    )
    assert result.returncode == 1 and "torch.OutOfMemoryError" in result.stderr, result.stderr
    assert re.search(r"rank 0: peak 40\.00\d GB allocated, 40\.0\d+ GB reserved", result.stderr)


@pytest.mark.parametrize(
    "flags, command, message",
    [
        ("--gpus 0", "true", "--gpus from 1 to 64"),
        ("--memory-gb nan", "true", "--memory-gb above 0"),
        ("--logs docs", "true", "exists already"),
        ("", "no-such-command", "there is no command no-such-command"),
    ],
)
def test_run_rejects_invalid_flags(flags, command, message):
    result = run_on_null_gpus(flags, command)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.full
def test_launcher_starts_a_rank_on_each_gpu_with_default_flags(out):
    """The null GPUs are not in sysfs, so they have no NUMA node to which a rank could be bound."""
    command = ["07-llama-405b/launch.sh", "--cpu-offload", "--max-steps", "3", "--out", out]
    result = run_on_null_gpus("--gpus 2 --memory-gb 24 --sm 89", *command)
    assert result.returncode == 0, result.stderr
    assert "on 2 cuda ranks" in result.stdout and "not bound to a NUMA node" in result.stderr
    assert (out / "model/config.json").exists()


@pytest.mark.parametrize("size", ["--smoke", pytest.param("--workers=1", marks=pytest.mark.full)])
def test_gpu_report_runs(size, tmp_path):
    page = tmp_path / "report.md"
    flags = [size, "--minutes", "60", "--out", page]  # A slow machine must not skip any part.
    result = run_on_null_gpus("", "python", "-m", "benchmarks.gpu_report", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    text = page.read_text()
    assert "NVIDIA H100 (null)" in text and not re.search("FAILED|skipped", text), text
    assert re.search(r"Chapter 01.*\| \d", text)
