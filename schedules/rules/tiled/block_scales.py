"""Part of stage `dense.*.accumulator`: fp8's block scales are applied as its sums are promoted to fp32.

before:  accumulator += A[i, k] * B[j, k] * scale_a[i, k // 128] * scale_b[j // 128, k // 128]
after:   for each 128 of k:  load the lane's scales;  unpromoted = the tensor cores' sum;
                             accumulator += scale_a * scale_b * unpromoted
"""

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
        self.registers = stage.derive("scale_registers", 3 * sum(self._counts))  # with their addresses

    def load(self, w: KernelWriter, tile: OutputTile, warp: IRExpr, block: IRExpr) -> Scale:
        """Start the loads for one `block` of k. Nothing waits for them until a scale is used."""
        layout, across, swap = self._layout, w.at[self._layout.across], w.at[self._layout.swap]
        block = tirx.min(block, -(-layout.product.depth // BLOCK) - 1)  # past k, the operands are zeros
        per_block = across if swap else BLOCK // FRAGMENT_COLUMNS  # fragments that share a scale of B

        def row_of_a(number: IRExpr) -> IRExpr:
            fragment, entry = (number // 2, number % 2) if swap else (number // 2 * across, number % 2 * 2)
            return tirx.min(layout.position(w, tile, warp, fragment, entry)[0], tile.row_end - 1)

        def row_of_b(number: IRExpr) -> IRExpr:
            j = tile.origin[1] + layout.corner(w, warp, number * per_block)[1 - swap]
            return tirx.min(j, layout.product.shape[1] - 1) // BLOCK

        a, b = (self._loaded(w, axis, row, block) for axis, row in enumerate((row_of_a, row_of_b)))

        def scale(number: Index) -> IRExpr:
            fragment = number // FRAGMENT_ENTRIES
            down, right = fragment // across, fragment % across
            if swap:
                return a[right * 2 + number % 2] * b[down]
            return a[down * 2 + number // 2 % 2] * b[right // per_block]

        return scale

    def _loaded(self, w: KernelWriter, axis: int, row: Callable[[IRExpr], IRExpr], block: IRExpr) -> Buffer:
        name, count = SCALES[axis], w.at[self._counts[axis]]
        registers = w.registers(f"{name}_values", count, "float32")
        with w.unrolled("number", count) as number:
            w.call("load_scale", registers.ptr_to([number]), w.tensors[name].ptr_to([row(number), block]))
        return registers
