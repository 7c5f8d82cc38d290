"""The library's C structs and functions, as src/api.h and src/block_api.h declare them."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from typing import Any


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CLayout(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "experts rows columns words groups group_size"),
        *_fields(c_int32, "bits exponent_bits twos_complement code_offset int8_activations"),
        *_fields(c_int32, "scale_type is_unpacked float_type"),
    )


class CWeight(ctypes.Structure):
    _fields_ = _fields(c_void_p, "layout codes scales zeros column_scale")


class CProduct(ctypes.Structure):
    _fields_ = (
        ("weight", CWeight),
        *_fields(c_void_p, "x bias ids out"),
        *_fields(c_int64, "type bias_type assignments repeat threads"),
    )


class CExpertsBlock(ctypes.Structure):
    _fields_ = (
        *_fields(CWeight, "up down"),
        *_fields(c_void_p, "x routing ids out"),
        *_fields(c_int64, "type routing_type tokens top_k gate threads"),
    )


class CGroupedMatmul(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x weight scale offset token_scale bias group_list out"),
        *_fields(c_int64, "tokens columns rows experts expert_stride column_stride row_stride"),
        *_fields(c_int32, "cumulative out_type gate"),
    )


class CGridSearch(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "x importance starts scales offsets"),
        *_fields(c_int64, "rows groups size"),
        *_fields(c_float, "lowest highest smallest_normal"),
        *_fields(c_int32, "mantissa_bits start_count rounds whole_zeros"),
    )


class CValues(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("type", c_int64))


class CStrided(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "type batch_stride head_stride position_stride"),
    )


class CMatrix(ctypes.Structure):
    _fields_ = (("weight", CWeight), ("bias", CValues))


class CNorm(ctypes.Structure):
    _fields_ = (("weight", CValues), ("size", c_int64), *_fields(c_double, "epsilon offset"))


class CMlp(ctypes.Structure):
    _fields_ = (
        ("up", CMatrix * 2),
        ("down", CMatrix),
        ("gate", c_int64),
        *_fields(c_double, "slope limit"),
    )


class CRouter(ctypes.Structure):
    _fields_ = (
        ("matrix", CMatrix),
        ("choice_bias", CValues),
        *_fields(c_int64, "top_k normalizes uses_sigmoid groups top_groups"),
        ("scale", c_double),
    )


class CMoe(ctypes.Structure):
    _fields_ = (("router", CRouter), *_fields(CMlp, "experts shared"), ("shared_gate", CMatrix))


class CHeads(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "query_heads key_heads size rotates"),
        *_fields(CNorm, "query_norm key_norm"),
        ("clip", c_double),
    )


class CScoring(ctypes.Structure):
    _fields_ = (*_fields(c_double, "scale soft_cap"), ("sinks", CValues))


class CLayer(ctypes.Structure):
    _fields_ = (
        *_fields(CNorm, "before_attention after_attention before_mlp after_mlp"),
        ("qkv", CMatrix * 3),
        ("output", CMatrix),
        ("heads", CHeads),
        ("scoring", CScoring),
        ("mlp", CMlp),
        ("moe", CMoe),
        ("residual_scale", c_double),
    )


class CPositions(ctypes.Structure):
    _fields_ = (*_fields(CStrided, "cos sin mask"), *_fields(c_int64, "rotated_size is_causal"))


class CCodedSpan(ctypes.Structure):
    _fields_ = (
        ("blocks", c_void_p),
        *_fields(c_int64, "batch_stride head_stride block_stride bits first end"),
    )


class CLayerCache(ctypes.Structure):
    _fields_ = (*_fields(CStrided, "keys values"), ("length", c_int64), ("coded", CCodedSpan))


class CRows(ctypes.Structure):
    _fields_ = (
        *_fields(CValues, "x out"),
        *_fields(c_int64, "batch tokens width model_type threads"),
    )


# Each of these mirrors the C struct whose name it has after the "C".
STRUCTS = (
    *(CLayout, CWeight, CProduct, CExpertsBlock, CGroupedMatmul, CGridSearch),
    *(CValues, CStrided, CMatrix, CNorm, CMlp, CRouter, CMoe, CHeads, CScoring, CLayer),
    *(CPositions, CCodedSpan, CLayerCache, CRows),
)


def packer(mirror: type[ctypes.Structure]) -> Callable[..., bytes]:
    """A function from a struct's fields, with nested structs flattened, to its bytes.

    It is several times faster than building the ctypes struct, which matters for calls that are
    made for every token.
    """

    def codes(kind: Any) -> str:
        if issubclass(kind, ctypes.Structure):
            return "".join(codes(field[1]) for field in kind._fields_)
        return kind._type_

    packed = struct.Struct(codes(mirror))
    if packed.size != ctypes.sizeof(mirror):
        raise TypeError(f"{mirror.__name__} has padding; give it only 64-bit fields.")
    return packed.pack


_P, _W, _I, _L = c_void_p, POINTER(CWeight), c_int32, c_int64
_ROWS, _HEADS = POINTER(CRows), POINTER(CHeads)
_POSITIONS_AND_CACHE = POINTER(CPositions), POINTER(CLayerCache)
SIGNATURES: dict[str, list[Any]] = {
    "hfq_size_of": [c_char_p],
    "hfq_processor_has": [c_char_p],
    "hfq_project": [c_char_p],
    "hfq_experts_block": [c_char_p],
    "hfq_decode": [_W, _P, _L, _P, _I, _I],
    "hfq_grouped_matmul": [POINTER(CGroupedMatmul), _I],
    "hfq_fit_grids": [POINTER(CGridSearch), _I],
    "hfq_pre_norm": [_ROWS, POINTER(CNorm)],
    "hfq_post_norm": [_ROWS, POINTER(CNorm), c_double],
    "hfq_projections": [_ROWS, POINTER(CMatrix), _L],
    "hfq_gated_mlp": [_ROWS, POINTER(CMlp)],
    "hfq_moe_block": [_ROWS, POINTER(CMoe)],
    "hfq_rotary_append": [_ROWS, _HEADS, *_POSITIONS_AND_CACHE],
    "hfq_attention": [_ROWS, POINTER(CStrided), _HEADS, POINTER(CScoring), *_POSITIONS_AND_CACHE],
    "hfq_decoder_layers": [_ROWS, POINTER(CLayer), c_char_p, c_char_p, _L],
}
