"""Tables in files and in memory, and the choice of their columns."""

import json
import sys

import datasets
import pandas
import pyarrow
import pytest

from hf_quant import HfQuantConfig
from hf_quant.data import Completion, Reader, take_items
from support.chats import chat

TEXTS = ["Un café, s\u2019il vous plaît; merci", 'two "quoted"\nlines', "NA", "007"]
FRAME = pandas.DataFrame({"id": range(5), "Text": [*TEXTS, None]})
CHATS = [chat('It\'s "one"', "two"), chat("three", "four")]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", {}),
        ("a.CSV", {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}),
        ("a.tsv", {"sep": "\t", "encoding": "utf-16"}),
        ("a.csv.gz", {"index": True}),
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, name, options):
    FRAME.to_csv(tmp_path / name, **{"index": False} | options)
    assert list(Reader(tmp_path / name)) == TEXTS


def test_a_csv_file_of_one_column_or_of_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("text\nyes, and; no\n" + "x" * (1 << 21))
    assert list(Reader(tmp_path / "a.csv")) == ["yes, and; no", "x" * (1 << 21)]


def test_every_container_gives_the_same_texts(tmp_path):
    table = pyarrow.Table.from_pandas(FRAME)
    data = datasets.Dataset(table)
    FRAME.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    (tmp_path / "shards").mkdir()
    for name, rows in (("train-0", FRAME[:2]), ("train-1", FRAME[2:])):
        rows.to_parquet(tmp_path / "shards" / f"{name}.parquet")
    paths = ["a.parquet", "saved", "shards", next(tmp_path.glob("saved/*.arrow"))]
    objects = [FRAME, FRAME["Text"], table, data, data[:], data.to_iterable_dataset()]
    for each in [*objects, data["Text"], *(str(tmp_path / path) for path in paths)]:
        assert list(Reader(each)) == TEXTS


