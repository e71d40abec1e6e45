"""Chapter 01's picture: what fills a GPU's memory, and the order of one step."""

from .sketch import ACTIVATIONS, BACKWARD, FORWARD, GRADIENTS, OPTIMIZER, UPDATE, WEIGHTS, Sketch


def draw_single_gpu() -> Sketch:
    s = Sketch("One GPU holds everything, and takes one micro-batch at a time", 440)
    s.draw_panel(24, 56, 752, 150, "What fills the GPU's memory")
    parts = [
        (112, "weights\n4 bytes", WEIGHTS),
        (112, "gradients\n4 bytes", GRADIENTS),
        (224, "AdamW's two moments\n4 + 4 bytes", OPTIMIZER),
        (280, "activations, which the forward\npass keeps for the backward pass", ACTIVATIONS),
    ]
    x = 36
    for width, text, fill in parts:
        s.draw_box(x, 92, width, 56, text, fill)
        x += width
    s.draw_arrow((38, 162), (482, 162), both=True)
    s.draw_note(260, 183, "16 bytes for each parameter, whatever the batch")
    s.draw_arrow((486, 162), (762, 162), both=True)
    s.draw_note(624, 183, "grows with a micro-batch's tokens")

    s.draw_heading(24, 236, "The order of one step")
    passes = [("forward", FORWARD), ("backward", BACKWARD)] * 2
    s.draw_chain(
        280, 46, [*passes, ("clip the\ngradients", UPDATE), ("update the\nweights", UPDATE)]
    )
    for number, x in ((1, 142), (2, 400)):
        s.draw_note(x, 266, f"micro-batch {number}")
        s.draw_arrow((x + 64, 328), (x + 64, 370))
        s.draw_note(x + 72, 348, "adds", anchor="start")
    s.draw_note(658, 266, "once a step")
    s.draw_box(153, 372, 494, 44, "one set of gradients, the sum over all micro-batches", GRADIENTS)
    s.draw_arrow((593, 370), (593, 328))
    return s
