"""Runs any chapter at toy size: its script alone in an empty directory, under torchrun, offline.

Importing torch takes longer than a toy run, so jobs are forked from a server that has imported
the libraries. `cold=True` starts a fresh interpreter instead, exactly as a user does.
"""

import faulthandler
import importlib.util
import json
import multiprocessing
import os
import re
import runpy
import shlex
import signal
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from llm_ladder import patches

ROOT = Path(__file__).resolve().parents[2]
ALL_CHAPTERS = bool(os.environ.get("ALL_CHAPTERS"))


def include_if_all(*cases):
    """Return `cases` only if ALL_CHAPTERS is set. They mostly repeat the default cases."""
    return list(cases) if ALL_CHAPTERS else []


@dataclass(frozen=True)
class Layout:
    chapter: str  # or an extra
    ranks: int = 0  # 0: plain python, no torchrun
    flags: str = ""

    def __str__(self):
        name = self.chapter[:2] if self.chapter[0] == "0" else self.chapter
        return f"{name}x{self.ranks or 1}{self.flags.replace(' ', '')}"


SINGLE = Layout("01-single-gpu")
# The layout in which each chapter runs the tests that all chapters share.
CHAPTERS = [
    SINGLE,
    Layout("02-ddp", 2),
    Layout("03-multi-node", 2),
    Layout("04-fsdp", 2),
    Layout("05-pipeline-parallel", 2, "--pp 2 --micro-batch-size 3"),
    Layout("06-tensor-parallel", 2, "--tp 2 --micro-batch-size 6"),
    Layout("07-llama-405b", 2, "--cpu-offload"),
]
# Compared with chapter 01: each axis alone, with tied and untied embeddings, and then each pair.
AXES = [
    *CHAPTERS[3:6],
    Layout("05-pipeline-parallel", 4, "--pp 2 --schedule interleaved --micro-batch-size 3"),
    Layout("06-tensor-parallel", 4, "--tp 2 --recompute --micro-batch-size 3"),
    Layout("06-tensor-parallel", 4, "--tp 2 --pp 2 --schedule zero-bubble --micro-batch-size 6"),
]
# Compared with chapter 01 too, alternately with tied and untied embeddings.
VARIANTS = [
    Layout("02-ddp", 3),
    CHAPTERS[2],
    Layout("04-fsdp", 3, "--recompute"),
    Layout("04-fsdp", 4, "--replicas 2 --micro-batch-size 1"),
    Layout("05-pipeline-parallel", 3, "--pp 3 --schedule gpipe"),
    Layout("05-pipeline-parallel", 2, "--pp 2 --schedule zero-bubble --recompute"),
    *include_if_all(
        Layout("07-llama-405b", 4, "--cpu-offload --tp 2 --recompute --micro-batch-size 3"),
        Layout("05-pipeline-parallel", 4, "--pp 2 --schedule zero-bubble --micro-batch-size 3"),
    ),
]
# A chapter contains those before it. So the tests of shared behavior run 01 and 07,
# unless ALL_CHAPTERS is set. test_survival.py covers DDP.
SAMPLE = CHAPTERS if ALL_CHAPTERS else [SINGLE, CHAPTERS[6]]

each_chapter = pytest.mark.parametrize("layout", CHAPTERS, ids=str)
sampled_chapters = pytest.mark.parametrize("layout", SAMPLE, ids=str)
only_if_all = pytest.mark.skipif(not ALL_CHAPTERS, reason="slow: set ALL_CHAPTERS to run it")


def sample_chapters_from(chapter):
    return pytest.mark.parametrize("layout", [x for x in SAMPLE if x.chapter >= chapter], ids=str)


TOY = {"seq_len": 32, "global_batch_size": 12, "micro_batch_size": 2, "max_steps": 6}
TOY |= {"precision": "fp32", "no_compile": True, "eval_fraction": 0.0005}

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["support.preload"])
STARTED_JOBS = []


def format_flags(settings):
    """{"seq_len": 8, "profile": True, "lr": None} gives --seq-len 8 --profile."""
    flags = []
    for name, value in settings.items():
        if isinstance(value, list):  # repeat the flag for each value
            flags += [word for each in value for word in format_flags({name: each})]
        elif value is not None:
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return flags


def hold_workers_until_all_are_forked():
    """The agent's store looks up each worker's address on a thread. A worker forked at that moment
    would inherit the C library's lock on name lookups, held for ever."""
    import torch.multiprocessing

    def start_processes(fn, real=torch.multiprocessing.start_processes, **options):
        all_forked = multiprocessing.get_context("fork").Event()
        workers = real(lambda *arguments: all_forked.wait() and fn(*arguments), **options)
        all_forked.set()
        return workers

    torch.multiprocessing.start_processes = start_processes


