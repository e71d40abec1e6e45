"""TRL's SFTTrainer, on a CSV file of prompts and completions or on tokenized sequences."""

from typing import Any

import datasets
import numpy as np
import peft
import torch
import trl
import trl.trainer.utils

from benchmarks.baselines import common


def apply_plain_template(row: dict[str, str]) -> dict[str, str]:
    """Format an example as `ladder prepare` does for a model without a chat template."""
    prompt = f"User: {row['prompt'].strip()}\n\nAssistant:"
    return {"prompt": prompt, "completion": f" {row['completion'].strip()}"}


def list_example_lengths(sequence: dict[str, list[int]]) -> dict[str, list[int]]:
    """Return the column by which TRL recognizes a packed sequence."""
    starts = np.flatnonzero(np.array([*sequence["position_ids"], 0]) == 0)
    return {"seq_lengths": np.diff(starts).tolist()}


def load_dataset(path: str) -> datasets.Dataset:
    if path.endswith(".csv"):
        return datasets.Dataset.from_csv(path).map(apply_plain_template)
    sequences = datasets.Dataset.from_json(path)
    is_packed = "position_ids" in sequences.column_names
    return sequences.map(list_example_lengths) if is_packed else sequences


def list_base_layers(model: Any) -> list[Any]:
    return [x.base_layer for x in model.modules() if isinstance(x, peft.tuners.lora.LoraLayer)]


def quantize_base(model: Any) -> None:
    """Use torchao's NF4, as the qlora extra does. Its linear layer dequantizes in each pass."""
    from torchao.quantization import to_nf4

    for layer in list_base_layers(model):
        group_size = np.gcd(layer.weight.numel() // 64, 256).item()
        layer.weight = torch.nn.Parameter(to_nf4(layer.weight.data, 64, group_size), False)


def dequantize_base(model: Any) -> None:
    for layer in list_base_layers(model):
        layer.weight = torch.nn.Parameter(layer.weight.get_original_weight(), False)


def main() -> None:
    parser = common.build_parser()
    parser.add_argument("--packing", action="store_true", help="default: group by length, and pad")
    parser.add_argument("--quantize", action="store_true", help="QLoRA")
    args = parser.parse_args()
    # On a GPU, TRL computes logits only for the targets. On a CPU it would compute them all, which
    # would favor us. In that module, this function decides nothing else.
    vars(trl.trainer.utils)["_use_triton"] = lambda device: True
    dataset = load_dataset(args.data)
    is_tokenized = "input_ids" in dataset.column_names
    is_grouped = not (args.packing or is_tokenized)
    settings = trl.SFTConfig(
        **common.get_trainer_settings(args),
        max_length=None if is_tokenized else args.seq_len,
        packing=args.packing,
        dataset_kwargs={"skip_prepare_dataset": is_tokenized},
        train_sampling_strategy="group_by_length" if is_grouped else "random",
    )
    lora_config = common.create_lora_config(args)
    model = common.load_model(args)
    trainer = trl.SFTTrainer(model, settings, train_dataset=dataset, peft_config=lora_config)
    common.disable_adapter_input_casts(trainer.model)
    if args.quantize:
        quantize_base(trainer.model)
    trainer.train()
    if args.quantize:
        dequantize_base(trainer.model)
    if lora_config:  # The lora extra writes both the adapter and the merged model.
        trainer.save_model(f"{args.out}/adapter")
        trainer.model = trainer.model.merge_and_unload()
    trainer.save_model(f"{args.out}/model")


if __name__ == "__main__":
    main()
