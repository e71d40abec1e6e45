"""`ladder prepare` on plain text: the sequences, a killed command, and mixtures."""

import json
import random
import shutil
import time
import zlib
from collections import Counter

import numpy as np
import pytest
import tokenizers
from support.chats import (
    create_chat,
    decode_targets,
    read_examples,
    read_prepared_rows,
    start_prepare,
    write_csv,
)
from support.harness import (
    ROOT,
    SINGLE,
    Job,
    assert_same_run,
    get_error_message,
    is_alive,
    read_relative_files,
    run_chapter,
    run_suggested_prepare,
)
from support.toys import create_packed_rows, write_jsonl
from transformers import AutoTokenizer

from llm_ladder.data.report import suggest_batch_size

FORMAT_1 = ROOT / "tests/fixtures/format-1"
# Small tasks, chunks and record batches, so that a small file takes the paths of a large one.
USE_SMALL_TASKS = """
import multiprocessing; multiprocessing.set_start_method("fork", force=True)
from llm_ladder.data import chunking, tasks
from llm_ladder.formats import prepared
chunking.CHUNK_CHARACTERS = 2000
tasks.TASK_CHARACTERS = 2000
prepared.TOKENS_PER_BATCH = 4096
prepared.BATCHES_PER_FILE = 3
"""
HANG_ON_MARKED_TASK = """
import time
from llm_ladder.data.workers import Worker
Worker.process_task = lambda self, task, original=Worker.process_task: (
    time.sleep(600) if "HANG" in str(task) else original(self, task)
)
"""


def start_with_small_tasks(out, model, *arguments, prelude=""):
    command = ["python3", ROOT / "llm_ladder/__main__.py", "prepare", *arguments]
    command += "--model", model, "--seq-len", 64, "--out", out
    return Job(command, out, out.parent, prelude=USE_SMALL_TASKS + prelude, cold=False)


def create_text(word_count, seed=0, letters="abcdefgh"):
    generator = random.Random(seed)
    return " ".join("".join(generator.choices(letters, k=4)) for _ in range(word_count))


def decode_rows(directory):
    token_ids = [row["tokens"] for row in read_prepared_rows(directory)]
    return AutoTokenizer.from_pretrained(directory).decode(token_ids)


