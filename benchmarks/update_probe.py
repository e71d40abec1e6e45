"""Runs a chapter on the CPU, and prints the bytes and seconds of one update's tensor operations.

    torchrun --nproc-per-node 1 update_probe.py SCRIPT [flags]

The update is everything between the end of a backward pass and the next forward pass: the gradient
norm, clipping and AdamW. Tasks for other threads run inline, so that nothing overlaps them.
"""

import json
import math
import os
import runpy
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

UPDATE_COUNT = 4  # The first one also allocates AdamW's state, and is left out.


def count_bytes(values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))


def count_moved_bytes(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Count each input as read once, and each output or modified input as written once."""
    schema = operator._schema
    arguments = zip(schema.arguments, args, strict=False)
    modified = {x.name: value for x, value in arguments if x.alias_info and x.alias_info.is_write}
    if "fused_adam" in schema.name and kwargs.get("grad_scale") is None:
        del modified["grads"]  # The kernel writes them back only after it has scaled them.
    return count_bytes([args, kwargs]) + count_bytes(
        list(modified.values()) if modified else result
    )


class TrafficCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.byte_count = 0
        self.seconds = 0.0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then dispatches operations on its local tensors.
        start_time = time.perf_counter()
        result = operator(*args, **kwargs or {})
        seconds = time.perf_counter() - start_time
        is_fake = any(type(leaf).__name__ == "FakeTensor" for leaf in tree_leaves([args, result]))
        if not operator.is_view and not is_fake:
            self.seconds += seconds
            self.byte_count += count_moved_bytes(operator, args, kwargs or {}, result)
        return result


def run_inline(executor: Any, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(function(*arguments, **options))
    return future


def main() -> None:
    counters: list[TrafficCounter] = []
    open_counters: list[TrafficCounter] = []
    run_backward = torch.autograd.backward

    def run_backward_and_start_counter(*arguments: Any, **options: Any) -> None:
        run_backward(*arguments, **options)
        ThreadPoolExecutor.submit = run_inline  # type: ignore[method-assign]
        open_counters.append(TrafficCounter().__enter__())

    def stop_counter(module: torch.nn.Module, inputs: Any) -> None:
        if not open_counters:
            return
        counters.append(open_counters.pop())
        counters[-1].__exit__(None, None, None)
        if len(counters) == UPDATE_COUNT:
            weight_count = sum(math.prod(weight.shape) for weight in module.parameters())
            figures = {"bytes a weight": counters[-1].byte_count / weight_count}
            figures["seconds"] = median(counter.seconds for counter in counters[1:])
            print(json.dumps(figures), flush=True)
            os._exit(0)

    torch.autograd.backward = run_backward_and_start_counter
    torch.nn.modules.module.register_module_forward_pre_hook(stop_counter)
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
