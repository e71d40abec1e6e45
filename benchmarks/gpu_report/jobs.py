"""Starts the report's processes, under the scheduler and a deadline."""

import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_report.scheduler import GpuScheduler, Reservation
from benchmarks.processes import Command, CommandError, Variables, create_environment
from benchmarks.steps import Recording, StepCounts, get_probe_command, read_recording

# A timed job imports and tokenizes while earlier ones have the GPU, and holds a CUDA context.
MAX_TIMED_PROCESS_COUNT = 5
WAITING_CONTEXTS_GB = 3
SINGLE_THREAD_VARIABLES = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


class SkippedError(Exception):
    """A job cannot run here, or not before the deadline."""


@dataclass(frozen=True)
class ProbedJob:
    name: str
    command: Command  # a script and its flags, except --out
    memory_gb: float
    counts: StepCounts
    variables: Variables = field(default_factory=dict)


@dataclass(frozen=True)
class ProbedResult:
    recording: Recording
    out: Path


def kill_process_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class JobRunner:
    def __init__(
        self, memory_gb: float, worker_count: int, directory: Path, log_path: Path, profiles: bool
    ) -> None:
        self.scheduler = GpuScheduler(memory_gb - WAITING_CONTEXTS_GB)
        self.directory = directory
        self.log_path = log_path
        self.profiles = profiles
        self.untimed_pool = ThreadPoolExecutor(worker_count)
        self.timed_pool = ThreadPoolExecutor(min(worker_count, MAX_TIMED_PROCESS_COUNT))
        self.futures: list[Future[Any]] = []
        self.warm_ups: list[Future[Any]] = []
        self.warm_ups_done: Future[None] = Future()
        self.processes: list[subprocess.Popen[bytes]] = []
        self.lock = threading.Lock()
        self.is_stopped = False
        self.start_time = time.time()

    def create_directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.directory))

    def write_log(self, text: str) -> None:
        with self.lock, self.log_path.open("a") as file:
            print(f"{time.time() - self.start_time:4.0f} s: {text}", file=file)

    def stop_processes(self) -> None:
        """Kill the running processes, and start no more."""
        with self.lock:
            self.is_stopped = True
            for process in self.processes:
                if process.poll() is None:
                    kill_process_tree(process.pid)

    def run_process(
        self,
        name: str,
        command: Command,
        variables: Variables,
        serve: Callable[[], None] | None = None,
        descriptors: tuple[int, ...] = (),
    ) -> None:
        """Run `command`, and meanwhile `serve`, which must return when the process has ended."""
        caches = {"HF_DATASETS_CACHE": str(self.directory / "datasets")}
        options: dict[str, Any] = {"env": create_environment(caches | variables)}
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            options |= {"stdout": output, "stderr": output, "pass_fds": descriptors}
            with self.lock:
                if self.is_stopped:
                    raise SkippedError("out of time")
                process = subprocess.Popen(list(map(str, command)), **options)
                self.processes.append(process)
            if serve:
                serve()
            status = process.wait()
            output.seek(0)
            error = CommandError(status, output.read())
        if status and self.is_stopped:
            raise SkippedError("out of time")
        self.write_log(f"{name}: status {status}\n{error.output[-8000:]}" if status else name)
        if status:
            raise error

    def run_untimed(
        self, name: str, command: Command, variables: Variables, memory_gb: float
    ) -> None:
        reservation = Reservation(memory_gb)
        if memory_gb:
            self.scheduler.acquire_memory(reservation)
        try:
            self.run_process(name, command, SINGLE_THREAD_VARIABLES | variables)
        finally:
            self.scheduler.release(reservation)

    def serve_requests(
        self,
        sockets: tuple[socket.socket, socket.socket],
        reservation: Reservation,
        prerequisites: list[Future[Any]],
    ) -> None:
        """Answer the requests of probe.py's SchedulerClient, until its process ends."""
        connection, client_connection = sockets
        client_connection.close()
        with suppress(ConnectionError):
            for request in connection.makefile():
                if request == "memory\n":
                    wait(prerequisites)
                    self.scheduler.acquire_memory(reservation)
                else:
                    self.scheduler.acquire_exclusive_use(reservation)
                connection.sendall(b"1")

    def run_probed(
        self, job: ProbedJob, memory_gb: float, prerequisites: list[Future[Any]]
    ) -> ProbedResult:
        directory = self.create_directory()
        reservation = Reservation(memory_gb)
        sockets = socket.socketpair()
        descriptor = sockets[1].fileno()
        options = ["--profile"] if self.profiles and job.counts.warm_up else []
        probe = get_probe_command(directory, job.counts, "--scheduler", descriptor, *options)
        command = [sys.executable, *probe, *job.command, "--out", directory / "run"]
        variables = SINGLE_THREAD_VARIABLES | job.variables
        serve = partial(self.serve_requests, sockets, reservation, prerequisites)
        try:
            with sockets[0], sockets[1]:
                self.run_process(job.name, command, variables, serve, (descriptor,))
        finally:
            self.scheduler.release(reservation)
        if options:
            rows = json.loads((directory / "profile").read_text())
            lines = [f"{ms:9.2f} ms {count:5} x {kernel[:150]}" for ms, count, kernel in rows]
            self.write_log("\n".join([f"one step of {job.name}:", *lines]))
        return ProbedResult(read_recording(directory, job.counts, 0), directory / "run")

    def run_timed(self, job: ProbedJob, prerequisites: list[Future[Any]]) -> ProbedResult:
        try:
            return self.run_probed(job, job.memory_gb, prerequisites)
        except CommandError as error:
            if "out of memory" not in error.output:
                raise
        # The memory of this job or another was underestimated, so this one gets the whole GPU.
        return self.run_probed(job, self.scheduler.memory_gb, prerequisites)

    def submit_untimed[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        self.futures.append(future := self.untimed_pool.submit(function, *arguments))
        return future

    def submit_warm_up(self, job: ProbedJob) -> None:
        """Run a job only to fill the compilers' caches."""
        self.warm_ups.append(self.submit_untimed(self.run_probed, job, job.memory_gb, []))

    def submit_timed(self, job: ProbedJob) -> Future[ProbedResult]:
        """The job starts at once, but gets no memory before the next call of allow_timed_jobs."""
        future = self.timed_pool.submit(self.run_timed, job, [self.warm_ups_done])
        self.futures.append(future)
        return future

    def allow_timed_jobs(self) -> None:
        """Let the timed jobs use the GPU when all warm-up jobs so far have ended."""
        done, self.warm_ups_done = self.warm_ups_done, Future()
        waiter = self.untimed_pool.submit(wait, list(self.warm_ups))
        waiter.add_done_callback(lambda _: done.set_result(None))

    def skip_job(self, reason: str) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_exception(SkippedError(reason))
        return future
