"""Memory, as torch's own allocator counts it."""

import json

import checks
import faults
import inputs
import pytest
from cases import Case
from jobs import ROOT, run_job
from verify_device import run_on_null_gpus


def measure_peak(case, model_directory, out, edit=None, length=1024):
    data = inputs.save_rows(out.with_name("rows.jsonl"), 32, packed=False, length=length)
    flags = ["--model", str(model_directory), "--data", str(data), *case.flags.split()]
    flags += f"--seq-len {length} --micro-batch-size 2 --no-compile --max-steps 3".split()
    flags += ["--global-batch-size", str(case.batch_size)]
    job = run_job(case.script, flags, out, case.machine, edit)
    checks.check_exit_statuses(job)
    return max(rank.get_peak("allocated") for rank in job.ranks)


def get_weight_bytes(model_directory):
    return (model_directory / "model.safetensors").stat().st_size  # in fp32, like the gradients


def test_ddp_with_accumulation_holds_one_set_of_gradients(model, tmp_path):
    """So it needs what one GPU needs. Activations outweigh the weights here, as in real runs."""
    directory = model(hidden_size=512, intermediate_size=1024)
    single_peak = measure_peak(Case("01", 1), directory, tmp_path / "single")
    ddp_peak = measure_peak(Case("02", 2), directory, tmp_path / "ddp")
    fault_peak = measure_peak(
        Case("02", 2), directory, tmp_path / "fault", faults.drop_gradient_views
    )
    assert ddp_peak - single_peak < 0.25 * get_weight_bytes(directory)
    assert fault_peak - single_peak > 0.75 * get_weight_bytes(directory)


def test_offloaded_gradients_do_not_stay_on_the_gpu(model, tmp_path):
    case = Case("07", 1, "--cpu-offload --recompute")
    small, large = (model(hidden_size=512, num_hidden_layers=count) for count in (4, 12))
    small_peak = measure_peak(case, small, tmp_path / "small", length=16)
    large_peak = measure_peak(case, large, tmp_path / "large", length=16)
    assert large_peak - small_peak < 0.1 * (get_weight_bytes(large) - get_weight_bytes(small))


@pytest.mark.full
@pytest.mark.parametrize(("recipe", "node_count"), [("8b", 1), ("70b", 4), ("405b", 8)])
def test_recipe_fits_on_80_gb(recipe, node_count, monkeypatch, record_property):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # as launch_llama.sh does
    flags = (ROOT / f"07-llama-405b/recipes/{recipe}.flags").read_text().split()
    command = ["python", "07-llama-405b/rehearse.py", "--nodes", str(node_count), *flags]
    result = run_on_null_gpus("--memory-gb 80 --hollow-host", *command)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    record_property("report", report)
    assert report["gpu_reserved_gb"] < 78  # The context and NCCL's buffers need the rest.
