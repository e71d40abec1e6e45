"""What `ladder prepare` reads from files and directories, and which ones it rejects."""

import csv
import io
import json
import os
import re
from unittest import mock

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.toys import write_jsonl
from transformers import ByT5Tokenizer

from llm_ladder.chat.conversations import ChatColumns, parse_conversation
from llm_ladder.data import json_files
from llm_ladder.data.chunking import TextEncoder
from llm_ladder.data.file_types import CODECS
from llm_ladder.data.schemas import RecordKind, Schema
from llm_ladder.data.sources import check_distinct, resolve_source
from llm_ladder.data.tasks import TaskReader
from llm_ladder.data.tokenized import TokenizedConverter
from llm_ladder.data.verdicts import VerdictFilter
from llm_ladder.errors import UsageError

DOCUMENTS = ["None", "NA", "007", "2020-01-01", 'a, "b";\tc', "two\nlines", "café 日本"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
TEXT_ENCODER = TextEncoder(ByT5Tokenizer(), parses_special_tokens=False)


def read_items(name, quotes=None, data_config=None, split="train", **filter_options):
    source = resolve_source(str(name), data_config, split)
    reader = TaskReader(Schema(), VerdictFilter(**filter_options), TEXT_ENCODER, quotes)
    return list(reader.read_items(source))


def read_values(name, **options):
    return [item.value for item in read_items(name, **options)]


def read_texts(name, **options):
    texts = [getattr(value, "text", value) for value in read_values(name, **options)]
    return list(filter(None, texts))


def format_csv(header=("id", "text"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *enumerate(DOCUMENTS)])
    return text.getvalue()


# ---- File formats

FILES = {
    "plain.csv": format_csv(lineterminator="\n"),
    "excel.CSV": "\ufeff" + format_csv(("ID", " Text "), delimiter=";") + ";\r\n\r\n",
    "windows.csv": format_csv(lineterminator="\n").replace("\n", "\r\n"),
    "trailing.csv": format_csv().replace("\r\n", ",\r\n"),
    "typed.csv": re.sub(r"(?m)^(id|\d),", r"\1, ", format_csv()),
    "title.csv": "Export of May, by Ann;\n\n" + format_csv(delimiter=";"),
    "padded title.csv": 'sep=,\n"Export, May",\n' + format_csv(),
    "repeated header.csv": format_csv().replace("3,2020", "id,text\r\n3,2020"),
    "tabs.tsv": format_csv(delimiter="\t"),
    "quoted.tsv": format_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "lines.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + '{"text": null}',
    "lines.json": JSONL,
    "array.json": "\n" + json.dumps(RECORDS, indent=2),
    "one line.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "pretty.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a [1] $x*.jsonl": JSONL,
    "lines.jsonl.gz": JSONL,
    "LINES.JSONL.GZ": JSONL,
    "lines.jsonl.Zst": JSONL,
    "tabs.tsv.bz2": format_csv(delimiter="\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_file_variants_give_the_same_texts(name, tmp_path):
    path = tmp_path / name
    with pa.output_stream(path, compression=CODECS.get(path.suffix.lower())) as file:
        file.write(FILES[name].encode())
    assert read_texts(path) == DOCUMENTS


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith((".json", ".jsonl"))])
def test_json_records_do_not_depend_on_the_buffer_size(name, tmp_path, monkeypatch):
    (tmp_path / name).write_text(FILES[name].replace('"id": 3', '"id": [false, -1.5e3]'))
    for size in range(1, 40):
        monkeypatch.setattr(json_files, "READ_CHARACTERS", size)
        assert read_texts(tmp_path / name) == DOCUMENTS


def test_arrow_streams_and_files_give_the_same_texts(tmp_path):
    table = pa.Table.from_pylist(RECORDS).rename_columns(["ID", "Text"])
    pyarrow.feather.write_feather(table, tmp_path / "file.arrow")
    with pa.ipc.new_stream(tmp_path / "stream.arrow", table.schema) as writer:
        writer.write_table(table)
    assert read_texts(tmp_path) == DOCUMENTS * 2


INVALID_FILES = [
    ("commas.csv", b"text\nfine\none, two\n", "line 3: .* more cells"),
    ("short.csv", b"id,text\n1,a cell that\ngoes on\n2,b\n", "line 3: .* fewer cells"),
    ("quote.csv", b'text\n"never closed\nmore\n', "line 2: invalid quoting"),
    ("merged.csv", b'id,text\n0,a\n1,"Halt, you\n2,b\n3,12"\n', "line 3: .* --quotes literal"),
    ("merged.tsv", b'id\ttext\n1\t"Halt\n2\tb\n3\t12"\n', "line 2: .* --quotes literal"),
    ("speech.tsv", b'id\ttext\n1\ta\n2\t"Halt"\n', "line 3: .* --quotes literal to keep"),
    ("no header.csv", b"id,body\n1,a\n2,text\n3,b\n", "line 1: .* line 3 does"),
    ("fenced.csv", b"```csv\ntext\na\n```\n", "line 1: remove the Markdown fence"),
    ("twice.csv", b"text,Text\na,b\n", "two columns named 'text'"),
    ("twice.jsonl", b'{"text": "a", "text": "b"}', "line 1: .* two columns named 'text'"),
    ("cases.jsonl", b'{"text": "a", "Text": "b"}', "line 1: .* two columns named 'text'"),
    ("latin.txt", b"fine\n" * 4000 + "café".encode("latin-1"), "line 4001: invalid UTF-8"),
    ("wide.csv", "text\nword".encode("utf-16"), "UTF-16"),
    ("wide.txt", "some words".encode("utf-16-le"), "NUL"),
    ("broken.jsonl", b'{"text": "a"}\n\n{"text": \n', "line 3: invalid JSON"),
    ("broken.json", b'[\n{"text": "a"},\n{"text" "b"}\n]', "line 3: invalid JSON .* column 9"),
    ("unclosed.json", b'[\n{"text": "a"}\n', "invalid JSON"),
    ("strings.json", b'["a", "b"]', r"\(row 1\): 'a' is not a JSON object"),
    ("numbers.jsonl", b'{"text": 7}\n', "not text"),
    ("late.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2: there is no column 'text'"),
    ("emoji.jsonl", rb'{"text": "\ud83d"}', "line 1: invalid Unicode"),
    ("data.jsonl.bak", JSONL.encode(), "not of a known type"),
    ("cut.jsonl.gz", pa.compress(JSONL.encode(), "gzip", asbytes=True)[:-20], "cannot read"),
    ("cut.parquet", b"PAR1 and no more", "cannot read"),
]


@pytest.mark.parametrize(
    ("name", "content", "cause"), INVALID_FILES, ids=[case[0] for case in INVALID_FILES]
)
def test_invalid_file_is_rejected_with_its_cause(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read_texts(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "prefix", "suffix"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "', '"}'),
        ("a.json", '\n{"data": [{"text": "', '"}]}'),
        ("a.csv", "text\n", "\n"),
    ],
)
def test_record_above_the_size_limit_is_rejected(name, prefix, suffix, tmp_path):
    with pa.output_stream(tmp_path / f"{name}.zst") as file:
        file.write(f"{prefix}{'a' * 2**26}{suffix}".encode())
    with pytest.raises(UsageError, match="line 2: the record is above the limit of 67,108,864"):
        read_texts(tmp_path / f"{name}.zst")


