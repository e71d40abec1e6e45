"""The oracle for Muon, which uses a singular value decomposition."""

import torch

SHARES = [0.5, 1, 4 / 4.8, 3 / 4.8, 2 / 4.8, 1 / 4.8]  # The last 80% of six steps are 4.8.


def split_rows(*sizes):
    return lambda weight: weight.split(sizes)


def split_experts(split_one):
    return lambda weight: [matrix for expert in weight for matrix in split_one(expert)]


def split_heads(weight, *sizes):
    """Return views of the shape [KV heads, rows, columns], for q, k and v that alternate."""
    return weight.view(-1, sum(sizes), weight.shape[1]).split(sizes, dim=1)


# For each family, how its modeling code cuts a weight into matrices. None leaves it to AdamW.
PARTS = {
    "qwen2": {},
    "phi3": {"qkv_proj": split_rows(32, 16, 16), "gate_up_proj": split_rows(48, 48)},
    "gpt2": {"c_attn": lambda weight: weight.chunk(3, dim=1)},
    "gpt_neox": {"query_key_value": lambda weight: split_heads(weight, 8, 8, 8)},
    "falcon": {"query_key_value": split_rows(32, 8, 8)},
    "cohere": {"norm": None},
    "qwen3_moe": {
        "mlp.gate.": None,
        "gate_up_proj": split_experts(split_rows(16, 16)),
        "down_proj": list,
    },
    "gpt_oss": {
        "bias": None,
        "router": None,
        "gate_up_proj": split_experts(lambda expert: (expert[:, ::2], expert[:, 1::2])),
        "down_proj": list,
    },
}


class PlainMuon(torch.optim.AdamW):
    """Newton-Schulz keeps a matrix's singular vectors, and maps each value by a polynomial."""

    def __init__(self, parts, model, lr):
        embedding, is_tied = model.get_input_embeddings().weight, model.config.tie_word_embeddings
        groups = []
        for name, p in model.named_parameters():
            split = next((parts[key] for key in parts if key in name), lambda weight: [weight])
            is_in_block = ".layers." in name or ".h." in name
            is_decayed = p.ndim > 1 and "norm" not in name and "bias" not in name
            group = {"params": [p], "lr": 3 * lr if p is embedding and not is_tied else lr}
            group |= {"weight_decay": 0.1 * is_decayed, "momentum": torch.zeros_like(p)}
            groups.append(group | {"split": split if is_in_block and p.ndim > 1 else None})
        groups.sort(key=lambda group: not group["split"])
        super().__init__(groups, lr, betas=(0.9, 0.95))

    @torch.no_grad()
    def step(self):
        for group in (group for group in self.param_groups if group["split"]):
            (weight,) = group["params"]
            group["momentum"] = 0.9 * group["momentum"] + weight.grad
            direction = weight.grad + 0.9 * group["momentum"]
            for view, part in zip(*map(group["split"], (weight, direction)), strict=True):
                update = compute_update(part.flatten(0, -2)).reshape(view.shape)
                view -= group["lr"] * (0.1 * view + update)
            weight.grad = None
        super().step()


def compute_update(matrix):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values /= values.norm().clamp(min=1e-30)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right).float()
