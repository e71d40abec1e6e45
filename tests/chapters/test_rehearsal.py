"""rehearse.py runs a script's own steps as one rank of a fake cluster."""

import json
import shutil

import pytest
from support.harness import ROOT, Job, only_if_all, start_ladder

CHAPTER_07 = ROOT / "07-llama-405b"


def start_rehearsal(*flags, directory=CHAPTER_07):
    prelude = f"import sys; sys.path.insert(0, {str(directory)!r})"
    command = ["python3", directory / "rehearse.py", *flags]
    return Job(command, ".", directory, prelude=prelude, cold=False)


def read_report(job):
    output = job.wait_for_success().output
    return json.loads(output[output.index("{\n") :])


def test_405b_recipe_uses_the_planned_memory(tmp_path):
    """With 3 of its 126 blocks. benchmarks.calibration.allocator runs them all."""
    config = json.loads((CHAPTER_07 / "configs/llama-3.1-405b.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    recipe = (CHAPTER_07 / "recipes/405b.flags").read_text().split()
    flags = ["--nodes", 8, *recipe, "--model", tmp_path]
    rehearsal = start_rehearsal(*flags, "--steps", 1)
    plan = read_report(start_ladder("plan", "--json", *flags, "--no-compile"))
    report = read_report(rehearsal)
    assert (report["parameters"], report["steps"]) == (plan["parameters"], 1)
    assert plan["gpu_peak_gb"] == pytest.approx(report["gpu_peak_gb"], rel=0.1)


@pytest.mark.parametrize("layout", ["--tp 2 --cpu-offload", "--pp 2 --rank 7"])
@only_if_all
def test_fake_tensors_give_the_peak_memory_of_real_tensors(layout):
    flags = f"--nodes 1 --seq-len 64 --precision fp32 --steps 1 {layout}".split()
    jobs = [start_rehearsal("--real", *flags), start_rehearsal("--no-real", *flags)]
    real_report, fake_report = map(read_report, jobs)
    assert real_report["step_s"] > 0
    assert fake_report["gpu_peak_gb"] == pytest.approx(real_report["gpu_peak_gb"], rel=0.05)


def test_rehearsal_rejects_an_invalid_layout():
    message = start_rehearsal("--model", "llama-3.1-8b", "--tp", 3).get_error_message()
    assert "does not divide the 64 ranks" in message


def test_rehearsal_of_chapter_04_matches_chapter_07(tmp_path):
    shutil.copy(ROOT / "04-fsdp/train_llm.py", tmp_path)
    shutil.copy(CHAPTER_07 / "rehearse.py", tmp_path)
    flags = ["--nodes", 1, "--seq-len", 64, "--steps", 1]
    jobs = [start_rehearsal(*flags, directory=tmp_path), start_rehearsal(*flags)]
    report, expected_report = map(read_report, jobs)
    assert report == pytest.approx(expected_report, rel=0.01)


def test_rehearsal_rejects_fake_tensors_for_fp8(tmp_path):
    start_ladder("copy", "fp8", tmp_path).wait_for_success()
    message = start_rehearsal("--precision", "fp8", directory=tmp_path).get_error_message()
    assert "fake tensors cannot show" in message
