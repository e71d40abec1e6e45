"""Train a `transformers` causal language model whose every matrix is split among GPUs.

    torchrun --standalone --nproc-per-node 8 train_llm.py --model MODEL --data input.txt

The same command resumes the run. This file is standalone: copy it and edit it.
"""

from __future__ import annotations

import argparse
import atexit
import faulthandler
import fcntl
import gc
import glob
import inspect
import io
import json
import logging
import math
import os
import pickle
import re
import resource
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import timedelta
from functools import lru_cache, partial, reduce
from importlib import import_module
from itertools import accumulate, batched, chain, groupby, takewhile
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

import datasets
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
import xxhash
from datasets.fingerprint import Hasher
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.elastic.multiprocessing import errors
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.attention.varlen import varlen_attn
from torch.optim import Optimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Dataset, Subset
from tqdm import tqdm
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.integrations.sdpa_attention import sdpa_attention_forward

type Record = dict[str, Any]
type Tensors = dict[str, Tensor]


@errors.record  # Reports a crash, with its host and rank, in torchrun's summary.
def main() -> None:
    with start_job() as job:  # Parses the flags, validates all input and tokenizes the data.
        model = build_model(job)
        args = job.args = resolve_speed_defaults(model, job)
        model_loss = parallelize(model, job)
        optimizer = build_optimizer(model, args)
        extra_state: Tensors = {}  # Tensors that you add here are saved, and restored in place.
        load_checkpoint(model, optimizer, extra_state, job)
        if args.eval_only:
            return print_evaluation(evaluate(model_loss, job), job)
        progress, metrics_logger = job.progress, MetricsLogger(model, job)
        saver = AsyncSaver(job)
        defer_signals(signal.SIGTERM, signal.SIGINT)  # Until now, there was nothing to save.
        while progress.step < args.last_step:
            progress.step += 1
            metrics = train_step(model_loss, optimizer, job)
            if job.eval_rows and is_due(progress.step, args.eval_every, args):
                metrics["eval_loss"] = evaluate(model_loss, job)
            metrics_logger.log_step(metrics)
            stop_signal = get_stop_signal(job.world)
            if stop_signal or is_due(progress.step, args.save_every, args):
                is_last = bool(stop_signal) or progress.step == args.last_step
                saver.save_checkpoint(get_training_state(model, optimizer) | extra_state, is_last)
            saver.check_result(wait=False)
            if stop_signal and progress.step < args.last_step:
                raise StopRequest(stop_signal, progress.step)
        saver.check_result(wait=True)
        export_model(model, job)


def is_due(step: int, interval: int, args: Settings) -> bool:
    return step == args.last_step or (interval > 0 and step % interval == 0)


# ---- A step depends only on the weights, the optimizer state, the seed and the step number


def train_step(model_loss: Any, optimizer: Optimizer, job: Job) -> Record:
    args, step, start_time = job.args, job.progress.step, time.perf_counter()
    if step in args.skip_steps:
        return {"loss": None, "grad_norm": None, "lr": None, "step_s": None}
    # Small gradients underflow in fp16, so there the loss is scaled up before the backward pass.
    scale = job.progress.loss_scale if args.precision == "fp16" else 1.0
    mean_loss = forward_backward(model_loss, scale, job) / scale
    gradient_norm = compute_gradient_norm(model_loss, job) / scale
    overflow = scale > 1 and not math.isfinite(gradient_norm)  # Skip the update, lower the scale.
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("peak_lr", group["lr"]) * lr_schedule(step, args)
    clip_factor = ((args.max_grad_norm or math.inf) / gradient_norm).clamp(max=1)
    update_weights(model_loss, optimizer, None if overflow else clip_factor / scale)

    # Reading a tensor waits for the GPU, so it comes after all of the step's work is queued.
    loss, norm = torch.stack([mean_loss, gradient_norm]).tolist()
    if not math.isfinite(loss) or not (math.isfinite(norm) or overflow):
        raise describe_divergence(f"loss {loss} and gradient norm {norm}", job)  # Nothing is saved.
    metrics = {"loss": loss, "grad_norm": norm, "lr": optimizer.param_groups[0]["lr"]}
    if args.precision == "fp16":
        metrics["loss_scale"] = scale
        job.progress.update_loss_scale(overflow)
    return metrics | {"step_s": time.perf_counter() - start_time}


def forward_backward(model_loss: Any, scale: float, job: Job) -> Tensor:
    """Accumulate the gradients of the step's micro-batches, and return the step's mean loss."""
    world = job.world
    batches = list(iterate_micro_batches(sample_rows(job), job))
    # Divide by the target count of the whole step. A mean for each micro-batch would overweight
    # those with few targets, and --micro-batch-size would then change the run.
    target_count = sum(len(batch["targets"]) for batch in batches)
    target_count = reduce_integer(target_count, world) * world.dp_size // world.size
    # The gradients get averaged over the ranks. We need their sum, so we multiply by the count.
    loss_weight = scale / max(target_count, 1) * world.dp_size
    step_seed = derive_seed(job.args.seed, job.progress.step)
    if isinstance(model_loss, Pipeline):
        total_loss = model_loss(batches, loss_weight, derive_seed(step_seed, world.rank))
        dist.all_reduce(total_loss)
        return total_loss / world.dp_size / job.args.tp
    total_loss = torch.zeros((), device=job.device)
    for index, batch in enumerate(batches):
        global_index = index * world.dp_size + world.dp_rank
        # Each rank of a TP group has other heads, so it needs other dropout masks.
        seed_offset = world.rank % job.args.tp if job.args.semantics >= 3 else 0
        torch.manual_seed(derive_seed(step_seed, global_index) + seed_offset)
        model_loss.model.set_requires_all_reduce(batch is batches[-1])  # Replicas sync once a step.
        loss = model_loss(batch) * loss_weight
        loss.backward()
        total_loss += loss.detach()
    dist.all_reduce(total_loss)
    return total_loss / world.dp_size / job.args.tp  # The ranks of a TP group have the same loss.


def compute_gradient_norm(model_loss: Any, job: Job) -> Tensor:
    weights = [p for p in model_loss.parameters() if p.grad is not None]
    if isinstance(model_loss, Pipeline) and model_loss.is_last:  # Count a tied weight once.
        weights = [p for p in weights if p is not model_loss.tied_weight]
    squared_norm = sum_squares([p.grad.to_local() for p in weights], job)  # Of this rank's shards.
    if job.world.rank % job.args.tp:  # A TP group's first rank counts the weights that all hold.
        copies = [p.grad.to_local() for p in weights if p.placements[-1].is_replicate()]
        squared_norm -= sum_squares(copies, job)
    dist.all_reduce(squared_norm)
    return (squared_norm / job.args.replicas).sqrt().float()  # Each replica added the same sum.


def sum_squares(tensors: list[Tensor], job: Job) -> Tensor:
    # The CPU kernel loses precision on a large matrix, so there the norm is taken row by row.
    parts = [t.norm(dim=-1).double() if t.is_cpu else t for t in tensors]
    return nn.utils.get_total_norm(parts).to(job.device, torch.float64) ** 2


def update_weights(model_loss: Any, optimizer: Optimizer, factor: Tensor | None) -> None:
    """Apply the gradients times `factor`, which clips and unscales them. None discards them."""
    if factor is not None:
        gradients = [p.grad.to_local() for p in model_loss.parameters() if p.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, factor.to(gradients[0].device))
        optimizer.step()
    model_loss.zero_grad()


def lr_schedule(step: int, args: Settings) -> float:
    """Return the fraction of the peak learning rate: linear warm-up, then cosine decay to 0.1."""
    if step <= args.warmup_steps:
        return step / args.warmup_steps
    fraction = (step - 1 - args.warmup_steps) / max(args.max_steps - 1 - args.warmup_steps, 1)
    return 0.55 + 0.45 * math.cos(math.pi * fraction)


def choose_learning_rate(hidden_size: int, args: Settings) -> float:
    """Return the default --lr. Wider models need a lower one, and fine-tuning a tenth of that."""
    return min(0.5 / hidden_size, 3e-3) / (1 if args.from_scratch else 10)


def build_optimizer(model: PreTrainedModel, args: Settings) -> Optimizer:
    """Return any torch.optim optimizer. The schedule scales each group's own learning rate."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    matrices = find_matrices(model, args)  # Norm weights and biases get no weight decay.
    groups = [
        {"params": [p for p in trainable if p in matrices], "weight_decay": args.weight_decay},
        {"params": [p for p in trainable if p not in matrices], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=args.lr, betas=(0.9, 0.95), eps=1e-8, fused=True)


@torch.no_grad()
def evaluate(model_loss: Any, job: Job) -> float | None:
    model_loss.eval()
    total_loss, target_count = torch.zeros((), dtype=torch.float64, device=job.device), 0
    is_pipeline = isinstance(model_loss, Pipeline)
    batch_count = model_loss.batch_count if is_pipeline else 1
    for batches in batched(iterate_micro_batches(job.eval_rows, job), batch_count):
        total_loss += model_loss(list(batches) if is_pipeline else batches[0])
        target_count += sum(len(batch["targets"]) for batch in batches)
    model_loss.train()
    dist.all_reduce(total_loss)
    target_count = reduce_integer(target_count, job.world) // job.args.pp
    if not math.isfinite(loss := total_loss.item()):
        raise describe_divergence(f"validation loss {loss}", job)
    return loss / target_count if target_count else None


# ---- Batches

IGNORE_INDEX = -100  # The label of a token that is not a target.
# Each column, with its padding value and so its dtype. Yours may have a value per row or per token.
COLUMNS: Record = {"input_ids": 0, "labels": IGNORE_INDEX, "position_ids": 0}


def load_rows(split: str, job: Job) -> Any:
    """Return any map-style dataset of dicts of COLUMNS. The "validation" split may be empty."""
    return read_data(split, job)


def sample_rows(job: Job) -> Subset[Record]:
    """Return the step's slice of an endless series of shuffled epochs. A resume replays nothing."""
    indices, step, size = [], job.progress.step, job.args.global_batch_size
    for sample_index in range((step - 1) * size, step * size):
        epoch, offset = divmod(sample_index, job.epoch_length)
        indices.append(get_permutation(len(job.train_rows), job.args.seed, epoch)[offset])
    return Subset(job.train_rows, indices)


def iterate_micro_batches(rows: Subset[Record], job: Job) -> Iterator[Record]:
    size = job.args.micro_batch_size
    # The ranks take micro-batches in turn. All get equally many, so the last ones may be empty.
    for round_start in range(0, len(rows), size * job.world.dp_size):
        start = round_start + size * job.world.dp_rank
        indices = range(len(rows))[start : start + size]
        yield collate([rows[index] for index in indices], (size, job.args.seq_len), job)


def collate(rows: list[Record], shape: tuple[int, int], job: Job) -> Record:
    """Pad the sequences to one shape, so that compiled code is reused, and find their targets."""
    arrays: Record = {name: np.full(shape, padding) for name, padding in COLUMNS.items()}
    arrays["position_ids"][:] = np.arange(shape[1]) % job.rope_limit
    for index, row in enumerate(rows):
        for name, values in convert_record(row).items():
            np.copyto(arrays[name][index, : len(values)], values)
    # A position predicts the next token, unless that token is ignored or starts another example.
    labels = arrays["labels"][:, 1:]
    has_target = (labels != IGNORE_INDEX) & (np.diff(arrays["position_ids"]) == 1)
    arrays["targets"] = labels[has_target]
    arrays["logit_indices"] = np.ravel_multi_index(has_target.nonzero(), shape)
    return move_to_device(arrays, job)


# ---- The model and its loss


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed loss. The logits have the shape [target_count, vocab_size]."""
    return F.cross_entropy(logits.float(), targets, reduction="sum")


class ModelLoss(nn.Module):
    """Maps a batch to the summed loss of its targets, with an unmodified `transformers` model."""

    def __init__(self, model: PreTrainedModel, job: Job) -> None:
        super().__init__()
        self.model, self.job = model, job
        # Compiled, the loss does not materialize its fp32 copy of the logits.
        self.compiled_loss = torch.compile(token_loss, dynamic=True, disable=not job.args.compile)

    def run_model(self, batch: Record) -> Tensor:
        inputs = {name: batch[name] for name in ("input_ids", "position_ids")}
        # Without a mask or a cache, transformers separates packed examples by their position_ids.
        if self.model.config._attn_implementation == "packed":  # Our attention does that faster.
            inputs["attention_mask"] = batch["attention_mask"]
        dtype = self.job.args.dtype
        # Autocast multiplies in 16 bits, while the weights stay in fp32.
        with torch.autocast(self.job.device.type, dtype, enabled=dtype != torch.float32):
            return self.model(**inputs, use_cache=False).logits

    def compute_loss(self, logits: Tensor, batch: Record, chunk: slice) -> Tensor:
        """Return the loss of one chunk of the batch's targets."""
        targets = batch["targets"][chunk]
        torch._dynamo.mark_static(logits, 1)  # Only the number of targets varies.
        # torch would compile the loss again for a target count of 0, and again for 1.
        loss_function: Any = self.compiled_loss if len(targets) > 1 else token_loss
        if isinstance(logits, DTensor):  # Each rank has the logits of a slice of the vocabulary.
            targets = DTensor.from_local(targets, logits.device_mesh)
            return loss_function(logits, targets).full_tensor()
        return loss_function(logits, targets)

    def forward(self, batch: Record) -> Tensor:
        # Logits are large, so the LM head gets only the positions that have a target.
        return apply_head_in_chunks(self.model.get_output_embeddings(), batch, self)


