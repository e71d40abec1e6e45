"""This is `torchrun`, with the same options and environment variables, except that:

- Only a requested stop waits for GRACE seconds. After a crash, the other ranks are killed sooner.
- A first Ctrl-C lets the ranks save, and a second one kills them.
- A rank's exit status 2 means that it has printed an `error:` line. There is no restart or summary.
- --numa-binding is skipped where it cannot work.
- On Linux, the ranks end with this process, even after `kill -9`.
- On Linux without a GPU, the libraries are imported once, and the first ranks are forked.

Chapter 02 and all later ones have the same copy of this file, and their launch.sh calls it.
"""

# ruff: noqa: E402
import signal

signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during the imports prints no traceback.

import ctypes
import logging
import os
import subprocess
import sys
import threading
import time
import warnings
from argparse import Namespace
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NoReturn

from launch import check_gpus, count_gpus, import_libraries, run_script
from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException, SubprocessContext
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

GRACE_SECONDS = float(os.environ.get("GRACE") or 120)
# After a crash nothing can be saved, but the other ranks may print their errors.
CRASH_SECONDS = 10
# An elastic job saves when a node joins, which looks like another node's crash.
RESIZE_SECONDS = 60
USAGE_ERROR_STATUS = 2
PR_SET_PDEATHSIG = 1
HOST = os.uname().nodename
prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None

idle_ranks: list["ForkedRank"] = []
started_ranks: list[Any] = []

# ---- Starting ranks


def end_with_parent() -> None:
    if prctl:
        prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class ForkedRank:
    """A copy of this process that waits for its command. It has the methods of Popen in use."""

    def __init__(self) -> None:
        self.returncode: int | None = None
        receiver, self.sender = Pipe(duplex=False)
        # The only threads so far are those of OpenBLAS and jemalloc, which are safe to fork.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid == 0:
            end_with_parent()
            os.setsid()
            command, environment = receiver.recv()
            os.environ.update(environment)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            run_script(command)
            sys.exit()

    def poll(self) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        while self.poll() is None:  # stop_ranks enforces the timeout.
            time.sleep(0.01)


def fork_ranks(script: str, rank_count: int) -> None:
    """Import what the script imports, and fork. This must precede torchrun's threads, because a
    process that is forked while one of them looks up a host name inherits a lock that it holds."""
    import_libraries(script)
    idle_ranks.extend([ForkedRank() for _ in range(rank_count)])


def start_rank(handler: Any, args: tuple[str, ...], env: dict[str, str]) -> Any:
    is_plain_script = args[:2] == (sys.executable, "-u") and args[2] != "-m"
    rank: Any
    if idle_ranks and is_plain_script and not (handler._stdout or handler._stderr):
        rank = idle_ranks.pop(0)
        rank.sender.send((list(args[2:]), env))
    else:
        options = {"env": env, "stdout": handler._stdout, "stderr": handler._stderr}
        rank = subprocess.Popen(args, start_new_session=True, preexec_fn=end_with_parent, **options)
    started_ranks.append(rank)
    return rank


def try_numa_binding(command: tuple[str, ...], **options: Any) -> tuple[str, ...]:
    """torchrun would fail without numactl, or where sysfs does not give the GPU's NUMA node."""
    try:
        return original_bind(command, **options)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"warning: a rank on {HOST} is not bound to a NUMA node: {error}", file=sys.stderr)
        return command


# ---- Stopping ranks


def kill_ranks(*signal_arguments: Any) -> None:
    for rank in started_ranks:
        if rank.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises that for a zombie.
                os.killpg(rank.pid, signal.SIGKILL)


def request_stop(*signal_arguments: Any) -> None:
    signal.signal(signal.SIGINT, kill_ranks)
    print("Stopping. Press Ctrl-C again to exit without a save.", file=sys.stderr)
    raise SignalException("Ctrl-C", signal.SIGINT)  # torchrun sends it to the ranks, and waits.


def stop_ranks(context: Any, death_sig: signal.Signals, timeout: int = 0) -> None:
    """Signal the ranks, kill them after a timeout that suits the cause, and wait for their exit."""
    seconds: float = CRASH_SECONDS
    if isinstance(sys.exception(), SignalException):
        seconds = GRACE_SECONDS
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm repeats it while the ranks save.
    elif ":" in torchrun_args.nnodes and not context._failures:
        seconds = min(GRACE_SECONDS, RESIZE_SECONDS)
    timer = threading.Timer(seconds, kill_ranks)
    timer.start()
    try:  # A killed rank can take long to release its memory and the lock on --out.
        original_close(context, death_sig, int(seconds) + 300)
    finally:
        timer.cancel()


def monitor_ranks(agent: Any, worker_group: Any) -> Any:
    result = original_monitor(agent, worker_group)
    if any(failure.exitcode == USAGE_ERROR_STATUS for failure in result.failures.values()):
        if worker_group.group_world_size > 1:  # The other nodes' launchers still poll the store.
            agent._exit_barrier_timeout = 30
            agent._exit_barrier()
            time.sleep(1)
        exit_at_once(1)
    for rank, failure in result.failures.items():  # The summary covers only the last attempt.
        print(f"rank {rank} on {HOST} exited with status {failure.exitcode}", file=sys.stderr)
    return result


def exit_at_once(status: int) -> NoReturn:
    """Skip the interpreter's teardown, which takes a second. All output here is unbuffered."""
    os._exit(status)


def prepare_ranks(args: Namespace) -> None:
    rank_count = int(args.nproc_per_node)
    if not count_gpus():
        # macOS's system libraries do not survive a fork, nor does CUDA.
        if sys.platform == "linux":
            fork_ranks(args.training_script, rank_count)
    elif Path(args.training_script).name != "check_cluster.py":  # It reports on all nodes' GPUs.
        check_gpus(rank_count)


if __name__ == "__main__":
    torchrun_args = torchrun.parse_args(sys.argv[1:])
    prepare_ranks(torchrun_args)

    original_bind = subprocess_handler._maybe_wrap_command_args_with_numa_binding
    original_close = SubprocessContext._close
    original_monitor = LocalElasticAgent._monitor_workers
    for owner, name, replacement in [
        (subprocess_handler.SubprocessHandler, "_popen", start_rank),
        (subprocess_handler, "_maybe_wrap_command_args_with_numa_binding", try_numa_binding),
        (SubprocessContext, "_close", stop_ranks),
        (LocalElasticAgent, "_monitor_workers", monitor_ranks),
    ]:
        setattr(owner, name, replacement)
    for name in ("torch.distributed.elastic.multiprocessing.api", "torch.numa.binding"):
        logging.getLogger(name).disabled = True  # The functions above report these events.
    torchrun_args.signals_to_handle = torchrun_args.signals_to_handle.replace("SIGINT,", "")
    signal.signal(signal.SIGINT, request_stop)
    try:
        torchrun.run(torchrun_args)
    except SignalException as request:
        exit_at_once(128 + request.sigval)
    except ChildFailedError as summary:  # It names each failed rank, its host and its traceback.
        print(summary, file=sys.stderr)
        exit_at_once(1)
    exit_at_once(0)
