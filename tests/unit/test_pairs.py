"""`ladder prepare` on preference pairs. The token ids are compared with TRL's."""

import json
from itertools import batched

import numpy as np
import pytest
from support.chats import (
    create_chat,
    create_chat_model,
    get_real_template,
    read_prepared_rows,
    write_csv,
)
from support.families import FAMILIES
from support.harness import include_if_all
from support.pairs import FORMS, create_pairs, create_trainer, read_manifest
from support.toys import load_exported_model, write_jsonl
from transformers import AutoTokenizer

from llm_ladder import cli
from llm_ladder.commands import prepare as prepare_command
from llm_ladder.data import tokenization
from llm_ladder.errors import UsageError

QUESTION, YES = create_chat("Why?", "yes")
NO = YES | {"content": "no"}
CHAT_PROMPT = "</s><turn>u\nWhy?<end>\n<turn>a\n"


@pytest.fixture(scope="module")
def model(toy_model, tmp_path_factory):
    base_model = toy_model(max_position_embeddings=512)
    return create_chat_model(base_model, tmp_path_factory.mktemp("pairs") / "model")


@pytest.fixture
def prepare(model, tmp_path, monkeypatch):
    """A function that runs the command in this process, and returns the prepared directory."""
    monkeypatch.setattr(
        tokenization, "map_in_parallel", lambda tasks, worker, _: map(worker.process_task, tasks)
    )

    def run(*words, name="out", length=64, model=model):
        words = [write_jsonl(tmp_path / "a.jsonl", w) if type(w) is list else w for w in words]
        words += ["--model", model, "--seq-len", length, "--out", tmp_path / name]
        prepare_command.run(cli.parse_arguments(["prepare", *map(str, words)]))
        return tmp_path / name

    return run


def read_pairs(directory):
    """Return the sorted token ids of each (prompt, chosen targets, rejected targets)."""
    pairs = []
    for row in read_prepared_rows(directory):
        columns = np.array([row["tokens"], row["labels"], row["positions"]])
        segments = np.split(columns, np.flatnonzero(np.diff(row["positions"]) != 1) + 1, axis=1)
        for chosen, rejected in batched(segments, 2, strict=True):
            prompt = chosen[0, : rejected[2, 0] + 1].tolist()
            assert rejected[0, 0] == prompt[-1]
            pairs.append((prompt, *(s[1, s[1] >= 0].tolist() for s in (chosen, rejected))))
    return sorted(pairs)


def decode_pairs(directory):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    return [tuple(map(tokenizer.decode, pair)) for pair in read_pairs(directory)]


def tokenize_with_trl(model, pairs):
    trainer = create_trainer(*(load_exported_model(model) for _ in range(2)), model, pairs)
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    return sorted(tuple(row[name] for name in names) for row in trainer.train_dataset)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_trls_token_ids(form, model, prepare):
    pairs = create_pairs(20, form)
    directory = prepare(pairs, length=128)
    assert read_pairs(directory) == tokenize_with_trl(model, pairs)
    assert read_manifest(directory)["rows"] < 10


@pytest.mark.parametrize("name", ["qwen2_5", *include_if_all("llama3", "gemma")])
def test_real_template_has_trls_token_ids(name, toy_model, prepare, tmp_path):
    base_model = toy_model(max_position_embeddings=512, vocab_size=400)
    model = create_chat_model(base_model, tmp_path / "model", get_real_template(name))
    history = create_chat("Hello", "Hi")
    pairs = [{"chosen": [*history, QUESTION, YES], "rejected": [*history, QUESTION, NO]}]
    assert read_pairs(prepare(pairs, length=512, model=model)) == tokenize_with_trl(model, pairs)


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"prompt": "Why?", "chosen": [YES], "rejected": [NO]}, []),
        ({"prompt": [QUESTION], "chosen": "yes", "rejected": "no"}, []),
        ({"prompt": "Why?", "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]}, []),
        ({"Question": "Why?", "Chosen": "yes", "Rejected": "no", "score_rejected": 1}, []),
        ({"prompt": "Why?", "chosen": "yes", "rejected": "no"}, ["--prompt-column", "prompt"]),
        (
            {"messages": [QUESTION, YES], "chosen": [QUESTION, YES], "rejected": [QUESTION, NO]},
            ["--pairs"],
        ),
    ],
    ids=str,
)
def test_variants_of_a_conversational_pair_are_read_alike(record, flags, prepare):
    assert decode_pairs(prepare([record], *flags)) == [(CHAT_PROMPT, "yes<end>\n", "no<end>\n")]


