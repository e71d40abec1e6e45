"""Chapter 03's picture: the rendezvous, local ranks, and a restart."""

from .sketch import GRADIENTS, GREY, OPTIMIZER, WEIGHTS, WHITE, Sketch


def draw_multi_node() -> Sketch:
    s = Sketch("Multi-node: the ranks rendezvous, train, and restart after a failure", 540)
    s.draw_box(
        270, 56, 260, 56, "the rendezvous: a key-value store\nat an address that all know", GREY
    )
    for node, x in enumerate((24, 450)):
        s.draw_panel(x, 128, 326, 172, f"Node {'AB'[node]}")
        s.draw_box(x + 14, 162, 298, 32, "torchrun starts and watches its ranks")
        s.draw_arrow((x + 163, 160), (x + 163, 90), (268 + 264 * node, 90), both=True)
        for local in range(2):
            left, rank = x + 14 + 156 * local, 2 * node + local
            s.draw_arrow((left + 71, 196), (left + 71, 218))
            s.draw_box(
                left, 220, 142, 66, f"rank {rank}\nlocal rank {local}\nuses GPU {local}", WEIGHTS
            )
        s.draw_arrow((x + 163, 302), (x + 163, 332), both=True)
    s.draw_note(24, 88, "Here each torchrun\nlearns the numbers\nof its ranks.", anchor="start")
    s.draw_note(776, 88, "The world size is\nthe number of all\nranks: here, 4.", anchor="end")
    s.draw_arrow((338, 253), (462, 253), sent=True, both=True)
    s.draw_collective(400, 234, "all-reduce")
    s.draw_note(400, 280, "over the\nnetwork")
    s.draw_box(
        24, 334, 752, 36, "a directory that all nodes share holds the checkpoints", OPTIMIZER
    )

    s.draw_heading(24, 404, "A restart")
    steps = [
        ("one rank\ndies", GRADIENTS),
        ("every torchrun\nstops its ranks", WHITE),
        ("a new\nrendezvous", GREY),
        ("new ranks\nload the last\ncheckpoint", OPTIMIZER),
        ("the same run\ncontinues", WEIGHTS),
    ]
    s.draw_chain(424, 66, steps)
    s.draw_note(400, 514, "Only the steps since the last checkpoint are computed again.")
    return s
