"""A failure gives one line and a status, and leaves the disk as it was."""

import json
import shutil
import signal
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModel, PreTrainedModel

from hf_quant_cli import hub
from hf_quant_cli.commands import quantize
from hf_quant_cli.named_model import NamedModel
from support.tiny import saved, tiny_model
from support.words import word_tokenizer


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def fails(cli, tmp_path):
    def check(message, *arguments, status=1):
        before = snapshot(tmp_path)
        result = cli(*arguments, status=status)
        assert result.err.count("\n") == 1 and result.err.startswith("hf-quant: ")
        assert message in result.err and not result.out
        assert snapshot(tmp_path) == before

    return check


@pytest.fixture
def no_load(monkeypatch):
    monkeypatch.setattr(NamedModel, "load", lambda *_, **__: pytest.fail("A model was loaded."))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize ./no/such/model out", "There is no folder './no/such/model'"),
        ("inspect full", "has no config.json"),
        ("inspect full/notes.txt", "is a file"),
        ("quantize {llama} full", "full is not empty"),
        ("quantize {llama} {llama}", "is not empty"),
        ("quantize {llama} full/notes.txt", "is not a folder"),
        ("quantize {int4} out", "quantized already"),
        ("quantize {llama} out --group-size 7", "group_size"),
        ("quantize {llama} out --lm-head grup_size=32", "Did you mean 'group_size'?"),
        ("quantize {llama} out --modules-to-not-convert layers", "no weight to quantize"),
        ("quantize {llama} out --method calibrated --dataset absent.txt", "absent.txt"),
        ("quantize {llama} out --target-bits 2 --dry-run", "out of reach"),
        ("quantize {llama} out --model-class AutoTokenizer", "no model class AutoTokenizer"),
        ("quantize {llama} out --private", "is for --push-to-hub"),
        ("quantize {llama} out --revision main", "Only a model on the Hub has a revision"),
        ("quantize {llama} out --tokenizer-revision main", "are for --tokenizer"),
        ("convert {llama} out --subfolder absent", "There is no folder"),
        ("export {int4} out --to float --subfolder absent", "There is no folder"),
        ("generate {int4} w5 --weights int8", "leave out --weights"),
        ("eval {llama} --text full/notes.txt --encoding utf-32", "as utf-32"),
        ("eval {int4}", "Give --original"),
        ("eval {int4} --original {int4}", "quantized already"),
        ("eval {int4} --original {llama} --weights int8", "leave out --weights"),
        ("eval {llama} --original {llama}", "leave out --original"),
        ("eval {llama} --text full/notes.txt", "too short"),
        ("eval {llama} --plot full/old.png", "exists"),
        ("eval {llama} --plot errors.txt", "ends in .png"),
        ("eval {llama} --plot absent/errors.png", "no folder absent"),
        ("generate {llama} w5 --backend native", "--backend is for a quantized model"),
    ],
)
def test_refusals_come_before_any_load(fails, no_load, llama, int4, tmp_path, command, message):
    (tmp_path / "full").mkdir()
    for name in ("notes.txt", "old.png"):
        (tmp_path / "full" / name).write_text("w5")
    fails(message, *(word.format(llama=llama, int4=int4) for word in command.split()))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("quantize a b --weight int8", "unrecognized arguments: --weight"),
        ("quantize a b --overrides down_proj", "is not like down_proj=int6"),
        ("quantize a b --embeddings int4,int8", "is not like int8"),
        ("eval a --tokens 1", "must be 2 or more"),
        ("export a b", "required: --to"),
    ],
)
def test_argument_errors(cli, command, message):
    assert message in cli(*command.split(), status=2).err


def test_too_little_text(fails, llama, tmp_path):
    (tmp_path / "text").write_text("w5")
    fails("needs at least", "quantize", llama, "out", "--method", "calibrated", "--dataset", "text")


