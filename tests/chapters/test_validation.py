"""Validation data is never trained on, and --eval-only reports its loss without side effects."""

import random
import shutil
import string

import pytest
from support.harness import (
    AXES,
    CHAPTERS,
    ROOT,
    SINGLE,
    TOY,
    get_error_message,
    include_if_all,
    read_files,
    run_chapter,
    run_suggested_prepare,
    start_ladder,
)
from support.probes import RECORD_INPUTS, get_model_inputs, get_printed_evaluation, load_token_rows
from support.toys import (
    compute_reference_loss,
    create_packed_rows,
    load_exported_model,
    write_jsonl,
)

FORMAT_2 = ROOT / "tests/fixtures/format-2"


def create_documents(count, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(string.ascii_letters, k=45)) for _ in range(count)]


TRAINING, VALIDATION = create_documents(20, seed=0), create_documents(4, seed=1)


def write_documents(path, documents):
    return write_jsonl(path, [{"text": text} for text in documents])


def decode_rows(rows):
    """Return the tiny model's tokens as text, with a line break for each EOS."""
    return "".join("\n" if token == 1 else chr(token - 3) for row in rows for token in row)


def prepare_file(path):
    prepared = path.with_suffix(".prepared")
    start_ladder(
        "prepare", path, "--model", "tiny", "--seq-len", 32, "--out", prepared
    ).wait_for_success()
    return prepared


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    write_documents(directory / "part-a.jsonl", TRAINING)
    validation = write_documents(directory / "part-b.jsonl", VALIDATION)
    (directory / "link.jsonl").symlink_to(validation)
    shutil.copy(validation, directory / "copy.jsonl")
    (directory / "document.txt").write_text(VALIDATION[2])
    prepare_file(write_documents(directory / "mixed.jsonl", [*TRAINING, VALIDATION[2]][::-1]))
    prepare_file(validation)
    rows = create_packed_rows(20)
    write_jsonl(directory / "ids.jsonl", rows)
    write_jsonl(directory / "some-ids.jsonl", [{"input_ids": rows[7]["input_ids"]}])
    return directory


OVERLAPS = {
    "path": (["part-a.jsonl", "part-b.jsonl"], "./part-b.jsonl", 4),
    "glob": ("part-*.jsonl", "part-b.jsonl", 4),
    "link": (["part-a.jsonl", "link.jsonl"], "part-b.jsonl", 4),
    "copy": (["part-a.jsonl", "copy.jsonl"], "part-b.jsonl", 4),
    "duplicate record": ("mixed.jsonl", "part-b.jsonl", 1),
    "text file": ("mixed.jsonl", "document.txt", 1),
    "tokenized": ("ids.jsonl", "some-ids.jsonl", 1),
    "prepared and raw": ("mixed.prepared", "part-b.jsonl", 1),
    "raw and prepared": ("mixed.jsonl", "part-b.prepared", 1),
    "both prepared": ("mixed.prepared", "part-b.prepared", 1),
}


@pytest.mark.parametrize("kind", OVERLAPS)
def test_overlap_with_training_data_is_refused(kind, corpus, out):
    data, eval_data, record_count = OVERLAPS[kind]
    message = get_error_message(SINGLE, out, data=data, eval_data=eval_data, directory=corpus)
    assert f"{record_count} validation records are also training records" in message


@pytest.mark.parametrize("kind", ["glob", "both prepared", *include_if_all("duplicate record")])
def test_suggested_command_removes_the_overlap(kind, corpus, out):
    data, eval_data, _ = OVERLAPS[kind]
    settings = {"eval_data": eval_data, "directory": corpus, "global_batch_size": 4}
    prepared = run_suggested_prepare(get_error_message(SINGLE, out, data=data, **settings), corpus)
    training_text = decode_rows(load_token_rows(data=prepared)[0])
    assert sum(text in training_text for text in TRAINING) >= len(TRAINING) - 1
    assert not any(text[:12] in training_text or text[-12:] in training_text for text in VALIDATION)
    job = run_chapter(SINGLE, out, data=prepared, max_steps=1, **settings)
    assert job.metrics[0]["eval_loss"] > 5


