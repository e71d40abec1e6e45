"""Records, and the matching of their column names, which ignores case and surrounding spaces."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llm_ladder.errors import UsageError

type Record = dict[str, Any]

MAX_RECORD_CHARACTERS = 2**26  # A record is parsed in memory. A text file is not a record.


class LocatedRecord(NamedTuple):
    location: str  # for messages, such as "a.jsonl, line 7"
    record: Record


@dataclass(frozen=True)
class ReaderOptions:
    text_column: str = "text"
    known_columns: frozenset[str] = frozenset()  # They identify a header, or a record in JSON.
    quotes: str | None = None  # "csv" or "literal"; by default a file's content decides


def normalize_name(name: str) -> str:
    return name.strip().lower()


def normalize_keys(record: Record) -> Record:
    return {normalize_name(name): value for name, value in record.items()}


def check_unique_names(names: list[str], location: str, options: ReaderOptions) -> None:
    """Reject two columns that have one name, if that column could be read."""
    normalized_names = list(map(normalize_name, names))
    for name in sorted(options.known_columns):
        if normalized_names.count(name) > 1:
            raise UsageError(f"{location}: there are two columns named '{name}'. Rename one.")


def create_size_error(location: str, remedy: str = "Split it into smaller records.") -> UsageError:
    return UsageError(
        f"{location}: the record is above the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        f"{remedy}"
    )
