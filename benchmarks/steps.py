"""Runs a training script under probe.py, and turns the probe's records into figures."""

import json
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import ROOT, Command, CommandError, Variables, run_command


@dataclass(frozen=True)
class StepCounts:
    warm_up: int  # These steps compile and allocate.
    timed: int

    @property
    def total(self) -> int:
        return self.warm_up + self.timed


@dataclass(frozen=True)
class Recording:
    """What the probe has recorded on rank 0."""

    steps: list[dict[str, Any]]
    start_time: float  # of the process, or of its use of the GPU if it had to wait for that
    peak_gb: float  # on the GPU if there is one
    reserved_gb: float
    warm_up_count: int

    def list_increments(self, key: str) -> list[float]:
        """Return how much a running total has grown in each timed step."""
        steps = self.steps[max(self.warm_up_count - 1, 0) :]
        return [after[key] - before[key] for before, after in pairwise(steps)]

    def get_median(self, key: str) -> float:
        return median(self.list_increments(key))

    @property
    def first_step_seconds(self) -> float:
        return self.steps[0]["end_time"] - self.start_time


def get_probe_command(directory: Path, counts: StepCounts | None, *options: Any) -> Command:
    """Return what goes between `python` and the script. Without `counts`, the script finishes."""
    command = [ROOT / "benchmarks/probe.py", "--records", directory, *options]
    if counts:
        command += ["--steps", counts.total, "--warm-up-steps", counts.warm_up]
    return [*command, "--"]


def read_recording(directory: Path, counts: StepCounts | None, start_time: float) -> Recording:
    content = json.loads((directory / "0.json").read_text())
    if counts and len(content["steps"]) < counts.total:
        raise CommandError(0, f"error: it ran {len(content['steps'])} of {counts.total} steps")
    start_time = content.pop("memory_time") or start_time
    return Recording(
        **content, start_time=start_time, warm_up_count=counts.warm_up if counts else 0
    )


def record_steps(
    python: Command,
    command: Command,
    counts: StepCounts | None,
    variables: Variables | None = None,
    probe_options: tuple[str, ...] = (),
) -> Recording:
    """`python` starts the interpreter or torchrun, and `command` is the script with its flags."""
    with tempfile.TemporaryDirectory() as directory:
        probe = get_probe_command(Path(directory), counts, *probe_options)
        start_time = time.time()
        run_command([*python, *probe, *command], variables)
        return read_recording(Path(directory), counts, start_time)
