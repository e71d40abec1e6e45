"""Keeps a record that a column marks as bad, such as `label: false`, from being trained on.

Such a column may also be a class label, and then dropping its records would be just as wrong. So
the record is refused until --drop-where or --ignore-column says what the column means.
"""

import json
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from llm_ladder.data.columns import Record, normalize_name
from llm_ladder.errors import UsageError

# In a column whose name has one of these words, a false value rejects the record.
APPROVAL_WORDS = re.compile(
    r"labels?|kto|good|correct(ness)?|accept(ed)?|approved|chosen|desirable|preferred|preference"
    r"|valid|verified|safe|helpful|liked?|thumbs?|keep|use|include|train(able|ing)?|loss"
    r"|pass(ed)?|success(ful)?|resolved|weight|reward|score|rating|feedback|verdict|quality|status"
)
# In these columns, a true value does.
REJECTION_WORDS = re.compile(
    r"reject(ed)?|bad|wrong|incorrect|invalid|undesirable|negative|disliked?|down|unsafe|harmful"
    r"|toxic|flagged|spam|deleted|exclude|excluded|skip|ignore|mask(ed)?|failed|hallucinat\w+"
)
NEGATIVE_TEXT = re.compile(
    r"false|no|bad|poor|wrong|incorrect|invalid|reject(ed)?|undesirable|negative|unsafe|fail(ed)?"
    r"|dislike|(thumbs?[-_ ]?)?down|0(\.0*)?|-\d+(\.\d*)?"
)
POSITIVE_TEXT = re.compile(r"true|yes|1(\.0*)?")


def format_value(value: Any) -> str:
    """Spell a cell alike in all file types: false, 0 and 0.5."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (value if isinstance(value, str) else json.dumps(value, default=str)).strip().lower()


@lru_cache(maxsize=1024)
def get_rejecting_values(column: str) -> re.Pattern[str] | None:
    words = re.findall(r"[a-z]+", column)
    words += [word.removeprefix("is") for word in words]  # isCorrect has lost its capital
    if any(map(REJECTION_WORDS.fullmatch, words)):
        return POSITIVE_TEXT
    return NEGATIVE_TEXT if any(map(APPROVAL_WORDS.fullmatch, words)) else None


def flatten_fields(record: Record) -> Record:
    """Add the fields of a nested object under names such as metadata.label."""
    fields = dict(record)
    for column, cell in record.items():
        if isinstance(cell, dict) and column != "chat_template_kwargs":
            fields |= {f"{column}.{normalize_name(key)}": value for key, value in cell.items()}
    return fields


@dataclass(frozen=True)
class VerdictFilter:
    drop_conditions: tuple[tuple[str, str], ...] = ()  # --drop-where, as (column, value)
    ignored_columns: tuple[str, ...] = ()

    def find_drop_condition(self, record: Record) -> str | None:
        """Return the first --drop-where condition that `record` meets."""
        fields = flatten_fields(record) if self.drop_conditions else {}
        for column, value in self.drop_conditions:
            if column in fields and format_value(fields[column]) == value:
                return f"{column}={value}"
        return None

    def find_rejection(
        self, fields: Record, used_columns: Collection[str], only_booleans: bool
    ) -> tuple[str, str] | None:
        for column, cell in fields.items():
            pattern = get_rejecting_values(column)
            if not pattern or column in used_columns or column in self.ignored_columns:
                continue
            value = format_value(cell)
            if pattern.fullmatch(value) and (value in ("true", "false") or not only_booleans):
                return column, value
        return None

    def check_record(
        self, record: Record, used_columns: Collection[str], location: str, is_text: bool
    ) -> None:
        """Beside plain text, a number or a word is a class or a score, and reverses nothing."""
        if rejection := self.find_rejection(flatten_fields(record), used_columns, is_text):
            column, value = rejection
            raise UsageError(
                f"{location}: '{column}' is {value}, which may mark a record that the model should "
                f"not learn. Pass {shlex.quote(f'--drop-where={column}={value}')} to leave such "
                f"records out, or {shlex.quote(f'--ignore-column={column}')} to train on them."
            )

    def check_answer(self, message: Record, location: str) -> None:
        if rejection := self.find_rejection(message, (), only_booleans=False):
            field, value = rejection
            raise UsageError(
                f"{location}: an answer's '{field}' is {value}, which may mark one that the model "
                'should not learn. Give such turns "weight": 0, or pass '
                f"{shlex.quote(f'--ignore-column={field}')} to train on them."
            )
