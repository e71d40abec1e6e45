"""What must hold for every job on null GPUs. verify_faults.py shows that each check can fail."""

from collections import Counter, defaultdict, deque
from itertools import pairwise

from cases import PERIOD, STEPS
from inputs import TOY
from jobs import Job
from logs import Event, Rank

Group = dict[tuple[object, bool], Event]  # NCCL calls that progress together


def find_failures(job: Job) -> dict[str, str]:
    """Return the name and the message of each check that a finished job fails."""
    failures = {}
    for check in (
        check_state_devices,
        check_contexts,
        check_step_syncs,
        check_forward_syncs,
        check_shared_keys,
        check_update_calls,
        check_graph_breaks,
        check_recompilations,
        check_kernel_architecture,
        check_nccl_calls,
    ):
        try:
            check(job)
        except AssertionError as failure:
            failures[check.__name__] = str(failure)
    return failures


def check_all(job: Job) -> None:
    check_exit_statuses(job)
    failures = find_failures(job)
    assert not failures, "\n".join(f"{check}: {message}" for check, message in failures.items())


def check_exit_statuses(job: Job) -> None:
    """torch raises an error if an operation mixes devices, and Triton if it cannot build."""
    assert job.statuses == [0] * job.machine.gpus, job.output[-4000:]
    assert [rank.index for rank in job.ranks] == list(range(job.machine.gpus))


def get_steps(rank: Rank) -> list[Event]:
    """Return the running totals after each step."""
    steps = rank.get_events("step")
    assert len(steps) == STEPS, f"rank {rank.index} took {len(steps)} steps"
    return steps


def is_offloaded(job: Job) -> bool:
    return "--cpu-offload" in job.flags


def is_fp16(job: Job) -> bool:
    return job.machine.sm < 80 and "fp32" not in job.flags


def has_flash_attention(job: Job) -> bool:
    return job.machine.sm >= 80 and "fp32" not in job.flags


def check_state_devices(job: Job) -> None:
    for rank in job.ranks:
        expected = "cpu" if is_offloaded(job) else f"cuda:{rank.index}"
        devices = {device for update in rank.get_events("update") for device in update["devices"]}
        devices -= {"meta"} if "--pp" in job.flags else set()  # the weights of other ranks' stages
        assert devices == {expected}, f"rank {rank.index} has training state on {devices}"


def check_contexts(job: Job) -> None:
    """A context takes hundreds of megabytes, and seven stray ones take them all from GPU 0."""
    for rank in job.ranks:
        gpus = [context["gpu"] for context in rank.get_events("context")]
        assert gpus == [rank.index], f"rank {rank.index} has contexts on GPUs {gpus}"


def check_step_syncs(job: Job) -> None:
    """A step reads its loss, and under fp16 also whether the gradients have overflowed.

    With offload it reads the clip factor, and FSDP waits for an event after each gradient's copy.
    After accumulation the host has the gradient norm, and copying that to the GPU waits once more.
    """
    offload_count = int(is_offloaded(job))
    expected = 1 + is_fp16(job) + 2 * offload_count
    for rank in job.ranks:
        for before, after in pairwise(get_steps(rank)[-PERIOD:]):
            names = ("syncs", "forward_syncs", "pageable_copies", "event_waits")
            syncs, forward_syncs, copies, waits = (after[name] - before[name] for name in names)
            syncs += (0 if offload_count else waits) - forward_syncs
            assert syncs == expected, f"rank {rank.index} waits {syncs} times a step"
            assert copies == offload_count, f"rank {rank.index} copies from pageable memory"


def check_forward_syncs(job: Job) -> None:
    for rank in job.ranks:
        first, *_, last = get_steps(rank)[-PERIOD:]
        assert last["forward_passes"] > first["forward_passes"], "no forward pass was recorded"
        count = last["forward_syncs"] - first["forward_syncs"]
        assert count == 0, f"rank {rank.index} waits {count} times within forward passes"


def check_shared_keys(job: Job) -> None:
    """Under GQA, FlashAttention gets each key once, not once for each query head."""
    expected = TOY["num_attention_heads"] / TOY["num_key_value_heads"]
    for rank in job.ranks if has_flash_attention(job) else ():
        ratios = {call["queries_per_key"] for call in rank.get_events("flash_attention")}
        assert ratios == {expected}, f"rank {rank.index} has {ratios} query heads for a key head"


