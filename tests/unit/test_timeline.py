"""`ladder plot --timeline`, on real traces of CPU ranks and on synthetic traces of GPUs."""

import json
import re
from xml.etree import ElementTree

import pytest
import torch
from support.faults import run_in_step
from support.harness import CHAPTERS, SINGLE, Layout, include_if_all, run_chapter, start_ladder

from llm_ladder.errors import UsageError
from llm_ladder.profiling.picture import draw_timeline
from llm_ladder.profiling.report import format_report
from llm_ladder.profiling.timeline import get_trace_path, read_timeline

SETTINGS = {
    "profile": True,
    "max_steps": 5,
    "global_batch_size": 4,
    "micro_batch_size": 1,
    "eval_fraction": 0,
}
DDP = {"DDP all-reduce"}
FSDP = {"FSDP all-gather", "FSDP reduce-scatter"}
HSDP = {"HSDP all-reduce"}
TP = {"TP all-gather", "TP reduce-scatter", "TP all-reduce"}
PP = {"pipeline send"}


def parse_volume_rows(output):
    """Return (name, calls, expected calls, bytes, expected bytes) for each row with a formula."""
    rows = re.findall(r"^(\w+ [\w-]+) +([\d,]+) +([\d,]+|-) +([\d,]+) +([\d,]+)$", output, re.M)
    return [
        (name, *(int(cell.replace(",", "").replace("-", "0")) for cell in cells))
        for name, *cells in rows
    ]


def read_svg_texts(path):
    return [element.text for element in ElementTree.parse(path).findall(".//{*}text")]


def report_timeline(run_directory, ranks=None):
    return format_report(run_directory, read_timeline(run_directory, ranks))


