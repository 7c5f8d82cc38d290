"""Pushing to a stand-in Hub and loading from it. One process does all the pushing."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard

from hf_quant.checkpoint.card import END, START, add_to_card
from support.stand_in_hub import UNKNOWN_LICENCE, run_client
from support.tiny import quantized, saved, tiny_model

OWN_TEXT = "# My model\n\nIt has {{ braces }}, <b>markup</b> and a rule:\n\n---\n\nThe end.\n"
OWN_CARD = f"---\nlicense: mit\ntags:\n- mine\n---\n{OWN_TEXT}"
AWKWARD = [
    "a```b",
    "<script>alert(1)</script>",
    "{{ 7 * 7 }}{% raw %}",
    "one\n```\n# two\n---\r\nlicense: other",
    END,
    START,
    "back\\1slash",
]
CLIENT = """
    import json, re, sys
    from pathlib import Path

    import torch
    from huggingface_hub import ModelCard
    from support.tiny import load, logits, packed_entries, saved
    from hf_quant import HfQuantConfig

    source, folder, awkward = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    results = {}

    def push(model, name, by_saving=False, **options):
        repo = f"me/{name}"
        if by_saving:
            model.save_pretrained(folder / name, push_to_hub=True, repo_id=repo, **options)
        else:
            model.push_to_hub(repo, **options)
        back = load(repo)
        results[name] = [(logits(each), sorted(packed_entries(each))) for each in (model, back)]

    model = load(source, "int4")
    push(model, "pushed")
    push(model, "pushed-shards", max_shard_size="100KB")
    push(model, "saved", by_saving=True)
    push(model, "saved-shards", by_saving=True, max_shard_size="100KB")
    push(load("me/pushed-shards"), "reloaded-pushed")
    push(load(saved(model, folder / "local")), "reloaded-saved", by_saving=True)
    for by_saving in (False, True):
        push(model, f"{by_saving}-then-shards", by_saving)
        push(load(source, "int8"), f"{by_saving}-then-shards", by_saving, max_shard_size="100KB")
        push(model, f"{by_saving}-then-whole", by_saving, max_shard_size="100KB")
        push(load(source, "int8"), f"{by_saving}-then-whole", by_saving)

    (saved(load(source), folder / "used") / "private.txt").write_text("not for the Hub")
    push(model, "used", by_saving=True)
    try:  # The stand-in refuses this repository's card.
        model.save_pretrained(folder / "refused", push_to_hub=True, repo_id="me/refused")
    except ValueError:
        results["refused"] = logits(load(folder / "refused"))

    push(model, "twice")
    push(load(source, "int8"), "twice", by_saving=True)
    for _ in range(2):
        push(load(source, HfQuantConfig(modules_to_not_convert=awkward)), "awkward")

    from hf_quant.checkpoint.card_metadata import start_card
    from hf_quant.checkpoint.model_ref import ModelRef

    place = {"revision": "other", "subfolder": "sub"}
    start_card(ModelRef("me/original", **place), folder)
    results["command"] = (folder / "README.md").read_text()
    inheriting = load("me/original", "int8", **place)
    inheriting.push_to_hub("me/inherits")
    inheriting.save_pretrained(folder / "inherits-saved", push_to_hub=True, repo_id="me/twice-2")
    load("me/inherits").push_to_hub("me/inherits-again")

    example = {}
    exec(re.search(r"```python(.*?)```", ModelCard.load("me/pushed").text, re.S)[1], example)
    results["example"] = logits(example["model"].cpu())
    push(model.dequantize(), "float")
    torch.save(results, folder / "results.pt")
