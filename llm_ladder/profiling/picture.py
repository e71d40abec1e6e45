"""Plots a step: for each rank a row of computation, and under it a row of communication."""

from itertools import groupby
from pathlib import Path

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from llm_ladder.profiling.steps import RankStep, Span
from llm_ladder.text import escape_label

# From Okabe and Ito's colorblind-safe palette: computation is light, and communication is dark.
COLORS = {
    "forward": "#a6d3f0",
    "backward": "#f8c964",
    "update": "#7fd1b4",
    "background update": "#00684a",
    "all-gather": "#0072b2",
    "reduce-scatter": "#d55e00",
    "all-reduce": "#1f2328",
    "all-to-all": "#009e73",
    "broadcast": "#cc79a7",
    "copy": "#8c959f",
    "receive": "#c4ccd4",
    "send": "#d55e00",
}
LEGEND_LABELS = {
    "background update": "update, on a host thread",
    "copy": "copy to or from the host",
    "receive": "receive, with its wait",
}
FIGURE_WIDTH_INCHES = 8.5
FONT_SIZE = 10.5  # 13.7 pixels if the figure is 800 pixels wide
MIN_GAP_FRACTION = 0.003  # of the step; a shorter gap, as between two operators, is not drawn
CHARACTER_FRACTION = 0.012  # of the step; the width of one character of a label
MAX_LABELED_RANKS = 4  # With more ranks, the rows are too low for labels.


def merge_spans(spans: list[Span], max_gap: float) -> list[Span]:
    """Merge adjacent spans of the same kind and label. Sends stay separate, for their markers."""
    merged: list[Span] = []
    last_indices: dict[tuple[str, str], int] = {}
    for span in sorted(spans):
        index = last_indices.get((span.kind, span.label))
        if index is not None and span.kind != "send" and span.start - merged[index].end < max_gap:
            merged[index] = merged[index]._replace(end=max(span.end, merged[index].end))
        else:
            last_indices[span.kind, span.label] = len(merged)
            merged.append(span)
    return merged


def draw_row(axes: Axes, spans: list[Span], top: float, height: float, min_width: float) -> None:
    for kind, color in COLORS.items():
        bars = [
            (span.start / 1000, max(span.end - span.start, min_width) / 1000)
            for span in spans
            if span.kind == kind
        ]
        if bars and kind == "send":  # Under gloo, only the start of a send is meaningful.
            starts = [start for start, _ in bars]
            axes.plot(starts, [top + height / 2] * len(starts), "D", color=color, markersize=5)
        elif bars:
            zorder = 0 if kind in ("receive", "copy") else 1
            axes.broken_barh(bars, (top, height), facecolor=color, linewidth=0, zorder=zorder)


def label_computation(axes: Axes, spans: list[Span], top: float, duration: float) -> None:
    """Draw one label for each block or micro-batch, even if collectives interrupt it."""
    min_width = MIN_GAP_FRACTION * duration
    visible_spans = [span for span in spans if span.label and span.end - span.start > min_width]
    for (_, label), group in groupby(visible_spans, lambda span: (span.kind, span.label)):
        parts = list(group)
        if parts[-1].end - parts[0].start > CHARACTER_FRACTION * duration * len(label):
            widest = max(parts, key=lambda span: span.end - span.start)
            center = (widest.start + widest.end) / 2
            axes.text(center / 1000, top + 0.2, label, ha="center", va="center")
            axes.vlines(parts[0].start / 1000, top, top + 0.38, color="white", linewidth=1)


def label_communication(axes: Axes, spans: list[Span], top: float, duration: float) -> None:
    """Shift a label right to avoid the previous one, or omit it if that would be too far."""
    previous_end = -duration
    for span in spans:
        half_width = CHARACTER_FRACTION * duration * (len(span.label) + 1) / 2  # with a space
        center = max((span.start + span.end) / 2, previous_end + half_width)
        if span.label and center - span.end < 3 * half_width:
            color = COLORS[span.kind]
            axes.text(center / 1000, top + 0.78, span.label, ha="center", va="center", color=color)
            previous_end = center + half_width


def draw_rank(axes: Axes, step: RankStep, top: int, duration: float, has_labels: bool) -> set[str]:
    """Draw one rank's rows, and return the kinds of span in them."""
    gap = MIN_GAP_FRACTION * duration
    computation = merge_spans(step.computation, gap)
    computation = [span for span in computation if span.end - span.start > gap / 6]
    communication = merge_spans(step.communication, gap / 3)
    draw_row(axes, computation, top, 0.38, min_width=0)
    draw_row(axes, communication, top + 0.42, 0.24 if has_labels else 0.36, min_width=gap / 2)
    draw_row(axes, step.background_updates, top + 0.3, 0.08, min_width=gap / 2)
    if has_labels:
        label_computation(axes, computation, top, duration)
        label_communication(axes, step.communication, top, duration)
    return {span.kind for span in computation + communication + step.background_updates}


def create_legend_handle(kind: str) -> Artist:
    if kind == "send":
        return Line2D([], [], color=COLORS[kind], marker="D", markersize=5, linestyle="")
    return Patch(color=COLORS[kind])


def draw_legend(axes: Axes, kinds: list[str]) -> None:
    axes.legend(
        [create_legend_handle(kind) for kind in kinds],
        [LEGEND_LABELS.get(kind, kind) for kind in kinds],
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(kinds) if len(kinds) <= 6 else 4,
        frameon=False,
        handlelength=1,
        columnspacing=1.2,
        borderpad=0,
    )


def create_figure(steps: list[RankStep], title: str) -> Figure:
    has_labels = len(steps) <= MAX_LABELED_RANKS
    duration = max(step.end for step in steps)
    height = 1.7 + len(steps) * (0.95 if has_labels else 0.36)
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08)
    figure = Figure((FIGURE_WIDTH_INCHES, height), layout=layout)
    axes = figure.subplots()
    kinds: set[str] = set()
    for top, step in enumerate(steps):
        kinds |= draw_rank(axes, step, top, duration, has_labels)
    tick_positions = [top + 0.35 for top in range(len(steps))]
    axes.set_yticks(tick_positions, [f"rank {step.rank}" for step in steps])
    axes.set(xlim=(0, duration / 1000), ylim=(len(steps) - 0.1, -0.1), xlabel="milliseconds")
    axes.tick_params(left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    draw_legend(axes, [kind for kind in COLORS if kind in kinds])

    caption = "Each rank computes in its upper row, and communicates in its lower row."
    if has_labels and any(span.label for step in steps for span in step.computation):
        caption += f" Numbers are {'micro-batches' if kinds & {'send', 'receive'} else 'blocks'}."
    figure.suptitle(title, x=0.015, ha="left", fontweight="bold", fontsize=FONT_SIZE + 2)
    figure.supxlabel(caption, fontsize=FONT_SIZE, color="#57606a")
    return figure


def draw_timeline(steps: list[RankStep], path: Path, title: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # An SVG keeps its text as text, and the same trace gives the same bytes.
    metadata = {"Date": None} if path.suffix.lower() == ".svg" else None
    with matplotlib.rc_context(
        {"font.size": FONT_SIZE, "svg.fonttype": "none", "svg.hashsalt": "0"}
    ):
        create_figure(steps, escape_label(title)).savefig(path, dpi=150, metadata=metadata)
