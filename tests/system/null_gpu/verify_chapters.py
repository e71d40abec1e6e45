"""Every chapter and layout, compiled, through evaluation, saves, a resume and the export."""

import json
import subprocess

import checks
import pytest
from cases import STEPS, Case
from jobs import ROOT

# Each chapter once, and each architecture once. sm_75 has no bf16, so it trains in fp16.
QUICK = [
    Case("01", 1, sm=75),
    Case("02", 2),
    Case("03", 2),
    Case("04", 2, "--recompute", sm=86, packed=True, tied=True),
    Case("05", 2, "--pp 2", sm=89, tied=True),
    Case("06", 2, "--tp 2"),
    Case("07", 2, "--cpu-offload"),
]
FULL = [
    # Each way of computing attention, on each architecture that changes the choice.
    *(Case("01", 1, sm=sm) for sm in (86, 89, 90)),
    *(Case("01", 1, sm=sm, packed=True) for sm in (75, 80, 89, 90)),
    *(Case("01", 1, sm=sm, packed=True, head_dim=128) for sm in (80, 86, 90)),
    Case("01", 1, "--precision fp32", sm=86),
    Case("01", 1, "--precision fp32", packed=True),
    # The layouts.
    Case("02", 3, sm=75, packed=True, tied=True),
    Case("03", 2, "--profile", packed=True),
    Case("04", 1),
    Case("04", 2, sm=75),
    Case("04", 4, "--replicas 2"),
    Case("05", 3, "--pp 3 --schedule gpipe", tied=True),
    Case("05", 2, "--pp 2 --schedule interleaved --recompute", packed=True),
    Case("05", 4, "--pp 2"),
    Case("05", 2, "--pp 2 --schedule zero-bubble", tied=True),
    Case("05", 4, "--pp 2 --schedule zero-bubble"),
    Case("06", 2, "--tp 2", sm=75, tied=True),
    Case("06", 2, "--tp 2 --recompute", packed=True, family="qwen3"),
    Case("06", 4, "--tp 2"),
    Case("06", 4, "--tp 2 --pp 2", tied=True),
    Case("07", 1, "--cpu-offload", sm=75),
    Case("07", 4, "--cpu-offload --tp 2 --recompute"),
    Case("07", 4, "--cpu-offload --replicas 2", tied=True),
]
# verify_fp8.py has the cases of the fp8 extra.
PATCHED = [
    *((patch.stem, Case("04", 2)) for patch in sorted(ROOT.glob("extras/edits/*.patch"))),
    ("lora", Case("04", 2, "--recompute", sm=89, packed=True)),
    ("muon", Case("04", 2, tied=True)),
    ("long-context", Case("04", 2, "--cp 2 --recompute", packed=True)),
    ("long-context", Case("04", 4, "--cp 4", sm=75)),
]


def check_training_resume_and_export(train, case, out, script=None):
    jobs = []
    for last_step in (STEPS, 2 * STEPS):
        jobs.append(train(case, out, last_step, script=script))
        checks.check_exit_statuses(jobs[-1])
        assert list((out / "model").glob("*.safetensors"))
    for job in jobs:
        checks.check_all(job)
    lines = (out / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 2 * STEPS + 1))
    return jobs


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.full) for case in FULL)], ids=str
)
def test_chapter_passes_all_checks(case, train, out):
    check_training_resume_and_export(train, case, out)


@pytest.mark.full
@pytest.mark.parametrize(("name", "case"), PATCHED, ids=str)
def test_patched_chapter_passes_all_checks(name, case, train, out, tmp_path):
    subprocess.run(["ladder", "copy", name, tmp_path / "copy"], check=True)
    check_training_resume_and_export(train, case, out, tmp_path / "copy/train_llm.py")
