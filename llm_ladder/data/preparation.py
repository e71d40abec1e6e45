"""Turns text, chats and token ids into a prepared directory, which a chapter memory-maps.

First all cores tokenize, and keep each result for a later attempt. Then the results are packed
into sequences, mixed, and written in large files.
"""

import argparse
import shutil
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from llm_ladder.data import report
from llm_ladder.data.counts import SKIPPED, RecordCounts
from llm_ladder.data.exclusion import RecordExcluder
from llm_ladder.data.mixing import Mixture, MixtureSource
from llm_ladder.data.packing import add_record_ids
from llm_ladder.data.pair_splits import detect_pairs, hold_out_prompts
from llm_ladder.data.schemas import RecordKind
from llm_ladder.data.sources import Source, check_distinct, get_built_in_source, resolve_source
from llm_ladder.data.target_model import TargetModel
from llm_ladder.data.tokenization import read_packed_rows, tokenize_sources, unpack_if_needed
from llm_ladder.data.workers import TaskResult
from llm_ladder.errors import UsageError
from llm_ladder.formats import prepared
from llm_ladder.formats.atomic import check_is_new, create_directory_atomically
from llm_ladder.formats.prepared import Row, RowStatistics
from llm_ladder.models.tokenizer import load_tokenizer, write_tokenizer

VALIDATION_DIRECTORY = "held-out"
MIN_BYTES_PER_TOKEN = 2
LABEL_BYTES_PER_TOKEN = 8  # for a label and a position


def prepare_data(args: argparse.Namespace) -> None:
    check_arguments(args)
    sources = [resolve_source(name, args.data_config, args.split) for name in args.sources]
    check_distinct(sources)
    sources = sources or [get_built_in_source()]
    excluded_sources = [
        resolve_source(name, args.data_config, "validation") for name in args.exclude
    ]
    adopt_prepared_settings(args, sources)
    target = TargetModel(args)
    chat_tokenizers = load_prepared_chat_tokenizers(sources, target)
    with create_directory_atomically(args.out) as directory:
        results, counts = tokenize_sources(args, sources, target, directory.parent)
        chat_kinds = RecordKind.CHAT, RecordKind.CHAT_PAIR
        first_chat_path = next((r.path for r in results if r.kind in chat_kinds), None)
        if first_chat_path:
            chat_tokenizers.insert(0, target.template.tokenizer)
        tokenizer = choose_tokenizer(chat_tokenizers, target)
        check_has_records(sources, counts)
        excluder = create_excluder(excluded_sources, target, directory.parent)
        has_pairs = detect_pairs(sources, results, target)
        validation_rows = hold_out_prompts(results, excluder, target) if has_pairs else []
        mixture_sources = create_mixture_sources(sources, results, excluder, target)
        mixture = Mixture(mixture_sources, args.weights, args.tokens, args.seq_len)
        check_disk_space(mixture.estimate_bytes(), args.out)

        write = partial(write_directory, target, tokenizer, chats=bool(chat_tokenizers))
        write = partial(write, pairs=True) if has_pairs else write
        entries: dict[str, Any] = {"used": counts.used_count, SKIPPED: counts.findings[SKIPPED]}
        if validation_rows := validation_rows or collect_validation_rows(sources, mixture, target):
            write(directory / VALIDATION_DIRECTORY, validation_rows)
            entries["held_out"] = VALIDATION_DIRECTORY
        statistics = write(directory, mixture.sample_training_rows(), **entries)
        if args.mended_model:
            target.embeddings.write_repaired_model(
                tokenizer, target.tokenizer_path, args.mended_model
            )
        example_path = results[0].path if has_pairs and results else first_chat_path
        first_example = next(prepared.read_row_file(example_path)) if example_path else None

    if first_example and has_pairs:
        report.print_pair(tokenizer, first_example)
    elif first_example:
        report.print_example(target, first_example)
    report.print_input(sources, counts)
    if args.exclude:
        print(f"Left out {len(excluder.removed_ids):,} distinct records that --exclude also has.")
    report.print_output(target, mixture, statistics, tokenizer if chat_tokenizers else None)
    report.print_command(target, statistics, entries.get("held_out"))


