"""The dpo extra's picture: a pair as two sequences, and as one with a shared prompt."""

from .sketch import ABSENT, GREEN, GREY, ORANGE, Sketch

CELL_SIZE = 24
FILLS = {"P": GREY, "C": GREEN, "R": ORANGE}
SEGMENTS = "PPPPCCRR"


def draw_sequence(s: Sketch, y: float, parts: list[tuple[str, int]]) -> None:
    x = 24
    for name, width in parts:
        s.draw_box(x, y, width, 32, name, FILLS[name[0].upper()])
        x += width


def draw_attention_mask(s: Sketch, left: float, top: float) -> None:
    for query, query_part in enumerate(SEGMENTS):
        middle = (query + 0.5) * CELL_SIZE
        s.draw_note(left - 12, top + middle, query_part)
        s.draw_note(left + middle, top - 12, query_part)
        for key, key_part in enumerate(SEGMENTS):
            is_visible = key <= query and key_part in ("P", query_part)
            x, y = left + key * CELL_SIZE, top + query * CELL_SIZE
            s.draw_box(x, y, CELL_SIZE, CELL_SIZE, fill=FILLS[key_part] if is_visible else ABSENT)


def draw_dpo() -> Sketch:
    s = Sketch("DPO: both answers attend to one prompt, and not to each other", 350)
    s.draw_heading(24, 74, "As two sequences, the prompt is computed twice")
    draw_sequence(s, 92, [("prompt", 290), ("chosen", 100)])
    draw_sequence(s, 130, [("prompt", 290), ("rejected", 70)])
    s.draw_box(384, 130, 30, 32, "pad", ABSENT)
    s.draw_heading(24, 208, "As one, it is computed once")
    draw_sequence(s, 226, [("prompt", 290), ("chosen", 100), ("rejected", 70)])
    for x, text in ((169, "positions 0 to 255"), (364, "256 to 287"), (449, "256 to 279")):
        s.draw_note(x, 274, text)
    s.draw_note(
        24, 318, "Further pairs follow in the same sequence, until it is full.", anchor="start"
    )

    s.draw_heading(568, 74, "Who attends to whom")
    draw_attention_mask(s, 572, 112)
    s.draw_note(668, 322, "a query's row, a key's column")
    return s
