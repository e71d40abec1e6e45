"""`ladder upgrade`: a run of an earlier release resumes as the same run."""

import fcntl
import gzip
import json
import shutil
import zlib
from unittest import mock

import pytest
from support.chats import read_prepared_rows, write_csv
from support.harness import (
    ROOT,
    SINGLE,
    Job,
    assert_same_run,
    include_if_all,
    read_files,
    start_ladder,
)
from transformers import AutoTokenizer

from llm_ladder.formats.legacy_rows import LegacyRun

FORMAT_1 = ROOT / "tests/fixtures/format-1"
FORMAT_2 = ROOT / "tests/fixtures/format-2"
TEXT = (FORMAT_1 / "text.txt").read_text()
CHECKPOINT = "checkpoints/step-000003"
# Exits without any cleanup, as a kill does, just before the given file is renamed into place.
KILL_BEFORE_RENAME = """
import os, pathlib
for method in ("rename", "replace"):
    def rename(self, target, original=getattr(pathlib.Path, method)):
        if str(target).endswith({suffix!r}):
            os._exit(9)
        return original(self, target)
    setattr(pathlib.Path, method, rename)
"""


def copy_fixtures(fixtures, tmp_path):
    return shutil.copytree(fixtures, tmp_path / "old")


def change_settings(run_directory, **changes):
    """Make a fixture's run name other files, which must give the same training rows."""
    checkpoint = run_directory / CHECKPOINT
    record = json.loads((checkpoint / "run.json").read_text())
    record["settings"] |= changes
    if "special_tokens" in record["settings"]:
        content = json.dumps([record["identity"], record["settings"]]).encode()
        record["checksum"] = zlib.crc32((checkpoint / ".metadata").read_bytes() + content)
    (checkpoint / "run.json").write_text(json.dumps(record))


def start_upgrade(run_directory):
    return start_ladder("upgrade", run_directory.name, directory=run_directory.parent)


def start_resume(run_directory):
    """Dropout masks depend on the rank count, so a run resumes in the layout that it had."""
    chapter, ranks = ("04-fsdp", 2) if "prepared" in run_directory.name else (SINGLE.chapter, 0)
    launcher = ["torchrun", "--standalone", "--nproc-per-node", ranks] if ranks else ["python3"]
    command = [*launcher, ROOT / chapter / "train_llm.py", "--out", run_directory.name]
    return Job(command, run_directory, run_directory.parent, cold=False)


def assert_resumes_as_recorded(run_directory):
    lines = run_directory.with_suffix(".jsonl").read_text().splitlines()
    expected = list(map(json.loads, lines))
    metrics = start_resume(run_directory).wait_for_success().metrics
    assert_same_run(metrics, expected)
    eval_losses = [line.get("eval_loss") for line in metrics[3:]]
    assert eval_losses == pytest.approx([line.get("eval_loss") for line in expected[3:]], abs=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        "format-1/prepared-run",
        "format-2/directory-run",
        "format-2/qwen3_5-run",
        *include_if_all(
            "format-1/text-run", "format-2/text-run", "format-2/prepared-run", "format-2/cohere-run"
        ),
    ],
)
def test_upgraded_fixture_resumes_as_the_same_run(name, tmp_path):
    source = FORMAT_1.parent / name
    run_directory = copy_fixtures(source.parent, tmp_path) / source.name
    start_upgrade(run_directory).wait_for_success()
    assert_resumes_as_recorded(run_directory)


def test_upgrade_leaves_a_run_on_usable_prepared_data_unchanged(tmp_path):
    run_directory = copy_fixtures(FORMAT_2, tmp_path) / "lora-run"
    (run_directory / ".lock").touch()
    files = read_files(run_directory)
    assert "opens as it is" in start_upgrade(run_directory).wait_for_success().output
    assert read_files(run_directory) == files


def write_table(directory):
    # Release 0.1.0 skipped a short line, and read a quoted cell of many lines in a TSV file.
    write_csv(directory / "a.tsv", [("id", "text"), ("short",), (1, TEXT)], delimiter="\t")
    return {"data": "a.tsv"}


def write_directory(directory):
    # It also trained on a README, whatever the split files beside it.
    (directory / "corpus").mkdir()
    (directory / "corpus/README.txt").write_text(TEXT)
    (directory / "corpus/train.jsonl").write_text(json.dumps({"text": " "}))
    (directory / "corpus/train.txt.gz").write_bytes(gzip.compress(TEXT.upper().encode()))
    return {"data": "corpus"}


def write_continued_directory(directory):
    # Release 0.3.0 continued the run by its own rules for files, and kept format 1.
    (directory / "corpus").mkdir()
    (directory / "corpus/README.txt").write_text("not read")
    (directory / "corpus/test_words.txt").write_text("not read")
    (directory / "corpus/a.json").write_text(json.dumps({"data": [{"Text": TEXT}]}))
    return {"data": ["corpus"], "eval_data": [], "special_tokens": True}


@pytest.mark.parametrize("write_data", [write_table, write_directory, write_continued_directory])
def test_upgrade_reads_files_by_the_rules_of_their_release(write_data, tmp_path):
    run_directory = copy_fixtures(FORMAT_1, tmp_path) / "text-run"
    change_settings(run_directory, **write_data(run_directory.parent))
    assert "ladder upgrade text-run" in start_resume(run_directory).get_error_message()
    start_upgrade(run_directory).wait_for_success()
    assert_resumes_as_recorded(run_directory)