def test_quantize_looks_ahead(fails, no_load, llama, text, tmp_path, monkeypatch):
    model = shutil.copytree(llama, tmp_path / "in", ignore=shutil.ignore_patterns("tokenizer*"))
    flags = ["--method", "calibrated", "--dataset", text]
    fails("give --tokenizer", "quantize", model, "out", *flags)
    (model / "modules.json").write_text("[3]")
    fails("modules.json is not a list of modules", "quantize", model, "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 30, free=1000))
    fails("on the disk of out, which has 0.0 MiB free", "quantize", llama, "out")


@pytest.mark.parametrize("step", ["report", "add_to_card"])
def test_a_fault_after_the_save_keeps_the_model(cli, llama, monkeypatch, step):
    monkeypatch.setattr(quantize, step, lambda *_: 1 / 0)
    assert "warning: The model is saved, but" in cli("quantize", llama, "out").err
    assert "int4" in cli("inspect", "out").out


def test_damaged_models(fails, cli, llama, int4, tmp_path):
    def without(source, key):
        path = shutil.copytree(source, tmp_path / key) / "model.safetensors"
        save_file({name: each for name, each in load_file(path).items() if name != key}, path)
        return path

    key = "model.layers.0.mlp.up_proj.scales"
    path = without(int4, key)
    fails(f"lacks {key}", "inspect", key)
    path.write_bytes(path.read_bytes()[:-9])
    fails("missing or damaged", "inspect", key)

    key = "lm_head.weight"
    path = without(llama, key)
    fails(f"lacks 1 of its weights, such as {key}", "quantize", key, "out")
    result = cli("quantize", key, "random-head", "--model-class", "LlamaForCausalLM")
    assert f"such as {key}. They are random." in result.err
    path.write_bytes(path.read_bytes()[:-9])
    fails("missing or damaged", "quantize", key, "out")
    (tmp_path / key / "config.json").write_text("{")
    fails("config.json is not valid JSON", "inspect", key)


def test_models_of_the_wrong_kind(fails, tmp_path):
    folder = saved(tiny_model("bert", AutoModel), tmp_path / "bert")
    fails("has no tokenizer", "generate", folder, "w5")
    word_tokenizer().save_pretrained(folder)
    fails("does not generate", "generate", folder, "w5")
    fails("cannot write its own text, so give --text", "eval", folder)
    vit = saved(tiny_model("vit", AutoModel), tmp_path / "vit")
    fails("needs a causal language model or a model that reads only text", "eval", vit)
    fails("prompt is empty", "generate", folder, " ")


def test_a_models_own_code_runs_only_when_trusted(fails, cli, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = shutil.copytree(llama, tmp_path / "own")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    config = json.loads((folder / "config.json").read_text()) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    fails("add --trust-remote-code", "quantize", folder, "out")
    cli("quantize", folder, "out", "--trust-remote-code")
    assert "trust_remote_code=True" in (tmp_path / "out" / "README.md").read_text()
    assert cli("inspect", "out", "--trust-remote-code").out.startswith("OwnModel, HfQuantConfig")


def test_a_long_prompt_or_no_matplotlib(fails, llama, monkeypatch):
    positions = json.loads((llama / "config.json").read_text())["max_position_embeddings"]
    fails(f"the model reads {positions}", "generate", llama, "w5 " * positions)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    fails("pip install 'hf-quant[plot]'", "eval", llama, "--plot", "errors.png")


@pytest.mark.parametrize("limit", [10_000, 200_000], ids=["while loading", "while saving"])
def test_a_write_that_fails(cli, llama, tmp_path, limit):
    """A limit on a file's size fails a write part of the way, as a full disk does."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        result = cli("quantize", llama, "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert result.err.count("\n") == 1 and "File too large" in result.err
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(
    ("number", "owner", "step"),
    [
        (signal.SIGINT, PreTrainedModel, "tie_weights"),
        (signal.SIGTERM, quantize, "report"),
    ],
)
def test_interruptions(fails, llama, tmp_path, monkeypatch, number, owner, step):
    def interrupt(*_, **__):
        if any(tmp_path.glob("out/*/*/*")) or any(tmp_path.glob("out/*/*.safetensors")):
            signal.raise_signal(number)

    (tmp_path / "out").mkdir()
    monkeypatch.setattr(owner, step, interrupt)
    handler = signal.signal(number, signal.default_int_handler)  # a runner may ignore it
    try:
        fails("interrupted", "quantize", llama, "out", status=128 + number)
    finally:
        assert signal.signal(number, handler) is signal.default_int_handler


def test_a_repository_that_fills_meanwhile_is_kept(tmp_path, monkeypatch):
    api = SimpleNamespace(repo_exists=lambda _: True, list_repo_files=lambda _: ["theirs"])
    monkeypatch.setattr(hub, "HfApi", lambda: api)
    monkeypatch.setattr(hub, "get_token", lambda: "hf_dummy")
    with pytest.raises(OSError, match=r"was not pushed.*it holds theirs"):
        hub.push(tmp_path, "me/model", private=False)


def test_an_unforeseen_error(fails, cli, llama, monkeypatch):
    monkeypatch.setattr(quantize, "copy_companions", lambda *_: {}["lost"])
    fails("KeyError: 'lost' (--traceback shows where)", "quantize", llama, "out")
    assert "in <lambda>" in cli("quantize", llama, "out", "--traceback", status=1).err
