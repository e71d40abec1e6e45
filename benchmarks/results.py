"""Keeps the figures of each run in a JSON file, from which an interrupted benchmark resumes."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.processes import Figures
from benchmarks.tables import SuiteResults


def compute_medians(runs: list[Figures]) -> Figures:
    """A figure that is the same in every run may be measured in only one of them."""
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: median(run[name] for run in runs if name in run) for name in names}


class ResultFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        content = json.loads(path.read_text()) if path.exists() else {}
        self.conditions: dict[str, Any] = content.get("conditions", {})
        # The runs, by the names of the suite, the case and the variant.
        self.runs: dict[str, dict[str, dict[str, list[Figures]]]] = content.get("runs", {})

    def get_runs(self, suite: str, case: str, variant: str) -> list[Figures]:
        """Return the list that `save` writes."""
        return self.runs.setdefault(suite, {}).setdefault(case, {}).setdefault(variant, [])

    def get_medians(self, suite: str) -> SuiteResults:
        results = {}
        for case, variants in self.runs.get(suite, {}).items():
            if medians := {name: compute_medians(runs) for name, runs in variants.items() if runs}:
                results[case] = medians
        return results

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial_path = self.path.with_suffix(".partial")
        partial_path.write_text(
            json.dumps({"conditions": self.conditions, "runs": self.runs}, indent=1)
        )
        partial_path.replace(self.path)
