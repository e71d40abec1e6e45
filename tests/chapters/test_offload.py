"""Chapter 07's offload: the update overlaps the next forward pass, and the run stays the same."""

import shutil

import pytest
from support.edits import EXPORT_EMA
from support.harness import (
    CHAPTERS,
    SINGLE,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    replace_code,
    run_chapter,
)
from support.toys import assert_same_export

OFFLOAD = CHAPTERS[6]
# Each group's update starts late, so whatever does not wait for it reads stale weights.
DELAY_UPDATES = """
import itertools, os, signal, threading, time, torch
call_counter = itertools.count(1)
def delay_update(optimizer, args, kwargs):
    if threading.current_thread() is not threading.main_thread():
        if next(call_counter) == int(os.environ.get("PAUSE_AT_CALL", 0)):
            os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(0.04)
from torch.optim.optimizer import register_optimizer_step_pre_hook
register_optimizer_step_pre_hook(delay_update)
"""


def create_layout(ranks, flags):
    return Layout(OFFLOAD.chapter, ranks, f"--cpu-offload {flags}")


@pytest.mark.parametrize(
    "layout",
    [
        create_layout(2, "--micro-batch-size 6"),  # One micro-batch: FSDP's hook takes the norm.
        create_layout(2, "--tp 2 --micro-batch-size 12"),
        *include_if_all(
            create_layout(4, "--replicas 2 --micro-batch-size 3"),
            create_layout(2, "--micro-batch-size 3"),
            create_layout(4, "--tp 2 --recompute --micro-batch-size 3"),
            create_layout(4, "--replicas 2 --micro-batch-size 1"),
        ),
    ],
    ids=str,
)
def test_offload_matches_chapter_01_through_a_resume(layout, chapter_01, toy_model, uneven, out):
    """Forward passes, evaluations, the save and the export must all wait for the update."""
    settings = uneven | {"model": toy_model(tie_word_embeddings=False), "lr": 1e-3, "eval_every": 2}
    expected = chapter_01(**settings)
    assert min(line["grad_norm"] for line in expected.metrics) > uneven["max_grad_norm"]
    run_chapter(layout, out, prelude=DELAY_UPDATES, stop_at_step=3, **settings)
    job = run_chapter(layout, out, prelude=DELAY_UPDATES, **settings)
    assert_same_run(job.metrics, expected.metrics)
    assert_same_run(job.metrics[:2], expected.metrics[:2])  # This compares its validation loss.
    assert_same_export(out, expected.out)


def test_periodic_save_and_pause_have_finished_weights(chapter_01, tmp_path, out):
    """No evaluation precedes these saves. The signal arrives during the update of step 3."""
    layout, settings = create_layout(1, "--micro-batch-size 12"), {"eval_fraction": 0}
    options = {"prelude": DELAY_UPDATES, "env": {"PAUSE_AT_CALL": "12"}, "save_every": 2}
    job = run_chapter(layout, out, **options, **settings)
    assert "by SIGUSR1" in job.output and job.checkpoints[0] == "step-000002"
    earlier = shutil.copytree(out, tmp_path / "earlier")
    shutil.rmtree(earlier / "checkpoints" / job.checkpoints[1])
    for directory in (out, earlier):
        job = run_chapter(SINGLE, directory, **settings)
        assert_same_run(job.metrics, chapter_01(**settings).metrics)


def test_ema_in_extra_state_reads_finished_weights(chapter_01, out):
    """The edit reads the weights directly after train_step, through tensors that it has kept."""
    edit = replace_code(*EXPORT_EMA)
    run_chapter(create_layout(1, "--micro-batch-size 12"), out, prelude=DELAY_UPDATES, edit=edit)
    assert_same_export(out, chapter_01(edit=edit).out)


# Step 1 updates five groups: the weights outside the blocks, and then each of four blocks.
BLOCK_LAST_UPDATE = """
import itertools, threading, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.models.llama.modeling_llama import LlamaMLP
update_counter, block_counter, has_run = itertools.count(1), itertools.count(1), threading.Event()
def wait_for_a_block(*arguments):
    if next(update_counter) == 5:
        print("a block ran first:", has_run.wait(timeout=60), flush=True)
def count_block(module, inputs, output):
    if isinstance(module, LlamaMLP) and next(block_counter) == 5:
        has_run.set()
register_optimizer_step_pre_hook(wait_for_a_block)
torch.nn.modules.module.register_module_forward_hook(count_block)
"""


def test_first_block_runs_before_the_last_block_is_updated(out):
    layout = create_layout(1, "--micro-batch-size 12")
    job = run_chapter(layout, out, prelude=BLOCK_LAST_UPDATE, max_steps=2)
    assert "a block ran first: True" in job.output


@pytest.mark.parametrize("micro_batch_size", [6, *include_if_all(3)])
def test_offload_unscales_and_clips_fp16_gradients(micro_batch_size, chapter_01, uneven, out):
    layout = create_layout(2, f"--micro-batch-size {micro_batch_size}")
    job = run_chapter(layout, out, precision="fp16", lr=3e-4, **uneven)
    assert_same_run(job.metrics, chapter_01(lr=3e-4, **uneven).metrics, tolerance=5e-3)


USE_SGD = append_code("""
def build_optimizer(model, args):
    return torch.optim.SGD(model.parameters(), lr=args.lr, momentum=0.9)
""")


@only_if_all
def test_offload_works_with_another_optimizer(chapter_01, uneven, out):
    """Unlike AdamW, SGD also shows whether the gradient was clipped."""
    settings = uneven | {"edit": USE_SGD, "lr": 1.0}
    layout = create_layout(2, "--micro-batch-size 6")
    run_chapter(layout, out, stop_at_step=3, **settings)
    assert_same_run(run_chapter(layout, out, **settings).metrics, chapter_01(**settings).metrics)


REPORT_GRADIENTS_AND_THREADS = """
import os, torch
from torch.distributed.fsdp._fully_shard import _fsdp_param_group as group
def reduce(weights, *args, reduce=group.foreach_reduce, **kwargs):
    print("had a gradient:", any(w.sharded_param.grad is not None for w in weights), flush=True)
    return reduce(weights, *args, **kwargs)
group.foreach_reduce = reduce
os.sched_getaffinity = lambda _: range(13)
torch.set_num_threads = lambda count: print(f"{count} threads\\n", end="", flush=True)
"""


@pytest.fixture(scope="module")
def observed_job(tmp_path_factory):
    prelude = REPORT_GRADIENTS_AND_THREADS
    prelude += "import torch.distributed.checkpoint.staging as s; del s.StateDictStager.stage"
    out = tmp_path_factory.mktemp("offload")
    return run_chapter(OFFLOAD, out, prelude=prelude, max_steps=2, save_every=1)


def test_fsdp_never_has_to_add_to_a_gradient_on_the_host(observed_job):
    assert "had a gradient: False" in observed_job.output and "True" not in observed_job.output


def test_saves_stage_no_copy_of_the_state(observed_job):
    assert observed_job.checkpoints == ["step-000001", "step-000002"]


def test_ranks_divide_the_cores(observed_job):
    assert observed_job.output.count("6 threads") == 2


def test_offload_with_a_pipeline_is_refused(out):
    assert "--cpu-offload excludes --pp" in get_error_message(create_layout(2, "--pp 2"), out)
