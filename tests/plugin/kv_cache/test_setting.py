"""The `kv_cache` setting, what wins over it, and what is refused."""

import copy
import json

import pytest
import torch
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    StaticCache,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import hf_quant
from hf_quant import HfQuantConfig, QuantizedCache
from hf_quant.fusion import coded_attention
from hf_quant_kernels import choose
from hf_quant_kernels.native import NativeKernels, _first_use_check
from support.fusion import CACHE, assert_same_steps, generate, lively_model, packed, step_logits
from support.processes import run_python
from support.quantized_cache import assert_generates_as_oracle, coded_positions, tokens, with_cache
from support.tiny import load, saved, tiny_model

PROMPT = tokens(1, 100)


@pytest.fixture
def model():
    return packed(lively_model(), kv_cache="int4")


def format_of(model, **options):
    cache = generate(model, PROMPT, 2, **options).get(CACHE)
    return (
        cache.format if isinstance(cache, QuantizedCache) and all(coded_positions(cache)) else None
    )


@pytest.mark.parametrize("fused", [True, False])
def test_the_setting_gives_what_a_passed_cache_gives(fused):
    with_setting, without = (
        packed(lively_model(), kv_cache=each, fused=fused) for each in (" INT8", None)
    )
    assert (format_of(with_setting), format_of(without)) == ("int8", None)
    expected = step_logits(without, PROMPT, **with_cache(without, "int8"))
    assert torch.equal(step_logits(with_setting, PROMPT), expected)


def test_what_the_caller_asks_for_wins(model):
    own = DynamicCache(config=model.config)
    assert generate(model, PROMPT, **{CACHE: own})[CACHE] is own
    assert format_of(model, **with_cache(model, "int8")) == "int8"
    for name, cls in (("dynamic", DynamicCache), ("static", StaticCache)):
        assert type(generate(model, PROMPT, cache_implementation=name)[CACHE]) is cls
    assert generate(model, PROMPT, use_cache=False).get(CACHE) is None
    model.generation_config.cache_implementation = "dynamic"
    assert format_of(model) is None
    assert "config has cache_implementation='dynamic'" in hf_quant.report(model).kv_cache.reason
    model.generation_config.cache_implementation = "hybrid"  # as Gemma's checkpoints have
    assert (format_of(model), hf_quant.report(model).kv_cache.backend) == ("int4", "native")


def test_an_assistant_with_the_setting_can_crop_past_its_window():
    assistant = packed(lively_model("mistral", sliding_window=80), kv_cache="int8")
    model = lively_model()
    expected = generate(model, PROMPT, 8).sequences
    assert torch.equal(generate(model, PROMPT, 8, assistant_model=assistant).sequences, expected)


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
def test_it_is_saved_and_a_value_on_loading_replaces_it(model, tmp_path):
    folder = saved(model, tmp_path / "first")
    record = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (record["kv_cache"], record["format_version"]) == ("int4", 1)
    assert format_of(load(folder)) == "int4"
    assert format_of(load(folder, HfQuantConfig(fused=False))) == "int4"
    assert format_of(load(folder, HfQuantConfig(kv_cache="float"))) is None
    assert format_of(load(folder, HfQuantConfig(dequantize=True))) is None
    with pytest.raises(ValueError, match="float model, which cannot hold kv_cache"):
        load(folder, HfQuantConfig(dequantize=True, kv_cache="int8"))
    other = load(folder, HfQuantConfig(kv_cache="int8"))
    assert format_of(other) == format_of(load(saved(other, tmp_path / "second"))) == "int8"


def test_a_pickled_model_works_in_a_new_process(tmp_path):
    model = packed(lively_model(), kv_cache="int4", fused=False)
    torch.save(model, tmp_path / "model.pt")
    code = f"""
        import torch
        model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        options = dict(max_new_tokens=2, return_dict_in_generate=True, use_cache=True)
        print(model.generate(torch.ones(1, 100).long(), **options)[{CACHE!r}].format)
    """
    assert "int4" in run_python(code)


def test_a_vlm_whose_language_model_alone_is_quantized():
    model = tiny_model("llava", AutoModelForImageTextToText)
    hf_quant.quantize(model.model.language_model, HfQuantConfig(method="nearest", kv_cache="int8"))
    assert format_of(model) == "int8"


def test_report(model):
    # Two layers of four heads of 32, in float32. A block's grids are 2 * (32 + 64) numbers.
    entry = hf_quant.report(model).kv_cache
    assert (entry.bytes_per_token, entry.float_bytes_per_token) == (8 * (32 + 12), 8 * 256)
    line = "The int4 cache takes 352 B a token, against 2.0 KiB in float; native reads it."
    assert line in str(hf_quant.report(model))
    model.config._attn_implementation = "flex_attention"
    assert "cannot serve this model, as its attention" in str(hf_quant.report(model))
    assert hf_quant.report(packed(lively_model())).kv_cache is None


def test_bad_arguments(model):
    with pytest.raises(ValueError, match="Invalid kv_cache: 'int3'"):
        HfQuantConfig(kv_cache="int3")
    with pytest.raises(ValueError, match="Invalid format: 'fp8'"):
        QuantizedCache(model.config, "fp8")
    with pytest.raises(ValueError, match="Invalid backend"):
        QuantizedCache(model.config, "int4", backend="fast")
    with pytest.raises(TypeError, match="takes a model's config, not LlamaForCausalLM"):
        QuantizedCache(model, "int4")


