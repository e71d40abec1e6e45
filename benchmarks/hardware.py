"""Describes the hardware that the benchmarks run on."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from llm_ladder.planning.hardware import GPUS


@dataclass(frozen=True)
class Hardware:
    name: str
    gpu_count: int
    memory_gb: float  # of one GPU, or of the host
    thread_count: int
    precision: str  # the chapters' default here
    torch_version: str
    python_version: str

    def __str__(self) -> str:
        count = f"{self.gpu_count} x" if self.gpu_count else f"{self.thread_count} threads of"
        versions = f"torch {self.torch_version}, Python {self.python_version}"
        return f"{count} {self.name}, {self.precision}, {versions}"

    @property
    def is_null_gpu(self) -> bool:
        return self.name.endswith("(null)")

    def find_planner_gpu(self) -> str | None:
        """Return this GPU's key in the planner's table, by its full name or else its model's."""
        keys = [key for key, gpu in GPUS.items() if gpu.name == self.name]
        compact_name = self.name.lower().replace("rtx ", "rtx")
        keys += [key for key in GPUS if re.search(rf"\b{key}\b", compact_name)]
        return next(iter(keys), None)


def get_cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", path.read_text()) if path.exists() else []
    return next(iter(names), platform.machine())


def detect_hardware() -> Hardware:
    thread_count = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        thread_count = len(os.sched_getaffinity(0))
    if gpu_count := torch.cuda.device_count():
        properties = torch.cuda.get_device_properties(0)
        name = properties.name
        memory_bytes = properties.total_memory
        precision = "bf16" if properties.major >= 8 else "fp16"
    else:
        name = get_cpu_name()
        memory_bytes = psutil.virtual_memory().total
        precision = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    versions = str(torch.__version__), platform.python_version()
    return Hardware(name, gpu_count, memory_bytes / 1e9, thread_count, precision, *versions)
