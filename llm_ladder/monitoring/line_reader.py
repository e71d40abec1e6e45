"""Reads a file incrementally while a job appends to it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


class LineReader:
    """Yields each complete line once, so that a poll's cost does not grow with the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0
        self.last_line = b""

    @property
    def modification_time(self) -> float:
        """By the file server's clock, or 0 if no line has been read."""
        with suppress(FileNotFoundError):
            return self.path.stat().st_mtime if self.offset else 0
        return 0

    def rewind_if_rewritten(self) -> bool:
        """Rewind if the file was truncated, as metrics.jsonl is by a resume, or was deleted."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.offset - len(self.last_line))
            if file.read(len(self.last_line)) == self.last_line:
                return False
        self.offset = 0
        self.last_line = b""
        return True

    def read_new_lines(self) -> Iterator[str]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):  # The job is still writing this line.
                    return
                self.offset += len(line)
                self.last_line = line
                yield line.decode(errors="replace").rstrip()
