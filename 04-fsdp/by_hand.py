"""One step of FSDP, built from an all-gather and a reduce-scatter.

    torchrun --standalone --nproc-per-node 2 by_hand.py

The model is two layers, each a 2 x 2 matrix, and the loss is half the sum of its squared outputs.
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor

WEIGHTS = torch.tensor([[[1.0, 2], [0, 1]], [[1, -1], [2, 0]]])  # [layer, output, input]
BATCH = torch.tensor([[1.0, 1], [2, 1]])  # one row of data for each rank
LEARNING_RATE = 1 / 8


def print_by_rank(title: str, tensor: Tensor) -> None:
    """Rank 0 prints for both ranks, so that their lines cannot interleave."""
    texts = ["", ""]
    dist.all_gather_object(texts, str(tensor.tolist()).replace(".0,", ",").replace(".0]", "]"))
    if dist.get_rank() == 0:
        print(f"{title:<36}rank 0: {texts[0]:<22}rank 1: {texts[1]}")


def all_gather(shard: Tensor) -> Tensor:
    """Each rank contributes its shard, and receives the full tensor."""
    shards = [torch.empty_like(shard) for _ in range(2)]
    dist.all_gather(shards, shard)
    return torch.cat(shards)


def reduce_scatter(full_tensor: Tensor) -> Tensor:
    """Each rank contributes a full tensor, and receives its shard of their sum."""
    shard = torch.empty_like(full_tensor.chunk(2)[0])
    dist.reduce_scatter(shard, list(full_tensor.chunk(2)))
    return shard


def run_sharded_step(shards: list[Tensor], x: Tensor) -> None:
    inputs = []
    for layer, shard in enumerate(shards):
        weight = all_gather(shard)
        print_by_rank(f"forward {layer}: all-gather the weight", weight)
        inputs.append(x)  # the backward pass will need this activation
        x = x @ weight.T
        del weight  # this is the saving: only one layer is ever unsharded

    # We write out the backward pass, because autograd would have kept every full weight for it.
    x_gradient = x  # the derivative of x ** 2 / 2
    gradients = {}
    for layer in reversed(range(len(shards))):
        weight = all_gather(shards[layer])  # it was freed, so it must be fetched again
        print_by_rank(f"backward {layer}: all-gather it again", weight)
        full_gradient = x_gradient.T @ inputs[layer]
        x_gradient = x_gradient @ weight
        print_by_rank("  gradient from this rank's data", full_gradient)
        gradients[layer] = reduce_scatter(full_gradient)
        print_by_rank("  reduce-scatter it", gradients[layer])
        del weight, full_gradient

    # The update sends nothing. AdamW would keep its moments for these shards alone.
    for layer, shard in enumerate(shards):
        shard -= LEARNING_RATE * gradients[layer]


def run_reference_step() -> Tensor:
    weights = WEIGHTS.clone().requires_grad_()
    loss = (BATCH @ weights[0].T @ weights[1].T).square().sum() / 2
    (gradient,) = torch.autograd.grad(loss, weights)
    return WEIGHTS - LEARNING_RATE * gradient


def main() -> None:
    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        sys.exit("This example is written for two ranks. Use --nproc-per-node 2.")
    rank = dist.get_rank()

    shards = [weight.chunk(2)[rank].clone() for weight in WEIGHTS]
    data = BATCH.chunk(2)[rank]
    for layer, shard in enumerate(shards):
        print_by_rank(f"shard of layer {layer}", shard)
    print_by_rank("data", data)
    run_sharded_step(shards, data)

    updated = torch.stack([all_gather(shard) for shard in shards])
    torch.testing.assert_close(updated, run_reference_step())
    dist.destroy_process_group()
    if rank == 0:
        print("ok: the updated shards, put together, are the weights that one process gets")


if __name__ == "__main__":
    main()
