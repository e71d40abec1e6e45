"""Bad input ends in one message that names the cause, and leaves an existing run unchanged."""

import json
import shutil

import pytest
import safetensors.torch
from support.harness import (
    CHAPTERS,
    SINGLE,
    Layout,
    get_error_message,
    read_files,
    sample_chapters_from,
    sampled_chapters,
)

FLAGS = [
    ({"model": "no-such/model"}, "cannot download no-such/model"),
    ({"tokenizer": "no-such/tokenizer"}, "cannot download no-such/tokenizer"),
    ({"data": "missing.txt"}, "no file missing.txt"),
    ({"data": "no-such/dataset"}, "cannot read no-such/dataset"),
    ({"seq_len": 5000}, "max_position_embeddings, 2048"),
    ({"micro_batch_size": 5}, "[1, 2, 3, 4, 6, 12]"),
    ({"global_batch_size": 100_000}, "less than a batch of 100000"),
    ({"epochs": 0, "max_steps": None}, "--epochs is 0"),
    ({"keep": 0}, "--keep is 0"),
    ({"lr": "nan"}, "--lr is nan"),
    ({"eval_fraction": 1}, "--eval-fraction is 1"),
    ({"skip_steps": 0}, "--skip-steps"),
]


def repeat_record(**record):
    return (json.dumps(record) + "\n").encode() * 20


FILES = [
    ("empty.txt", b"", "no targets"),
    ("short.txt", b"word " * 20, "less than a batch of 12"),
    ("columns.jsonl", repeat_record(document="a", summary="b"), "['document', 'summary']"),
    ("surrogate.jsonl", repeat_record(text="half \ud83d"), "surrogate"),
    ("latin.txt", "café ".encode("latin-1") * 500, "'utf-8' codec"),
    ("wide.txt", "some words".encode("utf-16-le"), "UTF-16"),
    ("broken.jsonl", b'{"text": "a"}\n{"text": \n', "Expecting value"),
    ("numbers.jsonl", repeat_record(text=7), "not int"),
    ("sheet.xlsx", b"PK", "not a text, JSON Lines or Parquet file"),
    ("ids.jsonl", repeat_record(input_ids=[1, 384]), "token id 384"),
    ("labels.jsonl", repeat_record(input_ids=[1, 2], labels=[1, -1]), "token id -1"),
    ("ragged.jsonl", repeat_record(input_ids=[1, 2], labels=[1]), "did not match"),
    ("ignored.jsonl", repeat_record(input_ids=[1, 2], labels=[1, -100]), "no targets"),
    ("positions.jsonl", repeat_record(input_ids=[1, 2], position_ids=[0, 2048]), "position_ids"),
    ("long.jsonl", repeat_record(input_ids=[5] * 40), "between the data's 40 and"),
]


@pytest.fixture
def existing_run(chapter_01, out):
    shutil.copytree(chapter_01().out, out)
    files_before = read_files(out)
    yield out
    assert read_files(out) == files_before


@pytest.mark.parametrize(("settings", "cause"), FLAGS, ids=[next(iter(flag)) for flag, _ in FLAGS])
def test_invalid_flag_is_refused_with_its_cause(settings, cause, out):
    assert cause in get_error_message(SINGLE, out, **settings)


@pytest.mark.parametrize(("name", "content", "cause"), FILES, ids=[name for name, *_ in FILES])
def test_invalid_file_is_refused_with_its_cause(name, content, cause, tmp_path, existing_run):
    (tmp_path / name).write_bytes(content)
    assert cause in get_error_message(SINGLE, existing_run, data=tmp_path / name)


@sample_chapters_from("02")
def test_all_ranks_together_print_one_message(layout, existing_run):
    assert "missing.txt" in get_error_message(layout, existing_run, data="missing.txt")
    assert "--seed" in get_error_message(layout, existing_run, seed=5)


def test_batch_must_divide_among_the_ranks(existing_run):
    message = get_error_message(CHAPTERS[1], existing_run, global_batch_size=13)
    assert "--global-batch-size is 13. Use a multiple of 2" in message


def test_distributed_chapter_asks_for_torchrun(existing_run):
    assert "torchrun" in get_error_message(Layout(CHAPTERS[1].chapter), existing_run)


@sampled_chapters
def test_missing_weight_is_refused(layout, toy_model, tmp_path, out):
    model = shutil.copytree(toy_model(), tmp_path / "model")
    weights = safetensors.torch.load_file(model / "model.safetensors")
    del weights["model.layers.3.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert "layers.3.mlp.up_proj" in get_error_message(layout, out, model=model)


@pytest.mark.parametrize(
    ("file_name", "changes", "cause"),
    [
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantized"),
        ("config.json", {"intermediate_size": 40}, "another shape"),
        ("adapter_config.json", {}, "peft adapter"),
    ],
)
def test_untrainable_model_is_refused(file_name, changes, cause, toy_model, tmp_path, out):
    model = shutil.copytree(toy_model(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / file_name).write_text(json.dumps(config | changes))
    assert cause in get_error_message(SINGLE, out, model=model)


def test_router_loss_is_refused_and_names_the_moe_extra(toy_model, out):
    model = toy_model("mixtral", output_router_logits=True)
    assert "ladder copy moe" in get_error_message(SINGLE, out, model=model)


def test_custom_model_code_is_never_run(tmp_path, out):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert "custom code" in get_error_message(SINGLE, out, model=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_model_without_tokenizer_files_is_refused(toy_model, tmp_path, out):
    ignore = shutil.ignore_patterns("*token*")
    model = shutil.copytree(toy_model("gpt2"), tmp_path / "model", ignore=ignore)
    assert "--tokenizer" in get_error_message(SINGLE, out, model=model)
