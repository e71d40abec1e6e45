"""Rebuilds the training and validation rows of an older run as prepared directories."""

import re
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from llm_ladder.data.packing import add_record_ids, split_examples, unpack_row
from llm_ladder.errors import UsageError
from llm_ladder.formats import checkpoints, prepared
from llm_ladder.formats.atomic import (
    check_is_new,
    create_directory_atomically,
)
from llm_ladder.formats.checkpoints import DATA_IDENTITY_KEY, RunRecord
from llm_ladder.formats.legacy_rows import LegacyRun, is_memory_mapped
from llm_ladder.formats.prepared import Row
from llm_ladder.models.config import load_config
from llm_ladder.models.files import resolve_model_directory
from llm_ladder.models.isolation import supports_packing
from llm_ladder.models.tokenizer import (
    add_missing_eos,
    load_tokenizer,
    read_tokenizer,
    write_tokenizer,
)

DATA_DIRECTORY = "upgraded"
TRAIN_PATH = Path(DATA_DIRECTORY, "train")
VALIDATION_PATH = Path(DATA_DIRECTORY, "validation")


def load_legacy_run(run_directory: Path, checkpoint: Path, record: RunRecord) -> LegacyRun:
    settings = checkpoints.get_settings(record)
    is_release_0_1 = "special_tokens" not in record["settings"]
    if is_release_0_1:  # The `ladder upgrade` of 0.2.0 or 0.3.0 may have stored the rows.
        for key, name in (("data", "upgraded-data"), ("eval_data", "upgraded-eval-data")):
            if prepared.is_prepared(run_directory / name):
                settings[key] = [str(run_directory / name)]
    tokenizer = load_tokenizer(checkpoints.find_tokenizer_path(checkpoint, settings))
    return LegacyRun(settings, tokenizer, checkpoints.get_semantics(record), is_release_0_1)


def rebuild_data(run_directory: Path, checkpoint: Path, record: RunRecord) -> bool:
    """Write the run's rows. Returns False, and writes nothing, if the chapters read them as is."""
    if not (checkpoint / "model").is_dir():
        check_local_model(record["settings"]["model"])
    run = load_legacy_run(run_directory, checkpoint, record)
    identity = record["identity"][DATA_IDENTITY_KEY]
    is_mapped = bool(run.settings["data"]) and all(
        map(is_memory_mapped, run.settings["data"] + run.settings["eval_data"])
    )
    if is_mapped and run.semantics > 1 and has_usable_tokenizer(run.settings):
        is_unpacked, _ = find_row_layout(run, run.read_rows("train"), identity)
        if not is_unpacked:
            return False

    destination = run_directory / DATA_DIRECTORY
    if prepared.is_prepared(run_directory / TRAIN_PATH):  # from an attempt that was killed
        shutil.rmtree(destination)
    check_is_new(destination, "the directory")
    with create_directory_atomically(destination) as staging:
        writer = DatasetWriter(run, checkpoints.find_tokenizer_path(checkpoint, run.settings))
        # The split depends on the row count, so all rows are stored once before it is made.
        all_rows_directory = staging / "all"
        writer.write(all_rows_directory, run.read_rows("train"))
        layout = find_row_layout(run, prepared.read_rows(all_rows_directory), identity)
        is_unpacked, validation_indices = layout

        def select_rows(is_validation: bool) -> Iterator[Row]:
            rows = convert_rows(prepared.read_rows(all_rows_directory), is_unpacked)
            for index, row in enumerate(rows):
                if (index in validation_indices) == is_validation:
                    yield row

        validation_count = 0
        if run.settings["eval_data"]:
            rows = convert_rows(run.read_rows("validation"), is_unpacked)
            validation_count = writer.write(staging / VALIDATION_PATH.name, rows)
        elif validation_indices:
            validation_count = writer.write(staging / VALIDATION_PATH.name, select_rows(True))
        train_directory = staging / TRAIN_PATH.name
        writer.write(train_directory, select_rows(False), original_identity=identity)
        shutil.rmtree(all_rows_directory)
    report_validation_count(run_directory, validation_count)
    return True


def check_local_model(name: str) -> None:
    """A path that does not resolve here would be reported as a missing Hub model."""
    try:
        resolve_model_directory(name)
    except UsageError as error:
        raise UsageError(f"{error} Run this in the directory where the run started.") from error


