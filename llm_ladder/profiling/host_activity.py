"""Infers what the training script was executing at a given time, from the names of events."""

import math
import re
from bisect import bisect_right

from llm_ladder.profiling.events import BACKWARD_PATTERN, Event, filter_by_name
from llm_ladder.profiling.intervals import IntervalSet

PHASES = ("forward", "backward", "update")

type LabelChanges = dict[str, list[tuple[float, str]]]  # by phase: a time, and the label from then


def parse_block_index(name: str) -> str:
    """Return "3" for a name such as `FSDP::all_gather (model.layers.3)`, and otherwise ""."""
    match = re.search(r"\.(\d+)\)$", name)
    return match[1] if match else ""


def find_block_labels(events: list[Event]) -> LabelChanges:
    forward_hooks = filter_by_name(events, "FSDP::(pre|post)_forward")
    backward_hooks = filter_by_name(events, "FSDP::(pre|root_post)_backward")
    return {
        "forward": [
            (hook.start, parse_block_index(hook.name) if "::pre" in hook.name else "")
            for hook in forward_hooks
        ],
        "backward": [(hook.start, parse_block_index(hook.name)) for hook in backward_hooks],
    }


def find_micro_batch_labels(events: list[Event]) -> LabelChanges:
    # Some schedules name their actions: PP:1F0 is stage 1's forward pass of the first micro-batch.
    # B is a full backward pass, and I and W are its parts for the inputs and for the weights.
    changes = []
    for event in filter_by_name(events, "PP:"):
        if match := re.fullmatch(r"PP:\d+([FBIW])(\d+)", event.name):
            prefix = "W" if match[1] == "W" else ""
            changes.append((event.start, f"{prefix}{int(match[2]) + 1}"))
    if changes:
        return {"forward": changes, "backward": changes}
    # The other schedules run the micro-batches in order, and FSDP's root hooks delimit each pass.
    forward_starts = [event.start for event in filter_by_name(events, "FSDP::root_pre_forward")]
    backward_ends = [event.end for event in filter_by_name(events, "FSDP::root_post_backward")]
    labels = [str(index + 1) for index in range(len(forward_starts))]
    return {
        "forward": list(zip(forward_starts, labels, strict=True)),
        "backward": list(zip([-math.inf, *backward_ends], [*labels, ""], strict=False)),
    }


class HostActivity:
    """Answers queries about the host events of one step."""

    def __init__(self, events: list[Event]) -> None:
        self.backward_intervals = IntervalSet(filter_by_name(events, BACKWARD_PATTERN))
        self.fsdp_intervals = IntervalSet(filter_by_name(events, "FSDP::"))
        self.dtensor_intervals = IntervalSet(filter_by_name(events, "_c10d_functional::"))
        self.uses_ddp = bool(filter_by_name(events, "DistributedDataParallel"))
        self.fsdp_calls = filter_by_name(events, r"FSDP::(all_gather|post_backward_reduce)\b")
        if filter_by_name(events, "c10d::send"):
            self.label_changes = find_micro_batch_labels(events)
        else:
            self.label_changes = find_block_labels(events)

    def get_phase(self, time: float) -> str:
        if time in self.backward_intervals:
            return "backward"
        return "update" if time >= self.backward_intervals.ends[-1] else "forward"

    def get_label(self, time: float) -> str:
        """Return the index of the running block, or in a pipeline the micro-batch's number."""
        changes = self.label_changes.get(self.get_phase(time), [])
        index = bisect_right(changes, time, key=lambda change: change[0])
        return changes[index - 1][1] if index else ""

    def get_caller(self, kind: str, time: float) -> str:
        """Return the parallelism that called a collective at `time`."""
        if kind in ("send", "receive"):
            return "pipeline"
        if time in self.dtensor_intervals:
            return "other" if kind == "all-to-all" or self.get_phase(time) == "update" else "TP"
        if time in self.fsdp_intervals:
            return "HSDP" if kind == "all-reduce" else "FSDP"
        return "DDP" if self.uses_ddp and time in self.backward_intervals else "other"

    def get_communicated_block(self, time: float) -> str:
        """Return the index of the block that FSDP is gathering or reducing at `time`, or ""."""
        index = bisect_right(self.fsdp_calls, time, key=lambda event: event.start)
        if index and time < self.fsdp_calls[index - 1].end:
            return parse_block_index(self.fsdp_calls[index - 1].name)
        return ""
