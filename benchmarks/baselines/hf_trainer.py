"""`transformers.Trainer` on tokenized sequences."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.baselines import common


def compile_blocks(model: Any) -> None:
    """Compile each block and the loss, which starts much sooner than compiling the whole model."""
    for block in model.model.layers:
        block.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function)


def main() -> None:
    parser = common.build_parser()
    parser.add_argument("--compile-blocks", action="store_true")
    parser.add_argument("--liger", action="store_true", help="use Liger's kernels")
    parser.add_argument("--eval-data", help="write its loss to metrics.jsonl in the end")
    args = parser.parse_args()
    settings = transformers.TrainingArguments(
        **common.get_trainer_settings(args),
        use_liger_kernel=args.liger,
        dataloader_drop_last=True,  # A short batch would be compiled again.
        remove_unused_columns=False,
    )
    sequences = common.load_sequences(args.data)
    lora_config = common.create_lora_config(args)
    model = common.load_model(args)
    if args.compile_blocks:
        compile_blocks(model)
    if lora_config:
        import peft

        model = peft.get_peft_model(model, lora_config)
        common.disable_adapter_input_casts(model)
    trainer = transformers.Trainer(model, settings, train_dataset=sequences)
    trainer.train()
    if args.eval_data:
        metrics = trainer.evaluate(common.load_sequences(args.eval_data))
        Path(args.out, "metrics.jsonl").write_text(json.dumps(metrics))


if __name__ == "__main__":
    main()
