"""Each check fails on a fault of its kind, injected into a chapter that otherwise passes it."""

from functools import partial

import checks
import faults
import pytest
from cases import Case

DDP = Case("02", 2)
# These faults stop no run, and on a real GPU would show at most as a slow step or a hang.
SILENT_FAULTS = {
    "check_state_devices": faults.keep_state_on_host,
    "check_contexts": faults.create_context_on_gpu_0,
    "check_step_syncs": faults.read_after_update,
    "check_forward_syncs": faults.read_in_forward_pass,
    "check_shared_keys": faults.repeat_keys,
    "check_recompilations": faults.force_recompilation,
    "check_graph_breaks": faults.break_graph,
    "check_nccl_calls": faults.reduce_on_one_rank,
}


def test_silent_faults_are_all_found_in_one_run(train, out):
    job = train(DDP, out, edit=partial(faults.inject_faults, list(SILENT_FAULTS.values())))
    checks.check_exit_statuses(job)
    assert set(checks.find_failures(job)) == set(SILENT_FAULTS)


@pytest.mark.full
@pytest.mark.parametrize(
    "check, fault", [*SILENT_FAULTS.items(), ("check_step_syncs", faults.copy_from_pageable_memory)]
)
def test_silent_fault_fails_its_own_check_and_no_other(check, fault, train, out):
    job = train(DDP, out, edit=fault)
    checks.check_exit_statuses(job)
    assert list(checks.find_failures(job)) == [check]


def test_tensor_on_another_device_stops_the_run(train, out):
    job = train(Case("01", 1, "--no-compile"), out, edit=faults.mix_devices)
    with pytest.raises(AssertionError, match="Expected all tensors to be on the same device"):
        checks.check_exit_statuses(job)


def test_reading_event_time_without_a_wait_stops_the_run(train, out):
    job = train(Case("01", 1, "--no-compile"), out, edit=faults.read_event_time_without_wait)
    with pytest.raises(AssertionError, match="device not ready"):
        checks.check_exit_statuses(job)


def test_kernel_that_cannot_be_built_stops_the_run(train, out):
    job = train(Case("01", 1, "--no-compile", sm=86), out, edit=faults.launch_fp8_kernel)
    with pytest.raises(AssertionError, match="not supported in this architecture"):
        checks.check_exit_statuses(job)


@pytest.mark.full
def test_same_kernel_builds_for_a_gpu_that_has_fp8(train, out):
    job = train(Case("01", 1, "--no-compile", sm=89), out, edit=faults.launch_fp8_kernel)
    checks.check_all(job)


def test_run_that_compiles_nothing_is_found(train, out):
    job = train(Case("01", 1, "--no-compile"), out)
    assert list(checks.find_failures(job)) == ["check_kernel_architecture"]


def create_call(kind, rank, group, peer=-1, count=8, comm="a", stream="main"):
    fixed = {"size": 2, "type": 7, "detail": 0, "count": count, "comm": comm, "stream": stream}
    return {"call": kind, "rank": rank, "peer": peer, "group": group, **fixed}


def create_exchange(rank, groups):
    return [
        create_call(kind, rank, g, 1 - rank)
        for kind, g in zip(["send", "recv"], groups, strict=True)
    ]


def create_reductions(rank, comms, streams):
    pairs = enumerate(zip(comms, streams, strict=True))
    return [
        create_call("all_reduce", rank, n, comm=comm, stream=stream) for n, (comm, stream) in pairs
    ]


@pytest.mark.parametrize(
    "first, second, is_completed",
    [
        pytest.param(
            create_exchange(0, "11"),
            create_exchange(1, "11"),
            True,
            id="both send first, in a group",
        ),
        pytest.param(
            create_exchange(0, "12"), create_exchange(1, "12"), False, id="both send first"
        ),
        pytest.param(
            create_reductions(0, "ab", "12"),
            create_reductions(1, "ba", "12"),
            True,
            id="two streams",
        ),
        pytest.param(
            create_reductions(0, "ab", "11"),
            create_reductions(1, "ba", "11"),
            False,
            id="one stream",
        ),
        pytest.param(
            [create_call("all_reduce", 0, 1)], [create_call("all_gather", 1, 1)], False, id="kinds"
        ),
        pytest.param(
            [create_call("send", 0, 1, 1)],
            [create_call("recv", 1, 1, 0, count=9)],
            False,
            id="sizes",
        ),
    ],
)
def test_replay_follows_nccls_rules(first, second, is_completed):
    assert (not checks.replay_nccl_calls([first, second])) == is_completed
