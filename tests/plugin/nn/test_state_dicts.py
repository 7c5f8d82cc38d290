"""A model with compact scales takes any state that its settings give, or gave in release 1."""

import copy
import pickle

import pytest
import torch
from accelerate import cpu_offload
from torch import nn

import hf_quant
from hf_quant import HfQuantConfig
from hf_quant_kernels.formats import PARTS, Format, Layout, PackedWeight
from support.tiny import load, logits, packed_entries, quantized, same_tensors, saved, tiny_model


def layer(columns=128, factor=1.0, **settings):
    module = nn.Linear(columns, 24)
    module.weight.data *= factor
    return hf_quant.quantize(module, HfQuantConfig(**settings))


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("form", [lambda state: state, dict], ids=["tagged", "plain"])
@pytest.mark.parametrize(
    "settings",
    [
        {"compact_scales": False},
        {"compact_scales": False, "factor": 1e-6},  # float32 scales
        {"compact_scales": False, "columns": 64},  # one scale a row
        {"compact_scales": False, "columns": 96},  # more padding
        {"group_size": 32},
    ],
    ids=str,
)
def test_float_scales_load_and_compact_ones_load_back(settings, form, assign):
    source, target = layer(**settings), layer(settings.get("columns", 128))
    own, x = copy.deepcopy(target), torch.randn(3, source.in_features)
    assert target.packed().layout.format.is_compact
    for each in (source, own):
        target(x)
        if each is own and form is dict and source.in_features == 64:
            # Two compact groups have the shapes of one float32 scale, and no tag tells them apart.
            with pytest.raises(RuntimeError, match="needs torch"):
                target.load_state_dict(dict(own.state_dict()), assign=assign)
            continue
        target.load_state_dict(form(each.state_dict()), assign=assign)
        assert target.packed().layout == each.packed().layout
        assert torch.equal(target(x), each(x))
        assert (target.scales.data_ptr() == each.scales.data_ptr()) == assign


@pytest.mark.parametrize("keep", ["lm_head", "model.embed_tokens"])
@pytest.mark.parametrize(
    "duplicate", [lambda each: each, lambda each: pickle.loads(pickle.dumps(each))]
)
def test_a_tied_pair_follows_either_name_and_stays_tied(duplicate, keep, tmp_path):
    original = tiny_model(tie_word_embeddings=True)
    source = quantized(original, embeddings="int4", compact_scales=False)
    target = duplicate(quantized(original, embeddings="int4"))
    assert not torch.equal(logits(target), logits(source))  # This also prepares the fused layers.
    dropped = ({"lm_head", "model.embed_tokens"} - {keep}).pop()
    state = {key: each for key, each in source.state_dict().items() if not key.startswith(dropped)}
    target.load_state_dict(state, strict=False)
    assert target.lm_head.scales is target.model.embed_tokens.scales
    assert packed_entries(target) == packed_entries(source)
    assert torch.equal(logits(target), logits(source))
    assert same_tensors(load(saved(target, tmp_path)).state_dict(), source.state_dict())


def test_a_weight_that_was_untied_keeps_its_format():
    model = quantized(tiny_model(tie_word_embeddings=True), embeddings="int4")
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    before = model.model.embed_tokens.weight.clone()
    head = hf_quant.quantize(nn.Linear(128, 131, bias=False), HfQuantConfig(compact_scales=False))
    model.lm_head.load_state_dict(head.state_dict())
    assert torch.equal(model.lm_head.weight, head.weight)
    assert torch.equal(model.model.embed_tokens.weight, before)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ({}, {"group_size": 16}),
        ({}, {"weights": "int3", "compact_scales": False}),
        ({}, {"method": "nearest"}),
        ({"group_size": 64}, {}),
        ({"compact_scales": False}, {}),
    ],
    ids=str,
)
def test_other_settings_are_refused(target, source):
    module = layer(**target)
    before = copy.deepcopy(module.state_dict())
    for state in (layer(**source).state_dict(), dict(layer(**source).state_dict())):
        with pytest.raises(RuntimeError, match=r"another format|needs torch"):
            module.load_state_dict(state, strict=False)
        assert same_tensors(module.state_dict(), before)


def test_a_part_of_a_weight_or_an_offloaded_module_cannot_change_the_format():
    state = layer(compact_scales=False).state_dict()
    with pytest.raises(RuntimeError, match=r"another format.*compact_scales=False"):
        cpu_offload(layer(), torch.device("cpu")).load_state_dict(state)
    del state["qweight"]
    with pytest.raises(RuntimeError, match="another format"):
        layer().load_state_dict(state, strict=False)


@pytest.mark.parametrize("pieces", [2, 3, 6])
def test_each_piece_of_a_spread_weight_is_a_weight(pieces):
    weight = layer(192).packed()
    layout, fmt = weight.layout, weight.layout.format
    spread = [
        part.spread(each, fmt, pieces) for part, each in zip(PARTS, weight.tensors, strict=True)
    ]
    piece = Layout(fmt, layout.rows, layout.columns // pieces)
    cut = zip(*(each.chunk(pieces, -1) for each in spread), strict=True)
    decoded = [
        PackedWeight.of(piece, (part.contiguous() for part in each)).decode() for each in cut
    ]
    assert torch.equal(torch.cat(decoded, -1), weight.decode())
    for part, each, stored in zip(PARTS, spread, weight.tensors, strict=True):
        assert torch.equal(part.fold(each, layout), stored)
    spread[1][5, -1] ^= 1  # Its pieces now disagree on a row's scale.
    assert PARTS[1].fold(spread[1], layout) is spread[1]
    assert PARTS[1].spread(weight.scales, Format.of("int4"), pieces) is weight.scales


def chosen(target_bits, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 64), nn.Linear(64, 512), nn.Linear(512, 8))
    config = HfQuantConfig(target_bits=target_bits, dataset=[torch.randn(64, 512)], **settings)
    return hf_quant.quantize(model, config)


@pytest.mark.parametrize(
    ("target_bits", "form"), [(2.7, dict), (4.3, dict), (4.3, copy.copy), (7.7, copy.copy)]
)
def test_target_bits_takes_any_format_that_it_could_have_chosen(target_bits, form):
    source, target = chosen(target_bits, compact_scales=False), chosen(4.6)
    own, x = copy.deepcopy(target), torch.randn(3, 512)
    assert packed_entries(source) != packed_entries(target)
    for each in (source, own):
        target.load_state_dict(form(each.state_dict()))
        assert packed_entries(target) == packed_entries(each)
        assert same_tensors(target.state_dict(), each.state_dict())
        assert torch.equal(target(x), each(x))


def test_shapes_that_fit_two_formats_are_refused_without_a_tag():
    """In int8, float16 scales for groups of 64 take as many bytes as float32 ones for 128."""
    target = chosen(4.6)[0]
    source = hf_quant.quantize(nn.Linear(512, 64), HfQuantConfig("int8", group_size=64))
    with pytest.raises(RuntimeError, match="needs torch"):
        target.load_state_dict(dict(source.state_dict()))
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.weight, source.weight)
