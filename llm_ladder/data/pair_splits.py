"""Keeps preference pairs apart from other data, and their prompts within one split."""

import math
from collections import Counter
from collections.abc import Iterator

from llm_ladder.data.exclusion import RecordExcluder
from llm_ladder.data.mixing import MAX_VALIDATION_ROWS, VALIDATION_FRACTION
from llm_ladder.data.packing import pack_examples
from llm_ladder.data.sources import Source
from llm_ladder.data.target_model import TargetModel
from llm_ladder.data.workers import TaskResult
from llm_ladder.errors import UsageError
from llm_ladder.formats.prepared import Row, read_manifest, read_row_file
from llm_ladder.models.isolation import supports_packing

# Above this many repeated prompts in a sequence, a script finds few that it may hold out.
MAX_REPEATS_PER_SEQUENCE = 0.5


def detect_pairs(sources: list[Source], results: list[TaskResult], target: TargetModel) -> bool:
    """Return whether the sources have pairs. If so, they may have nothing else."""
    other_names = [sources[r.source_index].name for r in results if not r.kind.is_pair]
    pair_names = [sources[r.source_index].name for r in results if r.kind.is_pair]
    for source in sources:
        if not source.prepared_directory:
            continue
        has_pairs = read_manifest(source.prepared_directory).get("pairs")
        (pair_names if has_pairs else other_names).append(source.name)
        if has_pairs and not target.args.packing:
            raise UsageError(f"--no-packing needs the files that {source.name} was prepared from.")
    if other_names and (pair_names or target.args.pairs):
        raise UsageError(
            f"{other_names[0]} has records that are not preference pairs, and a run trains either "
            "on pairs or on other data. Prepare it by itself, without --pairs."
        )
    if pair_names and not supports_packing(target.config, target.args.seq_len):
        raise UsageError(
            f"a pair's chosen answer would affect its rejected one in this "
            f"{target.config.model_type} model. Use another --model."
        )
    return bool(pair_names)


def hold_out_prompts(
    results: list[TaskResult], excluder: RecordExcluder, target: TargetModel
) -> list[Row]:
    """If many prompts have several pairs, move all pairs of some prompts to a validation split.

    A script holds out whole sequences, and never one with a prompt that occurs again.
    """
    args = target.args
    if args.exclude or args.tokens or args.split != "train":  # These have a split of their own.
        return []

    def read_pairs() -> Iterator[Row]:
        for result in results:
            assert result.path
            yield from read_row_file(result.path)

    pair_counts = Counter(int(pair["record_ids"][0]) for pair in read_pairs())
    repeat_count = sum(count for count in pair_counts.values() if count > 1)
    sequence_count = sum(result.counts.token_count for result in results) / args.seq_len
    if not args.packing:
        sequence_count = pair_counts.total()
    if repeat_count <= MAX_REPEATS_PER_SEQUENCE * sequence_count or len(pair_counts) < 2:
        return []
    fraction = min(VALIDATION_FRACTION, MAX_VALIDATION_ROWS / sequence_count)
    # The ids are hashes, so the lowest are a random sample.
    excluder.excluded_ids = set(sorted(pair_counts)[: math.ceil(fraction * len(pair_counts))])
    pairs = [pair for pair in read_pairs() if pair["record_ids"][0] in excluder.excluded_ids]
    print(f"Prompts repeat, so {len(pairs):,} pairs were held out by prompt, for validation.")
    return list(pack_examples(pairs, args.seq_len)) if args.packing else pairs
