"""The lora extra's picture: a frozen matrix and its low-rank adapter."""

from .sketch import ACTIVATIONS, GREY, WEIGHTS, Sketch


def draw_lora() -> Sketch:
    s = Sketch("LoRA: the large matrix is frozen, and two small ones learn a change to it", 450)
    s.draw_box(24, 160, 70, 44, "input x", ACTIVATIONS)
    for rank in range(4):
        s.draw_box(250, 84 + 36 * rank, 190, 36, f"rank {rank}'s shard", GREY)
    s.draw_text(345, 66, "W: frozen, in 16 bits", bold=True)
    s.draw_arrow((96, 182), (248, 182))
    s.draw_arrow((140, 182), (140, 296), (178, 296))
    s.draw_box(180, 282, 190, 28, "A", WEIGHTS)
    s.draw_arrow((372, 296), (470, 296))
    s.draw_note(421, 278, "r numbers")
    s.draw_box(472, 224, 28, 144, "B", WEIGHTS)
    s.draw_text(300, 338, "A and B: trained, in fp32", bold=True)
    s.draw_note(300, 358, "r is small, such as 16")
    s.draw_arrow((442, 182), (572, 182))
    s.draw_arrow((502, 296), (590, 296), (590, 200))
    s.draw_box(574, 166, 32, 32, "+")
    s.draw_arrow((608, 182), (654, 182))
    s.draw_box(656, 160, 120, 44, "W x + B A x", ACTIVATIONS)
    s.draw_collective(452, 104, "all-gathered for each pass", anchor="start")
    s.draw_note(452, 124, "no gradient, and no moments", anchor="start")
    s.draw_collective(512, 326, "only their small gradients\nare reduce-scattered", anchor="start")
    s.draw_box(24, 390, 366, 38, "a frozen parameter takes 2 bytes", GREY)
    s.draw_box(410, 390, 366, 38, "a trained one takes 16, as before", WEIGHTS)
    return s