"""
ROUTES = ["pushed", "pushed-shards", "saved", "saved-shards", "reloaded-pushed", "reloaded-saved"]
RESHARDED = [f"{way}-then-{form}" for way in (False, True) for form in ("shards", "whole")]


@pytest.fixture(scope="module")
def hub(mixtral, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    repos = {
        "me/twice": {"README.md": OWN_CARD.encode()},
        "me/original": {"README.md": b"Another model."},
        "me/original@other": {
            **{f"sub/{path.name}": path.read_bytes() for path in mixtral.iterdir()},
            "sub/README.md": b"---\nlicense: apache-2.0\nbase_model: me/older\n---\n",
        },
        "me/twice-2": {"README.md": OWN_CARD.encode()},
        "me/refused": {"README.md": f"---\nlicense: {UNKNOWN_LICENCE}\n---\n".encode()},
    }
    run_client(repos, folder / "home", CLIENT, mixtral, folder, json.dumps(AWKWARD))
    files = {repo.removeprefix("me/"): each for repo, each in repos.items()}
    cards = {name: each["README.md"].decode() for name, each in files.items() if "@" not in name}
    return SimpleNamespace(files=files, cards=cards, results=torch.load(folder / "results.pt"))


def settings_in(card):
    (block,) = re.findall(r"^```json\n(.*?)^```$", card, re.DOTALL | re.MULTILINE)
    return json.loads(block)


def weight_files(files):
    return [data for name, data in files.items() if name.endswith(".safetensors")]


@pytest.mark.parametrize("name", [*ROUTES, *RESHARDED, "used", "twice", "awkward"])
def test_a_pushed_model_loads_back_the_same(hub, name):
    (sent, packed), (received, packed_again) = hub.results[name]
    assert torch.equal(received, sent)
    assert packed_again == packed
    assert any(".experts." in each for each in packed)
    assert (len(weight_files(hub.files[name])) > 1) == name.endswith("shards")


@pytest.mark.parametrize("name", ROUTES)
def test_the_card_gives_the_settings_the_size_and_the_repository(hub, name):
    card, size = hub.cards[name], sum(map(len, weight_files(hub.files[name])))
    assert settings_in(card)["weights"] == "int4"
    assert f"{size / 2**20:.1f} MiB" in card
    assert f'from_pretrained("me/{name}"' in card
    assert ModelCard(card).data.library_name == "transformers"


@pytest.mark.parametrize("name", RESHARDED)
def test_a_push_deletes_the_weights_that_it_supersedes(hub, name):
    assert ("model.safetensors" in hub.files[name]) == name.endswith("whole")
    assert ("model.safetensors.index.json" in hub.files[name]) == name.endswith("shards")


def test_a_save_uploads_only_its_own_files(hub):
    assert hub.files["used"].keys() == hub.files["saved"].keys()


def test_a_failed_upload_leaves_the_local_save(hub):
    (sent, _), _ = hub.results["pushed"]
    assert torch.equal(hub.results["refused"], sent)
    assert list(hub.files["refused"]) == ["README.md"]


def test_the_example_in_the_card_runs(hub):
    (sent, _), _ = hub.results["pushed"]
    assert torch.equal(hub.results["example"], sent)
    assert "import hf_quant " in hub.cards["pushed"]


def test_an_existing_card_is_kept(hub):
    card = ModelCard(hub.cards["twice"])
    expected = {"license": "mit", "tags": ["mine", "hf_quant"], "library_name": "transformers"}
    assert card.data.to_dict() == expected
    assert OWN_TEXT in card.text


def test_a_push_from_python_has_the_commands_metadata(hub):
    expected = ModelCard(hub.results["command"]).data.to_dict()
    assert (expected["base_model"], expected["license"]) == ("me/original", "apache-2.0")
    for name in ("inherits", "inherits-again"):
        assert ModelCard(hub.cards[name]).data.to_dict() == expected
    own = {"license": "mit", "tags": ["mine", "hf_quant"]}
    assert ModelCard(hub.cards["twice-2"]).data.to_dict() == expected | own


def test_a_second_push_replaces_the_section(hub):
    card = hub.cards["twice"]
    assert card.count(START) == card.count(END) == 1
    assert settings_in(card)["weights"] == "int8"


def test_patterns_stay_plain_text(hub):
    card = hub.cards["awkward"]
    assert sorted(settings_in(card)["modules_to_not_convert"]) == sorted(AWKWARD)
    assert card.count(START) == card.count(END) == 1
    section = card.partition(START)[2].partition(END)[0]
    assert section.count("```") == 4
    assert "<" not in section
    # A card can be used as a Jinja template.
    assert section in ModelCard.from_template(ModelCard(card).data, template_str=card).content
    assert ModelCard(card).data.to_dict() == ModelCard(hub.cards["pushed"]).data.to_dict()


def test_a_dequantized_model_gets_no_section(hub):
    (sent, _), (received, packed) = hub.results["float"]
    assert torch.equal(received, sent)
    assert not packed
    assert "hf_quant" not in hub.cards["float"]


@pytest.mark.parametrize(
    "text",
    ["", "Only text.\n", "---\nlicense: mit\n---", OWN_CARD.replace("\n", "\r\n"), f"A {START} B"],
)
def test_any_card_keeps_its_metadata_and_text(text, tmp_path):
    path = saved(quantized(tiny_model()), tmp_path) / "README.md"
    path.write_bytes(text.encode())
    before = ModelCard(path.read_text())
    add_to_card(tmp_path, "me/model")
    once = path.read_text()
    assert ModelCard(once).data.to_dict() == before.data.to_dict()
    assert before.text in ModelCard(once).text
    add_to_card(tmp_path, "me/model")
    assert path.read_text() == once
