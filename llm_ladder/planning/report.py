"""Presents a search result as JSON or as text."""

from collections.abc import Iterator
from typing import Any

from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.planning.assumptions import list_assumptions
from llm_ladder.planning.command import format_command, format_layout
from llm_ladder.planning.communication import predict_volume
from llm_ladder.planning.estimate import Estimate
from llm_ladder.planning.flags import LAYOUT_FLAGS
from llm_ladder.planning.request import Request
from llm_ladder.planning.search import SearchResult

type Plan = dict[str, Any]


def convert_to_gb(sizes: dict[str, float]) -> dict[str, float]:
    return {name: size / 1e9 for name, size in sizes.items()}


def describe_estimate(estimate: Estimate, price: float | None) -> Plan:
    workload = estimate.workload
    script = workload.script
    layout_names = ["seq_len", "global_batch_size", *LAYOUT_FLAGS, "compile"]
    layout_names += sorted(workload.settings.given & {"cp", "ep"})
    hours = estimate.run_seconds and estimate.run_seconds / 3600
    cost = None
    if hours and price is not None:
        cost = hours * workload.cluster.world_size * price
    return {
        "parameters": workload.shape.parameter_count,
        "active_parameters": round(workload.shape.active_parameters),
        "trained_parameters": round(workload.trainable_parameters),
        "fits": estimate.fits,
        "gpu_peak_gb": estimate.peak_gb,
        "gpu_reserved_gb": estimate.reserved_gb,
        "gpu_components_gb": convert_to_gb(estimate.peak_components),
        "host_gb_per_node": estimate.host_gb,
        "checkpoint_gb": workload.checkpoint_bytes / 1e9,
        "traffic_gb_per_step": convert_to_gb(predict_volume(workload)),
        "step_s": estimate.step_seconds,
        "step_components_s": estimate.step_components,
        "tokens_per_s_per_gpu": estimate.throughput,
        "flops_per_token": workload.flops_per_token,
        "mfu": estimate.throughput * workload.flops_per_token / (workload.gpu.tflops * 1e12),
        "steps": workload.step_count,
        "tokens": workload.step_count and workload.step_count * workload.step_tokens,
        "hours": hours,
        "cost": cost,
        "chapter": CHAPTER_NAMES[script.chapter - 1],
        "extra": script.name if script.extras else None,
        "layout": {name: getattr(workload.settings, name) for name in layout_names},
        "command": format_command(estimate) if estimate.fits else None,
    }


def describe_plan(request: Request, result: SearchResult, price: float | None) -> Plan:
    """Return what `ladder plan --json` prints."""
    return describe_estimate(result.best, price) | {
        "remedies": result.remedies,
        "alternatives": [describe_estimate(each, price) for each in result.alternatives],
        "assumptions": list_assumptions(request, result.best.workload),
    }


def format_components(components: dict[str, float], unit: str) -> list[str]:
    return [f"  {name:<35}{size:>10,.2f} {unit}" for name, size in components.items() if size]


def format_script_and_layout(estimate: Estimate) -> str:
    return f"{estimate.workload.script.name} {format_layout(estimate.workload)}"


def format_run_length(plan: Plan) -> str:
    if plan["hours"] is None:
        return (
            "The run's duration is unknown. Give --tokens or --max-steps, or as --data local text "
            "files or the output of `ladder prepare`."
        )
    hours = plan["hours"]
    duration = f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
    cost = "" if plan["cost"] is None else f", and costs {plan['cost']:,.2f}"
    return (
        f"Training on {plan['tokens']:,} tokens in {plan['steps']:,} steps takes {duration}{cost}"
    )


def format_plan(request: Request, result: SearchResult, price: float | None) -> Iterator[str]:
    plan = describe_plan(request, result, price)
    cluster = result.best.workload.cluster
    verdict = "it fits" if plan["fits"] else "it does NOT fit"
    gpus = f"{cluster.world_size} x {cluster.gpu.name}"
    yield f"{plan['parameters']:,} parameters on {gpus}: {verdict}."
    yield f"Layout: {format_script_and_layout(result.best)}"
    yield (
        f"\nPeak GPU memory: {plan['gpu_peak_gb']:,.1f} of {cluster.gpu.memory_gb:g} GB, "
        f"for which torch reserves about {plan['gpu_reserved_gb']:,.1f}"
    )
    yield from format_components(plan["gpu_components_gb"], "GB")
    yield f"Host memory of a node: {plan['host_gb_per_node']:,.1f} of {cluster.host_gb:,g} GB"
    yield f"A checkpoint: {plan['checkpoint_gb']:,.1f} GB"
    yield f"Sent by a GPU in a step: {sum(plan['traffic_gb_per_step'].values()):,.1f} GB"
    yield from format_components(plan["traffic_gb_per_step"], "GB")
    yield f"A step: {plan['step_s']:,.2f} s"
    yield from format_components(plan["step_components_s"], "s")
    yield f"Throughput: {plan['tokens_per_s_per_gpu']:,.0f} tokens/s/GPU, MFU {plan['mfu']:.0%}"
    yield format_run_length(plan)

    if plan["fits"]:
        missing = " and ".join(request.missing_flags)
        yield f"\nRun it, with your {missing}:" if missing else "\nRun it:"
        yield f"  {plan['command']}"
    else:
        yield "\nAny one of these would make it fit:"
        yield from (f"  {remedy}" for remedy in plan["remedies"])
    if result.alternatives:
        yield "\nOther layouts that fit:\n  tokens/s/GPU  GPU GB  layout"
    for each in result.alternatives:
        yield f"  {each.throughput:>12,.0f}  {each.peak_gb:>6.1f}  {format_script_and_layout(each)}"
    yield "\nAssumptions:"
    yield from (f"  {assumption}" for assumption in plan["assumptions"])
