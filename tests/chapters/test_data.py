"""Which sequences of tokens a user's files become, and in which order they are trained on."""

import bz2
import gzip
import json
import os
import random
import re
import shutil
from itertools import chain
from pydoc_data.topics import topics

import datasets
import pytest
import tokenizers
import transformers
from support.harness import (
    CHAPTERS,
    SINGLE,
    Layout,
    assert_same_run,
    get_error_message,
    include_if_all,
    run_chapter,
    run_suggested_prepare,
)
from support.probes import RECORD_INPUTS, get_model_inputs, load_token_rows
from support.toys import create_packed_rows, load_exported_model, read_stored_tensors, write_jsonl

DOCUMENTS = ["None", "NA", "007", "2020-01-01", 'a, "b";\tc', "two\nlines", "café 日本"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
DEFAULT_BATCHES = dict.fromkeys(["global_batch_size", "micro_batch_size"])


def load_tokens(data, **settings):
    train_rows, _ = load_token_rows(data=data, **{"seq_len": 2048} | settings)
    return list(chain(*train_rows))


def encode_bytes(documents):
    """Return the tiny model's tokens: each byte plus 3, and EOS after each document."""
    return [token for text in documents for token in [*(byte + 3 for byte in text.encode()), 1]]


def test_json_lines_variants_give_the_same_tokens(tmp_path):
    files = {
        "lines.jsonl": JSONL.encode(),
        "lines.json": JSONL.encode(),
        "windows.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n") + '{"text": null}').encode(),
        "a [1] $x*.jsonl": JSONL.encode(),
        "lines.jsonl.gz": gzip.compress(JSONL.encode()),
        "lines.jsonl.bz2": bz2.compress(JSONL.encode()),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert load_tokens([tmp_path / name for name in files]) == encode_bytes(DOCUMENTS * len(files))


def test_parquet_and_arrow_files_are_read(tmp_path):
    table = datasets.Dataset.from_list(RECORDS)
    table.to_parquet(tmp_path / "table [1].parquet")
    table.save_to_disk(tmp_path / "saved")
    paths = [tmp_path / "table [1].parquet", *tmp_path.glob("saved/*.arrow")]
    assert load_tokens(paths) == encode_bytes(DOCUMENTS * 2)


def test_each_file_of_several_names_and_globs_is_read_once(tmp_path):
    (tmp_path / "a.txt").write_text("one\n\n")
    (tmp_path / "test_notes.md").write_text("two")
    (tmp_path / "test_text.txt.gz").write_bytes(gzip.compress(b"three"))
    (tmp_path / "link.txt").symlink_to("a.txt")
    tokens = load_tokens(["a.txt", "test_*", "./a.txt", "link.txt"], directory=tmp_path)
    assert tokens == encode_bytes(["one\n\n", "two", "three"])


def test_json_dates_stay_text_and_a_column_may_appear_late(tmp_path):
    records = [{"body": "2020-01-01"}, {"body": "2020-01-02", "more": {"a": 1}}]
    tokens = load_tokens(write_jsonl(tmp_path / "dates.jsonl", records), text_column="body")
    assert tokens == encode_bytes(["2020-01-01", "2020-01-02"])


def write_directory(path):
    path.mkdir()
    (path / "a.jsonl").write_text(JSONL)


# The scripts do not read these. Each function writes DOCUMENTS in one such format.
OTHER_FORMATS = {
    "./-my table.csv": lambda path: datasets.Dataset.from_list(RECORDS).to_csv(path),
    "array.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": RECORDS})),
    "header.jsonl": lambda path: path.write_text(JSONL.replace('"text"', '" Text"')),
    "directory": write_directory,
    "saved": lambda path: datasets.Dataset.from_list(RECORDS).save_to_disk(path),
}


