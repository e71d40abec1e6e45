"""Tokenizes all sources that are not yet prepared, and reads the results back as packed rows."""

import argparse
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path

import numpy as np
from tqdm import tqdm

from llm_ladder.chat.conversations import ChatColumns
from llm_ladder.chat.encoding import ChatEncoder
from llm_ladder.data.chunking import TextEncoder
from llm_ladder.data.columns import normalize_name
from llm_ladder.data.counts import RecordCounts
from llm_ladder.data.encoders import (
    ChatTaskEncoder,
    PairTaskEncoder,
    TaskEncoder,
    TextTaskEncoder,
    TokenizedTaskEncoder,
)
from llm_ladder.data.packing import pack_examples, pack_text, unpack_row
from llm_ladder.data.pairs import ChatPairEncoder, PlainPairEncoder
from llm_ladder.data.schemas import RecordKind, Schema
from llm_ladder.data.sources import Source
from llm_ladder.data.target_model import TargetModel
from llm_ladder.data.tasks import TaskReader
from llm_ladder.data.tokenized import TokenizedConverter
from llm_ladder.data.verdicts import VerdictFilter
from llm_ladder.data.workers import TaskResult, Worker, map_in_parallel
from llm_ladder.formats.prepared import Row, get_token_dtype, read_row_file
from llm_ladder.models.tokenizer import get_bos_ids


def create_task_reader(args: argparse.Namespace, target: TargetModel) -> TaskReader:
    flags = args.messages_column, args.prompt_column, args.completion_column, args.text_column
    messages, prompt, completion, text = (name and normalize_name(name) for name in flags)
    schema = Schema(ChatColumns(messages, prompt, completion), text, args.pairs)
    ignored_columns = tuple(map(normalize_name, args.ignore_column))
    verdict_filter = VerdictFilter(tuple(args.drop_where), ignored_columns)
    text_encoder = TextEncoder(target.tokenizer, args.special_tokens)
    return TaskReader(schema, verdict_filter, text_encoder, args.quotes)


def create_encoder(kind: RecordKind, reader: TaskReader, target: TargetModel) -> TaskEncoder:
    match kind:
        case RecordKind.TEXT:
            return TextTaskEncoder(reader.text_encoder, get_bos_ids(target.tokenizer))
        case RecordKind.CHAT:
            encoder = ChatEncoder(target.template, target.args.seq_len)
            return ChatTaskEncoder(encoder, reader.schema.chat_columns, reader.verdict_filter)
        case RecordKind.TOKENIZED:
            ignored_columns = reader.verdict_filter.ignored_columns
            converter = TokenizedConverter(target.vocab_size, target.max_length, ignored_columns)
            return TokenizedTaskEncoder(converter)
        case RecordKind.PLAIN_PAIR:
            plain_encoder = PlainPairEncoder(reader.text_encoder, target.args.seq_len)
            settings = create_encoder(RecordKind.TEXT, reader, target).describe_settings()
            return PairTaskEncoder(plain_encoder, target.args.seq_len, settings)
        case RecordKind.CHAT_PAIR:
            encoder = ChatEncoder(target.template, target.args.seq_len)
            chat_encoder = ChatPairEncoder(encoder, reader.schema.chat_columns.prompt)
            settings = create_encoder(RecordKind.CHAT, reader, target).describe_settings()
            return PairTaskEncoder(chat_encoder, target.args.seq_len, settings)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def tokenize_sources(
    args: argparse.Namespace, sources: list[Source], target: TargetModel, cache_directory: Path
) -> tuple[list[TaskResult], RecordCounts]:
    """Return the results that have rows, in the order of the input, and the counts of all."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already use every core.
    reader = create_task_reader(args, target)

    def generate_results() -> Generator[TaskResult, None, None]:
        for kind, tasks in groupby(reader.read_tasks(sources), lambda task: task.kind):
            encoder = create_encoder(kind, reader, target)
            worker = Worker(encoder, get_token_dtype(target.vocab_size), cache_directory)
            yield from map_in_parallel(tasks, worker, args.workers or count_cores())

    results = []
    counts = RecordCounts()
    progress_bar = tqdm(unit=" tokens", unit_scale=True, disable=None, leave=False)
    with progress_bar, closing(generate_results()) as stream:  # Closing it stops the workers.
        for result in stream:
            counts.merge(result.counts)
            progress_bar.update(result.counts.token_count)
            if not result.path:
                continue
            results.append(result)
            if target.is_unusable.any():
                tokens = [row["tokens"] for row in read_row_file(result.path)]
                target.check_tokens(np.concatenate(tokens))
    counts.merge(reader.counts)
    if reused_count := sum(result.counts.token_count for result in results if result.is_reused):
        print(f"An earlier attempt had made {reused_count:,} of these tokens.", file=sys.stderr)
    return results, counts


def read_packed_rows(results: list[TaskResult], target: TargetModel) -> Iterator[Row]:
    length = target.args.seq_len
    for kind, group in groupby(results, lambda result: result.kind):
        paths = [result.path for result in group if result.path]
        rows = chain.from_iterable(map(read_row_file, paths))
        match kind:
            case RecordKind.TEXT:
                yield from pack_text(rows, length)
            case RecordKind.CHAT | RecordKind.PLAIN_PAIR | RecordKind.CHAT_PAIR:
                yield from pack_examples(rows, length) if target.uses_packing else rows
            case RecordKind.TOKENIZED:
                for row in rows:
                    yield from unpack_if_needed(row, target)


def unpack_if_needed(row: Row, target: TargetModel) -> Iterator[Row]:
    if "positions" not in row or target.uses_packing:
        yield row
        return
    for example in unpack_row(row):
        example.pop("positions", None)  # A chapter takes any sequence that has them for packed.
        yield example
