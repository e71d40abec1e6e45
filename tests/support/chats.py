"""Toy chat models and conversations, and readers for what `ladder prepare` wrote."""

import csv
import re
import shutil
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from transformers import AutoTokenizer

from support.harness import start_ladder

# Its turns end with a token that is not the model's EOS. create_template fills in the capitals.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}Tool {{ tool.function.name }}. {% endfor %}"
    "{% for m in messages %}<turn>{{ m.role[0] }}\n"
    "{{ ANSWER if m.role == 'assistant' else m.content }}<end>\n{% endfor %}"
    "{{ '<turn>a\n' ~ OPENING if add_generation_prompt }}"
)
SPECIAL_TOKEN_PATTERN = (
    r"<\|[\w]+\|?>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|<(?:start|end)_of_\w+>|<turn>|<end>"
    r"|</assistant>"
)


def create_template(answer="m.content", opening="''"):
    return TEMPLATE.replace("ANSWER", f"({answer})").replace("OPENING", f"({opening})")


def read_real_templates():
    """Return the templates that the `trl` package ships, as the models' authors wrote them."""
    spec = find_spec("trl")
    directory = spec and Path(spec.submodule_search_locations[0], "chat_templates")
    paths = sorted(directory.glob("*.jinja")) if directory else []
    return {path.stem: path.read_text() for path in paths if "_training" not in path.stem}


def get_real_template(name):
    return read_real_templates().get(name) or pytest.skip("trl is not installed")


def create_chat_tokenizer(model_directory, template):
    """The tokenizer has the template's tags as special tokens, and adds a BOS of its own."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory, add_bos_token=True)
    tags = sorted(set(re.findall(SPECIAL_TOKEN_PATTERN, template)))
    tokenizer.add_tokens(tags, special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def create_chat_model(base_model, directory, template=None):
    shutil.copytree(base_model, directory)
    create_chat_tokenizer(directory, template or create_template()).save_pretrained(directory)
    return directory


def create_chat(*texts):
    """An odd number of texts begins with a system turn."""
    roles = ["system"] * (len(texts) % 2) + ["user", "assistant"] * (len(texts) // 2)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def start_prepare(out, model, *sources, length=64, flags=()):
    return start_ladder(
        "prepare", *sources, "--model", model, "--seq-len", length, "--out", out, *flags
    )


def read_prepared_rows(directory):
    paths = sorted(directory.glob("rows-*.arrow"))
    return [row for path in paths for row in pa.ipc.open_stream(path).read_all().to_pylist()]


def read_examples(directory):
    """Yield the token ids and the labels of each example."""
    for row in read_prepared_rows(directory):
        positions = row.get("positions", [0])
        starts = [index for index, position in enumerate(positions) if position == 0]
        for start, end in pairwise([*starts, None]):
            yield row["tokens"][start:end], row["labels"][start:end]


def decode_targets(directory):
    """Return the text that each example trains on, sorted."""
    tokenizer = AutoTokenizer.from_pretrained(directory)
    all_labels = [labels for _, labels in read_examples(directory)]
    targets = [[label for label in labels if label != -100] for labels in all_labels]
    return sorted(map(tokenizer.decode, targets))


def write_csv(path, rows, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return path
