"""Draw the idea.svg of chapters and extras: what the ranks hold, and what they send."""

import argparse
from collections.abc import Callable

from . import ROOT
from .ddp import draw_ddp
from .dpo import draw_dpo
from .fp8 import draw_fp8
from .fsdp import draw_fsdp
from .long_context import draw_long_context
from .lora import draw_lora
from .moe import draw_moe
from .multi_node import draw_multi_node
from .muon import draw_muon
from .offload import draw_offload
from .pipeline import draw_pipeline
from .qlora import draw_qlora
from .single_gpu import draw_single_gpu
from .sketch import Sketch
from .tensor_parallel import draw_tensor_parallel

PICTURES: dict[str, Callable[[], Sketch]] = {
    "01-single-gpu": draw_single_gpu,
    "02-ddp": draw_ddp,
    "03-multi-node": draw_multi_node,
    "04-fsdp": draw_fsdp,
    "05-pipeline-parallel": draw_pipeline,
    "06-tensor-parallel": draw_tensor_parallel,
    "07-llama-405b": draw_offload,
    "extras/lora": draw_lora,
    "extras/qlora": draw_qlora,
    "extras/moe": draw_moe,
    "extras/dpo": draw_dpo,
    "extras/muon": draw_muon,
    "extras/long-context": draw_long_context,
    "extras/fp8": draw_fp8,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PICTURES, default=list(PICTURES))
    for directory in parser.parse_args().only:
        PICTURES[directory]().save(ROOT / directory / "idea.svg")


if __name__ == "__main__":
    main()
