"""What all suites share. A suite yields cases, and a case has variants that are timed in turn."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.hardware import Hardware
from benchmarks.processes import (
    CPU_ALLOCATOR_VARIABLES,
    Command,
    Figures,
    Variables,
    get_python_command,
)
from benchmarks.steps import Recording, StepCounts, record_steps
from benchmarks.tables import SuiteResults

RELEASED = "Released"  # the name of a variant that runs the scripts of --released


class MissingInputError(Exception):
    """A suite lacks an input file, a package or a GPU, and is skipped."""


@dataclass(frozen=True)
class SuiteContext:
    args: argparse.Namespace
    hardware: Hardware
    directory: Path  # for the suite's inputs and run directories

    def create_directory(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(dir=self.directory)

    def get_variables(self, rank_count: int = 1) -> Variables:
        """Return what launch.sh would set, and caches that no other program shares."""
        variables = {
            "HF_DATASETS_CACHE": str(self.directory / "datasets"),
            # It outlasts the suite, so only a variant's first run compiles from scratch.
            "TORCHINDUCTOR_CACHE_DIR": str(self.args.json.resolve().with_suffix(".cache")),
            "OMP_NUM_THREADS": str(max(self.hardware.thread_count // rank_count, 1)),
        }
        if sys.platform == "linux":
            variables["GLOO_SOCKET_IFNAME"] = "lo"
        if not self.hardware.gpu_count:
            return variables | CPU_ALLOCATOR_VARIABLES
        return variables | {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(rank_count)))}

    def record_training(
        self,
        command: Command,
        counts: StepCounts | None,
        rank_count: int | None = None,
        probe_options: tuple[str, ...] = (),
    ) -> Recording:
        """Run a script and its flags, with a temporary --out. A `rank_count` selects torchrun."""
        python = get_python_command(rank_count)
        variables = self.get_variables(rank_count or 1)
        with self.create_directory() as out:
            return record_steps(python, [*command, "--out", out], counts, variables, probe_options)


@dataclass
class Case:
    name: str
    variants: dict[str, Callable[[int], Figures]]  # Each takes the index of its run.
    max_run_count: int | None = None  # for a case that needs fewer runs than --repeats
    # The medians of each variant. They are filled in before the suite yields its next case.
    medians: dict[str, Figures] = field(default_factory=dict)


@dataclass(frozen=True)
class Suite:
    create_cases: Callable[[SuiteContext], Iterator[Case]]
    format_results: Callable[[SuiteResults], str]