def check_arguments(args: argparse.Namespace) -> None:
    check_is_new(args.out, "--out")
    if args.mended_model:
        check_is_new(args.mended_model, "--mended-model")
        if args.mended_model.resolve().is_relative_to(args.out.resolve()):
            raise UsageError("--mended-model is inside --out. Give it a directory of its own.")
    if args.weights and len(args.weights) != len(args.sources):
        raise UsageError(
            f"--weights has {len(args.weights)} weights for {len(args.sources)} sources. Give one "
            "for each, in the same order."
        )
    if args.text_column and (args.messages_column or args.prompt_column or args.completion_column):
        raise UsageError(
            "--text-column reads every source as text, so leave out the other column flags."
        )
    if args.pairs and (args.text_column or args.messages_column or args.completion_column):
        raise UsageError("--pairs reads 'chosen' and 'rejected', so it takes only --prompt-column.")
    if args.tokens:
        check_disk_space(args.tokens * MIN_BYTES_PER_TOKEN, args.out)


def check_disk_space(required_bytes: float, out: Path) -> None:
    existing_parent = next(filter(Path.exists, out.resolve().parents))
    free_bytes = shutil.disk_usage(existing_parent).free
    if required_bytes > free_bytes:
        raise UsageError(
            f"--out {out} needs at least {required_bytes / 1e9:,.1f} GB, and its disk has "
            f"{free_bytes / 1e9:,.1f} GB free. Lower --tokens, or name another --out."
        )


def adopt_prepared_settings(args: argparse.Namespace, sources: list[Source]) -> None:
    """Like a chapter, take the sequence length and a new model's tokenizer from prepared data."""
    for directory in filter(None, (source.prepared_directory for source in sources)):
        if args.from_scratch and args.model != "tiny":
            args.tokenizer = args.tokenizer or str(directory)
        length = prepared.read_manifest(directory)["seq_len"]
        if length > args.seq_len:
            print(f"Using --seq-len {length}, as {directory} does.", file=sys.stderr)
            args.seq_len = length


def load_prepared_tokenizer(directory: Path, target: TargetModel) -> Any:
    tokenizer = load_tokenizer(directory)
    if tokenizer.get_vocab() != target.tokenizer.get_vocab():
        model = prepared.read_manifest(directory)["model"]
        raise UsageError(
            f"{directory} was prepared for {model} with another tokenizer. Prepare the original "
            f"files for this model, or train from scratch with --tokenizer {directory}."
        )
    return tokenizer


def load_prepared_chat_tokenizers(sources: list[Source], target: TargetModel) -> list[Any]:
    """Validate the prepared sources, and return the tokenizers of those that have chats."""
    tokenizers = []
    is_mixture = len(sources) > 1 or target.args.tokens
    for directory in filter(None, (source.prepared_directory for source in sources)):
        manifest = prepared.read_manifest(directory)
        tokenizer = load_prepared_tokenizer(directory, target)
        if "held_out" in manifest and is_mixture:
            raise UsageError(
                f"{directory} has repeated sequences. Name the sources that it was mixed from."
            )
        if prepared.has_chats(manifest):
            tokenizers.append(tokenizer)
    return tokenizers


def choose_tokenizer(chat_tokenizers: list[Any], target: TargetModel) -> Any:
    """Chats decide the template and the EOS token. Plain text suits any."""
    templates = {
        (str(tokenizer.chat_template), tokenizer.eos_token) for tokenizer in chat_tokenizers
    }
    if len(templates) > 1:
        raise UsageError("the sources' chats have different templates. Prepare them alike.")
    return chat_tokenizers[0] if chat_tokenizers else target.tokenizer


def check_has_records(sources: list[Source], counts: RecordCounts) -> None:
    if not counts.used_count and not any(source.prepared_directory for source in sources):
        reasons = "; ".join(report.format_findings(counts, SKIPPED)) or "the input has none"
        raise UsageError(f"no record is usable: {reasons}.")


def read_prepared_rows(directory: Path, target: TargetModel) -> Iterator[Row]:
    for row in prepared.read_rows(directory):
        target.check_tokens(row["tokens"])
        yield from unpack_if_needed(add_record_ids(row), target)


