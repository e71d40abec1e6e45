"""Chapter 07's timeline: a schematic of the host's update, without and with the overlap."""

from .sketch import BACKWARD, FORWARD, GREY, UPDATE, Sketch

BLOCK_COUNT = 6
GROUP_LABELS = ["rest", *map(str, range(BLOCK_COUNT))]
LEFT = 76
ROW_HEIGHT = 30
# Durations in pixels. The host's are proportional to the bytes that it moves for each weight.
BACKWARD_TIME = 84
FORWARD_TIME = 34
TIME_PER_BYTE = 10
UPDATE_START = LEFT + BACKWARD_TIME


def draw_gpu_row(s: Sketch, top: int, heading: str, ready_times: list[float]) -> None:
    """Draw a forward pass in which no block starts before its entry of `ready_times`."""
    s.draw_heading(24, top, heading)
    s.draw_text(24, top + 33, "GPU", anchor="start")
    s.draw_text(24, top + 69, "host", anchor="start")
    s.draw_box(LEFT, top + 18, BACKWARD_TIME, ROW_HEIGHT, "backward", BACKWARD)
    x: float = UPDATE_START
    for block, ready_time in enumerate(ready_times):
        if ready_time > x:
            s.draw_box(x, top + 18, ready_time - x, ROW_HEIGHT, fill=GREY)
            x = ready_time
        s.draw_box(x, top + 18, FORWARD_TIME, ROW_HEIGHT, str(block), FORWARD)
        x += FORWARD_TIME


def draw_host_row(s: Sketch, top: int, tasks: list[tuple[str, float]]) -> list[float]:
    """Draw the tasks, each a label and its bytes for a weight, and return their end times."""
    x: float = UPDATE_START
    end_times = []
    for label, byte_count in tasks:
        s.draw_box(x, top + 54, byte_count * TIME_PER_BYTE, ROW_HEIGHT, label, UPDATE)
        x += byte_count * TIME_PER_BYTE
        end_times.append(x)
    return end_times


def draw_offload_timeline() -> Sketch:
    s = Sketch("Schematic, not measured: between two steps of one micro-batch each", 384)
    end_times = draw_host_row(s, 68, [("norm", 4), ("clip", 8), ("AdamW", 28)])
    heading = "Without overlap: the GPU waits for three passes over host memory"
    draw_gpu_row(s, 68, heading, [end_times[-1]] * BLOCK_COUNT)

    end_times = draw_host_row(s, 184, [(label, 32 / len(GROUP_LABELS)) for label in GROUP_LABELS])
    heading = "Overlapped: the GPU has taken the norm, and AdamW clips and updates block by block"
    draw_gpu_row(s, 184, heading, [*end_times[2:], end_times[-1]])

    legend = {"the next forward pass": FORWARD, "the update": UPDATE, "the GPU waits": GREY}
    for index, (name, fill) in enumerate(legend.items()):
        x = UPDATE_START + 190 * index
        s.draw_box(x, 292, 20, 20, fill=fill)
        s.draw_note(x + 27, 302, name, anchor="start")
    caption = 'Time runs to the right. Numbers are blocks, and "rest" is the weights outside them.'
    s.draw_note(400, 348, f"{caption}\nA block waits for its own update and for the next block's.")
    return s