def run_job_process(command, directory, log, env, prelude, cold):
    os.chdir(directory)
    if hasattr(os, "SCHED_BATCH"):  # with more ranks than cores, gloo's threads spin less
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background pytest ignores it.
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if cold:
        os.execvp(command[0], command)
    faulthandler.register(signal.SIGUSR2, file=2)
    exec(prelude, {})
    if command[0] == "torchrun":
        from torch.distributed.run import main

        hold_workers_until_all_are_forked()
        main(["--start-method", "fork", "--run-path", *command[1:]])
    else:
        sys.argv = command[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")


class Job:
    """A running command, and afterwards the contents of its run directory."""

    def __init__(self, command, out, directory, env=None, prelude="", cold=True):
        self.out, self.log = Path(out), Path(tempfile.mkdtemp(), "output")
        self.log.touch()
        arguments = [str(word) for word in command], directory, self.log, env or {}, prelude, cold
        self.process = SERVER.Process(target=run_job_process, args=arguments)
        self.process.start()
        STARTED_JOBS.append(self)

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    @property
    def metrics(self):
        path = self.out / "metrics.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    @property
    def checkpoints(self):
        return sorted(path.name for path in self.out.glob("checkpoints/*"))

    def wait_until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.is_alive() or condition(), self.output
            assert time.monotonic() < deadline, self.get_output_with_stacks()
            time.sleep(0.01)
        return self

    def get_output_with_stacks(self):
        """Return the output of a job that hangs, after each process has dumped its stacks."""
        for process in self.list_process_tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGUSR2)
            time.sleep(0.2)
        return self.output

    def wait(self):
        self.wait_until(lambda: not self.process.is_alive())
        return self.process.exitcode

    def wait_for_success(self):
        assert self.wait() == 0, self.output
        return self

    def get_error_message(self):
        """Return the only `error:` line of a job that failed without a traceback in our code."""
        assert self.wait() != 0, self.output
        messages = [line for line in self.output.splitlines() if line.startswith("error: ")]
        assert len(messages) == 1, self.output
        assert not re.search(r'(train_llm|llm_ladder/\w+).py", line', self.output), self.output
        return messages[0]

    def list_process_tree(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                parent = psutil.Process(self.process.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def get_pid(self, rank):
        """Parse the list of ranks that chapters 03 and later log when they start."""
        return int(re.findall(rf"^rank {rank} on \S+ \(pid (\d+)\)$", self.output, re.M)[-1])

    def kill(self):
        processes = self.list_process_tree()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.join()
        while any(map(is_alive, processes)):
            time.sleep(0.01)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def read_script(name):
    """Return the source of a chapter, or of an extra or a combination such as "lora+dpo"."""
    if name[0].isdigit():
        return (ROOT / name / "train_llm.py").read_text()
    return patches.build_patched_source(*patches.resolve_patches(name))


def start_chapter(
    layout, out, *, cold=False, prelude="", env=None, edit=None, directory=None, **settings
):
    """Start a chapter in the working directory `directory`. `prelude` is code that runs first in
    its processes, to inject a fault, and `edit` changes the script's text as a user would."""
    if "zero-bubble" in layout.flags and version("torch") < "2.13":
        pytest.skip("zero-bubble is refused under this torch")
    script = Path(tempfile.mkdtemp(), "train_llm.py")
    source = read_script(layout.chapter)
    script.write_text(edit(source) if edit else source)
    launcher = ["torchrun", "--standalone", "--nproc-per-node", layout.ranks]
    command = [*(launcher if layout.ranks else ["python3"]), script]
    command += format_flags(TOY | {"out": out} | settings) + layout.flags.split()
    return Job(command, out, directory or script.parent, env, prelude, cold)


def append_code(code):
    """Return an edit that puts `code` at the end of the script, where it replaces any function."""
    guard = 'if __name__ == "__main__":'
    return lambda source: source.replace(guard, f"{code}\n\n{guard}")


def replace_code(*replacements):
    """Return an edit that applies each (old, new) pair. `old` must occur once in the script."""

    def edit(source):
        for old, new in replacements:
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        return source

    return edit


def run_chapter(layout, out, **settings):
    return start_chapter(layout, out, **settings).wait_for_success()


def get_error_message(layout, out, **settings):
    return start_chapter(layout, out, **settings).get_error_message()


def start_ladder(*words, directory=None):
    """Start the `ladder` command."""
    prelude = "import multiprocessing; multiprocessing.set_start_method('fork', force=True)"
    command = ["python3", ROOT / "llm_ladder/__main__.py", *words]
    return Job(command, ".", directory or tempfile.mkdtemp(), prelude=prelude, cold=False)


def run_suggested_prepare(message, directory):
    """Run the `ladder prepare` command that ends an error message, and return its --out."""
    words = shlex.split(message.partition("Run: ladder ")[2])
    assert words[:2] == ["prepare", "--out"], message
    start_ladder(*words, directory=directory).wait_for_success()
    return directory / words[2]


def assert_same_run(metrics, expected, tolerance=1e-4):
    """The norm is compared too, as Adam and clipping hide a wrong gradient scale from the loss."""
    assert [line["step"] for line in metrics] == list(range(1, len(expected) + 1))
    for key in ("loss", "grad_norm", "lr"):
        values = [line[key] for line in metrics]
        expected_values = [line[key] for line in expected]
        assert values == pytest.approx(expected_values, abs=tolerance), key
    expected_loss = expected[-1].get("eval_loss")
    assert metrics[-1].get("eval_loss") == pytest.approx(expected_loss, abs=tolerance)


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def read_relative_files(directory, *excluded_names):
    return {
        path.relative_to(directory): content
        for path, content in read_files(directory).items()
        if path.name not in excluded_names
    }


def import_chapter(chapter):
    name = f"chapter_{chapter[:2]}"
    spec = importlib.util.spec_from_file_location(name, ROOT / chapter / "train_llm.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
