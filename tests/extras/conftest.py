import math

import pytest
import torch
from support.extras import TORCHAO_DIRECTORY
from support.toys import load_exported_model
from transformers.pytorch_utils import Conv1D


@pytest.fixture
def round_to_nf4(monkeypatch, tmp_path):
    """Return a function that saves a model with torchao's own round trip of its matrices."""
    monkeypatch.syspath_prepend(TORCHAO_DIRECTORY)
    from torchao.quantization import to_nf4

    def save_rounded_model(directory):
        model = load_exported_model(directory)
        for layer in model.base_model.modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                group_size = math.gcd(layer.weight.numel() // 64, 256)
                layer.weight.data = to_nf4(layer.weight.data, 64, group_size).get_original_weight()
        model.save_pretrained(tmp_path / "rounded")
        return tmp_path / "rounded"

    return save_rounded_model
