"""Draw each timeline.svg, from a new trace of two CPU ranks or else as a schematic.

The traces show real times, so run this on a machine with two idle cores.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from llm_ladder.patches import build_patched_source, resolve_patches
from llm_ladder.profiling.picture import draw_timeline
from llm_ladder.profiling.report import format_report
from llm_ladder.profiling.timeline import read_timeline

from . import ROOT
from .fsdp_timeline import draw_fsdp_timeline
from .offload_timeline import draw_offload_timeline
from .tensor_parallel_timeline import draw_tensor_parallel_timeline

# Four blocks are few enough to tell apart, and wide enough for computation to outweigh Python.
COMMON = "--model docs/timeline-model.json --tokenizer tiny --from-scratch --precision fp32"
COMMON += " --micro-batch-size 1 --max-steps 5 --eval-fraction 0 --profile"
PICTURES = {
    "02-ddp": ("DDP, with two micro-batches on each rank", "--global-batch-size 4"),
    "03-multi-node": ("DDP, with a straggler: rank 1 is slow", "--global-batch-size 2"),
    "05-pipeline-parallel": (
        "A pipeline of two stages, with four micro-batches in 1F1B order",
        "--global-batch-size 4 --pp 2",
    ),
    "extras/moe": (
        "Expert parallelism beside FSDP, with one micro-batch on each rank",
        "--model scripts/figures/moe-timeline-model.json"
        " --global-batch-size 2 --seq-len 1024 --ep 2",
    ),
}
# These chapters teach a GPU's timing, which a CPU trace cannot show.
SCHEMATICS = {
    "04-fsdp": draw_fsdp_timeline,
    "06-tensor-parallel": draw_tensor_parallel_timeline,
    "07-llama-405b": draw_offload_timeline,
}
# Chapter 03 runs under this wrapper, in which rank 1 computes every matrix product twice.
STRAGGLER = """
import os, runpy, torch
if os.environ["RANK"] == "1":
    linear = torch.nn.Linear.forward
    torch.nn.Linear.forward = lambda self, x: (linear(self, x) + linear(self, x)) / 2
runpy.run_path("03-multi-node/train_llm.py", run_name="__main__")
"""


def record_trace(chapter: str, flags: str, out: Path) -> None:
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RANKS": "2",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    shutil.rmtree(out, ignore_errors=True)  # or the script would find its last run finished
    command = [f"{chapter}/launch.sh", *flags.split(), "--out", str(out)]
    with tempfile.NamedTemporaryFile("w", suffix=".py") as wrapper:
        if chapter == "03-multi-node":
            print(STRAGGLER, file=wrapper, flush=True)
            environment["SCRIPT"] = wrapper.name
        if chapter == "extras/moe":
            print(build_patched_source(*resolve_patches("moe")), file=wrapper, flush=True)
            command[0], environment["SCRIPT"] = "04-fsdp/launch.sh", wrapper.name
        job = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{chapter} failed. Its output:\n{job.stdout}{job.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = sorted([*PICTURES, *SCHEMATICS])
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--runs", type=Path, default=ROOT / "runs", help="holds the run directories"
    )
    parser.add_argument("--reuse", action="store_true", help="draw the last traces again")
    args = parser.parse_args()
    for chapter in args.only:
        if chapter in SCHEMATICS:
            SCHEMATICS[chapter]().save(ROOT / chapter / "timeline.svg")
            continue
        title, flags = PICTURES[chapter]
        out = args.runs.resolve() / f"timeline-{chapter[:2]}"
        print(f"$ {chapter}/launch.sh {COMMON} {flags}", flush=True)
        if not args.reuse:
            record_trace(chapter, f"{COMMON} {flags}", out)
        timeline = read_timeline(out)
        print(format_report(out, timeline), end="\n\n", flush=True)
        draw_timeline(timeline.steps, ROOT / chapter / "timeline.svg", title)


if __name__ == "__main__":
    main()