def create_excluder(
    sources: list[Source], target: TargetModel, cache_directory: Path
) -> RecordExcluder:
    excluder = RecordExcluder()
    results, _ = tokenize_sources(target.args, sources, target, cache_directory)
    for path in filter(None, (result.path for result in results)):
        excluder.add_rows(prepared.read_row_file(path))
    for directory in filter(None, (source.prepared_directory for source in sources)):
        load_prepared_tokenizer(directory, target)  # Record ids are hashes of token ids.
        excluder.add_rows(map(add_record_ids, prepared.read_rows(directory)))
    return excluder


def create_mixture_sources(
    sources: list[Source], results: list[TaskResult], excluder: RecordExcluder, target: TargetModel
) -> list[MixtureSource]:
    """Return the sources that have records left. With --weights, each must have some."""
    token_bytes = np.dtype(prepared.get_token_dtype(target.vocab_size)).itemsize

    def from_results(name: str, results: list[TaskResult]) -> MixtureSource:
        if excluder.excluded_ids:
            results = [result for result in map(excluder.filter_result, results) if result.path]
        token_count = sum(result.counts.token_count for result in results)
        labeled_count = sum(r.counts.token_count for r in results if r.kind != RecordKind.TEXT)
        bytes_per_token = token_bytes + LABEL_BYTES_PER_TOKEN * labeled_count / max(token_count, 1)
        read_rows = partial(read_packed_rows, results, target)
        return MixtureSource(name, read_rows, token_count, bytes_per_token)

    def from_directory(name: str, directory: Path) -> MixtureSource:
        def read_rows() -> Iterator[Row]:
            rows = read_prepared_rows(directory, target)
            return excluder.filter_rows(rows) if excluder.excluded_ids else rows

        manifest = prepared.read_manifest(directory)
        token_count = manifest.get("tokens")  # Format 1 does not have it.
        if not token_count or excluder.excluded_ids:
            token_count = sum(len(row["tokens"]) for row in read_rows())
        label_bytes = LABEL_BYTES_PER_TOKEN if prepared.has_chats(manifest) else 0
        return MixtureSource(name, read_rows, token_count, token_bytes + label_bytes)

    mixture_sources = []
    if results and not target.args.weights:  # Without weights, the files share sequences.
        names = [source.name for source in sources if not source.prepared_directory]
        mixture_sources.append(from_results(", ".join(names), results))
    for index, source in enumerate(sources):
        if source.prepared_directory:
            mixture_sources.append(from_directory(source.name, source.prepared_directory))
        elif target.args.weights:
            own_results = [result for result in results if result.source_index == index]
            mixture_sources.append(from_results(source.name, own_results))
    empty_names = [source.name for source in mixture_sources if not source.token_count]
    if len(empty_names) == len(mixture_sources):
        raise UsageError(
            f"--exclude has every record of {', '.join(empty_names)}, so nothing is left to train "
            "on. Without --eval-data, a chapter holds out some sequences by itself."
        )
    if empty_names and target.args.weights:
        raise UsageError(f"{empty_names[0]} has no usable record, so it cannot have its weight.")
    return [source for source in mixture_sources if source.token_count]


def collect_validation_rows(
    sources: list[Source], mixture: Mixture, target: TargetModel
) -> list[Row]:
    if mixture.repeats_rows:
        return mixture.reserve_validation_rows()
    directory = sources[0].prepared_directory  # A mixture that is only converted keeps its split.
    if directory and (name := prepared.read_manifest(directory).get("held_out")):
        return list(read_prepared_rows(directory / name, target))
    return []


def write_directory(
    target: TargetModel, tokenizer: Any, directory: Path, rows: Iterable[Row], **entries: Any
) -> RowStatistics:
    args = target.args
    directory.mkdir(exist_ok=True)
    statistics = prepared.write_rows(rows, directory, prepared.get_token_dtype(target.vocab_size))
    if not statistics.trained:
        raise UsageError("there is nothing to train on: no token has a label other than -100.")
    write_tokenizer(tokenizer, target.tokenizer_path, directory)
    # A chapter pads to this length. A tokenized record may be longer than --seq-len.
    length = max(args.seq_len, statistics.longest)
    if entries["chats"] and not target.uses_packing:
        length = statistics.longest
    prepared.write_manifest(directory, statistics, model=args.model, seq_len=length, **entries)
    return statistics
