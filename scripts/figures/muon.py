"""The muon extra's picture: each matrix is gathered on the rank that owns it."""

from .sketch import ABSENT, GRADIENTS, OPTIMIZER, Sketch


def draw_muon() -> Sketch:
    s = Sketch("Muon needs whole matrices, so each matrix goes to one rank, its owner", 400)
    for rank, y in enumerate((112, 236)):
        s.draw_panel(24, y, 752, 112, f"Rank {rank}")
        for matrix, name in enumerate("PQ"):
            for part in range(2):
                text = f"{name}{part}"
                for x, fill in ((40, GRADIENTS), (644, OPTIMIZER)):
                    held = (text, fill) if part == rank else ("", ABSENT)
                    s.draw_box(x + 62 * matrix, y + 36 + 30 * part, 54, 30, *held)
                for x, fill in ((260, GRADIENTS), (486, OPTIMIZER)) if matrix == rank else ():
                    s.draw_box(x, y + 36 + 30 * part, 54, 30, text, fill)
        s.draw_arrow((320, y + 66), (480, y + 66))
        s.draw_note(400, y + 50, f"orthogonalize {'PQ'[rank]}")
    titles = {98: "a shard of each\nmatrix's momentum", 287: "the whole of\none matrix"}
    for x, title in (titles | {513: "its whole\nupdate", 702: "a shard of\neach update"}).items():
        s.draw_note(x, 84, title)
    for x in (208, 592):
        s.draw_exchange(x - 46, x + 46, [178, 302])
        s.draw_collective(x, 368, "all-to-all")
    s.draw_note(400, 368, "Each matrix is worked on once.")
    return s
