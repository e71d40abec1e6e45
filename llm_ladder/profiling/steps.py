"""Extracts one step of one rank from a trace: what it computed, and what it sent.

On a CPU, computation is the operators of the main thread, and gloo's events time the collectives.
On a GPU both are kernels, and a kernel belongs to the phase in which the host launched it.
"""

import math
import re
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.profiling.events import (
    BACKWARD_PATTERN,
    UPDATE_PATTERN,
    Event,
    filter_by_name,
    find_training_steps,
    read_trace,
)
from llm_ladder.profiling.host_activity import HostActivity
from llm_ladder.profiling.intervals import IntervalSet

# By the substring in an operator's or a kernel's name, in lower case and without underscores.
COLLECTIVE_KINDS = {
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "sendrecv": "receive",  # NCCL has one kernel for both, which mostly waits to receive.
    "send": "send",
    "recv": "receive",
}
# By the dtype names in operators' inputs and in NCCL's records. Any other dtype has one byte.
ITEM_SIZES = {
    **dict.fromkeys(["double", "long int", "long long", "long"], 8),
    **dict.fromkeys(["float", "int"], 4),
    **dict.fromkeys(["c10::bfloat16", "bfloat16", "c10::half", "half"], 2),
}


class Span(NamedTuple):
    start: float
    end: float
    kind: str  # a phase, a collective, or "copy" between the host and the GPU
    label: str = ""  # the index of a block, or in a pipeline the number of a micro-batch


class CollectiveCall(NamedTuple):
    name: str  # the caller and the collective, such as "FSDP all-gather"
    sent_bytes: float  # by this rank, under a ring algorithm


@dataclass(frozen=True)
class RankStep:
    rank: int
    world_size: int
    number: int  # counted from 1 at the launch
    host: str
    base_time: float
    start: float
    end: float
    is_on_gpu: bool
    has_kernels: bool  # Without kernels, `computation` is the host's, even on a GPU.
    computation: list[Span]
    communication: list[Span]
    background_updates: list[Span]  # on a host thread, under --cpu-offload
    calls: list[CollectiveCall]


def get_collective_kind(name: str) -> str:
    normalized = name.lower().replace("_", "")
    return next((kind for key, kind in COLLECTIVE_KINDS.items() if key in normalized), "")


def compute_sent_bytes(kind: str, full_bytes: float, group_size: int) -> float:
    """`full_bytes` is the tensor's size after an all-gather, or before a reduction."""
    if kind in ("send", "broadcast"):
        return full_bytes if group_size > 1 else 0
    pass_count = 2 if kind == "all-reduce" else 1
    return pass_count * full_bytes * (group_size - 1) / group_size


def count_elements(shape: list[Any]) -> int:
    """`shape` is that of a tensor, or a list of such shapes."""
    if shape and isinstance(shape[0], list):
        return sum(map(count_elements, shape))
    return math.prod(shape)


def find_next_event(events: list[Event], time: float) -> Event | None:
    index = bisect_right(events, time, key=lambda event: event.start)
    return events[index] if index < len(events) else None


