"""Encodes a preference pair as one example that has its prompt only once, for the dpo extra.

The example has two segments: the prompt with the chosen answer, and then the prompt's last token
with the rejected answer. The positions of the second continue those of the prompt.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from llm_ladder.chat.conversations import (
    SCHEMA_ERRORS,
    ChatColumns,
    Conversation,
    InvalidRecordError,
    Message,
    convert_to_text,
    convert_to_turns,
    create_missing_column_error,
    parse_conversation,
    parse_message,
    parse_turns,
)
from llm_ladder.chat.encoding import EMPTY_TURN, TOO_LONG, ChatEncoder, Example, format_example
from llm_ladder.chat.stop_tokens import list_special_tokens
from llm_ladder.data.chunking import TextEncoder
from llm_ladder.data.columns import Record
from llm_ladder.data.packing import split_examples
from llm_ladder.errors import UsageError, translate_errors
from llm_ladder.formats.prepared import IGNORE_INDEX, Row, compute_record_id
from llm_ladder.models.tokenizer import get_bos_ids

ANSWER_COLUMNS = ("chosen", "rejected")
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input")
MAX_CHARACTERS_PER_TOKEN = 1024  # A text above this, times --seq-len, is not even tokenized.


class EncodedPair(NamedTuple):
    prompt_ids: list[int]  # They identify the pair, so that a prompt stays within one split.
    examples: list[Example]  # chosen and rejected, each with its own copy of the prompt
    remarks: set[str]
    unused_fields: set[str]


def find_prompt_column(record: Record, named_column: str | None) -> str | None:
    """Return None for an implicit prompt, with which both answers begin."""
    return named_column or next((name for name in PROMPT_COLUMNS if name in record), None)


def parse_cell(cell: Any) -> Any:
    """Return a list of turns if the cell has one turn, or turns as JSON text. Keep other text."""
    if isinstance(cell, str) and cell.startswith("["):
        with suppress(ValueError):
            turns = parse_turns(cell)
            if turns and all("role" in turn or "from" in turn for turn in turns):
                return turns
    return [cell] if isinstance(cell, dict) else cell


def is_plain_pair(record: Record, named_column: str | None) -> bool:
    """As in TRL, its own columns of text get no chat template. Any other prompt is a user turn."""
    if named_column or find_prompt_column(record, None) not in ("prompt", None):
        return False
    cells = (parse_cell(record.get(name)) for name in ("prompt", *ANSWER_COLUMNS))
    return not any(isinstance(cell, list) for cell in cells)


def check_has_columns(record: Record, prompt_column: str | None, location: str) -> None:
    if prompt_column and prompt_column not in record:
        raise create_missing_column_error(prompt_column, record, location)
    if not record.keys() >= set(ANSWER_COLUMNS):
        raise UsageError(
            f"{location}: a preference pair needs the columns 'chosen' and 'rejected'. The "
            f"columns are {list(record)!r:.300}."
        )


def count_shared_items(*sequences: Any) -> int:
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda items: items.count(items[0]) == len(items), columns))


@dataclass
class PlainPairEncoder:
    """Tokenizes as TRL does: the prompt and the answer as one text, between BOS and EOS."""

    encoder: TextEncoder
    max_length: int

    def __post_init__(self) -> None:
        self.bos_ids = get_bos_ids(self.encoder.tokenizer)
        self.special_tokens = list_special_tokens(self.encoder.tokenizer)

    def encode_pair(self, record: Record, location: str) -> EncodedPair:
        prompt, answers = self.split_texts(record, location)
        texts = [prompt, *(prompt + answer for answer in answers)]
        if max(map(len, texts)) > self.max_length * MAX_CHARACTERS_PER_TOKEN:
            raise InvalidRecordError(TOO_LONG)
        has_special_token = any(token in text for token in self.special_tokens for text in texts)
        if has_special_token and not self.encoder.parses_special_tokens:
            raise InvalidRecordError("with a special token in its text (see --special-tokens)")
        prompt_ids, *sequences = map(self.add_bos, self.encoder.encode_texts(texts))
        # A token may span the end of the prompt and the start of an answer.
        prompt_length = count_shared_items(prompt_ids, *sequences)
        eos_id = self.encoder.tokenizer.eos_token_id
        examples = []
        for token_ids in sequences:
            if token_ids[prompt_length:][-1:] != [eos_id]:
                token_ids.append(eos_id)
            labels = [IGNORE_INDEX] * prompt_length + token_ids[prompt_length:]
            examples.append(Example(token_ids, labels))
        unused_columns = record.keys() - {"prompt", *ANSWER_COLUMNS}
        unused_fields = {f"the column '{name}'" for name in unused_columns}
        return EncodedPair(prompt_ids, examples, set(), unused_fields)

    def add_bos(self, token_ids: list[int]) -> list[int]:
        return token_ids if token_ids[:1] == self.bos_ids else self.bos_ids + token_ids

    def split_texts(self, record: Record, location: str) -> tuple[str, list[str]]:
        check_has_columns(record, None, location)
        prompt = convert_to_text(record.get("prompt"), location)
        answers = [convert_to_text(record[name], location) for name in ANSWER_COLUMNS]
        has_empty_answer = not all(answer.strip() for answer in answers)
        if "prompt" not in record:
            prompt = answers[0][: count_shared_items(*answers)].removesuffix(" ")
            answers = [answer.removeprefix(prompt) for answer in answers]
        if has_empty_answer or not prompt.strip():
            raise InvalidRecordError(EMPTY_TURN)
        return prompt, answers


@dataclass
class ChatPairEncoder:
    encoder: ChatEncoder
    prompt_column: str | None  # --prompt-column

    def encode_pair(self, record: Record, location: str) -> EncodedPair:
        examples, remarks, unused_fields = [], set(), set()
        for conversation in self.split_conversations(record, location):
            encoded = self.encoder.encode_conversation(conversation)
            if len(encoded.examples) > 1:
                raise InvalidRecordError(
                    "with an answer of several turns that the template rewrites"
                )
            token_ids, labels = encoded.examples[0]
            suffix_ids = self.encode_turn_suffix(conversation)
            examples.append(Example(token_ids + suffix_ids, labels + suffix_ids))
            remarks |= encoded.remarks
            unused_fields |= encoded.unused_fields
        prompt_ids = examples[0].token_ids[: count_prompt_tokens(examples)]
        return EncodedPair(prompt_ids, examples, remarks, unused_fields)

    def encode_turn_suffix(self, conversation: Conversation) -> list[int]:
        """Return the white space after the answer's stop token, which TRL also scores."""
        template = self.encoder.template
        turns = conversation.messages[: conversation.answer_indices[-1] + 1]
        text = template.render(
            list(map(template.adapt_message, turns)), False, conversation.options
        )
        return self.encoder.encode_text(text[len(text.rstrip()) :])

    def split_conversations(self, record: Record, location: str) -> list[Conversation]:
        column = find_prompt_column(record, self.prompt_column)
        check_has_columns(record, column, location)
        others = {name: cell for name, cell in record.items() if name not in ANSWER_COLUMNS}
        remedy = 'Give each turn the form {"role": ..., "content": ...}.'
        with translate_errors(f"{location}: an answer is malformed", remedy, SCHEMA_ERRORS):
            cells = [parse_cell(record[name]) for name in ANSWER_COLUMNS]
            answers = [convert_to_turns(cell, "assistant") for cell in cells]
            if not all(answers):
                raise InvalidRecordError(EMPTY_TURN)
            if column and is_answer(answers[0][0], location):
                others[column] = parse_cell(record[column])
            else:  # Each is a whole conversation, even if a column repeats the prompt.
                column = column or "prompt"
                shared_count = count_shared_items(*(turns[:-1] for turns in answers))
                others[column] = answers[0][:shared_count]
                answers = [turns[shared_count:] for turns in answers]
            if not all(is_answer(turns[0], location) for turns in answers):
                raise InvalidRecordError("whose answers have different prompts")
        if not others[column]:
            raise InvalidRecordError(EMPTY_TURN)
        columns = ChatColumns(prompt=column, completion="chosen")
        return [parse_conversation(others | {"chosen": x}, columns, location) for x in answers]


