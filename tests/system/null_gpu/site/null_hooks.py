"""All that is changed in torch and transformers on a null GPU. No script is changed or named.

The first hooks only record. The others replace the few values that the libraries compute on
the GPU and then act on, because a null GPU would return zero.
"""

import atexit
import ctypes
import json
import os
import sys
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any

Hook = Callable[[Any], None]
HOOKS: dict[str, list[Hook]] = defaultdict(list)
DRIVER = ctypes.CDLL("libcuda.so.1")
counts: Counter[str] = Counter()


def after_import(module: str) -> Callable[[Hook], None]:
    return HOOKS[module].append


# ---- Recording


def get_driver_variable(name: str) -> ctypes.c_long:
    return ctypes.c_long.in_dll(DRIVER, f"null_gpu_{name}")


def record_event(kind: str, **fields: Any) -> None:
    DRIVER.null_gpu_record(b"%s", json.dumps({"kind": kind} | fields).encode())


def record_totals(kind: str, **fields: Any) -> None:
    """Log the running totals of this process. checks.py takes their differences."""
    import torch

    if not torch.cuda.is_initialized():  # a launcher, or a run on the CPU
        return
    dynamo = sys.modules.get("torch._dynamo.utils")
    compiler = dynamo.counters if dynamo else defaultdict(Counter)
    memory = torch.cuda.memory_stats()
    totals = {
        "rank": int(os.environ.get("RANK", 0)),
        "syncs": get_driver_variable("syncs").value,
        "launches": get_driver_variable("launches").value,
        "event_waits": get_driver_variable("event_waits").value,
        "pageable_copies": get_driver_variable("pageable_copies").value,
        "packing_checks": counts["packing_checks"],
        "compilations": compiler["frames"]["total"],
        "compilations_abandoned": compiler["frames"]["total"] - compiler["frames"]["ok"],
        "graph_breaks": [*compiler["graph_break"], *compiler["unimplemented"]],
        "allocated": memory.get("allocated_bytes.all.current", 0),
        "peak_allocated": memory.get("allocated_bytes.all.peak", 0),
        "peak_reserved": memory.get("reserved_bytes.all.peak", 0),
    }
    record_event(kind, **totals, **fields)


@after_import("torch")
def record_updates_and_exit(torch: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def record_update(optimizer: Any, *_: Any) -> None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        state = [value for entry in list(optimizer.state.values()) for value in entry.values()]
        tensors = [x for x in weights + state if isinstance(x, torch.Tensor) and x.ndim]
        devices = sorted({str(tensor.device) for tensor in tensors})
        is_main_thread = threading.current_thread() is threading.main_thread()
        record_totals("update", devices=devices, is_main_thread=is_main_thread)

    register_optimizer_step_post_hook(record_update)
    atexit.register(record_totals, "exit")


# ---- Replacing values


@after_import("torch")
def disable_cudnn_attention(torch: Any) -> None:
    """cuDNN needs a real driver, and flash attention does not."""
    torch.backends.cuda.enable_cudnn_sdp(False)


@after_import("transformers.masking_utils")
def override_packing_check(masking_utils: Any) -> None:
    """The result decides on the attention kernel and its mask. The real check still runs."""
    check = masking_utils.find_packed_sequence_indices

    @wraps(check)
    def find_examples(position_ids: Any) -> Any:
        import torch

        examples = check(position_ids)  # on a null GPU, it always finds several in a row
        if not position_ids.is_cuda or torch.compiler.is_compiling():
            return examples
        counts["packing_checks"] += 1
        return examples if os.environ["NULL_GPU_PACKED_ROWS"] == "1" else None

    masking_utils.find_packed_sequence_indices = find_examples


@after_import("transformers.generation.utils")
def limit_generation_length(generation: Any) -> None:
    """`generate` asks the GPU whether all texts are finished, and would always read False."""
    original_check = generation.StopCheck.__call__

    @wraps(original_check)
    def is_finished(check: Any, unfinished: Any, tokens: Any, length: int) -> bool:
        return original_check(check, unfinished, tokens, length) or (
            tokens.is_cuda and length % 8 == 0
        )

    generation.StopCheck.__call__ = is_finished


@after_import("torch.nn.parallel.distributed")
def skip_ddp_shape_check(ddp: Any) -> None:
    """DDP gathers each rank's number of weights, and a kernel copies out the results."""
    verify = ddp._verify_param_shape_across_processes

    @wraps(verify)
    def verify_on_cpu_only(group: Any, weights: Any) -> None:
        if not weights[0].is_cuda:
            verify(group, weights)

    ddp._verify_param_shape_across_processes = verify_on_cpu_only


@after_import("torch")
def skip_large_host_writes(torch: Any) -> None:
    """For --hollow-host. Linux gives a page memory only when it is first written to."""
    if os.environ["NULL_GPU_HOLLOW_HOST"] != "1":
        return
    import numpy

    def skip_if_large(operator: Any) -> None:
        kernel, schema = torch.library.get_kernel(operator, "CPU"), operator._schema

        def run_kernel(keys: Any, target: Any, *arguments: Any, **options: Any) -> Any:
            tensors = target if isinstance(target, list) else [target]
            if any(tensor.nbytes >= 2**20 and tensor.is_floating_point() for tensor in tensors):
                return target if schema.returns else None
            if (
                arguments
                and isinstance(arguments[0], int | float)
                and str(schema.arguments[1].type) == "Tensor"
            ):
                # torch passes the 2 of `x *= 2` as a number, but takes it back only as a tensor.
                arguments = (torch.from_numpy(numpy.array(arguments[0])), *arguments[1:])
            return kernel.call_boxed(keys, target, *arguments, **options)

        library.impl(operator, run_kernel, "CPU", with_keyset=True)

    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    atexit.register(lambda: library)  # the kernels stay replaced for as long as this object lives
    fills = [aten.normal_.default, aten.uniform_.default, aten.zero_.default, aten.fill_.Scalar]
    updates = [aten.add_.Tensor, aten.mul_.Tensor, aten.div_.Tensor, aten._fused_adamw_.default]
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is replaced
        for operator in [*fills, aten.copy_.default, *updates]:
            skip_if_large(operator)
