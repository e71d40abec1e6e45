"""Chapter 05's picture: the stages, and the 1F1B schedule."""

from .sketch import BACKWARD, FORWARD, GREY, WEIGHTS, Sketch


def compute_1f1b_start_times(stages: int, count: int) -> dict[tuple[str, int, int], int]:
    """When each pass of the 1F1B schedule starts, by its kind, stage and micro-batch."""
    queues = []
    for stage in range(stages):
        ahead = stages - stage  # the forward passes that come before a stage's first backward pass
        order = [(float(n), "F", n) for n in range(count)]
        order += [(n + ahead - 0.5, "B", n) for n in range(count)]
        queues.append([(kind, n) for _, kind, n in sorted(order)])
    starts: dict[tuple[str, int, int], int] = {}
    free, length = [0] * stages, {"F": 1, "B": 2}
    while any(queues):
        for stage, queue in enumerate(queues):
            if not queue:
                continue
            kind, n = queue[0]
            source = stage - 1 if kind == "F" else stage + 1
            if source in range(stages) and (kind, source, n) not in starts:
                continue
            arrives = starts[kind, source, n] + length[kind] if source in range(stages) else 0
            starts[kind, stage, n] = max(free[stage], arrives)
            free[stage] = starts[kind, stage, n] + length[kind]
            queue.pop(0)
    return starts


def draw_pipeline() -> Sketch:
    s = Sketch("A pipeline: each rank holds a stage, and micro-batches pass through", 470)
    held = ["embedding,\nblocks 0 and 1", "blocks 2 and 3", "blocks 4 and 5"]
    for rank, text in enumerate([*held, "blocks 6 and 7,\nLM head and loss"]):
        x = 24 + 202 * rank
        s.draw_panel(x, 80, 146, 104, f"Rank {rank}")
        s.draw_box(x + 12, 114, 122, 58, text, WEIGHTS)
        if rank:
            s.draw_arrow((x - 54, 126), (x - 2, 126), sent=True)
            s.draw_arrow((x - 2, 160), (x - 54, 160), sent=True)
    s.draw_collective(400, 64, "a stage sends its activations to the next →")
    s.draw_collective(400, 201, "← and gets their gradients back")

    s.draw_heading(24, 240, "One step of 8 micro-batches, in the order called 1F1B")
    for rank in range(4):
        s.draw_text(24, 278 + 34 * rank, f"Rank {rank}", anchor="start")
        s.draw_box(83, 264 + 34 * rank, 693, 28, fill=GREY)
    for (kind, stage, n), start in compute_1f1b_start_times(4, 8).items():
        width, fill = (21, FORWARD) if kind == "F" else (42, BACKWARD)
        s.draw_box(83 + 21 * start, 264 + 34 * stage, width, 28, str(n + 1), fill)
    s.draw_arrow((124, 410), (776, 410))
    s.draw_note(83, 410, "time", anchor="start")
    key = [(83, FORWARD, "forward"), (210, BACKWARD, "backward")]
    for x, fill, text in [*key, (350, GREY, "the bubble: this rank waits for another")]:
        s.draw_box(x, 430, 21, 21, fill=fill)
        s.draw_note(x + 29, 441, text, anchor="start")
    return s
