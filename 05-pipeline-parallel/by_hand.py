"""A pipeline of two stages, built from sends and receives.

    torchrun --standalone --nproc-per-node 2 by_hand.py

The model is two layers, each a 2 x 2 matrix, and the loss is half the sum of its squared outputs.
"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor

WEIGHTS = torch.tensor([[[1.0, 2], [0, 1]], [[1, -1], [2, 0]]])  # [layer, output, input]
BATCH = torch.tensor([[1.0, 0], [1, 1], [0, 1], [2, -1]])  # four micro-batches of one row each
# A schedule is each rank's order of work. F1 is micro-batch 1's forward pass, and B1 its backward.
SCHEDULES = {
    "GPipe": ["F1 F2 F3 F4 B1 B2 B3 B4", "F1 F2 F3 F4 B1 B2 B3 B4"],
    "1F1B": ["F1 F2 B1 F3 B2 F4 B3 B4", "F1 B1 F2 B2 F3 B3 F4 B4"],
}


def print_by_rank(title: str, text: str) -> None:
    """Rank 0 prints for both ranks, so that their lines cannot interleave."""
    texts = ["", ""]
    dist.all_gather_object(texts, text.replace(".0,", ",").replace(".0]", "]"))
    if dist.get_rank() == 0:
        print(f"{title}\n  rank 0: {texts[0]}\n  rank 1: {texts[1]}")


def receive_tensor(source: int) -> Tensor:
    tensor = torch.empty(2)  # a message carries no shape, so the receiver has to know it
    dist.recv(tensor, source)  # the rank is idle while it waits here: this is the bubble
    return tensor


def run_stage(weight: Tensor, order: str) -> tuple[list[Tensor], int]:
    """Add up weight.grad. Return the messages sent, and the most micro-batches held at once."""
    rank = dist.get_rank()
    activations: dict[int, tuple[Tensor, Tensor]] = {}  # kept until their backward pass
    messages, requests = [], []
    peak_count = 0

    def send_tensor(tensor: Tensor) -> None:
        # isend returns at once. With dist.send, both ranks of 1F1B would wait for each other.
        requests.append(dist.isend(tensor, 1 - rank))
        messages.append(tensor)

    for action in order.split():
        index = int(action[1]) - 1
        if action[0] == "F":
            # Autograd's graph ends at the stage's boundary, so we need its input's gradient.
            x = BATCH[index] if rank == 0 else receive_tensor(0).requires_grad_()
            y = x @ weight.T
            if rank == 0:
                send_tensor(y.detach())
            activations[index] = x, y
            peak_count = max(peak_count, len(activations))
        else:
            x, y = activations.pop(index)
            if rank == 1:
                loss = y.square().sum() / 2  # only the last stage has a loss
                loss.backward()
                assert x.grad is not None
                send_tensor(x.grad)
            else:
                y.backward(receive_tensor(1))  # the chain rule goes on from where rank 1 stopped
    for request in filter(None, requests):
        request.wait()
    return messages, peak_count


def compute_reference_gradients() -> Tensor:
    weights = WEIGHTS.clone().requires_grad_()
    loss = (BATCH @ weights[0].T @ weights[1].T).square().sum() / 2
    return torch.autograd.grad(loss, weights)[0]


def main() -> None:
    dist.init_process_group("gloo")
    if dist.get_world_size() != 2:
        sys.exit("This example is written for two ranks. Use --nproc-per-node 2.")
    rank = dist.get_rank()

    print_by_rank("Each rank holds one whole layer", str(WEIGHTS[rank].tolist()))
    for name, orders in SCHEDULES.items():
        weight = WEIGHTS[rank].clone().requires_grad_()
        messages, peak_count = run_stage(weight, orders[rank])
        sent = " ".join(str(message.tolist()) for message in messages)
        print_by_rank(name, f"{orders[rank]}   held at most {peak_count}   sent {sent}")
        torch.testing.assert_close(weight.grad, compute_reference_gradients()[rank])
    dist.barrier()  # rank 0 gets past this only if rank 1 has passed its check too
    dist.destroy_process_group()
    if rank == 0:
        print("ok: both schedules give the gradients that one process gets")


if __name__ == "__main__":
    main()
