"""Ranks connect through a store, one of them dies, and the job resumes from its checkpoint.

Run it on a CPU:  torchrun --standalone --nproc-per-node 2 03-multi-node/by_hand.py

Each of the two processes simulates a node: it starts a worker, and restarts it if it fails. That is
torchrun's own job in a real run. Here we borrow only its store, and choose the ranks ourselves.
"""

import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

WORLD_SIZE = 2
STEPS = 5
SAVE_EVERY = 2


def compute_gradient(weights: Tensor, step: int, rank: int, world_size: int) -> Tensor:
    """One rank's share of a linear model's gradient. The step's number alone decides the rows."""
    rows = torch.randn(6, 3, generator=torch.Generator().manual_seed(step))[rank::world_size]
    inputs, targets = rows[:, :2], rows[:, 2]
    return (inputs @ weights - targets) @ inputs / 6


def apply_update(weights: Tensor, momentum: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    momentum = 0.9 * momentum + gradient  # the optimizer's state
    return weights - 0.5 * momentum, momentum


def run_worker(attempt: int) -> None:
    # The rendezvous. A store is a dictionary on the network, and all workers know its address.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    rendezvous = dist.PrefixStore(f"attempt {attempt}", store)  # hides the keys of dead workers
    rank = rendezvous.add("arrivals", 1) - 1  # the first worker to arrive becomes rank 0
    # Each rank writes its own address into the store, waits for the others', and connects to them.
    dist.init_process_group("gloo", store=rendezvous, rank=rank, world_size=WORLD_SIZE)
    if attempt == 1 and rank == 0:  # this directory is the nodes' shared storage
        store.set("directory", tempfile.mkdtemp())
    directory = Path(store.get("directory").decode())  # `get` waits until the key exists

    def print_by_rank(label: str, weights: Tensor) -> None:
        rendezvous.set(f"{label} {rank}", " ".join(f"{number:5.2f}" for number in weights))
        cells = [f"rank {n}: {rendezvous.get(f'{label} {n}').decode()}" for n in range(WORLD_SIZE)]
        if rank == 0:
            print(f"attempt {attempt}, {label:18}", *cells, sep="   ", flush=True)

    last_step, weights, momentum = 0, torch.zeros(2), torch.zeros(2)
    if (directory / "checkpoint").exists():
        last_step, weights, momentum = torch.load(directory / "checkpoint")
    print_by_rank(f"starts from step {last_step}", weights)
    for step in range(last_step + 1, STEPS + 1):
        if (attempt, step, rank) == (1, 4, 1):
            os.kill(os.getpid(), signal.SIGKILL)  # rank 1 dies, with no chance to save anything
        gradient = compute_gradient(weights, step, rank, WORLD_SIZE)
        try:
            dist.all_reduce(gradient)
        except RuntimeError:  # the group cannot recover, so the other ranks must exit too
            sys.exit(f"attempt {attempt}, step {step}: rank {rank} has lost its peer, and exits")
        weights, momentum = apply_update(weights, momentum, gradient)
        if step % SAVE_EVERY == 0 and rank == 0:
            torch.save((step, weights, momentum), directory / "partial")
            (directory / "partial").replace(directory / "checkpoint")  # a rename is atomic
        print_by_rank(f"step {step}" + (", saved" if step % SAVE_EVERY == 0 else ""), weights)
    dist.destroy_process_group()
    if rank == 0:
        shutil.rmtree(directory)

    # For the check, one process takes all the steps on all the rows, and is never interrupted.
    expected, momentum = torch.zeros(2), torch.zeros(2)
    for step in range(1, STEPS + 1):
        gradient = compute_gradient(expected, step, rank=0, world_size=1)
        expected, momentum = apply_update(expected, momentum, gradient)
    torch.testing.assert_close(weights, expected)
    if rank == 0:
        print("ok: the job ended with the weights of one process that never failed", flush=True)


if os.environ.get("WORLD_SIZE") != str(WORLD_SIZE):
    sys.exit(f"error: start this script with torchrun --standalone --nproc-per-node {WORLD_SIZE}.")
for attempt in (1, 2):  # torchrun calls this --max-restarts 1
    process = multiprocessing.get_context("fork").Process(target=run_worker, args=(attempt,))
    process.start()
    process.join()
    if process.exitcode == 0:
        break
else:
    sys.exit("error: the worker failed in its last attempt.")
