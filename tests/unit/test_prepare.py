"""`ladder prepare` on chats: what is trained on, what is left out, and who takes the result."""

import json
import random
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import (
    create_chat,
    create_chat_model,
    create_chat_tokenizer,
    create_template,
    decode_targets,
    get_real_template,
    read_examples,
    read_prepared_rows,
    start_prepare,
    write_csv,
)
from support.harness import (
    CHAPTERS,
    ROOT,
    SINGLE,
    Job,
    get_error_message,
    include_if_all,
    run_chapter,
    run_suggested_prepare,
    start_ladder,
)
from support.toys import load_exported_model, write_jsonl
from transformers import AutoTokenizer

from llm_ladder.data.packing import pack_examples, split_examples
from llm_ladder.errors import UsageError
from llm_ladder.models import tokenizer as tokenizer_module

PAIRS = [("None", "NA"), ("007", "1.50"), ('a, "b"; c', "two\nlines"), ("café", "日本")]
HALF_SURROGATE = rb'{"prompt": "half an emoji: \ud83d", "completion": "b"}'
HYBRID_MODEL = ROOT / "tests/fixtures/format-2/qwen3_5"


def write_chats(path, pairs):
    return write_jsonl(path, [{"messages": create_chat(*texts)} for texts in pairs])


def generate_answer(model, prompt):
    return start_ladder("generate", model, "--prompt", prompt).wait_for_success().output


def test_every_table_format_gives_the_same_rows(toy_model, tmp_path):
    records = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
    header = ("prompt", "completion")
    windows_pairs = [(prompt, answer.replace("\n", "\r\n")) for prompt, answer in PAIRS]
    excel_rows = [(" Prompt", "COMPLETION"), *windows_pairs, ()]
    chat_rows = [[json.dumps(create_chat(*pair))] for pair in PAIRS]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "e.parquet")
    files = [
        write_csv(tmp_path / "a.csv", [header, *PAIRS], lineterminator="\n"),
        write_csv(tmp_path / "b.csv", excel_rows, "utf-8-sig", delimiter=";"),
        write_csv(tmp_path / "c.tsv", [header, *PAIRS], delimiter="\t"),
        write_jsonl(tmp_path / "d.jsonl", records),
        tmp_path / "e.parquet",
        write_csv(tmp_path / "f.csv", [["messages"], *chat_rows]),
    ]
    for job in [start_prepare(tmp_path / file.stem, toy_model(), file) for file in files]:
        assert "User: None\n\nAssistant:[[ NA</s>]]" in job.wait_for_success().output
    assert decode_targets(tmp_path / "a") == sorted(f" {answer}</s>" for _, answer in PAIRS)
    assert len({(tmp_path / file.stem / "rows-000000.arrow").read_bytes() for file in files}) == 1


@pytest.mark.parametrize(
    ("content", "answers"),
    [
        ("m.content", ["one<end>two<end>"]),
        # As in reasoning models, this template renders earlier answers unlike the last one.
        ("m.content ~ ('!' if loop.last and m.role[0] == 'a')", ["one!<end>", "two!<end>"]),
    ],
)
def test_each_answer_follows_its_inference_prompt(content, answers, toy_model, tmp_path, out):
    model = create_chat_model(toy_model(), tmp_path / "model", create_template(content))
    messages = create_chat("s", "1", "one", "2", "two")
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}])
    start_prepare(out, model, data).wait_for_success()
    assert decode_targets(out) == answers
    tokenizer = AutoTokenizer.from_pretrained(out)
    for history in (messages[:2], messages[:4]):
        prompt_ids = tokenizer.apply_chat_template(history, add_generation_prompt=True).input_ids
        length = len(prompt_ids)
        assert prompt_ids.count(tokenizer.bos_token_id) == 1
        assert any(
            token_ids[:length] == prompt_ids and labels[length - 1] == -100 != labels[length]
            for token_ids, labels in read_examples(out)
        )


