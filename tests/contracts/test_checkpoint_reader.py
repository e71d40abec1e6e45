"""`ladder` and chapter 01 accept and reject the same checkpoints."""

import json
import os
import pickle
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.harness import ROOT, SINGLE, import_chapter

from llm_ladder.errors import UsageError
from llm_ladder.formats import checkpoints

FIXTURE = ROOT / "tests/fixtures/format-2/text-run"


class CreatesDirectory:
    """Unpickling this object would create a directory."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def create_empty_state():
    (checkpoint,) = checkpoints.list_checkpoints(FIXTURE)
    entries = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    return {key: torch.empty(entry.size) for key, entry in entries.items()}


def read_with_ladder(run_directory):
    checkpoint = checkpoints.list_checkpoints(run_directory)[-1]
    checkpoints.read_run_record(checkpoint)
    state = create_empty_state()
    checkpoints.load_tensors(state, checkpoint)
    return state


def read_with_chapter(chapter, run_directory):
    checkpoint, _ = chapter.read_last_checkpoint(run_directory)
    state = create_empty_state()
    reader = chapter.VerifyingReader(checkpoint)
    with chapter.translate_errors("it is corrupt", ""):
        dcp.load(state, storage_reader=reader, planner=chapter.WeightsOnlyPlanner(), no_dist=True)
    return state


def flip_tensor_bit(checkpoint):
    path = checkpoint / "__0_0.distcp"
    content = bytearray(path.read_bytes())
    embedding = read_with_ladder(FIXTURE)["model.model.embed_tokens.weight"]
    content[content.index(embedding.numpy().tobytes()) + 100] ^= 1
    path.write_bytes(content)


def truncate_tensors(checkpoint):
    os.truncate(checkpoint / "__0_0.distcp", 50_000)


def change_setting(checkpoint):
    path = checkpoint / "run.json"
    path.write_text(path.read_text().replace('"lr": 0.02', '"lr": 0.03'))


def insert_pickled_call(checkpoint):
    (checkpoint / ".metadata").write_bytes(pickle.dumps(CreatesDirectory(checkpoint / "created")))
    record = json.loads((checkpoint / "run.json").read_text())
    record["checksum"] = checkpoints.compute_record_checksum(checkpoint, record)
    (checkpoint / "run.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def chapter():
    return import_chapter(SINGLE.chapter)


def test_both_readers_return_the_same_tensors(chapter):
    expected = read_with_chapter(chapter, FIXTURE)
    torch.testing.assert_close(read_with_ladder(FIXTURE), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (flip_tensor_bit, "CRC-32"),
        (truncate_tensors, "corrupt"),
        (change_setting, "wrong checksum"),
        (insert_pickled_call, "refers to posix.mkdir"),
    ],
)
def test_both_readers_reject_a_corrupt_checkpoint(corrupt, cause, chapter, tmp_path):
    run_directory = shutil.copytree(FIXTURE, tmp_path / "run")
    (checkpoint,) = checkpoints.list_checkpoints(run_directory)
    corrupt(checkpoint)
    with pytest.raises(UsageError, match=cause):
        read_with_ladder(run_directory)
    with pytest.raises(chapter.UsageError, match=cause):
        read_with_chapter(chapter, run_directory)
    assert not (checkpoint / "created").exists()