def test_json_array_may_exceed_the_size_limit_of_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD_CHARACTERS", 100)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS * 10))
    assert read_texts(tmp_path / "a.json") == DOCUMENTS * 10


@pytest.mark.parametrize(
    ("cells", "quotes", "expected"),
    [
        (['"Halt," she said', '"b"'], None, None),
        (['"b"', 'a 12" disc'], None, None),
        (['"Halt', "b", '12"'], "literal", None),
        (['"Halt', "b", '12"'], "csv", ["Halt\n1\tb\n1\t12"]),
        (['"Halt"'], "literal", None),
        (['"a ""b"""', '"c"'], None, ['a "b"', "c"]),
    ],
)
def test_tsv_quotes_are_literal_or_csv_by_content(cells, quotes, expected, tmp_path):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
    assert read_texts(tmp_path / "a.tsv", quotes=quotes) == (expected or cells)


@pytest.mark.parametrize("cells", [["Dear Ann,\nyes, please"], ["x = f(\na,b)", "two\nlines"]])
def test_csv_cells_of_several_lines_are_not_taken_for_merged_rows(cells, tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    assert read_texts(tmp_path / "a.csv") == cells


def test_parquet_keeps_the_arguments_of_each_tool_call_separate(tmp_path):
    def create_record(**arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        answer = {"role": "assistant", "content": "", "tool_calls": calls}
        return {"messages": [{"role": "user", "content": "q"}, answer]}

    records = [create_record(city="Oslo"), create_record(number=7)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for value, expected in zip(read_values(tmp_path / "a.parquet"), records, strict=True):
        assert parse_conversation(value, ChatColumns(), "").messages == expected["messages"]


# ---- Directories and splits


def write_files(directory, names):
    """Each file's one document is its name."""
    for name in names:
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        is_json = path.suffix in (".json", ".jsonl")
        path.write_text(json.dumps({"text": name}) if is_json else name)


def test_no_document_is_left_out_for_a_word_in_its_name(tmp_path):
    names = [
        "Licence renewal.txt",
        "dev/log.md",
        "driving_test_notes.txt",
        "eval-of-2020.md",
        "guide/README.md",
        "notice board.txt",
        "src/main.rs",
        "src/test.py",
        "src/test/parser.c",
        "state.json",
        "train station.txt",
    ]
    unread_names = ["README.md", "guide/config.json", "logo.png"]
    unread_names += ["run/metrics.jsonl", "run/train.log"]
    write_files(tmp_path, [*names, *unread_names, ".git/HEAD.txt"])
    assert sorted(read_texts(tmp_path)) == names
    unread_files = resolve_source(str(tmp_path), None, "train").unread_files
    assert unread_files == [tmp_path / name for name in unread_names]


@pytest.mark.parametrize(
    ("train_name", "validation_name"),
    [
        ("a.jsonl", "test.jsonl"),
        ("a.txt", "test/a.txt"),
        ("train.txt", "Dev.txt"),
        ("train/a.txt", "dev/a.txt"),
        ("data/train-00000-of-00002.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("c4-train.00017-of-01024.json", "c4-validation.00000-of-00008.json"),
        ("wiki.train.txt", "wiki.valid.txt"),
    ],
)
def test_split_names_separate_training_from_validation(train_name, validation_name, tmp_path):
    write_files(tmp_path, [train_name, validation_name])
    assert read_texts(tmp_path) == [train_name]
    assert read_texts(tmp_path, split="validation") == [validation_name]
    assert read_texts(tmp_path / validation_name) == [validation_name]


@pytest.mark.parametrize(
    "names", [["train.txt", "final_test.txt"], ["sums.jsonl", "sums_eval.jsonl"]]
)
def test_doubtful_split_name_is_rejected_with_a_glob_that_reads_it(names, tmp_path):
    write_files(tmp_path, names)
    with pytest.raises(UsageError, match=f"cannot tell whether .*{names[1]}") as error:
        read_texts(tmp_path)
    assert sorted(read_texts(str(error.value).split("'")[1])) == sorted(names)


def test_validation_split_falls_back_to_all_documents(tmp_path):
    write_files(tmp_path, ["a.txt", "test_scores.txt"])
    assert read_texts(tmp_path, split="validation") == ["a.txt", "test_scores.txt"]
    with pytest.raises(UsageError, match=r"has the splits \['train'\]"):
        read_texts(tmp_path, split="test")


def test_linked_file_is_read_once(tmp_path):
    write_files(tmp_path, ["corpus/a.txt"])
    corpus = tmp_path / "corpus"
    (corpus / "b.txt").symlink_to("a.txt")
    (corpus / "loop").symlink_to(corpus)
    os.link(corpus / "a.txt", tmp_path / "c.txt")
    assert read_texts(tmp_path) == ["corpus/a.txt"]
    sources = [resolve_source(str(path), None, "train") for path in (corpus, tmp_path / "c.txt")]
    with pytest.raises(UsageError, match=r"c\.txt is named twice"):
        check_distinct(sources)


def test_saved_and_hub_datasets_give_the_requested_split(tmp_path):
    table = datasets.Dataset.from_list(RECORDS)
    splits = datasets.DatasetDict(test=table.take(1), train=table)
    splits.save_to_disk(tmp_path / "saved")
    assert read_texts(tmp_path / "saved") == read_texts(tmp_path / "saved/train") == DOCUMENTS
    with mock.patch("datasets.load_dataset", return_value=splits) as load_dataset:
        assert read_texts("org/set", data_config="en", split="validation") == DOCUMENTS[:1]
        load_dataset.assert_called_with("org/set", "en")
        with pytest.raises(UsageError, match=r"\['test', 'train'\]"):
            read_texts("org/set", split="dev")


def test_directory_of_chats_skips_scripts_and_rejects_plain_text(tmp_path):
    record = {"messages": [{"role": "user"}]}
    (tmp_path / "a.json").write_text(json.dumps(record, indent=1))
    write_files(tmp_path, ["CHANGES.md", "collect.py"])
    assert read_values(tmp_path) == [record]
    write_files(tmp_path, ["notes.txt"])
    with pytest.raises(UsageError, match=r"both chats and plain text, and notes\.txt"):
        read_values(tmp_path)


# ---- Columns that reverse a record's meaning

PAIR = {"prompt": "q", "completion": "a"}


@pytest.mark.parametrize(
    ("accepted", "rejected"),
    [
        ({"label": True}, {"label": False}),
        ({"Label": "TRUE"}, {"Label": "FALSE"}),
        ({"kto_tag": 1}, {"kto_tag": 0}),
        ({"isCorrect": "yes"}, {"isCorrect": "no"}),
        ({"rejected": False}, {"rejected": True}),
        ({"reward": 1.0}, {"reward": -1.0}),
        ({"weight": 1}, {"weight": 0.0}),
        ({"feedback": "thumbs_up"}, {"feedback": "thumbs_down"}),
        ({"meta": {"approved": True}}, {"meta": {"approved": False}}),
    ],
    ids=str,
)
def test_rejected_record_is_refused_with_flags_that_drop_or_keep_it(accepted, rejected, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [PAIR | accepted, PAIR | rejected])
    with pytest.raises(UsageError, match="line 2: ") as error:
        read_items(path)
    column, value = re.search(r"--drop-where=(\S+)=(\S+)", str(error.value)).groups()
    assert f"--ignore-column={column} " in str(error.value)
    kept_items = read_items(path, drop_conditions=((column, value),))
    assert [item.location for item in kept_items] == ["a.jsonl, line 1"]
    assert len(read_items(path, ignored_columns=(column,))) == 2


def test_class_labels_and_flags_do_not_reject_a_record(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "dull film", "label": 0}])
    write_jsonl(tmp_path / "b.jsonl", [PAIR | {"completion": "no", "is_english": False, "id": 0}])
    assert len(read_items(tmp_path / "a.jsonl") + read_items(tmp_path / "b.jsonl")) == 2


# ---- Tokenized records

CONVERTER = TokenizedConverter(vocab_size=100, max_length=8)


def test_tokenized_record_honours_its_masks(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('Input_IDs,attention_mask,completion_mask\n"[0,5,6]","[0,1,1]","[0,0,1]"\n')
    (item,) = read_items(path)
    row = CONVERTER.convert_record(item.value, item.location)
    assert item.kind == RecordKind.TOKENIZED
    assert row["tokens"].tolist() == [5, 6]
    assert row["labels"].tolist() == [-100, 6]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [1, 100]}, "token id 100 is outside"),
        ({"input_ids": [1, 2], "labels": [1, -1]}, "token id -1 is outside"),
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' has 1 values"),
        ({"input_ids": [1.5]}, "not a list of integers"),
        ({"input_ids": [[1], [2, 3]]}, "not a list of integers"),
        ({"input_ids": [1] * 9}, "positions outside the model's 8"),
        ({"input_ids": [1, 2], "loss_mask": [0, 1]}, "'loss_mask' is not supported"),
    ],
)
def test_invalid_tokenized_record_is_rejected(record, cause):
    with pytest.raises(UsageError, match=f"line 1: .*{cause}"):
        CONVERTER.convert_record(record, "line 1")
