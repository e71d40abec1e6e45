"""The dpo extra: a shared prompt needs no host sync, and no compilation for each batch."""

import json
import random
import subprocess

import checks
import pytest
from cases import PERIOD, STEPS
from device import Machine
from inputs import SEQ_LEN
from jobs import run_job

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def pair_flags(model, tmp_path_factory):
    directory, generator = tmp_path_factory.mktemp("pairs"), random.Random(0)
    with (directory / "pairs.jsonl").open("w") as file:
        for index in range(1000):
            texts = {"prompt": f"{index} ", "chosen": "c", "rejected": "r"}
            pair = {name: text + "x" * generator.randint(1, 30) for name, text in texts.items()}
            print(json.dumps(pair), file=file)
    flags = ["--model", str(model()), "--seq-len", str(SEQ_LEN)]
    command = ["ladder", "prepare", directory / "pairs.jsonl", "--out", directory / "data"]
    subprocess.run([*command, *flags], check=True)
    return [*flags, "--data", str(directory / "data")]


@pytest.mark.parametrize(
    ("name", "flags", "machine"),
    [
        ("dpo", "", Machine(gpus=2)),
        ("lora+dpo", "--recompute", Machine(sm=86)),
        ("dpo", "", Machine(sm=75)),
    ],
    ids=["dpo-sm90", "lora+dpo-sm86", "dpo-sm75"],
)
def test_dpo_passes_all_checks(name, flags, machine, pair_flags, out, tmp_path):
    subprocess.run(["ladder", "copy", name, tmp_path / "copy"], check=True)
    flags += f" --compile --global-batch-size {4 * machine.gpus} --micro-batch-size 2"
    flags += f" --max-steps {2 * STEPS} --save-every {PERIOD} --eval-every {PERIOD}"
    for last_step in (STEPS, 2 * STEPS):
        arguments = [*pair_flags, *flags.split(), "--stop-at-step", str(last_step)]
        job = run_job(tmp_path / "copy/train_llm.py", arguments, out, machine)
        checks.check_exit_statuses(job)
        failures = checks.find_failures(job)
        if not checks.has_flash_attention(job):  # The loop over segments is not compiled.
            assert "attend_by_segment" in failures.pop("check_graph_breaks")
        assert not failures
