"""The long-context extra's picture: the all-to-alls around attention."""

from .sketch import ABSENT, ACTIVATIONS, Sketch


def draw_long_context() -> Sketch:
    s = Sketch("Long sequences: split by tokens everywhere, but by heads inside attention", 440)
    for rank, y in enumerate((112, 248)):
        s.draw_panel(24, y, 752, 124, f"Rank {rank}")
        for x, by_heads in ((40, False), (244, True), (440, True), (644, False)):
            for tokens in range(2):
                for heads in range(2):
                    mine = (heads if by_heads else tokens) == rank
                    text = f"{'TU'[tokens]}{heads}"
                    held = (text, ACTIVATIONS) if mine else ("", ABSENT)
                    s.draw_box(x + 58 * tokens, y + 38 + 36 * heads, 58, 36, *held)
        s.draw_arrow((366, y + 74), (434, y + 74))
        s.draw_note(400, y + 58, "attention")
    by_tokens, by_head = "half the tokens,\nall heads", "all tokens,\nhalf the heads"
    for x, title in {98: by_tokens, 302: by_head, 498: by_head, 702: by_tokens}.items():
        s.draw_note(x, 84, title)
    for x, what in ((200, "queries, keys, values"), (600, "attention's output")):
        s.draw_exchange(x - 39, x + 39, [186, 322])
        s.draw_collective(x, 390, f"all-to-all of {what}")
    s.draw_note(
        400,
        418,
        "T and U are the halves of a sequence's tokens; 0 and 1, those of the heads.",
    )
    return s
