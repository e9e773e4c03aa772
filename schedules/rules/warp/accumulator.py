"""Stage `dense.*.accumulator`: each warp keeps a grid of fragments in registers, and sweeps k in three loops.

before:  for i, j, k: sums[i, j] += A[i, k] * B[j, k]
after:   for blockIdx, warp, k0 (pipelined), k1, k2, fragment row, fragment column: one instruction
"""

from collections.abc import Sequence

from tvm import te
from tvm.s_tir import Schedule

from ...aliases import Index, IRExpr, PrimFunc, TeTensor
from ...dag import Operand
from ...instructions import Instruction
from ...plan import Stage
from ...space import Binding, Expr, Term, ceil_div, maximum
from ..common import AXES
from .intrinsics import Intrinsics
from .loop_nest import LoopNest
from .output import BlockTiling
from .pipeline import MAINLOOP, PREFETCH, SERPENTINE
from .promotion import Promotion

MAX_UNROLLED = 256  # instructions in the mainloop's body; compile time grows with them
FIRST_CP_ASYNC = 80  # compute capability


class Accumulator:
    def __init__(
        self,
        stage: Stage,
        instruction: Instruction,
        blocks: BlockTiling,
        warps: Sequence[Expr],
        split: Term,
        is_ptx: bool,
    ) -> None:
        self._stage, self.instruction = stage, instruction
        self._blocks, self._warps, self._split = blocks, warps, split
        depth, k = blocks.product.depth, instruction.k
        m, n = self.shape = [
            stage.knob(name, list(dict.fromkeys(sizes)), f"the instruction's {name}")
            for name, sizes in zip("mn", zip(*instruction.shapes, strict=True), strict=True)
        ]
        stage.require(m * n * k == 256 * k, "the instruction has this shape")
        self._fragments = [
            stage.derive(f"fragments_{name}", blocks.tile[axis] // (warps[axis] * self.shape[axis]))
            for axis, name in enumerate(AXES)
        ]

        self._k1 = k1 = stage.knob("k1", (1, 2, 4, 8), "extent of the middle k loop")
        self._k2 = k2 = stage.knob("k2", (1, 2, 4), "extent of the inner k loop")
        tile_k = stage.derive("tile_k", k1 * k2 * k)
        self.k_tiles = tile_k, k2 * k, k  # the extent of k inside each of the loops k0, k1 and k2
        self.k_steps = k0 = stage.derive("k0", ceil_div(depth, tile_k * split))
        stage.require(tile_k < 2 * max(depth, k), "a k tile is not mostly padding")
        if isinstance(split, Expr):
            stage.require((split - 1) * k0 * tile_k < depth, "every slice of k has work")
        count = stage.derive("fragments", self._fragments[0] * self._fragments[1])
        stage.require(count * (k1 * k2) <= MAX_UNROLLED, "the unrolled loop stays small")

        depths = (1, 2, 3, 4, 5, 6, 8) if stage.task.hardware.capability >= FIRST_CP_ASYNC else (1,)
        self.stages = stage.knob("stages", depths, "operand tiles in flight, filled by cp.async")
        stage.require(self.stages <= k0, "a pipeline is no deeper than its loop is long")
        self.prefetch = stage.knob("prefetch", (0, 1), "load fragments one k1 iteration ahead")
        stage.require(
            self.prefetch.implies((self.stages > 1) & (k1 > 1)), "prefetch needs a pipeline and a k1"
        )
        self.serpentine: Term = 0
        self.uniform_slots: Term = 0
        if is_ptx:
            self.serpentine = snakes = stage.knob(
                "serpentine", (0, 1), "go down one column of accumulators and up the next"
            )
            stage.require(snakes.implies(self._fragments[0] > 1), "a column has several accumulators")
            self.uniform_slots = uniform = stage.knob(
                "uniform_slots", (0, 1), "add a slot's offset from a uniform register"
            )
            stage.require(uniform.implies(self.stages > 1), "only a pipeline has slots")
        self.promotion = Promotion(stage, k0, tile_k) if stage.task.problem.sums_in_fp16 else None
        each = self.promotion.fragment_registers if self.promotion else 8
        self._registers = stage.derive("registers", count * each)

    def limit_registers(self, of_operands: Sequence[Expr], warps: Expr) -> Expr:
        """Fragments that spill are slower than no tensor cores, and take seconds to compile."""
        total = self._stage.derive(
            "thread_registers", sum(of_operands, self._registers) + 24
        )  # and addresses
        # An SM's four schedulers have 16,384 registers each, for their share of the block's warps.
        self._stage.require(total < 512 // maximum(ceil_div(warps, 4), 2), "fragments fit in registers")
        return total

    def warp_tile(self, axis: int) -> Expr:
        return self._fragments[axis] * self.shape[axis]

    def tile_loops(self, at: Binding, intrinsics: type[Intrinsics]) -> LoopNest:
        """Start the schedule."""
        sch, product = Schedule(self._padded_product(at)), self._blocks.product
        block = sch.get_sblock("partial")
        *batch, i, j, k = sch.get_loops(block)
        k_slice = batch.pop(0) if at[self._split] > 1 else None
        (i0, i1, i2, i3), (j0, j1, j2, j3) = (
            sch.split(loop, [None, at[self._warps[axis]], at[self._fragments[axis]], at[self.shape[axis]]])
            for axis, loop in enumerate((i, j))
        )
        k0, k1, k2, k3 = sch.split(k, [None, at[self._k1], at[self._k2], self.instruction.k])
        sweep = (j2, i2) if at[self.serpentine] else (i2, j2)
        sch.reorder(i0, j0, i1, j1, k0, k1, k2, *sweep, i3, j3, k3)
        grid, warp = sch.fuse(*batch, i0, j0), sch.fuse(i1, j1)
        if k_slice is not None:
            sch.bind(k_slice, "blockIdx.y")
        sch.bind(grid, "blockIdx.x")
        sch.bind(warp, "threadIdx.y")
        # Fragments stay in registers only if every index into them is a constant.
        for loop in (k1, k2, i2, j2):
            sch.unroll(loop)
        m, n = (at[x] for x in self.shape)
        transposed = product.a.transposed, product.b.transposed
        chosen = intrinsics(self.instruction, m, n, transposed, sums_in_fp16=bool(self.promotion))
        return LoopNest(at, sch, chosen, block, grid, warp, (k0, k1, k2), i3)

    def tensorize(self, nest: LoopNest) -> None:
        sch, (k0, k1, _) = nest.sch, nest.k_levels
        down_a_column = sch.get_loops(nest.product)[-4]
        clearing = sch.decompose_reduction(nest.product, k0)
        sch.tensorize(sch.get_loops(clearing)[-2], nest.intrinsics.named("fill"))
        sch.tensorize(nest.fragment, nest.intrinsics.named("multiply"))
        sch.annotate(k0, MAINLOOP, nest.at[self.stages])
        sch.annotate(k0, "disable_unroll", 1)
        if nest.at[self.prefetch]:
            sch.annotate(k1, PREFETCH, 1)
        if nest.at[self.serpentine]:
            sch.annotate(down_a_column, SERPENTINE, 1)

    def _padded_product(self, at: Binding) -> PrimFunc:
        """The DAG as a matrix product over whole tiles, with a leading axis for the slices of split-K."""
        product, wide, split = self._blocks.product, self.instruction.accumulator.storage, at[self._split]
        extents, depth = (
            [at[self._blocks.padded(axis)] for axis in range(2)],
            at[self.k_steps * self.k_tiles[0]],
        )
        batches = (product.batches,) if product.batches > 1 else ()
        slices = (split,) if split > 1 else ()

        def padded(x: Operand) -> TeTensor:
            def element(*index: Index) -> IRExpr:
                *batch, row, column = index
                return x.element(sum(batch), *x.stored(row, column))

            return te.compute(
                (*batches, *x.stored(extents[x.axis], depth * split)), element, name=f"{x.name}_tile"
            )

        a, b = map(padded, product.operands)
        k = te.reduce_axis((0, depth), "k")

        def summed(*index: Index) -> IRExpr:
            *batch, i, j = index[len(slices) :]
            along = index[0] * depth + k if slices else k
            left, right = a(*batch, *product.a.stored(i, along)), b(*batch, *product.b.stored(j, along))
            return te.sum(left.astype(wide) * right.astype(wide), axis=k)

        def finished(*index: Index) -> IRExpr:
            *batch, i, j = index
            first, *rest = [partial(s, *index) for s in range(split)] if slices else [partial(*index)]
            value = product.epilogue([sum(rest, first)], sum(batch), i, j)
            return value.astype(self._stage.task.problem.out_dtype.storage)

        partial = te.compute((*slices, *batches, *extents), summed, name="partial")
        output = te.compute((*batches, *product.shape), finished, name=product.name)
        workspaces = [partial] if slices else []
        return te.create_prim_func([*product.inputs, output, *workspaces])
