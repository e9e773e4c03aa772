"""The intrinsics as `ldmatrix` and `mma.sync`, on fragments in plain registers."""

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...aliases import Buffer, IRExpr
from ...dtypes import TFLOAT32
from ...hardware import WARP
from ...instructions import Instruction
from ...ir import helper
from ...lowering.layout import CHUNK, fragment_position
from ...lowering.program import cuda_source
from ...lowering.ptx import accumulator_operands, register_list
from ...rules.warp.intrinsics import PROMOTE, Intrinsics


class MmaIntrinsics(Intrinsics):
    def scope(self, kind: str) -> str:
        """A fragment is a thread-private tile of which a lane uses only the start of the first row.

        The compiler drops the rest. TVM's "warp" scope is meant for this, but it leaves lane-dependent
        indices, which push fragments into local memory.
        """
        return "local"

    def helpers(self) -> str:
        if self.sums_in_fp16:
            return cuda_source(__package__, "fp16_sums") + cuda_source(__package__, "mma")
        return mma_source(self.instruction) + cuda_source(__package__, "mma")

    def fragment_at(self, accumulator: Buffer, row: int, column: int) -> list[IRExpr]:
        return [accumulator.ptr_to([*[0] * (len(accumulator.shape) - 2), row, column])]

    def clear_fp16(self, *fragment: IRExpr) -> IRExpr:
        return helper("clear_fp16", *fragment)

    @property
    def _chunk(self) -> int:
        return CHUNK // self.instruction.operand.size

    def fill(self, accumulator: Buffer) -> None:
        with T.unroll(8) as entry:
            T.buffer_store(accumulator, tirx.const(0, str(accumulator.dtype)), [0, entry])

    def load(self, side: int, shared: Buffer, fragment: Buffer) -> None:
        with T.thread_binding(WARP, thread="threadIdx.x") as lane:
            # Lanes 8q to 8q + 7 name the rows of quadrant q. A's run down first, and B's along k.
            halves = (lane // 8 % 2, lane // 16)
            down, right = self.stored(side, halves[side], halves[1 - side])
            row = shared.ptr_to([down * 8 + lane % 8, right * self._chunk])
            name = f"ldmatrix<{self.transposed[side]:d}>"
            T.evaluate(helper(name, fragment.ptr_to([0, 0]), row))
        if self.instruction.operand == TFLOAT32:
            T.evaluate(helper("round_to_tf32", fragment.ptr_to([0, 0])))

    def multiply(self, a: Buffer, b: Buffer, accumulator: Buffer) -> None:
        name = "mma_sync" if self.instruction.full_precision else "mma_sync_promoted"
        for half in range(2):
            columns = b.ptr_to([0, half * self._chunk // 2])
            T.evaluate(helper(name, accumulator.ptr_to([0, half * 4]), a.ptr_to([0, 0]), columns))

    def store(self, accumulator: Buffer, shared: Buffer) -> None:
        if self.sums_in_fp16:
            self._promote_and_store(accumulator, shared)
            return
        with (
            T.thread_binding(WARP, thread="threadIdx.x") as lane,
            T.unroll(4) as pair,
            T.vectorized(2) as second,
        ):
            row, column = fragment_position(lane, pair * 2)
            T.buffer_store(shared, accumulator[0, pair * 2 + second], [row, column + second])

    def _promote_and_store(self, accumulator: Buffer, shared: Buffer) -> None:
        with T.thread_binding(WARP, thread="threadIdx.x") as lane, T.unroll(4) as pair:
            target = shared.ptr_to(list(fragment_position(lane, pair * 2)))
            T.evaluate(helper(f"{PROMOTE}_and_store", target, accumulator.ptr_to([0, pair * 2])))


def mma_source(instruction: Instruction) -> str:
    """`mma_sync`: one m16n8 instruction, on four accumulators, four registers of A and two of B."""
    wide, narrow = instruction.accumulator.ptx, instruction.operand.ptx
    kind, accumulators = accumulator_operands(instruction, 4)
    return f"""
HELPER void mma_sync({kind}* d, const void* a_fragment, const void* b_fragment) {{
  const uint32_t *a = (const uint32_t*)a_fragment, *b = (const uint32_t*)b_fragment;
  asm volatile("mma.sync.aligned.m16n8k{instruction.k}.row.col.{wide}.{narrow}.{narrow}.{wide}"
               " {register_list(0, 4)}, {register_list(4, 4)}, {register_list(8, 2)}, {register_list(0, 4)};"
               : {accumulators}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
"""
