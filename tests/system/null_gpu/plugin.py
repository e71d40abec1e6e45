"""pytest.ini loads this as a plugin."""

import os
from functools import cache
from pathlib import Path

import inputs
import pytest
from cases import PERIOD, STEPS
from device import HERE, Machine, prepend_path
from jobs import SERVER, run_job


@pytest.fixture(scope="session", autouse=True)
def null_gpu_environment(tmp_path_factory):
    """Every process that the tests start inherits this, the fork server among them."""
    temporary_directory = tmp_path_factory.mktemp("cache")
    os.environ.update(Machine().create_environment(temporary_directory))
    os.environ.update(
        PYTHONPATH=prepend_path("PYTHONPATH", HERE),
        HF_HOME=str(temporary_directory),
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",
        TOKENIZERS_PARALLELISM="false",
        GLOO_SOCKET_IFNAME="lo",
    )


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Return a function that gives the directory of a toy model, which is created once."""

    @cache
    def get_directory(family: str = "llama", **changes: object) -> Path:
        path = tmp_path_factory.mktemp(family)
        process = SERVER.Process(target=inputs.save_model, args=(path, family, changes))
        process.start()
        process.join()
        assert process.exitcode == 0
        return path

    return get_directory


@pytest.fixture(scope="session")
def train(model, tmp_path_factory):
    """Return a function that runs a case up to `last_step`, resuming if `out` has a run."""

    @cache
    def get_data_flags(packed: bool) -> list[str]:
        directory = tmp_path_factory.mktemp("data")
        rows = inputs.save_rows(directory / "train.jsonl", 400, packed)
        eval_rows = inputs.save_rows(directory / "validation.jsonl", 9, packed)  # uneven shards
        return ["--data", str(rows), "--eval-data", str(eval_rows)]

    def run_case(case, out, last_step=STEPS, edit=None, script=None):
        flags = (
            f"--seq-len {inputs.SEQ_LEN} --global-batch-size {case.batch_size} --micro-batch-size 2"
        )
        flags += f" --max-steps {2 * STEPS} --stop-at-step {last_step}"
        flags += f" --save-every {PERIOD} --eval-every {PERIOD}"
        flags += " --no-compile" if "zero-bubble" in case.flags else " --compile"
        flags += f" {case.flags}"
        directory = model(case.family, tie_word_embeddings=case.tied, head_dim=case.head_dim)
        arguments = ["--model", str(directory), *get_data_flags(case.packed), *flags.split()]
        return run_job(script or case.script, arguments, out, case.machine, edit)

    return run_case
