"""`ladder plot` and `copy`, and the package as users install it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from matplotlib.image import imread
from support.harness import ROOT, TOY, Job, assert_same_run, format_flags, read_files, start_ladder
from support.toys import write_jsonl

from llm_ladder import patches
from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.copying import collect_contents, rewrite_links
from llm_ladder.errors import UsageError

PATCHES = patches.find_patches()


def test_plot_draws_and_states_the_largest_difference(chapter_01, tmp_path):
    job = chapter_01()
    other_run = tmp_path / r"$\bad name$"
    other_run.mkdir()
    metrics = job.metrics[:5]
    metrics[2]["loss"] += 0.25
    metrics[3]["grad_norm"] = None  # as after an overflow
    with write_jsonl(other_run / "metrics.jsonl", metrics).open("a") as file:
        file.write('{"step": 6, "lo')
    plot_job = start_ladder("plot", job.out, other_run, "--out", tmp_path / "a.png")
    assert "loss: 2.5e-01, at step 3" in plot_job.wait_for_success().output
    assert "grad_norm: 0.0e+00" in plot_job.output
    assert imread(tmp_path / "a.png").std() > 0
    assert "does not exist" in start_ladder("plot", tmp_path).get_error_message()


def test_copy_overwrites_nothing(tmp_path):
    (tmp_path / "launch.sh").write_text("mine")
    assert "launch.sh" in start_ladder("copy", "02-ddp", tmp_path).get_error_message()
    assert read_files(tmp_path) == {tmp_path / "launch.sh": b"mine"}


@pytest.mark.parametrize("name", patches.TESTED_COMBINATIONS)
def test_combination_is_one_script_with_both_patches_in_either_order(name):
    contents = collect_contents(name)
    assert contents == collect_contents("+".join(reversed(name.split("+"))))
    script = contents[Path("train_llm.py")].decode()
    compile(script, name, "exec")
    for patch in patches.resolve_patches(name):
        added_lines = re.findall(r"^\+(?!\+\+ )(.*)$", patch.read_text(), re.MULTILINE)
        assert set(added_lines) <= set(script.splitlines())
    assert len([path for path in contents if path.name.startswith("README")]) == 2


@pytest.mark.parametrize("name", ["lora+muon", "lora+lora", "lora+dpo+fp8", "04-fsdp+lora"])
def test_copy_rejects_an_untested_combination_with_the_list(name):
    with pytest.raises(UsageError, match=r"not a tested combination.* lora\+fp8, .*moe\+muon"):
        collect_contents(name)


def list_link_targets(markdown):
    html = MarkdownIt().enable("table").render(markdown)
    return re.findall(r'<(?:a|img)\b[^>]*\b(?:href|src)="([^"]*)"', html)


@pytest.mark.parametrize("name", [*CHAPTER_NAMES, *PATCHES, *patches.TESTED_COMBINATIONS])
def test_copied_markdown_has_no_dead_link(name):
    contents = collect_contents(name)
    assert Path("README.md") in contents
    for path in (path for path in contents if path.suffix == ".md"):
        for target in list_link_targets(contents[path].decode()):
            file_name = target.partition("#")[0]
            is_external = target.startswith("https://")
            assert is_external or not file_name or Path(file_name) in contents, (path, target)


def test_links_are_rewritten_or_reduced_to_their_text():
    files = {
        Path("README.md"): Path("extras/lora/README.md"),
        Path("launch.sh"): Path("04-fsdp/launch.sh"),
    }
    unchanged = "[up](#top) [site](https://example.org) `blocks[0](x)`\n```\nblocks[1](x)\n```\n"
    markdown = "[`launch.sh`](../../04-fsdp/launch.sh#L3) [two\nlines](../../docs/data.md#text) "
    expected = "[`launch.sh`](launch.sh#L3) two\nlines "
    assert rewrite_links(markdown + unchanged, Path("README.md"), files) == expected + unchanged


@pytest.mark.parametrize("name", PATCHES)
def test_patch_changes_only_the_lesson(name):
    patches.check_lesson_only(PATCHES[name])


@pytest.mark.parametrize(("line_index", "cause"), [(0, "docstring"), (-2, "below")])
def test_lesson_check_rejects_other_changes(line_index, cause, tmp_path):
    line = (ROOT / "04-fsdp/train_llm.py").read_text().splitlines()[line_index]
    patch = tmp_path / "a.patch"
    patch.write_text(f"--- a/04-fsdp/train_llm.py\n@@ -1 +1 @@\n-{line}\n+{line} # changed\n")
    with pytest.raises(UsageError, match=cause):
        patches.check_lesson_only(patch)


@pytest.mark.cold
def test_installed_package_copies_a_chapter_that_trains(chapter_01, tmp_path, out):
    def run_command(*command, env=None):
        return Job(command, out, tmp_path, env).wait_for_success()

    source = tmp_path / "source"
    site = tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=ignored)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        subprocess.run(["git", *arguments], cwd=source, check=True, capture_output=True)
    pip_install = sys.executable, "-m", "pip", "install", "--target", site
    offline_flags = "--no-deps", "--no-index", "--no-build-isolation"
    run_command(*pip_install, *offline_flags, f"git+file://{source}")
    shutil.rmtree(source)

    modules = {path.relative_to(ROOT) for path in ROOT.glob("llm_ladder/**/*.py")}
    assert all((site / module).exists() for module in modules)
    ladder = site / "bin/ladder"
    env = {"PYTHONPATH": str(site)}
    imports = run_command(ladder, "--help", env=env | {"PYTHONPROFILEIMPORTTIME": "1"}).output
    assert "prepare" in imports
    assert "torch" not in imports
    run_command(ladder, "copy", "07-llama-405b", "last", env=env)
    assert json.loads((tmp_path / "last/configs/llama-3.1-8b.json").read_text())
    for name in ("launch.sbatch", "launch_ssh.sh", "check_cluster.py", "recipes/405b.flags"):
        assert (tmp_path / "last" / name).exists()
    run_command(ladder, "copy", "lora+fp8", "combined", env=env)
    expected = {
        tmp_path / "combined" / name: data for name, data in collect_contents("lora+fp8").items()
    }
    assert read_files(tmp_path / "combined") == expected
    (site / "llm_ladder/chapter_04/README.md").write_text("installed")
    run_command(ladder, "copy", "04-fsdp", "mine", env=env)
    assert (tmp_path / "mine/README.md").read_text() == "installed"
    job = run_command("mine/launch.sh", *format_flags(TOY | {"out": out}))
    assert_same_run(job.metrics, chapter_01().metrics)
