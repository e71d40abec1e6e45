"""Chapters 04 to 06: which models and layouts they take, how weights load, what a rank holds."""

import json
import re
import shutil

import pytest
import torch
from support.faults import UNSET_IS_NAN
from support.harness import (
    CHAPTERS,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    only_if_all,
    run_chapter,
)
from support.toys import assert_same_export, load_exported_model, read_stored_tensors

FSDP, PIPELINE, TENSOR = CHAPTERS[3:6]
IGNORE_WEIGHTS = shutil.ignore_patterns("*.safetensors")
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
PLAIN_FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3_ROPE, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 3},
    "qwen3": {"tie_word_embeddings": True},
}


def assert_same_run_and_model(layout, out, chapter_01, **settings):
    expected = chapter_01(**settings)
    assert_same_run(
        run_chapter(layout, out, prelude=UNSET_IS_NAN, **settings).metrics, expected.metrics
    )
    assert_same_export(out, expected.out)


@only_if_all
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_plain_family_matches_chapter_01_on_all_three_axes(
    family, chapter_01, toy_model, uneven, out
):
    layout = Layout(TENSOR.chapter, 8, "--tp 2 --pp 2 --micro-batch-size 3")
    model = toy_model(family, **PLAIN_FAMILIES[family])
    assert_same_run_and_model(layout, out, chapter_01, model=model, max_steps=2, **uneven)


@only_if_all
def test_fsdp_draws_the_dropout_masks_of_chapter_01(chapter_01, toy_model, uneven, out):
    assert_same_run_and_model(FSDP, out, chapter_01, model=toy_model("gpt2"), **uneven)


@pytest.mark.parametrize("layout", [PIPELINE, TENSOR], ids=str)
def test_other_family_is_refused_for_pp_and_tp(layout, toy_model, out):
    assert "not granite" in get_error_message(layout, out, model=toy_model("granite"))


def test_fsdp_loads_weights_from_a_bin_file(chapter_01, toy_model, tmp_path, out):
    source = toy_model(tie_word_embeddings=True)
    directory = shutil.copytree(source, tmp_path / "model", ignore=IGNORE_WEIGHTS)
    torch.save(load_exported_model(source).state_dict(), directory / "pytorch_model.bin")
    assert_same_run(
        run_chapter(FSDP, out, model=directory).metrics, chapter_01(model=source).metrics
    )
    model = load_exported_model(out / "model")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert read_stored_tensors(out / "model").keys() == read_stored_tensors(source).keys()


@only_if_all
def test_fsdp_loads_weights_from_many_files_without_a_prefix(chapter_01, toy_model, tmp_path, out):
    source = toy_model(tie_word_embeddings=True)
    directory = shutil.copytree(source, tmp_path / "model")
    (directory / "model.safetensors").unlink()
    load_exported_model(source).model.save_pretrained(directory, max_shard_size="20KB")
    assert len(list(directory.glob("*.safetensors"))) > 3
    assert_same_run(
        run_chapter(FSDP, out, model=directory).metrics, chapter_01(model=source).metrics
    )
    assert read_stored_tensors(out / "model").keys() == read_stored_tensors(directory).keys()