def save_tokenizer_with_bos(directory):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([create_text(2000)], 380, special_tokens=["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    directory.mkdir()
    tokenizer.save(str(directory / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory


def test_text_gets_the_tokens_of_whole_documents_with_any_worker_count(toy_model, tmp_path, out):
    documents = [create_text(3000), "a literal </s> stays text", " "]
    documents += [create_text(9, seed) for seed in range(300)]
    documents.append(create_text(1500, 1) + "\n")
    (tmp_path / "a.txt").write_text(documents[0])
    write_jsonl(tmp_path / "b.jsonl", [{"text": text} for text in documents[1:]])
    flags = "a.txt", "b.jsonl", "--tokenizer", save_tokenizer_with_bos(tmp_path / "tokenizer")

    job = start_with_small_tasks(out, toy_model(), *flags, "--workers", 3).wait_for_success()
    assert "Used 303 of 304" in job.output
    assert "1 without any text (first: b.jsonl, line 2)" in job.output
    tokenizer = AutoTokenizer.from_pretrained(out)
    all_ids = tokenizer(list(filter(str.strip, documents)), split_special_tokens=True).input_ids
    expected = [token for token_ids in all_ids for token in [*token_ids, 1]]
    rows = read_prepared_rows(out)
    assert [token for row in rows for token in row["tokens"]] == expected
    assert expected.count(0) == expected.count(1) == 303
    assert not tokenizer.chat_template
    assert {len(row["tokens"]) for row in rows[:-1]} == {64}
    assert len(list(out.glob("rows-*"))) > 1
    assert all(row["checksum"] == zlib.crc32(np.array(row["tokens"], np.int64)) for row in rows)

    serial_out = tmp_path / "serial"
    start_with_small_tasks(serial_out, toy_model(), *flags, "--workers", 1).wait_for_success()
    assert read_relative_files(serial_out) == read_relative_files(out)
    parsed_out = tmp_path / "parsed"
    start_with_small_tasks(parsed_out, toy_model(), *flags, "--special-tokens").wait_for_success()
    assert sum(row["tokens"].count(1) for row in read_prepared_rows(parsed_out)) == 304


def prepare_by_printed_command(tmp_path, **settings):
    """Run the command that chapter 01 prints, and return the directory that it writes."""
    message = get_error_message(SINGLE, tmp_path / "refused", **settings)
    return run_suggested_prepare(message, tmp_path)


def test_spreadsheet_trains_like_its_text_by_the_printed_command(toy_model, tmp_path):
    documents = [create_text(20, seed) for seed in range(20)]
    table = write_csv(tmp_path / "my table.csv", [("id", "BODY"), *enumerate(documents)])
    jsonl = write_jsonl(tmp_path / "a.jsonl", [{"Body": text} for text in documents])
    settings = {"model": toy_model(), "text_column": "Body"}
    data = prepare_by_printed_command(tmp_path, data=table, **settings)
    job = run_chapter(SINGLE, tmp_path / "from-table", data=data, **settings)
    expected_job = run_chapter(SINGLE, tmp_path / "from-jsonl", data=jsonl, **settings)
    assert_same_run(job.metrics, expected_job.metrics)


def test_tokenized_directory_keeps_its_rows_by_the_printed_command(toy_model, tmp_path):
    records = create_packed_rows(20)
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.json").write_text(json.dumps(records))
    data = prepare_by_printed_command(tmp_path, model=toy_model(), data=tmp_path / "corpus")
    rows = [(row["tokens"], row["labels"], row["positions"]) for row in read_prepared_rows(data)]
    assert rows == [tuple(record.values()) for record in records]


def test_printed_command_excludes_the_validation_documents(toy_model, tmp_path, out):
    documents = [create_text(2000 if seed == 3 else 20, seed) for seed in range(12)]
    records = [{"text": text} for text in documents]
    data = write_jsonl(tmp_path / "all.jsonl", records + records[:1])
    eval_data = write_jsonl(tmp_path / "some.jsonl", records[::3])
    settings = {"model": toy_model(), "eval_data": eval_data}
    prepared = prepare_by_printed_command(tmp_path, data=data, **settings)
    expected = [f"{text}</s>" for index, text in enumerate(documents) if index % 3]
    assert "".join(decode_rows(prepared)) == "".join(expected)
    run_chapter(SINGLE, out, data=prepared, **settings)
    job = start_prepare(tmp_path / "none", toy_model(), eval_data, flags=["--exclude", data])
    assert "nothing is left to train on" in job.get_error_message()


def test_exclude_removes_single_examples_from_prepared_chats(toy_model, tmp_path, out):
    records = [{"messages": create_chat("q", f"a{index:02}")} for index in range(30)]
    packed = tmp_path / "packed"
    start_prepare(
        packed, toy_model(), write_jsonl(tmp_path / "a.jsonl", records)
    ).wait_for_success()
    (tmp_path / "splits").mkdir()
    write_jsonl(tmp_path / "splits/train.jsonl", records[10:])
    write_jsonl(tmp_path / "splits/test.jsonl", records[:10])
    job = start_prepare(out, toy_model(), packed, flags=["--exclude", tmp_path / "splits"])
    assert "Left out 10 distinct records" in job.wait_for_success().output
    assert decode_targets(out) == [f" a{index}</s>" for index in range(10, 30)]


def test_killed_prepare_leaves_no_worker_and_resumes(toy_model, tmp_path, out):
    text = tmp_path / "a.txt"
    text.write_text(f"{create_text(4000)} HANG {create_text(1000, 1)}")
    job = start_with_small_tasks(
        out, toy_model(), text, "--workers", 2, prelude=HANG_ON_MARKED_TASK
    )
    job.wait_until(lambda: len(list(tmp_path.glob(".run.unfinished/*.arrow"))) >= 8)
    assert "another command" in start_with_small_tasks(out, toy_model(), text).get_error_message()
    parent, *workers = job.list_process_tree()
    parent.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert list(map(is_alive, workers)) == [False, False]
    assert not out.exists()

    # A result is reused only for the same text, so a change to the file takes effect.
    text.write_text("zzzz" + text.read_text()[4:])
    output = start_with_small_tasks(out, toy_model(), text).wait_for_success().output
    reused_count = int(output.split("attempt had made ")[1].split()[0].replace(",", ""))
    assert 12_000 < reused_count < 23_000
    start_with_small_tasks(tmp_path / "fresh", toy_model(), text).wait_for_success()
    assert read_relative_files(out) == read_relative_files(tmp_path / "fresh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "fresh", "run"]


@pytest.fixture(scope="module")
def two_sources(toy_model, tmp_path_factory):
    """A prepared directory of 400 sequences in lower case, and a file of 100 in upper case."""
    directory = tmp_path_factory.mktemp("sources")
    (directory / "lower.txt").write_text(create_text(5120))
    (directory / "upper.txt").write_text(create_text(1280, 1, "ABCDEFGH"))
    start_prepare(directory / "lower", toy_model(), directory / "lower.txt").wait_for_success()
    return directory / "lower", directory / "upper.txt"


def test_mixture_takes_the_requested_shares_evenly(two_sources, toy_model, out):
    job = start_prepare(out, toy_model(), *two_sources, flags=["--weights", 2, 1])
    assert "66.7% of the tokens are from" in job.wait_for_success().output
    assert "0.5 times its 25,600" in job.output
    texts = decode_rows(out)
    assert texts[:200] == decode_rows(two_sources[0])[::2]
    assert len(set(texts)) == len(texts) == 300
    job = start_prepare(out / "x", toy_model(), out, flags=["--weights", 1, 1])
    assert "2 weights for 1" in job.get_error_message()
    assert "named twice" in start_prepare(out / "x", toy_model(), out, out).get_error_message()


def test_mixture_with_repeats_has_its_own_validation_split(two_sources, toy_model, tmp_path, out):
    mixture = tmp_path / "mixture"
    flags = "--weights", 1, 1, "--tokens", 600 * 64
    job = start_prepare(mixture, toy_model(), *two_sources, flags=flags).wait_for_success()
    assert f"--eval-data {mixture / 'held-out'}" in job.output
    texts = decode_rows(mixture)
    validation_texts = decode_rows(mixture / "held-out")
    assert Counter(text[:8].isupper() for text in texts) == {True: 300, False: 300}
    assert Counter(text[:8].isupper() for text in validation_texts) == {True: 2, False: 8}
    assert not set(texts) & set(validation_texts)
    job = run_chapter(SINGLE, out, model=toy_model(), data=mixture, seq_len=None)
    assert job.metrics[-1]["eval_loss"]
    assert "600 rows" in (out / "checkpoints" / job.checkpoints[-1] / "run.json").read_text()

    job = start_prepare(tmp_path / "again", toy_model(), mixture, two_sources[1])
    assert "repeated sequences" in job.get_error_message()
    start_prepare(tmp_path / "converted", toy_model(), mixture).wait_for_success()
    assert decode_rows(tmp_path / "converted/held-out") == validation_texts


@pytest.mark.parametrize("duplicate_count", [150, 300])
def test_mixture_never_trains_on_a_copy_of_a_validation_record(
    duplicate_count, toy_model, tmp_path, out
):
    records = [{"messages": create_chat(f"q{index}", "a")} for index in range(300)]
    first = write_jsonl(tmp_path / "a.jsonl", records)
    second = write_jsonl(tmp_path / "b.jsonl", records[:duplicate_count][::-1])
    flags = "--weights", 1, 1, "--tokens", 40_000
    start_prepare(out, toy_model(), first, second, flags=flags).wait_for_success()
    training = {tuple(token_ids) for token_ids, _ in read_examples(out)}
    validation = {tuple(token_ids) for token_ids, _ in read_examples(out / "held-out")}
    assert validation
    assert not training & validation
    assert len(training) > 250


def test_prepare_rejects_more_tokens_than_the_limit_or_the_disk(toy_model, tmp_path, out):
    unread_file = tmp_path / "absent.txt"  # The size is checked before any source is opened.
    job = start_prepare(out, toy_model(), unread_file, flags=["--tokens", 1e13])
    assert "above the limit of 1e+12" in job.get_error_message()
    prelude = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=1e9)"
    job = start_with_small_tasks(out, toy_model(), unread_file, "--tokens", 1e9, prelude=prelude)
    assert "needs at least 2.0 GB, and its disk has 1.0 GB free" in job.get_error_message()
    assert not list(tmp_path.iterdir())


def test_text_chats_and_format_1_train_together(tmp_path, out):
    records = [{"messages": create_chat("a question here", "an answer")}] * 5
    sources = (
        FORMAT_1 / "text.txt",
        FORMAT_1 / "prepared",
        write_jsonl(tmp_path / "a.jsonl", records),
    )
    data = tmp_path / "data"
    job = start_prepare(data, FORMAT_1 / "model", *sources, length=32).wait_for_success()
    assert "Using --seq-len 64" in job.output
    rows = read_prepared_rows(data)
    assert sum("labels" in row for row in rows) == 24 + 5 < len(rows)
    assert all(row["record_ids"] for row in rows)
    job = run_chapter(SINGLE, out, model=FORMAT_1 / "model", data=data, seq_len=None, lr=1e-2)
    assert job.metrics[-1]["loss"] < job.metrics[0]["loss"]
    assert "another tokenizer" in start_prepare(tmp_path / "x", "tiny", data).get_error_message()


def test_prepare_rejects_a_corrupt_prepared_source(two_sources, toy_model, tmp_path, out):
    source = shutil.copytree(two_sources[0], tmp_path / "copy")
    path = source / "rows-000000.arrow"
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "checksum" in start_prepare(out, toy_model(), source).get_error_message()
    path.unlink()
    assert "0 of its 400 rows" in start_prepare(out, toy_model(), source).get_error_message()


def test_suggested_batch_size_grows_with_the_data():
    assert [suggest_batch_size(count, 1024) for count in (4096, 10**6, 10**10)] == [16, 128, 4096]
