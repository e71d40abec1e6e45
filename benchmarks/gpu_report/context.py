"""What all sections of the report need."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_report.jobs import JobRunner
from benchmarks.hardware import Hardware
from benchmarks.processes import Command
from llm_ladder.planning.estimate import Estimate
from llm_ladder.planning.hardware import GPUS, Cluster
from llm_ladder.planning.prediction import create_workload

GPUS_PER_NODE = 8


@dataclass(frozen=True)
class ReportContext:
    hardware: Hardware
    planner_gpu: str
    runner: JobRunner
    directory: Path  # for inputs and run directories
    pattern: str  # selects rows by their names
    is_smoke: bool

    @property
    def first_gpu(self) -> str:
        return os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]

    def is_selected(self, name: str) -> bool:
        return bool(re.search(self.pattern, name))

    def predict_run(self, flags: Command, chapter: int | None, node_count: int = 0) -> Estimate:
        """Return the planner's estimate for `node_count` full nodes, or by default for one GPU."""
        sizes = (node_count, GPUS_PER_NODE) if node_count else (1, 1)
        cluster = Cluster(GPUS[self.planner_gpu], *sizes)
        return Estimate(create_workload(list(map(str, flags)), cluster, chapter))


def add_memory_margin(estimate: Estimate, factor: float = 1.1) -> float:
    """Return the GB to reserve for a job, with its CUDA context."""
    return factor * estimate.reserved_gb + 1.5
