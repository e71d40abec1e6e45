"""The fp8 extra: it compiles, reaches cuBLAS with 8-bit matrices, and is refused on older GPUs."""

import subprocess
from collections import Counter

import inputs
import pytest
from cases import Case
from verify_chapters import check_training_resume_and_export

MATRICES = 7 * inputs.TOY["num_hidden_layers"]  # a block has four in attention, three in the MLP


@pytest.fixture
def script(tmp_path):
    subprocess.run(["ladder", "copy", "fp8", tmp_path / "copy"], check=True)
    return tmp_path / "copy/train_llm.py"


def count_products_in_last_step(rank):
    """Count them by the formats of their two factors."""
    events = rank.get_events("step", "fp8_product")
    *_, start, end = (n for n, event in enumerate(events) if event["kind"] == "step")
    return Counter(tuple(sorted(event["formats"])) for event in events[start + 1 : end])


@pytest.mark.full
@pytest.mark.parametrize(
    "case",
    [
        # A micro-batch of 264 tokens is no multiple of 16, so its factors must be padded.
        Case("07", 2, "--precision fp8 --seq-len 132"),
        Case("07", 2, "--precision fp8 --seq-len 132 --pp 2", tied=True),
        Case("07", 2, "--precision fp8 --tp 2 --recompute --cpu-offload", sm=89),
    ],
    ids=str,
)
def test_every_product_of_the_blocks_is_in_fp8(case, script, train, out):
    jobs = check_training_resume_and_export(train, case, out, script)
    counts = sum(map(count_products_in_last_step, jobs[-1].ranks), Counter())
    micro_batches = case.batch_size // 2 * (2 if "--tp 2" in case.flags else 1)  # over all ranks
    forward, backward = counts["e4m3", "e4m3"], counts["e4m3", "e5m2"]
    assert backward == 2 * MATRICES * micro_batches
    assert forward >= MATRICES * micro_batches  # recomputation repeats most of them


def test_gpu_without_fp8_is_rejected(script, train, out):
    job = train(Case("07", 1, "--precision fp8", sm=86), out, script=script)
    assert job.statuses == [2] and "Traceback" not in job.output
    assert "error: the NVIDIA GeForce RTX 3090 (null) cannot multiply in FP8" in job.output
