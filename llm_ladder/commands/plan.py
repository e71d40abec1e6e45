"""`ladder plan`: whether a run fits, how long it takes, and what it costs."""

import argparse
import json

from llm_ladder.commands.arguments import create_number_parser
from llm_ladder.errors import UsageError
from llm_ladder.planning.hardware import GPUS, Cluster

SUMMARY = "predict whether a run fits, how long it takes and what it costs"
EPILOG = """All other flags are chapter 07's. Given none of --micro-batch-size, --replicas,
--recompute, --pp, --schedule, --tp and --cpu-offload, it ranks the layouts that fit. Each of
--lora-rank R, --quantize (QLoRA), --cp N, --ep N and --precision fp8 plans for an extra."""
MAX_GPU_COUNT = 2**17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_number(flag: str, kind: type[float], minimum: float, maximum: float, text: str) -> None:
        parser.add_argument(flag, type=create_number_parser(kind, minimum, maximum), help=text)

    parser.epilog = EPILOG
    parser.add_argument("--model", required=True, help="Hub id, directory or config.json")
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, default="h100", help="default: h100")
    add_number("--nodes", int, 1, 2**14, "default: 1")
    add_number("--gpus-per-node", int, 1, 128, "default: 8, or 1 with --chapter 1")
    add_number("--chapter", int, 1, 7, "default: the earliest that has the layout")
    add_number("--host-gb", float, 1, 1e9, "memory of a node (default: by GPU)")
    add_number("--network-gbps", float, 0.1, 1e9, "Gbit/s of a node (default: by GPU)")
    add_number("--tokens", float, 1, 1e18, "to train on, such as 1e9; sets --max-steps")
    add_number("--price", float, 0, 1e9, "of one GPU for an hour")
    parser.add_argument("--json", action="store_true", help="print the plan as JSON")
    parser.set_defaults(nodes=1, flags=[])


def run(args: argparse.Namespace) -> None:
    gpus_per_node = args.gpus_per_node or (1 if args.chapter == 1 else 8)
    cluster = Cluster(GPUS[args.gpu], args.nodes, gpus_per_node, args.host_gb, args.network_gbps)
    if cluster.world_size > MAX_GPU_COUNT:
        raise UsageError(
            f"--nodes and --gpus-per-node give {cluster.world_size:,} GPUs. "
            f"Plan for {MAX_GPU_COUNT:,} or fewer."
        )

    from llm_ladder.planning.report import describe_plan, format_plan
    from llm_ladder.planning.request import read_request
    from llm_ladder.planning.search import find_plan

    request = read_request([f"--model={args.model}", *args.flags], args.chapter, args.tokens)
    result = find_plan(request, cluster)
    if args.json:
        print(json.dumps(describe_plan(request, result, args.price), indent=2))
    else:
        print(*format_plan(request, result, args.price), sep="\n")
