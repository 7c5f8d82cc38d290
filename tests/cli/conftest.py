from types import SimpleNamespace

import pytest
import torch

from hf_quant_cli import main
from support.tiny import load, saved, tiny_model
from support.words import word_tokenizer


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny float model, with a tokenizer."""
    model = tiny_model("llama", initializer_range=0.1, num_hidden_layers=2)
    folder = saved(model, tmp_path_factory.mktemp("llama"))
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def int4(llama, tmp_path_factory):
    folder = saved(load(llama, "int4"), tmp_path_factory.mktemp("int4"))
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A file of 400 words, as Notepad saves one."""
    words = torch.randint(3, 130, (20, 20), generator=torch.Generator().manual_seed(0)).tolist()
    lines = (" ".join(f"w{word}" for word in line) for line in words)
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_bytes("\r\n\r\n".join(lines).encode("utf-16"))
    return path


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs `hf-quant` in this process and in `tmp_path`, and checks its status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            actual = main([str(each) for each in arguments])
        except SystemExit as stop:
            actual = stop.code
        out, err = capsys.readouterr()
        assert actual == status, err
        return SimpleNamespace(out=out, err=err)

    return run
