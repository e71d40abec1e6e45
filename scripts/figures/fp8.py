"""The fp8 extra's picture: the dtypes around one matmul."""

from .sketch import ACTIVATIONS, GRADIENTS, GREY, OPTIMIZER, WEIGHTS, Sketch


def draw_fp8() -> Sketch:
    s = Sketch("FP8: a matmul's inputs are cast to 8 bits, and the weights stay in fp32", 400)
    rows = [(70, "activations\n16 bits", ACTIVATIONS), (170, "weights\n16 bits", WEIGHTS)]
    for y, text, fill in rows:
        s.draw_box(24, y, 130, 56, text, fill)
        s.draw_arrow((156, y + 28), (178, y + 28))
        s.draw_box(180, y, 170, 56, "scale, so that the\nlargest value just fits")
        s.draw_arrow((352, y + 28), (374, y + 28))
        s.draw_box(376, y + 10, 70, 36, "8 bits", fill)
        s.draw_arrow((448, y + 28), (545, y + 28), (545, 118 if y == 70 else 178))
    s.draw_box(476, 120, 138, 56, "multiply, then\nundo both scales", GREY)
    s.draw_arrow((616, 148), (644, 148))
    s.draw_box(646, 120, 130, 56, "output\n16 bits", ACTIVATIONS)
    s.draw_box(24, 290, 260, 56, "master weights\n32 bits", WEIGHTS)
    s.draw_arrow((89, 288), (89, 228))
    s.draw_note(98, 258, "a narrower copy for each pass", anchor="start")
    s.draw_box(326, 290, 190, 56, "AdamW's moments\n32 bits", OPTIMIZER)
    s.draw_box(558, 290, 218, 56, "gradients, added up\nin 32 bits", GRADIENTS)
    s.draw_arrow((324, 318), (286, 318))
    s.draw_arrow((556, 318), (518, 318))
    s.draw_arrow((711, 178), (711, 288))
    s.draw_note(702, 250, "backward: its two matmuls\ntake 8-bit inputs too", anchor="end")
    s.draw_note(
        400,
        374,
        "Most updates are too small to change an 8-bit number, so they go to the fp32 copy.",
    )
    return s
