"""Converts the records of one task to rows, with an encoder for each kind of record."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from llm_ladder.chat.conversations import ChatColumns, InvalidRecordError, parse_conversation
from llm_ladder.chat.encoding import ChatEncoder
from llm_ladder.chat.templates import dump_json
from llm_ladder.data.chunking import Chunk, TextEncoder
from llm_ladder.data.counts import REMARKS, SKIPPED, UNUSED, RecordCounts
from llm_ladder.data.pairs import ChatPairEncoder, PlainPairEncoder, join_examples
from llm_ladder.data.tasks import Task, check_unicode
from llm_ladder.data.tokenized import TOKENIZED_COLUMNS, TokenizedConverter
from llm_ladder.data.verdicts import VerdictFilter
from llm_ladder.formats.prepared import Row, compute_record_id


@dataclass
class TextTaskEncoder:
    encoder: TextEncoder
    bos_ids: list[int]

    def describe_settings(self) -> object:
        return describe_tokenizer(self.encoder.tokenizer), self.encoder.parses_special_tokens

    def encode_task(self, task: Task, counts: RecordCounts) -> Iterator[Row]:
        """Yield one row with the tokens of all chunks, and each chunk's id and start offset."""
        chunks: list[Chunk] = []
        for location, value in task.items:
            is_chunk = isinstance(value, Chunk)
            parts = (
                [value] if is_chunk else self.encoder.split_document(io.StringIO(value), location)
            )
            for chunk in parts:
                if chunk.is_first and chunk.is_last and not chunk.text.strip():
                    counts.add_findings(SKIPPED, ["without any text"], location)
                else:
                    counts.used_count += chunk.is_last
                    chunks.append(chunk)
        tokens: list[int] = []
        record_ids = []
        record_starts = []
        eos_id = self.encoder.tokenizer.eos_token_id
        for chunk, ids in zip(chunks, self.encoder.encode_chunks(chunks), strict=True):
            prefix = self.bos_ids if chunk.is_first else []
            suffix = [eos_id] if chunk.is_last else []
            if record_tokens := prefix + ids + suffix:
                record_ids.append(compute_record_id(ids))
                record_starts.append(len(tokens))
                tokens += record_tokens
        if tokens:
            yield {
                "tokens": np.array(tokens),
                "record_ids": np.array(record_ids),
                "record_starts": np.array(record_starts),
            }


@dataclass
class ChatTaskEncoder:
    encoder: ChatEncoder
    columns: ChatColumns
    verdict_filter: VerdictFilter

    def describe_settings(self) -> object:
        template = self.encoder.template
        template_settings = template.tokenizer.chat_template, template.stop_tokens
        flags = self.encoder.max_length, self.columns, self.verdict_filter
        return describe_tokenizer(template.tokenizer), template_settings, flags

    def encode_task(self, task: Task, counts: RecordCounts) -> Iterator[Row]:
        for location, record in task.items:
            try:
                conversation = parse_conversation(record, self.columns, location)
                check_unicode(dump_json(conversation), location)
                for index in conversation.answer_indices:
                    self.verdict_filter.check_answer(conversation.messages[index], location)
                encoded = self.encoder.encode_conversation(conversation)
            except InvalidRecordError as reason:
                counts.add_findings(SKIPPED, [str(reason)], location)
                continue
            counts.used_count += 1
            counts.add_findings(REMARKS, encoded.remarks, location)
            counts.add_findings(UNUSED, encoded.unused_fields, location)
            for token_ids, labels in encoded.examples:
                yield {
                    "tokens": np.array(token_ids),
                    "labels": np.array(labels),
                    "record_ids": np.array([compute_record_id(token_ids)]),
                }


@dataclass
class TokenizedTaskEncoder:
    converter: TokenizedConverter

    def describe_settings(self) -> object:
        return self.converter

    def encode_task(self, task: Task, counts: RecordCounts) -> Iterator[Row]:
        rows = []
        for location, record in task.items:
            row = self.converter.convert_record(record, location)
            if not len(row["tokens"]):
                counts.add_findings(SKIPPED, ["without any token"], location)
                continue
            unused = [f"the column '{name}'" for name in record if name not in TOKENIZED_COLUMNS]
            counts.add_findings(UNUSED, unused, location)
            counts.used_count += 1
            rows.append(row)
        has_positions = any("positions" in row for row in rows)  # A file has one schema.
        for row in rows:
            if has_positions:
                row.setdefault("positions", np.arange(len(row["tokens"])))
            yield row


@dataclass
class PairTaskEncoder:
    encoder: PlainPairEncoder | ChatPairEncoder
    max_length: int
    settings: object  # those of the text or chat encoder that has the same tokenizer and flags

    def describe_settings(self) -> object:
        return "pairs", self.max_length, self.settings

    def encode_task(self, task: Task, counts: RecordCounts) -> Iterator[Row]:
        for location, record in task.items:
            check_unicode(dump_json(record), location)
            try:
                pair = self.encoder.encode_pair(record, location)
                row = join_examples(pair, self.max_length)
            except InvalidRecordError as reason:
                counts.add_findings(SKIPPED, [str(reason)], location)
                continue
            counts.used_count += 1
            counts.add_findings(REMARKS, pair.remarks, location)
            counts.add_findings(UNUSED, pair.unused_fields, location)
            yield row


type TaskEncoder = TextTaskEncoder | ChatTaskEncoder | TokenizedTaskEncoder | PairTaskEncoder


def describe_tokenizer(tokenizer: Any) -> object:
    if tokenizer.is_fast:
        return tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map
    return sorted(tokenizer.get_vocab().items()), tokenizer.special_tokens_map
