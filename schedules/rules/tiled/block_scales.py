"""Part of stage `dense.*.accumulator`: fp8's block scales are applied as its sums are promoted to fp32.

before:  accumulator += A[i, k] * B[j, k] * scale_a[i, k // 128] * scale_b[j // 128, k // 128]
after:   for each 128 of k:  load the lane's scales;  unpromoted = the tensor cores' sum;
                             accumulator += scale_a * scale_b * unpromoted
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from tvm import tirx

from ...aliases import Buffer, Index, IRExpr
from ...lowering.writer import KernelWriter
from ...ops.scaling import BLOCK, SCALES
from ...plan import Stage
from ...space import ceil_div, where
from .fragments import FRAGMENT_COLUMNS, FRAGMENT_ENTRIES, Fragments
from .rows import OutputTile

BLOCK_FRAGMENTS = BLOCK // FRAGMENT_COLUMNS

Scale: TypeAlias = Callable[[Index], IRExpr]  # of the accumulator's entry with this number


class BlockScales:
    def __init__(self, stage: Stage, layout: Fragments) -> None:
        self._layout = layout
        columns = layout.across * FRAGMENT_COLUMNS
        in_blocks = (BLOCK % columns == 0) | (columns % BLOCK == 0)
        stage.require(
            layout.swap | in_blocks, "a warp's columns lie in one block of scales, or are whole blocks"
        )
        # A lane has two rows and two columns of each fragment. A fragment lies within one block of B.
        self._counts = (
            2 * where(layout.swap, layout.across, layout.m_tiles),
            where(layout.swap, layout.m_tiles, ceil_div(columns, BLOCK)),
        )
        self.registers = stage.derive("scale_registers", 2 * sum(self._counts))  # this block's and the next

    def open(
        self, w: KernelWriter, tile: OutputTile, warp: IRExpr, first: IRExpr
    ) -> Callable[[IRExpr], Scale]:
        """Start loading the scales of the `first` block of k.

        The result gives the scales that were loaded last, and starts loading those of the block that it is
        given. So each load has a whole block's arithmetic to hide behind.
        """
        counts = [w.at[x] for x in self._counts]
        coming = [
            w.registers(f"next_{name}", count, "float32") for name, count in zip(SCALES, counts, strict=True)
        ]

        def load(block: IRExpr) -> None:
            block = tirx.min(
                block, -(-self._layout.product.depth // BLOCK) - 1
            )  # past k, the operands are zeros
            for axis, name in enumerate(SCALES):
                with w.unrolled("number", counts[axis]) as number:
                    source = w.tensors[name].ptr_to([self._row(w, tile, warp, axis, number), block])
                    w.call("load_scale", coming[axis].ptr_to([number]), source)

        def advance(block: IRExpr) -> Scale:
            held = [
                w.registers(f"own_{name}", count, "float32")
                for name, count in zip(SCALES, counts, strict=True)
            ]
            for target, source, count in zip(held, coming, counts, strict=True):
                with w.unrolled("number", count) as number:
                    w.assign(target, number, source[number])
            load(block)
            return functools.partial(self._scale, w, *held)

        load(first)
        return advance

    def _row(self, w: KernelWriter, tile: OutputTile, warp: IRExpr, axis: int, number: IRExpr) -> IRExpr:
        """Of scale_a or scale_b, for one of this lane's registers."""
        layout, across, swap = self._layout, w.at[self._layout.across], w.at[self._layout.swap]
        if axis == 0:
            fragment, entry = (number // 2, number % 2) if swap else (number // 2 * across, number % 2 * 2)
            return tirx.min(layout.position(w, tile, warp, fragment, entry)[0], tile.row_end - 1)
        j = tile.origin[1] + layout.corner(w, warp, number * (across if swap else BLOCK_FRAGMENTS))[1 - swap]
        return tirx.min(j, layout.product.shape[1] - 1) // BLOCK

    def _scale(self, w: KernelWriter, a: Buffer, b: Buffer, number: Index) -> IRExpr:
        fragment, across = number // FRAGMENT_ENTRIES, w.at[self._layout.across]
        down, right = fragment // across, fragment % across
        if w.at[self._layout.swap]:
            return a[right * 2 + number % 2] * b[down]
        return a[down * 2 + number // 2 % 2] * b[right // BLOCK_FRAGMENTS]
