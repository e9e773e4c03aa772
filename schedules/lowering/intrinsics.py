"""Tensor intrinsics for wmma and mma, registered when a schedule first needs them.

TVM's own collection takes tens of seconds to import, and has no 32x8x16 or 8x32x16 shape.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from tvm import tirx
from tvm.s_tir import TensorIntrin
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from ..dtypes import TFLOAT32
from ..hardware import WARP
from ..instructions import Instruction
from .ir import SHARED, Buffer, helper
from .layout import CHUNK, fragment_position

Role: TypeAlias = Literal["fill", "load_a", "load_b", "multiply", "store"]
KINDS = ("matrix_a", "matrix_b")


def fragment_scope(instruction: Instruction, kind: str) -> str:
    """The memory scope of a fragment.

    An mma fragment is a thread-private tile of which a lane uses only the start of the first row;
    the compiler drops the rest. TVM's "warp" scope is meant for this, but it leaves lane-dependent
    indices, which push fragments into local memory.
    """
    return "local" if instruction.unit == "mma" else f"wmma.{kind}"


@dataclass(frozen=True)
class _Tile:
    """One argument of an intrinsic."""

    shape: tuple[int, int]
    dtype: str
    scope: str


@dataclass(frozen=True)
class Fragments:
    """The five intrinsics of one instruction, shape and pair of operand layouts."""

    instruction: Instruction
    m: int
    n: int
    transposed: tuple[bool, bool]

    def intrinsic(self, role: Role) -> str:
        """The name to tensorize with."""
        return _register(self, role)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.m, self.n, self.instruction.k

    def stored(self, side: int, position: Any, k: Any) -> tuple[Any, Any]:
        return (k, position) if self.transposed[side] else (position, k)

    def operand(self, side: int, in_shared: bool = False) -> _Tile:
        scope = SHARED if in_shared else fragment_scope(self.instruction, KINDS[side])
        shape = self.stored(side, self.shape[side], self.instruction.k)
        return _Tile(shape, self.instruction.operand.storage, scope)

    def sums(self, in_shared: bool = False) -> _Tile:
        scope = SHARED if in_shared else fragment_scope(self.instruction, "accumulator")
        return _Tile((self.m, self.n), self.instruction.accumulator.storage, scope)


@functools.cache
def _register(f: Fragments, role: Role) -> str:
    unit = _Mma(f) if f.instruction.unit == "mma" else _Wmma(f)
    loops = _Loops(f)
    bodies: list[Callable[..., None]]
    if role == "fill":
        tiles, bodies = [f.sums()], [x.fill for x in (loops, unit)]
    elif role == "multiply":
        tiles, bodies = [f.operand(0), f.operand(1), f.sums()], [x.multiply for x in (loops, unit)]
    elif role == "store":
        tiles, bodies = [f.sums(), f.sums(in_shared=True)], [loops.copy, unit.store]
    else:
        side = int(role == "load_b")
        tiles = [f.operand(side, in_shared=True), f.operand(side)]
        bodies = [loops.copy, functools.partial(unit.load, side)]
    name = f"heron_tune.{f.instruction.unit}.{f.instruction.operand.name}.{f.shape}.{f.transposed}.{role}"
    pattern, replacement = (_function(tiles, body, role == "multiply") for body in bodies)
    TensorIntrin.register(name, pattern, replacement, override=True)
    return name


def _function(tiles: list[_Tile], body: Callable[..., None], accumulates: bool) -> Any:
    """A function that writes the last of `tiles` and reads the others, wherever they lie."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        buffers = [
            T.match_buffer(
                T.arg(f"tile{index}", T.handle()),
                tile.shape,
                tile.dtype,
                scope=tile.scope,
                offset_factor=1,
                strides=[tirx.Var("pitch", "int32"), tirx.Var("stride", "int32")],
            )
            for index, tile in enumerate(tiles)
        ]
        *read, written = (b[0 : b.shape[0], 0 : b.shape[1]] for b in buffers)
        with T.sblock("root"):
            T.reads(*[written] * accumulates, *read)
            T.writes(written)
            body(*buffers)
    return builder.get()


