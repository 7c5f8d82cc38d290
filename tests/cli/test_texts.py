import json

import pytest

from hf_quant_cli.texts import read_texts

TEXTS = ["Un café, s\u2019il vous plaît, et de quoi écrire.", "    indented = 1", '{not} "JSON"']
PLAIN = "\n".join(TEXTS) + "\n"
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, data, name="texts.txt"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return read_texts(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n", " \t\n\n \n"])
def test_encodings_and_line_ends(tmp_path, encoding, end):
    for name, content in (("a.txt", PLAIN), ("a.jsonl", LINES)):
        assert read(tmp_path, (end + content.replace("\n", end)).encode(encoding), name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", PLAIN + "\x1a"),
        ("a.txt", "".join(f"\ufeff{text}\n" for text in TEXTS)),
        ("a.txt", LINES),
        ("a.jsonl", LINES.replace("}\n", "},\n")),
        ("A.JSON", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps(TEXTS)),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("a.jsonl", LINES.replace('"text"', '"Text"') + '{"text": null}\n{"text": " "}'),
    ],
)
def test_other_forms(tmp_path, name, content):
    assert read(tmp_path, content, name) == TEXTS


def test_a_record_keeps_its_own_lines(tmp_path):
    assert read(tmp_path, '{"text": "a\\r\\nb\u2028c"}', "a.jsonl") == ["a\nb\u2028c"]


def test_windows_code_page(tmp_path):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert read(tmp_path, PLAIN.encode("cp1252")) == TEXTS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", " \r\n\r\n", "holds no text"),
        ("a.txt", b"", "holds no text"),
        ("a.txt", "one\n日本語".encode("euc-jp"), "not UTF-8 text at line 2"),
        ("a.txt", PLAIN.encode() + b"\xe9", "not UTF-8 text at line 4"),
        ("a.txt", b"PK\x03\x04\0\0", "not a text file"),
        ("a.csv", "id,text\n1,a\n", "is a table"),
        ("a.jsonl", LINES + '{"text": "cut', "not JSON at line 4"),
        ("a.jsonl", LINES + '{"content": "a"}', "no \"text\" string at line 4: {'content'"),
        ("a.jsonl", '{"text": 3}', 'no "text" string at line 1'),
    ],
)
def test_refusals(tmp_path, name, data, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, data, name)
