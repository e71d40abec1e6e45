"""Predictions for one given layout, for benchmarks."""

from collections.abc import Sequence

from llm_ladder.errors import UsageError
from llm_ladder.planning.hardware import GPUS, Cluster
from llm_ladder.planning.layouts import create_requested_workloads
from llm_ladder.planning.request import read_request
from llm_ladder.planning.step_time import StepModel, predict_step_components
from llm_ladder.planning.workload import Workload


def create_workload(flags: Sequence[str], cluster: Cluster, chapter: int | None = None) -> Workload:
    """Return the workload of a script's `flags`, whether or not it fits."""
    request = read_request(flags, chapter)
    if not request.settings.micro_batch_size:
        raise UsageError("the flags must include --micro-batch-size.")
    return create_requested_workloads(request, cluster)[0]


def predict_gpu_seconds(
    flags: Sequence[str], chapter: int | None = None, gpu_count: int = 1, gpu: str = "h100"
) -> float:
    """Return a step's seconds on one node, if the GPU never waits for the host's kernel launches.

    `flags` are a script's, with --micro-batch-size. Without --no-compile, the model is compiled.
    """
    workload = create_workload(flags, Cluster(GPUS[gpu], 1, gpu_count), chapter)
    components = predict_step_components(workload, StepModel(includes_launch_time=False))
    return sum(components.values())
