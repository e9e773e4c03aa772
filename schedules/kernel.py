"""A built candidate: plain data that is enough to launch it without TVM."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from .dtypes import TFLOAT32, DType

Dim3: TypeAlias = tuple[int, int, int]

PACK = "pack"  # begins the name of the GPU kernel that packs operands
# These workspaces are zeroed once, and each call leaves them so. A GPU's others may start with any content.
COUNTERS = ("flags", "arrivals")
PREPARE = f"{PACK}_weights"  # begins the name of the function that packs constant weights, once
CPU_PREPARE, CPU_RUN = PREPARE, "dense"  # a CPU's functions, of which the second is timed
ROWS, KEYS = "rows", "keys"  # the int32 arguments that are a run-time M, or queries, and run-time keys
SWIZZLES = (32, 64, 128)  # bytes


@dataclass(frozen=True)
class Size:
    """`factor` times each of some run-time `extents`, which are ROWS or KEYS."""

    factor: int
    extents: tuple[str, ...]

    def __mul__(self, other: "int | Size") -> "Size":
        other = Size(other, ()) if isinstance(other, int) else other
        return Size(self.factor * other.factor, self.extents + other.extents)

    __rmul__ = __mul__

    def at(self, rows: int, keys: int) -> int:
        return self.factor * math.prod(rows if x == ROWS else keys for x in self.extents)


def sizes_at(sizes: Iterable[int | Size], rows: int = 0, keys: int = 0) -> tuple[int, ...]:
    return tuple(x.at(rows, keys) if isinstance(x, Size) else x for x in sizes)


@dataclass(frozen=True)
class Window:
    """The bounding box of TMA's im2col mode: where a filter's windows start, innermost dimension first."""

    lower: tuple[int, ...]  # the first corner
    upper: tuple[int, ...]  # the last, counted from the image's last pixel
    steps: tuple[int, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, encoded at launch when the address is known."""

    tensor: str
    dtype: DType
    shape: tuple[int | Size, ...]  # innermost first
    strides: tuple[int | Size, ...]  # elements
    box: tuple[int, ...]  # of one copy, outermost first; rows that have a swizzle's width are swizzled
    window: Window | None = None  # with one, a box's rows are the same tap of successive windows
    clips_box: bool = False  # whether the box has no more rows than a run-time M

    def at(self, rows: int, keys: int = 0) -> Self:
        shape, strides = (sizes_at(x, rows, keys) for x in (self.shape, self.strides))
        box = (min(self.box[0], rows), *self.box[1:]) if self.clips_box else self.box
        return replace(self, shape=shape, strides=strides, box=box, clips_box=False)

    @property
    def swizzle(self) -> int | None:
        row_bytes = self.box[-1] * self.dtype.size
        widths = SWIZZLES if len(self.box) == 2 else SWIZZLES[-1:]  # a deeper box's short rows are scales
        return row_bytes if row_bytes in widths else None

    # The rest is as the driver's encoders take it.
    @property
    def byte_strides(self) -> list[int | Size]:
        return [stride * self.dtype.size for stride in self.strides[1:]]

    @property
    def box_shape(self) -> list[int]:
        return [*self.box[::-1], *[1] * (len(self.shape) - len(self.box))]

    @property
    def steps(self) -> list[int]:
        return [1, *self.window.steps, 1] if self.window else [1] * len(self.shape)

    @property
    def enumerators(self) -> list[str]:
        """The type, interleave, swizzle, L2 promotion and fill. TMA moves bits, but rounds tf32."""
        kind = "TFLOAT32" if self.dtype == TFLOAT32 else f"UINT{8 * self.dtype.size}"
        swizzle = f"SWIZZLE_{self.swizzle}B" if self.swizzle else "SWIZZLE_NONE"
        names = f"DATA_TYPE_{kind}", "INTERLEAVE_NONE", swizzle, "L2_PROMOTION_L2_128B", "FLOAT_OOB_FILL_NONE"
        return [f"CU_TENSOR_MAP_{name}" for name in names]


@dataclass(frozen=True)
class RowTiles:
    """How a grid follows a run-time M: every so many `rows` need so many `blocks`."""

    rows: int
    blocks: int


@dataclass(frozen=True)
class Launch:
    function: str
    arguments: tuple[str | int | TensorMap, ...]  # a name is ROWS, KEYS, or stands for an address
    grid: Dim3
    block: Dim3
    shared_bytes: int
    cluster: int = 1
    dependent: bool = False  # may start before the kernel ahead of it in the stream has ended
    row_tiles: RowTiles | None = None  # with them, `grid` is the most that it may be

    def at(self, rows: int, keys: int = 0) -> Self:
        """The launch for one value of each run-time length."""
        lengths: dict[str | int, int] = {ROWS: rows, KEYS: keys}
        arguments = [
            x.at(rows, keys) if isinstance(x, TensorMap) else lengths.get(x, x) for x in self.arguments
        ]
        x, y, z = self.grid
        if tiles := self.row_tiles:
            x = min(x, -(-rows // tiles.rows) * tiles.blocks)
        return replace(self, arguments=tuple(arguments), grid=(x, y, z), row_tiles=None)

    @property
    def tensors(self) -> set[str]:
        """The names of the tensors and workspaces that it touches."""
        names = (x.tensor if isinstance(x, TensorMap) else x for x in self.arguments)
        return {x for x in names if isinstance(x, str) and x not in (ROWS, KEYS)}


@dataclass(frozen=True)
class Prepare:
    """The launch that packs frozen weights. It runs once, and every call then reads the copy."""

    launch: Launch
    packed: str  # the copy's name. It is no workspace: whoever prepares a kernel owns its memory.
    bytes: int


@dataclass(frozen=True)
class Kernel:
    source: str
    launches: tuple[Launch, ...]
    workspaces: tuple[tuple[str, int], ...]  # name and bytes
    cubin: bytes = b""
    prepare: Prepare | None = None

    @property
    def all_launches(self) -> tuple[Launch, ...]:
        return (self.prepare.launch, *self.launches) if self.prepare else self.launches

    def edges_of(self, rows: range | None) -> list[int]:
        """The values of a run-time M, below the most, at which a mistake would show.

        They are the least, and those on either side of the first and the last edge of a tile.
        """
        if not rows:
            return []
        found = {rows[0]}
        for tile in {x.row_tiles.rows for x in self.launches if x.row_tiles}:
            first, last = -(-rows[0] // tile) * tile, (rows[-1] - 1) // tile * tile
            found |= {first - 1, first, first + 1, last, last + 1}
        return sorted(x for x in found | {rows[-1] - 1} if x in rows[:-1])

    @property
    def follows_others(self) -> bool:
        """Whether it may overlap a caller's kernel. On one SM, both must have the same L1 carve-out."""
        return self.launches[0].dependent


@dataclass(frozen=True, kw_only=True)
class ObjectCode(Kernel):
    """A CPU's kernel, from LLVM IR. Both functions take the tensors' addresses, then the workspaces'."""

    code: bytes  # a relocatable ELF file
