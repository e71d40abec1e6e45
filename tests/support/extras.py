"""What the tests of the extras share: one dataset and schedule, a resume, and the LoRA oracle."""

import sys
import tempfile
import warnings
from pathlib import Path

import peft
import torch

from support.faults import UNSET_IS_NAN
from support.harness import Layout, run_chapter
from support.toys import build_adamw, create_packed_rows, load_exported_model, write_jsonl

STEP_COUNT = 6
SCHEDULE = {"lr": 1e-3, "warmup_steps": 2, "max_grad_norm": 0.5}
ROWS = create_packed_rows(12)  # Each step trains on all of them, as the reference loop does.
PROBE_IDS = torch.arange(3, 35)[None]
# transformers imports torchao wherever it finds it, so `make test` installs it off the path.
TORCHAO_DIRECTORY = str(Path(sys.prefix, "torchao"))
ADD_TORCHAO = f"import sys; sys.path.append({TORCHAO_DIRECTORY!r})"


def create_settings(model, rows=ROWS, **changes):
    data = write_jsonl(Path(tempfile.mkdtemp(), "rows.jsonl"), rows)
    return {"model": model, "data": data, "eval_fraction": 0} | SCHEDULE | changes


def run_with_resume(layout, out, resume_layout=None, **settings):
    """Stop after step 3 and resume. Memory that nothing fills is NaN."""
    settings["prelude"] = f"{UNSET_IS_NAN}\n{settings.get('prelude', '')}"
    run_chapter(layout, out, stop_at_step=3, **settings)
    return run_chapter(resume_layout or layout, out, **settings)


def assert_same_logits(model, expected_model):
    logits, expected = (m(input_ids=PROBE_IDS).logits for m in (model, expected_model))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def write_initial_adapter(model_directory, rank=2):
    """Return the adapter/ of a run at a learning rate of 0, which has each run's random A."""
    settings = create_settings(model_directory, lr=0, max_steps=1, lora_rank=rank)
    return run_chapter(Layout("lora", 1), tempfile.mkdtemp(), **settings).out / "adapter"


def load_adapter(model, adapter_directory, **options):
    """Add an adapter to `model` in place. peft only warns about weights that it cannot find."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(model, adapter_directory, **options)


def create_peft_optimizer(adapter_directory):
    """Return train_reference's `optimizer` that trains peft's own layers, from this adapter."""

    def build_optimizer(model, lr):
        load_adapter(model.requires_grad_(False), adapter_directory, is_trainable=True)
        assert not any(p.any() for name, p in model.named_parameters() if "lora_B" in name)
        return build_adamw(model, lr)

    return build_optimizer


def assert_lora_exports(out, base_model, expected_model):
    """Both adapter/ on `base_model` and the merged model/ must give the expected logits."""
    base_logits, logits = (m(input_ids=PROBE_IDS).logits for m in (base_model, expected_model))
    assert (logits - base_logits).abs().max() > 1e-2
    assert_same_logits(load_adapter(base_model, out / "adapter"), expected_model)
    assert_same_logits(load_exported_model(out / "model"), expected_model)
