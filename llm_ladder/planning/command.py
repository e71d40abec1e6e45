"""Formats the command line that runs a planned layout."""

import math
import shlex
from typing import Any

from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.planning.estimate import Estimate
from llm_ladder.planning.flags import DEFAULTS, FLAG_OPTIONS, LAYOUT_FLAGS, format_arguments
from llm_ladder.planning.workload import Workload

DISK_GB_PER_S = 5
GRACE_GRANULARITY_SECONDS = 300
LAUNCHER_CHAPTER = CHAPTER_NAMES[2]  # It has launch.sbatch.


def get_layout_values(workload: Workload) -> dict[str, Any]:
    """Return the layout flags that differ from their defaults, and an extra's parallelism."""
    settings = workload.settings
    names = [name for name in LAYOUT_FLAGS if getattr(settings, name) != getattr(DEFAULTS, name)]
    names += [name for name in ("cp", "ep") if name in settings.given]
    return {name: getattr(settings, name) for name in names}


def format_layout(workload: Workload) -> str:
    return shlex.join(format_arguments(get_layout_values(workload)))


def choose_grace_seconds(estimate: Estimate) -> int:
    """Allow for a save in progress, a step and another save, with a margin of one half."""
    save_seconds = estimate.workload.checkpoint_bytes / 1e9 / DISK_GB_PER_S
    seconds = 1.5 * (estimate.step_seconds + 2 * save_seconds)
    return GRACE_GRANULARITY_SECONDS * math.ceil(seconds / GRACE_GRANULARITY_SECONDS)


def get_flag_values(estimate: Estimate) -> dict[str, Any]:
    """Return the user's flags, and each setting whose default in the script could differ."""
    workload = estimate.workload
    settings = workload.settings
    names = {"model", "seq_len", "global_batch_size", "compile"}
    names |= settings.given - {"quantize", "cp", "ep", *LAYOUT_FLAGS}
    names |= {name for name in ("max_steps", "lora_rank") if getattr(settings, name)}
    values = {name: getattr(settings, name) for name in FLAG_OPTIONS if name in names}
    grace_seconds = choose_grace_seconds(estimate)
    has_timeout = workload.script.chapter >= FLAG_OPTIONS["timeout"]["chapter"]
    if has_timeout and grace_seconds > DEFAULTS.timeout:
        values.setdefault("timeout", grace_seconds)
    return values | get_layout_values(workload)


def format_command(estimate: Estimate) -> str:
    script = estimate.workload.script
    cluster = estimate.workload.cluster
    # An extra is a patch until it is copied. The copy includes the launchers.
    directory = f"my-{script.name}" if script.extras else script.name
    arguments = [f"{directory}/launch.sh", *format_arguments(get_flag_values(estimate))]
    if cluster.node_count > 1:
        arguments = [
            "sbatch",
            *format_arguments(
                {"nodes": cluster.node_count, "gpus_per_node": cluster.gpus_per_node}
            ),
            f"--signal=B:USR1@{choose_grace_seconds(estimate)}",
            f"{directory if script.extras else LAUNCHER_CHAPTER}/launch.sbatch",
            *arguments,
        ]
    prefix = f"ladder copy {script.name} {directory} && " if script.extras else ""
    return prefix + shlex.join(arguments)