def test_skipped_records_are_counted_and_located(toy_model, tmp_path, out):
    pairs = [
        ("ok", "fine"),
        ("x" * 60, "cut"),
        ("no answer", " "),
        ("a </s>", "b"),
        ("y" * 99, "c"),
    ]
    rows = [("q", "a", "Label"), *((*pair, "TRUE") for pair in pairs), ("ok", "rude", "FALSE")]
    data = write_csv(tmp_path / "d.csv", rows)
    flags = "--prompt-column", "Q", "--completion-column", "a", "--drop-where", "Label=False"
    output = start_prepare(out, toy_model(), data, flags=flags).wait_for_success().output
    assert "Used 1 of 6" in output
    assert "2 longer than --seq-len (first: d.csv, line 3)" in output
    assert "1 with an empty prompt or answer" in output
    assert "1 with a special token" in output
    assert "1 with label=false (first: d.csv, line 7)" in output
    assert decode_targets(out) == [" fine</s>"]


MASKED_ANSWER = [{"role": "user", "content": "q"}, {"role": "gpt", "value": "a", "train": False}]
INVALID_INPUTS = [
    ("a.csv", b"document,summary\na,b\n", "['document', 'summary']"),
    ("a.csv", b"prompt,completion\n", "no record is usable"),
    ("a.csv", b"prompt,completion\n" + b"x" * 99 + b",y\n", "1 longer than --seq-len"),
    ("a.csv", b"prompt,completion\n" + (b"a" * 999 + b",b\n") * 600 + b"caf\xe9,b\n", "UTF-8"),
    ("a.jsonl", b'{"messages": [{"says": "a"}]}', "a.jsonl, line 1"),
    ("a.jsonl", b'{"prompt": "a", "completion": "b"}\n' * 2 + HALF_SURROGATE, "a.jsonl, line 3"),
    ("a.jsonl", b'{"messages": [{"role": "user", "content": "a", "weight": 0.5}]}', "0 or 1"),
    ("a.jsonl", b'{"messages": [{"role": "bot", "content": "a"}]}', "role 'bot'"),
    ("a.jsonl", b'{"prompt": "a", "completion": 1.50}', "not text"),
    ("a.jsonl", json.dumps({"messages": MASKED_ANSWER}).encode(), "answer's 'train' is false"),
    ("a.jsonl", b'{"input_ids": [5, 6], "labels": [-100, -100]}', "nothing to train on"),
]