def has_usable_tokenizer(settings: dict[str, Any]) -> bool:
    """The chapters no longer take a bare tokenizer.json, or a tokenizer without an EOS token."""
    if settings["tokenizer"]:
        path = resolve_model_directory(settings["tokenizer"])
    elif settings["from_scratch"]:
        return True
    else:
        path = resolve_model_directory(settings["model"], settings.get("revision"))
    return path.is_dir() and not add_missing_eos(read_tokenizer(path))


def summarize_checksums(checksums: np.ndarray) -> str:
    return f"{len(checksums)} rows, checksum {zlib.crc32(checksums.data):08x}"


def find_row_layout(run: LegacyRun, rows: Iterable[Row], identity: str) -> tuple[bool, set[int]]:
    """Return whether the run unpacked its rows, and which rows it held out, to give `identity`."""
    entries = ((prepared.compute_checksum(row), len(split_examples(row))) for row in rows)
    checksums, example_counts = np.fromiter(entries, np.dtype((np.int64, 2))).T
    layouts = {False: checksums}
    if run.semantics > 1:  # An unpacked example kept the checksum of its row.
        layouts[True] = checksums.repeat(example_counts)
    matches = {}
    summaries = []
    for is_unpacked, layout_checksums in layouts.items():
        validation_indices = run.choose_validation_indices(len(layout_checksums))
        summaries.append(summarize_checksums(np.delete(layout_checksums, validation_indices)))
        if summaries[-1] == identity:
            matches[is_unpacked] = set(validation_indices.tolist())
    if not matches:
        data_name = " ".join(run.settings["data"]) or "Python's built-in text"
        raise UsageError(
            f"{data_name} no longer gives the rows that the run began with ({identity}; now "
            f"{summaries[0]}). Restore the files and the tokenizer that it had."
        )
    is_unpacked = next(iter(matches))
    # If no training row has several examples, both layouts match. Validation rows may have some.
    validation_rows = run.read_rows("validation") if run.settings["eval_data"] else iter(())
    if len(matches) > 1 and any("positions" in row for row in validation_rows):
        settings = run.settings
        config = load_config(resolve_model_directory(settings["model"], settings.get("revision")))
        is_unpacked = not supports_packing(config, settings["seq_len"])
    return is_unpacked, matches[is_unpacked]


def convert_rows(rows: Iterable[Row], is_unpacked: bool) -> Iterator[Row]:
    for row in map(add_record_ids, rows):
        yield from unpack_row(row) if is_unpacked else [row]


class DatasetWriter:
    def __init__(self, run: LegacyRun, tokenizer_path: Path) -> None:
        self.run = run
        self.tokenizer_path = tokenizer_path

    def write(self, directory: Path, rows: Iterable[Row], **entries: Any) -> int:
        """Write a prepared directory, and return its row count."""
        settings = self.run.settings
        directory.mkdir()
        # A tokenized record may use ids beyond the tokenizer's, so the dtype is not narrowed.
        statistics = prepared.write_rows(rows, directory, np.int32)
        write_tokenizer(self.run.tokenizer, self.tokenizer_path, directory)
        entries |= {"model": settings["model"], "seq_len": settings["seq_len"], "upgraded": True}
        entries["is_run_tokenizer"] = needs_tokenizer_setting(settings)
        prepared.write_manifest(directory, statistics, **entries)
        return statistics.rows


def needs_tokenizer_setting(settings: dict[str, Any]) -> bool:
    """With --from-scratch, naming a tokenizer also changes the config to fit it."""
    if settings["tokenizer"] or not settings["from_scratch"]:
        return True
    names = list(filter(prepared.is_prepared, settings["data"] + settings["eval_data"]))
    if not names or settings["model"] == "tiny":
        return False
    return not prepared.read_manifest(Path(names[0])).get("upgraded")


def report_validation_count(run_directory: Path, count: int) -> None:
    """A run's identity does not cover --eval-data, so the log is the only record of that."""
    log_path = run_directory / "train.log"
    log_text = log_path.read_text(errors="replace") if log_path.exists() else ""
    logged_counts = re.findall(r"tokens, (\d+) held out; at step", log_text)
    if logged_counts and str(count) not in logged_counts:
        print(
            f"--eval-data now has {count} sequences, and train.log says {logged_counts[-1]}. "
            "Its files have changed, so eval_loss will not continue the earlier curve.",
            file=sys.stderr,
        )
