"""Reads CSV and TSV files. Cells stay text, so `NA` and `007` are not converted."""

import csv
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from llm_ladder.data.columns import (
    MAX_RECORD_CHARACTERS,
    LocatedRecord,
    ReaderOptions,
    check_unique_names,
    create_size_error,
    normalize_name,
)
from llm_ladder.data.file_types import get_suffix, open_text
from llm_ladder.errors import UsageError

MAX_HEADER_LINE = 20
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


@dataclass(frozen=True)
class Table:
    path: Path
    label: str  # the file's name in messages
    header_line: int
    delimiter: str
    has_spaces: bool  # after each delimiter, as in `a, b, c`
    has_literal_quotes: bool = False


def read_spreadsheet(path: Path, label: str, options: ReaderOptions) -> Iterator[LocatedRecord]:
    table = find_header(path, label, options)
    if options.quotes:
        table = replace(table, has_literal_quotes=options.quotes == "literal")
    elif table.delimiter == "\t":
        table = replace(table, has_literal_quotes=detect_literal_quotes(table))
    rows = read_rows(table) if options.quotes else reject_merged_rows(table, read_rows(table))
    _, header = next(rows, (0, []))
    check_unique_names(header, f"{label}, line {table.header_line}", options)
    names = list(map(normalize_name, header))
    while names and not names[-1]:
        names.pop()
    for line_number, cells in rows:
        location = f"{label}, line {line_number}"
        has_fewer_cells = len(cells) < len(names)
        if has_fewer_cells or any(cell.strip() for cell in cells[len(names) :]):
            raise UsageError(
                f"{location}: the row has {'fewer' if has_fewer_cells else 'more'} cells than the "
                f"header {names!r:.200} on line {table.header_line}. A cell with "
                f"{table.delimiter!r} or a line break needs quotes."
            )
        if cells != header or len(names) == 1:  # Concatenated files repeat their header.
            yield LocatedRecord(location, dict(zip(names, cells, strict=False)))


def read_lines(path: Path, label: str) -> Generator[str, None, None]:
    with open_text(path) as file:
        line_number = 1
        while line := file.readline(MAX_RECORD_CHARACTERS + 1):
            if len(line) > MAX_RECORD_CHARACTERS:
                raise create_size_error(f"{label}, line {line_number}")
            yield line
            line_number += 1


def find_header(path: Path, label: str, options: ReaderOptions) -> Table:
    """The header is the first line that names a known column. Only titles may precede it."""
    delimiters = "\t" if get_suffix(path) == ".tsv" else ",;\t"
    candidates: list[tuple[Table, str]] = []
    with closing(read_lines(path, label)) as lines:
        for line_number, line in enumerate(islice(lines, MAX_HEADER_LINE), 1):
            if not line.strip(f"{delimiters} \n"):
                continue
            unquoted_text = QUOTED_CELL.sub("", line)
            delimiter = max(delimiters, key=unquoted_text.count)
            delimiter_count = unquoted_text.count(delimiter)
            has_spaces = 0 < delimiter_count == unquoted_text.count(f"{delimiter} ")
            table = Table(path, label, line_number, delimiter, has_spaces)
            names = split_non_empty_cells(line, delimiter)
            if not options.known_columns.isdisjoint(map(normalize_name, names)):
                for title, title_line in candidates:
                    check_title(title.header_line, title_line, table, len(names))
                return table
            candidates.append((table, line))
    # The error for a missing column then shows the first line's cells.
    return candidates[0][0] if candidates else Table(path, label, 1, delimiters[0], False)


def split_non_empty_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell for cell in cells if cell.strip()]


def check_title(line_number: int, line: str, table: Table, column_count: int) -> None:
    """A title has one cell, or fewer than the header. Any other line could be a record."""
    if line.startswith("```"):  # In a table of one column, the closing fence would be a record.
        raise UsageError(f"{table.label}, line {line_number}: remove the Markdown fence.")
    if len(split_non_empty_cells(line, table.delimiter)) >= max(column_count, 2):
        raise UsageError(
            f"{table.label}, line {line_number}: the row names no known column, but line "
            f"{table.header_line} does. If that is the header, delete the lines above it. "
            "Otherwise name the columns, as with --text-column."
        )


