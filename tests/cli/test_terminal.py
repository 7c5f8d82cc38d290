"""Text from a file or a model reaches the terminal escaped, and at a bounded length."""

import json
import logging
import shutil
import warnings

import pytest
from transformers import TokenizersBackend

from hf_quant_cli import commands
from hf_quant_cli.terminal import LINE_LIMIT, PASSAGE_LIMIT, escape, shorten

CODES, SHOWN = "\x1b]0;title\x07\x9b2J\u202e", r"\x1b]0;title\x07\x9b2J\u202e"


def test_ordinary_text_is_kept():
    text = "a\tb\nżółw 日本語 👩\u200d🔬 \\x1b"
    assert escape(text) == shorten(text) == text
    assert escape(f"{CODES}a\r\nb\rc\ud83d") == f"{SHOWN}a\nb\\rc\\ud83d"
    assert shorten("start" + "x" * 1000 + "end", 10) == "start [998 characters left out] xxend"


@pytest.mark.parametrize("flags", [[], ["--traceback"]])
def test_a_configs_text_in_an_error(cli, int4, tmp_path, flags):
    path = shutil.copytree(int4, tmp_path / "in") / "config.json"
    changes = {"architectures": [CODES + "x" * 100_000]}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    said = cli("inspect", "in", *flags, status=1).err
    assert SHOWN in said and "\x1b" not in said and said.endswith("AutoModelForCausalLM.\n")
    assert len(said) < LINE_LIMIT + 100 + len(flags) * (PASSAGE_LIMIT + 100)


def test_what_a_model_writes(cli, llama, monkeypatch):
    monkeypatch.setattr(TokenizersBackend, "decode", lambda *_, **__: CODES)
    assert cli("generate", llama, "w5", "--max-new-tokens", 1).out == f"{SHOWN}\n"


def test_warnings_and_other_libraries_logs(cli, caplog, monkeypatch):
    def noisy(_):
        warnings.warn(CODES * 10_000, stacklevel=1)
        logging.getLogger("library").warning("\x1b[1mbold\x1b[0m %s", CODES * 10_000)

    monkeypatch.setitem(commands.COMMANDS, "doctor", noisy)
    before = logging.getLogRecordFactory()
    for text, limit in ((cli("doctor").err, LINE_LIMIT), (caplog.messages[0], PASSAGE_LIMIT)):
        assert SHOWN in text and "\x1b" not in text and len(text) < limit + 100
    assert caplog.messages[0].startswith("bold ")
    assert logging.getLogRecordFactory() is before
