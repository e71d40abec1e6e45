"""Chapter 04's timeline: a schematic, because a CPU trace cannot show FSDP's overlap."""

from typing import NamedTuple

from .sketch import BACKWARD, FORWARD, GREEN, GREY, PINK, WHITE, Sketch

BLOCK_COUNT = 3
LEFT = 108
ROW_HEIGHT = 30
# Durations in pixels. A reduce-scatter in fp32 sends twice the bytes of an all-gather in bf16.
GATHER_TIME = 32
REDUCE_TIME = 2 * GATHER_TIME


class Span(NamedTuple):
    start: int
    end: int
    label: str
    fill: str


def append_span(stream: list[Span], ready_time: int, duration: int, label: str, fill: str) -> Span:
    """Queue work that starts at `ready_time`, or when the stream's previous work has ended."""
    start = max(ready_time, stream[-1].end if stream else 0)
    stream.append(Span(start, start + duration, label, fill))
    return stream[-1]


def simulate_micro_batch(forward_time: int) -> tuple[list[Span], list[Span]]:
    """Return the computation and the communication, with each block prefetched one pass ahead."""
    labels = [str(block) for block in range(BLOCK_COUNT)]
    passes = [(label, forward_time, FORWARD) for label in labels]
    passes.append(("head", 2 * forward_time, WHITE))
    passes += [(label, 2 * forward_time, BACKWARD) for label in reversed(labels)]
    computation: list[Span] = []
    communication: list[Span] = []
    weights_time = append_span(communication, 0, GATHER_TIME, labels[0], PINK).end
    for index, (label, duration, fill) in enumerate(passes):
        current = append_span(computation, weights_time, duration, label, fill)
        next_label = passes[index + 1][0] if index + 1 < len(passes) else None
        if next_label in labels:
            gather = append_span(communication, current.start, GATHER_TIME, next_label, PINK)
            weights_time = gather.end
        if fill == BACKWARD:
            append_span(communication, current.end, REDUCE_TIME, label, GREEN)
    return computation, communication


def draw_streams(s: Sketch, top: int, heading: str, forward_time: int) -> None:
    s.draw_heading(24, top, heading)
    computation, communication = simulate_micro_batch(forward_time)
    s.draw_box(LEFT, top + 18, communication[-1].end, ROW_HEIGHT, fill=GREY)
    for y, name, spans in ((top + 18, "compute", computation), (top + 54, "NCCL", communication)):
        s.draw_text(24, y + ROW_HEIGHT / 2, name, anchor="start")
        for span in spans:
            s.draw_box(
                LEFT + span.start, y, span.end - span.start, ROW_HEIGHT, span.label, span.fill
            )


def draw_fsdp_timeline() -> Sketch:
    s = Sketch("Schematic, not measured: one micro-batch of FSDP on one GPU", 366)
    draw_streams(s, 68, "A large micro-batch: computation hides the collectives", 52)
    draw_streams(s, 184, "A small one: computation waits for the same collectives", 20)
    legend = {"forward": FORWARD, "backward": BACKWARD, "all-gather": PINK}
    legend |= {"reduce-scatter": GREEN, "the GPU waits": GREY}
    for index, (name, fill) in enumerate(legend.items()):
        x = LEFT + 134 * index
        s.draw_box(x, 292, 20, 20, fill=fill)
        s.draw_note(x + 27, 302, name, anchor="start")
    caption = "Time runs to the right. Numbers are blocks; other weights' collectives are omitted."
    s.draw_note(400, 340, caption)
    return s
