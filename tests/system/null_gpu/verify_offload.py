"""With --cpu-offload, copies, kernels and updates are ordered as chapter 07 says.

The host thread is made slow on purpose: it updates a block only after the block two before it has
run. So a forward pass that waited for more than it needs would deadlock, and one that waited for
less would copy old weights.
"""

import threading
from collections import Counter

import checks
import inputs
import pytest
from cases import Case
from jobs import run_job

BLOCK_COUNT = inputs.TOY["num_hidden_layers"]
STEP_COUNT = 3


def trace_offload(script):
    import torch
    from null_hooks import get_driver_variable, record_event
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    get_driver_variable("logs_copies").value = 1
    launches = get_driver_variable("launches")
    blocks = []
    finished_blocks = [threading.Event() for _ in range(STEP_COUNT * BLOCK_COUNT)]
    counts = Counter()
    parallelize = script.parallelize
    vector_norm = torch.linalg.vector_norm

    def start_block(block, arguments):
        counts["launches"] = launches.value

    def finish_block(block, arguments, output):
        launch_count = launches.value - counts["launches"]
        record_event("block", index=blocks.index(block), launches=launch_count)
        finished_blocks[counts["blocks"]].set()
        counts["blocks"] += 1

    def parallelize_and_trace(model, job):
        model_loss = parallelize(model, job)
        blocks.extend(model.model.layers)
        for block in blocks:
            block.register_forward_pre_hook(start_block)
            block.register_forward_hook(finish_block)
        return model_loss

    def delay_update(optimizer, *arguments):
        step_index, group_index = divmod(counts["updates"], BLOCK_COUNT + 1)
        block_index = group_index - 1  # The first group has the weights outside the blocks.
        counts["updates"] += 1
        if block_index >= 2 and step_index + 1 < STEP_COUNT:
            earlier_block = finished_blocks[(step_index + 1) * BLOCK_COUNT + block_index - 2]
            assert earlier_block.wait(60), (
                "the forward pass waits for weights that it does not need"
            )
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        addresses = [p.to_local().data_ptr() for p in weights if p.grad is not None]
        record_event("update_start", index=block_index, addresses=addresses)

    def trace_norm(tensor, *arguments, **options):
        initial_count = launches.value
        result = vector_norm(tensor, *arguments, **options)
        if tensor.is_cuda:
            fields = {"start": tensor.data_ptr(), "bytes": tensor.nbytes}
            fields["stream"] = torch.cuda.current_stream().cuda_stream
            record_event("norm", launches=launches.value - initial_count, **fields)
        return result

    script.parallelize = parallelize_and_trace
    torch.linalg.vector_norm = trace_norm
    register_optimizer_step_pre_hook(delay_update)


@pytest.fixture(scope="module")
def rank(model, tmp_path_factory):
    """Rank 0 of two, with one micro-batch a step."""
    directory = tmp_path_factory.mktemp("offload")
    data = inputs.save_rows(directory / "rows.jsonl", 32, packed=False)
    flags = ["--model", str(model()), "--data", str(data), "--cpu-offload", "--no-compile"]
    flags += f"--global-batch-size 4 --micro-batch-size 2 --max-steps {STEP_COUNT}".split()
    case = Case("07", 2)
    flags += ["--eval-fraction", "0"]
    job = run_job(case.script, flags, directory / "run", case.machine, trace_offload)
    checks.check_exit_statuses(job)
    return job.ranks[0]


def get_step_events(rank, step, *kinds):
    events = rank.get_events("step_start", "step", *kinds)
    starts = [index for index, event in enumerate(events) if event["kind"] == "step_start"]
    ends = [index for index, event in enumerate(events) if event["kind"] == "step"]
    return events[starts[step - 1] + 1 : ends[step - 1]]


def test_block_launches_its_kernels_before_later_blocks_are_updated(rank):
    events = get_step_events(rank, 2, "block", "update_start")
    order = [(event["kind"], event["index"]) for event in events]
    assert all(event["launches"] > 0 for event in events if event["kind"] == "block")
    for index in range(2, BLOCK_COUNT):
        update_position = order.index(("update_start", index))
        assert order.index(("block", index - 2)) < update_position < order.index(("block", index))


def test_weight_is_copied_to_the_gpu_only_after_its_update(rank):
    all_addresses = {a for event in rank.get_events("update_start") for a in event["addresses"]}
    update_counts = Counter()
    uploads = set()
    step = 0
    for event in rank.get_events("step_start", "update_start", "update", "upload"):
        if event["kind"] == "step_start":
            step += 1
        elif event["kind"] == "update_start":
            addresses = event["addresses"]
        elif event["kind"] == "update":
            update_counts.update(addresses)
        elif event["kind"] == "upload" and event["source"] in all_addresses:
            assert update_counts[event["source"]] >= step - 1
            uploads.add((step, event["source"]))
    assert len(uploads) == STEP_COUNT * len(all_addresses)


def test_norm_kernel_precedes_the_gradients_copy_on_the_same_stream(rank):
    copied_bytes = []
    norms = []
    for event in get_step_events(rank, 2, "norm", "download"):
        if event["kind"] == "norm":
            norms.append(event)
            copied_bytes.append(0)
        elif event["bytes"] > 16:  # The smaller ones are the clip factor, the loss and the norm.
            assert 0 <= event["source"] - norms[-1]["start"] < norms[-1]["bytes"]
            assert event["stream"] == norms[-1]["stream"] and norms[-1]["launches"] > 0
            copied_bytes[-1] += event["bytes"]
    group_count = BLOCK_COUNT + 2  # The embedding and the root are FSDP groups too.
    assert copied_bytes[:group_count] == [norm["bytes"] for norm in norms[:group_count]]
    assert len(copied_bytes) >= group_count