def check_update_calls(job: Job) -> None:
    """With offload, a thread updates each block, and the other weights, in a call of its own."""
    expected = {True: STEPS}
    if is_offloaded(job):
        expected = {False: STEPS * (TOY["num_hidden_layers"] + 1)}
    for rank in job.ranks:
        events = rank.get_events("step_start", "update")  # A resume makes an update before step 1.
        events = events[[event["kind"] for event in events].index("step_start") :]
        calls = Counter(event["is_main_thread"] for event in events if event["kind"] == "update")
        assert calls == expected, (
            f"rank {rank.index} updates {calls}, by whether on the main thread"
        )


def check_graph_breaks(job: Job) -> None:
    """Without FlashAttention, the loop over packed examples is deliberately not compiled."""
    for rank in job.ranks:
        breaks = rank.totals[-1]["graph_breaks"]
        if not has_flash_attention(job) and any("attend_by_example" in text for text in breaks):
            breaks = [text for text in breaks if "attend_by_example" not in text]
        assert not breaks, f"a graph breaks: {breaks}"
        assert not rank.totals[-1]["compilations_abandoned"], "a function is left uncompiled"


def check_recompilations(job: Job) -> None:
    """Training is compiled within two steps, and evaluation the first time that it runs."""
    for rank in job.ranks:
        counts = [totals["compilations"] for totals in [*get_steps(rank), rank.totals[-1]]]
        is_stable = counts[1] == counts[PERIOD - 1] and counts[PERIOD] == counts[-1]
        assert is_stable, f"rank {rank.index} recompiles; its totals after each step are {counts}"


def check_kernel_architecture(job: Job) -> None:
    if "zero-bubble" in job.flags:  # the one layout that the scripts do not compile
        return
    for rank in job.ranks:
        architectures = {kernel["sm"] for kernel in rank.get_events("kernel")}
        assert architectures == {job.machine.sm}, f"rank {rank.index} has kernels: {architectures}"


def check_nccl_calls(job: Job) -> None:
    blocked_calls = replay_nccl_calls([rank.get_events("nccl") for rank in job.ranks])
    assert not blocked_calls, f"NCCL would hang or corrupt data. Unmatched calls: {blocked_calls}"
    assert job.machine.gpus == 1 or all(rank.get_events("nccl") for rank in job.ranks), (
        "NCCL is unused"
    )


def replay_nccl_calls(calls_by_rank: list[list[Event]]) -> list[Event]:
    """Replay the calls by NCCL's rules, and return those at which the streams block.

    A communicator pairs its nth collective on one rank with its nth on the others, and the nth send
    between two ranks with the nth receive. A stream works on one group of calls at a time, and a
    call ends when all its partners are being worked on too. Waits between streams are left out.
    """
    streams: dict[object, deque[Group]] = defaultdict(deque)
    for process, calls in enumerate(calls_by_rank):
        groups: dict[tuple[str, str], Group] = defaultdict(dict)
        call_counts: Counter[object] = Counter()
        for call in calls:
            endpoints = {"send": (call["rank"], call["peer"]), "recv": (call["peer"], call["rank"])}
            channel = call["comm"], endpoints.get(call["call"])
            is_receive = call["call"] == "recv"
            call_counts[channel, is_receive] += 1  # A rank may send to itself.
            operation: object = channel, call_counts[channel, is_receive]
            groups[call["stream"], call["group"]][operation, is_receive] = call
        for (address, _), group in groups.items():
            streams[process, address].append(group)

    while active_groups := [stream[0] for stream in streams.values() if stream]:
        calls_by_operation = defaultdict(list)
        for group in active_groups:
            for (operation, _), call in group.items():
                calls_by_operation[operation].append(call)
        completed = {key for key, calls in calls_by_operation.items() if is_complete_match(calls)}
        if not completed:
            return [call for calls in calls_by_operation.values() for call in calls]
        for stream in filter(None, streams.values()):
            stream[0] = {key: call for key, call in stream[0].items() if key[0] not in completed}
            if not stream[0]:
                stream.popleft()
    return []


def is_complete_match(calls: list[Event]) -> bool:
    kinds = sorted(call["call"] for call in calls)
    first = calls[0]
    complete = kinds in (["recv", "send"], [first["call"]] * first["size"])
    return complete and len({(call["count"], call["type"], call["detail"]) for call in calls}) == 1