@pytest.mark.parametrize(
    ("model_type", "auto", "reason"),
    [
        ("t5", AutoModelForSeq2SeqLM, "encoder-decoder"),
        ("mamba", AutoModelForCausalLM, "none of its layers keeps keys"),
        ("deepseek_v32", AutoModelForCausalLM, "its cache has layers of the class"),
        ("minimax", AutoModelForCausalLM, "does not generate with Transformers' dynamic cache"),
        ("openai-gpt", AutoModelForCausalLM, "it takes no cache"),
        ("bloom", AutoModelForCausalLM, "does not use Transformers' attention interface"),
    ],
)
def test_a_structure_is_refused_before_quantizing(model_type, auto, reason, tmp_path):
    model, config = tiny_model(model_type, auto), HfQuantConfig(kv_cache="int4")
    message = f"cannot serve this {model_type} model: .*{reason}"
    with pytest.raises(ValueError, match=message):
        hf_quant.quantize(model, config)
    with pytest.raises(ValueError, match=message):
        load(saved(model, tmp_path), config, auto)


def assert_refused_before_the_first_token(model, message, **options):
    def fail(*_):
        raise AssertionError("a token was about to be generated")

    with pytest.raises(ValueError, match=message):
        model.generate(PROMPT[:, :3], max_new_tokens=2, logits_processor=[fail], **options)


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("bloom", {}, "was called on its cached keys"),
        ("diffllama", {}, "was called on its cached values"),
        ("llama", {"head_dim": 20}, "sizes 20 and 20, not multiples of 8"),
    ],
)
def test_a_model_whose_attention_cannot_read_codes(model_type, changes, reason):
    model = lively_model(model_type, **changes)
    assert_refused_before_the_first_token(
        model, f"cannot serve this {model_type} model: .*{reason}", **with_cache(model)
    )


def test_another_attention_implementation(model, monkeypatch):
    def own(*arguments, **named):
        return sdpa_attention_forward(*arguments, **named)

    early = with_cache(model)
    monkeypatch.setitem(AttentionInterface._global_mapping, "own", own)
    model.config._attn_implementation = "own"
    assert_refused_before_the_first_token(model, "attention implementation is 'own'")
    assert_refused_before_the_first_token(model, "was called on its cached keys", **early)
    model.config._attn_implementation = "sdpa"
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", own)
    assert_refused_before_the_first_token(
        model, "LlamaAttention: its sdpa attention is not of a known"
    )


def test_prefix_tuning_is_refused_and_other_adapters_keep_the_cache(model):
    import peft

    def adapted(config_class, **settings):
        config = config_class(task_type="CAUSAL_LM", **settings)
        return peft.get_peft_model(copy.deepcopy(model), config).eval()

    assert format_of(adapted(peft.LoraConfig, target_modules=["k_proj"])) == "int4"
    assert format_of(adapted(peft.PromptTuningConfig, num_virtual_tokens=5)) == "int4"
    prefixed = adapted(peft.PrefixTuningConfig, num_virtual_tokens=5)
    assert format_of(prefixed, cache_implementation="dynamic") is None
    with pytest.raises(ValueError, match="a DynamicCache has taken its place"):
        generate(prefixed, PROMPT, 1)


def test_attention_weights_are_refused_and_hidden_states_are_not():
    model = packed(lively_model(attention="eager"), kv_cache="int4")
    assert_refused_before_the_first_token(model, "output_attentions", output_attentions=True)
    own = with_cache(model)
    assert_refused_before_the_first_token(model, "output_attentions", output_attentions=True, **own)
    assert own[CACHE].get_seq_length() == 0
    with torch.no_grad(), pytest.raises(ValueError, match="output_attentions asks"):
        model(PROMPT, output_attentions=True, **own)
    assert_generates_as_oracle(model, PROMPT, output_hidden_states=True)


def test_gradients_and_compiling_are_refused():
    model = lively_model()
    with pytest.raises(ValueError, match=r"no gradient, so call it under torch.no_grad\(\)"):
        model(PROMPT, **with_cache(model))
    with torch.no_grad(), pytest.raises(ValueError, match="quantized cache cannot serve"):
        torch.compile(model, backend="eager")(PROMPT, **with_cache(model))


def test_the_cached_tensors_have_a_shape_and_no_numbers(model):
    layer = generate(model, PROMPT)[CACHE].layers[0]
    assert layer.keys.shape == layer.decoded()[0].shape == (1, 4, 103, 32)
    with pytest.raises(ValueError, match=r"decoded\(\)"):
        torch.cat([layer.values, layer.values])
    with pytest.raises(ValueError, match="were assigned to"):
        layer.keys = torch.zeros(1, 4, 103, 32)


def test_attention_that_differs_from_the_models_own_is_refused(monkeypatch):
    def doubled(*arguments, original=coded_attention.coded_attention):
        return 2 * original(*arguments)

    monkeypatch.setattr(coded_attention, "coded_attention", doubled)
    monkeypatch.setattr(coded_attention, "_compared", set())
    monkeypatch.setattr("hf_quant.fusion.preparing._agreed", set())
    model = lively_model()
    assert_refused_before_the_first_token(model, "differs from its own code", **with_cache(model))


def test_fused_layers_do_not_read_codes_with_a_kernel_that_failed_its_check(
    model, calls, monkeypatch
):
    expected = step_logits(copy.deepcopy(model), PROMPT[:, :50])
    calls.clear()
    monkeypatch.setattr(NativeKernels, "coded_attention", lambda _, query, *rest: query)
    monkeypatch.setattr(choose, "_reported_faults", set())
    try:
        _first_use_check.cache_clear()
        choose.forget_choices()
        with pytest.warns(UserWarning, match="slower 'torch' backend.*coded_attention"):
            assert_same_steps(step_logits(model, PROMPT[:, :50]), expected)
    finally:
        _first_use_check.cache_clear()
        choose.forget_choices()
    assert "layers" not in calls
