"""Classifies a file by its suffix, and opens it as text."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from llm_ladder.errors import UsageError

CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SPREADSHEET_SUFFIXES = (".csv", ".tsv")
ARROW_SUFFIXES = (".parquet", ".arrow")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *SPREADSHEET_SUFFIXES, *ARROW_SUFFIXES)
PROSE_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".org", ".tex")
SOURCE_CODE_SUFFIXES = tuple(
    f".{extension}"
    for group in (
        "c h cc cpp cxx hh hpp cu cuh m mm cs java kt kts scala groovy swift go rs zig nim d dart",
        "py pyi pyx rb php pl pm lua r jl tcl sh bash zsh fish ps1 bat sql",
        "js mjs cjs jsx ts tsx vue svelte html htm css scss less xml",
        "hs ml mli fs ex exs erl clj lisp el scm rkt lean f f90 pas vb cob asm s v sv vhd sol",
        "yaml yml toml ini cfg proto graphql tf nix cmake mk gradle",
    )
    for extension in group.split()
)
KNOWN_SUFFIXES = (*RECORD_SUFFIXES, *PROSE_SUFFIXES, *SOURCE_CODE_SUFFIXES)


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix before any compression suffix: .txt for A.TXT.GZ."""
    is_compressed = path.suffix.lower() in CODECS
    return (path.with_suffix("") if is_compressed else path).suffix.lower()


def open_binary(path: Path) -> io.BufferedReader:
    codec = CODECS.get(path.suffix.lower())
    return io.BufferedReader(pa.input_stream(pa.PythonFile(path.open("rb")), compression=codec))


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with open_binary(path) as stream:
        first_bytes = stream.peek()
        if 8 * first_bytes.count(0) > len(first_bytes):  # UTF-16 can also be valid UTF-8.
            raise UsageError(
                f"{path} has NUL bytes, so it is UTF-16 or binary. Save it as UTF-8 text."
            )
        with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
            yield file


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Report invalid UTF-8 with its line, and any other failure to read with its cause."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path}, line {find_undecodable_line(path)}: invalid UTF-8 "
            f"(byte {error.object[error.start]:#x}). Save the file as UTF-8 text."
        ) from None
    except (OSError, pa.ArrowException) as error:
        raise UsageError(f"cannot read {path}: {str(error).partition('\n')[0]}") from error


def find_undecodable_line(path: Path) -> int:
    line_number = 1
    with io.TextIOWrapper(open_binary(path), "utf-8", "surrogateescape") as file:
        while text := file.read(2**20):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                return line_number + text.count("\n", 0, error.start)
            line_number += text.count("\n")
    return line_number
