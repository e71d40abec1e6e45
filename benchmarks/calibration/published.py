"""Configures the planner as other projects' published runs, and compares the throughputs.

    python -m benchmarks.calibration.published

Throughputs are in tokens per second and GPU. CONTRIBUTING.md links the sources.
"""

from typing import NamedTuple

from llm_ladder.planning.hardware import GPUS, Cluster, Gpu
from llm_ladder.planning.prediction import create_workload
from llm_ladder.planning.step_time import StepModel, predict_step_components

GPUS_PER_NODE = 8
H100 = GPUS["h100"]
A100 = GPUS["a100"]
# torchtitan's GPUs had slower memory, and a limit of 500 W. We assume FLOPs to follow power.
LIMITED_H100 = H100._replace(tflops=989 * 500 / 700, memory_gb_per_s=2400)
SELECTIVE_RECOMPUTED_FRACTION = 0.5  # torchtitan recomputes every other matmul.
# torchtitan can also all-gather in 8 bits, which the fp8 extra does not. PyTorch's "Supercharging
# Training using float8 and FSDP2" puts that gain at about 5%, and we assume it for all FP8 runs.
FP8_ALL_GATHER_SPEEDUP = 1.05
BF16_ADAMW_BYTES = 14  # for each weight, with all state in bf16 and no clipping


class PublishedRun(NamedTuple):
    source: str
    throughput: float
    is_fitted: bool  # whether the planner's constants were chosen with knowledge of this run
    model_size: str
    gpu: Gpu
    node_count: int
    micro_batch_size: int  # A step has one micro-batch.
    flags: str = ""
    tp: int = 1
    seq_len: int = 8192
    serial_update_bytes: float | None = None


COMPILED = "--compile"
RECOMPUTED = "--compile --recompute"
COMPILED_FP8 = f"{COMPILED} --precision fp8"
RECOMPUTED_FP8 = f"{RECOMPUTED} --precision fp8"
# Lambda's GPUs idle while the CPUs update the weights, so its update overlaps nothing.
LAMBDA_RUN = PublishedRun(
    source="Lambda",
    throughput=137,
    is_fitted=True,
    model_size="405b",
    gpu=H100,
    node_count=8,
    micro_batch_size=1,
    flags="--recompute --cpu-offload",
    seq_len=4096,
    serial_update_bytes=BF16_ADAMW_BYTES,
)
PUBLISHED_RUNS = [
    LAMBDA_RUN,
    PublishedRun("torchtitan", 5762, True, "8b", LIMITED_H100, 1, 2),
    PublishedRun("torchtitan", 6667, True, "8b", LIMITED_H100, 1, 2, COMPILED),
    PublishedRun("torchtitan", 6514, False, "8b", LIMITED_H100, 16, 2, COMPILED),
    PublishedRun("torchtitan", 4378, False, "8b", LIMITED_H100, 8, 12, COMPILED, tp=8),
    PublishedRun("torchtitan", 597.3, False, "70b", LIMITED_H100, 32, 16, RECOMPUTED, tp=8),
    PublishedRun("torchtitan", 2973, False, "8b", A100, 8, 1),
    PublishedRun("torchtitan", 331, False, "70b", A100, 8, 1, "--recompute"),
    # FP8, with one scale for each tensor.
    PublishedRun("torchtitan", 8532, True, "8b", LIMITED_H100, 1, 2, COMPILED_FP8),
    PublishedRun("torchtitan", 809.8, True, "70b", LIMITED_H100, 32, 16, RECOMPUTED_FP8, tp=8),
    PublishedRun("torchtitan", 8380, False, "8b", LIMITED_H100, 16, 2, COMPILED_FP8),
    PublishedRun("torchtitan", 5078.1, True, "8b", LIMITED_H100, 8, 12, COMPILED_FP8, tp=8),
    # torchao does not say which H100s it had. We assume torchtitan's.
    PublishedRun("torchao", 6150, False, "8b", LIMITED_H100, 1, 1, COMPILED),
    PublishedRun("torchao", 7689.5, False, "8b", LIMITED_H100, 1, 1, COMPILED_FP8),
]


def predict_throughput(run: PublishedRun) -> float:
    cluster = Cluster(run.gpu, run.node_count, GPUS_PER_NODE)
    batch_size = run.micro_batch_size * cluster.world_size // run.tp
    flags = (
        f"--model llama-3.1-{run.model_size} --no-compile {run.flags} --tp {run.tp} "
        f"--seq-len {run.seq_len} --micro-batch-size {run.micro_batch_size} "
        f"--global-batch-size {batch_size}"
    )
    workload = create_workload(flags.split(), cluster)
    model = StepModel(
        recomputed_fraction=1 if workload.settings.recompute else SELECTIVE_RECOMPUTED_FRACTION,
        serial_update_bytes=run.serial_update_bytes,
        chunks_loss=False,
    )
    step_seconds = sum(predict_step_components(workload, model).values())
    speedup = FP8_ALL_GATHER_SPEEDUP if workload.settings.uses_fp8 else 1
    return speedup * workload.step_tokens / step_seconds / cluster.world_size


def main() -> None:
    print("| Llama | Source | GPUs | TP | Flags | Published | Predicted | Error | Fitted |")
    print("|---|---|---|--:|---|--:|--:|--:|---|")
    for run in PUBLISHED_RUNS:
        throughput = predict_throughput(run)
        gpus = f"{GPUS_PER_NODE * run.node_count} {run.gpu.name.split()[1][:4]}"
        print(
            f"| {run.model_size.upper()} | {run.source} | {gpus} | {run.tp} | {run.flags} "
            f"| {run.throughput:,.0f} | {throughput:,.0f} | {throughput / run.throughput - 1:+.0%} "
            f"| {'yes' if run.is_fitted else 'no'} |"
        )


if __name__ == "__main__":
    main()