@pytest.mark.parametrize(
    "name", [*[*OTHER_FORMATS][::4], *include_if_all(*[*OTHER_FORMATS][1:4], "saved")]
)
def test_other_format_is_refused_with_a_prepare_command_that_works(name, tmp_path, out):
    OTHER_FORMATS[name](tmp_path / name)
    message = get_error_message(SINGLE, out, data=name, seq_len=128, directory=tmp_path)
    prepared = run_suggested_prepare(message, tmp_path)
    assert load_tokens(prepared, seq_len=None) == encode_bytes(DOCUMENTS)


@pytest.mark.parametrize("model", ["tiny", "llama"])
def test_special_token_in_text_stays_text_by_default(model, toy_model, tmp_path):
    (path := tmp_path / "a.txt").write_text("10</s> 8")
    settings = {"model": model if model == "tiny" else toy_model(), "seq_len": 32}
    assert load_tokens(path, **settings).count(1) == 1
    assert load_tokens(path, special_tokens=True, **settings).count(1) == 2


def save_trained_tokenizer(tokenizer, directory):
    """Save a tokenizer that pads with its EOS token, as many published ones do."""
    tokenizer.train_from_iterator(topics.values(), 1500, special_tokens=["<unk>", "</s>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "pad_token": "</s>",
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


@pytest.fixture(scope="module")
def byte_level_bpe(tmp_path_factory):
    return save_trained_tokenizer(
        tokenizers.ByteLevelBPETokenizer(), tmp_path_factory.mktemp("bpe")
    )


@pytest.fixture(scope="module")
def metaspace_bpe(tmp_path_factory):
    """It prepends a space to each text that it encodes, as Llama 2's tokenizer does."""
    tokenizer = tokenizers.SentencePieceBPETokenizer()
    return save_trained_tokenizer(tokenizer, tmp_path_factory.mktemp("metaspace"))


@pytest.mark.parametrize("tokenizer_name", ["byte_level_bpe", "metaspace_bpe"])
def test_long_document_gets_the_same_tokens_as_in_one_call(tokenizer_name, request, tmp_path):
    generator = random.Random(0)
    runs = [generator.choice([" ", "\n", "a", "é ", "a.", "日本。", "\n  "]) for _ in range(30)]
    documents = ["".join(topics.values())[:100_000]]
    documents += ["x" + "".join(run * generator.randint(1, 9000) for run in runs)]
    directory = request.getfixturevalue(tokenizer_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    expected = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(documents).input_ids]
    (tmp_path / "a.txt").write_text(documents[0])
    write_jsonl(tmp_path / "b.jsonl", [{"text": documents[1]}])
    assert load_tokens(str(tmp_path / "?.*"), tokenizer=directory) == list(chain(*expected))


FAIL_ON_READ = "import pyarrow; pyarrow.input_stream = None"


def test_text_is_tokenized_again_only_if_its_content_changes(tmp_path):
    (path := tmp_path / "text.txt").write_text("first")
    assert load_tokens(path) == encode_bytes(["first"])
    assert load_tokens(path, prelude=FAIL_ON_READ) == encode_bytes(["first"])
    status = path.stat()
    path.write_text("other")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load_tokens(path) == encode_bytes(["other"])


def test_padding_marked_by_an_attention_mask_is_dropped(tmp_path):
    rows = [{"input_ids": [0, 0, 7, 8], "attention_mask": [0, 0, 1, 1]}]
    rows += [{"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0]}]
    assert load_tokens(write_jsonl(tmp_path / "ids.jsonl", rows)) == [7, 8, 5, 6]


def run_on_numbered_rows(row_count, out, **settings):
    """Return the job, and the numbers of the training and the validation rows in order of use."""
    rows = [{"input_ids": [3 + number // 300, 3 + number % 300]} for number in range(row_count)]
    data = write_jsonl(out.parent / "ids.jsonl", rows)
    settings = {"data": data, "seq_len": None, "prelude": RECORD_INPUTS} | settings
    job = run_chapter(SINGLE, out, **settings)
    splits = [get_model_inputs(job, is_training) for is_training in (True, False)]
    return job, *([300 * (high - 3) + low - 3 for high, low in rows] for rows in splits)


def test_each_epoch_takes_each_row_once_in_a_new_order(out):
    settings = {"global_batch_size": 4, "micro_batch_size": 4, "max_steps": 13}
    _, trained, validation = run_on_numbered_rows(28, out, eval_fraction=0.07, **settings)
    first, second = trained[:26], trained[26:]
    assert sorted(first) == sorted(second) != first != second
    assert sorted(first + validation) == list(range(28))


def test_validation_rows_come_from_all_parts_of_the_data(out):
    settings = {"eval_fraction": None, "max_steps": 1, "micro_batch_size": 12}
    _, _, validation = run_on_numbered_rows(2000, out, **settings)
    assert [number // 50 for number in validation] == list(range(40))


@pytest.mark.parametrize("row_count", [2, 11, 100, *include_if_all(27, 600)])
def test_defaults_train_on_all_of_a_small_dataset(row_count, out):
    settings = DEFAULT_BATCHES | {"max_steps": None, "eval_fraction": None}
    job, trained, validation = run_on_numbered_rows(row_count, out, **settings)
    assert sorted([*set(trained), *validation]) == list(range(row_count))
    assert len(job.metrics) >= min(32, 3 * len(set(trained)))
    assert len(trained) <= 3 * len(set(trained))


@pytest.mark.parametrize(
    "layout",
    [CHAPTERS[1], *include_if_all(Layout(CHAPTERS[5].chapter, 4, "--pp 2 --tp 2"))],
    ids=str,
)
def test_default_batch_may_have_fewer_rows_than_ranks(layout, chapter_01, tmp_path, out):
    data = write_jsonl(tmp_path / "rows.jsonl", create_packed_rows(9))
    settings = DEFAULT_BATCHES | {"data": data}
    assert_same_run(run_chapter(layout, out, **settings).metrics, chapter_01(**settings).metrics)


def test_tokenized_data_sets_seq_len_and_epochs_set_max_steps(tmp_path, out):
    data = write_jsonl(tmp_path / "ids.jsonl", create_packed_rows(38))
    job = run_chapter(SINGLE, out, data=data, seq_len=None, max_steps=None, epochs=2)
    assert "37 sequences, and 1 for validation" in job.output
    assert json.loads(re.search("settings: (.*)", job.output)[1])["seq_len"] == 32
    assert len(job.metrics) == 7  # A third epoch fills the last step.


@pytest.fixture
def config_directory(tmp_path):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    transformers.LlamaConfig(num_hidden_layers=1, **shape).save_pretrained(tmp_path / "config")
    return tmp_path / "config"


def test_config_from_scratch_adopts_the_users_tokenizer(byte_level_bpe, config_directory, out):
    settings = {"model": config_directory, "from_scratch": True, "tokenizer": byte_level_bpe}
    (data := out.parent / "a.txt").write_text(topics["class"])
    run_chapter(SINGLE, out, data=data, lr=0, max_steps=1, **settings)
    model = load_exported_model(out / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    assert model.config.vocab_size == len(tokenizer) == 1500
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids("</s>")
    # The tokenizer pads with EOS. As the embedding's padding_idx, EOS would be zero and frozen.
    assert model.get_input_embeddings().padding_idx is None
    assert read_stored_tensors(out / "model")["model.embed_tokens.weight"].norm(dim=1).all()


def test_bare_tokenizer_file_is_refused_with_a_prepare_command_that_works(
    byte_level_bpe, config_directory, tmp_path, out
):
    tokenizer_file = shutil.copy(byte_level_bpe / "tokenizer.json", tmp_path)
    (tmp_path / "a.txt").write_text(topics["class"])
    settings = {"model": config_directory, "from_scratch": True, "max_steps": 1}
    message = get_error_message(
        SINGLE, out, data="a.txt", tokenizer=tokenizer_file, directory=tmp_path, **settings
    )
    run_chapter(SINGLE, out, data=run_suggested_prepare(message, tmp_path), **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    expected = tokenizers.Tokenizer.from_file(tokenizer_file).encode("def f(x): return").ids
    assert tokenizer("def f(x): return").input_ids == expected
