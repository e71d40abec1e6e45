"""Counts what became of the input records, for the report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

SKIPPED = "left_out"  # also the key in prepared.json
REMARKS = "remarks"
UNUSED = "unused"


def create_counters() -> dict[str, Counter[str]]:
    return {category: Counter() for category in (SKIPPED, REMARKS, UNUSED)}


@dataclass
class RecordCounts:
    used_count: int = 0
    token_count: int = 0
    findings: dict[str, Counter[str]] = field(default_factory=create_counters)
    first_locations: dict[str, str] = field(default_factory=dict)  # by finding

    def add_findings(self, category: str, findings: Iterable[str], location: str) -> None:
        for finding in sorted(findings):
            self.findings[category][finding] += 1
            self.first_locations.setdefault(finding, location)

    def merge(self, other: "RecordCounts") -> None:
        self.used_count += other.used_count
        self.token_count += other.token_count
        for category, counter in self.findings.items():
            counter.update(other.findings[category])
        self.first_locations = other.first_locations | self.first_locations
