"""`ladder prepare` and chapter 01 give a document the tokens that it would get whole."""

import io
import json
import random
from functools import cache
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import read_prepared_rows, start_prepare
from support.harness import SINGLE, append_code, import_chapter, run_chapter
from support.toys import write_jsonl
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from llm_ladder.data import chunking
from llm_ladder.data.chunking import TextEncoder
from llm_ladder.errors import UsageError

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
WORDS = ["river", "stone", "the", "a", "I'll", "don't", "café", "cafe\u0301", "x_1", "Über"]
# Each style is a list of fragments, and the separators that may follow one.
STYLES = {
    "prose": (WORDS, [" ", " ", " ", ", ", ".\n", "\n\n"]),
    "Chinese": (["河水", "石头", "灯光", "安静", "花园"], ["", "", "", "", "。", "。\n"]),
    "code": ([*WORDS, "</s>", "f(x)", "=="], ["\n", "\n    ", "\n\t", "  ", "", "."]),
    "numbers": (["1", "23", "4567", "0" * 40], ["", "", "", ",", " "]),
    "runs": (["a" * 300, " " * 300, "=" * 300, "\n" * 300, "ab" * 200, "🙂" * 50], ["", " "]),
    "periodic": (["a " * 200, "1," * 200, "the " * 100], ["", " "]),
}
SPLIT_PATTERN = (
    r"'(?:t|ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
KINDS = {
    "byte-level BPE": ("BPE", None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "prefix space": ("BPE", None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "digit groups": (
        "BPE",
        normalizers.NFC(),
        pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
    ),
    "Metaspace": ("BPE", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "prepended space": (
        "BPE",
        normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        None,
    ),
    "Unigram": (
        "Unigram",
        normalizers.Sequence([normalizers.NFKC(), normalizers.Strip()]),
        pre_tokenizers.Metaspace(),
    ),
    "WordPiece": ("WordPiece", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
    "ByT5": None,
}
DUMP_ROWS = """
def load_rows(split, job, original=load_rows):
    rows = original(split, job)
    if split == "train":
        (job.args.out / "rows.json").write_text(json.dumps(rows.to_list()))
    return rows
"""


def create_text(style, length, seed):
    fragments, separators = STYLES[style]
    generator = random.Random(seed)
    text = ""
    while len(text) < length:
        text += generator.choice(fragments) + generator.choice(separators)
    return text[:length]


@cache
def train_tokenizer(kind):
    if not KINDS[kind]:
        return ByT5Tokenizer()
    algorithm, normalizer, pre_tokenizer = KINDS[kind]
    unknown_option = {} if algorithm == "Unigram" else {"unk_token": "<unk>"}
    trainer_options = {"unk_token": "<unk>"} if algorithm == "Unigram" else {}
    backend = Tokenizer(getattr(models, algorithm)(**unknown_option))
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizer
    trainer = type(backend.model.get_trainer())(
        vocab_size=200, special_tokens=SPECIAL_TOKENS, show_progress=False, **trainer_options
    )
    samples = [create_text(style, 60, seed) for style in STYLES for seed in range(40)]
    backend.train_from_iterator(samples, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module")
def chapter():
    return import_chapter(SINGLE.chapter)


SECTIONS = st.tuples(st.sampled_from(list(STYLES)), st.integers(5000, 12_000), st.integers(0, 999))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(sections=st.lists(SECTIONS, min_size=2, max_size=3), parses_special_tokens=st.booleans())
def test_chunked_tokenization_equals_whole_tokenization(kind, sections, parses_special_tokens):
    text = "".join(create_text(*section) for section in sections)
    styles = {style for style, _, _ in sections}
    encoder = TextEncoder(train_tokenizer(kind), parses_special_tokens)
    chunks = list(encoder.split_document(io.StringIO(text), "a.txt"))
    token_ids = list(chain(*encoder.encode_chunks(chunks)))
    (expected,) = encoder.encode_texts([text])
    if kind == "Unigram" and styles & {"runs", "numbers", "periodic"}:
        # In a run of one character, orders of the same tokens tie, and rounding picks one.
        to_tokens = encoder.tokenizer.convert_ids_to_tokens
        assert "".join(to_tokens(token_ids)) == "".join(to_tokens(expected))
        assert sorted(token_ids) == sorted(expected)
    else:
        assert token_ids == expected


@pytest.mark.parametrize("kind", KINDS)
def test_prepare_and_chapter_cut_at_the_same_offsets(chapter, kind):
    text = "".join(create_text(style, 20_000, 0) for style in ("prose", "Chinese", "code"))
    encoder = TextEncoder(train_tokenizer(kind), parses_special_tokens=False)
    chunks = list(encoder.split_document(io.StringIO(text), "a.txt"))
    chapter_chunks = chapter.split_document(text, lambda part: encoder.encode_texts([part])[0])
    assert list(chapter_chunks) == [(c.text, c.context_token_count, c.is_last) for c in chunks]
    assert len(chunks) > 1


def test_text_without_word_boundaries_is_cut_exactly_or_rejected(monkeypatch):
    monkeypatch.setattr(chunking, "LONG_CHUNK_CHARACTERS", 10_000)
    monkeypatch.setattr(chunking, "MAX_CHUNK_CHARACTERS", 100_000)
    encoder = TextEncoder(train_tokenizer("digit groups"), parses_special_tokens=False)
    letters = "".join(random.Random(0).choices("rivestona", k=120_000))
    chunks = list(encoder.split_document(io.StringIO(letters), "a.txt"))
    assert list(chain(*encoder.encode_chunks(chunks))) == encoder.encode_texts([letters])[0]
    with pytest.raises(UsageError, match=r"a\.txt: .* without a token boundary"):
        list(encoder.split_document(io.StringIO("0" * 120_000), "a.txt"))


@pytest.mark.parametrize("kind", ["Metaspace", "ByT5"])
def test_prepare_and_chapter_write_the_same_rows(kind, tmp_path, out):
    train_tokenizer(kind).save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text(create_text("Chinese", 20_000, 0))
    documents = [create_text("prose", seed % 70, seed) for seed in range(600)]
    documents[7] = create_text("code", 17_000, 0)
    write_jsonl(tmp_path / "b.jsonl", [{"text": text} for text in documents])
    files = [tmp_path / "a.txt", tmp_path / "b.jsonl"]
    flags = "--tokenizer", tmp_path / "tokenizer"
    start_prepare(tmp_path / "data", "tiny", *files, length=32, flags=flags).wait_for_success()
    edit = append_code(DUMP_ROWS)
    run_chapter(SINGLE, out, data=files, tokenizer=tmp_path / "tokenizer", max_steps=1, edit=edit)
    expected = [
        {"tokens": row["input_ids"], "record_ids": row["record_ids"], "checksum": row["checksum"]}
        for row in json.loads((out / "rows.json").read_text())
    ]
    # A chapter drops a last row of one token, which has no target.
    rows = [row for row in read_prepared_rows(tmp_path / "data") if len(row["tokens"]) > 1]
    assert rows == expected
