"""The report's Markdown page, whose cells fill in as their jobs finish."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from benchmarks.gpu_report.jobs import SkippedError
from benchmarks.processes import CommandError
from benchmarks.tables import format_table


@dataclass(frozen=True)
class PendingCells:
    """`format_cells` maps the results of `futures` to the text of `count` cells."""

    futures: list[Future[Any]]
    format_cells: Callable[..., list[str]]
    count: int = 1

    def resolve(self) -> list[str]:
        if not all(future.done() for future in self.futures):
            message = "pending"
        else:
            try:
                return self.format_cells(*(future.result() for future in self.futures))
            except SkippedError as error:
                message = f"skipped: {error}"
            except CommandError as error:
                message = f"FAILED: {error}"
        return [message, *[""] * (self.count - 1)]


@dataclass
class Section:
    title: str
    description: str
    headings: list[str]
    rows: list[list[str | PendingCells]] = field(default_factory=list)

    def __str__(self) -> str:
        rows = []
        for row in self.rows:
            parts = [[part] if isinstance(part, str) else part.resolve() for part in row]
            rows.append([cell for part in parts for cell in part])
        return f"## {self.title}\n\n{self.description}\n\n{format_table(self.headings, rows)}\n"
