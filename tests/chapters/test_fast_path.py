"""The work that a step does and avoids, counted rather than timed."""

import json

import pytest
from support.harness import CHAPTERS, SINGLE, append_code, run_chapter, sampled_chapters
from support.toys import VOCABULARY_SIZE, create_config, save_tokenizer, write_jsonl


def count_all_reduces(out, micro_batch_size):
    run_chapter(CHAPTERS[1], out, profile=True, eval_fraction=0, micro_batch_size=micro_batch_size)
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    return sum(event["name"] == "c10d::allreduce_" for event in events)


def test_ddp_syncs_gradients_once_a_step_with_accumulation(tmp_path):
    assert count_all_reduces(tmp_path / "a", 6) == count_all_reduces(tmp_path / "b", 2) > 0


COUNT_READS = """
import os, sys, torch
for name in ("item", "tolist", "nonzero", "__bool__", "__float__"):
    def read(self, read=getattr(torch.Tensor, name)):
        if sys._getframe(1).f_code.co_filename.endswith("train_llm.py"):
            print(f"rank {os.environ.get('RANK', 0)} read a tensor\\n", end="", flush=True)
        return read(self)
    setattr(torch.Tensor, name, read)
"""


@sampled_chapters
def test_step_waits_for_the_device_once(layout, uneven, out):
    """With offload, the host also reads the clip factor, directly before the loss."""
    job = run_chapter(layout, out, prelude=COUNT_READS, **uneven)
    one_step = job.output.partition("step 2  loss")[2].partition("step 3  loss")[0]
    assert one_step.count("rank 0 read a tensor") == 1 + ("--cpu-offload" in layout.flags)


PRINT_LOGITS_SHAPE = append_code("""
def token_loss(logits, targets, token_loss=token_loss):
    print("logits:", list(logits.shape))
    return token_loss(logits, targets)
""")


def test_only_positions_with_a_target_get_logits(toy_model, tmp_path, out):
    rows = [{"input_ids": [5] * 32, "labels": [-100] * 22 + [5] * 10}] * 4
    settings = {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "max_steps": 1}
    settings |= {"global_batch_size": 4, "micro_batch_size": 4, "model": toy_model()}
    job = run_chapter(SINGLE, out, edit=PRINT_LOGITS_SHAPE, **settings)
    assert f"logits: [40, {VOCABULARY_SIZE}]" in job.output


PRINT_MICRO_BATCH_SIZE = append_code("""
def parallelize(model, job):
    print("micro-batch size:", job.args.micro_batch_size)
    sys.exit()
""")


@pytest.mark.parametrize(
    ("vocab_size", "is_compiled", "expected"),
    [(32_000, False, 16), (128_256, False, 4), (262_144, True, 8)],
)
def test_default_micro_batch_shrinks_with_the_vocabulary(
    vocab_size, is_compiled, expected, tmp_path, out
):
    config = create_config("llama", vocab_size=vocab_size, max_position_embeddings=256)
    config.save_pretrained(model := save_tokenizer(tmp_path / "model"))
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [5] * 256}] * 16)
    settings = {"seq_len": 256, "global_batch_size": 16, "micro_batch_size": None, "data": data}
    settings |= {"no_compile": None, "compile": is_compiled or None, "from_scratch": True}
    job = run_chapter(SINGLE, out, model=model, edit=PRINT_MICRO_BATCH_SIZE, **settings)
    assert f"micro-batch size: {expected}\n" in job.output
