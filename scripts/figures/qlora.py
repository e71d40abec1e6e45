"""The qlora extra's picture: how a matrix is stored, and what a layer does with it."""

from .sketch import ACTIVATIONS, GREY, WEIGHTS, WHITE, Sketch


def draw_qlora() -> Sketch:
    s = Sketch("QLoRA: the base is stored in 4 bits, and dequantized for each matmul", 420)
    s.draw_panel(24, 56, 220, 168, "W: frozen and sharded")
    for rank in range(2):
        y = 92 + 62 * rank
        s.draw_box(36, y, 130, 54, f"rank {rank}'s indices\n4 bits a weight", GREY)
        s.draw_box(170, y, 62, 54, "scales\n8 bits", GREY)
    s.draw_arrow((246, 150), (328, 150), sent=True)
    s.draw_collective(286, 132, "all-gather")
    s.draw_box(330, 122, 170, 56, "look up 1 of 16 values,\ntimes the scale", WHITE)
    s.draw_note(415, 106, "64 weights share a scale")
    s.draw_arrow((502, 150), (528, 150))
    s.draw_box(530, 122, 120, 56, "W in 16 bits", GREY)
    s.draw_note(660, 150, "freed at once, and\nrebuilt in backward", anchor="start")

    s.draw_box(24, 242, 70, 40, "input x", ACTIVATIONS)
    s.draw_arrow((96, 262), (548, 262))
    s.draw_arrow((590, 180), (590, 240))
    s.draw_box(550, 242, 80, 40, "multiply")
    s.draw_arrow((632, 262), (650, 262))
    s.draw_box(652, 246, 32, 32, "+")
    s.draw_arrow((686, 262), (704, 262))
    s.draw_box(706, 242, 70, 40, "output", ACTIVATIONS)
    s.draw_arrow((140, 262), (140, 318), (328, 318))
    s.draw_box(330, 298, 170, 40, "adapter B A, trained", WEIGHTS)
    s.draw_arrow((502, 318), (668, 318), (668, 280))

    s.draw_box(24, 362, 366, 38, "Llama 8B's blocks in 16 bits: 14.0 GB")
    s.draw_box(410, 362, 366, 38, "in NF4: 3.6 GB", GREY)
    return s