def test_upgrade_keeps_a_bare_tokenizer_and_follows_a_moved_run(tmp_path):
    directory = copy_fixtures(FORMAT_2, tmp_path)
    change_settings(directory / "text-run", tokenizer="model/tokenizer.json")
    start_upgrade(directory / "text-run").wait_for_success()
    (directory / "text.txt").unlink()
    run_directory = directory.rename(tmp_path / "moved") / "text-run"
    start_upgrade(run_directory).wait_for_success()
    assert_resumes_as_recorded(run_directory)


def test_upgrade_keeps_every_validation_file_of_release_0_1(tmp_path):
    directory = copy_fixtures(FORMAT_1, tmp_path)
    (directory / "extra").mkdir()
    (directory / "extra/news.txt").write_text("n" * 319)
    (directory / "extra/test_scores.txt").write_text("t" * 63)
    tokenizer = AutoTokenizer.from_pretrained(directory / "model")
    # The fixture trained on its text's first 21 sequences, as a run on only those would have.
    (directory / "short.txt").write_text(tokenizer.decode(tokenizer.encode(TEXT)[: 21 * 32]))
    change_settings(directory / "text-run", data="short.txt", eval_data="extra")
    start_upgrade(directory / "text-run").wait_for_success()
    rows = read_prepared_rows(directory / "text-run/upgraded/validation")
    text = tokenizer.decode([token for row in rows for token in row["tokens"]])
    assert text == f"{'n' * 319}</s>{'t' * 63}</s>"
    assert "12 for validation" in start_resume(directory / "text-run").wait_for_success().output


def test_legacy_rows_keep_the_old_cuts_of_a_long_document(tmp_path):
    texts = []

    class RecordingTokenizer(type(AutoTokenizer.from_pretrained(FORMAT_2 / "model"))):
        def __call__(self, batch, **options):
            texts.extend(batch if isinstance(batch, list) else [])
            return super().__call__(batch, **options)

    (tmp_path / "a.txt").write_text("a" * 8000 + " " + "b" * 9000)
    settings = {"data": [str(tmp_path)], "text_column": "text", "seq_len": 64}
    tokenizer = RecordingTokenizer.from_pretrained(FORMAT_2 / "model")
    run = LegacyRun(settings | {"special_tokens": False}, tokenizer, 2, is_release_0_1=False)
    assert sum(len(row["tokens"]) for row in run.read_rows("train")) == 17002
    assert list(map(len, texts)) == [8000, 8384, 617]


def test_legacy_rows_take_the_old_splits_of_a_hub_dataset():
    splits = {"train": [{"Text": "ab"}], "test": [{"Text": "cde"}], "dev": [{"Text": "unread"}]}
    settings = {"data": ["org/set"], "eval_data": ["org/set"], "data_config": "en"}
    settings |= {"text_column": "text", "seq_len": 64, "special_tokens": False}
    tokenizer = AutoTokenizer.from_pretrained(FORMAT_2 / "model")
    run = LegacyRun(settings, tokenizer, 2, is_release_0_1=False)
    with mock.patch("datasets.load_dataset", return_value=splits) as load_dataset:
        for split, expected in (("train", "ab</s>"), ("validation", "cde</s>")):
            (row,) = run.read_rows(split)
            assert tokenizer.decode(row["tokens"]) == expected
    load_dataset.assert_called_with("org/set", "en", revision=None)


@pytest.mark.parametrize("suffix", ["upgraded", f"{CHECKPOINT}/run.json", "step-000002/run.json"])
def test_killed_upgrade_can_be_repeated(suffix, tmp_path):
    run_directory = copy_fixtures(FORMAT_1, tmp_path) / "text-run"
    older_checkpoint = run_directory / "checkpoints/step-000002"
    shutil.copytree(run_directory / CHECKPOINT, older_checkpoint)
    command = ["python3", ROOT / "llm_ladder/__main__.py", "upgrade", "text-run"]
    prelude = KILL_BEFORE_RENAME.format(suffix=suffix)
    assert Job(command, ".", run_directory.parent, prelude=prelude, cold=False).wait() == 9
    start_upgrade(run_directory).wait_for_success()
    records = [json.loads(path.read_text()) for path in run_directory.glob("*/*/run.json")]
    assert records[0] == records[1]
    assert (records[0]["format"], records[0]["settings"]["semantics"]) == (3, 1)
    assert not list(run_directory.rglob("*.unfinished"))
    if "000002" in suffix:
        assert_resumes_as_recorded(run_directory)


def test_failed_upgrade_leaves_the_run_unchanged(tmp_path):
    run_directory = copy_fixtures(FORMAT_1, tmp_path) / "text-run"
    with (run_directory / ".lock").open("w") as lock_file:
        files = read_files(run_directory)
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        assert "a job is using" in start_upgrade(run_directory).get_error_message()
    assert "where the run started" in start_ladder("upgrade", run_directory).get_error_message()
    assert "no checkpoint" in start_upgrade(run_directory.parent).get_error_message()
    (run_directory.parent / "text.txt").write_text(TEXT[:20].upper() + TEXT[20:])
    assert "no longer gives the rows" in start_upgrade(run_directory).get_error_message()
    assert read_files(run_directory) == files
