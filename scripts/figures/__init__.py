"""The READMEs' pictures: one module for each idea.svg, and two commands that write them."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
