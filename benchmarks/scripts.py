"""Locates the training scripts: a chapter's in a checkout, or an extra's in a fresh copy."""

import json
import re
from pathlib import Path

from benchmarks.processes import ROOT
from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.copying import collect_contents, write_contents

# So many steps make the scripts choose the defaults of a long run. The probe ends it early.
LONG_RUN_FLAGS = ["--max-steps", 1_000_000]


def get_chapter_script(number: int, checkout: Path = ROOT) -> Path:
    return checkout / CHAPTER_NAMES[number - 1] / "train_llm.py"


def copy_extra(name: str, parent_directory: Path) -> Path:
    """Return the train_llm.py of `ladder copy NAME`, which is written below `parent_directory`."""
    script = parent_directory / name / "train_llm.py"
    if not script.exists():
        write_contents(collect_contents(name), script.parent)
    return script


def read_micro_batch_size(out: Path) -> int:
    settings = re.findall(r"settings: (.*)", (out / "train.log").read_text())[0]
    return json.loads(settings)["micro_batch_size"]
