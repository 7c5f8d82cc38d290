"""A quantized model behaves as a torch module should."""

import copy
import ctypes
import io
import multiprocessing
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import hf_quant
from hf_quant import HfQuantConfig
from support.backends import relative_error
from support.tiny import (
    TOKENS,
    load,
    logits,
    quantized,
    same_tensors,
    saved,
    tiny_model,
    twin,
)


@pytest.fixture
def model(mixtral):
    return load(mixtral, HfQuantConfig(embeddings="int8"))


def packed_state(model):
    return {
        name: each.clone()
        for name, each in model.state_dict().items()
        if not each.is_floating_point()
    }


def test_forward_changes_no_tensor(model):
    before = copy.deepcopy(model.state_dict())
    logits(model)
    assert same_tensors(model.state_dict(), before)


def test_casts_leave_packed_tensors_alone(model, tmp_path):
    before, expected = packed_state(model), logits(model)
    model.to("cpu").to(torch.float16).bfloat16()
    assert (
        logits(model).dtype == model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    )
    assert relative_error(logits(model), expected) < 0.05
    assert load(saved(model, tmp_path)).dtype == twin(model).lm_head.weight.dtype == torch.bfloat16
    assert model.model.layers[0].half().mlp.experts.down_proj.dtype == torch.float16
    with pytest.raises(TypeError, match="destroy packed weights"):
        model.model.embed_tokens.type(torch.float32)
    assert same_tensors(packed_state(model), before)


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each)), through_torch_save]
)
@pytest.mark.parametrize("model_type", ["mixtral", "gemma", "dbrx"])
def test_copies_are_equal_and_separate(model_type, duplicate):
    model = quantized(tiny_model(model_type), embeddings="int8")
    expected = logits(model)
    other = duplicate(model)
    assert torch.equal(logits(other), expected)
    assert not {each.data_ptr() for each in model.parameters()} & {
        each.data_ptr() for each in other.parameters()
    }
    other.dequantize()
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight.data.add_(1),
        lambda layer: layer.weight.detach().T[3].zero_(),
        lambda layer: layer.weight.to(torch.float32).chunk(2)[1].fill_(0),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.add(torch.ones(64, 64), 1, out=layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.ones(64, 64)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(64, 64))),
        lambda layer: layer.weight.requires_grad_(),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_never_dropped(write, mode):
    layer = hf_quant.quantize(nn.Linear(64, 64))
    with mode(), pytest.raises(RuntimeError, match="cannot be changed"):
        write(layer)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_weight_reads_as_floats(mode):
    layer = hf_quant.quantize(nn.Linear(96, 64))
    expected = layer.packed().decode()
    with mode():
        assert torch.equal(layer.weight.T[3:5].reshape(-1), expected.T[3:5].reshape(-1))
        assert torch.equal(
            torch.cat([layer.weight, layer.weight]).half(), expected.repeat(2, 1).half()
        )
        assert (
            layer.weight[2, 3].item() == layer.weight.tolist()[2][3] == layer.weight.numpy()[2, 3]
        )
        assert torch.equal(pickle.loads(pickle.dumps(layer.weight)), expected)


def test_the_weight_has_no_pointer_but_a_copy_of_it_does():
    weight = hf_quant.quantize(nn.Linear(64, 64)).weight
    for lazy in (weight, weight.contiguous(), weight.data, weight[1:]):
        with pytest.raises(RuntimeError, match="no float data to point to"):
            lazy.data_ptr()
    assert weight.clone().data_ptr()


def test_another_librarys_operator_gets_the_decoded_weight():
    """A compiled kernel from the Hub is such an operator, and may read a packed layer's weight."""

    @torch.library.custom_op("hf_quant_tests::raw_copy", mutates_args=())
    def raw_copy(weight: torch.Tensor) -> torch.Tensor:
        copy = torch.empty(weight.shape, dtype=weight.dtype)
        ctypes.memmove(copy.data_ptr(), weight.data_ptr(), weight.nbytes)
        return copy

    layer = hf_quant.quantize(nn.Linear(64, 64))
    assert torch.equal(raw_copy(layer.weight), layer.decode("weight"))


