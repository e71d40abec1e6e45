"""Queries nvidia-smi on each node of a job, and finds the GPUs whose readings are outliers."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high, median_low

from llm_ladder.errors import UsageError

QUERY_TIMEOUT_SECONDS = 15


@dataclass(frozen=True)
class GpuMetric:
    name: str
    query_field: str
    unit: str
    # An outlier differs from the median by more than both tolerances.
    absolute_tolerance: float
    relative_tolerance: float = 0.0
    scale: float = 1.0  # from nvidia-smi's unit to `unit`
    flags_only_high: bool = False


GPU_METRICS = (
    GpuMetric("utilization", "utilization.gpu", "%", 30),
    GpuMetric("memory", "memory.used", " GB", 2, relative_tolerance=0.3, scale=2**20 / 1e9),
    GpuMetric("power", "power.draw", " W", 50, relative_tolerance=0.3),
    GpuMetric("temperature", "temperature.gpu", " C", 15, flags_only_high=True),
)
QUERY_FIELDS = ",".join(["index", *(metric.query_field for metric in GPU_METRICS)])
QUERY_COMMAND = ["nvidia-smi", f"--query-gpu={QUERY_FIELDS}", "--format=csv,noheader,nounits"]

type GpuReadings = dict[int, dict[GpuMetric, float]]  # by GPU index; unsupported metrics are absent


@dataclass(frozen=True)
class NodeStatus:
    host: str
    gpus: GpuReadings
    error: str = ""

    def get_readings(self, metric: GpuMetric) -> dict[int, float]:
        return {index: gpu[metric] for index, gpu in self.gpus.items() if metric in gpu}


def parse_hosts(argument: str) -> list[str]:
    """Return the names in a hosts file, as launch_ssh.sh reads it, or in a comma-separated list."""
    if os.path.isfile(argument):
        lines = Path(argument).read_text(encoding="utf-8-sig", errors="replace").splitlines()
        names = [line.partition("#")[0] for line in lines]
    else:
        names = argument.split(",")
    hosts = list(dict.fromkeys(name.strip() for name in names if name.strip()))
    if not hosts:
        raise UsageError(f"--hosts {argument} names no host.")
    for host in hosts:
        if not re.fullmatch(r"\w[\w.@-]*", host):
            raise UsageError(f"--hosts takes a file or host names, and {host!r} is neither.")
    return hosts


def parse_readings(output: str) -> GpuReadings:
    gpus = {}
    for line in output.splitlines():
        index, *cells = line.split(", ")
        if index.isdecimal() and len(cells) == len(GPU_METRICS):  # A login may print other lines.
            gpus[int(index)] = {
                metric: float(cell) * metric.scale
                for metric, cell in zip(GPU_METRICS, cells, strict=True)
                if re.fullmatch(r"\d+(\.\d+)?", cell)
            }
    return gpus


def query_node(host: str) -> NodeStatus:
    """Run nvidia-smi on `host`. A failure is returned in `error`, and never raised."""
    ssh_command = [*shlex.split(os.environ.get("SSH") or "ssh"), "-o", "BatchMode=yes", host]
    try:
        result = subprocess.run(
            QUERY_COMMAND if host == "localhost" else [*ssh_command, *QUERY_COMMAND],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=QUERY_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return NodeStatus(host, {}, f"no response in {QUERY_TIMEOUT_SECONDS} s")
    except OSError as error:
        return NodeStatus(host, {}, f"cannot run {error.filename}: {error.strerror}")
    gpus = parse_readings(result.stdout)
    if gpus and result.returncode == 0:
        return NodeStatus(host, gpus)
    lines = result.stderr.strip().splitlines() or result.stdout.strip().splitlines()
    messages = [line for line in lines if not re.match(r"\d+, ", line)]
    return NodeStatus(host, gpus, messages[-1] if messages else "nvidia-smi failed")


def poll_nodes(hosts: list[str], timeout: float | None) -> Iterator[list[NodeStatus]]:
    """Yield each node's latest status. A slow node delays a poll by at most `timeout` seconds."""
    with ThreadPoolExecutor(len(hosts)) as pool:
        statuses = {host: NodeStatus(host, {}, "no response yet") for host in hosts}
        pending: dict[str, Future[NodeStatus]] = {}
        while True:
            for host in hosts:
                if host not in pending:
                    pending[host] = pool.submit(query_node, host)
            wait(pending.values(), timeout)
            for host in [host for host in pending if pending[host].done()]:
                statuses[host] = pending.pop(host).result()
            yield list(statuses.values())


def find_outlier_hosts(nodes: list[NodeStatus]) -> Iterator[tuple[str, str]]:
    """Yield each host that failed or that differs from the others, with a description."""
    gpu_counts = [len(node.gpus) for node in nodes if node.gpus]
    for node in nodes:
        if node.error:
            yield node.host, node.error
        elif len(node.gpus) < median_high(gpu_counts):
            yield node.host, f"{len(node.gpus)} GPUs, against {median_high(gpu_counts)}"
    for metric in GPU_METRICS:
        yield from find_outlier_readings(nodes, metric)


def find_outlier_readings(nodes: list[NodeStatus], metric: GpuMetric) -> Iterator[tuple[str, str]]:
    values = [value for node in nodes for value in node.get_readings(metric).values()]
    if not values:
        return
    # If the GPUs form two groups of equal size, the idle or the hot group is the outlier.
    median = median_low(values) if metric.flags_only_high else median_high(values)
    tolerance = max(metric.absolute_tolerance, metric.relative_tolerance * median)
    for node in nodes:
        outliers = {
            index: value
            for index, value in node.get_readings(metric).items()
            if (value - median if metric.flags_only_high else abs(value - median)) > tolerance
        }
        if outliers:
            indices = ", ".join(map(str, outliers))
            actual = format_range(list(outliers.values()), metric)
            expected = format_range([median], metric)
            yield node.host, f"GPU {indices}: {metric.name} {actual}, against {expected}"


def format_range(values: list[float], metric: GpuMetric) -> str:
    """Format the minimum and the maximum, as in "61-68 C"."""
    if not values:
        return "-"
    bounds = dict.fromkeys(f"{value:.0f}" for value in (min(values), max(values)))
    return "-".join(bounds) + metric.unit
