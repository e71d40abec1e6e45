"""Tools that keep the chapters and their patches consistent: python -m scripts.chain.NAME."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def list_chapters() -> list[Path]:
    """Return the chapters' directories, in reading order."""
    return sorted(script.parent for script in ROOT.glob("[0-9][0-9]-*/train_llm.py"))