def read_rows(table: Table) -> Iterator[tuple[int, list[str]]]:
    """Yield the header and the non-blank rows, each with the line on which it begins."""
    reader = csv.reader(
        islice(read_lines(table.path, table.label), table.header_line - 1, None),
        delimiter=table.delimiter,
        quoting=csv.QUOTE_NONE if table.has_literal_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=table.has_spaces,
        strict=True,
    )
    line_number = table.header_line
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line_number, cells
            line_number = table.header_line + reader.line_num
    except csv.Error as error:
        location = f"{table.label}, line {line_number}"
        if "field limit" in str(error):
            raise create_size_error(location, "Close its quote, or split it.") from None
        raise UsageError(
            f"{location}: invalid quoting ({error}). Close the cell's quotes and double each "
            "quote inside them, or pass --quotes literal if no cell is quoted."
        ) from None


def create_merged_rows_error(table: Table, line_number: int) -> UsageError:
    return UsageError(
        f"{table.label}, line {line_number}: a quote closes on a later line, yet each line also "
        "has the cells of a row. Pass --quotes literal to read a row from each line, or "
        "--quotes csv to read one cell of several lines."
    )


def reject_merged_rows(
    table: Table, rows: Iterator[tuple[int, list[str]]]
) -> Iterator[tuple[int, list[str]]]:
    """Pass on `rows`, and fail at the end if every cell of several lines could also be rows.

    Two stray quotes make valid CSV, in which the rows between them become one cell.
    """
    # In prose, a space follows a comma. In a file without such spaces, none follows a delimiter.
    separator = re.compile(re.escape(table.delimiter) + ("" if table.has_spaces else "(?! )"))
    suspicious_line = None
    has_multiline_cells = False
    for line_number, cells in rows:
        yield line_number, cells
        if has_multiline_cells or len(cells) < 2 or not any("\n" in cell for cell in cells):
            continue
        later_lines = filter(str.strip, table.delimiter.join(cells).split("\n")[1:])
        separator_counts = {len(separator.findall(line)) for line in later_lines}
        if separator_counts == {len(cells) - 1}:
            suspicious_line = suspicious_line or line_number
        else:
            has_multiline_cells = True
    if suspicious_line and not has_multiline_cells:
        raise create_merged_rows_error(table, suspicious_line)


def detect_literal_quotes(table: Table) -> bool:
    """Spreadsheet programs quote the cells of a TSV file. Most others write a quote as it is."""
    cell_counts = set()
    has_stray_quote = False
    has_csv_quoting = False
    ambiguous_line = None
    for line_number, cells in read_rows(replace(table, has_literal_quotes=True)):
        cell_counts.add(len(cells))
        for cell in cells:
            if '"' not in cell:
                continue
            if not QUOTED_CELL.fullmatch(cell):
                has_stray_quote = True
            elif line_number == table.header_line or '"' in cell[1:-1]:
                has_csv_quoting = True
            else:
                ambiguous_line = ambiguous_line or line_number
    if len(cell_counts) > 1:  # Some quoted cells contain a tab or a line break.
        return False
    if has_stray_quote:
        try:
            merged_lines = [number for number, cells in read_rows(table) if "\n" in "".join(cells)]
        except UsageError:  # The file is invalid with quoted cells.
            return True
        if merged_lines:
            raise create_merged_rows_error(table, merged_lines[0])
        return True
    if ambiguous_line and not has_csv_quoting:
        raise UsageError(
            f"{table.label}, line {ambiguous_line}: a cell is in quotes, which may be a part of "
            "its text. Pass --quotes literal to keep them, or --quotes csv to remove them."
        )
    return False


csv.field_size_limit(MAX_RECORD_CHARACTERS)
