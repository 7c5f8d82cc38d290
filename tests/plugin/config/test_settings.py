import copy
import json

import pytest

from hf_quant import BackendError, HfQuantConfig
from hf_quant.config import matches
from hf_quant.loading.quantizing import QuantizingLoad
from support.tiny import load


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"weights": "int7"}, ValueError, "'int7'.*'int4'.*'mxfp4'.*'wf6af16'"),
        ({"weights": 4}, ValueError, "weights: 4"),
        ({"groupsize": 32}, TypeError, "'groupsize'. Did you mean 'group_size'"),
        ({"group_size": 48}, ValueError, "48.*16, a multiple of 32.*-1"),
        ({"group_size": 0}, ValueError, "group_size 0"),
        ({"group_size": True}, ValueError, "group_size True"),
        ({"group_size": 2**40}, ValueError, "up to 1048576"),
        ({"weights": "mxfp4", "group_size": 64}, ValueError, "mxfp4: 64. Choose from 32"),
        ({"weights": "wf6af16", "group_size": 64}, ValueError, "wf6af16: 64"),
        ({"weights": "fp6_e3m2", "symmetric": False}, ValueError, "needs integer weights"),
        ({"weights": "mxfp4", "activations": "int8"}, ValueError, "needs integer weights"),
        ({"symmetric": "maybe"}, ValueError, "'maybe'. Choose from True, False"),
        ({"activations": "int4"}, ValueError, "activations: 'int4'.*'int8'"),
        ({"method": "gptq"}, ValueError, "'gptq'.*'search', 'nearest'"),
        ({"backend": "cuda"}, ValueError, "'cuda'.*'auto', 'triton', 'native', 'torch'"),
        ({"target_bits": 10**400}, ValueError, "Invalid target_bits: 1000"),
        ({"overrides": {"q_proj": "int9"}}, ValueError, "q_proj.*'int9'"),
        ({"embeddings": "int9"}, ValueError, "In embeddings.*'int9'"),
        ({"embeddings": True}, TypeError, "embeddings must be a format's name"),
        ({"embeddings": {"activations": "int8"}}, ValueError, "no activations"),
        ({"overrides": {"q_proj": {"bits": 6}}}, TypeError, "q_proj.*no setting 'bits'"),
        ({"overrides": {"q_proj": {"group_size": 5}}}, ValueError, "q_proj.*group_size 5"),
        ({"overrides": ["q_proj"]}, TypeError, "overrides must be a dict"),
        ({"modules_to_not_convert": [3]}, TypeError, "not 3"),
        ({"modules_to_not_convert": ""}, TypeError, "not ''"),
    ],
)
def test_bad_settings_name_the_value_and_the_choices(settings, error, message):
    with pytest.raises(error, match=message):
        HfQuantConfig(**settings)


def test_typed_settings_are_read_as_meant():
    typed = HfQuantConfig(
        " INT4", group_size="32", symmetric="True", modules_to_not_convert=" mlp "
    )
    assert typed == HfQuantConfig(
        "int4", group_size=32, symmetric=True, modules_to_not_convert=["mlp"]
    )
    assert typed != HfQuantConfig("int4")


def test_only_listed_settings_are_saved():
    config = HfQuantConfig("int8", overrides={"mlp": "int4"}, backend="torch", dequantize=True)
    config.token = "secret"
    saved = json.loads(config.to_json_string())
    assert not {"backend", "dequantize", "token"} & saved.keys()
    assert HfQuantConfig.from_dict(saved) == HfQuantConfig("int8", overrides={"mlp": "int4"})


def test_a_checkpoint_loads_without_the_recorded_settings_that_this_release_refuses():
    record = {**HfQuantConfig(symmetric=True).to_dict(), "format_version": 1, "packed": []}
    record |= {"target_bits": 10**400, "method": "a later one", "a_later_setting": 1}
    assert HfQuantConfig.from_dict(record) == HfQuantConfig(symmetric=True)


def test_the_callers_config_is_not_changed(llama, tmp_path):
    config = HfQuantConfig(modules_to_not_convert=["v_proj"])
    before = copy.deepcopy(vars(config))
    load(llama, config).save_pretrained(tmp_path)
    assert vars(config) == before


def test_a_dict_serves_as_a_config(llama):
    model = load(llama, {"quant_method": "hf_quant", "weights": "int8"})
    assert model.config.quantization_config == HfQuantConfig("int8")


def test_what_cannot_run_is_refused_before_a_weight_is_read(llama, monkeypatch):
    monkeypatch.setattr(QuantizingLoad, "convert", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(BackendError, match=r"'native' cannot run linear in torch.float64.*'torch'"):
        load(llama, HfQuantConfig(backend="native"), dtype="float64")
    changed = HfQuantConfig()
    changed.group_size = 50
    with pytest.raises(ValueError, match="group_size 50"):
        load(llama, changed)
    with pytest.raises(ValueError, match="needs a quantized checkpoint"):
        load(llama, HfQuantConfig(dequantize=True))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("v_proj", True),
        ("attn.v_proj", True),
        ("model", True),
        ("*.model", True),
        ("layers.1", True),
        ("layers.*.attn", True),
        ("*_proj", True),
        ("proj", False),
        ("qkv_proj", False),
        ("layers.10", False),
    ],
)
def test_patterns_match_whole_parts(pattern, expected):
    assert matches(pattern, "model.layers.1.attn.v_proj.weight") is expected


def test_overrides_keep_their_order_when_keys_are_sorted():
    config = HfQuantConfig(overrides={"z": "int8", "a": "int6"})
    again = HfQuantConfig.from_dict(json.loads(json.dumps(config.to_dict(), sort_keys=True)))
    assert list(again.overrides) == ["z", "a"]
    assert again == config != HfQuantConfig(overrides={"a": "int6", "z": "int8"})