@pytest.mark.parametrize(
    ("name", "content", "cause"), INVALID_INPUTS, ids=[case[2] for case in INVALID_INPUTS]
)
def test_prepare_rejects_invalid_input_and_writes_nothing(
    name, content, cause, toy_model, tmp_path, out
):
    data = tmp_path / name
    data.write_bytes(content)
    assert cause in start_prepare(out, toy_model(), data).get_error_message()
    assert list(tmp_path.iterdir()) == [data]


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([256, 512, 2048]), st.integers(2, 8), st.integers())
def test_packing_fills_the_sequences_and_loses_no_example(length, divisor, seed):
    generator = random.Random(seed)
    sizes = [generator.randint(5, length // divisor) for _ in range(3000)]
    examples = []
    for index, size in enumerate(sizes):
        tokens = np.full(size, index)
        examples.append({"tokens": tokens, "labels": tokens, "record_ids": np.array([index])})
    rows = list(pack_examples(examples, length))
    unpacked_sizes = {}
    for row in rows:
        for example, record_id in zip(split_examples(row), row["record_ids"], strict=True):
            assert example["tokens"][0] == example["tokens"][-1] == record_id
            assert record_id not in unpacked_sizes
            unpacked_sizes[record_id] = len(example["tokens"])
    assert unpacked_sizes == dict(enumerate(sizes))
    assert max(len(row["tokens"]) for row in rows) <= length
    assert sum(sizes) >= 0.97 * length * len(rows)


def test_prepare_unpacks_for_a_family_that_mixes_examples(toy_model, tmp_path, out):
    chats = write_chats(tmp_path / "a.jsonl", [(f"q{index}", "a") for index in range(24)])
    packed = tmp_path / "packed"
    start_prepare(packed, ROOT / "tests/fixtures/format-2/model", chats).wait_for_success()
    output = start_prepare(tmp_path / "direct", HYBRID_MODEL, chats).wait_for_success().output
    assert "each has a sequence of its own" in output

    settings = {"model": HYBRID_MODEL, "seq_len": None, "max_steps": 1}
    message = get_error_message(SINGLE, out, data=packed, **settings)
    converted = run_suggested_prepare(message, tmp_path)
    rows = read_prepared_rows(converted)
    assert len(read_prepared_rows(packed)) < len(rows) == 24
    assert sorted(map(str, rows)) == sorted(map(str, read_prepared_rows(tmp_path / "direct")))
    run_chapter(SINGLE, out, data=converted, **settings)


def test_chapter_rejects_data_prepared_for_another_model_or_release(toy_model, tmp_path, out):
    table = write_csv(tmp_path / "a.csv", [("prompt", "completion"), *PAIRS * 20])
    data = tmp_path / "data"
    start_prepare(data, toy_model(), table).wait_for_success()
    assert "exists already" in start_prepare(data, toy_model(), table).get_error_message()
    assert "another vocabulary" in get_error_message(SINGLE, out, data=data, seq_len=64)
    assert "--seq-len is 32" in get_error_message(SINGLE, out, data=data, model=toy_model())
    manifest = json.loads((data / "prepared.json").read_text())
    (data / "prepared.json").write_text(json.dumps(manifest | {"format": 4}))
    assert "format 4" in get_error_message(SINGLE, out, data=data, model=toy_model())


@pytest.mark.parametrize(
    ("has_template", "layout"),
    [(False, SINGLE), (True, SINGLE), *include_if_all((True, CHAPTERS[3]))],
)
def test_fine_tuned_model_answers_and_stops(has_template, layout, toy_model, tmp_path, out):
    pairs = [("cat", "meow"), ("dog", "woof woof"), ("cow", "moo")]
    model = toy_model(num_hidden_layers=1)
    if has_template:
        model = create_chat_model(model, tmp_path / "model")
    chats = write_chats(tmp_path / "a.jsonl", pairs * 20)
    start_prepare(tmp_path / "data", model, chats).wait_for_success()
    settings = {"seq_len": None, "max_steps": 70, "lr": 1e-2, "micro_batch_size": None}
    run_chapter(layout, out, model=model, data=tmp_path / "data", **settings)
    for prompt, answer in pairs[1:]:
        assert generate_answer(out / "model", prompt) == answer + "\n"

    # Any other server needs only what is in model/.
    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    inputs = tokenizer.apply_chat_template(
        create_chat("dog", "")[:1], add_generation_prompt=True, return_tensors="pt"
    )
    output_ids = load_exported_model(out / "model").generate(**inputs, max_new_tokens=20)
    answer = tokenizer.decode(output_ids[0, inputs.input_ids.shape[1] :])
    assert answer == ("woof woof<end>" if has_template else " woof woof</s>")


def test_report_names_unused_input_and_its_command_trains(toy_model, tmp_path):
    records = [
        {"messages": create_chat("q", f"r{index}"), "id": index, "tools": [{"name": "f"}]}
        for index in range(9)
    ]
    (tmp_path / "my chats").mkdir()
    write_jsonl(tmp_path / "my chats/train.jsonl", records)
    write_jsonl(tmp_path / "my chats/test.jsonl", records[:2])
    bare_tokenizer = toy_model() / "tokenizer.json"
    command = "prepare", "my chats", "--model", toy_model(), "--seq-len", 64
    job = start_ladder(
        *command, "--tokenizer", bare_tokenizer, "--out=my $data", directory=tmp_path
    )
    output = job.wait_for_success().output
    assert "Used 9 of 9" in output
    assert "Did not read my chats/test.jsonl" in output
    assert "from the column 'id', in 9" in output
    assert "from the field 'tools', in 9" in output
    job = start_ladder(*command, "--split", "test", "--out", "test", directory=tmp_path)
    assert "Used 2 of 2" in job.wait_for_success().output

    launcher, *flags = shlex.split(output.splitlines()[-1])
    assert launcher == str(ROOT / SINGLE.chapter / "launch.sh")
    command = ["python3", ROOT / SINGLE.chapter / "train_llm.py", *flags]
    job = Job(command, tmp_path / "runs/my $data", tmp_path, cold=False)
    assert len(job.wait_for_success().metrics) > 5


def test_sentencepiece_only_tokenizer_names_the_missing_package(toy_model, tmp_path, monkeypatch):
    shutil.copy(toy_model() / "config.json", tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\xff")
    monkeypatch.setattr(tokenizer_module, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="pip install sentencepiece"):
        tokenizer_module.load_tokenizer(tmp_path)


def fill_added_token_rows(model, weight_name, value):
    weights = safetensors.torch.load_file(model / "model.safetensors")
    weights[weight_name][259:] = value
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("cause", ["beyond the model's 259 embeddings", "embeddings are zero"])
def test_tokens_without_an_embedding_are_named_or_given_one(cause, toy_model, tmp_path, out):
    is_beyond_vocabulary = "beyond" in cause
    base_model = toy_model(vocab_size=259) if is_beyond_vocabulary else toy_model()
    model = create_chat_model(base_model, tmp_path / "model")
    if not is_beyond_vocabulary:
        fill_added_token_rows(model, "model.embed_tokens.weight", 0)
    chats = write_chats(tmp_path / "a.jsonl", [("q", "r")] * 60)
    data = tmp_path / "data"
    message = start_prepare(data, model, chats).get_error_message()
    assert "<end>, <turn>" in message
    assert cause in message
    assert not data.exists()
    start_prepare(tmp_path / "new", model, chats, flags=["--from-scratch"]).wait_for_success()

    repaired_model = tmp_path / "repaired"
    job = start_prepare(data, model, chats, flags=["--mended-model", repaired_model])
    assert f"--model {repaired_model} " in job.wait_for_success().output
    original = load_exported_model(model).get_input_embeddings().weight
    repaired = load_exported_model(repaired_model).get_input_embeddings().weight
    assert torch.equal(original[:259], repaired[:259])
    assert not torch.equal(repaired[259], repaired[260])
    other_chats = write_chats(tmp_path / "b.jsonl", [("p", "s")])
    start_prepare(tmp_path / "validation", repaired_model, other_chats).wait_for_success()
    settings = {"seq_len": None, "lr": 1e-2, "eval_data": tmp_path / "validation"}
    metrics = run_chapter(SINGLE, out, model=repaired_model, data=data, **settings).metrics
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert metrics[0]["grad_norm"] < 100


@pytest.mark.parametrize("uses_other_tokenizer", [False, True])
def test_base_model_stops_with_its_own_eos(uses_other_tokenizer, toy_model, tmp_path, out):
    model = toy_model()
    flags = []
    if uses_other_tokenizer:
        create_chat_tokenizer(model, create_template()).save_pretrained(tmp_path / "tokenizer")
        flags = ["--tokenizer", tmp_path / "tokenizer"]
    else:  # Tokens that were never a target end up with equal rows in the LM head.
        model = create_chat_model(model, tmp_path / "model")
        fill_added_token_rows(model, "lm_head.weight", torch.linspace(-1, 1, 32))
    texts = "1", "one", "2", "two"
    job = start_prepare(out, model, write_chats(tmp_path / "a.jsonl", [texts]), flags=flags)
    assert "never learned to stop at <end>" in job.wait_for_success().output
    assert decode_targets(out) == ["one</s>two</s>"]
    tokenizer = AutoTokenizer.from_pretrained(out)
    ((token_ids, _),) = read_examples(out)
    text = tokenizer.apply_chat_template(create_chat(*texts), tokenize=False)
    assert text == "</s><turn>u\n1<end>\n<turn>a\none</s>\n<turn>u\n2<end>\n<turn>a\ntwo</s>\n"
    assert tokenizer.decode(token_ids) + "\n" == text
    assert tokenizer.eos_token == "</s>"


@pytest.mark.parametrize(
    "family", ["qwen3", "deepseek_r1_distill", *include_if_all("glm4_7", "gemma3", "phi4")]
)
def test_real_template_gives_a_model_that_reasons_and_stops(family, toy_model, tmp_path, out):
    base_model = toy_model(num_hidden_layers=1, hidden_size=64)
    model = create_chat_model(base_model, tmp_path / "model", get_real_template(family))
    record = {"prompt": "cat", "completion": "meow", "reasoning_content": "purr"}
    data = tmp_path / "data"
    start_prepare(data, model, write_jsonl(tmp_path / "a.jsonl", [record] * 4)).wait_for_success()
    settings = {"seq_len": None, "max_steps": 60, "lr": 1e-2, "global_batch_size": 1}
    run_chapter(SINGLE, out, model=model, data=data, micro_batch_size=1, **settings)
    assert generate_answer(out / "model", "cat") == "(reasoning: purr)\nmeow\n"
