"""The small programs that the chapters teach from run, and their own checks can fail."""

import re

import pytest
import torch
from support.harness import ROOT, Job

SCRIPTS = sorted(ROOT.glob("0*/by_hand.py"))


def start_on_two_ranks(script, directory):
    command = ["torchrun", "--standalone", "--nproc-per-node", 2, script]
    return Job(command, directory, directory, env={"TMPDIR": str(directory)}, cold=False)


def test_chapters_02_to_06_have_a_by_hand_script():
    assert [script.parent.name[:2] for script in SCRIPTS] == ["02", "03", "04", "05", "06"]


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.parent.name)
def test_script_is_short_passes_its_check_and_matches_the_readme(script, tmp_path):
    source = script.read_text()
    assert len(source.splitlines()) < 100
    output = start_on_two_ranks(script, tmp_path).wait_for_success().output
    assert output.splitlines()[-1].startswith("ok:"), output

    section = script.with_name("README.md").read_text().split("### Build it by hand")[1]
    before, after = section.split("\n##")[0].split("```sh")
    code = "".join(re.findall(r"```python\n(.*?)```", before, re.S)).splitlines()
    printed = "".join(re.findall(r"```text\n(.*?)```", after, re.S)).splitlines()
    assert [line for line in code if line not in source] == []
    assert sorted(printed) == sorted(line for line in output.splitlines() if line in printed)
    assert printed[-1].startswith("ok:")


@pytest.mark.parametrize(
    ("chapter", "correct_code", "faulty_code"),
    [
        ("02-ddp", "/ len(inputs)", "/ len(rows)"),  # each rank averages its own rows
        ("03-multi-node", "weights, momentum = torch.load", "weights, _ = torch.load"),
    ],
    ids=["a mean for each rank", "a resume without the optimizer's state"],
)
def test_injected_bug_fails_the_scripts_check(chapter, correct_code, faulty_code, tmp_path):
    source = (ROOT / chapter / "by_hand.py").read_text()
    assert source.count(correct_code) == 1
    (tmp_path / "by_hand.py").write_text(source.replace(correct_code, faulty_code))
    job = start_on_two_ranks(tmp_path / "by_hand.py", tmp_path)
    assert job.wait() != 0
    assert "not close" in job.output and not re.search("^ok:", job.output, re.M), job.output


def test_ten_line_loop_learns_but_leaves_its_norms_untrained(tmp_path):
    readme = (ROOT / "01-single-gpu/README.md").read_text()
    program = re.search(r"<!-- ten lines -->\n```python\n(.*?)```", readme, re.S)[1]
    assert len(program.split("\n\n")[-1].splitlines()) == 10
    (tmp_path / "loop.py").write_text(program)
    prelude = "import torch; torch.manual_seed(0)"
    job = Job(
        ["python3", "loop.py"], tmp_path, tmp_path, prelude=prelude, cold=False
    ).wait_for_success()
    first_loss, last_loss = map(float, re.findall(r"loss (\S+)", job.output))
    assert last_loss < first_loss
    weights = torch.load(tmp_path / "model.pt")
    norms = [weight for name, weight in weights.items() if "norm" in name]
    assert norms and all((weight == 1).all() for weight in norms)
