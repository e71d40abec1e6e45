"""Locates the chapters, in a checkout or an installed package. `ladder` never executes one."""

from pathlib import Path

CHAPTER_NAMES = (
    "01-single-gpu",
    "02-ddp",
    "03-multi-node",
    "04-fsdp",
    "05-pipeline-parallel",
    "06-tensor-parallel",
    "07-llama-405b",
)


def get_chapter_directory(name: str) -> Path:
    package = Path(__file__).resolve().parent
    installed_directory = package / f"chapter_{name[:2]}"
    return installed_directory if installed_directory.exists() else package.parent / name
