"""The blocks in which a quantized cache keeps its keys and values.

A block holds 64 positions of one head, as two matrices. The keys' matrix has a row for each channel
and the values' has a row for each position. In both,

    entry[r, c] = code[r, c] * scale[r] + zero[r]

So an outlier channel or a bias in the keys costs the other channels nothing. A matrix is stored as
its scales and its zeros, in the model's dtype, and then its codes. A 32-bit word holds one column
of consecutive rows, with the first row in its lowest bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

CODE_BLOCK = 64
CACHE_BITS = {"int8": 8, "int4": 4}
SIZE_MULTIPLE = 8  # of a key's and a value's size, so that rows fill whole words
# Encoding takes this many numbers at a time, which bounds its float32 intermediate results.
ENCODED_AT_ONCE = 1 << 19


class BlockLayout(NamedTuple):
    """A block's format and shape, without its numbers."""

    bits: int
    key_size: int
    value_size: int
    dtype: torch.dtype

    def matrix_words(self, rows: int, columns: int) -> int:
        return rows * (16 * self.dtype.itemsize + columns * self.bits) // 32

    @property
    def key_words(self) -> int:
        return self.matrix_words(self.key_size, CODE_BLOCK)

    @property
    def words(self) -> int:
        return self.key_words + self.matrix_words(CODE_BLOCK, self.value_size)

    def encode(self, keys: Tensor, values: Tensor, out: Tensor) -> None:
        """Write [batch, heads, 64 * n, size] keys and values to int32 [batch, heads, n, words]."""
        keys, values = (each.unflatten(2, (-1, CODE_BLOCK)) for each in (keys, values))
        step = max(1, ENCODED_AT_ONCE // keys[:, :, :1].numel())
        if not keys.is_cpu:
            step *= 32  # a GPU's time goes by the number of launches
        for first in range(0, keys.shape[2], step):
            part = slice(first, first + step)
            out[:, :, part, : self.key_words] = _encode(keys[:, :, part].mT, self.bits, True)
            out[:, :, part, self.key_words :] = _encode(values[:, :, part], self.bits, False)

    def decode_keys(self, blocks: Tensor) -> Tensor:
        """Float32 [batch, heads, 64 * n, key size], from [batch, heads, n, words]."""
        return self._decode(blocks[..., : self.key_words], self.key_size).mT.flatten(2, 3)

    def decode_values(self, blocks: Tensor) -> Tensor:
        return self._decode(blocks[..., self.key_words :], CODE_BLOCK).flatten(2, 3)

    def _decode(self, stored: Tensor, rows: int) -> Tensor:
        grid_words = self.matrix_words(rows, 0)
        grids = stored[..., :grid_words].contiguous().view(self.dtype).float()
        scales, zeros = grids.unsqueeze(-1).chunk(2, -2)
        words = stored[..., grid_words:].unflatten(-1, (rows * self.bits // 32, 1, -1))
        codes = (words >> _shifts(self.bits, stored.device)) & (2**self.bits - 1)
        return codes.flatten(-3, -2) * scales + zeros


class CodedSpan(NamedTuple):
    """Positions `first` to `end - 1` of int32 blocks [batch, heads, capacity, words].

    `end` is a multiple of 64, and the span may be empty.
    """

    blocks: Tensor
    layout: BlockLayout
    first: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.first


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device).unsqueeze(-1)


def _encode(matrices: Tensor, bits: int, favours_first_key: bool) -> Tensor:
    """The words of matrices [..., rows, columns]. No entry moves by more than half a step."""
    dtype, top, wide = matrices.dtype, 2**bits - 1, matrices.float()
    low, high = wide.amin(-1, keepdim=True), wide.amax(-1, keepdim=True)
    # These terms keep rounding from making a scale too small for its row, or zero.
    limits = torch.finfo(dtype)
    least = max(limits.smallest_normal * limits.eps, 2.0**-100)
    scales = ((high - low) * ((1 + limits.eps) / top) + least).to(dtype).float()
    zeros = low
    if favours_first_key:
        # A sequence's first key draws much of every query's attention. Sliding each row's grid by
        # up to half a step puts that key on it, at no cost to the others.
        first = _first_after_padding(wide)
        slid = (first - ((first - low) / scales).round() * scales).to(dtype).float()
        zeros = torch.where((slid - low).abs() <= scales / 2, slid, low)
    codes = (wide - zeros).div_(scales).round_().nan_to_num_(0).clamp_(0, top).to(torch.int32)
    codes = codes.unflatten(-2, (-1, 32 // bits)) << _shifts(bits, codes.device)
    grids = torch.cat([scales, zeros], -2).to(dtype).flatten(-2).contiguous().view(torch.int32)
    return torch.cat([grids, codes.sum(-2, dtype=torch.int32).flatten(-2)], -1)


def _first_after_padding(keys: Tensor) -> Tensor:
    """Each block's first key that is not padding, as one column of its matrix.

    A cache sees no mask, but left padding repeats one key exactly, so the repeats are skipped.
    A wrong guess is harmless, as it only picks the key that is rounded least.
    """
    repeats = (keys == keys[..., :1]).all(-2, keepdim=True).sum(-1, keepdim=True)
    return keys.take_along_dim(torch.where(repeats > 1, repeats % CODE_BLOCK, 0), -1)
