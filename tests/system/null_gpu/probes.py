"""Adds events to a rank's log, so that the checks can tell steps and forward passes apart."""

import atexit
import warnings
from collections import Counter
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from null_hooks import get_driver_variable, record_event, record_totals


def count_syncs() -> int:
    return get_driver_variable("syncs").value + get_driver_variable("event_waits").value


def record_steps(script: Any) -> None:
    """Log the running totals after each train_step, with the syncs within forward passes."""
    counts: Counter[str] = Counter(forward_passes=0, forward_syncs=0)
    original_train_step = script.train_step
    depth = 0

    def count_forward_syncs(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run_method(*arguments: Any, **options: Any) -> Any:
            nonlocal depth
            initial_count = count_syncs()
            depth += 1
            result = method(*arguments, **options)
            depth -= 1
            if depth == 0:
                counts.update(forward_passes=1, forward_syncs=count_syncs() - initial_count)
            return result

        return run_method

    def train_step(*arguments: Any) -> Any:
        record_event("step_start")
        metrics = original_train_step(*arguments)
        record_totals("step", **counts)
        return metrics

    script.train_step = train_step
    for name in ("forward", "run_model"):  # Of a pipeline's stages, only the last calls both.
        setattr(script.ModelLoss, name, count_forward_syncs(getattr(script.ModelLoss, name)))
    record_flash_attention()


def record_flash_attention() -> None:
    """Both SDPA and varlen_attn end in this operator, compiled or not."""
    operator = torch.ops.aten._flash_attention_forward.default
    kernel = torch.library.get_kernel(operator, "CUDA")

    def run_kernel(keys: Any, query: Any, key: Any, *arguments: Any, **options: Any) -> Any:
        record_event("flash_attention", queries_per_key=query.shape[-2] / key.shape[-2])
        return kernel.call_boxed(keys, query, key, *arguments, **options)

    library = torch.library.Library("aten", "IMPL")
    atexit.register(lambda: library)  # The kernel stays replaced for as long as this object lives.
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced.
        library.impl(operator, run_kernel, "CUDA", with_keyset=True)
