"""The moe extra. A null GPU counts no tokens, so these tests supply the all-to-all's sizes."""

import subprocess
from dataclasses import replace
from functools import partial
from itertools import pairwise

import checks
import pytest
from cases import PERIOD, STEPS, Case
from inputs import TOY

pytestmark = pytest.mark.full
MICRO_BATCH_COUNT = 2


def supply_token_counts(script):
    """Answer the real read with sizes that change in each step, and agree among the ranks."""
    import torch

    read, train_step, steps = torch.Tensor.tolist, script.train_step, []

    def read_sizes(tensor):
        values = read(tensor)
        is_sizes = tensor.is_cuda and tensor.ndim == 2
        return [[200 + len(steps)] * len(row) for row in values] if is_sizes else values

    torch.Tensor.tolist = read_sizes
    script.train_step = lambda *arguments: steps.append(None) or train_step(*arguments)


@pytest.fixture
def train_moe(train, out, tmp_path):
    def run_case(name, case, last_step=STEPS):
        if not (tmp_path / name).exists():
            subprocess.run(["ladder", "copy", name, tmp_path / name], check=True)
        script = tmp_path / name / "train_llm.py"
        case = replace(case, family="mixtral", flags=f"{case.flags} --tokenizer tiny")
        return train(case, out, last_step, supply_token_counts, script)

    return run_case


def test_moe_without_ep_passes_all_checks(train_moe):
    checks.check_all(train_moe("moe", Case("04", 1, packed=True)))


@pytest.mark.parametrize(
    ("name", "flags", "gpu_count"), [("moe", "--recompute", 2), ("moe+muon", "", 4)]
)
def test_ep_waits_once_in_each_block_and_compiles_once(name, flags, gpu_count, train_moe):
    run = partial(train_moe, name, Case("04", gpu_count, f"--ep 2 {flags}"))
    for job in (run(), run(2 * STEPS)):
        checks.check_exit_statuses(job)
        failures = checks.find_failures(job).keys()
        assert failures <= {"check_step_syncs", "check_forward_syncs", "check_graph_breaks"}
        pass_count = MICRO_BATCH_COUNT * (2 if "--recompute" in flags else 1)
        for rank in job.ranks:
            for before, after in pairwise(checks.get_steps(rank)[-PERIOD:]):
                assert after["syncs"] - before["syncs"] == 1 + pass_count * TOY["num_hidden_layers"]
                assert after["pageable_copies"] == before["pageable_copies"]