def build_model(job: Job) -> PreTrainedModel:
    """Return the model in fp32, since small updates round to zero in 16-bit weights."""
    reject_unbalanced_experts(job)
    # The weights are on the meta device: they have shapes, but no storage and no values yet.
    # To give one your own values, replace it with a real nn.Parameter.
    model = create_meta_model(job.config)
    model.tie_weights()
    return model


def parallelize(model: PreTrainedModel, job: Job) -> Any:
    """Shard and load the model, and return the module that maps a batch to its loss."""
    for block in get_blocks(model):
        if job.args.compile:  # The blocks share one compiled graph, so training starts sooner.
            block.forward = torch.compile(block.forward, dynamic=False)
        if job.args.recompute:  # This must wrap the compiled block, or nothing would be compiled.
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    overrides = {name: p.data for name, p in model.named_parameters() if not p.is_meta}
    if job.args.tp > 1:  # From here on, cross_entropy accepts logits that are split among ranks.
        job.cleanup.enter_context(styles.loss_parallel())
    model_loss: Any = ModelLoss(model, job)
    if job.args.pp > 1:
        model_loss = Pipeline(model, build_mesh(job), job)
    else:
        shard_model(model, model, build_mesh(job), job)
        allocate_shards(model, job)
    # Each rank copies its own slice of each weight. A stored weight is memory-mapped, not read.
    fill_shards(get_weights(model), chain(overrides.items(), iterate_source_weights(model, job)))
    return model_loss.train()


def build_mesh(job: Job) -> DeviceMesh:
    """Arrange the ranks as a grid. The last axis varies fastest, so it stays within a node."""
    axes = {"pp": job.args.pp, "replica": job.args.replicas}
    axes["shard"] = job.world.dp_size // job.args.replicas
    axes["tp"] = job.args.tp
    mesh = init_device_mesh(job.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=job.args.timeout))
    return mesh


def shard_model(root: nn.Module, model: PreTrainedModel, mesh: DeviceMesh, job: Job) -> None:
    """Each fully_shard call makes one group of weights, all-gathered while its module runs."""
    if job.args.tp > 1:  # This comes first, so that FSDP then shards each rank's slice.
        apply_tensor_parallelism(model, mesh["tp"])
    weights = [weight for block in get_blocks(model) for weight in block.parameters()]
    if len(set(weights)) < len(weights):
        raise UsageError("FSDP cannot shard blocks that share weights. Use chapter 02.")
    # Weights are all-gathered in 16 bits, but gradients are reduced in 32.
    precision = MixedPrecisionPolicy(job.args.dtype, torch.float32, cast_forward_inputs=False)
    mesh = mesh["replica", "shard"] if job.args.replicas > 1 else mesh["shard"]
    options: Record = {"mesh": mesh, "mp_policy": precision}
    if job.args.pp > 1:  # Gather a stage once a step, not for each of its many micro-batches.
        options["reshard_after_forward"] = False
    for block in get_blocks(model):
        fully_shard(block, **options)
    if job.args.pp == 1 and not model.all_tied_weights_keys:  # Tied weights must be in one group.
        fully_shard(model.get_input_embeddings(), **options)
    fully_shard(root, **options)  # The root takes the remaining weights.
    # The root's weights stay gathered for the backward pass, but under no_grad there is none.
    root.register_forward_hook(lambda m, *_: None if torch.is_grad_enabled() else m.reshard())


def allocate_shards(module: nn.Module, job: Job) -> None:
    """to_empty also discards the buffers, such as RoPE's frequencies, so we restore them."""
    buffers = dict(module.named_buffers(remove_duplicate=False))
    module.to_empty(device=job.device)
    for name, values in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, values.to(job.device))


# ---- Tensor parallelism


def apply_tensor_parallelism(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    frozen_names = [name for name, p in model.named_parameters() if not p.requires_grad]
    for block in get_blocks(model):
        styles.parallelize_module(block, mesh, plan_matrices(model) | plan_sequence_parallelism())
    split_sequence(model, mesh)
    split_vocabulary(model, mesh)
    for name in frozen_names:  # Each style has replaced its weights with new, trainable ones.
        model.get_parameter(name).requires_grad_(False)


def plan_matrices(model: PreTrainedModel) -> Record:
    """Split attention by heads and the MLP by intermediate size, as the model's config says."""
    styles_by_name = {
        "colwise": styles.ColwiseParallel(),
        "rowwise": styles.RowwiseParallel(output_layouts=Shard(1)),  # Ends in a reduce-scatter.
        # Qwen3 has a norm for each head. There, the axis that is split is that of the heads.
        "replicated_with_grad_allreduce": styles.SequenceParallel(
            sequence_dim=2, use_local_output=True
        ),
    }
    return {
        path.removeprefix("layers.*."): styles_by_name[name]
        for path, name in model.config.base_model_tp_plan.items()
        if path.startswith("layers.")
    }


def plan_sequence_parallelism() -> Record:
    """A rank normalizes only its own positions, which attention and the MLP then all-gather."""
    return {
        "*layernorm": styles.SequenceParallel(),
        "mlp": styles.PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "self_attn": styles.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": Shard(1)},
            desired_input_kwarg_layouts={"hidden_states": Replicate()},
        ),
    }


def split_sequence(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Split the positions before the first block, and gather them after the final norm."""
    # transformers sizes its masks by the embedding's output, which must therefore be whole.
    split_input = styles.PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
    )
    styles.parallelize_module(get_blocks(model)[0], mesh, split_input)
    styles.parallelize_module(model.model.norm, mesh, styles.SequenceParallel())
    model.model.norm.register_forward_hook(lambda module, inputs, output: output.full_tensor())


def split_vocabulary(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    """Split the embedding and the LM head by token id. A pipeline stage may lack either."""
    embedding, head = model.model.embed_tokens, model.lm_head
    if has_embedding := not isinstance(embedding, PassThrough):
        styles.parallelize_module(
            embedding, mesh, styles.RowwiseParallel(input_layouts=Replicate())
        )
        # FSDP warns about a module that returns a view, so we return a copy.
        embedding.register_forward_hook(lambda module, inputs, output: output.clone())
    if has_head := not isinstance(head, PassThrough):  # The logits stay split.
        styles.parallelize_module(head, mesh, styles.ColwiseParallel(use_local_output=False))
    if has_embedding and has_head:
        model.tie_weights()  # Both have new weights.


# ---- The pipeline

SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}


def split_blocks(model: PreTrainedModel, stage_count: int) -> list[range]:
    """Return each stage's blocks: at least one, and fewer beside the embedding and the LM head."""
    blocks = get_blocks(model)
    head_cost = model.lm_head.weight.numel() / sum(p.numel() for p in blocks[0].parameters())
    # Cost is measured in blocks. The embedding is as large as the head, but is only a lookup.
    extra_costs = [min(head_cost, 1), *[0] * (stage_count - 2), head_cost]
    counts = [1] * stage_count
    for _ in blocks[stage_count:]:
        counts[min(range(stage_count), key=lambda stage: counts[stage] + extra_costs[stage])] += 1
    return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]


class PassThrough(nn.Module):
    """Replaces a module of another stage, so that all weights keep their names."""

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        return hidden_states


def extract_stage(model: PreTrainedModel, block_indices: range) -> PreTrainedModel:
    """Return a model that shares one stage's modules with `model`, and skips all others."""
    stage, body = copy(model), copy(model.model)
    stage._modules = dict(stage._modules, model=body)
    body._modules = dict(body._modules)
    blocks = [block if i in block_indices else PassThrough() for i, block in enumerate(body.layers)]
    body.layers = nn.ModuleList(blocks)
    if block_indices.start > 0:
        body.embed_tokens = PassThrough()  # Hidden states can then come in as input_ids.
    if block_indices.stop < len(blocks):
        body.norm, stage.lm_head = PassThrough(), PassThrough()
    return stage


class Stage(ModelLoss):
    """Maps token ids or the previous stage's hidden states to hidden states or the loss."""

    # A schedule passes on only that one tensor. Each batch, loss weight and seed come from here.
    queue: Iterator[tuple[Record, float, int]]

    def forward(self, stage_input: Tensor) -> Tensor:  # type: ignore[override]
        batch, loss_weight, seed = next(self.queue)  # Every schedule runs forward passes in order.
        batch = batch | {"input_ids": stage_input}
        torch.manual_seed(seed)
        if not isinstance(self.model.lm_head, PassThrough):
            return super().forward(batch) * loss_weight
        # A schedule detaches the output in place, which a view forbids. It also runs backward
        # through every stage, even one whose weights are all frozen.
        return self.run_model(batch).clone().requires_grad_()


class Pipeline(nn.Module):
    """This rank's stages, and the schedule that runs micro-batches through all stages."""

    def __init__(self, model: PreTrainedModel, mesh: DeviceMesh, job: Job) -> None:
        super().__init__()
        args, self.group = job.args, mesh.get_group("pp")
        self.is_first, self.is_last = self.group.rank() == 0, self.group.rank() == args.pp - 1
        self.batch_count = get_rank_batch_size(job) // args.micro_batch_size
        self.empty_batch = collate([], (args.micro_batch_size, args.seq_len), job)
        block_ranges = split_blocks(model, args.stage_count)[self.group.rank() :: args.pp]
        self.stages: Any = nn.ModuleList(Stage(extract_stage(model, r), job) for r in block_ranges)
        for stage in self.stages:
            shard_model(stage, stage.model, mesh, job)
        allocate_shards(self, job)
        self.tied_weight = self.tie_across_stages(model)
        # NCCL needs all of a group's ranks in its first call, which a send would not have.
        dist.all_reduce(torch.zeros(1, device=job.device), group=self.group)
        self.schedule = self.build_schedule(model.config.hidden_size, job)

    def build_schedule(self, hidden_size: int, job: Job) -> Any:
        # Given examples of what crosses between the stages, the schedule needs no trial run.
        args, ids = job.args, self.empty_batch["input_ids"]
        hidden = torch.empty(*ids.shape, hidden_size, dtype=args.dtype, device="meta")
        loss = torch.zeros((), requires_grad=True)
        examples = [ids, *[hidden.requires_grad_()] * (args.stage_count - 1), loss]
        stages: Any = []
        for local_index, module in enumerate(self.stages):
            index = local_index * args.pp + self.group.rank()
            options: Record = {"input_args": examples[index], "output_args": examples[index + 1]}
            options |= {"device": job.device, "group": self.group}
            stages.append(pipelining.PipelineStage(module, index, args.stage_count, **options))
        return SCHEDULES[args.schedule](
            stages[0] if args.schedule in ("gpipe", "1f1b") else stages,
            self.batch_count,
            loss_fn=lambda loss, target: loss,  # The last stage has computed it already.
            scale_grads=False,  # Each micro-batch is already weighted by its targets.
        )

    def forward(self, batches: list[Record], loss_weight: float = 1.0, seed: int = 0) -> Tensor:
        """Run forward, and in training backward. The last rank returns the loss, the others 0."""
        batches = batches + [self.empty_batch] * (self.batch_count - len(batches))
        for local_index, stage in enumerate(self.stages):
            seeds = [derive_seed(seed, local_index, index) for index in range(len(batches))]
            stage.queue = zip(batches, [loss_weight] * len(batches), seeds, strict=True)
        inputs = [torch.cat([batch["input_ids"] for batch in batches])] if self.is_first else []
        losses: list[Tensor] = []
        run_schedule = self.schedule.step if self.training else self.schedule.eval
        run_schedule(*inputs, target=torch.zeros(len(batches)), losses=losses, return_outputs=False)
        for module in self.modules():  # Without a backward pass, the weights would stay gathered.
            if isinstance(module, FSDPModule):
                module.reshard()
        if self.tied_weight is not None and self.tied_weight.grad is not None:
            self.add_tied_gradients(self.tied_weight.grad.to_local())
        zero = torch.zeros((), device=self.empty_batch["input_ids"].device)
        return sum((loss.detach() for loss in losses), zero)

    def tie_across_stages(self, model: PreTrainedModel) -> Any:
        """Return this rank's copy of a tied weight, which the first and last rank both hold."""
        is_tied = bool(model.all_tied_weights_keys)
        if is_tied and self.is_last:  # Under the embedding's name, both load and save as one.
            model.get_input_embeddings().weight = model.lm_head.weight
        model.tie_weights()
        return model.lm_head.weight if is_tied and (self.is_first or self.is_last) else None

    def add_tied_gradients(self, gradient: Tensor) -> None:
        peer_gradient = torch.empty_like(gradient)
        peer_rank = self.group.size() - 1 - self.group.rank()
        send = dist.P2POp(dist.isend, gradient, group=self.group, group_peer=peer_rank)
        receive = dist.P2POp(dist.irecv, peer_gradient, group=self.group, group_peer=peer_rank)
        for request in dist.batch_isend_irecv([send, receive]):
            request.wait()
        gradient += peer_gradient


# ---- Checkpoints


@dataclass
class Progress:
    """The scalar state of a run. Each field is saved in the checkpoint's run.json."""

    step: int = 0
    loss_scale: float = 2.0**16
    steps_since_overflow: int = 0

    def update_loss_scale(self, overflow: bool) -> None:
        self.steps_since_overflow = 0 if overflow else self.steps_since_overflow + 1
        if self.steps_since_overflow % 2000 == 0:
            self.loss_scale *= 0.5 if overflow else 2


def get_training_state(model: PreTrainedModel, optimizer: Optimizer) -> Record:
    """Return the live tensors under the model's own names, so that any chapter can load them."""
    state = {f"model.{name}": tensor for name, tensor in get_weights(model).items()}
    for name, weight in model.named_parameters():
        for key, value in optimizer.state.get(weight, {}).items():
            state[f"optimizer.{name}.{key}"] = value
    return state


