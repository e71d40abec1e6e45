"""The maintainers' scripts, on a small chain of their own."""

import shutil
import subprocess
import sys

import pytest
from support.harness import ROOT

FIRST = "def a():\n    return 1\n\n\ndef b():\n    return 2\n\n\ndef c():\n    return 3\n"
SECOND = FIRST.replace("return 2", "return 20")
THIRD = SECOND.replace("return 3", "return 30")
READMES = [
    "Why a.\n\n<!-- code: a -->\n",
    "Why b.\n<!-- diff: b -->\n",
    "Why c.\n<!-- diff: c -->\n",
]


@pytest.fixture
def repo(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for number, source in enumerate([FIRST, SECOND, THIRD]):
        (directory := tmp_path / f"0{number + 1}-x").mkdir()
        (directory / "train_llm.py").write_text(source)
        (directory / "README.md").write_text(READMES[number])
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "start"]):
        subprocess.run(["git", *command], cwd=tmp_path, check=True, capture_output=True)
    return tmp_path


def run_script(repo, name, *arguments):
    command = [sys.executable, "-m", f"scripts.{name}", *arguments]
    return subprocess.run(command, cwd=repo, capture_output=True, text=True)


def replace_text(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def test_an_edit_is_carried_to_the_last_chapter(repo):
    replace_text(repo / "01-x/train_llm.py", "return 1", "return -1")
    assert run_script(repo, "chain.carry", "01-x/").returncode == 0
    assert (repo / "03-x/train_llm.py").read_text() == THIRD.replace("return 1", "return -1")


def test_carrying_stops_at_a_conflict_and_continues_from_there(repo):
    replace_text(repo / "01-x/train_llm.py", "return 2", "return -2")
    result = run_script(repo, "chain.carry", "01-x")
    assert result.returncode and "chain.carry 02-x" in result.stderr
    assert (repo / "03-x/train_llm.py").read_text() == THIRD
    (repo / "02-x/train_llm.py").write_text(SECOND.replace("20", "-20"))
    assert run_script(repo, "chain.carry", "02-x").returncode == 0
    assert (repo / "03-x/train_llm.py").read_text() == THIRD.replace("20", "-20")


def test_stale_code_fails_the_check_until_refreshed(repo):
    assert "stale" in run_script(repo, "chain.refresh_readmes", "--check").stderr
    assert run_script(repo, "chain.refresh_readmes").returncode == 0
    assert "-    return 2\n+    return 20\n" in (repo / "02-x/README.md").read_text()
    assert run_script(repo, "chain.refresh_readmes", "--check").returncode == 0


def test_refresh_rewrites_only_the_named_directories(repo):
    assert run_script(repo, "chain.refresh_readmes", "02-x").returncode == 0
    assert "return 20" in (repo / "02-x/README.md").read_text()
    assert (repo / "03-x/README.md").read_text() == READMES[2]


def test_a_code_marker_can_name_one_method(repo):
    source = "class A:\n    def b(self):\n        return 1\n\n    def c(self):\n        return 2\n"
    (repo / "01-x/train_llm.py").write_text(source)
    (repo / "01-x/README.md").write_text("Why.\n\n<!-- code: A.c -->\n")
    assert run_script(repo, "chain.refresh_readmes", "01-x").returncode == 0
    assert "```python\ndef c(self):\n    return 2\n```" in (repo / "01-x/README.md").read_text()


def test_a_file_marker_follows_its_file(repo):
    (repo / "01-x/README.md").write_text("Why.\n\n<!-- file: job.sh -->\n```bash\nold\n```\n")
    (repo / "01-x/job.sh").write_text("new\n")
    assert run_script(repo, "chain.refresh_readmes", "01-x").returncode == 0
    assert (repo / "01-x/README.md").read_text().endswith("-->\n```bash\nnew\n```\n")


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("train_llm.py", "return 1", "return 10", "the change to a has no explanation"),
        ("train_llm.py", "return 30", "return 3", "there is no diff for c"),
        ("README.md", "Why c.", "## A heading", "no paragraph above 'c'"),
    ],
)
def test_a_hunk_without_an_explanation_fails(repo, file, old, new, problem):
    replace_text(repo / "03-x" / file, old, new)
    result = run_script(repo, "chain.refresh_readmes")
    assert result.returncode and problem in result.stderr
