"""Mistakes that a user could make in a chapter, each injected through one of its fixed names."""

from itertools import count
from types import ModuleType

import triton
import triton.language as tl
from jobs import Edit


def call_after_each_update(script: ModuleType, action) -> None:
    build_optimizer = script.build_optimizer

    def build(*arguments):
        optimizer = build_optimizer(*arguments)
        optimizer.register_step_post_hook(lambda *_: action(optimizer))
        return optimizer

    script.build_optimizer = build


def keep_state_on_host(script: ModuleType) -> None:
    def add_history(optimizer):
        weight = optimizer.param_groups[0]["params"][0]
        optimizer.state[weight].setdefault("history", script.torch.zeros(8))

    call_after_each_update(script, add_history)


def create_context_on_gpu_0(script: ModuleType) -> None:
    call_after_each_update(script, lambda _: script.torch.zeros(1, device="cuda:0"))


def read_after_update(script: ModuleType) -> None:
    call_after_each_update(script, lambda _: script.torch.zeros((), device="cuda").item())


def read_in_forward_pass(script: ModuleType) -> None:
    build_model = script.build_model

    def read_mask(model, arguments, options):
        options["input_ids"].any().item()

    def build(job):
        model = build_model(job)
        model.register_forward_pre_hook(read_mask, with_kwargs=True)
        return model

    script.build_model = build


def repeat_keys(script: ModuleType) -> None:
    def attend(module, q, k, v, *arguments, **options):
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
        return script.compute_attention(module, q, k, v, *arguments, **options)

    script.transformers.AttentionInterface.register("packed", attend)


def copy_from_pageable_memory(script: ModuleType) -> None:
    call_after_each_update(script, lambda _: script.torch.zeros(8).to("cuda", non_blocking=True))


def reduce_on_one_rank(script: ModuleType) -> None:
    def reduce_on_rank_0(_):
        if script.dist.get_rank() == 0:
            script.dist.all_reduce(script.torch.zeros(1, device="cuda"))

    call_after_each_update(script, reduce_on_rank_0)


def break_graph(script: ModuleType) -> None:
    token_loss = script.token_loss

    def compute_and_print_loss(logits, targets):
        print("computing the loss")
        return token_loss(logits, targets)

    script.token_loss = compute_and_print_loss


def force_recompilation(script: ModuleType) -> None:
    """The loss depends on a Python value that changes late in the run."""
    token_loss = script.token_loss
    updates = count(1)
    phase = {"late": False}
    call_after_each_update(script, lambda _: phase.update(late=next(updates) > 8))

    def compute_changing_loss(logits, targets):
        loss = token_loss(logits, targets)
        return 2 * loss if phase["late"] else loss

    script.token_loss = compute_changing_loss


def mix_devices(script: ModuleType) -> None:
    def compute_weighted_loss(logits, targets):
        return script.F.cross_entropy(logits.float(), targets, script.torch.ones(logits.shape[1]))

    script.token_loss = compute_weighted_loss


def read_event_time_without_wait(script: ModuleType) -> None:
    def read_time(_):
        start, end = (script.torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        end.record()
        start.elapsed_time(end)

    call_after_each_update(script, read_time)


@triton.jit
def round_to_fp8(number):
    tl.store(number, tl.load(number).to(tl.float8e4nv).to(tl.float32))


def launch_fp8_kernel(script: ModuleType) -> None:
    """GPUs before sm_89 have no instructions for FP8."""
    call_after_each_update(script, lambda _: round_to_fp8[1,](script.torch.zeros(1, device="cuda")))


def drop_gradient_views(script: ModuleType) -> None:
    """DDP's buckets stay, and the next backward pass makes a second set of gradients."""
    call_after_each_update(script, lambda optimizer: optimizer.zero_grad(set_to_none=True))


def inject_faults(faults: list[Edit], script: ModuleType) -> None:
    for fault in faults:
        fault(script)