class AsyncSaver:
    """Copies the state to host memory, and writes that copy while training continues."""

    def __init__(self, job: Job) -> None:
        self.job = job
        # Collectives are matched by their order, so the writer thread needs its own process group.
        self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=job.args.timeout))
        self.stager = DefaultStager(StagingOptions(job.device.type == "cuda", False, False, False))
        self.pending_save: Any = None
        job.cleanup.callback(lambda: self.pending_save and self.pending_save.exception())

    def save_checkpoint(self, state: Record, is_last: bool) -> None:
        self.check_result(wait=True)  # The previous save still reads the host's copy.
        options: Record = {"storage_writer": AtomicWriter(self.job), "process_group": self.group}
        with translate_errors(f"cannot save step {self.job.progress.step}", DISK_REMEDY):
            if is_last:  # There is no training to overlap with, so a copy would only cost memory.
                dcp.save(state, **options)
            else:
                self.pending_save = dcp.async_save(state, async_stager=self.stager, **options)

    def check_result(self, wait: bool) -> None:
        """Stop all ranks if the writer thread has failed on any of them."""
        is_due = self.pending_save and (wait or self.pending_save.done())
        with run_collectively(self.job.world), translate_errors("cannot save", DISK_REMEDY):
            if is_due:
                self.pending_save.result()


def load_checkpoint(model: Any, optimizer: Optimizer, extra_state: Tensors, job: Job) -> None:
    if job.checkpoint:
        # DCP loads in place, and an optimizer allocates its state only in its first step.
        allocate_optimizer_state(model, optimizer, job)
        state = get_training_state(model, optimizer) | extra_state
        read_checkpoint(state, job)
        for name, weight in model.named_parameters():  # Python numbers cannot load in place.
            for key in optimizer.state.get(weight, {}):
                optimizer.state[weight][key] = state[f"optimizer.{name}.{key}"]


# ---- Signals: a scheduler warns a job before it kills it

received_signals: set[int] = set()


def defer_signals(*numbers: int) -> None:
    """Only record these signals, because the current step must finish before it can be saved."""
    for number in numbers:
        signal.signal(number, record_signal)
    # Child processes, such as the compiler's, inherit this mask, and so survive the signals too.
    signal.pthread_sigmask(signal.SIG_BLOCK, set(numbers) - {signal.SIGINT})


def record_signal(number: int, frame: object) -> None:
    received_signals.add(number)
    # A scheduler may repeat its warning, but a second Ctrl-C exits at once.
    signal.signal(number, signal.SIG_DFL if number == signal.SIGINT else signal.SIG_IGN)


def get_stop_signal(world: World) -> int:
    """Return the signal that any rank has received, or 0. All must stop after the same step."""
    number = max(signal.sigpending() | received_signals, default=0)
    return reduce_integer(number, world, dist.ReduceOp.MAX)


# ---- Ranks


@dataclass
class World:
    device: torch.device
    rank: int  # The index of this process.
    size: int  # The number of processes, known as the world size.
    cpu_group: Any  # A process group whose collectives never wait for a GPU.
    local_rank: int  # The index of this process on its own node.
    dp_rank: int  # Like rank and size, but ranks that read the same sequences count as one.
    dp_size: int

    @property
    def name(self) -> str:
        return f"rank {self.rank} on {socket.gethostname()} (pid {os.getpid()})"


