"""The families whose whole decoder layers are fused: one row for each, and how a row is read.

A test input cannot prove that a layer is what it seems, because caps, clips and windows do nothing
to small inputs. So a family needs a row, and a test that makes each of those act. Windows and the
kind of rotary embedding need no entry: the masks, cosines and sines are the model's own.
"""

import sys
from importlib import import_module
from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional

from hf_quant_kernels.blocks import DecoderLayer, Heads, Norm, Scoring
from hf_quant_kernels.ops.block_checks import require

from .. import host
from .feed_forward import read_feed_forward
from .reading import ModuleReader, NormKind


class Norms(NamedTuple):
    """The names of a layer's norms, by where they act."""

    before_attention: str | None = None
    after_attention: str | None = None
    before_mlp: str | None = None
    after_mlp: str | None = None


BEFORE = Norms(before_attention="input_layernorm", before_mlp="post_attention_layernorm")
AFTER = Norms(after_attention="post_attention_layernorm", after_mlp="post_feedforward_layernorm")
AROUND = AFTER._replace(before_attention="input_layernorm", before_mlp="pre_feedforward_layernorm")
GEMMA_NORM = NormKind("eps", offset=1.0)


class Family(NamedTuple):
    """Each name is that of an attribute, and None means that the family lacks the feature.

    Biases, formats and the kind of MLP or MoE block are read from the modules themselves.
    """

    prefix: str  # of its classes' names, as in LlamaDecoderLayer
    norms: Norms = BEFORE
    norm_kind: NormKind = NormKind()
    has_head_norms: bool = False  # q_norm and k_norm
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    mlp: str = "mlp"
    residual_scale: str | None = None  # on the layer
    dropouts: tuple[str, ...] = ()  # on the layer
    soft_cap: str | None = None  # on the attention
    rotary_switch: str | None = None  # on the attention
    clip: str | None = None  # on the config
    model: str = "Model"  # the end of the name of the class that holds the layers


# The keys are the folders of transformers.models.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "ministral": Family("Ministral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3", has_head_norms=True),
    "phi3": Family("Phi3", qkv=("qkv_proj",), dropouts=("resid_attn_dropout", "resid_mlp_dropout")),
    "gemma": Family("Gemma", BEFORE, GEMMA_NORM),
    "gemma2": Family("Gemma2", AROUND, GEMMA_NORM, soft_cap="attn_logit_softcapping"),
    "gemma3": Family("Gemma3", AROUND, GEMMA_NORM, has_head_norms=True, model="TextModel"),
    "olmo2": Family("Olmo2", AFTER, has_head_norms=True),
    "olmo3": Family("Olmo3", AFTER, has_head_norms=True),
    "smollm3": Family("SmolLM3", rotary_switch="use_rope"),
    "granite": Family("Granite", residual_scale="residual_multiplier"),
    "granitemoe": Family(
        "GraniteMoe", mlp="block_sparse_moe", residual_scale="residual_multiplier"
    ),
    "mixtral": Family("Mixtral"),
    "qwen2_moe": Family("Qwen2Moe"),
    "qwen3_moe": Family("Qwen3Moe", has_head_norms=True),
    "olmoe": Family("Olmoe", has_head_norms=True, clip="clip_qkv"),
}
_FAMILY_OF_MODULE = {host.modeling_module(name): name for name in FAMILIES}
# The functions of a family's file that its attention calls.
ATTENTION_HELPERS = ("apply_rotary_pos_emb", "rotate_half", "repeat_kv", "eager_attention_forward")


def family_name(model: nn.Module) -> str | None:
    """The row of the model that holds the layers, such as a LlamaModel, if it has one.

    A subclass counts only if it keeps `forward`, as it could otherwise act between the layers.
    """
    cls = next(cls for cls in type(model).__mro__ if "forward" in vars(cls))
    name = _FAMILY_OF_MODULE.get(cls.__module__)
    return name if name and cls is model_class(name) else None