def test_tied_weights_that_differ_are_untied(chapter_01, toy_model, tmp_path, out):
    directory = shutil.copytree(source := toy_model(tie_word_embeddings=False), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert_same_run(
        run_chapter(FSDP, out, model=directory).metrics, chapter_01(model=source).metrics
    )


@only_if_all
def test_from_scratch_exports_identical_tensors_in_any_layout(chapter_01, out):
    settings = {"lr": 0, "max_steps": 1}
    run_chapter(Layout(TENSOR.chapter, 4, "--tp 2 --pp 2"), out, **settings)
    expected = chapter_01(**settings).out / "model"
    tensors = read_stored_tensors(out / "model")
    torch.testing.assert_close(tensors, read_stored_tensors(expected), atol=0, rtol=0)
    assert (out / "model/config.json").read_bytes() == (expected / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("ranks", "flags", "expected"),
    [
        (1, "--replicas 3", "--replicas does not divide the 1 ranks"),
        (3, "--pp 2", "does not divide the 3 ranks"),
        (3, "--pp 3 --schedule interleaved", "6 stages, more than the model has layers"),
        (2, "--pp 2 --micro-batch-size 12", "Use one of [1, 2, 3, 4, 6]"),
        (2, "--pp 2 --schedule zero-bubble --micro-batch-size 4", "Use one of [1, 2, 3, 6]"),
        (
            2,
            "--pp 2 --global-batch-size 1 --micro-batch-size 1",
            "2 must divide --global-batch-size",
        ),
        (2, "--tp 4", "does not divide the 2 ranks"),
        (3, "--tp 3 --seq-len 33", "KV heads, ranks per node and --seq-len: (2, 3, 33)"),
        (2, "--tp 2 --seq-len 31", "KV heads, ranks per node and --seq-len: (2, 2, 31)"),
        (1, "--tp 0", "--tp is 0"),
    ],
)
def test_invalid_layout_is_refused_before_weights_load(ranks, flags, expected, toy_model, out):
    edit = append_code("def parallelize(model, job):\n    raise AssertionError")
    layout = Layout(TENSOR.chapter, ranks, flags)
    assert expected in get_error_message(layout, out, model=toy_model(), edit=edit)


REPORT_STAGES = """
def parallelize(model, job, parallelize=parallelize):
    parallelize(model, job)
    count = sum(not block.mlp.up_proj.weight.is_meta for block in model.model.layers)
    print(f"rank {os.environ['RANK']} has {count} blocks\\n", end="", flush=True)
    sys.exit(0)
"""


def test_stages_are_balanced_for_the_embedding_and_the_head(toy_model, out):
    """This LM head has as many weights as three blocks."""
    model = toy_model(num_hidden_layers=10, vocab_size=730)
    layout = Layout(PIPELINE.chapter, 3, "--pp 3")
    job = run_chapter(layout, out, model=model, edit=append_code(REPORT_STAGES))
    assert dict(re.findall(r"rank (\d) has (\d+) blocks", job.output)) == {
        "0": "4",
        "1": "5",
        "2": "1",
    }


COUNT_BLOCKS = """
from transformers.models.llama.modeling_llama import LlamaAttention
def forward(*args, real=LlamaAttention.forward, **kwargs):
    print("attention ran", flush=True)
    return real(*args, **kwargs)
LlamaAttention.forward = forward
"""


def test_recompute_runs_each_block_once_more(tmp_path):
    layout, settings = Layout(FSDP.chapter, 1), {"max_steps": 1, "prelude": COUNT_BLOCKS}
    jobs = [
        run_chapter(layout, tmp_path / str(on), recompute=on, **settings) for on in (None, True)
    ]
    plain, recomputed = (job.output.count("attention ran") for job in jobs)
    assert recomputed - plain == 4 * 6  # blocks times micro-batches


REPORT_PEAK = """
import ctypes, pathlib, torch.distributed as dist
ctypes.CDLL(None).mallopt(-3, 65536)  # glibc returns freed tensors, so resident means live
def reset_peak(*args, real=dist.init_process_group, **kwargs):
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # forget the peak of the fork's parent
    real(*args, **kwargs)
def report_peak(real=dist.destroy_process_group):
    print(pathlib.Path("/proc/self/status").read_text(), flush=True)
    real()
dist.init_process_group, dist.destroy_process_group = reset_peak, report_peak
"""


@only_if_all
def test_no_rank_ever_holds_the_whole_state(toy_model, tmp_path):
    """Weights, gradients and AdamW's two moments take 16 bytes for each weight that a rank has.
    The peak counts load, save and export; a toy's peak stands for the libraries' share."""
    shape = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 24}
    large_model = toy_model(**shape)
    state_bytes = 16 * load_exported_model(large_model).num_parameters()

    def measure_peak(model):
        settings = {"max_steps": 2, "global_batch_size": 4, "micro_batch_size": 1, "seq_len": 8}
        job = run_chapter(
            Layout(FSDP.chapter, 4),
            tmp_path / model.name,
            model=model,
            eval_fraction=0,
            prelude=REPORT_PEAK,
            **settings,
        )
        return 1024 * max(map(int, re.findall(r"VmHWM:\s+(\d+)", job.output)))

    # The whole model in fp32 would add another state_bytes / 4.
    assert (
        0.9 * state_bytes / 4
        < measure_peak(large_model) - measure_peak(toy_model())
        < 1.75 * state_bytes / 4
    )
