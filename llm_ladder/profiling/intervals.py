"""Set operations on time intervals."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from typing import Any, Self


class IntervalSet:
    """The union of tuples whose first two items are a start time and an end time."""

    def __init__(self, intervals: Iterable[tuple[Any, ...]]) -> None:
        self.starts: list[float] = []
        self.ends: list[float] = []
        for start, end in sorted(interval[:2] for interval in intervals):
            if self.ends and start <= self.ends[-1]:
                self.ends[-1] = max(self.ends[-1], end)
            else:
                self.starts.append(start)
                self.ends.append(end)

    def __iter__(self) -> Iterator[tuple[float, float]]:
        return zip(self.starts, self.ends, strict=True)

    def __contains__(self, time: float) -> bool:
        index = bisect_right(self.starts, time)
        return index > 0 and time < self.ends[index - 1]

    def __sub__(self, other: Self) -> Self:
        remainders = []
        for start, end in self:
            for index in range(bisect_right(other.ends, start), bisect_right(other.starts, end)):
                remainders.append((start, other.starts[index]))
                start = other.ends[index]
            remainders.append((start, end))
        return type(self)((start, end) for start, end in remainders if start < end)

    @property
    def duration(self) -> float:
        return sum(end - start for start, end in self)
