import json

import pytest

from hf_quant.checkpoint.card import END, START, add_to_card

OWN_CODE = {"AutoConfig": "a.Config", "AutoModel": "a.Body", "AutoModelForCausalLM": "a.Own"}


def card_for(folder, ran_own_code=False, **config):
    (folder / "config.json").write_text(
        json.dumps({"quantization_config": {"packed": []}} | config)
    )
    add_to_card(folder, "me/model", ran_own_code)
    return (folder / "README.md").read_bytes()


@pytest.mark.parametrize(
    ("model_type", "architecture", "ran_own_code", "loader"),
    [
        ("own", "Own", False, "AutoModelForCausalLM"),
        ("llama", "LlamaForCausalLM", True, "AutoModelForCausalLM"),
        ("llama", "LlamaForCausalLM", False, "LlamaForCausalLM"),
    ],
)
def test_the_example_loads_the_head(tmp_path, model_type, architecture, ran_own_code, loader):
    auto_map = OWN_CODE | {"AutoModelForCausalLM": f"a.{architecture}"}
    config = {"model_type": model_type, "architectures": [architecture], "auto_map": auto_map}
    card = card_for(tmp_path, ran_own_code, **config).decode()
    assert f"model = {loader}.from_pretrained(" in card
    assert ("trust_remote_code=True" in card) == loader.startswith("Auto")


def test_the_metadata_and_foreign_bytes_are_left_alone(tmp_path):
    metadata = f'---\nlicense: "{START}"\nlicense_name: "{END}"\n---\n'.encode()
    (tmp_path / "README.md").write_bytes(metadata + b"caf\xe9")
    card = card_for(tmp_path)
    assert card.startswith(metadata) and card.endswith(b"caf\xe9") and b"import hf_quant" in card
    assert card_for(tmp_path) == card
