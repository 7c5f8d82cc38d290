"""Each way of generating gives what the model's own attention gives on the decoded cache."""

import copy
import io
import weakref

import pytest
import torch
from transformers import DynamicCache

import hf_quant
from hf_quant import QuantizedCache
from hf_quant_kernels.blocks import KeyValueBuffer
from hf_quant_kernels.formats.cache_codes import BlockLayout
from support.backends import device_of, needs_triton, relative_error
from support.fusion import (
    CACHE,
    assert_same_steps,
    cast,
    force_token,
    generate,
    lively_model,
    needs,
    packed,
    packed_model,
    step_logits,
    unfused_copy,
)
from support.quantized_cache import (
    assert_generates_as_oracle,
    coded_positions,
    left_padded,
    run_beside_oracle,
    tokens,
    with_cache,
)

pytestmark = pytest.mark.filterwarnings("error:hf_quant is using")

WINDOW = 120
# A few steps after this prompt, int4 encodes a block.
PROMPT = tokens(2, 158)
PADDING = left_padded(158, 0, 70)
SLIDING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_key_value_heads": 2,
}
PATHS = {"fused": {"layers", "head"}, "unfused": {"attention"}, "float": {"attention"}}


@pytest.fixture(params=PATHS)
def model(request, calls):
    """A model with a sliding layer and a full one. Only its own path may run in the test."""
    settings = {"use_sliding_window": True, "tie_word_embeddings": False, **SLIDING}
    if request.param == "float":
        yield lively_model("qwen2", **settings)
    else:
        fused = packed_model("qwen2", **settings)
        yield fused if request.param == "fused" else unfused_copy(fused)
    assert calls.take() == PATHS[request.param]


def assert_same_as_oracle(model, run):
    actual, expected = run_beside_oracle(model, run)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same_steps(torch.stack(actual.logits), torch.stack(expected.logits))
    return actual


@pytest.mark.parametrize("fmt", ["int8", "int4"])
def test_left_padding_and_a_window_across_several_blocks(fmt, model):
    cache = assert_generates_as_oracle(model, PROMPT, fmt, steps=70, attention_mask=PADDING)
    sliding, full = coded_positions(cache)
    assert full == 192
    assert 0 < sliding < WINDOW == cache.layers[0].keys.shape[2] + 1


def test_a_prompt_of_one_token(model):
    assert coded_positions(assert_generates_as_oracle(model, PROMPT[:, :1], "int8", 67)) == [64, 64]


def test_beams(model):
    options = {"num_beams": 3, "num_return_sequences": 2, "attention_mask": PADDING}
    assert_same_as_oracle(
        model, lambda each: generate(each, PROMPT, 6, **with_cache(each), **options)
    )


def test_a_prompt_in_chunks(model):
    assert_generates_as_oracle(model, tokens(1, 230), prefill_chunk_size=70)


@pytest.mark.parametrize("added", [5, 30, 100])
def test_a_second_turn(added, model):
    def run(each):
        cache = with_cache(each)
        first = generate(each, PROMPT, attention_mask=PADDING, **cache).sequences
        longer = torch.cat([first, tokens(2, added, seed=1)], 1)
        return generate(each, longer, attention_mask=left_padded(longer.shape[1], 0, 70), **cache)

    assert_same_as_oracle(model, run)


@pytest.mark.parametrize("fmt", ["int8", "int4"])
def test_assisted_decoding_crops_its_rejected_tokens(fmt, model, monkeypatch):
    assistant, crops, crop = lively_model("llama"), [], QuantizedCache.crop
    monkeypatch.setattr(QuantizedCache, "crop", lambda *each: crops.append(each[1]) or crop(*each))
    assistant.generation_config.update(num_assistant_tokens=6, assistant_confidence_threshold=0)

    def run(each):
        return generate(
            each,
            tokens(1, 156 if fmt == "int4" else 188),
            7,
            assistant_model=assistant,
            **with_cache(each, fmt),
        )

    out = assert_same_as_oracle(model, run)
    assert min(crops) < -4
    assert out[CACHE].get_seq_length() == out.sequences.shape[1] - 1


@pytest.mark.parametrize("inference_mode", [False, True])
def test_a_copy_and_a_pickle_go_on_as_the_original_does(inference_mode, model):
    with torch.inference_mode(inference_mode):
        out = generate(model, PROMPT[:1], 2, **with_cache(model))
        torch.save(out[CACHE], file := io.BytesIO())
        file.seek(0)
        caches = [copy.deepcopy(out[CACHE]), torch.load(file, weights_only=False), out[CACHE]]
    *others, expected = (
        step_logits(model, out.sequences.clone(), **{CACHE: each}) for each in caches
    )
    for each in others:
        assert_same_steps(each, expected)


def test_decoding_never_decodes_the_cache(model, monkeypatch):
    assert_generates_as_oracle(model, PROMPT)  # the first use decodes its own samples
    monkeypatch.setattr(BlockLayout, "_decode", None)
    assert all(coded_positions(generate(model, PROMPT, **with_cache(model))[CACHE]))


