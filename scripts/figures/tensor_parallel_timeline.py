"""Chapter 06's timeline: a schematic of one block, whose collectives overlap with nothing."""

from .sketch import BACKWARD, FORWARD, GREEN, GREY, PINK, Sketch

LEFT = 108
ROW_HEIGHT = 30
# Durations in pixels. Both collectives send the same number of bytes.
COLLECTIVE_TIME = 30
FORWARD_TIMES = {"norm": 38, "attention": 78, "MLP": 112}
COLLECTIVE_FILLS = {"all-gather": PINK, "reduce-scatter": GREEN}


def draw_pass(s: Sketch, top: int, heading: str, operations: list[str], fill: str) -> None:
    """Each operation starts when the previous one ends. A collective leaves the GPU waiting."""
    s.draw_heading(24, top, heading)
    s.draw_text(24, top + 33, "compute", anchor="start")
    s.draw_text(24, top + 69, "NCCL", anchor="start")
    x = LEFT
    for name in operations:
        if name in COLLECTIVE_FILLS:
            duration = COLLECTIVE_TIME
            s.draw_box(x, top + 18, duration, ROW_HEIGHT, fill=GREY)
            s.draw_box(x, top + 54, duration, ROW_HEIGHT, fill=COLLECTIVE_FILLS[name])
        else:
            duration = FORWARD_TIMES[name] * (2 if fill == BACKWARD else 1)
            s.draw_box(x, top + 18, duration, ROW_HEIGHT, name, fill)
        x += duration


def draw_tensor_parallel_timeline() -> Sketch:
    s = Sketch("Schematic, not measured: one block on one GPU of a TP group", 366)
    attention = ["all-gather", "attention", "reduce-scatter"]
    mlp = ["all-gather", "MLP", "reduce-scatter"]
    draw_pass(s, 68, "Forward pass", ["norm", *attention, "norm", *mlp], FORWARD)
    draw_pass(s, 184, "Backward pass", [*mlp, "norm", *attention, "norm"], BACKWARD)
    legend = {"forward": FORWARD, "backward": BACKWARD, **COLLECTIVE_FILLS, "the GPU waits": GREY}
    for index, (name, fill) in enumerate(legend.items()):
        x = LEFT + 134 * index
        s.draw_box(x, 292, 20, 20, fill=fill)
        s.draw_note(x + 27, 302, name, anchor="start")
    s.draw_note(400, 340, "Time runs to the right. A larger batch stretches every box alike.")
    return s
