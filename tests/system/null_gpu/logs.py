"""Reads what the driver and the hooks logged: a file of JSON lines for each process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Event = dict[str, Any]


@dataclass
class Rank:
    """A process that used a GPU."""

    events: list[Event]

    def get_events(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["kind"] in kinds]

    @property
    def totals(self) -> list[Event]:
        """The running totals after each update of the weights, and at the end."""
        return self.get_events("update", "exit")

    @property
    def index(self) -> int:
        return self.totals[0]["rank"]

    def get_peak(self, memory: str) -> int:
        """Return the "allocated" or "reserved" bytes. A script may reset torch's own peak."""
        return max(totals[f"peak_{memory}"] for totals in self.totals)


def read_logs(directory: Path) -> list[Rank]:
    files = directory.glob("*.jsonl")
    ranks = [Rank([json.loads(line) for line in file.read_text().splitlines()]) for file in files]
    return sorted((rank for rank in ranks if rank.totals), key=lambda rank: rank.index)
