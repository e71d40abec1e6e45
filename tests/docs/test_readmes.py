"""The READMEs show today's code, their CPU commands work, and their other commands parse."""

import difflib
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from functools import cache
from itertools import pairwise

import pytest
from support.faults import inject_fault
from support.harness import (
    ALL_CHAPTERS,
    CHAPTERS,
    ROOT,
    Job,
    assert_same_run,
    import_chapter,
    include_if_all,
)

from llm_ladder import chapters, cli, patches
from llm_ladder.formats.metrics import read_metrics
from llm_ladder.planning.flags import parse_flags

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[!.]*/*.md"), *ROOT.glob("extras/*/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
import_cached_chapter = cache(import_chapter)


def test_every_chapter_is_in_the_harness_and_the_package():
    directories = sorted(script.parent.name for script in ROOT.glob("0*/train_llm.py"))
    assert directories == [layout.chapter for layout in CHAPTERS] == list(chapters.CHAPTER_NAMES)


def test_the_code_is_current_and_every_hunk_explained():
    command = [sys.executable, "-m", "scripts.chain.refresh_readmes", "--check"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_table_of_chapters_gives_their_lessons_true_sizes():
    scripts = [(ROOT / name / "train_llm.py").read_text() for name in chapters.CHAPTER_NAMES]
    lessons = [script.partition(patches.UTILITIES_MARKER)[0].splitlines() for script in scripts]
    sizes = [str(len(lessons[0]))]
    for pair in pairwise(lessons):
        signs = [line[0] for line in difflib.unified_diff(*pair, n=0)][2:]
        sizes.append(f"+{signs.count('+')} \N{MINUS SIGN}{signs.count('-')}")
    table = re.findall(r"^\| \[0.*?\|.*?\| (.*?) \|", (ROOT / "README.md").read_text(), re.M)
    assert table == sizes


# A gloo thread that is alive when Python shuts down can abort a finished job.
REPORT_THREADS = """
import atexit, glob, os, sys
def report_threads():
    names = [open(path).read().strip() for path in glob.glob("/proc/self/task/*/comm")]
    if "RANK" in os.environ:  # A forked rank gets it after start-up.
        print("threads:", *names, file=sys.stderr)
atexit.register(report_threads)
"""


def read_marked_commands(page):
    return "\n".join(re.findall(r"<!-- run -->\n```sh\n(.*?)```", page.read_text(), re.S))


@pytest.mark.cold
def test_the_commands_marked_for_the_cpu_give_one_run(tmp_path):
    for name in chapters.CHAPTER_NAMES:
        (tmp_path / name).symlink_to(ROOT / name)
    for name in (
        chapters.CHAPTER_NAMES if ALL_CHAPTERS else [chapters.CHAPTER_NAMES[n] for n in (0, 2, 6)]
    ):
        commands = read_marked_commands(ROOT / name / "README.md")
        env = inject_fault(REPORT_THREADS) | {"RANKS": "2"}
        job = Job(
            ["bash", "-ec", commands], tmp_path / "runs" / name, tmp_path, env
        ).wait_for_success()
        assert_same_run(job.metrics, read_metrics(tmp_path / "runs/01-single-gpu"))
        assert (job.out / "model/config.json").exists() and "Warning" not in job.output
        if name[:2] in ("02", "03"):
            assert "threads:" in job.output and "gloo" not in job.output

    extras = [path for path in patches.find_patches().values() if path.stem == path.parent.name]
    for patch in include_if_all(*extras):
        commands = read_marked_commands(patch.with_name("README.md"))
        needs_torchao = patch.stem in ("fp8", "qlora")
        env = {"RANKS": "2", "PYTHONPATH": f"{sys.prefix}/torchao" if needs_torchao else ""}
        job = Job(["bash", "-ec", commands], tmp_path, tmp_path, env).wait_for_success()
        assert (tmp_path / f"runs/my-{patch.stem}/model/config.json").exists(), job.output


@each_page
def test_the_flags_of_every_command_exist(page, monkeypatch):
    blocks = "\n".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)).replace("\\\n", "")
    blocks = re.sub(
        r"\$\(cat (\S+)\)", lambda m: " ".join((ROOT / m[1]).read_text().split()), blocks
    )
    # The cluster check takes the flags of any chapter, and the last chapter has them all.
    last_launcher = f"{chapters.CHAPTER_NAMES[-1]}/launch.sh"
    blocks = re.sub(r"SCRIPT=\S+/check_cluster\.py \S+", last_launcher, blocks)
    script = r"(0\d-[\w-]+)/(?:launch\.sh|train_llm\.py|launch_ssh\.sh start|launch_llama\.sh)"
    for chapter, flags in re.findall(script + r".*? (--.*)", blocks):
        monkeypatch.setattr(sys, "argv", ["train_llm.py", *shlex.split(flags, comments=True)])
        assert import_cached_chapter(chapter).parse_flags()
    for words in re.findall(r"^ladder (.*)", blocks, re.M):
        args, others = cli.build_parser().parse_known_args(shlex.split(words, comments=True))
        assert not others or (args.command == "plan" and parse_flags(others))


def test_every_flag_is_documented():
    page = (ROOT / "docs/flags.md").read_text()
    settings = import_cached_chapter(chapters.CHAPTER_NAMES[6]).Settings
    flags = [setting.name for setting in fields(settings) if setting.metadata]
    assert "cpu_offload" in flags
    assert [name for name in flags if f"`--{name.replace('_', '-')}`" not in page] == []
