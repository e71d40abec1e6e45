"""Observes a chapter from outside, through hooks on torch or through its fixed names."""

import json
import tempfile
from pathlib import Path

from support.harness import SINGLE, append_code, run_chapter

DUMP_ROWS = """
def load_rows(split, job, load_rows=load_rows):
    rows = load_rows(split, job)
    with open({path!r}, "a") as file:
        print(json.dumps([[int(token) for token in row["input_ids"]] for row in rows]), file=file)
    return rows if split == "train" else sys.exit()
"""
RECORD_INPUTS = """
import json, torch
def record_inputs(module, inputs):
    if isinstance(module, torch.nn.Embedding):
        print("inputs:", json.dumps([module.training, inputs[0].tolist()]), flush=True)
torch.nn.modules.module.register_module_forward_pre_hook(record_inputs)
"""


def load_token_rows(**settings):
    """Return the token ids of the rows that chapter 01's load_rows gives for each split."""
    directory = Path(tempfile.mkdtemp())
    edit = append_code(DUMP_ROWS.format(path=str(directory / "rows.jsonl")))
    run_chapter(SINGLE, directory / "run", edit=edit, **settings)
    return [json.loads(line) for line in (directory / "rows.jsonl").read_text().splitlines()]


def get_model_inputs(job, is_training):
    """Return each sequence, without padding, that the prelude RECORD_INPUTS has printed."""
    lines = [line for line in job.output.splitlines() if line.startswith("inputs: ")]
    calls = [json.loads(line.removeprefix("inputs: ")) for line in lines]
    rows = [row for training, batch in calls if training == is_training for row in batch]
    return [tuple(filter(None, row)) for row in rows if any(row)]


def get_printed_evaluation(job):
    """Return the one JSON line that --eval-only prints."""
    (line,) = [line for line in job.output.splitlines() if line.startswith("{")]
    return json.loads(line)
