"""The specifications of common GPUs, and of the nodes that they typically come in."""

from dataclasses import dataclass
from typing import NamedTuple


class Gpu(NamedTuple):
    name: str  # as the driver reports it
    memory_gb: float
    tflops: float  # dense, in 16 bits with fp32 accumulation
    memory_gb_per_s: float
    link_gb_per_s: float  # one way to the other GPUs of its node: NVLink, or else PCIe
    network_gbps: float  # one GPU's share of a typical node's network bandwidth
    host_gb: float = 250  # one GPU's share of a typical node's memory
    bf16: bool = True
    fp8: bool = True  # If it is supported, its peak is twice `tflops`.


GPUS = {
    "gb200": Gpu("NVIDIA GB200", 186, 2500, 8000, 900, 400, host_gb=240),
    "b300": Gpu("NVIDIA B300", 270, 2250, 8000, 900, 800),
    "b200": Gpu("NVIDIA B200", 180, 2250, 8000, 900, 400),
    "h200": Gpu("NVIDIA H200", 141, 989, 4800, 450, 400),
    "h200-nvl": Gpu("NVIDIA H200 NVL", 141, 835, 4800, 64, 100),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 80, 989, 3350, 450, 400),
    "h100-nvl": Gpu("NVIDIA H100 NVL", 94, 835, 3900, 64, 100),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 80, 756, 2000, 64, 100),
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 80, 312, 2039, 300, 200, fp8=False),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 40, 312, 1555, 300, 200, fp8=False),
    "l40s": Gpu("NVIDIA L40S", 48, 362, 864, 32, 25),
    "l40": Gpu("NVIDIA L40", 48, 181, 864, 32, 25),
    "l4": Gpu("NVIDIA L4", 24, 121, 300, 32, 12.5, host_gb=48),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", 24, 165, 1008, 16, 1.25, host_gb=32),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", 24, 71, 936, 16, 1.25, host_gb=32, fp8=False),
    "rtx3060": Gpu("NVIDIA GeForce RTX 3060", 12, 25.5, 360, 16, 1.25, host_gb=32, fp8=False),
    "v100": Gpu("Tesla V100-SXM2-32GB", 32, 125, 900, 150, 12.5, host_gb=64, bf16=False, fp8=False),
    "t4": Gpu("Tesla T4", 16, 65, 320, 16, 12.5, host_gb=48, bf16=False, fp8=False),
}
MIN_DEFAULT_HOST_GB = 64


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    node_count: int
    gpus_per_node: int
    host_gb_override: float | None = None
    network_gbps_override: float | None = None

    @property
    def world_size(self) -> int:
        return self.node_count * self.gpus_per_node

    @property
    def host_gb(self) -> float:
        """The memory of one node."""
        typical_gb = max(self.gpu.host_gb * self.gpus_per_node, MIN_DEFAULT_HOST_GB)
        return self.host_gb_override or typical_gb

    @property
    def network_gbps(self) -> float:
        """The network bandwidth of one node."""
        return self.network_gbps_override or self.gpu.network_gbps * self.gpus_per_node
