"""Chapter 04's picture: a block's shards, the all-gather and the reduce-scatter."""

from .sketch import ABSENT, BACKWARD, FORWARD, GRADIENTS, GREY, OPTIMIZER, WEIGHTS, WHITE, Sketch


def draw_fsdp() -> Sketch:
    s = Sketch("FSDP: a rank keeps a shard of each block, and gathers the rest to run it", 480)
    columns = (96, 266, 436, 606)
    titles = (
        "Between uses:\none shard",
        "While the block runs:\nall its weights",
        "After its backward:\na whole gradient",
        "For the update:\na shard of the sum",
    )
    for rank in range(4):
        y = 132 + 50 * rank
        s.draw_panel(24, y, 752, 40, "")
        s.draw_heading(34, y + 20, f"Rank {rank}")
        for column, x in enumerate(columns):
            for shard in range(4):
                held = column in (1, 2) or shard == rank
                fill = (WEIGHTS if column < 2 else GRADIENTS) if held else ABSENT
                s.draw_box(x + 10 + 28 * shard, y + 6, 28, 28, "ABCD"[shard] * held, fill)
        s.draw_box(736, y + 6, 34, 28, "ABCD"[rank], OPTIMIZER)
        s.draw_arrow((396, y + 20), (438, y + 20))
    for x, title in zip(columns, titles, strict=True):
        s.draw_note(x + 66, 106, title)
    for x, name in ((247, "all-gather"), (587, "reduce-scatter")):
        s.draw_collective(x, 68, name)
        s.draw_arrow((x, 80), (x, 124), sent=True)
        for start in range(4):
            for end in set(range(4)) - {start}:
                s.draw_link((x - 25, 152 + 50 * start), (x + 25, 152 + 50 * end))
    s.draw_note(776, 340, "Green: AdamW's moments, for this rank's shard only.", anchor="end")

    s.draw_heading(24, 376, "What happens to each block, for each micro-batch")
    gather, free = ("all-gather", WHITE), ("free the\nother shards", GREY)
    passes = [gather, ("forward", FORWARD), free, gather, ("backward", BACKWARD)]
    s.draw_chain(398, 56, [*passes, ("free them;\nreduce-scatter", WHITE)], gap=18)
    return s
