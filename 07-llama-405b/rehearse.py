"""Run train_llm.py's own steps as one rank of a cluster that you have not rented yet.

    python rehearse.py --nodes 8 $(cat recipes/405b.flags)

The other ranks are torch's `fake` process group, whose collectives return at once. With a GPU the
tensors are real, and so are the memory and the compute time. Without one they are fake tensors,
which cannot be compiled, so the peak is the higher one of --no-compile.

It imports the train_llm.py in its own directory. To rehearse chapter 04 or an extra, copy this file
and configs/ into the directory that `ladder copy` has written.
"""

import argparse
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
import train_llm
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor, _dispatch, _redistribute, _sharding_prop
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset

type Record = dict[str, Any]

# ---- The job: the script's own, without stored weights, a tokenizer or data


def find_config(flags: Record) -> Path:
    """Return a file of configs/, or else the model's directory. No weights are downloaded."""
    name = flags["model"].lower().removeprefix("meta-llama/")
    bundled_path = Path(__file__).parent / f"configs/{name}.json"
    if bundled_path.exists():
        return bundled_path
    return train_llm.download_model(flags["model"], flags.get("revision"))


def create_random_data(job: train_llm.Job) -> tuple[Any, Any, bool]:
    """Replace split_data: one sequence of random tokens, repeated, and no validation data."""
    seq_len = job.seq_len or 256
    if seq_len > job.max_length:
        raise train_llm.UsageError(f"--seq-len is {seq_len}, above the model's {job.max_length}.")
    job.args = replace(job.args, seq_len=seq_len)
    row = {name: np.full(seq_len, padding) for name, padding in train_llm.COLUMNS.items()}
    row["input_ids"] = np.random.default_rng(0).integers(job.text_config.vocab_size, size=seq_len)
    row["labels"] = row["input_ids"]
    row["position_ids"] = np.arange(seq_len)
    indices: Any = np.zeros(max(job.args.global_batch_size or 0, 1024), int)
    rows: Any = [row]
    return Subset(rows, indices), Subset(rows, indices[:0]), False


def create_job(flags: Record, world: train_llm.World, cleanup: ExitStack) -> train_llm.Job:
    flags = flags | {"out": Path(cleanup.enter_context(tempfile.TemporaryDirectory()))}
    if flags.get("model", "tiny") != "tiny":
        flags["model"] = str(find_config(flags))
    with patch.multiple(
        train_llm,
        load_tokenizer=lambda job: None,
        create_template=lambda job: train_llm.create_meta_model(job.config),
        split_data=create_random_data,
    ):
        return train_llm.Job(flags, world, cleanup)


def limit_micro_batches(job: train_llm.Job, max_count: int) -> None:
    """Shrink the global batch. Without a pipeline, further micro-batches repeat the same work."""
    if getattr(job.args, "pp", 1) == 1:
        dp_size = getattr(job.world, "dp_size", job.world.size)
        size = min(job.args.global_batch_size, max_count * job.args.micro_batch_size * dp_size)
        job.args = replace(job.args, global_batch_size=size)


def fill_with_noise(weights: dict[str, torch.Tensor], sources: Any) -> None:
    for weight in weights.values():
        if isinstance(weight, DTensor):
            weight.to_local().normal_(std=0.02)


def create_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """An optimizer allocates its state in its first step, which would then be atypical."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.grad = None if weight.is_meta else torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()


# ---- The other ranks


def join_fake_cluster(flags: Record, options: argparse.Namespace, cleanup: ExitStack) -> Any:
    """Return the script's World, in which every process group is fake."""
    size = options.nodes * options.gpus_per_node
    os.environ.update(RANK=str(options.rank), WORLD_SIZE=str(size))
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE=str(options.gpus_per_node))
    dist.init_process_group("fake", rank=options.rank, world_size=size, store=FakeStore())
    cleanup.enter_context(patch.object(dist.ProcessGroup, "set_timeout"))  # `fake` has no timeout.
    cleanup.enter_context(patch.object(dist.ProcessGroup, "recv", receive_noise))
    if options.real and torch.__version__ < "2.13":
        cleanup.enter_context(write_reduce_scatter_outputs())

    def gather_objects(value: Any, world: Any) -> list[Any]:
        return [value] * options.gpus_per_node  # So this rank takes its share of the node's cores.

    cleanup.enter_context(patch.object(train_llm, "gather_objects", gather_objects))
    with (
        patch.object(dist, "init_process_group"),
        patch.object(dist, "new_group", return_value=dist.group.WORLD),
    ):
        return train_llm.init_world(train_llm.Settings(**flags))


