"""How a layer's positions move through its span: written as floats, encoded, dropped or copied.

The oldest positions are codes, and the newest are floats. Each function returns a new span.
"""

import torch
from torch import Tensor

from hf_quant_kernels.blocks import BufferKind, CacheSpan, KeyValueBuffer
from hf_quant_kernels.formats.cache_codes import CODE_BLOCK, BlockLayout, CodedSpan

# The floats' buffer grows by this many positions. Spare floats would soon outweigh spare codes.
FLOAT_STEP = 16
# There is one spare block for each this many, so a long cache is not copied for every new block.
BLOCKS_PER_SPARE = 64


def empty_span(kind: BufferKind, bits: int) -> CacheSpan:
    layout = BlockLayout(bits, kind.key_size, kind.value_size, kind.dtype)
    coded = CodedSpan(_empty_blocks(kind, layout, 0), layout, 0, 0)
    return CacheSpan(KeyValueBuffer.empty(kind, 0), 0, 0, coded)


def codes_of(span: CacheSpan) -> CodedSpan:
    assert span.coded is not None
    return span.coded


def held_blocks(coded: CodedSpan) -> Tensor:
    return coded.blocks[:, :, coded.first // CODE_BLOCK : coded.end // CODE_BLOCK]


def span_of(blocks: Tensor, first: int, keys: Tensor, values: Tensor, bits: int) -> CacheSpan:
    """A span with its own copy of the blocks, from position `first` of them, and of the floats."""
    batch, heads, _, size = keys.shape
    kind = BufferKind(batch, heads, size, values.shape[3], keys.dtype, keys.device)
    layout = BlockLayout(bits, size, kind.value_size, kind.dtype)
    coded = CodedSpan(blocks, layout, first, blocks.shape[2] * CODE_BLOCK)
    return _with_floats(kind, _moved_codes(kind, coded, 0), keys, values, 0)


def with_room(span: CacheSpan, tokens: int) -> CacheSpan:
    """The same contents, in a buffer that has room for `tokens` more floats and little beyond."""
    capacity = span.buffer.capacity
    if span.end + tokens <= capacity < span.end - span.first + tokens + 2 * FLOAT_STEP:
        return span
    return _with_floats(span.buffer.kind, codes_of(span), span.keys, span.values, tokens)


def with_old_encoded(span: CacheSpan, recent: int) -> CacheSpan:
    """Encode as many whole blocks of the floats as leaves at least `recent` of them."""
    count = (span.end - span.first - recent) // CODE_BLOCK
    if count <= 0:
        return span
    coded, positions = codes_of(span), count * CODE_BLOCK
    if coded.end + positions > coded.blocks.shape[2] * CODE_BLOCK:
        coded = _moved_codes(span.buffer.kind, coded, count)
    room = coded.blocks.narrow(2, coded.end // CODE_BLOCK, count)
    coded.layout.encode(span.keys[:, :, :positions], span.values[:, :, :positions], room)
    coded = coded._replace(end=coded.end + positions)
    return span._replace(first=span.first + positions, coded=coded)


def newest(span: CacheSpan, count: int) -> CacheSpan:
    """At most the last `count` positions."""
    dropped, coded = span.length - count, codes_of(span)
    if dropped <= 0:
        return span
    of_codes = min(dropped, coded.length)
    coded = coded._replace(first=coded.first + of_codes)
    return span._replace(first=span.first + dropped - of_codes, coded=coded)


def without_newest(span: CacheSpan, count: int) -> CacheSpan:
    """Where the cut falls inside a block, what is left of that block becomes floats again."""
    if count <= span.end - span.first:
        return span._replace(end=span.end - count)
    coded = codes_of(span)
    cut = coded.first + max(span.length - count, 0)
    end = cut // CODE_BLOCK * CODE_BLOCK
    keys, values = _decoded(coded._replace(first=max(coded.first, end), end=end + CODE_BLOCK))
    kept = cut - max(coded.first, end)
    coded = coded._replace(first=min(coded.first, end), end=end)
    return _with_floats(span.buffer.kind, coded, keys[:, :, :kept], values[:, :, :kept], 0)


def with_rows(span: CacheSpan, rows: Tensor) -> CacheSpan:
    """The sequences that `rows` numbers, in that order."""
    coded, kind = codes_of(span), span.buffer.kind._replace(batch=len(rows))
    rows, held = rows.to(kind.device), held_blocks(coded)
    blocks = _empty_blocks(kind, coded.layout, held.shape[2])
    torch.index_select(held, 0, rows, out=blocks)
    coded = CodedSpan(blocks, coded.layout, coded.first % CODE_BLOCK, held.shape[2] * CODE_BLOCK)
    return _with_floats(kind, coded, span.keys[rows], span.values[rows], 1)


def decoded(span: CacheSpan) -> tuple[Tensor, Tensor]:
    keys, values = _decoded(codes_of(span))
    return torch.cat([keys, span.keys], 2), torch.cat([values, span.values], 2)


def _decoded(coded: CodedSpan) -> tuple[Tensor, Tensor]:
    blocks, first, layout = held_blocks(coded), coded.first % CODE_BLOCK, coded.layout
    # A grid may end a little past float16's largest number, which must not become infinite.
    most = torch.finfo(layout.dtype).max
    keys, values = (
        decode(blocks)[:, :, first:].clamp_(-most, most).to(layout.dtype)
        for decode in (layout.decode_keys, layout.decode_values)
    )
    return keys, values


def _with_floats(
    kind: BufferKind, coded: CodedSpan, keys: Tensor, values: Tensor, room: int
) -> CacheSpan:
    length = keys.shape[2]
    capacity = -(-(length + room) // FLOAT_STEP) * FLOAT_STEP
    span = CacheSpan(KeyValueBuffer.empty(kind, capacity), 0, length, coded)
    span.keys.copy_(keys)
    span.values.copy_(values)
    return span


def _moved_codes(kind: BufferKind, coded: CodedSpan, room: int) -> CodedSpan:
    """A copy with room for so many more blocks. It leaves out those that a window has passed."""
    held = held_blocks(coded)
    count = held.shape[2]
    blocks = _empty_blocks(kind, coded.layout, count + room + (count + room) // BLOCKS_PER_SPARE)
    blocks[:, :, :count] = held
    return CodedSpan(blocks, coded.layout, coded.first % CODE_BLOCK, count * CODE_BLOCK)


def _empty_blocks(kind: BufferKind, layout: BlockLayout, count: int) -> Tensor:
    shape = kind.batch, kind.heads, count, layout.words
    with torch.inference_mode(False):  # or it could not be written to once that mode has ended
        return torch.empty(shape, dtype=torch.int32, device=kind.device)