@dataclass(frozen=True)
class _Loops:
    """What each intrinsic means, in plain loops: the pattern that tensorize matches."""

    f: Fragments

    @contextlib.contextmanager
    def _each(self, kinds: str, *extents: Any) -> Iterator[Any]:
        with T.grid(*extents) as loops, T.sblock("element"):
            yield T.axis.remap(kinds, list(loops))

    def fill(self, sums: Buffer) -> None:
        with self._each("SS", *sums.shape) as index:
            T.buffer_store(sums, tirx.const(0, str(sums.dtype)), index)

    def copy(self, source: Buffer, target: Buffer) -> None:
        with self._each("SS", *source.shape) as index:
            T.buffer_store(target, source[tuple(index)], index)

    def multiply(self, a: Buffer, b: Buffer, sums: Buffer) -> None:
        with self._each("SSR", *self.f.shape) as (i, j, k):
            left, right = a[self.f.stored(0, i, k)], b[self.f.stored(1, j, k)]
            product = left.astype(str(sums.dtype)) * right.astype(str(sums.dtype))
            T.buffer_store(sums, sums[i, j] + product, [i, j])


@dataclass(frozen=True)
class _Wmma:
    f: Fragments

    def _fragment(self, tile: Buffer) -> tuple[Any, Any]:
        """The array of fragments that `tile` belongs to, and its row-major index there."""
        (rows, columns), pitch, offset = tile.shape, tile.strides[0], tile.elem_offset
        return tile.data, offset // (pitch * rows) * (pitch // columns) + offset % pitch // columns

    def _call(self, name: str, tile: Buffer, *args: Any) -> None:
        array, index = self._fragment(tile)
        T.evaluate(tirx.call_intrin("void", f"tirx.{name}", array, *self.f.shape, index, *args))

    def fill(self, sums: Buffer) -> None:
        self._call("tvm_fill_fragment", sums, tirx.const(0, str(sums.dtype)))

    def load(self, side: int, shared: Buffer, fragment: Buffer) -> None:
        major = "row_major" if self.f.transposed[side] == bool(side) else "col_major"
        self._call("tvm_load_matrix_sync", fragment, shared.ptr_to([0, 0]), shared.strides[0], major)

    def multiply(self, a: Buffer, b: Buffer, sums: Buffer) -> None:
        args = [part for tile in (sums, a, b, sums) for part in self._fragment(tile)]
        T.evaluate(tirx.call_intrin("void", "tirx.tvm_mma_sync", *args))

    def store(self, sums: Buffer, shared: Buffer) -> None:
        self._call("tvm_store_matrix_sync", sums, shared.ptr_to([0, 0]), shared.strides[0], "row_major")


@dataclass(frozen=True)
class _Mma:
    f: Fragments

    @property
    def _chunk(self) -> int:
        return CHUNK // self.f.instruction.operand.size

    def fill(self, sums: Buffer) -> None:
        with T.unroll(8) as entry:
            T.buffer_store(sums, tirx.const(0, str(sums.dtype)), [0, entry])

    def load(self, side: int, shared: Buffer, fragment: Buffer) -> None:
        with T.thread_binding(WARP, thread="threadIdx.x") as lane:
            # Lanes 8q to 8q + 7 name the rows of quadrant q. A's run down first, and B's along k.
            halves = (lane // 8 % 2, lane // 16)
            down, right = self.f.stored(side, halves[side], halves[1 - side])
            row = shared.ptr_to([down * 8 + lane % 8, right * self._chunk])
            name = f"load_matrices<{self.f.transposed[side]:d}>"
            T.evaluate(helper(name, fragment.ptr_to([0, 0]), row))
        if self.f.instruction.operand == TFLOAT32:
            T.evaluate(helper("round_to_tf32", fragment.ptr_to([0, 0])))

    def multiply(self, a: Buffer, b: Buffer, sums: Buffer) -> None:
        for half in range(2):
            columns = b.ptr_to([0, half * self._chunk // 2])
            T.evaluate(helper("mma_sync", sums.ptr_to([0, half * 4]), a.ptr_to([0, 0]), columns))

    def store(self, sums: Buffer, shared: Buffer) -> None:
        with (
            T.thread_binding(WARP, thread="threadIdx.x") as lane,
            T.unroll(4) as pair,
            T.vectorized(2) as second,
        ):
            row, column = fragment_position(lane, pair * 2)
            T.buffer_store(shared, sums[0, pair * 2 + second], [row, column + second])
