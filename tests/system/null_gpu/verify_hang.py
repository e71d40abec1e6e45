"""When a collective times out, the run directory has each rank's stack and NCCL's trace."""

import pickle

import pytest
from cases import Case
from faults import call_after_each_update


def hang_in_a_collective(script):
    """From step 2 on the GPU completes nothing, and the host waits for it."""
    from null_hooks import get_driver_variable

    updates = []

    def wait_for_stalled_gpu(optimizer):
        updates.append(optimizer)
        if len(updates) == 2:
            get_driver_variable("is_stalled").value = 1
            script.dist.all_reduce(script.torch.zeros(12345, device="cuda"))
            script.time.sleep(600)

    call_after_each_update(script, wait_for_stalled_gpu)


@pytest.mark.full
def test_timeout_leaves_stacks_and_flight_recorder_dumps(train, out):
    job = train(Case("03", 2, "--no-compile --timeout 20"), out, edit=hang_in_a_collective)
    assert all(job.statuses) and "Operation timed out after" in job.output
    for rank in range(2):
        (stack_path,) = out.glob(f"stuck/rank {rank} on *.txt")
        assert "wait_for_stalled_gpu" in stack_path.read_text()
        trace = pickle.loads((out / f"stuck/nccl-trace-{rank}").read_bytes())
        last_call = trace["entries"][-1]
        assert (last_call["input_sizes"], last_call["state"]) == ([[12345]], "scheduled")
