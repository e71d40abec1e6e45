"""Migrates a run of checkpoint format 1 or 2 to format 3, without changing what it computes.

The run's training and validation rows are rebuilt by the rules of the release that wrote it, and
stored in the run directory. Then each checkpoint's run.json is replaced, the newest first.
"""

import json
import shlex
import sys
from pathlib import Path

from llm_ladder.errors import UsageError
from llm_ladder.formats import checkpoints, prepared
from llm_ladder.formats.atomic import (
    lock_file,
    write_file_atomically,
)
from llm_ladder.formats.checkpoints import DATA_IDENTITY_KEY, RunRecord
from llm_ladder.formats.upgraded_data import (
    DATA_DIRECTORY,
    TRAIN_PATH,
    VALIDATION_PATH,
    rebuild_data,
    summarize_checksums,
)


def upgrade_run(run_directory: Path) -> None:
    if not checkpoints.list_checkpoints(run_directory):
        raise UsageError(f"there is no checkpoint in {run_directory}. Name a run directory.")
    with lock_file(run_directory / ".lock", f"a job is using {run_directory}. Stop it first."):
        *older_checkpoints, checkpoint = checkpoints.list_checkpoints(run_directory)
        record = checkpoints.read_run_record(checkpoint)
        if checkpoints.get_semantics(record) >= checkpoints.FORMAT:
            raise UsageError(f"{run_directory} began under this release, and needs no upgrade.")
        if is_upgraded(record) or rebuild_data(run_directory, checkpoint, record):
            rewrite_record(run_directory, checkpoint)
            for older_checkpoint in older_checkpoints:
                try:
                    rewrite_record(run_directory, older_checkpoint)
                except UsageError as error:  # The run resumes without it.
                    print(f"Skipped an older checkpoint: {error}", file=sys.stderr)
            print(f"The run's data is in {run_directory / DATA_DIRECTORY}.")
        else:
            print("The run's prepared data opens as it is.")
    print(
        f"Resume it from step {record['progress']['step']} with this flag, and without --data, "
        "--eval-data or --tokenizer:\n"
    )
    print(shlex.join(["--out", str(run_directory.absolute())]))


def is_upgraded(record: RunRecord) -> bool:
    names = checkpoints.get_settings(record)["data"]
    return record["format"] >= 3 and any(Path(name).match(str(TRAIN_PATH)) for name in names)


def rewrite_record(run_directory: Path, checkpoint: Path) -> None:
    """Point a checkpoint at the rebuilt data. For an upgraded one, this follows a moved run."""
    record = checkpoints.read_run_record(checkpoint)
    settings = checkpoints.get_settings(record)
    manifest = prepared.read_manifest(run_directory / TRAIN_PATH)
    identity = record["identity"]
    if not is_upgraded(record):
        if identity[DATA_IDENTITY_KEY] != manifest["original_identity"]:
            raise UsageError(f"{checkpoint} was trained on other data.")
        checksums = prepared.read_checksums(run_directory / TRAIN_PATH)
        identity[DATA_IDENTITY_KEY] = summarize_checksums(checksums)
        has_validation = prepared.is_prepared(run_directory / VALIDATION_PATH)
        settings = {"skip_steps": [], "data_revisions": {}} | settings
        settings["semantics"] = checkpoints.get_semantics(record)
        settings["data"] = [str(TRAIN_PATH)]
        settings["eval_data"] = [str(VALIDATION_PATH)] if has_validation else []
        settings["eval_fraction"] = settings["eval_fraction"] if has_validation else 0.0
        settings["tokenizer"] = str(TRAIN_PATH) if manifest["is_run_tokenizer"] else None

    def relocate(name: str) -> str:
        for path in (TRAIN_PATH, VALIDATION_PATH):
            if Path(name).match(str(path)):
                return str(run_directory.resolve() / path)
        return name

    settings["data"] = list(map(relocate, settings["data"]))
    settings["eval_data"] = list(map(relocate, settings["eval_data"]))
    settings["tokenizer"] = settings["tokenizer"] and relocate(settings["tokenizer"])
    record |= {"format": checkpoints.FORMAT, "identity": identity, "settings": settings}
    record["checksum"] = checkpoints.compute_record_checksum(checkpoint, record)
    write_file_atomically(checkpoint / checkpoints.RECORD_FILE, json.dumps(record, indent=2))
