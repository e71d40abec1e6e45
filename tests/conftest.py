import multiprocessing.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

# Before any library reads them: no network, no shared caches, one thread for each process.
TEMPORARY_DIRECTORY = tempfile.mkdtemp(prefix="ladder-", dir=os.environ.get("TMPDIR"))
# This runs at exit, after multiprocessing has removed its own directory in there.
multiprocessing.util.Finalize(None, shutil.rmtree, (TEMPORARY_DIRECTORY, True), exitpriority=-200)
GPUS = os.environ.setdefault("LADDER_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
tempfile.tempdir = TEMPORARY_DIRECTORY
for name in [name for name in os.environ if name.startswith("HF_")]:
    del os.environ[name]  # the developer's token and timeouts are not meant for our stand-in Hub
os.environ.update(
    HF_HOME=TEMPORARY_DIRECTORY,
    HF_HUB_OFFLINE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    TORCHINDUCTOR_COMPILE_THREADS="1",
    TORCHINDUCTOR_VEC_ISA_OK="1",  # or each compiling rank starts more interpreters to find out
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    PYTHONPATH=str(Path(__file__).parent),  # where the fork server finds support.preload
    MPLCONFIGDIR=TEMPORARY_DIRECTORY,
)
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def kill_started_jobs():
    from support.harness import STARTED_JOBS

    yield
    while STARTED_JOBS:
        STARTED_JOBS.pop().kill()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """Settings that expose silent errors: packed sequences with very uneven target counts, a
    prime number of them, and a gradient that is always clipped."""
    from support.toys import create_packed_rows, write_jsonl

    directory = tmp_path_factory.mktemp("uneven")
    return {
        "data": write_jsonl(directory / "train.jsonl", create_packed_rows(41)),
        "eval_data": write_jsonl(directory / "validation.jsonl", create_packed_rows(7, seed=1)),
        "max_grad_norm": 0.1,
    }


@pytest.fixture(scope="session")
def chapter_01(tmp_path_factory):
    """A function that returns chapter 01's finished job for some settings, cached."""
    from support.harness import SINGLE, run_chapter

    jobs = {}

    def get_job(**settings):
        key = repr(sorted(settings.items()))
        if key not in jobs:
            jobs[key] = run_chapter(SINGLE, tmp_path_factory.mktemp("chapter-01"), **settings)
        return jobs[key]

    return get_job


@pytest.fixture(scope="session")
def toy_model(tmp_path_factory):
    """A function that returns the directory of a small model of some family, cached."""
    from support.toys import save_model

    directories = {}

    def get_directory(family="llama", **changes):
        key = repr((family, sorted(changes.items())))
        if key not in directories:
            directories[key] = save_model(tmp_path_factory.mktemp(family), family, **changes)
        return directories[key]

    return get_directory
