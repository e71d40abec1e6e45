"""Derives a job's status from its run directory, which is only read."""

import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from llm_ladder.formats.metrics import (
    METRICS_FILE,
    Metrics,
    StepMetrics,
    get_curve,
    parse_step_metrics,
)
from llm_ladder.monitoring.line_reader import LineReader
from llm_ladder.monitoring.run_lock import is_locked
from llm_ladder.monitoring.stack_dumps import StackDumps, read_stack_dumps

LOG_FILE = "train.log"
RECENT_STEP_COUNT = 20  # The throughput is averaged over this many steps.
# A job is overdue after writing nothing for STALL_STEP_COUNT step times, and for at least a minute.
STALL_STEP_COUNT = 5
STALL_SECONDS = 60
FIRST_STEP_STALL_SECONDS = 600  # The first step also compiles.

TIMESTAMP = r"\d\d-\d\d \d\d:\d\d:\d\d "
START_PATTERN = re.compile(TIMESTAMP + r"(?!step ).*\bat step (\d+) of (\d+)")
STEP_PATTERN = re.compile(TIMESTAMP + r"step \d+ ")
FINISH_PATTERN = re.compile(TIMESTAMP + r"(?!step )(wrote .*|.* holds step \d+ already)$")
STOP_PATTERN = re.compile(TIMESTAMP + r"((?:stopped after step \d+|error: |interrupted\b).*)")


class Checkpoint(NamedTuple):
    step: int
    age_seconds: float


@dataclass(frozen=True)
class RunStatus:
    step: int
    max_steps: int | None  # None until the job has loaded its data
    launch_step_count: int  # the steps that were taken since the job last started
    recent_metrics: Metrics  # oldest first
    last_evaluation: StepMetrics | None
    last_checkpoint: Checkpoint | None
    exit_message: str  # the log line that says how the job ended, or "" while it has not
    is_finished: bool  # whether the job ended by exporting the model
    is_locked: bool | None  # None if unknown
    was_locked: bool  # whether an earlier poll saw this job hold the lock
    inactive_seconds: float  # since the last write to the log or the metrics
    stack_dumps: StackDumps

    def get_recent_values(self, key: str) -> dict[int, float]:
        """Return a metric by step, without the steps in --skip-steps, which take no time."""
        records = [record for record in self.recent_metrics if record["loss"] is not None]
        return get_curve(records, key)

    def compute_mean(self, key: str) -> float | None:
        values = self.get_recent_values(key).values()
        return fmean(values) if values else None

    @property
    def tokens_per_second(self) -> float | None:
        """The recent steps' tokens divided by their seconds."""
        seconds = self.get_recent_values("step_s")
        throughputs = self.get_recent_values("tokens_per_s")
        steps = [step for step in throughputs if seconds.get(step)]
        if not steps:
            return None
        return fmean([throughputs[step] for step in steps], [seconds[step] for step in steps])

    @property
    def remaining_seconds(self) -> float | None:
        step_seconds = self.compute_mean("step_s")
        if self.exit_message or self.is_killed or self.is_overdue or self.launch_step_count <= 1:
            return None
        if self.max_steps is None or step_seconds is None:
            return None
        return (self.max_steps - self.step) * step_seconds

    @property
    def is_killed(self) -> bool:
        """Whether the job ended without logging a cause, as under SIGKILL.

        Some file systems hide other nodes' locks. So a job whose lock was never visible must also
        be overdue.
        """
        if self.exit_message or self.is_locked is not False:
            return False
        return self.was_locked or self.is_overdue

    @property
    def is_stalled(self) -> bool:
        return self.is_overdue and not self.is_killed

    @property
    def is_overdue(self) -> bool:
        if self.exit_message or self.max_steps is None:  # Tokenizing logs nothing, for hours.
            return False
        min_seconds = STALL_SECONDS if self.launch_step_count else FIRST_STEP_STALL_SECONDS
        step_seconds = self.compute_mean("step_s") or 0
        return self.inactive_seconds > max(min_seconds, STALL_STEP_COUNT * step_seconds)


