"""Chapter 06's picture: an MLP that is split by columns and by rows."""

from .sketch import ABSENT, ACTIVATIONS, WEIGHTS, Sketch


def draw_tensor_parallel() -> Sketch:
    s = Sketch("Tensor parallelism: the ranks split every matrix of a block", 450)
    s.draw_note(
        24, 58, "This is a block's MLP. Attention is split in the same way, by heads.", "start"
    )
    for rank, y in enumerate((130, 262)):
        s.draw_panel(24, y, 752, 120, f"Rank {rank}")
        top = y + 36
        for part in range(2):
            mine = part == rank
            for x in (40, 696):
                fill = ACTIVATIONS if mine else ABSENT
                s.draw_box(x, top + 34 * part, 64, 34, ("1 to 4", "5 to 8")[part] * mine, fill)
            fill = WEIGHTS if mine else ABSENT
            s.draw_box(284 + 44 * part, top, 44, 68, "UP" * mine, fill)
            s.draw_box(422, top - 10 + 44 * part, 68, 44, "DOWN" * mine, fill)
        s.draw_box(186, top, 64, 68, "1 to 8", ACTIVATIONS)
        s.draw_text(267, top + 34, "\N{MULTIPLICATION SIGN}", size=18)
        s.draw_arrow((378, top + 34), (416, top + 34))
        s.draw_note(396, top + 18, "relu")
        s.draw_text(516, top + 34, "=", size=18)
        s.draw_box(542, top, 72, 68, "1 to 8,\na partial\nsum", ACTIVATIONS)
    titles = {72: "its own\ntokens", 218: "all\ntokens", 328: "first matrix,\nby columns"}
    titles |= {456: "second matrix,\nby rows", 578: "all\ntokens", 728: "its own\ntokens"}
    for x, title in titles.items():
        s.draw_note(x, 106, title)
    for x, name in ((145, "all-gather"), (655, "reduce-scatter")):
        s.draw_exchange(x - 37, x + 37, [200, 332])
        s.draw_collective(x, 398, name)
    s.draw_note(400, 398, "Nothing is sent between the two matrices.")
    s.draw_note(400, 428, "Outside attention and the MLP, a rank works on its own tokens only.")
    return s
