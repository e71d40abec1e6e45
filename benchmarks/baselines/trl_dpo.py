"""TRL's DPOTrainer, on a JSON Lines file of preference pairs. A batch counts pairs."""

from typing import Any

import datasets
import torch
import trl
import trl.kernels.chunked_logprob
import trl.trainer.utils

from benchmarks.baselines import common


def use_gpu_loss_path(should_fuse: bool) -> None:
    """On a GPU, TRL computes logits only for the targets, and reduces them in fused kernels."""
    vars(trl.trainer.utils)["_use_triton"] = lambda device: True  # It decides nothing else there.
    kernels = vars(trl.kernels.chunked_logprob)
    for name in ("_forward_tile", "_backward_tile") if should_fuse else ():
        kernels[name] = torch.compile(kernels[name], dynamic=True)


def compile_blocks(model: Any) -> None:
    """The Trainer's torch_compile would also trace the loss, whose shapes depend on the labels."""
    for block in model.model.layers:
        block.compile(dynamic=True)


def measure_length(pair: dict[str, str]) -> dict[str, int]:
    """Return the column that the sampler groups by."""
    return {"length": len(pair["prompt"]) + max(len(pair["chosen"]), len(pair["rejected"]))}


def main() -> None:
    parser = common.build_parser()
    parser.add_argument("--grouped", action="store_true", help="batch pairs of similar lengths")
    args = parser.parse_args()
    use_gpu_loss_path(should_fuse=args.compile)
    common_settings = common.get_trainer_settings(args)
    common_settings["torch_compile"] = False
    settings = trl.DPOConfig(
        **common_settings,
        max_length=None,
        precompute_ref_log_probs=True,  # As in the dpo extra, a step then runs only one model.
        train_sampling_strategy="group_by_length" if args.grouped else "random",
        remove_unused_columns=not args.grouped,
    )
    dataset = datasets.Dataset.from_json(args.data).map(measure_length)
    model = common.load_model(args)
    trainer = trl.DPOTrainer(model, args=settings, train_dataset=dataset)
    if args.compile:
        compile_blocks(model)
    trainer.train()
    trainer.save_model(f"{args.out}/model")


if __name__ == "__main__":
    main()
