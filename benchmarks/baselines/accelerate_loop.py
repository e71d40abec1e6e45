"""A loop with `accelerate`'s DDP or FSDP2, which torchrun starts."""

import argparse
from itertools import islice

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
from accelerate.utils import TorchDynamoPlugin

from benchmarks.baselines import common


def create_accelerator(args: argparse.Namespace) -> Accelerator:
    is_on_gpu = torch.cuda.is_available()
    fsdp = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", reshard_after_forward=True
    )
    dynamo = TorchDynamoPlugin(backend="inductor", use_regional_compilation=True)
    accelerator = Accelerator(
        cpu=not is_on_gpu,
        mixed_precision="no" if args.precision == "fp32" else args.precision,
        fsdp_plugin=fsdp if args.fsdp else None,
        dynamo_plugin=dynamo if args.compile else None,
    )
    if args.fsdp and not is_on_gpu:  # accelerate enables FSDP only for GPUs.
        fsdp.set_mixed_precision(args.precision)
        accelerator.state.distributed_type = DistributedType.FSDP
        accelerator.state.fsdp_plugin = fsdp
    return accelerator


def main() -> None:
    parser = common.build_parser()
    parser.add_argument("--fsdp", action="store_true")
    args = parser.parse_args()
    accelerator = create_accelerator(args)
    with accelerator.main_process_first():
        sequences = common.load_sequences(args.data)
    batch_size = common.get_rank_batch_size(args)
    loader = torch.utils.data.DataLoader(
        sequences, batch_size, pin_memory=torch.cuda.is_available()
    )
    model = common.load_model(args).train()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in islice(loader, args.max_steps):
        accelerator.backward(model(**batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.end_training()


if __name__ == "__main__":
    main()
