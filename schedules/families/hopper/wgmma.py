"""The wgmma instruction: its shapes, the layout of its operands, and its PTX."""

from ...instructions import Instruction
from ...lowering.ptx import accumulator_operands, register_list

WGMMA_M = 64
WARPGROUP_WARPS = 4

# A tile in shared memory is cut into panels, whose rows are as wide as TMA's widest swizzle.
PANEL_ROW = 128  # bytes
SWIZZLE_ROWS = 8  # after which the swizzle repeats
SWIZZLE_ATOM = SWIZZLE_ROWS * PANEL_ROW


def wgmma_source(instruction: Instruction, n: int, transposed: tuple[bool, bool]) -> str:
    """`wgmma<N, X_TRANSPOSED, Y_TRANSPOSED>`, which adds to `d` or overwrites it."""
    wide, narrow = instruction.accumulator.ptx, instruction.operand.ptx
    count = n // 2
    kind, accumulators = accumulator_operands(instruction, count)
    flags = [] if instruction.operand.is_integer else [1, 1]  # neither operand is negated
    flags += [int(flag) for flag in transposed] if instruction.transposes else []
    return f"""
template <int N, int X_TRANSPOSED, int Y_TRANSPOSED>
HELPER void wgmma({kind}* d, int x, int y, bool add) {{
  asm volatile("{{ .reg .pred p; .reg .b64 x, y; setp.ne.b32 p, %{count + 2}, 0;"
               " mov.b64 x, {{%{count}, " DESCRIPTOR_HIGH "}};"
               " mov.b64 y, {{%{count + 1}, " DESCRIPTOR_HIGH "}};"
               " wgmma.mma_async.sync.aligned.m64n{n}k{instruction.k}.{wide}.{narrow}.{narrow}"
               " {register_list(0, count)},"
               " x, y, {", ".join(["p", *map(str, flags)])}; }}"
               : {accumulators}
               : "r"(x), "r"(y), "r"((int)add));
}}
"""


def wgmma_from_registers_source(instruction: Instruction, n: int, transposed: tuple[bool, bool]) -> str:
    """The same, where X is a fragment in four registers. Only 16-bit types have it."""
    wide, narrow, count = instruction.accumulator.ptx, instruction.operand.ptx, n // 2
    kind, accumulators = accumulator_operands(instruction, count)
    return f"""
template <int N, int X_TRANSPOSED, int Y_TRANSPOSED>
HELPER void wgmma({kind}* d, const int* x, int y, bool add) {{
  asm volatile("{{ .reg .pred p; .reg .b64 y; setp.ne.b32 p, %{count + 5}, 0;"
               " mov.b64 y, {{%{count + 4}, " DESCRIPTOR_HIGH "}};"
               " wgmma.mma_async.sync.aligned.m64n{n}k{instruction.k}.{wide}.{narrow}.{narrow}"
               " {register_list(0, count)},"
               " {register_list(count, 4)}, y, p, 1, 1, {transposed[1]:d}; }}"
               : {accumulators}
               : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y), "r"((int)add));
}}
"""
