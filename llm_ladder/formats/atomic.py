"""Writes files and directories so that a kill leaves each either complete or as it was."""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llm_ladder.errors import UsageError

MIN_RESUMABLE_BYTES = 2**23  # Less unfinished work than this takes only seconds to redo.


def fsync_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_file_atomically(path: Path, text: str) -> None:
    temporary_path = path.with_name(f".{path.name}.unfinished")
    temporary_path.write_text(text)
    fsync_paths(temporary_path)
    temporary_path.replace(path)
    fsync_paths(path.parent)


def check_is_new(directory: Path, description: str) -> None:
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise UsageError(
            f"{description} {directory} exists already. Remove it, or name a new directory."
        )


@contextmanager
def lock_file(path: Path, conflict_message: str) -> Iterator[None]:
    """Hold the kind of lock that a chapter takes. The kernel releases it if this process dies."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(conflict_message) from None
        yield


@contextmanager
def create_directory_atomically(destination: Path) -> Iterator[Path]:
    """Yield a directory to fill, which is renamed to `destination` if no exception is raised.

    Its parent is a hidden sibling of `destination`. Arrow files in that parent survive a failure.
    """
    destination = destination.resolve()
    work_directory = destination.with_name(f".{destination.name}.unfinished")
    work_directory.mkdir(parents=True, exist_ok=True)
    message = f"another command is writing {destination}. Wait for it to end."
    with lock_file(work_directory / "lock", message):
        staging_directory = work_directory / "staging"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            yield staging_directory
            fsync_paths(*staging_directory.rglob("*"), staging_directory)
            staging_directory.rename(destination)
            fsync_paths(destination.parent)
        except BaseException:
            cached_bytes = sum(path.stat().st_size for path in work_directory.glob("*.arrow"))
            if cached_bytes > MIN_RESUMABLE_BYTES:
                shutil.rmtree(staging_directory, ignore_errors=True)
                print(f"The work so far stays in {work_directory}.", file=sys.stderr)
            else:
                shutil.rmtree(work_directory, ignore_errors=True)
            raise
    shutil.rmtree(work_directory)
