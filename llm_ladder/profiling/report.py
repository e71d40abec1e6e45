"""Formats the text of `ladder plot --timeline`: each rank's times, and what the ranks sent."""

from collections.abc import Iterator
from pathlib import Path

from llm_ladder.profiling.formulas import ExpectedVolume, VolumeFormulas, read_profiled_launch
from llm_ladder.profiling.host_activity import PHASES
from llm_ladder.profiling.intervals import IntervalSet
from llm_ladder.profiling.steps import RankStep
from llm_ladder.profiling.stragglers import MIN_DELAY_FRACTION, measure_wait_time
from llm_ladder.profiling.timeline import Timeline

VOLUME_TOLERANCE = 0.02  # A larger relative difference from the formula is reported.


def format_table(rows: list[list[str]]) -> Iterator[str]:
    """Left-align the first column, and right-align the others."""
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join([label.ljust(label_width), *map(str.rjust, cells, widths)])


def measure_times(step: RankStep) -> dict[str, float]:
    times = {
        phase: IntervalSet(span for span in step.computation if span.kind == phase).duration
        for phase in PHASES
    }
    computation = IntervalSet(step.computation)
    # A send or a receive mostly waits for its peer, so neither counts as a collective.
    collectives = IntervalSet(
        span for span in step.communication if span.kind not in ("send", "receive", "copy")
    )
    return times | {
        "idle": step.end - step.start - computation.duration,
        "collectives": collectives.duration,
        "overlapped": max(collectives.duration - (collectives - computation).duration, 0),
        "waiting": measure_wait_time(step),
    }


def format_time_table(steps: list[RankStep]) -> Iterator[str]:
    times_by_rank = {step.rank: measure_times(step) for step in steps}
    rows = [["milliseconds", *times_by_rank[steps[0].rank]]]
    for rank, times in times_by_rank.items():
        rows.append([f"rank {rank}", *(f"{time / 1000:,.0f}" for time in times.values())])
    return format_table(rows)


def is_pipeline(step: RankStep) -> bool:
    return any(call.name == "pipeline send" for call in step.calls)


def describe_straggler(timeline: Timeline) -> Iterator[str]:
    first_step = timeline.steps[0]
    if straggler := timeline.straggler:
        host = next(step.host for step in timeline.steps if step.rank == straggler.rank)
        location = f" on {host}" if host else ""
        yield (
            f"Straggler: rank {straggler.rank}{location}. The other ranks wait "
            f"{straggler.delay / 1000:,.0f} ms longer than it does."
        )
        if is_pipeline(first_step):
            yield "In a pipeline, the cause may be that its stage has more work than the others."
    else:
        yield f"No straggler: no rank delays the others by {MIN_DELAY_FRACTION:.0%} of the step."
    if timeline.compared_rank_count < first_step.world_size:
        yield f"Only {timeline.compared_rank_count} of {first_step.world_size} ranks were compared."


def format_volume_table(step: RankStep, expected: dict[str, ExpectedVolume]) -> list[str]:
    names = dict.fromkeys([*expected, *sorted(call.name for call in step.calls)])
    if not names:
        return [f"Rank {step.rank} sends nothing."]
    rows = [[f"sent by rank {step.rank}", "calls", "formula", "bytes", "formula"]]
    formula_lines = []
    mismatch_lines = []
    for name in names:
        sizes = [call.sent_bytes for call in step.calls if call.name == name]
        sent_bytes = sum(sizes)
        volume = expected.get(name)
        expected_calls = f"{volume.call_count:,}" if volume and volume.call_count else "-"
        expected_bytes = f"{volume.sent_bytes:,.0f}" if volume else "-"
        rows.append([name, f"{len(sizes):,}", expected_calls, f"{sent_bytes:,.0f}", expected_bytes])
        if not volume:
            continue
        formula_lines.append(f"{name} = {volume.formula}")
        ratio = sent_bytes / volume.sent_bytes
        if name == "TP all-reduce" and ratio >= 1:
            formula_lines.append("  (and small ones for the loss and for the norms' gradients)")
        elif abs(ratio - 1) > VOLUME_TOLERANCE:
            mismatch_lines.append(f"{name} is {ratio:.2f} times its formula.")
    if mismatch_lines:
        mismatch_lines.append("The formulas are for an unedited chapter that trains every weight.")
    return [*format_table(rows), *formula_lines, *mismatch_lines]


def format_heading(steps: list[RankStep]) -> str:
    world_size = steps[0].world_size
    milliseconds = max(step.end for step in steps) / 1000
    device = "GPU" if steps[0].is_on_gpu else "CPU"
    ranks = f"{world_size} {device} {'rank' if world_size == 1 else 'ranks'}"
    heading = f"Step {steps[0].number} of the launch took {milliseconds:,.0f} ms on {ranks}."
    if len(steps) < world_size:
        heading += f" Shown: {len(steps)} of them; --ranks chooses others."
    return heading


def format_report(run_directory: Path, timeline: Timeline) -> str:
    steps = timeline.steps
    first_step = steps[0]
    paragraphs = [[format_heading(steps)], list(format_time_table(steps))]
    if timeline.compared_rank_count > 1:
        paragraphs.append(list(describe_straggler(timeline)))

    launch = read_profiled_launch(run_directory)
    # All ranks send the same volume, except that a pipeline's stages differ.
    has_stages = is_pipeline(first_step) and len(steps) > 1
    for step in [first_step, steps[-1]] if has_stages else [first_step]:
        expected = VolumeFormulas(launch, step.rank, step.world_size).evaluate() if launch else {}
        paragraphs.append(format_volume_table(step, expected))

    notes = []
    if any(call.name == "other all-reduce" for call in first_step.calls):
        notes.append("The other all-reduces sum scalars, such as the loss.")
    if first_step.is_on_gpu and not first_step.has_kernels:
        notes.append("The profiler recorded no kernels, so the times are those of the host.")
    if not launch:
        notes.append("No checkpoint has the flags of the profiled launch, so there is no formula.")
    return "\n\n".join("\n".join(lines) for lines in [*paragraphs, notes] if lines)