class RunMonitor:
    """Polls one run directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.log_reader = LineReader(directory / LOG_FILE)
        self.metrics_reader = LineReader(directory / METRICS_FILE)
        self.start_step = 0
        self.max_steps: int | None = None
        self.exit_message = ""
        self.is_finished = False
        self.was_locked = False
        self.recent_metrics: deque[StepMetrics] = deque(maxlen=RECENT_STEP_COUNT)
        self.last_evaluation: StepMetrics | None = None
        self.last_offsets: tuple[int, int] | None = None
        self.last_activity_time = 0.0

    def record_exit(self, message: str, is_finished: bool = False) -> None:
        self.exit_message = message
        self.is_finished = is_finished

    def record_start(self, start_step: int, max_steps: int | None) -> None:
        self.start_step = start_step
        self.max_steps = max_steps
        self.record_exit("")

    def read_log(self) -> None:
        if self.log_reader.rewind_if_rewritten():
            self.record_start(0, None)
        for line in self.log_reader.read_new_lines():
            if match := STOP_PATTERN.match(line):  # First, because an error may quote any text.
                self.record_exit(match[1])
            elif match := FINISH_PATTERN.match(line):
                self.record_exit(match[1], is_finished=True)
            elif match := START_PATTERN.match(line):
                self.record_start(int(match[1]), int(match[2]))
                self.was_locked = False
            elif STEP_PATTERN.match(line):  # An error before this line was another job's.
                self.exit_message = ""

    def read_metrics(self) -> None:
        if self.metrics_reader.rewind_if_rewritten():
            self.recent_metrics.clear()
            self.last_evaluation = None
        for line in self.metrics_reader.read_new_lines():
            with suppress(ValueError):  # A crash may have corrupted a line.
                record = parse_step_metrics(line)
                self.recent_metrics.append(record)
                if isinstance(record.get("eval_loss", ""), int | float | None):
                    self.last_evaluation = record

    def measure_inactivity(self) -> float:
        """A file server's clock may be skewed, so only the first poll uses modification times."""
        offsets = self.log_reader.offset, self.metrics_reader.offset
        if self.last_offsets is None:
            times = self.log_reader.modification_time, self.metrics_reader.modification_time
            self.last_activity_time = max(times) or time.time()
        elif offsets != self.last_offsets:
            self.last_activity_time = time.time()
        self.last_offsets = offsets
        return max(time.time() - self.last_activity_time, 0)

    def find_last_checkpoint(self) -> Checkpoint | None:
        checkpoints = []
        for path in self.directory.glob("checkpoints/step-*"):
            # The job may be deleting this checkpoint, or a user may have renamed it.
            with suppress(FileNotFoundError, ValueError):
                step = int(path.name.removeprefix("step-"))
                age_seconds = max(time.time() - path.stat().st_mtime, 0)
                checkpoints.append(Checkpoint(step, age_seconds))
        return max(checkpoints, default=None)

    def get_status(self) -> RunStatus:
        # The lock is tested first: a job logs its last line before it releases the lock.
        lock_state = is_locked(self.directory)
        self.read_log()
        self.read_metrics()
        self.was_locked = self.was_locked or bool(lock_state)
        metrics = list(self.recent_metrics)
        step = metrics[-1]["step"] if metrics else self.start_step
        # The throughput excludes earlier launches, and this launch's first step, which compiles.
        warm_metrics = [record for record in metrics if record["step"] > self.start_step + 1]
        return RunStatus(
            step=step,
            max_steps=self.max_steps,
            launch_step_count=step - self.start_step,
            recent_metrics=warm_metrics or metrics[-1:],
            last_evaluation=self.last_evaluation,
            last_checkpoint=self.find_last_checkpoint(),
            exit_message=self.exit_message,
            is_finished=self.is_finished,
            is_locked=lock_state,
            was_locked=self.was_locked,
            inactive_seconds=self.measure_inactivity(),
            stack_dumps=read_stack_dumps(self.directory, self.metrics_reader.modification_time),
        )
