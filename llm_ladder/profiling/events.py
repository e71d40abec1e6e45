"""Parses a trace file of torch's profiler. All times are in microseconds."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from llm_ladder.errors import UsageError, translate_errors

BACKWARD_PATTERN = r"autograd::engine::evaluate_function|FSDP::\w*backward|PP:\d+[BIW]\d"
UPDATE_PATTERN = r"Optimizer\.step#"


class Event(NamedTuple):
    start: float
    end: float
    name: str
    category: str
    thread: object
    args: dict[str, Any]


class Trace(NamedTuple):
    events: list[Event]  # sorted by start time
    distributed_info: dict[str, Any]
    host: str
    base_time: float  # the Unix time at which the trace's clock read 0


def filter_by_name(events: list[Event], pattern: str) -> list[Event]:
    regex = re.compile(pattern)
    return [event for event in events if regex.match(event.name)]


def parse_trace_json(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        # torch writes the file's own path as the last value, `traceName`, without escaping it.
        head, separator, _ = text.partition('"traceName": "')
        if not separator:
            raise
        return json.loads(head + separator + '"}')


def parse_event(record: dict[str, Any]) -> Event:
    start = record["ts"]
    end = start + record["dur"]
    return Event(start, end, record["name"], record["cat"], record["tid"], record.get("args", {}))


def read_trace(path: Path) -> Trace:
    remedy = "It is truncated or corrupt: wait until it is written, or run again with --profile."
    error_types = ValueError, KeyError, TypeError, AttributeError
    with translate_errors(f"cannot read {path}", remedy, error_types):
        content = parse_trace_json(path.read_text(encoding="utf-8", errors="replace"))
        events = [parse_event(item) for item in content["traceEvents"] if item.get("ph") == "X"]
    if events and not content.get("record_shapes"):
        raise UsageError(f"{path} lacks tensor shapes. Run a newer script with --profile.")
    return Trace(
        events=sorted(events, key=lambda event: event.start),
        distributed_info=content.get("distributedInfo", {}),
        host=content.get("host_name", ""),
        base_time=content.get("baseTimeNanoseconds", 0) / 1000,
    )


def find_training_steps(events: list[Event]) -> dict[int, Event]:
    """Return the steps by number. Each ends after its update, before it logs or evaluates."""
    host_events = [event for event in events if not event.category.startswith("gpu_")]
    backward_starts = [event.start for event in filter_by_name(host_events, BACKWARD_PATTERN)]
    updates = filter_by_name(host_events, UPDATE_PATTERN)
    steps = {}
    for step in filter_by_name(host_events, r"ProfilerStep#\d+$"):
        starts = [start for start in backward_starts if step.start <= start < step.end]
        if not starts:
            continue
        # There is no such update if fp16 skips it, or if it overlaps the next forward pass.
        update_ends = [
            update.end
            for update in updates
            if update.thread == step.thread and starts[-1] <= update.start < step.end
        ]
        number = int(step.name.partition("#")[2]) + 1
        steps[number] = step._replace(end=max(update_ends, default=step.end))
    return steps
