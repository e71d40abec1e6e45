"""The defaults of --micro-batch-size and --compile on a GPU."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import checks
import inputs
import pytest
from cases import Case
from device import Machine
from jobs import ROOT, run_job

CONFIG_KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
CONFIG_KEYS += ("num_key_value_heads", "vocab_size", "tie_word_embeddings", "model_type")
MODELS = {
    "135M": (576, 1536, 30, 9, 3, 49152, True, "llama"),
    "0.5B": (896, 4864, 24, 14, 2, 151936, True, "qwen2"),
    "0.6B": (1024, 3072, 28, 16, 8, 151936, True, "qwen3"),
    "1B": (2048, 8192, 16, 32, 8, 128256, True, "llama"),
    "3B": (3072, 8192, 28, 24, 8, 128256, True, "llama"),
    "8B": (4096, 14336, 32, 32, 8, 128256, False, "llama"),
}
# The script, and its flags. From chapter 04 on, rehearse.py runs one rank of 8.
LAYOUTS = {
    "01": ("01-single-gpu", ""),
    "02": ("02-ddp", ""),
    "04": ("04-fsdp", ""),
    "recompute": ("04-fsdp", "--recompute"),
    "first-stage": ("05-pipeline-parallel", "--pp 4 --rank 0"),
    "last-stage": ("05-pipeline-parallel", "--pp 4 --rank 7"),
    "lora": ("lora", "--gpus-per-node 1"),
}
SEQ_LEN = 1024
CONTEXT_BYTES = 10**9  # A real GPU loses about this much to its context and NCCL's buffers.
MANY_DIVISORS = 720720  # A batch of this size lets the default be almost any number.
SIZE_1_STATUS = 3


@dataclass(frozen=True)
class MemoryCase:
    model: str
    memory_gb: int
    layout: str
    precision: str
    compile_flag: str

    def __str__(self) -> str:
        return f"{self.model}-{self.memory_gb}GB-{self.layout}-{self.precision}{self.compile_flag}"


SAMPLE = [
    MemoryCase("0.5B", 24, "01", "bf16", "--no-compile"),
    MemoryCase("0.6B", 80, "04", "fp32", "--no-compile"),
]
MATRIX = product(MODELS, (16, 24, 80), LAYOUTS, ("bf16", "fp32"), ("--no-compile", "--compile"))
MEMORY_CASES = [
    pytest.param(case, marks=() if case in SAMPLE else pytest.mark.matrix)
    for case in (MemoryCase(*values) for values in MATRIX)
]


def run_two_short_steps(is_rehearsal, script):
    """Let the script choose for a very large batch, then keep only a few micro-batches a step."""
    import torch
    from null_hooks import record_event, record_totals

    resolve_speed_defaults = script.resolve_speed_defaults
    train_step = script.train_step

    def resolve_for_large_batch(model, job):
        dp_size = getattr(job.world, "dp_size", job.world.size) if is_rehearsal else 1
        job.args = replace(job.args, global_batch_size=MANY_DIVISORS * dp_size)
        args = resolve_speed_defaults(model, job)
        if args.micro_batch_size == 1:
            os._exit(SIZE_1_STATUS)
        job.context_memory = torch.empty(CONTEXT_BYTES, dtype=torch.uint8, device=job.device)
        record_event("default", micro_batch_size=args.micro_batch_size)
        micro_batch_count = 2 if getattr(args, "pp", 1) == 1 else args.pp + 1
        return replace(args, global_batch_size=args.micro_batch_size * micro_batch_count * dp_size)

    def train_step_and_exit(model_loss, optimizer, job):
        metrics = train_step(model_loss, optimizer, job)
        if job.progress.step == 2:  # The second step is the first with the optimizer's state.
            record_totals("exit")
            os._exit(0)
        return metrics

    def generate_empty_weights(config, seed):
        for name, weight in script.create_meta_model(config).named_parameters():
            yield name, torch.empty(weight.shape)

    script.resolve_speed_defaults = resolve_for_large_batch
    script.train_step = train_step_and_exit
    script.generate_initial_weights = generate_empty_weights
    if is_rehearsal:
        sys.path.append(str(ROOT / "07-llama-405b"))
        script.main = __import__("rehearse").main


def write_inputs(case, directory):
    """Write the model's config and data of full sequences, and return their flags."""
    config = dict(zip(CONFIG_KEYS, MODELS[case.model], strict=True))
    (directory / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    row = json.dumps({"input_ids": [3] * SEQ_LEN})
    (directory / "rows.jsonl").write_text(f"{row}\n" * 8)
    flags = ["--model", str(directory), "--data", str(directory / "rows.jsonl")]
    return [*flags, "--seq-len", str(SEQ_LEN), "--global-batch-size", "8", "--max-steps", "9"]


def keep_vocabulary(edit, script):
    """The byte tokenizer stands in for the model's, whose vocabulary keeps its size."""
    script.load_tokenizer = lambda job: script.transformers.ByT5Tokenizer()
    edit(script)


@pytest.mark.parametrize("case", MEMORY_CASES, ids=str)
def test_default_micro_batch_fits_in_memory(case, tmp_path, out, record_property):
    chapter, layout_flags = LAYOUTS[case.layout]
    script = ROOT / chapter / "train_llm.py"
    if not script.exists():
        subprocess.run(["ladder", "copy", chapter, tmp_path / "copy"], check=True)
        script = tmp_path / "copy/train_llm.py"
    is_rehearsal = case.layout not in ("01", "02")
    flags = [*write_inputs(case, tmp_path), "--precision", case.precision, case.compile_flag]
    flags += ["--nodes", "1", *layout_flags.split()] if is_rehearsal else ["--from-scratch"]
    machine = Machine(memory_gb=case.memory_gb, sm=90 if case.memory_gb == 80 else 89)
    edit = partial(keep_vocabulary, partial(run_two_short_steps, is_rehearsal))
    job = run_job(script, flags, out, machine, edit)
    if job.statuses == [SIZE_1_STATUS]:
        assert case not in SAMPLE
        pytest.skip("the default is 1, so no smaller one could fit")
    assert job.statuses == [0], job.output[-2000:]
    (rank,) = job.ranks
    record_property("micro_batch_size", rank.get_events("default")[0]["micro_batch_size"])
    record_property("peak_fraction", round(rank.get_peak("allocated") / case.memory_gb / 1e9, 2))


def train_toy(model, out, *flags, memory_gb=80):
    """Run chapter 01 with the default micro-batch and --compile, and return the job's settings."""
    data = out.with_name("rows.jsonl")
    inputs.save_rows(data, 64, packed=False)
    flags = ["--model", str(model()), "--data", str(data), "--eval-fraction", "0", *flags]
    job = run_job(Case("01", 1).script, flags, out, Machine(memory_gb=memory_gb))
    checks.check_exit_statuses(job)
    record = json.loads(max(out.glob("checkpoints/*/run.json")).read_text())
    return job, record["settings"]


def test_resumed_run_keeps_its_micro_batch_on_a_larger_gpu(model, tmp_path, out):
    flags = ["--global-batch-size", "64", "--max-steps", "2"]
    _, first = train_toy(model, out, *flags, "--stop-at-step", "1", memory_gb=1.2)
    _, resumed = train_toy(model, out, *flags)
    _, new = train_toy(model, tmp_path / "new", *flags)
    assert first["micro_batch_size"] == resumed["micro_batch_size"] < new["micro_batch_size"]


@pytest.mark.parametrize(("max_steps", "is_compiled"), [(100, False), (100_000, True)])
def test_only_a_long_run_compiles_by_default(max_steps, is_compiled, model, out):
    flags = f"--global-batch-size 2 --seq-len {inputs.SEQ_LEN} --max-steps {max_steps}".split()
    job, settings = train_toy(model, out, *flags, "--stop-at-step", "1")
    assert settings["compile"] == is_compiled
    assert bool(job.ranks[0].get_events("kernel")) == is_compiled
