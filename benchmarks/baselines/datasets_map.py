"""The usual tokenization: `datasets.map` over a text's lines, and then grouping into sequences."""

import argparse
import os
from functools import partial
from itertools import batched, chain

import datasets
import transformers

type Batch = dict[str, list[list[int]]]


def group_tokens(seq_len: int, batch: Batch) -> Batch:
    columns = {}
    for name, lists in batch.items():
        sequences = batched(chain.from_iterable(lists), seq_len)
        columns[name] = [list(sequence) for sequence in sequences if len(sequence) == seq_len]
    return columns | {"labels": columns["input_ids"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--data", "--out"):  # The results go to the cache, not to --out.
        parser.add_argument(flag, required=True)
    parser.add_argument("--seq-len", type=int, required=True)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    lines = datasets.Dataset.from_text(args.data, keep_linebreaks=True)
    options = {"batched": True, "num_proc": os.cpu_count()}
    tokens = lines.map(lambda batch: tokenizer(batch["text"]), remove_columns=["text"], **options)
    tokens.map(partial(group_tokens, args.seq_len), **options)


if __name__ == "__main__":
    main()
