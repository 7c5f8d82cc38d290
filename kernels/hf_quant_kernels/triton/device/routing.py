"""Which rows, and which expert, a program works on. Nothing here is read by the host."""

import triton
import triton.language as tl


@triton.jit
def tile_position(row_tiles: tl.tensor, output_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Programs sweep bands of 8 row tiles, so that those running together share L2 lines."""
    band = tl.program_id(0) // (8 * output_tiles)
    within = tl.program_id(0) % (8 * output_tiles)
    height = tl.minimum(row_tiles - 8 * band, 8)
    return 8 * band + within % height, within // height


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _group_ends(
    routes: tl.tensor, group: tl.tensor, experts: tl.tensor, rows: tl.tensor, ROUTE: tl.constexpr
) -> tl.tensor:
    """Where each group's rows end. The ends never decrease and lie in 0..rows, even for a bad
    list, so that no program reads outside its tensors."""
    listed = tl.load(routes + group, mask=(group >= 0) & (group < experts), other=0)
    listed = tl.minimum(tl.maximum(tl.where(group < experts, listed, rows), 0), rows)
    ends = tl.associative_scan(listed, 0, _maximum) if ROUTE == "ends" else tl.cumsum(listed, 0)
    return tl.minimum(ends, rows).to(tl.int32)


@triton.jit
def find_rows(
    tile: tl.tensor,
    routes: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    ROUTE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The int64 expert and rows of a tile, and which of those rows exist.

    ROUTE says what `routes` holds: nothing ("dense"), each row's expert ("ids", one row a tile),
    or the "counts" or "ends" of consecutive runs of `order`. Rows that have no expert get the
    number `experts`. GROUPS is a power of two above `experts`.
    """
    if ROUTE == "dense":
        expert = tl.full((), 0, tl.int64)
        first, end = tile * ROWS, rows
    elif ROUTE == "ids":
        expert = tl.load(routes + tile)
        expert = tl.where((expert >= 0) & (expert < experts), expert, experts)
        first, end = tile, tile + 1
    else:
        group = tl.arange(0, GROUPS)
        starts = _group_ends(routes, group - 1, experts, rows, ROUTE)
        ends = _group_ends(routes, group, experts, rows, ROUTE)
        tiles = (ends - starts + (ROWS - 1)) // ROWS
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        here = (within >= 0) & (within < tiles)
        first = tl.sum(tl.where(here, starts + within * ROWS, 0), 0)
        end = tl.sum(tl.where(here, ends, 0), 0)
        # The grid is an upper bound. A spare tile has no rows and no expert.
        expert = tl.min(tl.where(here, group, experts), 0).to(tl.int64)
    row = first + tl.arange(0, ROWS)
    exists = row < end
    if order is not None:
        row = tl.load(order + row, mask=exists, other=0)
    return expert, row.to(tl.int64), exists


@triton.jit(do_not_specialize=["experts", "rows"])
def sort_rows(
    ids: tl.tensor,
    counts: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A stable counting sort: one program for each expert, and a last one for all other ids."""
    expert = tl.program_id(0)
    earlier = tl.full((BLOCK,), 0, tl.int32)
    start = expert * 0
    while start < rows:
        earlier += (_keys(ids, start + tl.arange(0, BLOCK), experts, rows) < expert).to(tl.int32)
        start += BLOCK
    first = tl.sum(earlier, 0)
    end = first
    start = expert * 0
    while start < rows:
        row = start + tl.arange(0, BLOCK)
        mine = _keys(ids, row, experts, rows) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, row, mask=mine)
        end += tl.sum(mine.to(tl.int32), 0)
        start += BLOCK
    tl.store(counts + expert, end - first)


@triton.jit
def _keys(ids: tl.tensor, row: tl.tensor, experts: tl.tensor, rows: tl.tensor) -> tl.tensor:
    key = tl.load(ids + row, mask=row < rows, other=0)
    return tl.where(row < rows, tl.where((key >= 0) & (key < experts), key, experts), experts + 1)
