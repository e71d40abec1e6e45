"""Chapter 02's picture: two replicas, and the all-reduce of their gradients."""

from .sketch import ACTIVATIONS, GRADIENTS, OPTIMIZER, WEIGHTS, Sketch


def draw_ddp() -> Sketch:
    s = Sketch("DDP: every rank has the whole model, and its own part of the batch", 470)
    s.draw_note(400, 62, "the global batch of one step")
    for rank, x in enumerate((24, 476)):
        middle = x + 150
        s.draw_box(
            250 + 150 * rank, 76, 150, 30, f"sequences {4 * rank} to {4 * rank + 3}", ACTIVATIONS
        )
        s.draw_panel(x, 122, 300, 326, f"Rank {rank}")
        s.draw_arrow((248 + 304 * rank, 91), (middle, 91), (middle, 154))
        s.draw_box(x + 20, 156, 260, 40, "all the weights", WEIGHTS)
        s.draw_arrow((middle, 198), (middle, 232))
        s.draw_note(middle + 8, 215, "forward, backward", anchor="start")
        s.draw_box(x + 20, 234, 260, 40, f"gradients of its sequences: g{rank}", GRADIENTS)
        s.draw_box(x + 20, 312, 260, 40, "the same on both: (g0 + g1) / 2", GRADIENTS)
        s.draw_arrow((middle, 276), (middle, 310))
        s.draw_arrow((middle, 354), (middle, 388))
        s.draw_note(middle + 8, 371, "the same update", anchor="start")
        s.draw_box(x + 20, 390, 260, 40, "all of AdamW's moments", OPTIMIZER)
    s.draw_arrow((306, 254), (494, 332), sent=True)
    s.draw_arrow((494, 254), (306, 332), sent=True)
    s.draw_collective(400, 242, "all-reduce,\nonce a step")
    s.draw_note(400, 176, "equal weights")
    s.draw_note(400, 410, "so the weights\nstay equal")
    return s
