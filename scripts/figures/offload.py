"""Chapter 07's picture: the training state in host memory, and prefetching."""

from .sketch import ACTIVATIONS, FORWARD, GRADIENTS, GREY, OPTIMIZER, WEIGHTS, Sketch


def draw_offload() -> Sketch:
    s = Sketch("Offload: the training state is in host memory, not on the GPU", 530)
    s.draw_panel(24, 56, 580, 112, "One rank's host memory: its shard of every block, in fp32")
    s.draw_box(40, 92, 160, 60, "weights", WEIGHTS)
    s.draw_box(228, 92, 172, 60, "AdamW's moments;\nthe CPU updates", OPTIMIZER)
    s.draw_box(428, 92, 160, 60, "gradients", GRADIENTS)
    s.draw_arrow((226, 122), (202, 122))
    s.draw_arrow((426, 122), (402, 122))
    s.draw_panel(24, 222, 580, 150, "Its GPU")
    s.draw_box(40, 258, 160, 52, "the next block,\nbeing gathered", WEIGHTS)
    s.draw_box(228, 258, 172, 52, "the block\nthat is running", WEIGHTS)
    s.draw_box(428, 258, 160, 52, "its gradient,\nbeing reduced", GRADIENTS)
    s.draw_arrow((202, 284), (226, 284))
    s.draw_arrow((402, 284), (426, 284))
    s.draw_box(40, 324, 548, 34, "each block's input, kept for recomputation", ACTIVATIONS)
    s.draw_arrow((120, 154), (120, 256), sent=True)
    s.draw_collective(130, 195, "copy one shard in", anchor="start")
    s.draw_arrow((508, 256), (508, 154), sent=True)
    s.draw_collective(498, 195, "copy one shard out", anchor="end")
    s.draw_box(668, 222, 108, 150, "the other\nranks' GPUs", GREY)
    s.draw_arrow((606, 284), (666, 284), sent=True, both=True)
    s.draw_collective(696, 195, "all-gather and\nreduce-scatter")

    s.draw_heading(24, 404, "Prefetching: the next block arrives while this one runs")
    s.draw_text(24, 444, "copy, gather", anchor="start")
    s.draw_text(24, 484, "compute", anchor="start")
    for block in range(4):
        s.draw_box(max(130, 86 + 138 * block), 428, 90, 32, f"block {block}")
        s.draw_box(224 + 138 * block, 468, 138, 32, f"block {block}", FORWARD)
    return s
