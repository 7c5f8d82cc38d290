"""Models by their ids, and pushing, against a stand-in Hub. One process runs all the commands."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForImageTextToText

import hf_quant
from hf_quant import HfQuantConfig
from support.stand_in_hub import UNKNOWN_LICENCE, run_client
from support.tiny import load, saved, tiny_model

CLIENT = """
    import contextlib, io, json, os, sys
    from pathlib import Path

    from huggingface_hub import constants
    from transformers import AutoModelForCausalLM

    from hf_quant_cli import main

    os.chdir(sys.argv[1])
    for repo in ("me/cached", "me/down"):
        AutoModelForCausalLM.from_pretrained(repo)
    results = {}
    for name, command in json.loads(sys.argv[2]).items():
        Path("step").write_text(name)
        tokens = {"no token": "", "bad token": "hf_bad", "read token": "hf_reader"}
        os.environ["HF_TOKEN"] = tokens.get(name, "hf_dummy")
        constants.HF_HUB_OFFLINE = name.startswith("offline")
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main(command.split())
        fetched = sorted({path.parts[2] for path in Path("home").rglob("*.safetensors")})
        results[name] = {"status": status, "output": output.getvalue(), "fetched": fetched}
    Path("results.json").write_text(json.dumps(results))
"""
CARD = b"---\nlicense: mit\nbase_model: me/older\n---\nIts scores."
OWN_CODE = b"""\
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""
TEXT = "--text text --tokens 20 --json"
WORKING = {
    "plan": "quantize me/float out --dry-run",
    "push": "quantize me/float out --push-to-hub int4",
    "inspect": "inspect me/int4",
    "inspect towers": "inspect me/towers",
    "inspect towers here": "inspect towers",
    "eval": f"eval me/int4 {TEXT}",
    "branch": "quantize me/variants branch --revision other --subfolder a/b",
    "eval branch": f"eval branch {TEXT}",
    "eval named": f"eval out --original me/variants --original-revision other {TEXT} "
    "--original-subfolder a/b",
    "generate": "generate me/variants w5 --revision other --subfolder a/b --max-new-tokens 2",
    "own code": "inspect me/own --revision good --trust-remote-code",
    "convert": "convert me/variants converted --revision served",
    "export": "export me/variants exported --revision packed --subfolder c --to float",
    "moving quantize": "quantize me/moving-quantize moved-quantize",
    "moving convert": "convert me/moving-convert moved-convert",
    "offline": "quantize me/cached offline",
    "offline again": "quantize me/float again",
    "down": "quantize me/down down",
}
FAILING = {
    "absent": ("quantize me/absent other", "me/absent is neither a folder nor a model"),
    "no revision": ("inspect me/float --revision absent", "has no revision 'absent'"),
    "broken": ("inspect me/broken", "lacks model.norm.weight"),
    "no licence": ("quantize me/unused other", "Cannot fetch LICENSE"),
    "offline headers": ("inspect me/towers", "in the cache, and the Hub cannot be reached"),
    "taken": ("quantize me/unused other --push-to-hub me/float", "is not empty"),
    "public": ("quantize me/unused other --push-to-hub me/public --private", "is public"),
    "no token": ("quantize me/unused other --push-to-hub me/new", "needs a token"),
    "bad token": ("quantize me/unused other --push-to-hub me/new", "Invalid user token"),
    "read token": ("quantize me/unused other --push-to-hub me/new", "only reads"),
    "card": ("quantize me/unlicensed other --push-to-hub me/new", "license is unknown"),
}


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def hub(llama, int4, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    shutil.copy(text, folder / "text")
    original = files_of(llama) | {"README.md": CARD, "LICENSE": b"Terms."}
    shards = files_of(saved(load(llama), folder / "shards", max_shard_size="300KB"))
    hf_quant.export(load(llama, HfQuantConfig(portable=True)), folder / "served")
    served = files_of(folder / "served") | {"tokenizer.json": b"{}", "other.safetensors": b""}
    towers = hf_quant.quantize(tiny_model("llava", AutoModelForImageTextToText), HfQuantConfig())
    broken = load(int4)
    state = {key: each for key, each in broken.state_dict().items() if key != "model.norm.weight"}
    own_config = json.loads(original["config.json"]) | {
        "model_type": "own",
        "architectures": ["OwnModel"],
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    own = original | {"config.json": json.dumps(own_config).encode()}
    repos = {
        "me/float": dict(original),
        "me/towers": files_of(saved(towers, folder / "towers")),
        "me/broken": files_of(saved(broken, folder / "broken", state_dict=state)),
        "me/variants": {"config.json": b"{"},
        "me/variants@other": {f"a/b/{name}": data for name, data in original.items()},
        "me/variants@served": served,
        "me/variants@packed": files_of(int4, "c/"),
        "me/own": own | {"own.py": b"raise RuntimeError('The wrong revision ran.')"},
        "me/own@good": own | {"own.py": OWN_CODE},
        "me/moving-quantize": dict(original),
        "me/moving-convert": dict(served),
        **{name: shards | {"LICENSE": b"Terms."} for name in ("me/cached", "me/down")},
        "me/unused": dict(original),
        "me/unlicensed": original | {"README.md": CARD.replace(b"mit", UNKNOWN_LICENCE.encode())},
    }

    def status_of(path):
        step = (folder / "step").read_text() if (folder / "step").exists() else ""
        if step.startswith("moving") and "/resolve/" in path:
            # Someone pushes as soon as the first file is asked for.
            repo = repos[f"me/{step.replace(' ', '-')}"]
            repo.update(dict.fromkeys(repo, b"newer"))
        if step == "no licence" and path.endswith("LICENSE"):
            return 403
        return 503 if step == "down" else None

    commands = json.dumps(WORKING | {name: command for name, (command, _) in FAILING.items()})
    address = run_client(repos, folder / "home", CLIENT, folder, commands, status_of=status_of)
    results = json.loads((folder / "results.json").read_text())
    output = {name: each["output"] for name, each in results.items()}
    return SimpleNamespace(
        folder=folder, repos=repos, address=address, results=results, output=output
    )


@pytest.mark.parametrize("name", WORKING)
def test_the_command_works(hub, name):
    assert hub.results[name]["status"] == 0, hub.output[name]


@pytest.mark.parametrize("name", FAILING)
def test_a_failure_comes_before_any_weights_are_fetched(hub, name):
    assert hub.results[name]["status"] == 1 and FAILING[name][1] in hub.output[name]
    assert hub.results[name]["fetched"] == hub.results["down"]["fetched"]
    assert not (hub.folder / "other").exists() and "me/new" not in hub.repos


def test_from_the_hub_and_back(hub):
    assert hub.repos["me/int4"] == files_of(hub.folder / "out")
    assert f"Pushed to {hub.address}/me/int4" in hub.output["push"]
    pushed = ModelCard(hub.repos["me/int4"]["README.md"].decode())
    assert (pushed.data.license, pushed.data.base_model) == ("mit", "me/float")
    assert 'from_pretrained("me/int4"' in pushed.text and "Its scores" not in pushed.text
    assert json.loads(hub.output["eval"])["original"]["name"] == "me/float"
    assert hub.repos["me/float"]["README.md"] == CARD


def test_a_plan_or_an_inspection_fetches_no_weights(hub):
    assert hub.output["inspect"].endswith(hub.output["plan"])
    assert hub.output["inspect towers"] == hub.output["inspect towers here"]
    assert "models--me--float" not in hub.results["plan"]["fetched"]
    assert hub.results["inspect towers"]["fetched"] == hub.results["push"]["fetched"]


def test_a_revision_and_a_subfolder(hub):
    assert weights(hub.folder / "branch") == weights(hub.folder / "out")
    assert files_of(hub.folder / "branch").keys() == files_of(hub.folder / "out").keys()
    for name in ("eval branch", "eval named"):
        result = json.loads(hub.output[name])
        assert result["original"]["name"] == "me/variants/a/b"
        assert result["kl"] == json.loads(hub.output["eval"])["kl"]
    for name in ("converted", "exported"):
        assert (hub.folder / name / "tokenizer.json").exists()
    assert not list(hub.folder.glob("home/**/other.safetensors"))


@pytest.mark.parametrize(("command", "expected"), [("quantize", "out"), ("convert", "converted")])
def test_a_push_during_the_work_changes_nothing(hub, command, expected):
    assert hub.repos[f"me/moving-{command}"]["config.json"] == b"newer"
    found, wanted = (files_of(hub.folder / name) for name in (f"moved-{command}", expected))
    assert found | {"README.md": b""} == wanted | {"README.md": b""}


def test_without_the_hub_the_cache_is_enough(hub):
    for name in ("offline", "down"):
        assert weights(hub.folder / name) == weights(hub.folder / "out")
        assert "warning: only the cached files" in hub.output[name]
    assert "503" in hub.output["down"]
    assert ModelCard.load(hub.folder / "again" / "README.md").data.license == "mit"
    assert (hub.folder / "again" / "LICENSE").exists()