def test_table_may_have_turns_as_json(prepare, tmp_path):
    cells = [json.dumps([QUESTION, answer]) for answer in (YES, NO)]
    directory = prepare(write_csv(tmp_path / "a.csv", [("chosen", "rejected"), cells]))
    assert decode_pairs(directory) == [(CHAT_PROMPT, "yes<end>\n", "no<end>\n")]


def test_column_flag_or_messages_still_give_ordinary_chats(prepare):
    record = {"prompt": "Why?", "chosen": "yes", "rejected": "no"}
    assert "pairs" not in read_manifest(prepare([record], "--completion-column", "chosen"))
    assert "pairs" not in read_manifest(prepare([record | {"messages": [QUESTION, YES]}], name="b"))


def test_unusable_pairs_are_reported_with_their_lines(prepare, capsys):
    pair = {"prompt": "Why?", "chosen": "yes", "rejected": "no"}
    changes = {
        "longer than --seq-len": {"chosen": "y" * 30, "rejected": "n" * 30},  # Each alone fits.
        "whose answers are equal": {"rejected": "yes"},
        "with an empty prompt or answer": {"rejected": None},
        "with a special token in its text (see --special-tokens)": {"prompt": "<turn>Why?"},
    }
    directory = prepare([pair, *(pair | change for change in changes.values())])
    output = capsys.readouterr().out
    for line, reason in enumerate(changes, 2):
        assert f"Left out 1 {reason} (first: a.jsonl, line {line})" in output
    assert "Why?[[yes</s>]]\n\nin preference to\n\n[[no</s>]]" in output
    assert "ladder copy dpo my-dpo\nmy-dpo/launch.sh --model" in output
    assert decode_pairs(directory) == [("</s>Why?", "yes</s>", "no</s>")]


def test_special_tokens_flag_repeats_neither_bos_nor_eos(prepare):
    pair = {"prompt": "</s><turn>Why?", "chosen": "yes</s>", "rejected": "no"}
    directory = prepare([pair], "--special-tokens")
    assert decode_pairs(directory) == [("</s><turn>Why?", "yes</s>", "no</s>")]


def test_conversations_with_different_prompts_are_no_pair(prepare):
    pair = {"chosen": [QUESTION, YES], "rejected": create_chat("How?", "no")}
    with pytest.raises(UsageError, match="whose answers have different prompts"):
        prepare([pair])


def test_repeated_prompts_are_held_out_with_all_their_pairs(prepare):
    pairs = [pair | {"rejected": text} for text in "abc" for pair in create_pairs(60)]
    directory = prepare(pairs)
    training, validation = (read_pairs(directory / name) for name in (".", "held-out"))
    assert (len(training), len(validation)) == (174, 6)
    assert not [pair for pair in training if pair[0] in [other[0] for other in validation]]
    assert read_manifest(directory / "held-out")["pairs"]


def test_exclude_removes_only_the_pairs_with_a_validation_prompt(prepare):
    pairs = create_pairs(20)
    validation = prepare([pairs[3] | {"chosen": "other"}], name="validation")
    expected = read_pairs(prepare(pairs[:3] + pairs[4:], name="expected"))
    assert read_pairs(prepare(pairs, "--exclude", validation)) == expected
    packed = prepare(pairs, name="packed")
    assert read_pairs(prepare(packed, "--exclude", validation, name="filtered")) == expected


def test_no_packing_gives_each_pair_a_sequence(prepare):
    directory = prepare(create_pairs(5), "--no-packing")
    assert read_manifest(directory)["rows"] == len(read_pairs(directory)) == 5
    with pytest.raises(UsageError, match="--no-packing needs the files"):
        prepare(directory, "--no-packing", name="again")


def test_pairs_do_not_mix_with_other_data(prepare, tmp_path):
    (text := tmp_path / "text.txt").write_text("some words")
    for words in ([create_pairs(2), text], [prepare(create_pairs(2), name="pairs"), text]):
        with pytest.raises(UsageError, match=r"text\.txt has records that are not preference"):
            prepare(*words)
    with pytest.raises(UsageError, match="line 1: a preference pair needs the columns"):
        prepare([{"prompt": "a", "completion": "b"}], "--pairs")


def test_family_that_carries_state_between_answers_is_refused(toy_model, prepare):
    with pytest.raises(UsageError, match="would affect its rejected one in this lfm2"):
        prepare(create_pairs(2), model=toy_model("lfm2", num_hidden_layers=2, **FAMILIES["lfm2"]))