def model_class(name: str) -> Any:
    """The family's class that holds the layers."""
    family = FAMILIES[name]
    return getattr(import_module(host.modeling_module(name)), family.prefix + family.model)


class ReadLayer(NamedTuple):
    """A decoder layer, with what its call needs beside the weights."""

    block: DecoderLayer
    cache_index: int
    is_eager: bool
    is_causal: bool  # whether "sdpa" is causal when it is given no mask
    # A soft cap that "sdpa" is given. One release of Transformers ignores it and another raises,
    # which the first-use comparison finds out.
    unused_cap: float | None


def read_layer(reader: ModuleReader, name: str, layer: Any) -> ReadLayer:
    family, code = FAMILIES[name], sys.modules[host.modeling_module(name)]

    def own(module: nn.Module, ending: str) -> Any:
        expected = family.prefix + ending
        is_own = type(module) is getattr(code, expected)
        require(is_own, f"a {type(module).__name__} stands in place of a {expected}")
        reader.require_eval(module)
        return module

    def norm(parent: nn.Module, attribute: str | None) -> Norm | None:
        norm_class = getattr(code, f"{family.prefix}RMSNorm")
        return reader.norm(parent, attribute, norm_class, family.norm_kind) if attribute else None

    attention = own(reader.child(own(layer, "DecoderLayer"), "self_attn"), "Attention")
    for function in ATTENTION_HELPERS:
        require(reader.has_own_code(code, function), f"{function} is patched")
    for dropout in family.dropouts:
        reader.require_eval(reader.child(layer, dropout))
    config = reader.setting(attention, "config")
    is_eager = _is_eager(reader, code, config)
    size = reader.number(attention, "head_dim")
    qkv = tuple(reader.linear(attention, each) for each in family.qkv)
    output = reader.linear(attention, "o_proj")
    query_heads = output.shape[1] // size
    heads = Heads(
        query_heads,
        (sum(each.shape[0] for each in qkv) // size - query_heads) // 2,
        size,
        norm(attention, "q_norm" if family.has_head_norms else None),
        norm(attention, "k_norm" if family.has_head_norms else None),
        reader.attribute(config, family.clip) if family.clip else None,
        bool(reader.setting(attention, family.rotary_switch)) if family.rotary_switch else True,
    )
    soft_cap = reader.setting(attention, family.soft_cap) if family.soft_cap else None
    mlp = reader.child(layer, family.mlp)
    reader.require_eval(mlp)
    block = DecoderLayer(
        qkv=qkv,
        heads=heads,
        scoring=Scoring(reader.number(attention, "scaling"), soft_cap if is_eager else None),
        output=output,
        mlp=read_feed_forward(reader, mlp),
        residual_scale=reader.number(layer, family.residual_scale) if family.residual_scale else 1,
        **{place: norm(layer, attribute) for place, attribute in family.norms._asdict().items()},
    )
    index, is_causal = reader.number(attention, "layer_idx"), reader.setting(attention, "is_causal")
    return ReadLayer(block, index, is_eager, bool(is_causal), None if is_eager else soft_cap)


def _is_eager(reader: ModuleReader, code: Any, config: Any) -> bool:
    name = reader.attribute(config, host.ATTENTION_SETTING)
    require(name in host.KNOWN_ATTENTION, f"the attention implementation is {name!r}")
    is_own = reader.attribute(code, host.ATTENTION_FUNCTIONS) is host.attention_interface()
    for table in host.attention_tables():
        function = reader.entry(table, name)
        is_own &= function is None or (name == "sdpa" and host.is_sdpa_attention(function))
    if name == "sdpa":
        reader.attribute(functional, "scaled_dot_product_attention")
        is_own &= host.is_torch_sdpa_unpatched()
    require(is_own, f"another package has replaced {name!r} attention")
    return name == "eager"