def is_answer(turn: Message, location: str) -> bool:
    return parse_message(turn, location)["role"] == "assistant"


def count_prompt_tokens(examples: list[Example]) -> int:
    """Return the number of tokens with which both examples begin, before either has a target."""
    prompts = []
    for token_ids, labels in examples:
        length = next(index for index, label in enumerate(labels) if label != IGNORE_INDEX)
        prompts.append(token_ids[:length])
    return count_shared_items(*prompts)


def join_examples(pair: EncodedPair, max_length: int) -> Row:
    chosen, rejected = pair.examples
    if chosen == rejected:
        raise InvalidRecordError("whose answers are equal")
    start = count_prompt_tokens(pair.examples) - 1  # This token predicts each answer's first.
    if start < 0:
        raise InvalidRecordError(EMPTY_TURN)
    positions = [*range(len(chosen.labels)), *range(start, len(rejected.labels))]
    if len(positions) > max_length:
        raise InvalidRecordError(TOO_LONG)
    record_id = compute_record_id(pair.prompt_ids)
    return {
        "tokens": np.array(chosen.token_ids + rejected.token_ids[start:]),
        "labels": np.array(chosen.labels + rejected.labels[start:]),
        "positions": np.array(positions),
        "record_ids": np.array([record_id, -record_id]),  # The second segment continues the record.
    }


def format_pair(tokenizer: Any, row: Row) -> str:
    chosen, rejected = (
        Example(segment["tokens"].tolist(), segment["labels"].tolist())
        for segment in split_examples(row)
    )
    rejected = Example(rejected.token_ids[1:], rejected.labels[1:])
    return "\n\nin preference to\n\n".join(format_example(tokenizer, x) for x in (chosen, rejected))
