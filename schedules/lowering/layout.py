"""Index formulas that all families share."""

from tvm import tirx

from ..aliases import Index

CHUNK = 16  # bytes; the unit that ldmatrix, cp.async and TMA's swizzle move


def swizzled(row: Index, chunk: Index, row_bytes: int) -> Index:
    """Where a row's 16-byte chunk goes, so that eight rows of one column share no bank."""
    span = min(row_bytes, 128)
    return chunk ^ (row // (128 // span) % (span // CHUNK))


def batch_and_tile(index: Index, batches: int, tiles: Index) -> tuple[Index, Index]:
    return (index // tiles, index % tiles) if batches > 1 else (0, index)


def rasterized(index: Index, rows: Index, columns: int, group: int) -> tuple[Index, Index]:
    """Row and column of tile `index`, going down `group` rows before stepping right.

    Blocks that run at the same time then cover a near-square, and share operands through L2.
    """
    is_fixed = isinstance(rows, int)
    if is_fixed and group >= rows:
        return index % rows, index // rows
    first = index // (group * columns) * group
    within = index % (group * columns)
    height = group if group == 1 or (is_fixed and rows % group == 0) else tirx.min(group, rows - first)
    return first + tirx.truncmod(within, height), tirx.truncdiv(within, height)


def fragment_position(lane: Index, entry: Index) -> tuple[Index, Index]:
    """Row and column of a lane's accumulator entry, in a row of 16x8 mma or wgmma fragments."""
    return entry // 2 % 2 * 8 + lane // 4, entry // 4 * 8 + lane % 4 * 2 + entry % 2
