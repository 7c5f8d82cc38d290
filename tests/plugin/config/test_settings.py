import copy
import json

import pytest

from hf_quant import BackendError, HfQuantConfig
from hf_quant.config import matches
from hf_quant.loading.quantizing import QuantizingLoad
from support.tiny import load, quantized, tiny_model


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
        ({"compact_scales": 1}, ValueError, "compact_scales: 1. Choose from None, True, False"),
        ({"compact_scales": True, "portable": True}, ValueError, "cannot be portable"),
        ({"compact_scales": True, "weights": "int8"}, ValueError, "Pass symmetric=False"),
        ({"compact_scales": True, "weights": "mxfp4"}, ValueError, "asymmetric integers"),
        ({"compact_scales": True, "group_size": -1}, ValueError, "needs groups"),
        ({"lm_head": {"weights": "int8", "compact_scales": True}}, ValueError, "In lm_head"),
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


COMPACT, FLOAT = "int4 g32 asym col compact-scales", "int4 g64 asym col"


@pytest.mark.parametrize(
    ("settings", "layer", "role"),
    [
        ({}, COMPACT, COMPACT),
        ({"method": "calibrated"}, COMPACT, COMPACT),
        ({"weights": "int8"}, COMPACT, COMPACT),
        ({"compact_scales": "False"}, FLOAT, FLOAT),
        ({"weights": "int8", "compact_scales": False}, FLOAT, FLOAT),
        ({"group_size": 32}, "int4 g32 asym col", FLOAT),
        ({"group_size": 16, "compact_scales": True}, COMPACT.replace("32", "16"), COMPACT),
        ({"symmetric": True}, "int4 g64 sym col", COMPACT),
        ({"method": "nearest"}, "int4 g64 asym", "int4 g64 asym"),
        ({"portable": True}, "int4 g64 asym", "int4 g64 asym"),
    ],
    ids=str,
)
def test_overrides_and_roles_inherit_the_kind_of_scales(settings, layer, role):
    config = HfQuantConfig(overrides={"mlp": "int4"}, embeddings="int4", lm_head="int4", **settings)
    assert str(config.layer_recipe("mlp.weight").format) == layer
    assert {str(config.role_recipe(each).format) for each in ("embeddings", "lm_head")} == {role}


@pytest.mark.parametrize("changes", ["int8", "mxfp4", {"symmetric": True}, {"group_size": -1}])
def test_compact_scales_do_not_pass_to_a_format_that_cannot_have_them(changes):
    config = HfQuantConfig(compact_scales=True, overrides={"mlp": changes}, lm_head=changes)
    assert config.layer_recipe("attention.weight").format.is_compact
    assert not config.layer_recipe("mlp.weight").format.is_compact
    assert not config.role_recipe("lm_head").format.is_compact


def test_a_tied_pair_may_name_the_group_size_on_one_side():
    head = {"weights": "int4", "group_size": 64}
    model = quantized(tiny_model(tie_word_embeddings=True), embeddings="int4", lm_head=head)
    assert str(model.lm_head.packed().layout.format) == FLOAT
    assert model.lm_head.scales is model.model.embed_tokens.scales


def test_compact_scales_are_shown_compared_and_saved():
    config = HfQuantConfig(compact_scales=False, overrides={"mlp": {"compact_scales": True}})
    assert repr(HfQuantConfig()) == "HfQuantConfig('int4')"
    assert eval(repr(config)) == config == HfQuantConfig.from_dict(config.to_dict())
    assert HfQuantConfig(compact_scales=False) != HfQuantConfig()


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
