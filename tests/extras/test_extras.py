"""What holds for every patch in extras/, and the tools that maintain the patches."""

import shutil
import subprocess
import sys

import pytest
from support.harness import ROOT, read_script

from llm_ladder import copying, patches

PATCHES = patches.find_patches()
EXTRAS = [name for name, patch in PATCHES.items() if patches.is_extra(patch)]


@pytest.mark.parametrize("name", PATCHES)
def test_patch_changes_the_lesson_and_nothing_else(name):
    patches.check_lesson_only(PATCHES[name])
    assert read_script(name) != patches.read_base_source(PATCHES[name])


@pytest.mark.parametrize("name", EXTRAS)
def test_copy_has_the_extras_own_script_and_readme(name):
    contents = {str(path): content for path, content in copying.collect_contents(name).items()}
    assert contents["train_llm.py"].decode() == read_script(name)
    assert contents["README.md"].decode().startswith(f"# {PATCHES[name].parent.name}: ")
    assert "launch.sh" in contents


@pytest.fixture
def repository(tmp_path):
    for directory in ("04-fsdp", "07-llama-405b", "extras", "llm_ladder", "scripts"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", tmp_path]
    for words in (["init"], ["add", "."], ["commit", "--message", "Before the edit"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    return tmp_path


def run_module(repository, *arguments):
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(command, cwd=repository, capture_output=True, text=True)


def copy_script(repository, name):
    directory = repository / "copies" / name
    assert run_module(repository, "llm_ladder", "copy", name, directory).returncode == 0
    return directory / "train_llm.py"


def test_rebased_patches_follow_an_edit_of_their_chapter(repository):
    # The patch frozen-layers does not change this line, but is located by it.
    old, new = (
        "    model = create_meta_model(job.config)",
        "    model = create_meta_model(job.config, 0)",
    )
    script = repository / "04-fsdp/train_llm.py"
    script.write_text(script.read_text().replace(old, new))
    result = run_module(repository, "scripts.chain.rebase_patches")
    assert result.returncode == 0, result.stderr
    for name in ("frozen-layers", "qlora", "lora+fp8"):
        expected = read_script(name).replace(old, new)
        assert copy_script(repository, name).read_text() == expected != read_script(name)


def test_written_patch_reproduces_the_edited_script(repository):
    script = copy_script(repository, "qlora")
    # A line that occurs many times needs context to locate it.
    expected = script.read_text().replace("    return model\n", "    return model  # edited\n", 1)
    script.write_text(expected)
    assert run_module(repository, "scripts.chain.write_patch", "qlora", script).returncode == 0
    shutil.rmtree(script.parent)
    assert copy_script(repository, "qlora").read_text() == expected != read_script("qlora")
