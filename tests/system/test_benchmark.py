"""The benchmarks' own machinery, and their suites at toy size."""

import argparse
import csv
import json
import subprocess
import sys
import threading
from importlib import import_module
from pydoc_data.topics import topics

import pytest
from support.harness import ROOT, Job, only_if_all

WORDS = " ".join(topics.values()).split()
# Each step has two backward passes and three updates, as with accumulation and offload.
TRAINING_LOOP = """
import pathlib, sys, torch
weight = torch.nn.Parameter(torch.ones(1))
optimizer = torch.optim.SGD([weight])
optimizer.step()
for step in range(1, 10):
    pathlib.Path(sys.argv[1]).write_text(str(step))
    for _ in range(2):
        weight.sum().backward()
    for _ in range(3):
        optimizer.step()
"""


@pytest.fixture
def import_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: import_module(f"benchmarks.{name}")


def run_smoke(directory, suite, *flags):
    """Return the figures of each variant, and the job's output."""
    command = [sys.executable, "-m", "benchmarks", "--smoke", "--repeats", 1, "--suites", suite]
    job = Job([*command, *flags, "--json", directory / "all.json"], directory, ROOT)
    job.wait_until(lambda: not job.process.is_alive(), seconds=900).wait_for_success()
    cases = json.loads((directory / "all.json").read_text())["runs"][suite].values()
    return {name: runs[0] for case in cases for name, runs in case.items() if runs}, job.output


@pytest.mark.cold
@only_if_all
def test_muon_and_trainer_both_learn(tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS[:10_000]))
    figures, output = run_smoke(tmp_path, "muon", "--text", text, "--match", "^(?!.*AdamW)")
    losses = [figures[x]["validation loss"] for x in ("`muon`, 4 steps", "Trainer, 12 steps")]
    assert max(losses) < 5  # It starts near 6.
    assert "| Corpus | `muon`, 4 steps | Trainer, 12 steps |" in output


@pytest.mark.cold
@only_if_all
def test_lora_reaches_the_validation_loss_of_trl(toy_model, tmp_path):
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        rows = [(" ".join(WORDS[n : n + 9]), " ".join(WORDS[n + 9 : n + 14])) for n in range(80)]
        csv.writer(file).writerows([("question", "answer"), *rows])
    model = toy_model(max_position_embeddings=2048)
    figures, _ = run_smoke(tmp_path, "fine_tuning", "--csv", path, "--rows", 32, "--model", model)
    expected = figures["TRL, packed"]["validation loss"]
    assert figures["Ours"]["validation loss"] == pytest.approx(expected, abs=0.1)


@pytest.mark.cold
@only_if_all
def test_update_probe_counts_the_planners_bytes(tmp_path):
    """On a CPU the clipped update is one pass of AdamW, since FSDP's hook has taken the norm."""
    step_time = import_module("llm_ladder.planning.step_time")
    figures, _ = run_smoke(tmp_path, "offloaded_update")
    expected = step_time.HOST_ADAMW_BYTES
    assert figures["Chapter 07"]["bytes a weight"] == pytest.approx(expected, abs=0.1)


@pytest.mark.cold
def test_probe_counts_one_step_for_several_passes_and_updates(import_benchmarks, tmp_path):
    steps = import_benchmarks("steps")
    (script := tmp_path / "train.py").write_text(TRAINING_LOOP)
    command = [script, tmp_path / "step"]
    recording = steps.record_steps([sys.executable], command, steps.StepCounts(2, 3))
    assert (tmp_path / "step").read_text() == "5"
    assert len(recording.list_increments("time")) == 3


def test_benchmark_resumes_with_only_the_missing_runs(import_benchmarks, tmp_path):
    main = import_benchmarks("__main__")
    args = argparse.Namespace(match="", discard=False, repeats=3)
    calls = []

    def measure(name, index):
        calls.append((name, index))
        if calls == [("a", 0), ("b", 0), ("a", 1), ("b", 1)]:
            raise KeyboardInterrupt
        return {"seconds": [5, 1, 2][index]}

    case = main.Case("toy", {name: lambda index, x=name: measure(x, index) for name in "ab"})
    with pytest.raises(KeyboardInterrupt):
        main.run_case("suite", case, main.ResultFile(tmp_path / "all.json"), args)
    main.run_case("suite", case, main.ResultFile(tmp_path / "all.json"), args)
    assert calls[4:] == [("b", 1), ("a", 2), ("b", 2)]
    assert case.medians == {"a": {"seconds": 2}, "b": {"seconds": 2}}


def test_benchmark_refuses_to_mix_results_of_other_hardware(import_benchmarks, tmp_path):
    main = import_benchmarks("__main__")
    results = main.ResultFile(tmp_path / "all.json")
    args = argparse.Namespace(json=results.path, **dict.fromkeys(main.CONDITION_FLAGS))
    main.check_conditions(results, args, "one CPU")
    results.save()
    with pytest.raises(SystemExit, match="has hardware one CPU, not another CPU"):
        main.check_conditions(main.ResultFile(results.path), args, "another CPU")


def test_generated_table_replaces_only_its_own_block(import_benchmarks, tmp_path):
    block = "<!-- benchmark {} -->\n{}<!-- end of benchmark -->\n"
    (page := tmp_path / "page.md").write_text(block.format("a", "") + block.format("b", "old\n"))
    import_benchmarks("tables").replace_generated_text(page, "a", r"new \1")
    assert page.read_text() == block.format("a", "new \\1\n") + block.format("b", "old\n")


def test_scheduler_times_a_job_alone_and_keeps_to_the_memory(import_benchmarks):
    module = import_benchmarks("gpu_report.scheduler")
    scheduler = module.GpuScheduler(memory_gb=10)
    violations = []

    def run_job(memory_gb, is_timed):
        reservation = module.Reservation(memory_gb)
        scheduler.acquire_memory(reservation)
        threading.Event().wait(0.002)  # This lets other jobs overlap with this one.
        if is_timed:
            scheduler.acquire_exclusive_use(reservation)
            threading.Event().wait(0.002)
        with scheduler.condition:
            others = [x for x in scheduler.admitted if x is not reservation]
            if others and memory_gb + sum(x.memory_gb for x in others) > 10:
                violations.append("memory")
            if is_timed and any(x.state != "waiting" for x in others):
                violations.append("timing")
        scheduler.release(reservation)

    jobs = [(1 + index % 12, index % 3 > 0) for index in range(60)]  # Some exceed the whole GPU.
    threads = [threading.Thread(target=run_job, args=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout=60)
    assert not violations and not scheduler.admitted and not scheduler.queue


@pytest.mark.cold
@only_if_all
def test_gpu_report_without_a_gpu_exits_with_one_line(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--out", tmp_path / "page.md"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "error: torch finds no GPU here.\n")