def receive_noise(group: dist.ProcessGroup, tensors: list[torch.Tensor], *arguments: Any) -> Any:
    """Fill the tensors that a pipeline stage receives. The fake group leaves them uninitialized."""
    for tensor in map(torch.Tensor.detach, tensors):
        if tensor.is_floating_point():
            tensor.normal_()
        else:  # An integer is the other stages' vote that they know their shapes.
            tensor.fill_(1)
    return group.send(tensors, *arguments)


@contextmanager
def write_reduce_scatter_outputs() -> Iterator[None]:
    """Before torch 2.13, the fake group may leave a reduce-scatter's output uninitialized."""

    def return_first_shard(input: torch.Tensor, operation: str, size: int, group: str) -> Any:
        return input.chunk(size)[0].clone()

    def copy_first_shard(output: torch.Tensor, input: torch.Tensor, **options: Any) -> None:
        output.copy_(input[: len(output)])

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("reduce_scatter_tensor", return_first_shard, device)
    with patch.object(dist, "reduce_scatter_tensor", copy_first_shard):
        yield


# ---- Without a GPU


class MemoryTracker(TorchDispatchMode):
    """Counts the bytes of live tensors, as a GPU's allocator would."""

    def __init__(self) -> None:
        super().__init__()
        self.storage_sizes: dict[int, int] = {}
        self.host_storages: set[int] = set()
        self.current_bytes = 0
        self.peak_bytes = 0

    def track_storage(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self.storage_sizes:
            weakref.finalize(storage, self.release_storage, key)
        size = 0 if key in self.host_storages else storage.nbytes()
        self.current_bytes += size - self.storage_sizes.get(key, 0)
        self.storage_sizes[key] = size
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)

    def release_storage(self, key: int) -> None:
        self.current_bytes -= self.storage_sizes.pop(key)
        self.host_storages.discard(key)

    def track_tensor(self, tensor: Any, is_on_host: bool) -> None:
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        if is_on_host:
            self.host_storages.add(id(storage))
        self.track_storage(storage)

    def track_training_state(self, model: Any, optimizer: Any, is_offloaded: bool) -> None:
        state = train_llm.get_training_state(model, optimizer)  # LoRA's omits the frozen weights.
        for tensor in (state | train_llm.get_weights(model)).values():
            self.track_tensor(tensor, is_offloaded)
        for weight in model.parameters():
            if is_offloaded and weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda p: self.track_tensor(p.grad, True))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor then dispatches operations on its local tensors.
        if op is torch.ops.aten._local_scalar_dense.default:  # A fake tensor has no value to read.
            return 1.0 if args[0].is_floating_point() else 1
        result = op(*args, **kwargs or {})
        if op is torch.ops._c10d_functional.wait_tensor.default:
            return args[0]  # The real operator returns its input, and the fake one a copy.
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
                self.track_storage(leaf.untyped_storage())
        return result

    @contextmanager
    def track_allocations(self) -> Iterator[None]:
        original_resize = torch.UntypedStorage.resize_
        original_propagate = ShardingPropagator._propagate_tensor_meta_non_cached

        def resize_storage(storage: torch.UntypedStorage, size: int) -> None:
            original_resize(storage, size)  # This is how FSDP frees gathered weights.
            self.track_storage(storage)

        def propagate_shapes(*arguments: Any) -> Any:
            with _disable_current_modes():  # DTensor infers shapes from tensors of the global size.
                return original_propagate(*arguments)

        with (
            patch.object(torch.UntypedStorage, "resize_", resize_storage),
            patch.object(ShardingPropagator, "_propagate_tensor_meta_non_cached", propagate_shapes),
            self,
        ):
            yield


class BlockingExecutor(ThreadPoolExecutor):
    """Waits for each task, because fake tensors and MemoryTracker are not thread-safe."""

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> Future[Any]:
        future = super().submit(function, *arguments, **options)
        future.result()
        return future


@contextmanager
def enable_dtensor_caches() -> Iterator[None]:
    """DTensor takes fake tensors for a sign of torch.compile, and would then cache nothing."""
    with ExitStack() as stack:
        for module in (_dispatch, _redistribute, _sharding_prop):
            stack.enter_context(patch.object(module, "_are_we_tracing", lambda: False))
        yield


