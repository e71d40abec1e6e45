"""Runs a training script on null GPUs, one process a rank, with the variables that torchrun sets.

Importing the libraries takes longer than a toy run, so ranks are forked from a server that has
imported them. Of a script, only its flags and `main` are known here; probes.py adds the rest.
"""

import faulthandler
import importlib.util
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from types import ModuleType
from typing import Any

from device import Machine
from logs import Rank, read_logs

ROOT = Path(__file__).resolve().parents[3]
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["warm_up"])
TIMEOUT_SECONDS = 900  # After this, a job counts as hung.

Edit = Callable[[ModuleType], None]  # changes a script after it is imported, to inject a fault


@dataclass
class Job:
    """A finished job."""

    machine: Machine
    flags: list[str]
    out: Path
    statuses: list[int | None]
    output: str
    ranks: list[Rank]


def run_job(
    script: Path, flags: list[str], out: Path, machine: Machine, edit: Edit | None = None
) -> Job:
    """Run one rank for each of the machine's GPUs."""
    logs = Path(tempfile.mkdtemp(prefix="logs-", dir=out.parent))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job_variables = machine.create_environment(logs) | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    job_variables |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(machine.gpus))
    command = [str(script), *flags, "--out", str(out)]
    processes = []
    outputs = [logs / f"rank-{rank}.txt" for rank in range(machine.gpus)]
    try:
        for rank, output in enumerate(outputs):
            variables = job_variables | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
            process = SERVER.Process(target=run_rank, args=(command, variables, output, edit))
            process.start()
            processes.append(process)
        wait_for_processes(processes)
    finally:
        for process in processes:
            process.kill()
            process.join()
    text = "".join(f"---- {file} ----\n{file.read_text()}" for file in outputs)
    print(text)  # pytest shows it if the test fails
    statuses = [process.exitcode for process in processes]
    return Job(machine, flags, out, statuses, text, read_logs(logs))


def wait_for_processes(processes: list[Any]) -> None:
    """Wait for all to end. Those left after a failure or the timeout print their stacks."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while running := [process for process in processes if process.is_alive()]:
        if any(process.exitcode for process in processes):
            deadline = min(deadline, time.monotonic() + 5)
        if not wait([process.sentinel for process in running], deadline - time.monotonic()):
            for process in running:
                os.kill(process.pid, signal.SIGUSR2)
                process.join(timeout=1)
            return


def run_rank(
    command: list[str], variables: dict[str, str], output: Path, edit: Edit | None
) -> None:
    import null_hooks
    import probes

    os.environ.update(variables)
    os.chdir(output.parent)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    sys.argv = command
    spec = importlib.util.spec_from_file_location("train_llm", command[0])
    assert spec and spec.loader
    script = sys.modules["train_llm"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    probes.record_steps(script)
    if edit:
        edit(script)
    try:
        script.main()
    finally:
        null_hooks.record_totals(
            "exit"
        )  # a forked process ends without running its atexit functions
