"""Runs the code of the README and of each guide, with tiny models in place of those named."""

import re
import shlex
from pathlib import Path

import pytest

from hf_quant import host
from hf_quant_cli import main
from support.chats import TEMPLATE, random_ids, spelt
from support.published import float_checkpoint, write_fp8
from support.tiny import packed_entries, saved, tiny_model
from support.words import word_tokenizer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"```(python|sh)\n(.*?)```", re.DOTALL)
# These need a network or a server. `scripts/test --tools` and `scripts/check-vllm` run the others.
NOT_RUN = ("pip ", "scripts/", "transformers ", "vllm ")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder that stands in for each model on the Hub."""
    root = tmp_path_factory.mktemp("models")
    dense = tiny_model("llama", initializer_range=0.1, tie_word_embeddings=True)
    write_fp8(root / "fp8", *float_checkpoint(root / "unused", "qwen3_moe"))
    folders = {
        SMOL: saved(dense, root / "dense"),
        "ibm-granite/granite-3.1-1b-a400m-instruct": saved(tiny_model("granitemoe"), root / "moe"),
        "Qwen/Qwen3-30B-A3B-FP8": root / "fp8",
    }
    for folder in folders.values():
        word_tokenizer(chat_template=TEMPLATE).save_pretrained(folder)
    return folders


def run_commands(lines):
    for line in lines.splitlines():
        if not line.startswith(NOT_RUN):
            program, *arguments = shlex.split(line, comments=True)
            assert program == "hf-quant" and main(arguments) == 0, line


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.stem
)
@pytest.mark.filterwarnings("ignore:hf_quant")
def test_the_code_runs(page, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.txt").write_text("\n".join(map(spelt, random_ids(20, 20))))
    text = page.read_text("utf-8").replace(" cache=", f" {host.cache_argument(tiny_model())}=")
    # A card names its original only if that is on the Hub, and the stand-in is a folder.
    text = text.replace("eval smol-int4  ", f"eval smol-int4 --original {SMOL} --tokens 128 ")
    for name, folder in models.items():
        text = text.replace(name, str(folder))
    names = {}
    for language, code in BLOCK.findall(text):
        if language == "sh":
            run_commands(code)
        else:
            exec(code, names)
    assert packed_entries(names["model"])
