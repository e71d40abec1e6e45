"""Tensor parallelism in an MLP: a split by columns, then by rows, and then of the sequence.

    torchrun --standalone --nproc-per-node 2 by_hand.py

The model is x + relu(x @ UP) @ DOWN, and the loss is half the sum of its squared outputs.
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor

X = torch.tensor([[1.0, 2], [3, -1]])  # two tokens, of hidden size 2
UP = torch.tensor([[1.0, 0, 2, -1], [0, 1, 1, 1]])  # a column for each of four features
DOWN = torch.tensor([[1.0, 0], [2, 1], [0, 1], [1, -1]])  # a row for each of them


def print_by_rank(title: str, tensor: Tensor) -> None:
    """Rank 0 prints for both ranks, so that their lines cannot interleave."""
    texts = ["", ""]
    dist.all_gather_object(texts, str(tensor.tolist()).replace(".0,", ",").replace(".0]", "]"))
    if dist.get_rank() == 0:
        print(f"{title:<36}rank 0: {texts[0]:<20}rank 1: {texts[1]}")


def all_gather(shard: Tensor) -> Tensor:
    """Each rank contributes its own tokens, and receives all tokens."""
    shards = [torch.empty_like(shard) for _ in range(2)]
    dist.all_gather(shards, shard)
    return torch.cat(shards)


def reduce_scatter(full_tensor: Tensor) -> Tensor:
    """Each rank contributes a term for all tokens, and receives the sum for its own tokens."""
    shard = torch.empty_like(full_tensor.chunk(2)[0])
    dist.reduce_scatter(shard, list(full_tensor.chunk(2)))
    return shard


def compute_reference() -> tuple[Tensor, ...]:
    """Return the output, and the gradients of the input and of both weights."""
    x, up, down = (tensor.clone().requires_grad_() for tensor in (X, UP, DOWN))
    y = x + (x @ up).relu() @ down
    return y.detach(), *torch.autograd.grad(y.square().sum() / 2, (x, up, down))


def main() -> None:
    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        sys.exit("This example is written for two ranks. Use --nproc-per-node 2.")
    rank = dist.get_rank()
    expected_y, expected_x_grad, expected_up_grad, expected_down_grad = compute_reference()

    # 1. With some columns of UP, a rank computes some intermediate features. Nothing is sent.
    up = UP.chunk(2, dim=1)[rank].clone().requires_grad_()
    features = (X @ up).relu()
    print_by_rank("1. its columns of UP", up)
    print_by_rank("   its features, for both tokens", features)

    # 2. Those features need only their own rows of DOWN, which gives one term of the output.
    down = DOWN.chunk(2, dim=0)[rank].clone().requires_grad_()
    output = (features @ down).detach()
    print_by_rank("2. its rows of DOWN", down)
    print_by_rank("   its partial sum", output)
    dist.all_reduce(output)
    print_by_rank("   all-reduce", output)
    torch.testing.assert_close(X + output, expected_y)

    # 3. The residual sum, like a norm, takes each token by itself, so a rank needs only its own.
    local_x = X.chunk(2)[rank]
    print_by_rank("3. its token", local_x)
    x = all_gather(local_x).requires_grad_()
    print_by_rank("   all-gather", x)
    partial = (x @ up).relu() @ down
    local_output = reduce_scatter(partial.detach())
    print_by_rank("   steps 1 and 2, reduce-scatter", local_output)
    local_y = local_x + local_output
    torch.testing.assert_close(local_y, expected_y.chunk(2)[rank])

    # 4. In the backward pass the two collectives are swapped. No weight's gradient is sent.
    local_y_gradient = local_y  # the derivative of y ** 2 / 2
    partial.backward(all_gather(local_y_gradient))
    assert x.grad is not None
    local_x_gradient = local_y_gradient + reduce_scatter(x.grad)
    print_by_rank("4. the gradient of its token", local_x_gradient)
    torch.testing.assert_close(local_x_gradient, expected_x_grad.chunk(2)[rank])
    torch.testing.assert_close(up.grad, expected_up_grad.chunk(2, dim=1)[rank])
    torch.testing.assert_close(down.grad, expected_down_grad.chunk(2, dim=0)[rank])

    dist.barrier()  # rank 0 gets past this only if rank 1 has passed its checks too
    dist.destroy_process_group()
    if rank == 0:
        print("ok: the outputs and all gradients are those that one process gets")


if __name__ == "__main__":
    main()