def test_prepared_data_of_format_2_is_compared_by_row(out):
    data = FORMAT_2 / "prepared"
    settings = {"model": FORMAT_2 / "model", "seq_len": None}
    message = get_error_message(SINGLE, out, data=data, eval_data=data, **settings)
    assert "validation records are also training records" in message


@pytest.mark.parametrize("is_prepared", [False, True], ids=["raw", "prepared"])
def test_repeated_records_are_never_held_out(is_prepared, tmp_path, out):
    """A record's copies start at different offsets in their rows, so no two rows are equal."""
    repeated = create_documents(15, seed=2)
    data = write_documents(tmp_path / "a.jsonl", [*repeated, *TRAINING, *repeated[::-1]])
    settings = {"data": prepare_file(data) if is_prepared else data, "eval_fraction": 0.3}
    job = run_chapter(SINGLE, out, prelude=RECORD_INPUTS, max_steps=None, epochs=1, **settings)
    training_text = decode_rows(get_model_inputs(job, is_training=True))
    fragments = [
        part for row in get_model_inputs(job, False) for part in decode_rows([row]).split()
    ]
    assert len(fragments) >= 5
    assert not [part for part in fragments if len(part) > 4 and part in training_text]
    assert not [part for part in fragments if len(part) > 4 and part in " ".join(repeated)]


def test_validation_rows_without_a_target_have_no_loss(tmp_path, out):
    rows = [{"input_ids": [5, token], "labels": [5, -100]} for token in range(3, 40)]
    data = write_jsonl(tmp_path / "a.jsonl", [*rows, {"input_ids": [6, 7]}])
    job = run_chapter(SINGLE, out, data=data, max_steps=1)
    assert job.metrics[0]["eval_loss"] is None
    assert "no validation targets" in get_error_message(SINGLE, out, eval_only=True, max_steps=1)


ROWS = create_packed_rows(9, seed=5)


@pytest.mark.parametrize(
    "layout", [*CHAPTERS[::2], *include_if_all(*CHAPTERS[1::2], *AXES[3:])], ids=str
)
def test_eval_only_prints_a_base_models_loss_and_writes_nothing(layout, toy_model, tmp_path, out):
    settings = {"model": toy_model(), "eval_data": write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    job = run_chapter(layout, out, eval_only=True, **settings)
    expected = compute_reference_loss(load_exported_model(toy_model()), ROWS).item()
    assert get_printed_evaluation(job) == {
        "step": 0,
        "eval_loss": pytest.approx(expected, abs=1e-4),
    }
    assert not out.exists()


@pytest.mark.parametrize(
    "layout", [SINGLE, *CHAPTERS[1::2], *include_if_all(*CHAPTERS[2::2], *AXES[3:])], ids=str
)
def test_eval_only_prints_a_checkpoints_loss_on_new_data(layout, chapter_01, uneven, tmp_path, out):
    files_before = read_files(shutil.copytree(chapter_01(**uneven).out, out))
    settings = dict.fromkeys(TOY) | {"eval_data": write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    job = run_chapter(layout, out, eval_only=True, **settings)
    expected = compute_reference_loss(load_exported_model(out / "model"), ROWS).item()
    assert get_printed_evaluation(job) == {
        "step": 6,
        "eval_loss": pytest.approx(expected, abs=1e-4),
    }
    assert read_files(out) == files_before


def test_eval_only_repeats_the_logged_loss_of_held_out_rows(chapter_01, out):
    job = run_chapter(SINGLE, shutil.copytree(chapter_01().out, out), eval_only=True)
    assert get_printed_evaluation(job)["eval_loss"] == chapter_01().metrics[-1]["eval_loss"]


def test_new_eval_data_on_a_finished_run_asks_for_eval_only(chapter_01, uneven, tmp_path, out):
    files_before = read_files(shutil.copytree(chapter_01(**uneven).out, out))
    message = get_error_message(SINGLE, out, eval_data=write_jsonl(tmp_path / "rows.jsonl", ROWS))
    assert "--eval-data" in message and "--eval-only" in message
    assert read_files(out) == files_before
