"""Train every chapter on the built-in model and text, and show that they compute the same run."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from chain import ROOT
from tqdm import tqdm

from llm_ladder.formats.metrics import Metrics, read_metrics
from llm_ladder.monitoring.curves import compute_differences, draw_curves

TOLERANCE = 1e-4


class Layout(NamedTuple):
    chapter: str
    label: str
    rank_count: int
    flags: str = ""


LAYOUTS = [
    Layout("01-single-gpu", "one process", 1),
    Layout("02-ddp", "DDP 2", 2),
    Layout("03-multi-node", "DDP 2", 2),
    Layout("04-fsdp", "FSDP 2", 2),
    Layout("05-pipeline-parallel", "PP 2", 2, "--pp 2"),
    Layout("06-tensor-parallel", "TP 2", 2, "--tp 2"),
    Layout("06-tensor-parallel", "PP 2, FSDP 2, TP 2", 8, "--pp 2 --tp 2"),
    Layout("07-llama-405b", "FSDP 2, offload", 2, "--cpu-offload"),
]


def show_progress(job: subprocess.Popen[bytes], metrics: Path, label: str, step_count: int) -> None:
    """Until the job ends, a terminal shows a bar whose clock runs during start-up too."""
    bar_format = "{desc} |{bar:20}| step {n} of {total}, {elapsed}{postfix}"
    with tqdm(
        desc=label, total=step_count, bar_format=bar_format, leave=False, disable=None
    ) as bar:
        while job.poll() is None:
            bar.n = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
            bar.set_postfix_str("" if bar.n else "starting")
            time.sleep(0.2)


def run_layout(layout: Layout, step_count: int, label: str) -> Metrics:
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RANKS": str(layout.rank_count),
        "CUDA_VISIBLE_DEVICES": "",  # The CPU can run any number of ranks.
    }
    with tempfile.TemporaryDirectory() as directory:
        out, output = Path(directory, "run"), Path(directory, "output")
        command = [str(ROOT / layout.chapter / "launch.sh"), *layout.flags.split()]
        command += ["--out", str(out), "--max-steps", str(step_count), "--precision", "fp32"]
        command += ["--eval-every", "5"]
        with output.open("wb") as file:
            job = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
        try:
            show_progress(job, out / "metrics.jsonl", label, step_count)
        except KeyboardInterrupt:  # The job has received the same SIGINT.
            job.wait()
            sys.exit(f"\n{layout.chapter} was interrupted. Its output:\n{output.read_text()}")
        if job.returncode:
            sys.exit(f"\n{layout.chapter} failed. Its output:\n{output.read_text()}")
        return read_metrics(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--picture", type=Path, default=Path("runs/demo.png"))
    args = parser.parse_args()

    format_row = "{:<22} {:<18} {:>10} {:>16} {:>16}".format
    print(
        format_row("chapter", "layout", "final loss", "loss difference", "norm difference"),
        flush=True,
    )
    runs: dict[str, Metrics] = {}
    max_difference = 0.0
    for number, layout in enumerate(LAYOUTS, 1):
        label = f"{layout.chapter[:2]}: {layout.label}"
        runs[label] = metrics = run_layout(layout, args.steps, f"[{number}/{len(LAYOUTS)}] {label}")
        pair = [next(iter(runs.values())), metrics]
        differences = [
            max(compute_differences(pair, key).values()) for key in ("loss", "grad_norm")
        ]
        max_difference = max(max_difference, *differences)
        cells = f"{metrics[-1]['loss']:.6f}", *(f"{value:.1e}" for value in differences)
        print(format_row(layout.chapter, layout.label, *cells), flush=True)
    draw_curves(runs, args.picture, f"{len(runs)} layouts, one run")
    if max_difference > TOLERANCE:
        sys.exit(f"\nThe runs differ by {max_difference:.1e}, above {TOLERANCE:.0e}.")
    print(f"\nAll {args.steps} steps agree with chapter 01 within {TOLERANCE:.0e}.")
    print(f"The curves are in {args.picture}.")


if __name__ == "__main__":
    main()
