"""One step of expert parallelism, built from all-to-alls.

    torchrun --standalone --nproc-per-node 2 by_hand.py

A token is one number, and an expert multiplies it by one weight. Each rank has one expert and
three tokens. The loss is half the sum of the squared outputs.
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor

WEIGHTS = torch.tensor([10.0, -1])  # Expert 0 is on rank 0, and expert 1 on rank 1.
TOKENS = torch.tensor([[1.0, 2, 3], [4, 5, 6]])  # [rank, token]
ROUTES = torch.tensor([[1, 0, 1], [1, 1, 0]])  # the expert that the router chose for each token


def print_values(title: str, tensor: Tensor) -> None:
    """Rank 0 prints for both ranks, so that their lines cannot interleave."""
    texts = ["", ""]
    dist.all_gather_object(texts, str(tensor.long().tolist()))
    if dist.get_rank() == 0:
        print(f"{title:<28}rank 0: {texts[0]:<16}rank 1: {texts[1]}")


def exchange_parts(tensor: Tensor, send_sizes: list[int], receive_sizes: list[int]) -> Tensor:
    """An all-to-all: cut the tensor into a part for each rank, and join the parts that arrive."""
    received = tensor.new_empty(sum(receive_sizes))
    dist.all_to_all_single(received, tensor, receive_sizes, send_sizes)
    return received


def run_step(weight: Tensor, tokens: Tensor, routes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs of this rank's tokens, and the gradient of this rank's expert."""
    order = routes.argsort(stable=True)
    print_values("sorted by expert", tokens[order])
    # A rank cannot know how many tokens it will receive, so the counts are exchanged first.
    send_sizes = routes.bincount(minlength=2).tolist()
    receive_sizes = exchange_parts(torch.tensor(send_sizes), [1, 1], [1, 1]).tolist()
    print_values("counts to receive", torch.tensor(receive_sizes))

    inputs = exchange_parts(tokens[order], send_sizes, receive_sizes)
    print_values("dispatch: all-to-all", inputs)
    returned = exchange_parts(weight * inputs, receive_sizes, send_sizes)
    print_values("combine: all-to-all", returned)
    outputs = returned[order.argsort()]
    print_values("in the tokens' order", outputs)

    # The derivative of an output's loss is that output. It takes the same route as its token.
    output_gradients = exchange_parts(outputs[order], send_sizes, receive_sizes)
    gradient = output_gradients @ inputs  # It has both ranks' tokens, so it needs no all-reduce.
    print_values("the expert's gradient", gradient)
    return outputs, gradient


def run_step_in_one_process() -> tuple[Tensor, Tensor]:
    weights = WEIGHTS.clone().requires_grad_()
    outputs = weights[ROUTES] * TOKENS
    (gradients,) = torch.autograd.grad(outputs.square().sum() / 2, weights)
    return outputs.detach(), gradients


def main() -> None:
    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        sys.exit("This example is written for two ranks. Use --nproc-per-node 2.")
    rank = dist.get_rank()
    print_values("tokens", TOKENS[rank])
    print_values("their experts", ROUTES[rank])
    results = run_step(WEIGHTS[rank], TOKENS[rank], ROUTES[rank])
    expected = [tensor[rank] for tensor in run_step_in_one_process()]
    torch.testing.assert_close(results, expected)
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        print("ok: the outputs and the gradients are those of one process")


if __name__ == "__main__":
    main()
