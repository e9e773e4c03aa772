"""Device functions for the mma and wgmma instructions, written out from their data."""

from ..instructions import Instruction


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + index}" for index in range(count)) + "}"


def _sums(instruction: Instruction, count: int) -> tuple[str, str]:
    """The C type of the accumulators, and their list as operands of an asm statement."""
    kind, letter = ("int", "r") if instruction.accumulator.is_integer else ("float", "f")
    return kind, ", ".join(f'"+{letter}"(d[{index}])' for index in range(count))


def mma_source(instruction: Instruction) -> str:
    """`mma_sync`: one m16n8 instruction, on four sums, four registers of A and two of B."""
    wide, narrow = instruction.accumulator.ptx, instruction.operand.ptx
    kind, sums = _sums(instruction, 4)
    return f"""
HELPER void mma_sync({kind}* d, const void* a_fragment, const void* b_fragment) {{
  const uint32_t *a = (const uint32_t*)a_fragment, *b = (const uint32_t*)b_fragment;
  asm volatile("mma.sync.aligned.m16n8k{instruction.k}.row.col.{wide}.{narrow}.{narrow}.{wide}"
               " {_registers(0, 4)}, {_registers(4, 4)}, {_registers(8, 2)}, {_registers(0, 4)};"
               : {sums}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
"""


def wgmma_source(instruction: Instruction, n: int, transposed: tuple[bool, bool]) -> str:
    """`wgmma<N, X_TRANSPOSED, Y_TRANSPOSED>`, which adds to `d` or overwrites it."""
    wide, narrow = instruction.accumulator.ptx, instruction.operand.ptx
    count = n // 2
    kind, sums = _sums(instruction, count)
    flags = [] if instruction.operand.is_integer else [1, 1]  # neither operand is negated
    flags += [int(flag) for flag in transposed] if instruction.transposes else []
    return f"""
template <int N, int X_TRANSPOSED, int Y_TRANSPOSED>
HELPER void wgmma({kind}* d, int x, int y, bool add) {{
  asm volatile("{{ .reg .pred p; .reg .b64 x, y; setp.ne.b32 p, %{count + 2}, 0;"
               " mov.b64 x, {{%{count}, " DESCRIPTOR_HIGH "}};"
               " mov.b64 y, {{%{count + 1}, " DESCRIPTOR_HIGH "}};"
               " wgmma.mma_async.sync.aligned.m64n{n}k{instruction.k}.{wide}.{narrow}.{narrow}"
               " {_registers(0, count)},"
               " x, y, {", ".join(["p", *map(str, flags)])}; }}"
               : {sums}
               : "r"(x), "r"(y), "r"((int)add));
}}
"""
