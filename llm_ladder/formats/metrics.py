"""Reads metrics.jsonl, in which a training script writes one JSON object for each step."""

import json
from pathlib import Path
from typing import Any

from llm_ladder.errors import UsageError

METRICS_FILE = "metrics.jsonl"

type StepMetrics = dict[str, Any]  # A value is a number, None, or the text of a user's own metric.
type Metrics = list[StepMetrics]


def parse_step_metrics(line: str) -> StepMetrics:
    """Parse one line, or raise ValueError. `loss` is None if it was skipped or is not finite."""
    # Runs of checkpoint formats 1 and 2 may have NaN or Infinity where later ones have null.
    record = json.loads(line, parse_constant=lambda _: None)
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        raise ValueError("`step` is not an integer")
    if not isinstance(record.get("loss", ""), int | float | None):
        raise ValueError("`loss` is neither a number nor null")
    return record


def read_metrics(run: Path) -> Metrics:
    """Return the steps of a run directory, or of a metrics file."""
    path = run if run.is_file() else run / METRICS_FILE
    if not path.exists():
        raise UsageError(f"{path} does not exist. Name the --out directory of a run.")
    metrics = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for line_number, line in enumerate(file, 1):
            try:
                metrics.append(parse_step_metrics(line))
            except ValueError as error:
                is_complete = line.endswith("\n")  # A running job may be writing the last line.
                if is_complete and line.strip():
                    cause = f"invalid metrics ({error})"
                    raise UsageError(f"{path}, line {line_number}: {cause}.") from None
    if not metrics:
        raise UsageError(f"{path} has no step yet.")
    return metrics


def get_curve(metrics: Metrics, key: str) -> dict[int, float]:
    """Return a metric's values by step, for the steps at which it is a number."""
    return {
        record["step"]: record[key]
        for record in metrics
        if isinstance(record.get(key), int | float)
    }


def format_loss(loss: float | None, digit_count: int) -> str:
    return "null" if loss is None else f"{loss:.{digit_count}f}"
