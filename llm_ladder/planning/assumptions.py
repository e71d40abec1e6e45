"""The assumptions that a plan ends with."""

from collections.abc import Iterator

from llm_ladder.planning import step_time
from llm_ladder.planning.command import DISK_GB_PER_S
from llm_ladder.planning.communication import BANDWIDTH_EFFICIENCY
from llm_ladder.planning.estimate import USABLE_HOST_FRACTION
from llm_ladder.planning.memory import estimate_runtime_gb
from llm_ladder.planning.request import Request
from llm_ladder.planning.run_length import count_training_sequences
from llm_ladder.planning.tensor_sizes import EXPERT_IMBALANCE
from llm_ladder.planning.workload import NF4_BYTES_PER_WEIGHT, Workload


def describe_data(request: Request, workload: Workload) -> Iterator[str]:
    settings = workload.settings
    if not request.data_size:
        yield "The data fills at least one step."
        return
    training_count = count_training_sequences(request.data_size.sequence_count, settings)
    epochs = (workload.step_count or 0) * settings.global_batch_size / training_count
    count = f"{training_count:,} training sequences"
    if request.data_size.is_estimate:
        count = f"about {count}, estimated from a sample"
    yield f"The data has {count}, so the run takes {epochs:,.3g} epoch(s)."


def describe_extras(workload: Workload) -> Iterator[str]:
    settings = workload.settings
    if settings.lora_rank:
        count = f"{workload.trainable_parameters:,.0f}"
        yield f"Only the adapters' {count} parameters train. That needs peft."
    if settings.quantize:
        bits = 8 * NF4_BYTES_PER_WEIGHT
        yield f"The blocks' linear layers take {bits:.2f} bits a weight. That needs torchao."
    if settings.uses_fp8:
        yield (
            f"The blocks' matmuls reach {step_time.FP8_MATMUL_EFFICIENCY:.0%} of twice the 16-bit "
            "peak, against which MFU is still counted. That needs torchao."
        )
    if workload.shape.expert_count:
        yield (
            f"A token activates {workload.shape.active_parameters:,.0f} parameters. The experts' "
            "matmuls count as efficient as dense ones, which no published run has confirmed."
        )
        if settings.ep > 1:
            yield f"The busiest rank's experts get {EXPERT_IMBALANCE} times the mean of tokens."
        elif "ep" not in settings.given and not workload.script.extras:
            yield "Each rank gathers all experts. Add --ep N to plan for expert parallelism."
    if workload.script.extras:
        yield "The command first copies the extra to a new directory. To resume, omit that part."


def list_assumptions(request: Request, workload: Workload) -> list[str]:
    settings = workload.settings
    cluster = workload.cluster
    assumptions = [
        *request.notes,
        *describe_extras(workload),
        "Every figure is a prediction. Throughput can be off by a fifth or more.",
        f"{settings.precision} on fp32 master weights, {'' if settings.compile else 'not '}"
        f"compiled, {settings.global_batch_size} sequences of {settings.seq_len} tokens a step, "
        "padding included.",
        *describe_data(request, workload),
    ]
    if not workload.shape.is_llama_like:
        assumptions.append(
            f"The {workload.shape.family} family is counted as a Llama of its sizes, and may need "
            "more memory."
        )
    if settings.cpu_offload:
        assumptions.append(
            f"A rank reaches {step_time.HOST_GB_PER_S} GB/s of host memory bandwidth, as fitted to "
            "one published run. The update overlaps the next forward pass."
        )
    return [
        *assumptions,
        f"CUDA and NCCL take {estimate_runtime_gb(workload):g} GB of a GPU besides what torch "
        f"reserves, and {1 - USABLE_HOST_FRACTION:.0%} of a node's memory stays free.",
        f"Matmuls reach {step_time.MATMUL_EFFICIENCY:.0%} of {cluster.gpu.tflops:g} TFLOP/s, "
        f"attention {step_time.ATTENTION_EFFICIENCY:.0%}, and links {BANDWIDTH_EFFICIENCY:.0%} of "
        "their bandwidth.",
        f"A node has {cluster.network_gbps:g} Gbit/s of network (--network-gbps) and "
        f"{cluster.host_gb:g} GB of memory (--host-gb).",
        "Start-up, compilation, validation and saves are not counted.",
        f"The disk has room for {settings.keep + 1} checkpoints and the model, and writes "
        f"{DISK_GB_PER_S} GB/s.",
    ]