def init_world(args: Settings) -> World:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])  # torchrun sets these.
    local_rank = int(os.environ["LOCAL_RANK"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.device_count():
        device, backend = torch.device("cuda", local_rank), "nccl"
        torch.cuda.set_device(device)
    os.environ.setdefault("TORCH_FR_DUMP_TEMP_FILE", f"{args.out}/stuck/nccl-trace-")
    dist.init_process_group(backend, timeout=timedelta(seconds=args.timeout))
    defer_signals(signal.SIGUSR1)
    # The other ranks wait on this group while rank 0 downloads and tokenizes, which may be slow.
    cpu_group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    dp_size = max(size // max(args.pp * args.tp, 1), 1)
    dp_rank = rank // max(args.tp, 1) % dp_size
    return World(device, rank, size, cpu_group, local_rank, dp_rank, dp_size)


def reduce_integer(value: int, world: World, operation: Any = dist.ReduceOp.SUM) -> int:
    result = torch.tensor(value)
    dist.all_reduce(result, operation, group=world.cpu_group)
    return int(result)


# ---- Flags


def flag(default: Any, help: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": help, **options})


@dataclass(frozen=True)
class RunSettings:
    """Each field is a flag that a resumed run keeps. A resume may not change a `fixed` one."""

    model: str = flag("tiny", "Hub id or directory; tiny is a small built-in Llama")
    revision: str | None = flag(None, "a Hub model's branch or commit (default: main)", fixed=True)
    from_scratch: bool = flag(False, "use the model's config, not its weights")
    tokenizer: str | None = flag(None, "Hub id or directory (default: the data's or the model's)")
    data: Sequence[str] = flag((), "files, globs, prepared directories or Hub datasets")
    data_config: str | None = flag(None, "subset of a Hub dataset")
    text_column: str = flag("text", "column to read")
    special_tokens: bool = flag(False, "parse a literal </s> in text as that control token")
    eval_data: Sequence[str] = flag((), "validation data (default: sequences of --data)")
    eval_fraction: float | None = flag(None, "default: 0.02, up to 512 sequences", limit=1)
    seq_len: int = flag(None, "default: 256, or tokenized data's", minimum=2, fixed=True)
    global_batch_size: int = flag(None, "sequences a step (default: 16)", minimum=1, fixed=True)
    max_steps: int = flag(None, "length of the schedule (default: from --epochs)", minimum=1)
    epochs: float = flag(None, "passes over the data (default: 1, or up to 3)", minimum=1e-9)
    skip_steps: Sequence[int] = flag((), "steps whose batches are not trained on")
    lr: float = flag(None, "peak learning rate (default: from the hidden size)")
    warmup_steps: int = flag(None, "default: a twentieth of the schedule, up to 2000")
    weight_decay: float = flag(0.1, "applies to matrices only")
    max_grad_norm: float = flag(1.0, "0 disables clipping")
    seed: int = flag(0, "for weights, shuffling and dropout", fixed=True)
    precision: str = flag(None, "default: the fastest here", choices=["bf16", "fp16", "fp32"])
    eval_every: int = flag(100, "steps; 0 for only at the end")
    save_every: int = flag(500, "steps; 0 for only at the end")
    keep: int = flag(2, "checkpoints to keep", minimum=1)
    data_revisions: Record = field(default_factory=dict)  # The commit of each Hub dataset.
    semantics: int = 3  # The checkpoint format that the run began with, whose rules it keeps.


@dataclass(frozen=True)
class Settings(RunSettings):
    """These flags apply to one launch. They change how the run is computed, not its result."""

    out: Path = flag(Path("runs", Path(__file__).resolve().parent.name), "run directory")
    stop_at_step: int | None = flag(None, "save, export and stop at this step", minimum=1)
    eval_only: bool = flag(False, "print the validation loss, and write nothing")
    micro_batch_size: int = flag(None, "sequences a forward pass (default: by memory)", minimum=1)
    compile: bool = flag(None, "default: on a GPU, if the run is long enough to gain from it")
    log_with: str | None = flag(None, "also send the metrics to", choices=["tensorboard", "wandb"])
    profile: bool = flag(False, "write a profiler trace of steps 3 to 5")
    timeout: int = flag(600, "seconds until a stuck step fails", minimum=1)
    replicas: int = flag(1, "copies of the sharded model (HSDP)", minimum=1)
    recompute: bool = flag(False, "activation checkpointing: keep only each block's input")
    pp: int = flag(1, "ranks in a pipeline", minimum=1)
    schedule: str = flag("1f1b", "the pipeline schedule", choices=SCHEDULES)
    tp: int = flag(1, "ranks that split each matrix", minimum=1)

    @property
    def dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float}[self.precision]

    @property
    def last_step(self) -> int:
        return min(self.max_steps, self.stop_at_step or self.max_steps)

    @property
    def stage_count(self) -> int:
        return self.pp * (2 if self.schedule == "interleaved" else 1)


def check_settings(job: Job) -> None:
    """Raise a UsageError for input that your edit cannot take. This runs before tokenization."""


# ==== Utilities: the lesson ends here. The rest validates input, reads and writes files, and logs.

logger = logging.getLogger("train_llm")
DISK_REMEDY = "Check the free disk space, and run the same command again."
CORRUPTION_REMEDY = "Move it away to resume from the previous checkpoint."
# These families are an embedding, blocks, a norm and an LM head, with no operations in between.
PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class UsageError(SystemExit):
    """An error that the user can fix. It prints one line, without a traceback."""


class StopRequest(SystemExit):
    """A signal has stopped the run. The arguments are its number and the step that was saved."""


@contextmanager
def translate_errors(problem: str, remedy: str) -> Iterator[None]:
    """Convert the exception of a library call on the user's input or disk to a UsageError."""
    try:
        yield
    except (Exception, dcp.CheckpointException) as error:
        failures = [cause for cause, _ in getattr(error, "failures", {}).values()]  # DCP's, by rank
        cause = failures[0] if failures else error.__cause__ or error
        raise UsageError(f"{problem} ({' '.join(str(cause).split())[:300]}). {remedy}") from error


def describe_divergence(values: str, job: Job) -> UsageError:
    step, rows = job.progress.step, np.sort(job.train_rows.indices[sample_rows(job).indices])
    remedy = f"Lower --lr, or add --skip-steps {step}" if step > 1 else "Check --model's weights"
    remedy += ", or avoid fp16" * (job.args.precision == "fp16")
    return UsageError(f"step {step} has {values}. {remedy}. Its sequences are {rows.tolist()}.")


def derive_seed(*parts: object) -> int:
    return xxhash.xxh64_intdigest(repr(parts).encode()) % 2**32


@lru_cache(maxsize=2)
def get_permutation(row_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState(derive_seed(seed, "epoch", epoch)).permutation(row_count)


def read_json(path: Path) -> Record:
    return json.loads(path.read_bytes()) if path.exists() else {}


def write_json(path: Path, content: Record) -> None:
    if content != read_json(path):  # Otherwise the file stays as it is, byte for byte.
        path.write_text(json.dumps(content, indent=2, default=str))


# ---- Setup


class Job:
    """The validated input of a run. Creating it modifies no output of an earlier launch."""

    identity: Record  # The content hashes of the model and the data, which a resume must match.
    can_pack: bool  # Whether the model keeps packed examples apart.
    rope_limit: int  # Above this length, LongRoPE changes the frequencies of a whole forward pass.

    def __init__(self, flags: Record, world: World, cleanup: ExitStack) -> None:
        self.flags, self.cleanup = flags, cleanup  # `cleanup` closes when the job ends.
        self.world, self.device = world, world.device
        self.checkpoint, self.record = read_last_checkpoint(flags.get("out", Settings.out))
        with translate_errors(f"{self.checkpoint} is from an edited script", "Change --out."):
            self.progress = Progress(**self.record["progress"])
        self.args = args = merge_settings(flags, self.record["settings"])
        self.model_directory = download_model(args.model, args.revision, not args.from_scratch)
        if args.model != "tiny" and not os.path.exists(args.model):
            self.args = replace(args, revision=self.model_directory.name)  # Pins the commit.
        self.config = load_config(self)
        self.text_config = self.config.get_text_config()
        self.max_length = max(getattr(self.text_config, "max_position_embeddings", 0), 0) or 2**62
        self.manifests = {name: read_manifest(name) for name in (*args.data, *args.eval_data)}
        prepared_length = max([0, *(m.get("seq_len", 0) for m in self.manifests.values())])
        self.seq_len = args.seq_len or prepared_length  # It is 0 until the data decides it.
        self.text_length = self.seq_len or min(256, self.max_length)
        check_layout(self)
        self.tokenizer = load_tokenizer(self)
        self.template = create_template(self)  # The source model, on the meta device.
        check_settings(self)
        self.train_rows, self.eval_rows, self.is_packed = split_data(self)
        self.args = resolve_defaults(self)
        self.epoch_length = len(self.train_rows)
        if args.semantics == 1:  # Such a run drops the rows that do not fill the last batch.
            self.epoch_length -= self.epoch_length % args.global_batch_size
        self.changes = check_resume(self)


@contextmanager
def start_job() -> Iterator[Job]:
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    flags = parse_flags()
    args = Settings(**flags)
    if "RANK" not in os.environ:
        sys.exit("error: RANK is not set. Start this script with torchrun or launch.sh.")
    world = init_world(args)
    if world.rank > 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    with ExitStack() as cleanup:
        gc.freeze()  # Otherwise each full garbage collection walks all that the imports created.
        cleanup.callback(gc.unfreeze)
        cleanup.push(partial(finish_job, args.out, world))
        with run_collectively(world):
            if world.rank == 0 and not args.eval_only:
                lock_run_directory(args.out)
        job: Any = None
        # Rank 0 fills the caches first, and then one rank on each node, which may have its own.
        for is_turn in (world.rank == 0, world.local_rank == 0, True):
            with run_collectively(world):
                job = job or (is_turn and Job(flags, world, cleanup))
            flags["revision"] = gather_objects(job and job.args.revision, world)[0]
        check_ranks_agree(job)
        yield job


def finish_job(out: Path, world: World, error_type: object, error: Any, traceback: object) -> None:
    if isinstance(error, KeyboardInterrupt):
        logger.disabled = world.rank > 0
        logger.error(f"interrupted. The last checkpoint is {[None, *list_checkpoints(out)][-1]}.")
        os._exit(130)
    if isinstance(error, UsageError) and world.rank == 0:
        logger.error(f"error: {error}")
    if isinstance(error, Exception):
        logger.info(f"error: {type(error).__name__}. The job's output has the traceback.")
        atexit.register(time.sleep, 1)  # torchrun blames the first crash, timed to the second.
        return
    dist.barrier(world.cpu_group)  # torchrun would kill rank 0 as soon as another rank has failed.
    dist.destroy_process_group()
    del world.cpu_group  # This ends its threads, which could otherwise abort the process at exit.
    if isinstance(error, UsageError):
        sys.exit(2)  # As for a bad flag. launch.sh does not restart after this status.
    if isinstance(error, StopRequest):  # SIGUSR1 requests a pause. Other signals are failures.
        logger.info(f"stopped after step {error.args[1]} by {signal.Signals(error.args[0]).name}")
        sys.exit(0 if error.args[0] == signal.SIGUSR1 else 128 + error.args[0])


@contextmanager
def run_collectively(world: World) -> Iterator[None]:
    """Wait for all ranks after the block. A UsageError on any of them is raised on all."""
    message = ""
    try:
        yield
    except UsageError as error:
        message = f"{world.name}: {error}" if world.rank else str(error)
    if reduce_integer(len(message), world):
        raise UsageError(next(filter(None, gather_objects(message, world))))


def gather_objects(value: Any, world: World) -> list[Any]:
    values = [None] * world.size
    dist.all_gather_object(values, value, group=world.cpu_group)
    return values


def check_ranks_agree(job: Job) -> None:
    lock_times = [path.stat().st_mtime_ns for path in job.args.out.glob(".lock")]
    values: Record = {"--out (which must be on shared storage)": lock_times}
    values |= job.identity | {"--eval-data": len(job.eval_rows)}
    paths = ("model", "tokenizer", "data", "eval_data", "out")  # These may differ among nodes.
    values |= {format_flag(name): v for name, v in vars(job.args).items() if name not in paths}
    expected = gather_objects(values, job.world)[0]
    with run_collectively(job.world):
        if key := next((key for key in values if values[key] != expected[key]), None):
            raise UsageError(f"{key} gives {values[key]}, but on rank 0 {expected[key]}.")


# ---- Settings


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_flags() -> Record:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    length_group, kinds = parser.add_mutually_exclusive_group(), get_type_hints(Settings)
    for setting in filter(lambda setting: setting.metadata, fields(Settings)):
        kind = kinds[setting.name]
        options: Record = {"type": (get_args(kind) or [kind])[0]}
        options["choices"] = setting.metadata.get("choices")
        options |= {"action": "extend", "nargs": "+"} if setting.default == () else {}
        options = {"action": argparse.BooleanOptionalAction} if kind is bool else options
        text = setting.metadata["help"] + f" (default: {setting.default})" * bool(setting.default)
        group = length_group if setting.name in ("max_steps", "epochs") else parser
        group.add_argument(format_flag(setting.name), help=text.replace("%", "%%"), **options)
    return {name: value for name, value in vars(parser.parse_args()).items() if value is not None}


def merge_settings(flags: Record, saved: Record) -> Settings:
    """Validate the flags. One that is omitted keeps the value of the resumed run."""
    for setting in fields(Settings):
        low, high = setting.metadata.get("minimum", 0), setting.metadata.get("limit", math.inf)
        if isinstance(value := flags.get(setting.name), int | float) and not low <= value < high:
            raise UsageError(f"{format_flag(setting.name)} is {value}, outside [{low}, {high}).")
    values = {f.name: saved[f.name] for f in fields(RunSettings) if f.name in saved} | flags
    values |= {"max_steps": None} if "epochs" in flags else {}
    values |= {"from_scratch": True} if values.get("model", "tiny") == "tiny" else {}
    values["skip_steps"] = sorted({*saved.get("skip_steps", ()), *flags.get("skip_steps", ())})
    return Settings(**values)


def resolve_defaults(job: Job) -> Settings:
    """Choose the settings that depend on the data, the model or the device."""
    args, row_count = job.args, len(job.train_rows)
    # A small dataset gets a smaller batch and more epochs, for a run of about 32 steps or more.
    size = args.global_batch_size or next((n for n in (16, 8, 4, 2) if row_count >= 32 * n), 1)
    if row_count < size:
        raise UsageError(f"--data has {row_count} training sequences, less than a batch of {size}.")
    if size % job.world.dp_size and ("global_batch_size" in job.flags or row_count >= 512):
        raise UsageError(f"--global-batch-size is {size}. Use a multiple of {job.world.dp_size}.")
    epochs = args.epochs or (1 if args.global_batch_size else min(math.ceil(32 / row_count), 3))
    max_steps = args.max_steps or math.ceil(epochs * row_count / size)
    precision = "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    if job.device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    defaults: Record = {"global_batch_size": size, "epochs": epochs, "max_steps": max_steps}
    defaults |= {"warmup_steps": min(max_steps // 20, 2000), "precision": precision}
    defaults["lr"] = choose_learning_rate(job.text_config.hidden_size, args)
    return replace(args, **{name: v for name, v in defaults.items() if getattr(args, name) is None})


def resolve_speed_defaults(model: nn.Module, job: Job) -> Settings:
    """Choose --compile and --micro-batch-size, which depend on the model that was built."""
    args, batch_size = job.args, get_rank_batch_size(job)
    # Compiling takes about a minute, and saves about a third of each step's time.
    flops = count_flops_per_token(model, job) * args.global_batch_size * args.seq_len
    flops /= job.world.size
    step_seconds = max(flops / (0.3 * (get_peak_flops() or 1e14)), 0.003 * len(get_blocks(model)))
    is_long = job.device.type == "cuda" and step_seconds * args.max_steps > 150
    is_long = is_long and not (args.pp > 1 and args.schedule == "zero-bubble")
    args = replace(args, compile=is_long if args.compile is None else args.compile)
    sizes = [size for size in range(1, batch_size + 1) if batch_size % size == 0]
    # A schedule needs a micro-batch for each rank, and the last two work in rounds of that many.
    round_size = 1 if args.schedule in ("gpipe", "1f1b") else args.pp
    sizes = [n for n in sizes if batch_size >= n * args.pp and batch_size // n % round_size == 0]
    if not sizes:
        raise UsageError(f"{args.pp * job.world.dp_size} must divide --global-batch-size for --pp.")
    size = args.micro_batch_size and min(args.micro_batch_size, batch_size)
    if size not in (None, *sizes):
        raise UsageError(f"--micro-batch-size is {size}. Use one of {sizes}.")
    limit = max(estimate_max_tokens(model, args, job) // args.seq_len, 1)
    limit = reduce_integer(limit, job.world, dist.ReduceOp.MIN)  # The GPUs may differ.
    if args.pp > 1:  # More micro-batches make the pipeline's bubble smaller.
        limit = min(limit, max(batch_size // (4 * args.pp), 1))
    saved = job.record["settings"].get("micro_batch_size")  # Dropout's masks depend on it.
    size = size or (saved if saved in sizes else max(n for n in sizes if n <= limit))
    return replace(args, micro_batch_size=size if args.seq_len <= job.rope_limit else 1)


def estimate_max_tokens(model: nn.Module, args: Settings, job: Job) -> int:
    """Return the most tokens that a micro-batch has memory for, or gains speed from."""
    config = job.text_config
    if job.device.type == "cpu":
        return min(4096, 2 ** (29 if args.compile else 27) // config.vocab_size)
    # A trained weight has a gradient and two moments. FSDP's buffers follow the largest weight.
    state_bytes = sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters())
    state_bytes = state_bytes * args.replicas // job.world.size
    state_bytes += 24 * max(p.numel() for p in model.parameters())
    state_bytes += 8 * sum(p.numel() for p in model.parameters()) // args.pp * (args.pp > 1)
    free_bytes = 0.9 * torch.cuda.get_device_properties().total_memory - state_bytes - 1e9
    # Backward needs each matrix's input and output. Unfused or recurrent layers keep much more.
    factor = 1.5 if args.compile else 2.25 if config.model_type in PLAIN_FAMILIES else 3
    factor = factor if config._attn_implementation == "packed" else 20
    token_bytes = factor * sum(map(sum, list_matrix_shapes(job))) * args.dtype.itemsize
    token_bytes *= min(3 / config.num_hidden_layers + 0.1, 1) if args.recompute else 1
    logit_bytes = config.vocab_size * (3 * args.dtype.itemsize if args.compile else 18)
    chunked_tokens = (free_bytes - get_loss_chunk_size(args, job) * logit_bytes) / token_bytes
    max_tokens = max(free_bytes / (token_bytes + logit_bytes), chunked_tokens)
    return int(min(max_tokens, 2**25 / config.hidden_size))


def get_rank_batch_size(job: Job) -> int:
    """A default batch for a small dataset is padded with empty sequences to suit the pipeline."""
    size = math.ceil(job.args.global_batch_size / job.world.dp_size)
    return size if "global_batch_size" in job.flags else math.ceil(size / job.args.pp) * job.args.pp


def check_layout(job: Job) -> None:
    args, config, size = job.args, job.config, job.world.size
    if size % (args.pp * args.tp * args.replicas):
        raise UsageError(f"--pp * --tp * --replicas does not divide the {size} ranks.")
    if args.recompute and not get_blocks(create_meta_model(config)):
        raise UsageError(f"--recompute needs blocks, and {config.model_type} declares none.")
    if args.pp * args.tp > 1 and config.model_type not in PLAIN_FAMILIES:
        raise UsageError(f"--pp and --tp split only {PLAIN_FAMILIES}, not {config.model_type}.")
    if args.pp > 1 and args.stage_count > config.num_hidden_layers:
        raise UsageError(f"--pp makes {args.stage_count} stages, more than the model has layers.")
    # A compiled backward pass would run twice, and could overwrite its activations in between.
    is_zero_bubble = args.pp > 1 and args.schedule == "zero-bubble"
    if is_zero_bubble and (args.compile or torch.__version__ < "2.13"):
        raise UsageError("zero-bubble needs torch 2.13 or newer, and excludes --compile.")
    if args.tp > 1:
        counts = config.num_key_value_heads, int(os.environ["LOCAL_WORLD_SIZE"]), args.seq_len or 0
        if math.gcd(*counts) % args.tp:
            raise UsageError(f"--tp must divide KV heads, ranks per node and --seq-len: {counts}.")


# ---- The model and its files

TOKENIZER_FILES = ["tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken", "tekken*"]
TOKENIZER_FILES += ["special_tokens_map.json", "added_tokens.json", "*chat_template*"]
MODEL_FILES = ["config.json", "generation_config.json", "*processor*.json", "LICENSE*", "NOTICE*"]
# The exceptions to load_config's rules, which a sweep of all families in transformers has found.
NON_DECODER_FAMILIES = {"bert-generation", "blt", "cpmant", "diffusion_gemma", "prophetnet"}
NON_DECODER_FAMILIES |= {"gemma4_assistant", "gemma4_unified_assistant", "marian", "pegasus"}
NON_DECODER_FAMILIES |= {"xlnet"}
MASK_PACKING_FAMILIES = {"biogpt", "doge", "falcon", "gemma3", "git", "got_ocr2", "gpt_neo"}
MASK_PACKING_FAMILIES |= {"gpt_neox_japanese", "mllama", "stablelm", "whisper", "xglm"}
TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
TINY_CONFIG: Record = {"model_type": "llama", "vocab_size": 384, "tie_word_embeddings": True}
TINY_CONFIG |= {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 4}
TINY_CONFIG |= {"num_hidden_layers": 4, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}


def download_model(name: str, revision: str | None = None, needs_weights: bool = False) -> Path:
    """Return the model's directory. The Hub is contacted only if the cache lacks a file."""
    if name == "tiny":
        name = str(huggingface_hub.cached_assets_path("llm-ladder", "tiny"))
        write_json(Path(name, "tokenizer_config.json"), {"tokenizer_class": "ByT5Tokenizer"})
        write_json(Path(name, "config.json"), TINY_CONFIG)
    if os.path.exists(name):
        return Path(name)
    download = partial(huggingface_hub.snapshot_download, name, revision=revision)
    for weights in (None, "model*.safetensors*", "pytorch_model*.bin*"):  # None asks the cache.
        patterns = MODEL_FILES + TOKENIZER_FILES + [weights] * needs_weights if weights else []
        errors = translate_errors(f"cannot download {name}", "Check the name and `hf auth login`.")
        with errors if weights else suppress(OSError, ValueError):
            directory = Path(download(allow_patterns=patterns, local_files_only=not weights))
            files = list_weight_files(directory) if needs_weights else [*directory.glob("token*")]
            if files and all(map(Path.exists, files)):
                break
    return directory


def list_weight_files(directory: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        weight_map = read_json(directory / f"{name}.index.json").get("weight_map", {})
        if files := [name] if (directory / name).exists() else sorted(set(weight_map.values())):
            return [directory / file for file in files]
    return []


def map_stored_tensors(job: Job) -> Tensors:
    load = partial(transformers.modeling_utils.load_state_dict, disable_mmap=False)
    files = [] if job.args.from_scratch else list_weight_files(job.model_directory)
    return {name: tensor for file in files for name, tensor in load(file).items()}


def load_config(job: Job) -> PreTrainedConfig:
    directory = job.model_directory
    with translate_errors(f"cannot train {directory}", "Use another --model."):
        if (directory / "adapter_config.json").exists():
            raise ValueError("it holds a peft adapter, which must first be merged into its base")
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        text = config.get_text_config()
        if getattr(config, "quantization_config", None):
            raise ValueError("it is quantized")
        model_class = get_auto_class(config)._model_mapping.get(type(config), None)
        is_other = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_other |= config.is_encoder_decoder or config.model_type in NON_DECODER_FAMILIES
        is_other |= getattr(text, "use_bidirectional_attention", None) in (True, "all")
        is_other |= getattr(text, "is_moe", False)  # Doge's router mixes the positions.
        if not model_class or is_other or not getattr(text, "is_causal", True):
            raise ValueError(f"this {config.model_type} is not a causal, decoder-only model")
    # Convolutions, recurrent layers and older attention code carry one example into the next.
    layer_types = set(getattr(text, "layer_types", None) or ()) - {"sliding_attention"}
    is_pluggable = model_class.is_backend_compatible() and model_class._supports_flash_attn
    job.can_pack = is_pluggable or config.model_type in MASK_PACKING_FAMILIES
    job.can_pack &= layer_types <= {"full_attention"}
    if getattr(text, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # The fused kernels cannot cap attention scores.
    elif job.can_pack and is_pluggable and model_class._supports_sdpa and job.args.semantics > 1:
        config._attn_implementation = "packed"
    rope = getattr(text, "rope_parameters", None) or {}
    job.rope_limit = rope["original_max_position_embeddings"] if "long_factor" in rope else 2**62
    return config


def load_tokenizer(job: Job) -> Any:
    """Return the model's tokenizer, or the prepared data's, which has its chat template."""
    args, config = job.args, job.text_config
    name, manifests = args.tokenizer, {name: m for name, m in job.manifests.items() if m}
    if args.from_scratch and args.model != "tiny":  # New weights suit the data's tokenizer.
        name = name or next((name for name, m in manifests.items() if not m.get("upgraded")), None)
    directories = [download_model(name) if name else job.model_directory, *manifests]
    remedy = suggest_prepare("train", job)
    if [p.name for p in Path(str(directories[0])).glob("tokenizer.*")] == ["tokenizer.model"]:
        remedy = "For a SentencePiece file, run: pip install sentencepiece protobuf"
    with translate_errors("cannot use this --tokenizer", remedy):
        load = partial(transformers.AutoTokenizer.from_pretrained, trust_remote_code=False)
        tokenizer, *prepared = map(load, directories)
        if tokenizer.eos_token is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"{directories[0]} has no eos_token or no vocabulary")
        pairs = zip(prepared, manifests.values(), strict=True)
        chats = [other for other, m in pairs if m["trained"] < m["tokens"]]
        has_one_template = len({str(other.chat_template) for other in chats}) < 2
        if not has_one_template or any(t.get_vocab() != tokenizer.get_vocab() for t in prepared):
            raise ValueError("the prepared data has another vocabulary or chat template")
    if args.from_scratch and name:  # The config was written for another tokenizer.
        is_padded = 0 <= config.vocab_size - len(tokenizer) < 1024
        config.vocab_size = config.vocab_size if is_padded else len(tokenizer)
        config.update({key: getattr(tokenizer, key) for key in TOKEN_ID_KEYS})
    real_ids = tokenizer.eos_token_id, tokenizer.bos_token_id
    if args.from_scratch and args.semantics > 2 and getattr(config, "pad_token_id", -1) in real_ids:
        config.pad_token_id = None  # Its embedding would start at zero, and never train.
    return [tokenizer, *prepared, *chats][-1]


def get_auto_class(config: PreTrainedConfig) -> Any:
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def create_meta_model(config: PreTrainedConfig, min_size: int = 0) -> PreTrainedModel:
    """Build a model whose weights are untied and, from `min_size` elements on, only shapes."""

    def replace_weight(module: nn.Module, name: str, weight: Tensor) -> Any:
        data = weight.to("meta") if weight.numel() >= min_size else weight
        return nn.Parameter(data, weight.requires_grad)

    options = {"dtype": torch.float32, "trust_remote_code": False}
    with nn.modules.module.register_module_parameter_registration_hook(replace_weight):
        return get_auto_class(config).from_config(deepcopy(config), **options)


def load_pretrained_model(job: Job, **options: Any) -> Any:
    options |= {"config": deepcopy(job.config), "use_kernels": False, "trust_remote_code": False}
    return get_auto_class(job.config).from_pretrained(job.model_directory, **options)


def create_template(job: Job) -> PreTrainedModel:
    """Return the source model without values, after validating the shapes of the stored weights."""
    if job.args.from_scratch:
        with translate_errors(f"cannot build {job.args.model}", "Use another --model."):
            return create_meta_model(job.config)
    with translate_errors(f"cannot load {job.args.model}", "--from-scratch needs no weights."):
        options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = load_pretrained_model(job, device_map="meta", **options)
        if missing := report["missing_keys"] | {name for name, *_ in report["mismatched_keys"]}:
            raise ValueError(f"{min(missing)} is missing, or has another shape")
        stored, tied = map_stored_tensors(job), model.all_tied_weights_keys
        untied = {k: t for k, t in model.state_dict().items() if k not in chain(*tied.items())}
        if unknown := revert_weight_names(untied, model, stored).keys() - stored:
            raise ValueError(f"transformers cannot export {min(unknown)} under its stored name")
    for pair in tied.items():  # Like from_pretrained, untie two weights whose stored values differ.
        suffixes = tuple(".".join(name.split(".")[-2:]) for name in pair)
        samples = [tensor[:8] for name, tensor in stored.items() if name.endswith(suffixes)]
        if get_block_name(pair[0]) == pair[0] and len(samples) == 2 and not torch.equal(*samples):
            job.config.tie_word_embeddings = job.text_config.tie_word_embeddings = False
    return model


def generate_initial_weights(config: PreTrainedConfig, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Initialize one block at a time, each from its own seed, so that sharding changes no value."""
    torch.manual_seed(seed)  # Some families initialize small weights in their constructors.
    model = create_meta_model(config, min_size=2**16)
    constructed = {name: weight.data.clone() for name, weight in model.named_parameters()}
    meta_weights = {name: weight.to("meta") for name, weight in constructed.items()}
    for block in group_by_block(constructed):
        block |= {name: torch.full(t.shape, math.nan) for name, t in block.items() if t.is_meta}
        model.load_state_dict(meta_weights | block, strict=False, assign=True)
        model.apply(lambda module: setattr(module, "_is_hf_initialized", False))
        torch.manual_seed(derive_seed(seed, get_block_name(min(block))))
        model.initialize_weights()  # This has no effect on meta tensors.
        if any(weight.isnan().any() for weight in block.values()):
            raise UsageError(f"transformers cannot initialize {min(block)}. Omit --from-scratch.")
        yield from block.items()


def iterate_source_weights(model: PreTrainedModel, job: Job) -> Iterator[tuple[str, Tensor]]:
    """Yield full weights. transformers renames the stored ones and stacks experts, by the block."""
    if job.args.from_scratch:
        config = model.config if type(model.config) is type(job.config) else job.config
        yield from generate_initial_weights(config, job.args.seed)  # Mllama keeps only a part.
    template, tensors = create_meta_model(job.config), map_stored_tensors(job)
    outer = {name: tensors.pop(name) for name in [*tensors] if get_block_name(name) == name}
    for stored in filter(None, [outer, *group_by_block(tensors)]):
        dtype = reduce(torch.promote_types, [t.dtype for t in stored.values()])
        template.to("meta", dtype if dtype.is_floating_point else None)  # A cast would read it all.
        mapping = get_model_conversion_mapping(template)
        options = transformers.modeling_utils.LoadStateDictConfig(weight_mapping=mapping)
        with redirect_stderr(io.StringIO()):  # It would draw a progress bar for each block.
            core_model_loading.convert_and_load_state_dict_in_model(template, stored, options)
        weights = {name: t for name, t in template.state_dict().items() if not t.is_meta}
        yield from ((model.all_tied_weights_keys.get(name, name), t) for name, t in weights.items())


def fill_shards(weights: Tensors, sources: Iterator[tuple[str, Tensor]]) -> None:
    """Copy this rank's slice of each full tensor into the weight of the same name."""
    for name, values in sources:
        if isinstance(weight := weights.pop(name, None), DTensor):
            if values.shape != weight.shape:
                raise ValueError(f"build_model gave {name} another shape, but no values")
            layout = weight.shape, weight.device_mesh, weight.placements
            sizes, offsets = compute_local_shape_and_global_offset(*layout)
            slices = tuple(map(slice, offsets, np.add(offsets, sizes)))
            weight.to_local().copy_(values[slices].reshape(weight.to_local().shape))
        elif weight is not None:  # Each rank holds a buffer whole.
            weight.copy_(values)
        if not weights:
            return
    if unfilled := [name for name, weight in weights.items() if isinstance(weight, DTensor)]:
        raise ValueError(f"neither --model nor build_model has values for {unfilled[0]}")


def get_blocks(model: nn.Module) -> list[nn.Module]:
    names = set(getattr(model, "_no_split_modules", None) or ["GradientCheckpointingLayer"])
    blocks = [m for m in model.modules() if names & {cls.__name__ for cls in type(m).__mro__}]
    inner = {m for block in blocks for child in block.children() for m in child.modules()}
    return [block for block in blocks if block not in inner]


def get_block_name(weight_name: str) -> str:
    return re.sub(r"(\.\d+)\..*", r"\1", weight_name)  # Such as model.layers.7


def group_by_block(tensors: Tensors) -> Iterator[Tensors]:
    groups = groupby(sorted(tensors, key=get_block_name), get_block_name)
    return ({name: tensors[name] for name in names} for _, names in groups)


def get_weights(model: nn.Module) -> Tensors:
    """Return the state dict, with each tied weight under its first name only."""
    names = dict(model.named_parameters()) | dict(model.named_buffers())
    # The weights of other ranks' stages are still on the meta device.
    return {name: t for name, t in model.state_dict().items() if name in names and not t.is_meta}


def find_matrices(model: nn.Module, args: Settings) -> set[Tensor]:
    """Return the weights that multiply or embed. Some gains and biases also have several axes."""
    pattern = r"(norm|ln_)\w*\.\w+$|(bias|A_log|\.D|\.time_\w+|scale)$"
    pattern = pattern if args.semantics >= 3 else "^$"
    return {p for k, p in model.named_parameters() if p.ndim > 1 and not re.search(pattern, k)}


def list_matrix_shapes(job: Job) -> list[torch.Size]:
    """Return the shape of each matrix that a token meets in the blocks, its own experts' too."""
    expert_count = getattr(job.text_config, "num_experts_per_tok", 1)
    weights = job.template.get_decoder().named_parameters()
    matrices = [p for name, p in weights if p.ndim > 1 and get_block_name(name) != name]
    return [p.shape[-2:] for p in matrices for _ in range(expert_count if p.ndim > 2 else 1)]


def reject_unbalanced_experts(job: Job) -> None:
    has_experts = any("expert" in name for name in job.template.state_dict())
    is_pretraining = has_experts and job.args.from_scratch and not job.args.eval_only
    is_pretraining &= job.args.semantics >= 3  # An older run continues as it began.
    if is_pretraining or getattr(job.text_config, "output_router_logits", False):
        raise UsageError("this script does not balance experts. Run: ladder copy moe my-moe")


# ---- The LM head and attention


def get_loss_chunk_size(args: Settings, job: Job) -> int:
    is_plain = job.config.model_type in PLAIN_FAMILIES and args.tp == 1  # Else logits get changed.
    return 2 ** (31 if args.compile else 29) // job.text_config.vocab_size if is_plain else 2**31


def apply_head_in_chunks(head: nn.Module, batch: Record, model_loss: ModelLoss) -> Tensor:
    """Sum the loss over chunks of targets. Backward recomputes the logits of all but the first."""
    size, losses = get_loss_chunk_size(model_loss.job.args, model_loss.job), []

    def compute_chunk_loss(hidden: Tensor, chunk: slice) -> Tensor:
        return model_loss.compute_loss(head.forward(hidden[chunk]), batch, chunk)

    def select_targets(head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        hidden = inputs[0].flatten(0, 1).index_select(0, batch["logit_indices"])
        for chunk in (slice(start, start + size) for start in range(size, len(hidden), size)):
            losses.append(checkpoint(compute_chunk_loss, hidden, chunk, use_reentrant=False))
        return hidden[None, :size]

    with head.register_forward_pre_hook(select_targets, prepend=True):
        logits = model_loss.run_model(batch).squeeze(0)
    return sum(losses, model_loss.compute_loss(logits, batch, slice(size)))


def move_to_device(arrays: Record, job: Job) -> Record:
    """Convert a batch to tensors. Its mask says where examples start, so no GPU has to be asked."""
    is_start = np.diff(arrays["position_ids"], prepend=-2) != 1
    starts = np.flatnonzero(np.append(is_start, True)).astype(np.int32)
    # The mask is one token too long, so a family that drops its `packing` fails instead of leaking.
    mask = np.ones((len(is_start), is_start.shape[1] + 1), bool)
    arrays |= {"cu_seqlens": starts, "attention_mask": mask}
    batch: Record = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if job.device.type == "cuda":  # Only a copy from pinned memory lets the host run ahead.
        batch = {name: t.pin_memory().cuda(non_blocking=True) for name, t in batch.items()}
    torch._dynamo.maybe_mark_dynamic(batch["cu_seqlens"], 0)
    packing = {"cu_seqlens": batch["cu_seqlens"], "lengths": np.diff(starts).tolist()}
    batch["attention_mask"].packing = packing if job.is_packed or is_start[:, 1:].any() else None
    return batch


def create_mask(attention_mask: Any, **options: Any) -> Any:
    if hasattr(getattr(attention_mask, "_base", None), "packing"):  # GPT-2 passes on a view.
        attention_mask = attention_mask._base
    if packing := getattr(attention_mask, "packing", None):
        return SimpleNamespace(**packing, window=options.get("local_size") or 0)
    if hasattr(attention_mask, "packing"):
        attention_mask, options["kv_length"] = None, options["q_length"]
    return transformers.masking_utils.sdpa_mask(attention_mask=attention_mask, **options)


def compute_attention(
    module: Any, q: Any, k: Any, v: Any, attention_mask: Any, **options: Any
) -> Any:
    """Map [batch, heads, tokens, head_dim] to [batch, tokens, heads, head_dim]."""
    batch_size, head_count, length, head_dim = q.shape
    has_flash = v.is_cuda and v.itemsize == 2 and torch.cuda.get_device_capability()[0] >= 8
    if v.is_cuda and not has_flash:  # Given shared keys, SDPA's fallback would store all scores.
        k, v = (t.repeat_interleave(head_count // t.shape[1], dim=1) for t in (k, v))
        module, options = None, {"is_causal": module.is_causal} | options
    if not isinstance(mask := attention_mask, SimpleNamespace):
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    q, k, v = (t.to(v).transpose(1, 2).flatten(0, 1) for t in (q, k, v))
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    if has_flash and head_dim == v.shape[2] <= 256 and head_dim % 8 == 0 and not dropout:
        options = {"scale": scale, "window_size": (mask.window - 1, 0), **GQA_OPTIONS}
        output = varlen_attn(q, k, v, mask.cu_seqlens, mask.cu_seqlens, length, length, **options)
    else:
        output = attend_by_example((q, k, v), mask, dropout_p=dropout, scale=scale, enable_gqa=True)
    return output.unflatten(0, (batch_size, length)), None  # type: ignore[union-attr]


@torch.compiler.disable  # The compiler would unroll the loop again for each batch.
def attend_by_example(inputs: tuple[Tensor, ...], mask: Any, **options: Any) -> Tensor:
    outputs, window = [], mask.window
    for example in zip(*(t.split(mask.lengths) for t in inputs), strict=True):
        (q, k, v), length, band = (t.transpose(0, 1)[None] for t in example), len(example[0]), None
        if 0 < window < length:
            band = q.new_ones((length, length), dtype=torch.bool).tril().triu(1 - window)
        output = F.scaled_dot_product_attention(q, k, v, band, is_causal=band is None, **options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


GQA_OPTIONS = dict.fromkeys({"enable_gqa"} & {*inspect.signature(varlen_attn).parameters}, True)
transformers.AttentionInterface.register("packed", compute_attention)
transformers.AttentionMaskInterface.register("packed", create_mask)


# ---- Data: it is tokenized once, and then memory-mapped from the `datasets` cache

FILE_PATTERN = r"\.(txt|md|jsonl?)(\.gz|\.bz2|\.zst)?$|\.(parquet|arrow)$"


class ArrowRows(Dataset[Record]):
    """Reads a row of a table without a copy, which is 20 times as fast as `datasets`."""

    def __init__(self, table: pa.Table) -> None:
        self.columns = {name: table[name] for name in COLUMNS if name in table.column_names}

    def __getitem__(self, index: int) -> Record:
        cells = {name: column[index] for name, column in self.columns.items()}
        row = {name: cell.values.to_numpy() for name, cell in cells.items() if cell.is_valid}
        return {"position_ids": np.arange(len(row["input_ids"]))} | row


def read_manifest(name: str) -> Record:
    """Return the prepared.json of a `ladder prepare` directory, or {} for any other name."""
    with translate_errors(f"{name}/prepared.json is corrupt", "Run `ladder prepare` again."):
        return read_json(Path(name, "prepared.json"))


def suggest_prepare(split: str, job: Job, *options: str) -> str:
    if (args := job.args).semantics < 3:
        return f"If the input is unchanged, run: ladder upgrade {shlex.quote(str(args.out))}"
    words = [*options, "--model", args.model, "--split", split]
    words += ["--seq-len", str(job.text_length)]
    for name in ("tokenizer", "data_config", "text_column", "special_tokens", "from_scratch"):
        if (value := getattr(args, name)) != getattr(Settings, name):
            words += [format_flag(name)] if value is True else [format_flag(name), value]
    words += ["--", *(args.data if split == "train" else args.eval_data)]
    return f"Run: ladder prepare --out prepared-{derive_seed(*words):08x} {shlex.join(words)}"


def read_data(split: str, job: Job, allow_pairs: bool = False) -> Any:
    """Read --data or --eval-data. A prepared mixture may bring its own validation split."""
    args = job.args
    if not allow_pairs and any(manifest.get("pairs") for manifest in job.manifests.values()):
        raise UsageError("only the dpo extra reads preference pairs. Run: ladder copy dpo my-dpo")
    bundled = [f"{n}/{part}" for n in args.data if (part := job.manifests[n].get("held_out"))]
    if not (names := args.data if split == "train" else args.eval_data or bundled):
        documents = [{args.text_column: topics[key]} for key in sorted(topics)]
        return cache_rows([documents], job) if split == "train" else []
    with translate_errors(f"cannot read {' '.join(names)}", suggest_prepare(split, job)):
        if all(map(read_manifest, names)):
            return datasets.concatenate_datasets([map_prepared_rows(name, job) for name in names])
        return cache_rows([s for name in names for s in find_sources(name, split, args)], job)


def map_prepared_rows(name: str, job: Job) -> datasets.Dataset:
    manifest, files = read_manifest(name), sorted(Path(name).glob("rows-*.arrow"))
    parts = [datasets.Dataset.from_file(str(file)) for file in files]
    if manifest["format"] not in (2, 3) or sum(map(len, parts)) != manifest["rows"]:
        raise ValueError(f"it has format {manifest['format']}, or lacks some of its rows")
    finish_row({"input_ids": [manifest["max_token"]]}, job)  # This validates the largest token id.
    rows = datasets.concatenate_datasets(parts).rename_column("tokens", "input_ids")
    return rows.rename_column("positions", "position_ids") if "positions" in rows[0] else rows


def find_sources(name: str, split: str, args: Settings) -> list[Any]:
    """Return the files or the Hub dataset that `name` refers to."""
    paths = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if unsupported := [p for p in paths if os.path.isdir(p) or not re.search(FILE_PATTERN, p)]:
        raise ValueError(f"{unsupported[0]} is not a text, JSON Lines or Parquet file")
    if paths:
        return [Path(os.path.abspath(path)) for path in paths]
    if re.search(rf"^[/.]|[*?[]|\.[ct]sv$|{FILE_PATTERN}", name):
        raise (UsageError if args.semantics >= 3 else ValueError)(f"there is no file {name}.")
    if name not in args.data_revisions and not huggingface_hub.is_offline_mode():
        args.data_revisions[name] = huggingface_hub.dataset_info(name).sha  # Pins the commit.
    splits = datasets.load_dataset(name, args.data_config, revision=args.data_revisions.get(name))
    return [splits[split if split in splits or split == "train" else "test"]]


def read_records(source: Any, column: str) -> Iterator[Record]:
    if not isinstance(source, Path):
        yield from (source[index] for index in range(len(source)))
    elif (suffix := source.suffix[1:]) in ("parquet", "arrow"):
        pattern = glob.escape(str(source))
        yield from datasets.load_dataset(suffix, data_files=pattern, split="train", streaming=True)
    elif b"\0" in pa.input_stream(source).read(4096):
        raise ValueError(f"{source.name} is not UTF-8: it has NUL bytes, as UTF-16 does")
    else:  # load_dataset would rewrite text that looks like a date, and hold a .txt in memory.
        with io.TextIOWrapper(pa.input_stream(source), encoding="utf-8-sig") as file:
            lines = filter(str.strip, iter(partial(file.readline, 2**26), ""))
            is_json = re.search(r"\.jsonl?(\.gz|\.bz2|\.zst)?$", source.name)
            yield from map(json.loads, lines) if is_json else [{column: file}]


def cache_rows(sources: list[Any], job: Job) -> datasets.Dataset:
    column, seq_len = job.args.text_column, job.text_length
    sources = list({s.resolve() if isinstance(s, Path) else id(s): s for s in sources}.values())

    def has_token_ids(record: Record) -> bool:
        if "input_ids" not in record and column not in record:
            raise ValueError(f"a record has the columns {list(record)}, not --text-column {column}")
        return "input_ids" in record

    def generate_rows() -> Iterator[Record]:
        records = chain.from_iterable(read_records(source, column) for source in sources)
        has_target = False
        for is_tokenized, group in groupby(records, has_token_ids):
            convert = partial(map, convert_record) if is_tokenized else partial(pack_text, job)
            for row in convert(group):
                has_target |= (row.get("labels", row["input_ids"])[1:] != IGNORE_INDEX).any()
                yield finish_row(row, job)
        if not has_target:
            raise UsageError("the data has no targets: it is empty, or all its labels are -100.")

    types = {name: "float64" if isinstance(v, float) else "int32" for name, v in COLUMNS.items()}
    features = {name: [datasets.Value(t)] for name, t in (types | {"record_ids": "int64"}).items()}
    schema = datasets.Features(features | {"checksum": datasets.Value("int64")})
    key = [job.tokenizer, job.text_config.vocab_size, job.args.special_tokens, column, seq_len]
    key += [types, *(inspect.getsource(f) for f in (read_records, convert_record, pack_text))]
    for source in sources:  # Unlike its mtime, a file's ctime changes with every write.
        is_stored = isinstance(source, Path | datasets.Dataset)
        key += [source] if is_stored else map(Hasher.hash, read_records(source, column))
        key += [source.stat().st_ctime_ns] if isinstance(source, Path) else []
    return datasets.Dataset.from_generator(generate_rows, schema, fingerprint=Hasher.hash(key))


def split_document(document: Any, encode: Any) -> Iterator[tuple[str, int, bool]]:
    """Yield (text, number of context tokens, is last). A cut must leave all tokens as they are."""
    file = document if isinstance(document, io.TextIOBase) else io.StringIO(document)
    text, context_length = file.read(8192), 0
    while more := file.read(8192):
        if match := re.search(r"\w\W", more[:4096]):
            text, more = text + more[: match.start() + 1], more[match.start() + 1 :]
            context, suffix = text[-256:], more[:256]
            context_ids, ids = encode(context), encode(context + suffix)
            is_safe = ids[: len(context_ids)] == context_ids
            if context[:32] in context[1:]:  # In periodic text, tokens depend on where it starts.
                is_safe &= encode(text) + ids[len(context_ids) :] == encode(text + suffix)
            if is_safe:
                yield text, context_length, False
                text, context_length = context, len(context_ids)
        if len(text := text + more) > 2**22:
            raise ValueError("its text has no word boundary to cut at for 2**22 characters")
    if text.strip():
        yield text, context_length, True


def pack_text(job: Job, records: Iterable[Record]) -> Iterator[Record]:
    """Join the documents into one token stream, with EOS after each, and cut it into sequences."""
    tokenizer, stream = job.tokenizer, np.zeros((2, 0), np.int64)  # Tokens, and their record ids
    bos_ids = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    options = {"add_special_tokens": False, "split_special_tokens": not job.args.special_tokens}
    encode = partial(tokenizer.encode, **options)
    chunks = (c for record in records for c in split_document(record[job.args.text_column], encode))
    for batch in chain(batched(chunks, 256), [()]):  # The empty batch flushes the short remainder.
        parts, encoded = [stream], tokenizer([text for text, *_ in batch] or [""], **options)
        for ids, (_, start, is_last) in zip(encoded.input_ids, batch, strict=False):
            record_id = hash_tokens(ids[start:])
            ids = bos_ids * (start == 0) + ids[start:] + [tokenizer.eos_token_id] * is_last
            parts.append(np.array([ids, [record_id] + [-record_id] * (len(ids) - 1)]))
        stream = np.concatenate(parts, axis=1)
        while stream.shape[1] >= (job.text_length if batch else 2):
            (tokens, owners), stream = np.split(stream, [job.text_length], axis=1)
            yield {"input_ids": tokens, "record_ids": [owners[0], *owners[1:][owners[1:] > 0]]}


def hash_tokens(ids: Any) -> int:
    return xxhash.xxh64_intdigest(np.asarray(ids, np.int32).tobytes()) >> 1


def convert_record(record: Record) -> Record:
    """Return an array for each of COLUMNS, without the padding that an attention_mask marks."""
    record = {"labels": record["input_ids"]} | {k: v for k, v in record.items() if v is not None}
    if masks := record.keys() & {"completion_mask", "assistant_masks", "loss_mask", "seq_lengths"}:
        raise ValueError(f"its column {min(masks)} must be converted to labels or position_ids")
    is_real = np.array(record.get("attention_mask", np.ones(len(record["input_ids"]))), bool)
    arrays = {k: np.asarray(record[k]) for k in COLUMNS if k in record or k != "position_ids"}
    return {name: (a if a.ndim else a.repeat(len(is_real)))[is_real] for name, a in arrays.items()}


def finish_row(row: Record, job: Job) -> Record:
    """Validate the token ids, and add the hashes that identify the row."""
    labels = np.asarray(row.get("labels", []))
    ids = np.append(row["input_ids"], labels[labels != IGNORE_INDEX])
    if (invalid := ids[(ids < 0) | (ids >= job.text_config.vocab_size)]).size:
        raise ValueError(f"the model has no embedding for token id {invalid[0]:.0f}")
    if np.max(row.get("position_ids", 0), initial=0) >= job.max_length:
        raise ValueError(f"position_ids must be below the model's limit of {job.max_length}")
    checksum = zlib.crc32(np.concatenate([row[name] for name in COLUMNS if name in row]).data)
    hashes = {"checksum": checksum, "record_ids": [hash_tokens(row["input_ids"])]}
    return dict.fromkeys(COLUMNS) | hashes | row


def list_records(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the id of each record in each row, negated if it continues there, and the row."""
    if "record_ids" not in table.column_names:  # Prepared format 2 can only compare whole rows.
        return table["checksum"].to_numpy(), np.arange(len(table))
    column = table["record_ids"]
    return pc.list_flatten(column).to_numpy(), pc.list_parent_indices(column).to_numpy()


def hold_out_rows(ids: np.ndarray, row_indices: np.ndarray, row_count: int, args: Settings) -> Any:
    """Sample a row from each of many equal ranges, unless one of its records is repeated."""
    count = min(math.ceil(row_count * 0.02), 512, max(row_count - (args.global_batch_size or 1), 0))
    if args.eval_fraction is not None:
        count = math.ceil(round(row_count * args.eval_fraction, 6))
    bounds = np.arange(count + 1) * row_count // max(count, 1)
    unique_ids, counts = np.unique(ids[ids > 0], return_counts=True)
    repeated = row_indices[np.isin(abs(ids), unique_ids[counts > 1])]
    return np.setdiff1d(np.random.RandomState(0).randint(bounds[:-1], bounds[1:]), repeated)


def split_data(job: Job) -> tuple[Any, Any, bool]:
    """Return training and validation rows that share no record, and whether any row is packed."""
    args, splits = job.args, [load_rows(split, job) for split in ("train", "validation")]
    splits = [splits[0], *filter(len, splits[1:])]
    with translate_errors("cannot read the dataset of load_rows", "Its rows need all COLUMNS."):
        for index, rows in enumerate(splits):
            if "checksum" not in getattr(rows, "column_names", ()):  # It is the user's own.
                splits[index] = cache_rows([rows], job)
    tables = [rows.with_format("arrow")[:] for rows in splits]
    ids, row_indices = list_records(tables[0])
    ids = ids if args.semantics >= 3 else np.full_like(ids, -1)  # Older runs allowed overlaps.
    train_indices: Any = np.arange(len(splits[0]))
    eval_indices: Any = np.arange(len(splits[-1]))
    if len(splits) == 1:
        eval_indices = hold_out_rows(ids, row_indices, len(train_indices), args)
        train_indices = np.delete(train_indices, eval_indices)
    elif shared := len(np.intersect1d(ids[ids > 0], list_records(tables[1])[0])):
        remedy = suggest_prepare("train", job, *(f"--exclude={n}" for n in args.eval_data))
        raise UsageError(f"{shared} validation records are also training records. {remedy}")
    job.identity = compute_identity(tables[0]["checksum"].to_numpy()[train_indices], job)

    longest = max(pc.max(pc.list_value_length(table["input_ids"])).as_py() for table in tables)
    seq_len = job.seq_len or longest
    seq_len += -seq_len % args.tp  # Padding lets the ranks split a sequence evenly.
    packed_splits = [
        split
        for split, table in zip(("train", "validation"), tables, strict=False)
        if "position_ids" in table.column_names and table["position_ids"].null_count < len(table)
    ]
    rope_length = {1: 0, 2: longest}.get(args.semantics, seq_len)
    if packed_splits and not (job.can_pack and rope_length <= job.rope_limit):
        remedy = suggest_prepare(packed_splits[0], job, "--no-packing")
        raise UsageError(f"the {job.config.model_type} family would mix packed examples. {remedy}")
    if not longest <= seq_len <= job.max_length:
        limits = f"the data's {longest} and the model's max_position_embeddings, {job.max_length}"
        raise UsageError(f"--seq-len is {seq_len}, and must be between {limits}.")
    job.args = replace(args, seq_len=seq_len)
    train_rows = Subset(ArrowRows(tables[0]), train_indices)
    return train_rows, Subset(ArrowRows(tables[-1]), eval_indices), bool(packed_splits)


# ---- The run directory


def lock_run_directory(out: Path) -> None:
    """Take a lock that the kernel releases when this process ends, however it ends."""
    with translate_errors(f"cannot lock --out {out}", "Is another job using it?"):
        out.mkdir(parents=True, exist_ok=True)
        fcntl.flock(os.open(out / ".lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.utime(out / ".lock")  # The other nodes must see this change.
    for name in (
        ".writing",
        ".deleting",
        "model/.writing",
    ):  # A kill during a save leaves these behind.
        shutil.rmtree(out / name, ignore_errors=True)


def list_checkpoints(out: Path) -> list[Path]:
    paths = [path for path in out.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def compute_record_checksum(path: Path, record: Record) -> int:
    content = json.dumps([record["identity"], record["settings"]], default=str)
    return zlib.crc32((path / ".metadata").read_bytes() + content.encode())


def read_last_checkpoint(out: Path) -> tuple[Any, Record]:
    """Return the newest checkpoint's path, or None for a new run, and its run.json."""
    if not (path := [None, *list_checkpoints(out)][-1]):
        return None, {"progress": {}, "settings": {}}
    with translate_errors(f"{path} is corrupt", CORRUPTION_REMEDY):
        record = json.loads((path / "run.json").read_bytes())
        if record["format"] not in (2, 3):
            command = shlex.join(["ladder", "upgrade", str(out)])
            raise UsageError(f"{path} has format {record['format']}. Run: {command}")
        is_intact = record["checksum"] == compute_record_checksum(path, record)
        if not is_intact or record["progress"]["step"] != int(path.name[5:]):
            raise ValueError("run.json has the wrong checksum or step")
    return path, record | {"settings": {"semantics": 2} | record["settings"]}


def compute_identity(checksums: np.ndarray, job: Job) -> Record:
    """Identify the data and a local model by their content, so that their paths may change."""
    args, model = job.args, job.args.model
    if model != "tiny" and os.path.isdir(model):
        content = Path(model, "config.json").read_bytes()
        for path in [] if args.from_scratch else sorted(Path(model).iterdir()):
            if path.suffix in (".safetensors", ".bin"):
                content += np.memmap(path, mode="r")[:: path.stat().st_size // 256 | 1].tobytes()
        model = f"{zlib.crc32(content):08x}"
    model += ", new" if args.from_scratch else ", trained"
    data = f"{len(checksums)} rows, checksum {zlib.crc32(checksums.data):08x}"
    return {"--model or --from-scratch": model, "--data, --tokenizer or --eval-fraction": data}


def check_resume(job: Job) -> list[str]:
    """Refuse to continue as another run, or to overwrite one. Return the changed settings."""
    args, step, saved = job.args, job.progress.step, job.record["settings"]
    current = json.loads(json.dumps(vars(args), default=str))
    changes = []
    for setting in fields(RunSettings):
        if saved.get(name := setting.name, current[name]) != current[name]:
            changes.append(change := f"{format_flag(name)} from {saved[name]} to {current[name]}")
            if setting.metadata.get("fixed"):
                raise UsageError(f"a resume cannot change {change}. Revert it, or change --out.")
            is_harmless = re.fullmatch("model|tokenizer|data|keep|.*_every", name) or args.eval_only
            if args.last_step <= step and not is_harmless:
                raise UsageError(f"changing {change} needs steps after {step}, or --eval-only.")
    for key, value in job.identity.items() if job.checkpoint else ():
        if job.record["identity"][key] != value and not (args.eval_only and "--data" in key):
            remedy = suggest_prepare("train", job) if args.semantics < 3 else "Or change --out."
            raise UsageError(f"{key} has changed. Revert it. {remedy}")
    if min({*args.skip_steps} - {*saved.get("skip_steps", ())} | {args.last_step + 1}) <= step:
        problem = f"{job.checkpoint} is past --stop-at-step or a new one of --skip-steps"
        raise UsageError(f"{problem}. {CORRUPTION_REMEDY}")
    has_foreign_log = (args.out / "metrics.jsonl").exists() > (args.out / "train.log").exists()
    has_model = any(args.out.glob("model/config.json")) or list_weight_files(args.out / "model")
    if (has_foreign_log or has_model) and not (job.checkpoint or args.eval_only):
        raise UsageError(f"{args.out} has a model or metrics but no checkpoint. Change --out.")
    return changes


class AtomicWriter(dcp.FileSystemWriter):
    """Writes to a temporary directory and renames it, so a checkpoint is complete or absent."""

    def __init__(self, job: Job) -> None:
        # Copy-ahead uses a CUDA stream, which on the writer thread would belong to GPU 0.
        super().__init__(job.args.out / ".writing", per_thread_copy_ahead=0)
        self.job, self.start_time = job, time.perf_counter()
        self.record: Record = {"format": 3, "progress": asdict(job.progress)}
        self.record |= {"identity": job.identity, "settings": asdict(job.args)}

    def finish(self, *arguments: Any, **options: Any) -> None:
        """DCP calls this on one rank, after all tensors are written."""
        super().finish(*arguments, **options)
        out, path, step = self.job.args.out, Path(self.path), self.record["progress"]["step"]
        checksum = compute_record_checksum(path, self.record)
        write_json(path / "run.json", self.record | {"checksum": checksum})
        write_model_files(self.job.config, self.job, path / "model")  # For `ladder generate`
        fsync_paths(out / "metrics.jsonl", *path.rglob("*"), path)
        (out / "checkpoints").mkdir(exist_ok=True)
        path.rename(out / f"checkpoints/step-{step:06d}")
        fsync_paths(out / "checkpoints", out)
        for old_path in list_checkpoints(out)[: -self.job.args.keep]:
            shutil.rmtree(old_path.rename(out / ".deleting"))  # A partial one must lose its name.
        logger.info("saved step %d in %.1f s", step, time.perf_counter() - self.start_time)


def fsync_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class MetadataUnpickler(pickle.Unpickler):
    """Accepts only the classes of DCP's index. An unrestricted pickle can execute any code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = (
            r"torch\.distributed\.checkpoint\.metadata (\w*Metadata|MetadataIndex|StorageMeta)"
            r"|torch\.distributed\.checkpoint\.metadata (TensorProperties|_MEM_FORMAT_ENCODING)"
            r"|torch\.distributed\.checkpoint\.filesystem _StorageInfo|pathlib(\._local)? PosixPath"
            r"|torch (Size|bool|b?float\d+|u?int\d+)|torch\.serialization _get_layout"
        )
        if not re.fullmatch(allowed, f"{module} {name}"):
            raise pickle.UnpicklingError(f".metadata refers to {module}.{name}")
        return super().find_class(module, name)


class VerifyingReader(dcp.FileSystemReader):
    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        with translate_errors(f"{self.path} is corrupt", CORRUPTION_REMEDY):
            return MetadataUnpickler(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()

    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        """Each stored value is a zip archive with CRC-32s, which torch.load does not verify."""
        content = super()._slice_file(file, sinfo).read(sinfo.length)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip() or any(entry.external_attr for entry in archive.infolist()):
                raise ValueError(f"a CRC-32 in {sinfo.relative_path} is wrong")
        return io.BytesIO(content)


class WeightsOnlyPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


def allocate_optimizer_state(model: nn.Module, optimizer: Optimizer, job: Job) -> None:
    """Take a step with gradients of zero. The checkpoint then overwrites all that it changed."""
    keys = VerifyingReader(job.checkpoint).read_metadata().state_dict_metadata
    owners = set() if job.args.eval_only else {key.rpartition(".")[0] for key in keys}
    for name, weight in model.named_parameters():
        has_state = weight.requires_grad and f"optimizer.{name}" in owners and not weight.is_meta
        weight.grad = torch.zeros_like(weight) if has_state else None
    optimizer.step()
    optimizer.zero_grad()


def read_checkpoint(state: Record, job: Job) -> None:
    path, reader = job.checkpoint, VerifyingReader(job.checkpoint)
    keys = set(chain(*gather_objects(list(state), job.world)))  # Each stage has its own.
    saved_keys = reader.read_metadata().state_dict_metadata.keys()
    if mismatched := keys - saved_keys if job.args.eval_only else keys ^ saved_keys:
        raise UsageError(f"{path} and this script differ in {min(mismatched)}. Change --out.")
    with run_collectively(job.world), translate_errors(f"{path} is corrupt", CORRUPTION_REMEDY):
        dcp.load(state, storage_reader=reader, planner=WeightsOnlyPlanner(), no_dist=True)


# ---- Export: model/ has the source model's files, with the trained weights

INDEX_FILE = "model.safetensors.index.json"


def export_model(model: Any, job: Job, convert: Callable = dict, is_delta: bool = False) -> None:
    """Write the current weights, a block at a time. `convert` may change each block's tensors."""
    staging = job.args.out / "model/.writing"  # model/ may be a link to another disk.
    # The user's own class becomes a plain state dict, without a config.
    is_source_class = type(model).__name__.removeprefix("FSDP") == type(job.template).__name__
    template = job.template if is_source_class else None
    stored = map_stored_tensors(job) if template else {}
    blocks = list_stage_blocks(model, job) if template else [model.state_dict()]

    def write_block(index: int, block: Tensors) -> None:
        block = revert_weight_names(convert(block), template, stored) if template else block
        if is_delta:  # `convert` has returned differences from the source's weights.
            block = {name: stored[name] + delta for name, delta in block.items()}
        sources = dict(job.template.named_buffers()) | stored  # A new router's bias stays in fp32.
        block = {name: cast_for_export(t, sources.get(name), job) for name, t in block.items()}
        save_file(block, staging / f"model-{index + 1:05d}.safetensors", {"format": "pt"})

    disk_errors = partial(translate_errors, "cannot write the model", DISK_REMEDY)
    writer_count = job.world.size // job.args.pp  # The ranks of a stage write its blocks.
    for indices in batched(range(len(blocks)), writer_count):
        own_blocks: dict[int, Tensors] = {}  # Each rank keeps one, and then all write at once.
        for index, name, tensor in ((i, k, t) for i in indices for k, t in blocks[i].items()):
            if isinstance(tensor := tensor.to(job.device), DTensor):
                tensor = tensor.full_tensor()
            if index % writer_count == job.world.rank % writer_count:
                own_blocks.setdefault(index, {})[name] = tensor.to("cpu", copy=True)
        with run_collectively(job.world), disk_errors():
            staging.mkdir(parents=True, exist_ok=True)
            if own_blocks:
                write_block(*own_blocks.popitem())
    with run_collectively(job.world), disk_errors():
        if job.world.rank == 0:
            publish_model(staging, stored, template and model.config, job)


def list_stage_blocks(model: PreTrainedModel, job: Job) -> list[Tensors]:
    """Return all blocks, with only the weights that this rank's stage exports."""
    names = set(get_weights(model))
    if job.world.rank >= job.world.size // job.args.pp:  # The first stage exports a tied weight.
        names -= set(model.all_tied_weights_keys.values())
    return [{k: t for k, t in b.items() if k in names} for b in group_by_block(model.state_dict())]


def revert_weight_names(tensors: Tensors, template: PreTrainedModel, stored: Tensors) -> Tensors:
    """Undo transformers' conversions. GPT-2's files also omit a prefix, and Llama 4's add one."""
    tensors = core_model_loading.revert_weight_conversion(template, tensors)
    prefix = f"{template.base_model_prefix}."
    stored_names = {k: name for name in stored for k in (prefix + name, name.removeprefix(prefix))}
    return {k if k in stored else stored_names.get(k, k): t for k, t in tensors.items()}


def cast_for_export(tensor: Tensor, stored: Tensor | None, job: Job) -> Tensor:
    """Use the source's dtype, unless that would round away digits that the run computed with."""
    dtype = job.config.dtype or torch.float32 if stored is None else stored.dtype
    if tensor.is_floating_point():
        is_precise = torch.finfo(dtype).eps <= torch.finfo(job.args.dtype).eps
        tensor = tensor.to(dtype) if is_precise or (tensor.to(dtype) == tensor).all() else tensor
    return tensor.contiguous()


def write_model_files(config: PreTrainedConfig, job: Job, directory: Path) -> None:
    """Copy the source's files with the run's changes. transformers 4 misreads what 5 writes."""
    directory.mkdir(exist_ok=True)
    sources = (job.model_directory, MODEL_FILES), (job.tokenizer.name_or_path, TOKENIZER_FILES)
    for path in (p for source, patterns in sources for x in patterns for p in Path(source).glob(x)):
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, directory / path.name)
    content = type(job.config).get_config_dict(job.model_directory)[0]
    original = type(job.config).from_dict(deepcopy(content)).get_text_config().to_dict()
    current = config.get_text_config().to_dict()
    changes = {k: v for k, v in current.items() if v != original.get(k) and not re.match("_|dt", k)}
    changes |= {"rope_scaling": current["rope_parameters"]} if "rope_parameters" in changes else {}
    (text := content.get("text_config", content)).update(changes)
    rope = text.get("rope_parameters") or {}  # transformers 4 would silently use its defaults.
    if text.get("model_type") in ("gemma3_text", "olmo3") and "full_attention" in rope:
        text["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    if torch.finfo(job.config.dtype or torch.float32).eps > torch.finfo(job.args.dtype).eps:
        content |= dict.fromkeys(["dtype", "torch_dtype"], "float32")
    content.setdefault("architectures", [type(job.template).__name__])
    write_json(directory / "config.json", content)
    # The model was trained to end with the tokenizer's EOS, so generation must stop there.
    generation = read_json(directory / "generation_config.json")
    generation |= {k: current.get(k) for k in TOKEN_ID_KEYS if k in changes or not generation}
    stop_ids = [i for i in np.ravel(generation.get("eos_token_id", [])).tolist() if i is not None]
    if job.tokenizer.eos_token_id not in stop_ids:
        generation["eos_token_id"] = [job.tokenizer.eos_token_id, *stop_ids]
    write_json(directory / "generation_config.json", generation)


def publish_model(staging: Path, stored: Tensors, config: Any, job: Job) -> None:
    """Replace the weights in model/. The index moves last, so old and new never load together."""
    untrained = stored.keys() - revert_weight_names(job.template.state_dict(), job.template, stored)
    if tensors := {name: stored[name].contiguous().clone() for name in untrained}:
        save_file(tensors, staging / "model-00000.safetensors", {"format": "pt"})
    weight_map = {name: file.name for file in sorted(staging.iterdir()) for name in load_file(file)}
    write_json(staging / INDEX_FILE, {"metadata": {}, "weight_map": weight_map})
    for path in staging.glob("*.safetensors"):  # save_file lets only the owner read them.
        shutil.copymode(staging / INDEX_FILE, path)
    write_json(staging / "training.json", {"step": job.progress.step})
    if config:
        write_model_files(config, job, staging)
    fsync_paths(*staging.iterdir())
    (staging.parent / INDEX_FILE).unlink(missing_ok=True)
    for path in staging.parent.iterdir():  # The user's own files stay.
        if re.fullmatch(r"model(-\d{5}|-of)*\.safetensors|(config|training)\.json", path.name):
            path.unlink()
    for path in sorted(staging.iterdir(), key=lambda path: path.name == INDEX_FILE):
        if not (staging.parent / path.name).exists():
            path.replace(staging.parent / path.name)
    shutil.rmtree(staging)
    logger.info("wrote %s", staging.parent)


# ---- Logs

# Dense 16-bit TFLOP/s. The first key whose words are in the device's name applies.
PEAK_TFLOPS: Record = {"GB[23]00": 2500, "B[23]00": 2250, "H100 PCIe": 756, "H[12]00 NVL": 835}
PEAK_TFLOPS |= {"G?H[12]00": 989, "A100": 312, "L40S": 362, "L40": 181, "L4": 121}
PEAK_TFLOPS |= {"RTX 4090": 165, "RTX 3090": 71, "RTX 3060": 25.5, "V100S?": 125, "T4": 65}


def get_peak_flops() -> float | None:
    name = torch.cuda.get_device_name() if torch.cuda.device_count() else ""
    return next((t * 1e12 for k, t in PEAK_TFLOPS.items() if re.search(rf"\b{k}\b", name)), None)


def count_flops_per_token(model: nn.Module, job: Job) -> float:
    """Count 6 FLOPs per active weight, or 4 if it is frozen, plus attention (PaLM, appendix B)."""
    config, sizes = job.text_config, {p: p.numel() for p in model.parameters()}
    trained_fraction = sum(n for p, n in sizes.items() if p.requires_grad) / sum(sizes.values())
    shapes = [*list_matrix_shapes(job), job.template.get_output_embeddings().weight.shape]
    width = getattr(config, "num_attention_heads", 0) * (config.to_dict().get("head_dim") or 0)
    attention = 12 * len(get_blocks(job.template.get_decoder())) * (width or config.hidden_size)
    return (4 + 2 * trained_fraction) * sum(map(math.prod, shapes)) + attention * job.args.seq_len


def print_evaluation(loss: float | None, job: Job) -> None:
    if loss is None:
        raise UsageError("--eval-only found no validation targets. Name some with --eval-data.")
    if job.world.rank == 0:
        print(json.dumps({"step": job.progress.step, "eval_loss": loss}))


class MetricsLogger:
    """Writes each step to metrics.jsonl, train.log, the console and the tracker."""

    def __init__(self, model: nn.Module, job: Job) -> None:
        self.job, self.flops_per_token = job, count_flops_per_token(model, job)
        self.profiler = job.args.profile and job.cleanup.enter_context(create_profiler(job))
        with run_collectively(job.world):
            if job.world.rank == 0:
                stuck = job.args.out / "stuck"
                if any(path.stat().st_size for path in stuck.glob("*")):  # Keep a hang's dumps.
                    stuck.rename(stuck.with_name(time.strftime("stuck-%Y%m%d-%H%M%S")))
                shutil.rmtree(stuck, ignore_errors=True)
                self.open_outputs(model, job)
        logger.info("\n".join(["the ranks are:", *gather_objects(job.world.name, job.world)]))
        (job.args.out / "stuck").mkdir(exist_ok=True)
        self.stack_file = (job.args.out / f"stuck/{job.world.name}.txt").open("w")
        job.cleanup.callback(faulthandler.cancel_dump_traceback_later)
        self.watch_next_step()

    def watch_next_step(self) -> None:
        """If the next step takes half of --timeout, write each thread's stack to stuck/."""
        is_last = self.job.progress.step == self.job.args.last_step  # The export may take longer.
        timeout = timedelta(days=1) if is_last else timedelta(seconds=self.job.args.timeout)
        self.job.world.cpu_group.set_timeout(timeout)
        self.stack_file.truncate(self.stack_file.seek(0))
        faulthandler.dump_traceback_later(timeout.total_seconds() / 2, file=self.stack_file)

    def open_outputs(self, model: nn.Module, job: Job) -> None:
        args, step, self.track = job.args, job.progress.step, start_tracker(job)
        self.bar = job.cleanup.enter_context(tqdm(total=args.last_step, initial=step, disable=None))
        console = logging.StreamHandler(SimpleNamespace(write=partial(tqdm.write, end="")))
        levels = (logging.DEBUG, logging.INFO) if self.bar.disable else (logging.INFO,)
        console.addFilter(lambda record: record.levelno in levels)
        for handler in (console, logging.FileHandler(args.out / "train.log")):
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%m-%d %H:%M:%S"))
            logger.addHandler(handler)
        logger.addHandler(logging.lastResort or console)  # It prints errors to stderr.
        logger.setLevel(logging.DEBUG)
        size = sum(p.numel() for p in model.parameters())
        logger.info(f"{size:,} parameters on {job.world.size} {job.device.type} ranks")
        logger.info(f"settings: {json.dumps(vars(args), default=str)}")
        logger.info(f"{len(job.train_rows)} sequences, and {len(job.eval_rows)} for validation")
        logger.info(", changed ".join([f"at step {step} of {args.max_steps}", *job.changes]))
        with (args.out / "metrics.jsonl").open("a+b") as file:  # Later steps are run again.
            file.seek(0)
            lines = (line for line in file if line.endswith(b"\n"))
            file.truncate(sum(map(len, takewhile(lambda x: json.loads(x)["step"] <= step, lines))))

    def log_step(self, metrics: Record) -> None:
        args, step = self.job.args, self.job.progress.step
        if self.profiler:
            self.profiler.step()
        self.watch_next_step()
        if self.job.world.rank > 0:
            return
        tokens_per_s = args.global_batch_size * args.seq_len / (metrics["step_s"] or math.inf)
        peak_flops = get_peak_flops() if args.precision != "fp32" else None
        metrics = {"step": step, **metrics, "tokens_per_s": tokens_per_s}
        peak_flops = peak_flops and peak_flops * self.job.world.size
        metrics["mfu"] = peak_flops and tokens_per_s * self.flops_per_token / peak_flops
        host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        host_bytes *= 1 if sys.platform == "darwin" else 1024
        metrics["peak_memory_gb"] = (torch.cuda.max_memory_allocated() or host_bytes) / 1e9
        metrics = json.loads(json.dumps(metrics), parse_constant=lambda _: None)  # JSON has no NaN.
        with (args.out / "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics), file=file)
        values = {key: value for key, value in metrics.items() if value is not None}
        self.track(values, step)
        parts = [f"{k} {v:.5g}" if type(v) is float else f"{k} {v!r}" for k, v in values.items()]
        is_notable = "eval_loss" in values or str in map(type, values.values())
        logger.log(logging.INFO if is_notable else logging.DEBUG, "  ".join(parts))
        self.bar.set_postfix(loss=metrics["loss"], tokens_per_s=int(tokens_per_s), refresh=False)
        self.bar.update()


def start_tracker(job: Job) -> Callable[[Record, int], object]:
    args, first_step = job.args, job.progress.step + 1
    with translate_errors(f"cannot start {args.log_with}", "Install it, and log in if it asks."):
        if args.log_with == "wandb":
            run = import_module("wandb").init(dir=args.out, group=args.out.name, config=vars(args))
            return job.cleanup.enter_context(run).log
        if args.log_with == "tensorboard":
            tensorboard = import_module("torch.utils.tensorboard")
            writer = tensorboard.SummaryWriter(args.out / "tensorboard", purge_step=first_step)
            job.cleanup.enter_context(writer)
            add = {str: writer.add_text, int: writer.add_scalar, float: writer.add_scalar}
            return lambda values, step: [add[type(v)](k, v, step) for k, v in values.items()]
    return lambda values, step: None


def create_profiler(job: Job) -> torch.profiler.profile:
    def write_trace(profiler: torch.profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as directory:  # A trace holds its own path, unescaped.
            profiler.export_chrome_trace(f"{directory}/trace.json")
            name = f"trace-{job.world.rank}.json" if job.world.rank else "trace.json"
            shutil.move(f"{directory}/trace.json", job.args.out / name)

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    return torch.profiler.profile(schedule=schedule, on_trace_ready=write_trace, record_shapes=True)


if __name__ == "__main__":
    main()
