"""Runs any PyTorch training script, and records its steps, so that all have the same clock.

    python probe.py --records DIRECTORY [--steps N] -- SCRIPT [flags]

A step ends with the first optimizer update after a backward pass. Each rank then adds a record,
which it writes to DIRECTORY/RANK.json in the end. With --steps, the process exits after that many
steps, before the script writes a checkpoint.
"""

import argparse
import ctypes
import json
import os
import re
import resource
import runpy
import socket
import sys
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch.optim import optimizer as optimizer_module

PROFILE_ROW_COUNT = 25


def get_host_peak_bytes() -> int:
    """On Linux, ru_maxrss would include the peak of the parent process."""
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def read_null_gpu_counters() -> dict[str, int]:
    if "NULL_GPU_COUNT" not in os.environ:
        return {}
    driver = ctypes.CDLL("libcuda.so.1")
    names = ("launches", "syncs", "event_waits")
    return {name: ctypes.c_long.in_dll(driver, f"null_gpu_{name}").value for name in names}


def count_compilations() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["frames"]["total"] if dynamo else 0


def call_before(owner: Any, name: str, callback: Callable[..., Any]) -> None:
    """Make the function `name` of `owner` pass its arguments to `callback` first."""
    function = getattr(owner, name)

    @wraps(function)
    def call_both(*arguments: Any, **options: Any) -> Any:
        callback(*arguments, **options)
        return function(*arguments, **options)

    setattr(owner, name, call_both)


class SchedulerClient:
    """Asks gpu_report's scheduler for the GPU's memory, and later for its exclusive use."""

    def __init__(self, descriptor: int) -> None:
        import transformers

        self.connection = socket.socket(fileno=descriptor)
        self.connection.set_inheritable(False)
        self.memory_time: float | None = None
        # These calls precede all large allocations, and follow the imports and the tokenization.
        call_before(torch.nn.Module, "to", self.check_devices)
        call_before(torch.nn.Module, "to_empty", self.check_devices)
        call_before(transformers.modeling_utils, "check_and_set_device_map", self.check_devices)
        call_before(torch.optim.Optimizer, "__init__", self.wait_for_memory)

    def send_request(self, request: str) -> None:
        self.connection.sendall(f"{request}\n".encode())
        if not self.connection.recv(1):  # The scheduler's process has ended.
            os._exit(1)

    def check_devices(self, *arguments: Any, **options: Any) -> None:
        devices = [x for x in (*arguments, *options.values()) if isinstance(x, torch.device)]
        if any(device.type == "cuda" for device in devices):
            self.wait_for_memory()

    def wait_for_memory(self, *arguments: Any, **options: Any) -> None:
        if self.memory_time is None:
            self.send_request("memory")
            self.memory_time = time.time()


class StepRecorder:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.records: list[dict[str, Any]] = []
        self.has_gradients = False
        self.profiler: torch.profiler.profile | None = None
        self.scheduler = SchedulerClient(args.scheduler) if args.scheduler else None
        optimizer_module._global_optimizer_post_hooks.clear()  # The null GPU's takes host time.
        optimizer_module.register_optimizer_step_post_hook(self.end_step)
        call_before(torch.autograd, "backward", self.note_backward)
        if args.forward_times:
            torch.nn.modules.module.register_module_forward_pre_hook(self.note_forward)

    def note_backward(self, *arguments: Any, **options: Any) -> None:
        self.has_gradients = True

    def note_forward(self, *arguments: Any) -> None:
        if self.records:
            self.records[-1].setdefault("next_forward_time", time.time())

    def end_step(self, *arguments: Any) -> None:
        if not self.has_gradients:  # With --cpu-offload, each block has an update of its own.
            return
        self.has_gradients = False
        if self.profiler:
            self.write_profile(self.profiler)
            self.exit_process()
        step = len(self.records) + 1
        counters = read_null_gpu_counters()
        if torch.cuda.is_initialized() and step in (self.args.warm_up_steps, self.args.steps):
            torch.cuda.synchronize()  # The steps in between run as they would without the probe.
            counters = counters if step == self.args.steps else read_null_gpu_counters()
        record: dict[str, Any] = {"end_time": time.time(), "compilations": count_compilations()}
        if self.scheduler and step == self.args.warm_up_steps:
            self.scheduler.send_request("exclusive")
        record |= {"time": time.time(), "cpu_time": time.process_time()}
        self.records.append(record | counters)
        if step == self.args.steps:
            self.write_records()
            if not self.args.profile:
                self.exit_process()
            self.profiler = torch.profiler.profile()
            self.profiler.start()

    def write_profile(self, profiler: torch.profiler.profile) -> None:
        torch.cuda.synchronize()
        profiler.stop()
        events = profiler.key_averages()
        kernels = [event for event in events if event.device_type.name == "CUDA"]
        kernels.sort(key=lambda event: -event.device_time_total)
        rows = [[k.device_time_total / 1000, k.count, k.key] for k in kernels[:PROFILE_ROW_COUNT]]
        (self.args.records / "profile").write_text(json.dumps(rows))

    def write_records(self) -> None:
        content: dict[str, Any] = {"steps": self.records}
        content["memory_time"] = self.scheduler and self.scheduler.memory_time
        content["peak_gb"] = (torch.cuda.max_memory_allocated() or get_host_peak_bytes()) / 1e9
        content["reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
        path = self.args.records / f"{os.environ.get('RANK', 0)}.partial"
        path.write_text(json.dumps(content))
        path.rename(path.with_suffix(".json"))

    def exit_process(self) -> None:
        """Wait for the ranks of this node, which may still be receiving from this one."""
        rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        while self.args.has_peers and len([*self.args.records.glob("*.json")]) < rank_count:
            time.sleep(0.01)
        os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--records", type=Path, required=True, help="an empty directory")
    add("--steps", type=int, help="exit after this many, warm-up steps included")
    add("--warm-up-steps", type=int, default=0, help="the steps before the timed ones")
    add("--forward-times", action="store_true", help="record when each step's forward pass starts")
    add("--profile", action="store_true", help="list the GPU's kernels in one further step")
    add("--scheduler", type=int, help="the file descriptor of a socket to gpu_report")
    add("command", nargs="+", help="the script and its flags, after --")
    args = parser.parse_args()
    args.has_peers = "RANK" in os.environ  # The rehearsal sets it later, for ranks that are fake.
    sys.argv = args.command
    sys.path[0] = str(Path(args.command[0]).resolve().parent)
    recorder = StepRecorder(args)
    runpy.run_path(args.command[0], run_name="__main__")
    recorder.write_records()


if __name__ == "__main__":
    main()
