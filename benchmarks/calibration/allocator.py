"""Compares the planner's GPU memory with the peaks of torch's allocator on the null GPU.

    python -m benchmarks.calibration.allocator                  # with the recorded peaks
    python -m benchmarks.calibration.allocator --measure 8b 3   # measure two cases again
    python -m benchmarks.calibration.allocator --measure        # all; needs `make null-gpu`

The formulas were derived with knowledge of the named cases, and of the random cases 8 and 12. The
other random cases are independent tests. See docs/planning.md.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizers.pre_tokenizers import ByteLevel
from transformers import GPT2Tokenizer

from benchmarks.calibration.cases import CHAPTER_07, ROOT, Case, get_cases
from llm_ladder import patches
from llm_ladder.planning.estimate import Estimate
from llm_ladder.planning.hardware import GPUS, Cluster
from llm_ladder.planning.prediction import create_workload
from llm_ladder.planning.scripts import Script

RECORDED_PEAKS_PATH = Path(__file__).with_suffix(".json")
NULL_GPU_COMMAND = [
    str(ROOT / ".venv-null-gpu/bin/python"),
    str(ROOT / "tests/system/null_gpu/run.py"),
    "--hollow-host",
]
# Chapters 01 and 02 have no rehearsal. They run whole, but neither initialize nor write weights.
RUN_WITHOUT_WEIGHTS = """
import importlib, sys, torch
sys.path.insert(0, sys.argv.pop(1))
chapter = importlib.import_module("train_llm")
def generate_empty_weights(config, seed):
    for name, weight in chapter.create_meta_model(config).named_parameters():
        yield name, torch.empty(weight.shape)
chapter.generate_initial_weights = generate_empty_weights
chapter.save_checkpoint = chapter.export_model = lambda *arguments: None
chapter.main()
"""


def write_model(case: Case, directory: Path) -> list[str]:
    """Write the case's model directory, and return its flags."""
    (directory / "config.json").write_text(json.dumps(case.config))
    flags = ["--model", str(directory), "--compile", *case.flags.split()]
    if "--lora-rank" in flags:  # LoRA needs a weight file, which is never read here.
        (directory / "model.safetensors").touch()
        return flags
    return [*flags, "--from-scratch"]


def predict_case(case: Case) -> Estimate:
    cluster = Cluster(GPUS["h100"], case.node_count, case.gpus_per_node)
    with tempfile.TemporaryDirectory() as directory:
        flags = write_model(case, Path(directory))
        return Estimate(create_workload(flags, cluster, case.chapter))


def create_training_command(case: Case, script: Script, directory: Path) -> list[str]:
    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    gpu_count = str(case.gpus_per_node)
    return [
        *["--gpus", gpu_count, "--", "torchrun", "--standalone", "--local-addr", "127.0.0.1"],
        *["--no-python", "--nproc-per-node", gpu_count],
        *["python", "-c", RUN_WITHOUT_WEIGHTS, str(ROOT / script.name)],
        *write_model(case, directory),
        *["--max-steps", "2", "--out", str(directory / "run")],
    ]


def create_rehearsal_commands(case: Case, script: Script, directory: Path) -> list[list[str]]:
    rehearsal = str(CHAPTER_07 / "rehearse.py")
    if script.extras:  # rehearse.py runs the train_llm.py in its own directory.
        source = patches.build_patched_source(*patches.resolve_patches(script.name))
        (directory / "train_llm.py").write_text(source)
        rehearsal = str(shutil.copy(rehearsal, directory))
    flags = [flag for flag in write_model(case, directory) if flag != "--quantize"]
    command = ["--", "python", rehearsal, *flags]
    command += ["--nodes", str(case.node_count), "--gpus-per-node", str(case.gpus_per_node)]
    last_rank = case.node_count * case.gpus_per_node - 1
    ranks = [0, last_rank] if "--pp" in command else [0]  # both ends of a pipeline
    return [[*command, "--rank", str(rank)] for rank in ranks]


def measure_case(case: Case) -> list[float]:
    """Return the most GB that any rank allocates, and the most that any reserves."""
    script = predict_case(case).workload.script
    peaks = []
    with tempfile.TemporaryDirectory() as directory:
        if case.chapter <= 2:
            commands = [create_training_command(case, script, Path(directory))]
        else:
            commands = create_rehearsal_commands(case, script, Path(directory))
        for arguments in commands:
            command = [*NULL_GPU_COMMAND, "--memory-gb", str(case.memory_gb), *arguments]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                sys.exit(result.stderr)
            peaks += re.findall(r"peak (\S+) GB allocated, (\S+) GB reserved", result.stderr)
    return [max(map(float, column)) for column in zip(*peaks, strict=True)]


def read_recorded_peaks() -> dict[str, list[float]]:
    return json.loads(RECORDED_PEAKS_PATH.read_text())


def print_comparison(cases: dict[str, Case]) -> None:
    print("| Case | Model | GPUs | Flags | Planned | Allocated | Error | Allowed | Reserved |")
    print("|---|---|--:|---|--:|--:|--:|--:|--:|")
    recorded_peaks = read_recorded_peaks()
    for name in filter(recorded_peaks.__contains__, cases):
        estimate = predict_case(cases[name])
        shape = estimate.workload.shape
        allocated_gb, reserved_gb = recorded_peaks[name]
        print(
            f"| {name} | {shape.family} {shape.parameter_count / 1e9:.1f}B "
            f"| {estimate.workload.cluster.world_size} | `{cases[name].flags}` "
            f"| {estimate.peak_gb:.2f} | {allocated_gb:.2f} "
            f"| {estimate.peak_gb / allocated_gb - 1:+.1%} "
            f"| {estimate.reserved_gb:.2f} | {reserved_gb:.2f} |"
        )


def main() -> None:
    cases = get_cases()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--measure", nargs="*", choices=cases, help="default: all cases")
    names = parser.parse_args().measure
    for name in [] if names is None else names or cases:
        peaks = measure_case(cases[name])
        recorded_peaks = read_recorded_peaks() | {name: peaks}
        RECORDED_PEAKS_PATH.write_text(json.dumps(recorded_peaks, indent=2) + "\n")
    print_comparison(cases)


if __name__ == "__main__":
    main()