def call_in_mode(
    mode: AbstractContextManager[Any], function: Callable[..., Any], *args: Any
) -> Any:
    with mode:
        return function(*args)


def adapt_flags_to_fake_tensors(flags: Record) -> Record:
    # Context parallelism reads the values of a batch, and a CPU emulates FP8 in fp32.
    if hasattr(train_llm.Settings, "cp") or flags.get("precision") == "fp8":
        raise train_llm.UsageError(
            "fake tensors cannot show this extra's memory. Rehearse it on a GPU or the null GPU."
        )
    return {"precision": "bf16"} | flags | {"compile": False}


# ---- The rehearsal


def run_rehearsal(flags: Record, options: argparse.Namespace, cleanup: ExitStack) -> Record:
    """Run the script's steps as its main() does, and return their memory and time."""
    flags = flags if options.real else adapt_flags_to_fake_tensors(flags)
    world = join_fake_cluster(flags, options, cleanup)
    job = create_job(flags, world, cleanup)
    model = train_llm.build_model(job)
    job.args = train_llm.resolve_speed_defaults(model, job)
    limit_micro_batches(job, options.micro_batches)
    report = {"parameters": model.num_parameters(), "steps": options.steps}
    report |= {"compile": job.args.compile, "micro_batch_size": job.args.micro_batch_size}

    # A device mesh needs real tensors, so only the allocation of the weights runs in this mode.
    mode = nullcontext() if options.real else FakeTensorMode(allow_non_fake_inputs=True)
    replacements: Record = {
        "allocate_shards": partial(call_in_mode, mode, train_llm.allocate_shards),
        "fill_shards": partial(call_in_mode, mode, fill_with_noise),
    }
    is_offloaded = getattr(job.args, "cpu_offload", False)
    if is_offloaded and job.device.type == "cpu":
        replacements["ThreadPoolExecutor"] = BlockingExecutor
    with patch.multiple(train_llm, **replacements):
        model_loss = train_llm.parallelize(model, job)
    cleanup.enter_context(mode)
    if not options.real:
        cleanup.enter_context(enable_dtensor_caches())
    optimizer = train_llm.build_optimizer(model, job.args)
    create_optimizer_state(optimizer)
    tracker = MemoryTracker()
    if job.device.type == "cpu":
        tracker.track_training_state(model, optimizer, is_offloaded)
        cleanup.enter_context(tracker.track_allocations())
    for _ in range(options.steps):
        job.progress.step += 1
        metrics = train_llm.train_step(model_loss, optimizer, job)
    model.state_dict()  # With --cpu-offload, this waits for the last update and raises its errors.

    report["gpu_peak_gb"] = tracker.peak_bytes / 1e9
    if job.device.type == "cuda":
        report["gpu_peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
        report["gpu_reserved_gb"] = torch.cuda.max_memory_reserved() / 1e9
    if options.real:
        step_tokens = job.args.global_batch_size * job.args.seq_len
        report["tokens_per_step_per_gpu"] = step_tokens / world.size
        report["step_s"] = metrics["step_s"]
    return report


def parse_arguments() -> tuple[argparse.Namespace, Record]:
    """Return this program's options, and train_llm.py's flags."""
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        epilog="All other flags are train_llm.py's.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--nodes", type=int, default=8)
    add("--gpus-per-node", type=int, default=8)
    add("--rank", type=int, default=0, help="the rank to run; pipeline stages differ")
    add("--steps", type=int, default=2, help="the first one compiles and allocates")
    add("--micro-batches", type=int, default=2, help="the most to run in a step, without --pp")
    add("--real", action=argparse.BooleanOptionalAction, help="real tensors (default: with a GPU)")
    options, sys.argv[1:] = parser.parse_known_args()
    if min(options.nodes, options.gpus_per_node, options.steps, options.micro_batches) < 1:
        parser.error("--nodes, --gpus-per-node, --steps and --micro-batches must be 1 or more")
    world_size = options.nodes * options.gpus_per_node
    if not 0 <= options.rank < world_size:
        parser.error(f"--rank is {options.rank}, and must be from 0 to {world_size - 1}")
    if options.real is None:
        options.real = torch.cuda.device_count() > 0
    return options, train_llm.parse_flags()


def main() -> None:
    options, flags = parse_arguments()
    if not options.real:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        with ExitStack() as cleanup:
            report = run_rehearsal(flags, options, cleanup)
    except train_llm.UsageError as error:
        sys.exit(f"error: {error}")
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
