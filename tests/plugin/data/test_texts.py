import gzip
import json

import pytest

from hf_quant.data import Reader, take_items

TEXTS = ["Un café, s\u2019il vous plaît, et de quoi écrire.", "    indented = 1", '{not} "JSON"']
PLAIN = "\n".join(TEXTS) + "\n"
POLISH = "Wczoraj poszedłem do sklepu, żeby kupić chleb. Było już późno, więc wróciłem do domu."
SYMBOLS = ["f: A→B\n" * 500, "ok ✓\n" * 9, "«да»", "±5%"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, data, name="texts.txt"):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return list(Reader(tmp_path / name))


@pytest.mark.filterwarnings("ignore:.*is read as utf_16_.e")
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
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
        ("a.json.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.jsonl", LINES.replace("}\n", "},\n")),
        ("A.JSON", json.dumps(RECORDS, indent=2)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", json.dumps([each | {"role": "user"} for each in RECORDS])),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("a.jsonl", LINES.replace('"text"', '"Text"') + '{"text": null}\n{"text": " "}'),
    ],
)
def test_other_forms(tmp_path, name, content):
    assert read(tmp_path, content, name) == TEXTS


def test_a_record_keeps_its_own_lines(tmp_path):
    read(tmp_path, '{"text": "a\\r\\nb\u2028c"}\n"d"', "a.jsonl")
    assert take_items(tmp_path / "a.jsonl") == ["a\nb\u2028c\nd"]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "A população não está satisfeita com a situação; você também não.",
        "Il était une fois, à côté de la forêt, une très vieille maison où vivait un garçon.",
        "Flickan går över ån för att köpa smör och bröd på söndag.",
    ],
)
def test_western_text_in_windows_1252(tmp_path, text):
    with pytest.warns(UserWarning, match=f"Windows-1252: '{text[:20]}.*--encoding"):
        assert read(tmp_path, text.encode("cp1252")) == text.splitlines()


@pytest.mark.filterwarnings("error")
def test_a_run_of_symbols_does_not_hide_utf_8(tmp_path):
    text = "The river carries stones down to the sea.\n" * 200 + "f: A→B\n" * 2000
    assert read(tmp_path, text) == text.splitlines()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, "utf-8") for text in SYMBOLS),
        ("今日は、晴れです。", "shift_jis"),
        ("Вчера", "cp1251"),
    ],
)
def test_no_text_is_misread_in_silence(tmp_path, text, encoding):
    try:
        assert read(tmp_path, text.encode(encoding)) == text.splitlines()
    except (UserWarning, ValueError) as notice:
        assert "--encoding" in str(notice)
    assert list(Reader(tmp_path / "texts.txt", encoding=encoding)) == text.splitlines()


def test_another_code_page_is_read_only_when_it_is_named(tmp_path):
    text, encoding = POLISH, "cp1250"
    with pytest.raises(ValueError, match="its --encoding"):
        read(tmp_path, text.encode(encoding))
    assert list(Reader(tmp_path / "texts.txt", encoding=encoding)) == [text]
    for wrong in ("utf-8", "no-such-encoding"):
        with pytest.raises(ValueError, match=f"texts.txt as {wrong}"):
            Reader(tmp_path / "texts.txt", encoding=wrong)


def test_a_quoted_charset_is_not_believed(tmp_path):
    line = '<meta charset="windows-1252"> Un café très bon.'
    assert read(tmp_path, line) == [line]


def test_plain_text_may_start_as_json_does(tmp_path):
    assert read(tmp_path, "{}\n" + PLAIN) == ["{}", *TEXTS]


def test_half_of_an_emoji_is_replaced(tmp_path):
    assert read(tmp_path, json.dumps({"text": "\U0001f600\ud83d"})) == ["\U0001f600\ufffd"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", " \r\n\r\n", "holds no text"),
        ("a.txt", b"", "holds no text"),
        ("a.txt", "Вчера я пошёл в магазин.".encode("cp1251"), "known encoding"),
        ("a.txt", PLAIN.encode() + b"\xe9", "known encoding"),
        ("a.txt", b"PK\x03\x04\0\0", "not a text file"),
        ("a.xlsx", b"PK\x03\x04\0\0", "Save it as CSV"),
        ("a.txt.gz", b"plain", "a.txt.gz as gzip"),
        ("a.jsonl", LINES + '{"text": "cut', "not JSON at line 4"),
        ("a.jsonl", "[" * 100_000, "nested too deeply at line 1"),
        ("a.jsonl", LINES + '{"content": "a"}', "line 4 has no column .* only 'content'"),
        ("a.txt", '{"q": "a", "a": "b"}\n{"q": "c"}', "line 1 has no column .* only 'q', 'a'"),
        ("a.jsonl", '{"text": 3}', "line 1 has no text.* in its column 'text', but 3"),
        ("a.jsonl", '"a"\n3.5', "line 2 has no text"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(ValueError, match=message):
        take_items(tmp_path / name)