@pytest.mark.parametrize(
    ("layout", "is_tied", "expected_names", "slow_rank"),
    [
        (CHAPTERS[1], True, DDP, 0),
        (Layout("04-fsdp", 4, "--replicas 2"), False, FSDP | HSDP, 2),
        (
            Layout("06-tensor-parallel", 4, "--pp 2 --tp 2 --global-batch-size 2"),
            True,
            PP | TP,
            None,
        ),
        *include_if_all(
            (SINGLE, True, set(), None),
            (Layout("03-multi-node", 2), False, DDP, 1),
            (Layout("04-fsdp", 2, "--precision bf16"), True, FSDP, 1),
            (
                Layout("05-pipeline-parallel", 4, "--pp 2 --schedule interleaved"),
                False,
                PP | FSDP,
                None,
            ),
            (Layout("05-pipeline-parallel", 3, "--pp 3 --schedule gpipe"), True, PP, None),
            (Layout("05-pipeline-parallel", 2, "--pp 2 --schedule zero-bubble"), False, PP, None),
            (Layout("07-llama-405b", 4, "--cpu-offload --tp 2 --recompute"), False, FSDP | TP, 3),
            (Layout("07-llama-405b", 2, "--cpu-offload --replicas 2"), True, HSDP, None),
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, Layout) else "",
)
def test_timeline_matches_volume_formulas_and_names_the_straggler(
    layout, is_tied, expected_names, slow_rank, toy_model, tmp_path, out
):
    model = toy_model(
        tie_word_embeddings=is_tied,
        num_hidden_layers=4 if "--schedule" in layout.flags else 2,
        vocab_size=384,  # The ranks divide this, so no shard is padded.
    )
    # Sleeping is no operator, so the slow rank computes no longer than the others do.
    prelude = run_in_step(slow_rank, "time.sleep(0.3)", tmp_path)
    run_chapter(layout, out, model=model, prelude=prelude, **SETTINGS)
    image_path = out / "timeline.svg"
    output = start_ladder("plot", "--timeline", out, "--out", image_path).wait_for_success().output

    rows = parse_volume_rows(output)
    assert {name for name, *_ in rows} == expected_names, output
    for name, calls, expected_calls, sent_bytes, expected_bytes in rows:
        assert calls == expected_calls or not expected_calls, output
        if name == "TP all-reduce":  # The formula omits the loss and the norms' gradients.
            assert expected_bytes < sent_bytes < 1.2 * expected_bytes, output
        else:
            assert sent_bytes == expected_bytes, output
    if slow_rank is not None:
        assert f"Straggler: rank {slow_rank} on " in output
    rank_labels = {f"rank {rank}" for rank in range(layout.ranks or 1)}
    assert {"forward", "backward", "update", *rank_labels} <= set(read_svg_texts(image_path))
    if "--pp" in layout.flags and "--schedule" not in layout.flags:
        orders = [
            list(
                dict.fromkeys(span.kind[0] + span.label for span in step.computation if span.label)
            )
            for step in read_timeline(out, [0, 2]).steps
        ]
        assert orders == [["f1", "f2", "b1", "b2"], ["f1", "b1", "f2", "b2"]]


def create_gpu_trace(rank, world_size, clock_offset=0, backward_ms=40):
    """Return one FSDP step, in the form that torch's and Kineto's sources give. Times are in ms.

    The host runs ahead: it launches the update before the GPU finishes the forward pass.
    """
    events = []

    def add_event(category, name, start, duration, thread=1, args=None):
        event = {"ph": "X", "cat": category, "name": name, "tid": thread, "args": args or {}}
        events.append(event | {"ts": 1000 * (clock_offset + start), "dur": 1000 * duration})

    def add_kernel(name, launch_time, start, duration, thread=1, category="kernel"):
        args = {"correlation": len(events)}
        add_event("cuda_runtime", "cudaLaunchKernel", launch_time, 0.1, thread, args)
        add_event(category, name, start, duration, 7, args)

    def add_collective(name, dtype, input_size, output_size, start, thread=1):
        args = {"Collective name": name, "dtype": dtype, "Group size": world_size}
        args |= {"In msg nelems": input_size, "Out msg nelems": output_size}
        add_event("cpu_op", f"c10d::{name}_", start, 0.8, thread)
        add_event("cpu_op", "record_param_comms", start + 0.1, 0.5, thread, args)

    add_event("user_annotation", "ProfilerStep#2", 0, 12)
    add_event("gpu_user_annotation", "ProfilerStep#2", 2, 98, 7)
    add_event("user_annotation", "FSDP::pre_forward (model.layers.0)", 1, 2)
    add_event("user_annotation", "FSDP::all_gather (model.layers.0)", 1.1, 1.5)
    add_collective("_allgather_base", "BFloat16", 100, 100 * world_size, 1.2)
    add_kernel("ncclDevKernel_AllGather_RING_LL", 1.4, 2, 8)
    add_event("cpu_op", "record_param_comms", 2.2, 0.1, args={"Collective name": "wait"})
    add_kernel("gemm", 4, 10, 20)
    add_event("cpu_op", "autograd::engine::evaluate_function: MmBackward0", 5, 4, thread=2)
    add_kernel("gemm", 5.5, 30, backward_ms, thread=2)
    add_event("user_annotation", "FSDP::post_backward_reduce (model.layers.0)", 6, 2, thread=2)
    add_collective("_reduce_scatter_base", "Float", 100 * world_size, 100, 6.2, thread=2)
    # The reduce-scatter starts 15 ms before this rank's backward pass ends, and ends on all at 85.
    start = 15 + backward_ms
    add_kernel("ncclDevKernel_ReduceScatter_Sum_f32_RING_LL", 6.4, start, 85 - start, thread=2)
    add_kernel("Memcpy DtoH (Device -> Pinned)", 8.5, 85, 5, thread=2, category="gpu_memcpy")
    add_event("user_annotation", "Optimizer.step#AdamW.step", 10, 1)
    add_kernel("multi_tensor_apply_kernel", 10.5, 90, 10)
    info = {"backend": "nccl", "rank": rank, "world_size": world_size}
    return {"traceEvents": events, "distributedInfo": info, "record_shapes": 1, "host_name": "a"}


def write_gpu_traces(directory, world_size):
    for rank in range(world_size):
        get_trace_path(directory, rank).write_text(json.dumps(create_gpu_trace(rank, world_size)))


def test_kernel_belongs_to_the_phase_that_launched_it(tmp_path):
    write_gpu_traces(tmp_path, 4)
    lines = [" ".join(line.split()) for line in report_timeline(tmp_path).splitlines()]
    assert lines[0] == "Step 3 of the launch took 100 ms on 4 GPU ranks."
    assert "rank 3 20 40 10 30 38 15 23" in lines
    assert "FSDP all-gather 1 - 600 -" in lines
    assert "FSDP reduce-scatter 1 - 1,200 -" in lines
    assert any(line.startswith("No straggler") for line in lines)
    assert "there is no formula" in lines[-1]


def test_update_on_a_host_thread_is_drawn_and_does_not_end_the_step(tmp_path):
    trace = create_gpu_trace(0, 1)
    (update,) = (event for event in trace["traceEvents"] if event["name"].startswith("Optimizer"))
    update |= {"tid": 3, "ts": 500, "dur": 2000}  # It overlaps the forward pass.
    get_trace_path(tmp_path, 0).write_text(json.dumps(trace))
    (step,) = read_timeline(tmp_path).steps
    assert [span[:2] for span in step.background_updates] == [(500, 2500)]
    assert {"forward", "backward"} <= {span.kind for span in step.computation}
    draw_timeline([step], tmp_path / "a.svg", "title")
    assert "update, on a host thread" in read_svg_texts(tmp_path / "a.svg")


def test_timeline_samples_16_ranks_unless_ranks_are_given(tmp_path):
    write_gpu_traces(tmp_path, 64)
    timeline = read_timeline(tmp_path)
    draw_timeline(timeline.steps, tmp_path / "a.svg", "title")
    labels = [text for text in read_svg_texts(tmp_path / "a.svg") if text.startswith("rank")]
    assert len(labels) == 16
    assert {"rank 0", "rank 63"} < set(labels)
    assert "Shown: 16 of them" in format_report(tmp_path, timeline)
    assert [step.rank for step in read_timeline(tmp_path, [9, 5]).steps] == [5, 9]
    assert "Only 2 of 64 ranks were compared" in report_timeline(tmp_path, [9, 5])


def test_straggler_is_found_outside_the_sampled_ranks(tmp_path):
    write_gpu_traces(tmp_path, 64)
    trace = create_gpu_trace(38, 64, clock_offset=60_000, backward_ms=52) | {"host_name": "b"}
    get_trace_path(tmp_path, 38).write_text(json.dumps(trace))
    output = report_timeline(tmp_path)
    assert "Straggler: rank 38 on b. The other ranks wait 12 ms longer than it does." in output
    assert "Shown: 17 of them" in output


def test_timeline_aligns_a_node_with_a_skewed_clock(tmp_path):
    write_gpu_traces(tmp_path, 2)
    trace = create_gpu_trace(1, 2, clock_offset=60_000) | {"host_name": "b"}
    get_trace_path(tmp_path, 1).write_text(json.dumps(trace))
    first_step, second_step = read_timeline(tmp_path).steps
    assert first_step.computation == second_step.computation


def test_timeline_survives_special_characters_in_the_path(tmp_path):
    """torch writes the path into the trace unescaped. It cannot write to one with a backslash."""
    directory = tmp_path / 'a "traceName": "b" $c$ \x01'
    directory.mkdir()
    weight = torch.ones(4, requires_grad=True)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True) as profiler:
        for _ in range(2):
            weight.sum().backward()
            profiler.step()
    profiler.export_chrome_trace(str(directory / "trace.json"))
    directory = directory.rename(f"{directory}\\d\n")
    image_path = tmp_path / "a.svg"
    job = start_ladder("plot", "--timeline", directory, "--out", image_path).wait_for_success()
    assert "Step 2 of the launch" in job.output
    assert r'One step of a "traceName": "b" $c$ \x01\d\n' in read_svg_texts(image_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "had 2 ranks, but .* lacks trace-1.json"),
        (json.dumps(create_gpu_trace(1, 2))[:900], "trace-1.json.*truncated"),
        ("[]", "trace-1.json.*corrupt"),
        ('{"traceEvents": []}', "has no step 3"),
        (json.dumps(create_gpu_trace(1, 2) | {"record_shapes": 0}), "lacks tensor shapes"),
        (json.dumps(create_gpu_trace(1, 4)), "not rank 1 of the launch"),
        (json.dumps(create_gpu_trace(1, 2, clock_offset=60_000)), "not rank 1 of the launch"),
    ],
    ids=["missing", "truncated", "no trace", "no step", "no shapes", "other size", "other time"],
)
def test_timeline_names_an_invalid_trace(content, message, tmp_path):
    write_gpu_traces(tmp_path, 2)
    path = get_trace_path(tmp_path, 1)
    if content:
        path.write_text(content)
    else:
        path.unlink()
    with pytest.raises(UsageError, match=message):
        read_timeline(tmp_path)


def test_plot_rejects_invalid_timeline_arguments(tmp_path):
    def get_error(*arguments):
        return start_ladder("plot", *arguments).get_error_message()

    assert "--profile" in get_error("--timeline", tmp_path)
    write_gpu_traces(tmp_path, 2)
    assert "last rank is 1" in get_error("--timeline", tmp_path, "--ranks", 2)
    assert "one run" in get_error("--timeline", tmp_path, tmp_path)
    assert "Add --timeline" in get_error(tmp_path, "--ranks", 1)
