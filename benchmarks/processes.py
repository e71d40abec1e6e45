"""Builds and runs the commands that are measured."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
LADDER = [sys.executable, "-m", "llm_ladder"]
# launch.sh sets these on a CPU. Every measured CPU process gets them, baselines included.
CPU_ALLOCATOR_VARIABLES = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
# A child's ru_maxrss starts at its parent's, so a small intermediate process starts the command.
MEASURE_CHILD = """
import json, os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
seconds = time.perf_counter() - start_time
peak_gb = usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
cpu_seconds = usage.ru_utime + usage.ru_stime
print(json.dumps({"seconds": seconds, "CPU seconds": cpu_seconds, "peak GB": peak_gb}))
sys.exit(status != 0)
"""

type Command = list[Any]
type Variables = dict[str, str]
type Figures = dict[str, float]


class CommandError(Exception):
    """A measured command has failed. The message is its error line, and `output` all it printed."""

    def __init__(self, status: int, output: str) -> None:
        lines = [line.strip() for line in output.splitlines() if "rror: " in line]
        lines = [line for line in lines if "ChildFailedError" not in line]
        super().__init__(lines[-1][:200] if lines else f"exit status {status}")
        self.output = output


def prepend_path(name: str, *directories: Path) -> str:
    """Return the value of the search path variable `name`, with `directories` in front."""
    return os.pathsep.join([*map(str, directories), *filter(None, [os.environ.get(name)])])


def create_environment(variables: Variables | None = None) -> Variables:
    """Return an environment in which `python3` is this interpreter, and imports this checkout."""
    paths = {
        "PATH": prepend_path("PATH", Path(sys.executable).parent),
        "PYTHONPATH": prepend_path("PYTHONPATH", ROOT),
    }
    return os.environ | paths | (variables or {})


def run_command(command: Command, variables: Variables | None = None) -> str:
    """Return the command's stdout, or raise a CommandError."""
    arguments = list(map(str, command))
    environment = create_environment(variables)
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise CommandError(result.returncode, result.stdout + result.stderr)
    return result.stdout


def measure_command(command: Command, variables: Variables | None = None) -> Figures:
    """Return the seconds of a whole command, and the peak memory of its largest process."""
    return json.loads(run_command([sys.executable, "-c", MEASURE_CHILD, *command], variables))


def get_python_command(rank_count: int | None, python: Path | str = sys.executable) -> Command:
    """Return the start of a command that runs a program under torchrun, or alone for None."""
    if rank_count is None:
        return [python]
    torchrun = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*torchrun, "--nproc-per-node", rank_count]


def get_baseline_script(name: str) -> Path:
    return ROOT / f"benchmarks/baselines/{name}.py"