def test_bad_input_raises():
    layer = hf_quant.quantize(nn.Linear(96, 64))
    with pytest.raises(TypeError, match=r"floating-point input, got torch.int64"):
        layer(torch.ones(2, 96, dtype=torch.long))
    with pytest.raises(ValueError, match=r"\[..., 96\], got \(2, 128\)"):
        layer(torch.ones(2, 128))
    layer.scales.data = layer.scales[:, :2]
    with pytest.raises(ValueError, match=r"scales is torch.uint8 \(64, 2\)"):
        layer(torch.ones(2, 96))


def test_autocast_and_inference_mode(model):
    expected = logits(model)
    with torch.inference_mode():
        assert torch.equal(logits(model), expected)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.model.layers[0].self_attn.q_proj(torch.ones(128)).dtype == torch.bfloat16
        assert relative_error(logits(model), expected) < 0.05
    assert model(TOKENS).logits.requires_grad


def test_a_model_loaded_in_inference_mode_runs_outside_it(llama):
    with torch.inference_mode():
        model = load(llama, "int4")
    assert torch.equal(logits(model), logits(load(llama, "int4")))


@pytest.mark.parametrize(
    ("model_type", "compact"),
    [
        *((name, None) for name in ("mixtral", "gpt_oss", "llama4_text", "dbrx", "jetmoe")),
        ("mixtral", False),
    ],
)
def test_gradients_match_the_twin(model_type, compact):
    model = quantized(tiny_model(model_type), compact_scales=compact)
    gradients = []
    for each in (model, twin(model)):
        each(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(each.get_input_embeddings().weight.grad)
    assert relative_error(*gradients) < 1e-4


def test_a_repeated_prompt_gives_equal_rows(model):
    out = logits(model, TOKENS[:1].repeat(3, 1))
    assert torch.equal(out, out[:1].expand_as(out))


def test_generate_from_several_threads(model):
    def generate(start):
        return model.generate(TOKENS[:1] + start, max_new_tokens=6, do_sample=False).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(generate, range(8))) == [generate(start) for start in range(8)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_runs_after_the_parent_has_used_its_threads(threads):
    threads(2)
    layer, x = hf_quant.quantize(nn.Linear(128, 512, bias=False)), torch.randn(3, 128)
    expected = layer(x).tolist()
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: exit(layer(x).tolist() != expected), daemon=True
    )
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize(
    ("model_type", "compact"), [("llama", False), ("mixtral", None), ("gpt_oss", None)]
)
def test_compiles_whole_without_a_recompile_per_token(model_type, compact):
    model = quantized(tiny_model(model_type), embeddings="int8", compact_scales=compact)
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(TOKENS[:1], disable_compile=True, **options)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    assert torch.equal(model.generate(TOKENS[:1], disable_compile=True, **options), expected)
    assert len(graphs) <= 2  # the prompt, and a token
    assert "hf_quant.packed_product" in graphs[-1]
    assert ("hf_quant.packed_experts_block" in graphs[-1]) == (model_type == "mixtral")
    assert model.hf_quantizer.is_compileable


def test_a_trace_records_the_kernel():
    layer, x = hf_quant.quantize(nn.Linear(64, 64, bias=False)), torch.randn(3, 64)
    assert torch.equal(torch.export.export(layer, (torch.ones(3, 64),)).module()(x), layer(x))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_a_decode_step_costs_no_more_operations_with_more_experts(model_type):
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    counts = []
    for experts in (8, 128):
        model = quantized(
            tiny_model(model_type, num_local_experts=experts, intermediate_size=32),
            method="nearest",
        )
        logits(model, TOKENS[:1, :1])
        with Count() as traced:
            logits(model, TOKENS[:1, :1])
        with torch.profiler.profile() as direct:
            logits(model, TOKENS[:1, :1])
        counts.append((traced.calls, len(direct.events())))
    assert counts[0] == counts[1]
