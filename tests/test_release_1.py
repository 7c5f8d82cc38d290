"""What release 1 stored still opens, and what it made public is still there."""

import gzip
import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant_cli import add_commands
from support import public_api
from support.backends import relative_error
from support.processes import run_python
from support.tiny import load, logits, packed_entries, saved, tiny_model, unfused

RELEASE = Path(__file__).parent / "data" / "release_1"
MODELS = RELEASE / f"transformers_{transformers.__version__.rpartition('.')[0]}"
EXPECTED = load_file(RELEASE / "expected.safetensors")

needs_pickled_models = pytest.mark.skipif(
    not MODELS.exists(), reason=f"{MODELS.name} is missing; see {RELEASE / 'README.md'}"
)


def unpickled(path, weights_only=False):
    with gzip.open(path) as file:
        return torch.load(file, weights_only=weights_only)


def read_json(name):
    return json.loads((RELEASE / name).read_text())


@needs_pickled_models
@pytest.mark.parametrize("name", ["dense", "experts", "tied", "dbrx"])
def test_a_pickled_model_runs_saves_and_dequantizes(name, tmp_path):
    model, tokens, expected = unpickled(MODELS / f"{name}.pt.gz")
    assert {each.backend for each in packed_entries(model).values()} == {"native"}
    assert relative_error(logits(model, tokens), expected) < 1e-4
    reloaded = load(saved(model, tmp_path))
    assert reloaded.config.quantization_config.compact_scales is False
    assert relative_error(logits(reloaded, tokens), expected) < 1e-4
    assert torch.equal(logits(unfused(reloaded), tokens), logits(model, tokens))
    model.dequantize()
    assert not any(type(each).__module__.startswith("hf_quant") for each in model.modules())
    assert relative_error(logits(model, tokens), expected) < 1e-4
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name == "tied")


@needs_pickled_models
@pytest.mark.filterwarnings("ignore:.*merging turns")
def test_a_pickled_model_with_a_lora_runs_and_merges():
    model, tokens, expected = unpickled(MODELS / "lora.pt.gz")
    assert relative_error(logits(model, tokens), expected) < 1e-4
    assert relative_error(logits(model.merge_and_unload(), tokens), expected) < 1e-4


def test_a_pickled_torch_model_runs():
    model, tokens, expected = unpickled(RELEASE / "plain.pt.gz")
    assert len(packed_entries(model)) == 3 and model[0].qweight is model[2].qweight
    assert relative_error(model(tokens), expected) < 1e-4


@pytest.mark.filterwarnings("ignore:.*matches no quantizable layer")
def test_a_pickled_config_report_and_weight_open():
    values = unpickled(RELEASE / "values.pt.gz")
    config = HfQuantConfig("int3", group_size=32, overrides={"mlp": "int8"})
    assert values["config"] == config and values["config"].to_dict() == config.to_dict()
    model = hf_quant.quantize(torch.nn.Linear(64, 8), values["config"])
    assert str(model.packed().layout.format) == "int3 g32 asym col"
    assert str(values["report"]) == values["printed_report"]
    assert torch.equal(values["weight"].decode(), values["decoded"])


@pytest.mark.parametrize(
    ("settings", "compact"),
    [
        ({}, False),
        ({"weights": "int8", "lm_head": "int4"}, False),
        ({"symmetric": True, "overrides": {"mlp": {"symmetric": False}}}, False),
        ({"weights": "int8"}, None),
        ({"group_size": 64, "embeddings": "int4"}, None),
        ({"method": "nearest"}, None),
    ],
    ids=str,
)
def test_stored_settings_do_not_claim_compact_scales(settings, compact, tmp_path):
    """Release 1's records and pickled configs are today's without `compact_scales`."""
    expected = HfQuantConfig(**settings, compact_scales=compact)
    old = HfQuantConfig(**settings)
    del old.compact_scales
    assert pickle.loads(pickle.dumps(old)) == expected
    model = hf_quant.quantize(tiny_model(), expected)
    file = saved(model, tmp_path) / "config.json"
    config = json.loads(file.read_text())
    del config["quantization_config"]["compact_scales"]
    file.write_text(json.dumps(config))
    with pytest.warns(UserWarning) as caught:
        loaded = load(tmp_path, HfQuantConfig("int4"))
    assert [str(each.message)[:10] for each in caught] == ["You passed"]  # Transformers' own
    assert loaded.config.quantization_config == expected
    assert "compact" not in str(hf_quant.report(loaded))


def test_every_name_that_a_pickle_can_hold_resolves():
    # The first name is that of a moved module, in a process that has not yet imported the package.
    code = """
        import io, pickle, sys
        find = pickle.Unpickler(io.BytesIO()).find_class
        for name in ["hf_quant.nn.other_experts:DbrxRouting", *sys.argv[1:]]:
            assert callable(find(*name.split(":"))), name
        print("all resolved")
    """
    assert "all resolved" in run_python(code, *(RELEASE / "pickled_names.txt").read_text().split())


def test_a_state_dict_and_an_adapter_load():
    config = AutoConfig.for_model("mixtral", **read_json("state_dict_sizes.json"))
    torch.manual_seed(1)  # other weights than those that were stored
    model = hf_quant.quantize(AutoModelForCausalLM.from_config(config).eval())
    tokens = EXPECTED["input_ids"]
    assert relative_error(logits(model, tokens), EXPECTED["experts"]) > 0.1
    model.load_state_dict(unpickled(RELEASE / "state_dict.pt.gz", weights_only=True))
    assert relative_error(logits(model, tokens), EXPECTED["experts"]) < 1e-4
    model = PeftModel.from_pretrained(model, RELEASE / "adapter")
    assert relative_error(EXPECTED["lora"], EXPECTED["experts"]) > 0.1
    assert relative_error(logits(model, tokens), EXPECTED["lora"]) < 1e-4


def test_every_public_name_takes_the_same_calls():
    old, new = read_json("names.json"), public_api.describe_names()
    assert not old.keys() - new.keys()
    faults = {name: public_api.broken_calls(old[name], new[name]) for name in old}
    # This flag has never had an effect, and its default is now DeepSpeed's.
    load = "hf_quant_integrations.deepspeed.QuantizerBuilder.load"
    assert {name: each for name, each in faults.items() if each} == {
        load: ["verbose has another default"]
    }


def test_every_command_takes_the_same_flags():
    old, new = read_json("commands.json"), public_api.describe_commands(add_commands)
    assert not old.keys() - new.keys()
    for name, before in old.items():
        after = new[name]
        assert after["takes_value"] == before["takes_value"], name
        assert after["required"] <= before["required"], name
        if after["choices"] is not None:
            assert before["choices"] and set(before["choices"]) <= set(after["choices"]), name
    commands = {name.split()[0] for name in old}
    added = [name for name in new.keys() - old.keys() if name.split()[0] in commands]
    assert not [name for name in added if new[name]["required"]]


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, *, c=2: None, "b is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, d=3, b=1, *, c=2: None, "b has moved"),
        (lambda a, b=1, *, c=3: None, "c has another default"),
        (lambda a, b=1, *, c=2, d: None, "d is new and required"),
    ],
)
def test_a_signature_may_grow_but_not_shrink(changed, fault):
    old, new = map(public_api.parameters, (lambda a, b=1, *, c=2: None, changed))
    assert public_api.broken_calls(old, new) == ([fault] if fault else [])
