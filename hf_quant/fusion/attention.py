"""Tier 1: our attention for the few queries of a decoding step, in any model.

`attention_lookup.py` puts it in the place of the model's own.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn

from hf_quant_kernels.blocks import FEW_ROWS, Scoring
from hf_quant_kernels.ops import few_rows
from hf_quant_kernels.ops.block_checks import NotFusable, require

from .. import host
from .masks import as_float32, with_bias, with_even_blind_rows
from .preparing import may_fuse, require_agreement

MARK = "hf_quant_attention"  # on an attention module; its value is the model's `backend=`

Function = Callable[..., Any]

_verdicts: dict[tuple[Any, ...], bool] = {}


class AttentionKind(NamedTuple):
    """What an attention function does beside scaling, masking, the softmax and the two products."""

    is_eager: bool = True
    has_soft_cap: bool = False
    has_sinks: bool = False
    has_position_bias: bool = False


SDPA = AttentionKind(is_eager=False, has_position_bias=True)
# Each model has its own eager attention. A row holds for every copy of that family's function.
EAGER_KINDS = {
    **dict.fromkeys(("llama", "bart", "gpt_neox", "llama4"), AttentionKind()),
    **dict.fromkeys(("codegen", "bigbird_pegasus", "modernbert_decoder"), AttentionKind()),
    "gemma2": AttentionKind(has_soft_cap=True),
    **dict.fromkeys(
        ("gpt_oss", "flint", "granite_swa", "mimo_v2_flash"), AttentionKind(has_sinks=True)
    ),
    **dict.fromkeys(("t5", "inkling"), AttentionKind(has_position_bias=True)),
}
POSITIONAL_ARGUMENTS = ("query", "key", "value", "attention_mask")
# Arguments that are read below, or that those functions do not let change the result.
KNOWN_ARGUMENTS = frozenset(
    {
        *("scaling", "softcap", "s_aux", "is_causal", "position_bias"),
        *("sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"),
        *("logits_to_keep", "labels", "num_items_in_batch", "token_type_ids"),
        "indices",  # of sparse attention, whose mask already hides the other keys
    }
)


def kind_of(name: str, function: Function | None) -> AttentionKind | None:
    """The kind of the function that is registered as `name`, or None if it is not a known one."""
    if not isinstance(function, FunctionType) or not (
        name == "eager" or host.is_torch_sdpa_unpatched()
    ):
        return None
    return _kind_of_function(name, function)


@functools.cache
def _kind_of_function(name: str, function: Function) -> AttentionKind | None:
    if name == "sdpa":
        return SDPA if host.is_sdpa_attention(function) else None
    # The function's own family comes first, because looking at another imports its model.
    families = sorted(
        EAGER_KINDS, key=lambda each: host.modeling_module(each) != function.__module__
    )
    copies = (
        each for each in families if host.is_copy_of(function, f"{each}:eager_attention_forward")
    )
    return EAGER_KINDS.get(next(copies, ""))


def may_want_weights(module: nn.Module) -> bool:
    """Whether something may read the attention weights, which only eager attention returns."""
    return (
        host.has_hooks(module) or "forward" in vars(module) or _reads_weights(type(module).forward)
    )


@functools.cache
def _reads_weights(forward: Function) -> bool:
    """Whether this code is unknown or names `output_attentions`, which it would not pass on."""
    code = host.innermost_code(forward)
    return code is None or not host.is_unpatched(forward) or "output_attentions" in code.co_varnames


def attend_to_floats(
    kind: AttentionKind, function: Function, module: nn.Module, args: Any, kwargs: Any
) -> Tensor | None:
    """The result of `function`, or None if that function must run."""
    out = _try_few_queries(kind, module, *split_arguments(args, kwargs))
    return out if out is not None and _agrees(function, out, module, args, kwargs) else None


def _agrees(function: Function, out: Tensor, module: Any, args: Any, kwargs: Any) -> bool:
    """Compare our first result for a kind of module with that of the function that it replaces.

    That function gets float32, because in 16 bits its own rounding of large scores can be gross.
    """
    key = function, type(module), out.dtype, out.shape[1] > 1
    if key not in _verdicts:

        def both_results(_: Any) -> tuple[Tensor, Tensor]:
            named = {name: as_float32(each) for name, each in kwargs.items()}
            return out, function(module, *map(as_float32, args), **named)[0]

        try:
            require_agreement(type(module), key, out, both_results)
            _verdicts[key] = True
        except NotFusable:
            _verdicts[key] = False
    return _verdicts[key]


def has_disagreed(module: nn.Module) -> bool:
    return any(key[1] is type(module) and not agrees for key, agrees in list(_verdicts.items()))


def split_arguments(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An attention function's arguments, with those of `POSITIONAL_ARGUMENTS` by position."""
    if len(args) < 4:
        kwargs = dict(kwargs)
        args += tuple(
            kwargs.pop(name) for name in POSITIONAL_ARGUMENTS[len(args) :] if name in kwargs
        )
    return args, kwargs


def is_off(argument: Any) -> bool:
    return argument is None or (isinstance(argument, int | float) and not argument)


def read_scoring(
    kind: AttentionKind, module: Any, query: Tensor, mask: Tensor | None, kwargs: dict[str, Any]
) -> tuple[Tensor | None, bool, Scoring]:
    """A kernel's mask, `is_causal` and scoring for a call. Raises NotFusable if it has none."""
    tokens, scale, is_causal = query.shape[2], kwargs.get("scaling"), False
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    require(isinstance(scale, int | float), "its attention's scale is not a number")
    if kind.is_eager:
        require(mask is None or mask.is_floating_point(), "it gives eager attention a boolean mask")
    elif mask is None and tokens > 1:
        asked = kwargs.get("is_causal")
        is_causal = bool(getattr(module, "is_causal", True) if asked is None else asked)
    if (bias := kwargs.get("position_bias")) is not None:
        is_known = kind.has_position_bias and bias.is_floating_point()
        require(is_known, "its position bias is of an unknown kind")
        mask = with_bias(mask, bias[..., :tokens] if is_causal else bias)
    soft_cap = kwargs.get("softcap") if kind.has_soft_cap else None
    return mask, is_causal, Scoring(scale, soft_cap, module.sinks if kind.has_sinks else None)


def _try_few_queries(kind: AttentionKind, module: Any, args: Any, kwargs: Any) -> Tensor | None:
    if len(args) != 4 or args[0].dim() != 4:
        return None
    query, keys, values, mask = args
    tokens = query.shape[2]
    if tokens > FEW_ROWS or not may_fuse(query):
        return None
    if not all(is_off(kwargs[name]) for name in kwargs.keys() - KNOWN_ARGUMENTS):
        return None  # such as dropout
    if kind.is_eager:
        if may_want_weights(module):
            return None
    elif kwargs.get("softcap") is not None:
        return None  # one release of Transformers ignores it, and another raises
    try:
        mask, is_causal, scoring = read_scoring(kind, module, query, mask, kwargs)
    except NotFusable:
        return None
    if mask is not None and mask.is_floating_point():
        if not mask.is_cpu:
            return None  # reading the mask would make each layer wait for the device
        mask = with_even_blind_rows(mask)
    if is_causal:  # PyTorch aligns the causal mask with the first key
        keys, values = keys[:, :, :tokens], values[:, :, :tokens]
    return few_rows.attention(query, keys, values, mask, is_causal, scoring, vars(module)[MARK])
