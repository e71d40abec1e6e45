"""model/ is the trained model under any transformers version, and the user's files are kept."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from support.harness import (
    CHAPTERS,
    SINGLE,
    get_error_message,
    include_if_all,
    read_files,
    read_relative_files,
    run_chapter,
    start_ladder,
)
from support.toys import (
    compute_reference_loss,
    create_packed_rows,
    load_exported_model,
    read_stored_tensors,
    write_jsonl,
)

TRANSFORMERS_4 = Path(sys.prefix, "transformers-4")  # `make test-cold` installs it
OTHER_FILES = {"preprocessor_config.json": '{"size":\t7}', "LICENSE": "Terms."}


@pytest.mark.parametrize("layout", [SINGLE, CHAPTERS[3]], ids=str)
def test_untrained_tensors_and_files_are_copied_unchanged(layout, toy_model, tmp_path, out):
    source = shutil.copytree(toy_model("mixtral", num_local_experts=4), tmp_path / "source")
    tensors = {
        k: t if "gate" in k else t.bfloat16() for k, t in read_stored_tensors(source).items()
    }
    tensors["model.visual.patch.weight"] = torch.randn(3, 5).half()  # which text never reaches
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    for name, text in (OTHER_FILES | {"private-notes.txt": "x"}).items():
        (source / name).write_text(text)
    run_chapter(layout, out, model=source, lr=0, max_steps=1)
    torch.testing.assert_close(read_stored_tensors(out / "model"), tensors, atol=0, rtol=0)
    for name in [*OTHER_FILES, "tokenizer.json", "generation_config.json"]:
        assert (out / "model" / name).read_bytes() == (source / name).read_bytes()
    assert not (out / "model/private-notes.txt").exists()
    modes = {file.stat().st_mode for file in [*(out / "model").iterdir(), out / "train.log"]}
    assert len(modes) == 1


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [("fp32", torch.float32, 1e-5), ("bf16", torch.bfloat16, 2e-3)],
)
def test_export_gives_the_logged_validation_loss(precision, dtype, tolerance, toy_model, out):
    """The learning rate is so low that bf16 cannot hold most of what the run learns."""
    rows = create_packed_rows(12)
    data = write_jsonl(out.parent / "train.jsonl", create_packed_rows(12, seed=1))
    eval_data = write_jsonl(out.parent / "validation.jsonl", rows)
    settings = {"data": data, "eval_data": eval_data, "lr": 3e-5, "precision": precision}
    job = run_chapter(SINGLE, out, model=toy_model(dtype=torch.bfloat16), **settings)
    model = load_exported_model(out / "model")
    assert model.dtype == dtype
    loss = compute_reference_loss(model.float(), rows).item()
    assert loss == pytest.approx(job.metrics[-1]["eval_loss"], abs=tolerance)


INFERENCE_SCRIPT = """
import json, sys, torch, transformers
results = [transformers.__version__]
for directory in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    ids = tokenizer("In  2027, a caf\\u00e9 had 15 cats.").input_ids
    turns = [{"role": "user", "content": "Hi"}]
    chat = tokenizer.chat_template and tokenizer.apply_chat_template(turns, tokenize=False)
    logits = model(torch.tensor([ids])).logits[0, -1].tolist()
    stops = tokenizer.eos_token_id, model.generation_config.eos_token_id
    results.append([ids, chat, stops, logits])
