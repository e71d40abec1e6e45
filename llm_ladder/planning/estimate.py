"""All predictions for one layout, each computed when it is first needed."""

from dataclasses import dataclass
from functools import cached_property

from llm_ladder.planning import memory
from llm_ladder.planning.host_memory import predict_host_bytes
from llm_ladder.planning.step_time import predict_step_components
from llm_ladder.planning.workload import Workload

USABLE_HOST_FRACTION = 0.9  # The rest is for the operating system and the processes themselves.


@dataclass(frozen=True, eq=False)
class Estimate:
    workload: Workload

    @cached_property
    def peak_components(self) -> dict[str, float]:
        return memory.predict_peak_components(self.workload)

    @property
    def peak_gb(self) -> float:
        return sum(self.peak_components.values()) / 1e9

    @cached_property
    def reserved_gb(self) -> float:
        return memory.predict_reserved_bytes(self.workload, self.peak_gb * 1e9) / 1e9

    @property
    def gpu_memory_fraction(self) -> float:
        required_gb = self.reserved_gb + memory.estimate_runtime_gb(self.workload)
        return required_gb / self.workload.gpu.memory_gb

    @cached_property
    def host_gb(self) -> float:
        return predict_host_bytes(self.workload) / 1e9

    @property
    def fits(self) -> bool:
        usable_host_gb = USABLE_HOST_FRACTION * self.workload.cluster.host_gb
        return self.gpu_memory_fraction <= 1 and self.host_gb <= usable_host_gb

    @cached_property
    def step_components(self) -> dict[str, float]:
        return predict_step_components(self.workload)

    @property
    def step_seconds(self) -> float:
        return sum(self.step_components.values())

    @property
    def throughput(self) -> float:
        """In tokens per second and GPU."""
        return self.workload.step_tokens / self.step_seconds / self.workload.cluster.world_size

    @property
    def run_seconds(self) -> float | None:
        step_count = self.workload.step_count
        return None if step_count is None else step_count * self.step_seconds
