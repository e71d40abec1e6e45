"""The collectives on four numbers, and then data parallelism built from two of them.

Run it on a CPU:  torchrun --standalone --nproc-per-node 2 02-ddp/by_hand.py
"""

import torch
import torch.distributed as dist
from torch import Tensor

dist.init_process_group("gloo")  # waits until all the processes that torchrun started have joined
rank, world_size = dist.get_rank(), dist.get_world_size()
if world_size not in (2, 4):
    raise SystemExit(f"error: four numbers are split among 2 or 4 ranks, not {world_size}.")


def print_by_rank(label: str, *tensors: Tensor) -> None:
    """Print what each rank holds, side by side. Only rank 0 prints, so the order is fixed."""
    text = " ".join(f"{round(number, 2):g}" for number in torch.cat(tensors).tolist())
    columns = [""] * world_size
    dist.all_gather_object(columns, text)
    if rank == 0:
        cells = [f"rank {number}: {column:26}" for number, column in enumerate(columns)]
        print(f"{label:20}{''.join(cells)}".rstrip(), flush=True)


# ---- Part 1. Every rank makes the same calls in the same order, each with numbers of its own.

numbers = torch.tensor([1.0, 2.0, 3.0, 4.0]) * 10**rank
print_by_rank("each rank starts", numbers)

copied = numbers.clone()
dist.broadcast(copied, src=0)  # all ranks get rank 0's tensor
print_by_rank("broadcast", copied)

summed = numbers.clone()
dist.all_reduce(summed)  # all ranks get the sum
print_by_rank("all-reduce", summed)

shard = torch.empty(4 // world_size)
dist.reduce_scatter(shard, list(numbers.chunk(world_size)))  # each rank gets a shard of the sum
print_by_rank("reduce-scatter", shard)

shards = [torch.empty_like(shard) for _ in range(world_size)]
dist.all_gather(shards, shard)  # all ranks get all the shards
print_by_rank("then all-gather", *shards)
torch.testing.assert_close(torch.cat(shards), summed)  # those two together make an all-reduce

dist.barrier()  # carries no numbers: a rank goes on only when all ranks have come this far

# ---- Part 2. Data parallelism, on a model of two layers with four weights in all.

torch.manual_seed(0)
inputs, targets = torch.randn(5, 3), torch.randn(5)  # the global batch: five rows
local_rows = torch.arange(5)[rank::world_size]


def compute_loss(layers: list[Tensor], rows: Tensor) -> Tensor:
    predictions = torch.tanh(inputs[rows] @ layers[0]) * layers[1]
    # We divide by the rows of all ranks, so the ranks' losses add up to the mean of the batch.
    return (predictions - targets[rows]).square().sum() / len(inputs)


torch.manual_seed(1 + rank)
layers = [torch.randn(3), torch.randn(1)]
print_by_rank("random weights", *layers)
for layer in layers:
    dist.broadcast(layer, src=0)  # the only time that weights are sent
    layer.requires_grad_()
print_by_rank("after broadcast", *layers)
reference = [layer.detach().clone().requires_grad_() for layer in layers]

for step in (1, 2, 3):
    gradients = torch.autograd.grad(compute_loss(layers, local_rows), layers)
    if step == 1:
        print_by_rank("rows of the batch", local_rows)
        print_by_rank("own gradients", *gradients)
    for gradient in gradients:
        dist.all_reduce(gradient)  # this line is all that data parallelism adds to a step
    if step == 1:
        print_by_rank("after all-reduce", *gradients)

    # For the check, one process does the same step on all five rows.
    expected = torch.autograd.grad(compute_loss(reference, torch.arange(5)), reference)
    with torch.no_grad():
        for layer, gradient in zip(layers + reference, gradients + expected, strict=True):
            layer -= 0.5 * gradient  # plain SGD
    torch.testing.assert_close(layers, reference)
print_by_rank("weights at step 3", *layers)

dist.destroy_process_group()
if rank == 0:
    print(f"ok: {world_size} ranks took the same 3 steps as one process", flush=True)