class StepParser:
    """Finds the computation and the collectives among the events of one step."""

    def __init__(self, events: list[Event], main_thread: object, info: dict[str, Any]) -> None:
        self.events = events
        self.main_thread = main_thread
        self.host_events = [e for e in events if e.category in ("cpu_op", "user_annotation")]
        self.activity = HostActivity(self.host_events)
        self.world_size: int = info.get("world_size", 1)
        # A mesh axis that spans all ranks has no process group of its own.
        groups = info.get("pg_config", [])
        self.group_sizes = {group["pg_desc"]: group["pg_size"] for group in groups}
        self.communication: list[Span] = []
        self.calls: list[CollectiveCall] = []

    def add_call(self, kind: str, time: float, full_bytes: float, group_size: int) -> None:
        if kind != "receive":  # The sender counts it.
            name = f"{self.activity.get_caller(kind, time)} {kind}"
            sent_bytes = compute_sent_bytes(kind, full_bytes, group_size)
            self.calls.append(CollectiveCall(name, sent_bytes))

    def create_computation_span(self, start: float, end: float, launch_time: float) -> Span:
        phase = self.activity.get_phase(launch_time)
        return Span(start, end, phase, self.activity.get_label(launch_time))

    def parse_nccl_calls(self) -> list[Event]:
        """Add NCCL's calls, and return their records."""
        records = []
        for record in filter_by_name(self.host_events, "record_param_comms"):
            args = record.args
            if kind := get_collective_kind(args.get("Collective name", "")):  # not for a wait
                element_count = max(args["In msg nelems"], args["Out msg nelems"])
                item_size = ITEM_SIZES.get(args["dtype"].lower(), 1)
                self.add_call(kind, record.start, element_count * item_size, args["Group size"])
                records.append(record)
        return records

    def parse_gloo_calls(self, nccl_records: list[Event]) -> list[tuple[float, float]]:
        """Add gloo's calls and transfers, and return when the main thread may be blocked on one."""
        transfers = filter_by_name(self.host_events, "gloo:")
        main_events = [
            event
            for event in self.host_events
            if event.thread == self.main_thread and not event.name.startswith("gloo:")
        ]
        blocked_intervals = []
        for call in filter_by_name(self.host_events, "c10d::"):
            kind = get_collective_kind(call.name)
            nccl_record = find_next_event(nccl_records, call.start)
            if not kind or (nccl_record and nccl_record.start < call.end):
                continue
            transfer = self.parse_gloo_call(kind, call, transfers)
            next_event = find_next_event(main_events, call.end)
            resume_time = min(next_event.start if next_event else math.inf, transfer.end)
            blocked_intervals.append((call.start, max(call.end, resume_time)))
        return blocked_intervals

    def parse_gloo_call(self, kind: str, call: Event, transfers: list[Event]) -> Event:
        """Add one call, and remove its transfer from `transfers` and return it."""
        # These take an output and then an input. The other collectives work in place.
        tensor_count = 2 if kind in ("all-gather", "reduce-scatter", "all-to-all") else 1
        sizes = [count_elements(shape) for shape in call.args["Input Dims"][:tensor_count]]
        # No id links a call to its transfer on another thread, so they match by order and size.
        for transfer in transfers:
            is_later = transfer.start >= call.start
            if is_later and count_elements(transfer.args["Input Dims"]) == sizes[-1]:
                break
        else:
            raise ValueError(f"it has no transfer for a call of {call.name}")
        transfers.remove(transfer)
        item_size = ITEM_SIZES.get(transfer.args["Input type"][0].lower(), 1)
        group_size = self.infer_group_size(kind, call, sizes)
        self.add_call(kind, call.start, max(sizes) * item_size, group_size)
        label = self.activity.get_communicated_block(call.start)
        self.communication.append(Span(transfer.start, transfer.end, kind, label))
        return transfer

    def infer_group_size(self, kind: str, call: Event, sizes: list[int]) -> int:
        """Gloo does not record the size of a call's process group."""
        if kind == "all-to-all":
            return self.group_sizes.get("mesh_cp", self.group_sizes.get("mesh_ep", self.world_size))
        if max(sizes) > min(sizes) > 0:
            return max(sizes) // min(sizes)
        caller = self.activity.get_caller(kind, call.start)
        group_name = {"TP": "mesh_tp", "HSDP": "mesh_replica"}.get(caller)
        return self.group_sizes.get(group_name, self.world_size)

    def parse_cpu_computation(self, blocked_intervals: list[tuple[float, float]]) -> list[Span]:
        threads = {event.thread for event in filter_by_name(self.host_events, BACKWARD_PATTERN)}
        threads.add(self.main_thread)
        operators = [e for e in self.host_events if e.thread in threads and e.category == "cpu_op"]
        waits = filter_by_name(operators, "_c10d_functional::wait_tensor")
        busy_intervals = IntervalSet(operators) - IntervalSet([*blocked_intervals, *waits])
        return [self.create_computation_span(start, end, start) for start, end in busy_intervals]

    def parse_background_updates(self) -> list[Span]:
        """Return the optimizer steps on other threads, if the profiler has recorded those."""
        updates = filter_by_name(self.host_events, UPDATE_PATTERN)
        return [
            Span(update.start, update.end, "background update")
            for update in updates
            if update.thread != self.main_thread
        ]

    def parse_device_events(self, device_events: list[Event]) -> list[Span]:
        """Return the compute kernels. NCCL's kernels and host copies count as communication."""
        launch_times = {
            event.args.get("correlation"): event.start
            for event in self.events
            if event.category in ("cuda_runtime", "cuda_driver")
        }
        computation = []
        for start, end, name, _, _, args in device_events:
            launch_time = launch_times.get(args["correlation"])
            if launch_time is None:  # Another step launched it.
                continue
            if name.startswith("nccl"):
                label = self.activity.get_communicated_block(launch_time)
                kind = get_collective_kind(args.get("Collective name", ""))
                if kind := kind or get_collective_kind(name):
                    self.communication.append(Span(start, end, kind, label))
            elif re.match("Memcpy (HtoD|DtoH)", name):
                self.communication.append(Span(start, end, "copy"))
            else:
                computation.append(self.create_computation_span(start, end, launch_time))
        return computation


def read_step(path: Path, number: int | None = None) -> RankStep:
    """Read step `number`, or else the shortest, which is the least likely to save or compile."""
    trace = read_trace(path)
    steps = find_training_steps(trace.events)
    if not steps or (number and number not in steps):
        missing = f"step {number}" if number else "training step"
        raise UsageError(f"{path} has no {missing}. Run five steps or more with --profile.")
    number = number or min(steps, key=lambda number: steps[number].end - steps[number].start)
    step = steps[number]
    step_events = [event for event in trace.events if step.start <= event.start < step.end]
    device_events = [event for event in trace.events if event.category in ("kernel", "gpu_memcpy")]
    parser = StepParser(step_events, step.thread, trace.distributed_info)
    with translate_errors(f"cannot parse {path}", "Open it in Perfetto.", (ValueError, KeyError)):
        nccl_records = parser.parse_nccl_calls()
        blocked_intervals = parser.parse_gloo_calls(nccl_records)
        if device_events:
            computation = parser.parse_device_events(device_events)
        else:
            computation = parser.parse_cpu_computation(blocked_intervals)
    return RankStep(
        rank=trace.distributed_info.get("rank", 0),
        world_size=parser.world_size,
        number=number,
        host=trace.host,
        base_time=trace.base_time,
        start=step.start,
        end=max([step.end, *(span.end for span in computation)]),  # A GPU ends after its host.
        is_on_gpu=bool(device_events) or trace.distributed_info.get("backend") == "nccl",
        has_kernels=bool(device_events),
        computation=computation,
        communication=sorted(parser.communication),
        background_updates=parser.parse_background_updates(),
        calls=parser.calls,
    )