print(json.dumps(results))
"""


@pytest.mark.cold
def test_transformers_4_57_gets_the_same_tokens_and_logits(chapter_01, toy_model, tmp_path):
    assert TRANSFORMERS_4.exists(), "run `make test-cold`, which installs transformers 4.57"
    rope = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
    source = toy_model(rope_parameters=rope, initializer_range=0.2)
    pairs = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}] * 30)
    data, tokenizer_file = tmp_path / "data", tmp_path / "tokenizer.json"
    start_ladder(
        "prepare", pairs, "--model", source, "--seq-len", 32, "--out", data
    ).wait_for_success()
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(["In 2027, 2027 and 2027"], 280, special_tokens=["<|endoftext|>"])
    rules = tokenizers.pre_tokenizers
    bpe.pre_tokenizer = rules.Sequence([rules.Digits(True), rules.ByteLevel(False)])
    bpe.save(str(tokenizer_file))
    text = tmp_path / "text"
    flags = ["--model", source, "--from-scratch", "--tokenizer", tokenizer_file, "--seq-len", 32]
    start_ladder("prepare", *flags, "--out", text).wait_for_success()
    jobs = [
        chapter_01(),
        run_chapter(CHAPTERS[3], tmp_path / "chat", model=source, data=data, max_steps=1),
        run_chapter(
            SINGLE, tmp_path / "new", model=source, from_scratch=True, data=text, max_steps=1
        ),
    ]
    directories = [job.out / "model" for job in jobs]
    assert (directories[2] / "tokenizer.json").read_bytes() == tokenizer_file.read_bytes()

    def run_inference(path):
        command, env = [sys.executable, "-c", INFERENCE_SCRIPT, *directories], {"PYTHONPATH": path}
        return json.loads(subprocess.check_output(command, env=os.environ | env))

    (version, *old), (_, *new) = run_inference(str(TRANSFORMERS_4)), run_inference("")
    assert version.startswith("4.57") and transformers.__version__ > "5"
    assert new[1][1].startswith("User: Hi")
    for result, old_result in zip(new, old, strict=True):
        assert result[:-1] == old_result[:-1]
        assert result[-1] == pytest.approx(old_result[-1], abs=1e-4)


@pytest.mark.parametrize("family", ["gemma3_text", *include_if_all("olmo3", "phi")])
def test_rope_keys_for_transformers_4_change_nothing_under_5(family, toy_model, tmp_path, out):
    source = shutil.copytree(toy_model(family), tmp_path / "source")
    config = transformers.AutoConfig.from_pretrained(source)
    scaling = {"rope_type": "linear", "factor": 8.0, "rope_theta": 77.0}
    config.rope_parameters.get("full_attention", config.rope_parameters).update(scaling)
    config.save_pretrained(source)
    run_chapter(SINGLE, out, model=source, max_steps=1)
    exported = transformers.AutoConfig.from_pretrained(out / "model")
    assert exported.rope_parameters == config.rope_parameters
    assert json.loads((out / "model/config.json").read_text())["rope_theta"] == 77


def test_users_files_in_a_linked_model_directory_are_kept(tmp_path, out):
    (target := tmp_path / "elsewhere").mkdir()
    (target / ".git").mkdir()
    for name in ("README.md", ".git/HEAD", "model.gguf", "model-merged.safetensors"):
        (target / name).write_text(f"my {name}")
    out.mkdir()
    (out / "model").symlink_to(target)
    user_files = read_files(target)
    run_chapter(SINGLE, out)
    (target / "generation_config.json").write_text(edited := '{"eos_token_id": 1, "top_k": 7}')
    first = read_files(target)
    run_chapter(SINGLE, out)
    assert read_files(target) == first
    run_chapter(SINGLE, out, max_steps=7)
    assert (out / "model").is_symlink() and user_files.items() < read_files(target).items()
    assert (target / "generation_config.json").read_text() == edited
    assert json.loads((target / "training.json").read_text())["step"] == 7
    assert (weights := target / "model-00001.safetensors").read_bytes() != first[weights]


def test_weights_of_an_earlier_export_never_shadow_the_new_ones(chapter_01, out):
    shutil.copytree(chapter_01().out, out)
    for name in (
        "model.safetensors",
        "model-00001-of-00002.safetensors",
        "model-00099.safetensors",
    ):
        shutil.copy(out / "model/model-00001.safetensors", out / "model" / name)
    (out / "model/model.safetensors.index.json").write_text('{"weight_map": {"a": "missing"}}')
    run_chapter(SINGLE, out)
    assert read_relative_files(out / "model") == read_relative_files(chapter_01().out / "model")


def test_foreign_metrics_file_is_not_truncated(out):
    out.mkdir()
    (out / "metrics.jsonl").write_text(user_files := '{"step": 1, "accuracy": 0.9}\n')
    assert "metrics but no checkpoint" in get_error_message(SINGLE, out)
    assert (out / "metrics.jsonl").read_text() == user_files
