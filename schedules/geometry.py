"""What every family tells its analytic model about a point.

A family fills these in with expressions of its knobs. `evaluate` turns each into a column of numbers.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .hardware import LINE
from .space import Term, Values

Column: TypeAlias = NDArray[np.float64]  # one value for each point of a batch
T = TypeVar("T", covariant=True)  # Term or Column

# Defaults are always terms, which mypy cannot know.
_ZERO: Any = 0
_ONE: Any = 1
_LINE: Any = LINE


@dataclass(frozen=True)
class Load(Generic[T]):
    """The copy of one operand from global to shared memory."""

    elements: T  # in one refill
    row_bytes: T  # contiguous in global memory
    pitch_bytes: T  # between rows in shared memory
    vector: T  # elements that one thread moves at a time
    swizzled: T = _ZERO
    multicast: T = _ONE  # blocks that one load serves
    evict_first: T = _ZERO
    bypass_l1: T = _ZERO
    alignment: T = _LINE  # bytes, of its rows in global memory, up to a line


@dataclass(frozen=True)
class Store(Generic[T]):
    """The way from the accumulators to global memory."""

    vector: T  # elements that one thread writes at a time
    row_bytes: T  # contiguous in global memory
    pitch_bytes: T = _ZERO  # of the staging buffer; 0 where banks cannot conflict
    alignment: T = _LINE  # bytes, of the output's rows, up to a line
    preloaded: T = _ZERO  # the epilogue's inputs, as large as the output, that are loaded before the mainloop


@dataclass(frozen=True)
class Pack(Generic[T]):
    """The kernel that makes one operand's packed copy."""

    bytes: T
    threads: T
    loads: T  # for a thread
    stores: T
    lanes: T  # side by side in a row
    read_pitch: T  # bytes between those lanes' loads
    write_pitch: T  # bytes between the stores of one group of lanes and the next


@dataclass(frozen=True)
class Geometry(Generic[T]):
    tile: tuple[T, T, T]  # a block's extents along i, j and k
    warp_tile: tuple[T, T]  # outputs that share one read of the operands
    tiles: T  # output tiles, including those that only fill up a cluster
    k_steps: T  # for one tile in one block
    blocks: T
    threads: T
    math_warps: T  # that work on one tile
    registers: T  # for a thread; an estimate
    shared_bytes: T
    stages: T
    loads: tuple[Load[T], Load[T]]
    store: Store[T]
    split: T = _ONE
    cluster: T = _ONE
    raster: T = _ONE
    prefetch: T = _ZERO
    ping_pong: T = _ZERO
    stream_k: T = _ZERO
    grid_split: T = _ZERO  # 1 if a tile's blocks meet in global memory, and share the adding up
    reuses_slots: T = _ZERO  # 1 if a cluster's blocks wait for each other before they send their partials
    unroll: T = _ONE
    packs: tuple[Pack[T], ...] = ()
    dependent_launch: T = _ZERO  # 1 if it sets up while the previous kernel ends, 2 if it also prefetches
    promote: T = _ZERO  # k steps between promotions of fp16 sums to fp32; 0 for none
    squared_chunks: T = _ZERO  # of 16 bytes, that a thread adds to a folded norm in each k step
    serpentine: T = _ZERO  # 1 if successive mma.sync share their B
    uniform_slots: T = _ZERO  # 1 if no thread works out a slot's addresses for itself

    @property
    def tiling(self) -> list[T]:
        """The choices that divide the work. The other knobs are minor beside them."""
        cluster = self.split, self.loads[0].multicast, self.loads[1].multicast
        return [
            *self.tile[:2],
            *self.warp_tile,
            *cluster,
            self.ping_pong,
            self.stream_k,
            self.grid_split,
        ]


def evaluate(geometry: Geometry[Term], values: Values) -> Geometry[Column]:
    """The result has the same class, so a family's own fields come along."""

    def convert(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(convert, item))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return type(item)(**{name: convert(field) for name, field in vars(item).items()})
        return values[item].astype(np.float64)

    columns: Geometry[Column] = convert(geometry)
    return columns