@pytest.mark.parametrize("fused", [True, False])
def test_a_long_prompt_holds_at_most_two_layers_in_float(fused, calls, monkeypatch):
    model = packed(lively_model(num_hidden_layers=6), fused=fused)
    alive, counts, empty = weakref.WeakSet(), [], KeyValueBuffer.empty

    def spy(kind, capacity):
        buffer = empty(kind, capacity)
        if capacity >= 300:
            alive.add(buffer.keys)
            counts.append(len(alive))
        return buffer

    monkeypatch.setattr(KeyValueBuffer, "empty", spy)
    generate(model, tokens(1, 300), 2, **with_cache(model))
    assert len(counts) == 6
    assert max(counts) <= 2
    assert ("layers" in calls) == fused


ARCHITECTURES = {
    "gemma2": {"attention": "eager", "attn_logit_softcapping": 1.5, **SLIDING},
    "gpt_oss": {"attention": "eager", **SLIDING},  # sinks
    "gemma3_text": {"head_dim": 256, **SLIDING},
    "llama": {"head_dim": 128, "num_key_value_heads": 1},
    "phi": {"hidden_size": 160, "head_dim": 40},
    "granitemoe": {},
    "gpt2": {},
    "falcon_h1": {},  # a state beside the keys of each layer
    "qwen3_next": {},  # layers that have only a state
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 192,
        "activation_sparsity_pattern": [0.0] * 4,
    },
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures_and_what_report_says_of_them(model_type):
    model = packed(lively_model(needs(model_type), **ARCHITECTURES[model_type]), kv_cache="int4")
    with torch.inference_mode():
        cache = assert_generates_as_oracle(model, PROMPT, attention_mask=PADDING)
    spans = [layer.span for layer in cache.layers if getattr(layer, "span", None)]
    block_bytes = sum(span.coded.blocks[0, :, 0].nbytes for span in spans)
    assert hf_quant.report(model).kv_cache.bytes_per_token == block_bytes // 64


def test_beams_reorder_the_state_beside_the_keys():
    model = packed_model("falcon_h1")
    prompt = PROMPT[:, :40]  # too short for codes, so the float cache gives the same
    actual, expected = (
        generate(model, prompt, 5, num_beams=3, **each) for each in (with_cache(model), {})
    )
    assert_same_steps(torch.stack(actual.logits), torch.stack(expected.logits))


def test_the_torch_backend_runs_nothing_native(calls):
    assert_generates_as_oracle(packed_model(), PROMPT, backend="torch", attention_mask=PADDING)
    assert not calls.take() & {"layers", "attention"}


@needs_triton
def test_the_triton_backend(monkeypatch):
    from hf_quant_kernels.triton.launch import Launcher

    launched, launch = set(), Launcher.launch

    def spy(launcher, *arguments):
        launched.add(launcher.function.__name__)
        launch(launcher, *arguments)

    monkeypatch.setattr(Launcher, "launch", spy)
    model = lively_model("qwen2", num_key_value_heads=1).to(device_of("triton"))
    prompt, mask = (each.to(model.device) for each in (PROMPT, PADDING))

    def run(each):
        cache = with_cache(each, backend="triton")
        return generate(each, prompt, 4, attention_mask=mask, **cache)

    assert_same_as_oracle(model, run)
    assert launched == {"attend_to_part", "join_parts"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_models_lose_little_to_int8(dtype, model):
    exact, narrow = step_logits(model, PROMPT), cast(model, dtype)
    floats, codes = (
        step_logits(narrow, PROMPT, **each) for each in ({}, with_cache(narrow, "int8"))
    )
    assert relative_error(codes, exact) < relative_error(floats, exact) + 0.01


def test_autocast():
    model = lively_model()
    with torch.autocast("cpu"):
        actual = step_logits(model, PROMPT, **with_cache(model, "int8"))
    assert relative_error(actual, step_logits(model, PROMPT)) < 0.05


@pytest.mark.parametrize(("fmt", "bound"), [("int8", 0.01), ("int4", 0.15)])
def test_outlier_channels_and_a_large_bias_in_the_keys_cost_nothing(fmt, bound):
    """Qwen2 has its large biases in the channels that RoPE turns slowly."""

    def error(bias, gain):
        model = lively_model("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6})
        for attention in (layer.self_attn for layer in model.model.layers):
            attention.k_proj.bias.data.view(4, 2, 16)[:, 0, 14:] += bias
            for projection, factor in ((attention.k_proj, gain), (attention.q_proj, 1 / gain)):
                for tensor in (projection.weight, projection.bias):
                    tensor.data.view(4, 2, 16, -1)[:, :, 3] *= factor  # scores stay the same
        prompt = tokens(2, 400)
        actual = step_logits(model, prompt, **with_cache(model, fmt))
        return relative_error(actual[1:], step_logits(model, prompt)[1:])

    plain = error(0, 1)
    assert 0 < plain < bound
    assert error(300, 100) < 1.5 * plain


def test_phi3_keeps_a_quantized_cache_where_it_starts_again_with_long_rope():
    model = packed(lively_model("phi3", original_max_position_embeddings=100), kv_cache="int8")
    for length in (98, 130):
        cache = generate(model, tokens(1, length), 6, logits_processor=[force_token])[CACHE]
        assert isinstance(cache, QuantizedCache)
        floats = generate(model, tokens(1, length), 6, **{CACHE: DynamicCache(config=model.config)})
        assert cache.get_seq_length() == floats[CACHE].get_seq_length()
