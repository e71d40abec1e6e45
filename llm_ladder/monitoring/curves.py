"""Compares the metrics of several runs, and plots them."""

from collections.abc import Iterator
from pathlib import Path

from llm_ladder.formats.metrics import Metrics, format_loss, get_curve
from llm_ladder.text import escape_label

COMPARED_METRICS = ("loss", "eval_loss", "grad_norm")
PANEL_TITLES = {
    "loss": "loss",
    "eval_loss": "validation loss",
    "grad_norm": "gradient norm, before clipping",
    "tokens_per_s": "tokens per second",
}


def compute_differences(runs: list[Metrics], key: str) -> dict[int, float]:
    """Return the maximum minus the minimum of a metric, at each step where all runs have it."""
    curves = [get_curve(metrics, key) for metrics in runs]
    differences = {}
    for step in curves[0]:
        values = [curve[step] for curve in curves if step in curve]
        if len(values) == len(curves):
            differences[step] = max(values) - min(values)
    return differences


def find_null_mismatches(runs: list[Metrics], key: str) -> list[int]:
    """Return the steps at which a metric is null in one run, and a number in another."""
    null_steps: set[int] = set()
    numeric_steps: set[int] = set()
    for metrics in runs:
        null_steps.update(record["step"] for record in metrics if record.get(key, 0) is None)
        numeric_steps.update(get_curve(metrics, key))
    return sorted(null_steps & numeric_steps)


def format_comparison(runs: dict[str, Metrics]) -> Iterator[str]:
    """Yield each run's last loss and, for several runs, their largest differences."""
    for label, metrics in runs.items():
        yield f"{label}: loss {format_loss(metrics[-1]['loss'], 6)} at step {metrics[-1]['step']}"
    if len(runs) == 1:
        return
    for key in COMPARED_METRICS:
        if differences := compute_differences(list(runs.values()), key):
            step = max(differences, key=differences.__getitem__)
            yield f"largest difference in {key}: {differences[step]:.1e}, at step {step}"
        else:
            yield f"the runs share no step with {key}"
        if steps := find_null_mismatches(list(runs.values()), key):
            yield f"{key} is null in only some runs at {len(steps)} step(s), first at {steps[0]}"


def draw_curves(runs: dict[str, Metrics], path: Path, title: str = "") -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True).flatten()
    for axes, (key, panel_title) in zip(panels, PANEL_TITLES.items(), strict=True):
        curves = [get_curve(metrics, key) for metrics in runs.values()]
        for index, curve in enumerate(curves):
            # Each line is thinner than the previous one, so that equal curves all stay visible.
            width = 1.2 if key == "tokens_per_s" else 1.2 * (len(runs) - index)
            marker = "o" if key == "eval_loss" or len(curve) == 1 else ""
            axes.plot(curve.keys(), curve.values(), lw=width, marker=marker, ms=3 + 1.5 * width)
        axes.set_title(panel_title if any(curves) else f"no {panel_title}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.margins(y=0.1)
    panels[3].set_ylim(bottom=0)
    for axes in panels[2:]:
        axes.set_xlabel("step")
    labels = [escape_label(label) for label in runs]
    figure.legend(panels[3].lines, labels, loc="outside lower center", ncols=min(len(runs), 4))
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
