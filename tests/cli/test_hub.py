"""Models by their ids, and pushing, against a stand-in Hub. One process runs all the commands."""

import json

from huggingface_hub import ModelCard

from support.stand_in_hub import run_client

CLIENT = """
    import contextlib, io, json, os, sys
    from pathlib import Path

    from hf_quant_cli import main

    os.chdir(sys.argv[1])
    results = {}
    for name, command in json.loads(sys.argv[2]).items():
        if name == "no token":
            del os.environ["HF_TOKEN"]
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            status = main(command.split())
        fetched = [path.parts[2] for path in Path("home").rglob("*.safetensors")]
        results[name] = {"status": status, "output": output.getvalue(), "fetched": fetched}
    Path("results.json").write_text(json.dumps(results))
"""


def test_from_the_hub_and_back(llama, text, tmp_path):
    card = b"---\nlicense: mit\nbase_model: me/older\n---\nIts scores."
    original = {path.name: path.read_bytes() for path in llama.iterdir()} | {"README.md": card}
    repos = {"me/float": dict(original)}
    (tmp_path / "text").write_bytes(text.read_bytes())
    commands = {
        "plan": "quantize me/float out --dry-run",
        "push": "quantize me/float out --push-to-hub me/int4",
        "inspect": "inspect me/int4",
        "eval": "eval me/int4 --text text --tokens 20 --json",
        "absent": "quantize me/absent other",
        "taken": "quantize me/float other --push-to-hub me/float",
        "public": "quantize me/float kept --push-to-hub me/public --private",
        "no token": "quantize me/float other --push-to-hub me/new",
    }
    address = run_client(repos, tmp_path / "home", CLIENT, tmp_path, json.dumps(commands))
    results = json.loads((tmp_path / "results.json").read_text())
    output = {name: each["output"] for name, each in results.items()}
    assert [each["status"] for each in results.values()] == [0] * 4 + [1] * 4, output

    assert repos["me/int4"] == {path.name: path.read_bytes() for path in tmp_path.glob("out/*")}
    assert f"Pushed to {address}/me/int4" in output["push"]
    pushed = ModelCard(repos["me/int4"]["README.md"].decode())
    assert (pushed.data.license, pushed.data.base_model) == ("mit", "me/float")
    assert 'from_pretrained("me/int4"' in pushed.text and "Its scores" not in pushed.text
    assert json.loads(output["eval"])["original"]["name"] == "me/float"

    assert output["inspect"].endswith(output["plan"])
    assert results["plan"]["fetched"] == [] and results["inspect"]["fetched"] == [
        "models--me--float"
    ]

    assert "me/absent is neither a folder nor a model" in output["absent"]
    assert "is not empty" in output["taken"] and repos["me/float"] == original
    assert "needs a token" in output["no token"] and not (tmp_path / "other").exists()
    # The stand-in's repositories are all public.
    assert "saved in kept, but was not pushed" in output["public"] and not repos["me/public"]
    assert (tmp_path / "kept" / "model.safetensors").exists()
