"""Tokenizes on all cores. Each result is a file named by a hash of its input, and is reused."""

import hashlib
import json
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from llm_ladder.data.counts import RecordCounts
from llm_ladder.data.encoders import TaskEncoder
from llm_ladder.data.schemas import RecordKind
from llm_ladder.data.tasks import Task
from llm_ladder.errors import UsageError
from llm_ladder.formats.atomic import fsync_paths
from llm_ladder.formats.prepared import encode_batch


class TaskResult(NamedTuple):
    source_index: int
    kind: RecordKind
    path: Path | None  # has a row for each example, or one row with all of the task's text
    counts: RecordCounts
    is_reused: bool


@dataclass
class Worker:
    encoder: TaskEncoder
    token_dtype: type
    directory: Path

    @cached_property
    def settings_hash(self) -> str:
        """A hash of all that a result depends on besides its task, including this code."""
        library_versions = [version(name) for name in ("transformers", "tokenizers")]
        module_paths = sorted(Path(__file__).parents[1].glob("*/*.py"))
        code = [path.read_text() for path in module_paths if path.parent.name in ("chat", "data")]
        settings = self.encoder.describe_settings()
        return compute_hash([library_versions, code, settings, self.token_dtype])

    def process_task(self, task: Task) -> TaskResult:
        path = self.directory / f"{compute_hash([self.settings_hash, task.items])}.arrow"
        if path.exists():
            with pa.ipc.open_stream(pa.OSFile(str(path))) as reader:
                counts = RecordCounts(**json.loads(reader.schema.metadata[b"counts"]))
            return TaskResult(task.source_index, task.kind, path, counts, is_reused=True)
        counts = RecordCounts()
        rows = list(self.encoder.encode_task(task, counts))
        if not rows:
            return TaskResult(task.source_index, task.kind, None, counts, is_reused=False)
        counts.token_count = sum(len(row["tokens"]) for row in rows)
        batch = encode_batch(rows, self.token_dtype)
        schema = batch.schema.with_metadata({"counts": json.dumps(vars(counts))})
        temporary_path = path.with_suffix(f".{os.getpid()}")
        with pa.ipc.new_stream(temporary_path, schema) as writer:
            writer.write_batch(batch)
        fsync_paths(temporary_path)
        temporary_path.replace(path)
        return TaskResult(task.source_index, task.kind, path, counts, is_reused=False)


def compute_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]


process_worker: Worker  # the one of this process


def initialize_process(worker: Worker) -> None:
    global process_worker
    process_worker = worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=exit_with_parent, daemon=True).start()


def exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def run_task(task: Task) -> TaskResult:
    return process_worker.process_task(task)


def map_in_parallel(
    tasks: Iterable[Task], worker: Worker, process_count: int
) -> Iterator[TaskResult]:
    """Yield the results in the order of `tasks`, reading only a few tasks ahead."""
    pool = ProcessPoolExecutor(process_count, initializer=initialize_process, initargs=(worker,))
    pending = deque[Future[TaskResult]]()
    try:
        for task in tasks:
            pending.append(pool.submit(run_task, task))
            if len(pending) > 2 * process_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor:
        raise UsageError(
            "a worker was killed, perhaps for lack of memory. The same command resumes from "
            "here; fewer --workers need less memory."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
