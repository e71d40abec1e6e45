"""Reads a checkpoint's run.json and tensors, verifying checksums and executing no pickled code."""

import io
import json
import pickle
import re
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.formats.prepared import is_prepared
from llm_ladder.models.files import resolve_model_directory

FORMAT = 3
RECORD_FILE = "run.json"
DATA_IDENTITY_KEY = "--data, --tokenizer or --eval-fraction"
CORRUPTION_REMEDY = "Move it away to use the previous checkpoint."

type RunRecord = dict[str, Any]


def is_checkpoint(path: Path) -> bool:
    return (path / RECORD_FILE).is_file()


def list_checkpoints(run_directory: Path) -> list[Path]:
    """Return the run's checkpoints, oldest first."""
    paths = [path for path in run_directory.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def compute_record_checksum(checkpoint: Path, record: RunRecord) -> int:
    """Cover the checkpoint's index, identity and settings. Each tensor has its own CRC-32."""
    content = json.dumps([record["identity"], record["settings"]], default=str)
    return zlib.crc32((checkpoint / ".metadata").read_bytes() + content.encode())


def read_run_record(checkpoint: Path) -> RunRecord:
    """Return the verified run.json of any format. Release 0.1.0 wrote no checksum."""
    with translate_errors(f"{checkpoint} is corrupt", CORRUPTION_REMEDY):
        record = json.loads((checkpoint / RECORD_FILE).read_bytes())
        if record["format"] > FORMAT:
            raise UsageError(f"{checkpoint} has format {record['format']}. Use a newer llm-ladder.")
        checksum = compute_record_checksum(checkpoint, record)
        needs_checksum = "checksum" in record or record["format"] > 1
        if needs_checksum and record.get("checksum") != checksum:
            raise ValueError(f"{RECORD_FILE} has the wrong checksum")
    return record


def get_semantics(record: RunRecord) -> int:
    """Return the format under which the run began, whose training rules it keeps."""
    return record["settings"].get("semantics", record["format"])


def get_settings(record: RunRecord) -> dict[str, Any]:
    """Return a copy of the settings, with those of release 0.1.0 in the later form."""
    settings = dict(record["settings"])
    if "special_tokens" not in settings:
        settings["special_tokens"] = True
        for key in ("data", "eval_data"):
            settings[key] = [settings[key]] if settings[key] else []
    return settings


def find_tokenizer_path(checkpoint: Path, settings: dict[str, Any]) -> Path:
    """Return the run's tokenizer. A checkpoint of release 0.1.0 has no copy of it."""
    if (checkpoint / "model").is_dir():
        return checkpoint / "model"
    prepared_names = filter(is_prepared, settings["data"] + settings["eval_data"])
    names = [settings["tokenizer"] or settings["model"], *prepared_names]
    return resolve_model_directory(names[-1])


class MetadataUnpickler(pickle.Unpickler):
    """Accepts only the classes of DCP's index. An unrestricted pickle can execute any code."""

    ALLOWED_GLOBALS = re.compile(
        r"torch\.distributed\.checkpoint\.metadata (\w*Metadata|MetadataIndex|StorageMeta)"
        r"|torch\.distributed\.checkpoint\.metadata (TensorProperties|_MEM_FORMAT_ENCODING)"
        r"|torch\.distributed\.checkpoint\.filesystem _StorageInfo|pathlib(\._local)? PosixPath"
        r"|torch (Size|bool|b?float\d+|u?int\d+)|torch\.serialization _get_layout"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self.ALLOWED_GLOBALS.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f".metadata refers to {module}.{name}")
        return super().find_class(module, name)


class VerifyingReader(dcp.FileSystemReader):
    def read_metadata(self, *arguments: Any, **options: Any) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return MetadataUnpickler(file).load()

    def _slice_file(self, file: Any, sinfo: Any) -> io.BytesIO:
        """Each stored value is a zip archive with CRC-32s, which torch.load does not verify."""
        content = super()._slice_file(file, sinfo).read(sinfo.length)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip() or any(entry.external_attr for entry in archive.infolist()):
                raise ValueError(f"a CRC-32 in {sinfo.relative_path} is wrong")
        return io.BytesIO(content)


class WeightsOnlyPlanner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.original_state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


def list_keys(checkpoint: Path) -> set[str]:
    with translate_errors(f"{checkpoint} is corrupt", CORRUPTION_REMEDY):
        return set(VerifyingReader(checkpoint).read_metadata().state_dict_metadata)


def load_tensors(state: dict[str, torch.Tensor], checkpoint: Path) -> None:
    """Fill each tensor of `state` in place from the checkpoint's entry of the same key."""
    if missing_keys := state.keys() - list_keys(checkpoint):
        raise UsageError(
            f"{checkpoint} lacks {min(missing_keys)}, so it does not hold the model that its "
            "config describes. Name the run's model directory."
        )
    reader = VerifyingReader(checkpoint)
    with translate_errors(f"{checkpoint} is corrupt", CORRUPTION_REMEDY):
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                dcp.load(state, storage_reader=reader, planner=WeightsOnlyPlanner(), no_dist=True)
        except dcp.CheckpointException as error:  # It wraps the cause, and is no Exception.
            raise next(iter(error.failures.values()))[0] from error
