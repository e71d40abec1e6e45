"""Renders the terminal view of `ladder watch`, and refreshes it."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from llm_ladder.errors import UsageError
from llm_ladder.formats.metrics import METRICS_FILE, format_loss
from llm_ladder.monitoring.gpu_status import (
    GPU_METRICS,
    NodeStatus,
    find_outlier_hosts,
    format_range,
    poll_nodes,
)
from llm_ladder.monitoring.run_lock import LOCK_FILE
from llm_ladder.monitoring.run_status import LOG_FILE, RunMonitor, RunStatus
from llm_ladder.monitoring.stack_dumps import STACK_DIRECTORY
from llm_ladder.text import escape_unprintable

CLEAR_SCREEN = "\x1b[H\x1b[J"
MAX_LISTED_RANKS = 8


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def describe_state(status: RunStatus) -> str:
    if status.is_finished:
        return f"finished ({status.exit_message})"
    if status.exit_message.startswith("error: "):
        return f"FAILED ({status.exit_message.removeprefix('error: ')})"
    if status.exit_message:
        return status.exit_message
    if status.is_killed:
        return "NOT RUNNING"
    if status.is_stalled:
        return "STALLED"
    if status.max_steps is None and status.is_locked is False:  # A refused job logs nothing.
        return "not training, and no job is seen to hold its lock"
    if status.max_steps is None:
        return "preparing the model and the data"
    if status.step == status.max_steps:
        return "saving and exporting"
    return "training" if status.launch_step_count else "in its first step"


def format_fields(status: RunStatus) -> dict[str, str]:
    fields = {}
    if status.max_steps:
        percentage = 100 * status.step // status.max_steps
        fields["step"] = f"{status.step} of {status.max_steps} ({percentage}%)"
    if status.recent_metrics:
        fields["loss"] = format_loss(status.recent_metrics[-1]["loss"], 4)
        if evaluation := status.last_evaluation:
            validation_loss = format_loss(evaluation["eval_loss"], 4)
            fields["loss"] += f", validation {validation_loss} at step {evaluation['step']}"
    if throughput := status.tokens_per_second:
        step_seconds = status.compute_mean("step_s")
        fields["throughput"] = f"{throughput:,.0f} tokens/s, {step_seconds:.3g} s a step"
        if mfu := status.compute_mean("mfu"):
            fields["throughput"] += f", MFU {mfu:.0%}"
    if status.remaining_seconds:
        fields["time left"] = f"about {format_duration(status.remaining_seconds)}"
    fields["last save"] = "none yet"
    if checkpoint := status.last_checkpoint:
        age = format_duration(checkpoint.age_seconds)
        fields["last save"] = f"step {checkpoint.step}, {age} ago"
    return fields


def format_warnings(run_directory: Path, status: RunStatus) -> Iterator[str]:
    if status.is_killed:
        yield "WARNING: no process is seen to hold the run's lock, and the log does not say why."
        yield "The job was probably killed. See its launcher's output."
    if status.is_stalled:
        duration = format_duration(status.inactive_seconds)
        yield f"WARNING: the run has written nothing for {duration}."
        if status.is_locked:
            yield "Its job is alive. Unless that is starting, saving or evaluating, it hangs."
        else:
            yield "Unless it is saving or evaluating, it hangs or was killed."
    dumped_ranks, missing_ranks = status.stack_dumps
    if dumped_ranks:
        yield f"The stacks of {len(dumped_ranks)} rank(s) are in {run_directory / STACK_DIRECTORY}."
    if dumped_ranks and missing_ranks:
        names = ", ".join(missing_ranks[:MAX_LISTED_RANKS])
        ellipsis = ", ..." if len(missing_ranks) > MAX_LISTED_RANKS else ""
        yield f"No stack from {len(missing_ranks)} rank(s), which may be dead: {names}{ellipsis}"


def format_run(run_directory: Path, status: RunStatus) -> Iterator[str]:
    yield f"{run_directory}: {describe_state(status)}"
    for label, value in format_fields(status).items():
        yield f"{label:<11}{value}"
    yield from format_warnings(run_directory, status)


def format_nodes(nodes: list[NodeStatus]) -> Iterator[str]:
    outliers = list(find_outlier_hosts(nodes))
    outlier_hosts = {host for host, _ in outliers}
    host_width = max(len("host"), *(len(node.host) for node in nodes))

    def format_row(marker: str, host: str, gpu_count: object, cells: list[str]) -> str:
        readings = "".join(f"{cell:>13}" for cell in cells)
        return f"{marker:<2}{host:<{host_width}}{gpu_count:>6}{readings}"

    yield format_row("", "host", "GPUs", [metric.name for metric in GPU_METRICS])
    for node in nodes:
        marker = "!" if node.host in outlier_hosts else ""
        cells = [
            format_range(list(node.get_readings(metric).values()), metric) for metric in GPU_METRICS
        ]
        yield format_row(marker, node.host, len(node.gpus) or "-", cells)
    for host, description in outliers:
        yield f"! {host}: {description}"


def watch_run(run_directory: Path, hosts: list[str], interval: float, once: bool) -> None:
    """Print the view every `interval` seconds until the run finishes."""
    if not any((run_directory / name).exists() for name in (LOG_FILE, METRICS_FILE, LOCK_FILE)):
        raise UsageError(f"there is no run in {run_directory}. Name the --out directory of a run.")
    monitor = RunMonitor(run_directory)
    node_polls = poll_nodes(hosts, timeout=None if once else interval)
    prefix = CLEAR_SCREEN if sys.stdout.isatty() and not once else ""
    while True:
        refresh_time = time.monotonic() + interval
        node_lines = ["", *format_nodes(next(node_polls))] if hosts else []
        status = monitor.get_status()
        lines = [*format_run(run_directory, status), *node_lines]
        # The lines quote the log and other nodes, which must not inject terminal escape codes.
        print(prefix + "\n".join(map(escape_unprintable, lines)), flush=True)
        if once or status.is_finished:
            return
        print(flush=True)
        time.sleep(max(refresh_time - time.monotonic(), 0))
