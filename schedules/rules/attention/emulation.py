"""Models of attention.cuh."""

from typing import Any

import numpy as np

from ...dtypes import Array
from ...emulator.helpers import HelperTable, lanes_where
from ...emulator.memory import Pointer
from ...emulator.state import LANES, Warp
from ...hardware import WARP
from ..tiled.emulation import rounded

HELPERS = HelperTable()


def _quads(x: Any) -> Array:
    return np.broadcast_to(x, (WARP, 1)).reshape(-1, 4)


@HELPERS.per_warp
def quad_max(_: Warp, x: Any) -> Array:
    return np.repeat(np.fmax.reduce(_quads(x), axis=1), 4)[:, None]


@HELPERS.per_warp
def quad_sum(_: Warp, x: Any) -> Array:
    return np.repeat(_quads(x).sum(axis=1), 4)[:, None]


@HELPERS.per_warp
def pack_fragment(_: Warp, bfloat: int, target: Pointer, values: Pointer) -> None:
    target.write(rounded(values, 8, bfloat), 8)


@HELPERS.per_warp
def store_fragments(warp: Warp, bfloat: int, row: Pointer, values: Pointer, inside: Any) -> None:
    quads = rounded(values, 4, bfloat).reshape(-1, 4, 2, 2).transpose(0, 2, 1, 3)
    (row + LANES % 4 * 8).write(quads.reshape(WARP, 4), 4, lanes_where(warp, inside))


@HELPERS.per_warp
def named_barrier_arrive(warp: Warp, threads: int, name: int) -> None:
    warp.block.named_barriers[name] += WARP


@HELPERS.per_warp
def count_arrival(warp: Warp, count: int, counter: Pointer) -> Array:
    earlier = counter.read(np.int32, 1, warp.active) + np.zeros((WARP, 1), np.int32)
    counter.write((earlier + 1) % count, 1, warp.active)
    return earlier
