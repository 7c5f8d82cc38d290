"""Our attention for a quantized cache, in any model.

A model's own attention cannot read codes. So a call that we cannot reproduce is refused, where
tier 1 would step aside. Every check also runs on the prompt, before the first token is generated.
"""

import functools
from typing import Any

from torch import Tensor, nn

from hf_quant_kernels.blocks import FEW_ROWS, CacheSpan
from hf_quant_kernels.ops.block_checks import NotFusable, require
from hf_quant_kernels.ops.coded_attention import coded_attention

from .. import host
from ..kv_cache.handles import CacheHandle
from ..kv_cache.refusal import CacheRefusal
from ..kv_cache.storage import codes_of, newest
from .attention import AttentionKind, Function, is_off, kind_of, read_scoring, split_arguments
from .masks import as_float32, with_even_blind_rows
from .preparing import require_agreement

# The arguments of an attention function that `read_scoring` follows, or that its mask repeats.
READ_ARGUMENTS = frozenset({"scaling", "softcap", "is_causal", "position_bias", "sliding_window"})
COMPARED_TOKENS = 8

_compared: set[tuple[Any, ...]] = set()


def attend_to_codes(
    name: str, function: Function, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """The result of `function`, which is registered as `name`, for keys that are a handle."""
    args, kwargs = split_arguments(args, kwargs)
    query, keys, values = args[:3]
    try:
        kind = kind_of(name, function)
        if kind is None:
            raise NotFusable(f"its {name} attention is not of a known kind")
        require(len(args) == 4, "it calls its attention in an unknown way")
        is_pair = isinstance(values, CacheHandle) and values.span is keys.span
        require(is_pair and keys.is_keys and not values.is_keys, "it changes its cached values")
        _require_known_arguments(function, kwargs)
        span, mask = keys.span, args[3]
        if not codes_of(span).length:
            _compare(kind, function, module, query, keys, mask, kwargs)
            if query.shape[2] > FEW_ROWS:  # a prompt, for which the model's own code is exact
                return function(module, query, span.keys, span.values, mask, **kwargs)[0]
        return _attend(kind, module, query, span, mask, kwargs, keys.backend)
    except NotFusable as reason:
        raise CacheRefusal(type(module).__name__, str(reason)) from None


def _require_known_arguments(function: Function, kwargs: dict[str, Any]) -> None:
    require(not kwargs.get("output_attentions"), "output_attentions asks for attention weights")
    for name in (kwargs.keys() & _names_in(function)) - READ_ARGUMENTS:
        require(is_off(kwargs[name]), f"its attention is given {name}")


@functools.cache
def _names_in(function: Function) -> frozenset[Any]:
    """The arguments and constants in a function's code. A known one ignores any other keyword."""
    code = host.innermost_code(function)
    assert code is not None
    return frozenset((*code.co_varnames[: code.co_argcount], *code.co_consts))


def _attend(
    kind: AttentionKind,
    module: nn.Module,
    query: Tensor,
    span: CacheSpan,
    mask: Tensor | None,
    kwargs: dict[str, Any],
    backend: str,
) -> Tensor:
    mask, is_causal, scoring = read_scoring(kind, module, query, mask, kwargs)
    is_aligned = not is_causal or span.length == query.shape[2]
    require(is_aligned, "it gives no mask, and PyTorch would align its own with the first key")
    if query.is_cpu:  # elsewhere, reading the mask would make each layer wait for the device
        mask = with_even_blind_rows(mask)
    return coded_attention(query, span, mask, is_causal, scoring, backend)


def _compare(
    kind: AttentionKind,
    function: Function,
    module: nn.Module,
    query: Tensor,
    keys: CacheHandle,
    mask: Tensor | None,
    kwargs: dict[str, Any],
) -> None:
    """Compare our attention with the model's own on a prompt's last tokens, once for each kind."""
    key = function, type(module), query.dtype, query.device, keys.backend, query.shape[2] > 1
    if key in _compared:
        return
    span = newest(keys.span, COMPARED_TOKENS)
    query, mask = query[:, :, -COMPARED_TOKENS:], _last_scores(mask)
    kwargs = {**kwargs}
    if kwargs.get("position_bias") is not None:
        kwargs["position_bias"] = _last_scores(kwargs["position_bias"])
    ours = _attend(kind, module, query, span, mask, kwargs, keys.backend)
    # Whatever the model's own function refuses, such as a soft cap, raises its own error here.
    wide = map(as_float32, (query, span.keys, span.values, mask))
    theirs = function(module, *wide, **{name: as_float32(each) for name, each in kwargs.items()})[0]
    require_agreement(type(module), key, ours, lambda _: (ours, theirs), warns=False)
    _compared.add(key)


def _last_scores(scores: Any) -> Any:
    return scores if scores is None else scores[..., -COMPARED_TOKENS:, -COMPARED_TOKENS:]