def test_of_several_splits_one_is_read_and_named(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name, each in splits.items():
        each.to_parquet(tmp_path / f"{name}-00000-of-00001.parquet")
    for data in (datasets.DatasetDict(splits), tmp_path / "saved", tmp_path):
        with pytest.warns(UserWarning, match="splits 'test', 'train', and only 'train' is read"):
            assert take_items(data) == ["train"]
    assert take_items(tmp_path / "saved" / "test") == ["test"]
    with pytest.raises(ValueError, match="Give one of them"):
        Reader(tmp_path / "saved", splits=["validation"])


def test_conversations_survive_each_kind_of_file(tmp_path):
    frame = pandas.DataFrame({"messages": CHATS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.map(json.dumps).to_parquet(tmp_path / "strings.parquet")
    frame.to_json(tmp_path / "rows.jsonl", orient="records", lines=True)
    (tmp_path / "bare.jsonl").write_text("\n".join(map(json.dumps, CHATS)))
    (tmp_path / "bare.json").write_text(json.dumps(CHATS))
    expected = [each.messages for each in Reader(CHATS)]
    assert expected[1][0] == {"role": "user", "content": [{"type": "text", "text": "three"}]}
    read_back = pandas.read_parquet(tmp_path / "a.parquet")
    for data in (*tmp_path.iterdir(), read_back, read_back["messages"]):
        assert [each.messages for each in Reader(data)] == expected


@pytest.mark.parametrize(
    ("row", "expected", "note"),
    [
        ({"id": 1, "text": "a", "messages": CHATS[0]}, "a", "'text', and 'id', 'messages' are"),
        ({"sentence": "a", "label": 1}, "a", "'sentence', and 'label' is ignored"),
        ({"prompt": "a", "completion": "b", "x": 1}, Completion("a", "b"), "'x' is ignored"),
        ({"prompt": "a", "chosen": "b"}, "a", "'prompt', and 'chosen' is ignored"),
    ],
)
def test_an_ignored_column_is_named_once(row, expected, note):
    with pytest.warns(UserWarning) as caught:
        config = HfQuantConfig(method="calibrated", dataset=[row] * 3).checked_copy()
    assert config.dataset == [expected] * 3
    assert len(caught) == 1 and note in str(caught[0].message)


@pytest.mark.filterwarnings("error")
def test_named_columns():
    rows = [{"q": "a", "context": "", "A": "b", "text": "c"}]
    for names, expected in (("q", "a"), (["q", "context", "a"], "a\nb")):
        config = HfQuantConfig(method="calibrated", dataset=rows, dataset_column=names)
        assert config.checked_copy().dataset == [expected]
        assert "dataset_column" not in config.to_dict()


@pytest.mark.parametrize(
    ("dataset", "column", "error", "message"),
    [
        ([{"q": "a", "a": "b"}], None, ValueError, "only 'q', 'a'. Name .* with dataset_column="),
        ([{"q": "a"}], "text", ValueError, r"dataset\[0\] has no column 'text', only 'q'"),
        ([{"q": 1.5}], "q", ValueError, "in its column 'q', but 1.5"),
        ([{"messages": "hello"}], None, ValueError, "in its column 'messages', but 'hello'"),
        ([[{"role": "user", "content": 3}]], None, ValueError, "neither a text nor a list"),
        ([[{"role": "user", "text": "a"}]], None, ValueError, "without a role or a content"),
        (["a"], "text", ValueError, "has no columns"),
        (["a"], 0, TypeError, "takes a column's name"),
        (None, "text", ValueError, "give that too"),
        ("absent.jsonl", None, FileNotFoundError, "no file or folder 'absent.jsonl'"),
    ],
)
def test_refusals(dataset, column, error, message):
    with pytest.raises(error, match=message):
        HfQuantConfig(method="calibrated", dataset=dataset, dataset_column=column)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", "text", "a.parquet as Parquet"),
        ("a.csv", "id,text\n1,a,b\n", "a.csv as a table .* Expected 2 columns, got 3"),
        ("a.csv", "", "holds no text"),
        ("a.csv", "id,text\n", "holds no text"),
    ],
)
def test_a_broken_table_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        take_items(tmp_path / name)
    with pytest.raises(ValueError, match=r"neither a saved data set|as Parquet"):
        take_items(tmp_path)


def test_without_the_extra_only_tables_are_refused(tmp_path, monkeypatch):
    for name in ("pyarrow", "pyarrow.csv", "pandas", "datasets"):
        monkeypatch.setitem(sys.modules, name, None)
    for name in ("a.csv", "a.txt"):
        (tmp_path / name).write_text("text\na")
    assert take_items(tmp_path / "a.txt") == take_items("text\na") == ["text\na"]
    with pytest.raises(ImportError, match=r"pip install 'hf-quant\[data\]'"):
        take_items(tmp_path / "a.csv")


def test_an_answer_that_spells_a_number_stays_as_it_is_written(tmp_path):
    (tmp_path / "a.csv").write_text("id,Prompt,Completion\n1,true,007\n2,false,1.50\n")
    assert list(Reader(tmp_path / "a.csv")) == [
        Completion("true", "007"),
        Completion("false", "1.50"),
    ]
    assert list(Reader(tmp_path / "a.csv", ["id"])) == ["1", "2"]


@pytest.mark.parametrize(
    "columns",
    [
        {"dialog": CHATS},
        {"prompt": [each[:1] for each in CHATS], "completion": [each[1:] for each in CHATS]},
    ],
)
def test_conversations_in_a_csv_file_under_other_names(tmp_path, columns):
    pandas.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    expected = [each.messages for each in Reader(CHATS)]
    assert [each.messages for each in Reader(tmp_path / "a.csv")] == expected


def test_what_a_string_spells_depends_on_its_column():
    written = json.dumps(CHATS[0])
    assert list(Reader([{"text": written}])) == [written]
    assert list(Reader([{"prompt": "a", "completion": "[1, 2]"}])) == [Completion("a", "[1, 2]")]
    assert list(Reader([{"conversation": "[Ada] Hello"}], ["conversation"])) == ["[Ada] Hello"]
    (row,) = Reader([{"token_ids": "[1, 2]"}], ["token_ids"])
    assert row["input_ids"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "columns", [{"messages": CHATS}, {"dialog": CHATS}, {"input_ids": [[1, 2]]}]
)
def test_lists_that_datasets_printed_into_a_csv_file_are_refused_with_advice(tmp_path, columns):
    datasets.Dataset.from_dict(columns).to_csv(tmp_path / "a.csv")
    with pytest.raises(ValueError, match=r"row 1 has a list .* to_json or to_parquet"):
        take_items(tmp_path / "a.csv")


def test_splits_with_other_names_are_not_mixed(tmp_path):
    for name in ("test_sft", "train_sft"):
        FRAME.to_parquet(tmp_path / f"{name}-00000-of-00001-a3ecf927.parquet")
    with pytest.raises(ValueError, match=r"splits 'test_sft', 'train_sft'\. Give one"):
        take_items(tmp_path)


def test_the_names_of_files_are_not_taken_for_texts(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(ValueError, match="list of files"):
        take_items([str(tmp_path / "a.txt")] * 2)


def test_rows_as_pandas_hands_them_out():
    frame = FRAME[["Text"]].assign(role="user")
    for rows in (frame["Text"].tolist(), frame.to_dict("records")):
        assert list(Reader(rows)) == TEXTS


def test_openais_kinds_of_text_are_not_taken_for_media():
    (item,) = Reader([[{"role": "user", "content": [{"type": "input_text", "text": "a"}]}]])
    assert item.parts == [{"type": "text", "text": "a"}]
