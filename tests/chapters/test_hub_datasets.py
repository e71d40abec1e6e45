"""Hub datasets, against a stand-in that serves each commit from a local directory."""

import json
from itertools import chain

import pytest
from support.harness import SINGLE, assert_same_run, run_chapter, sampled_chapters
from support.probes import load_token_rows

STAND_IN = """
import json, pathlib, types, datasets, huggingface_hub
hub = pathlib.Path({directory!r})
def dataset_info(name):
    return types.SimpleNamespace(sha=max(path.stem for path in hub.glob(f"{{name}}/*")))
def load_dataset(name, subset, revision=None):
    subsets = json.loads((hub / name / f"{{revision or dataset_info(name).sha}}.json").read_text())
    splits = subsets[subset or "default"].items()
    return datasets.DatasetDict({{k: datasets.Dataset.from_dict(columns) for k, columns in splits}})
huggingface_hub.is_offline_mode = lambda: False
huggingface_hub.dataset_info, datasets.load_dataset = dataset_info, load_dataset
"""


@pytest.fixture
def prelude(tmp_path):
    (tmp_path / "org/set").mkdir(parents=True)
    return STAND_IN.format(directory=str(tmp_path))


def push_commit(hub, commit, **subsets):
    (hub / f"org/set/{commit}.json").write_text(json.dumps(subsets))


def test_hub_dataset_gives_the_named_subset_and_its_splits(prelude, tmp_path):
    splits = {"train": {"body": ["a", "b"]}, "validation": {"body": ["c"]}, "test": {"body": ["d"]}}
    push_commit(tmp_path, "commit-1", en=splits)
    settings = {"data": "org/set", "eval_data": "org/set", "data_config": "en"}
    rows = load_token_rows(prelude=prelude, text_column="body", **settings)
    assert [list(chain(*split)) for split in rows] == [[100, 1, 101, 1], [102, 1]]


@sampled_chapters
def test_run_keeps_its_commit_after_an_upstream_change(layout, prelude, tmp_path, out):
    documents = [f"document {number} " * 4 for number in range(30)]
    push_commit(tmp_path, "commit-1", default={"train": {"text": documents}})
    settings = {"data": "org/set", "prelude": prelude, "max_steps": 3}
    expected = run_chapter(SINGLE, tmp_path / "uninterrupted", **settings).metrics
    run_chapter(layout, out, stop_at_step=1, **settings)

    push_commit(tmp_path, "commit-2", default={"train": {"text": documents[::-1]}})
    assert_same_run(run_chapter(layout, out, **settings).metrics, expected)
    record = json.loads((out / "checkpoints/step-000003/run.json").read_text())
    assert record["settings"]["data_revisions"] == {"org/set": "commit-1"}
    assert (
        run_chapter(SINGLE, tmp_path / "new", **settings).metrics[0]["loss"] != expected[0]["loss"]
    )
