"""Models of rows.cuh."""

from typing import Any

import numpy as np

from ....emulator.helpers import CLUSTER, HelperTable, lanes_where, require_previous_kernel
from ....emulator.memory import POISON, Fault, Pointer
from ....emulator.state import Wait, Warp
from ....hardware import WARP

HELPERS = HelperTable(CLUSTER)
HELPERS.ignore("pin_loads", "prefetch_line")
_COMBINERS = (np.add, np.maximum, np.minimum)


@HELPERS.per_warp
def load_piece(warp: Warp, size: int, _cache: int, target: Pointer, source: Pointer, inside: Any) -> None:
    require_previous_kernel(warp)
    reading = lanes_where(warp, inside)
    target.write(np.where(reading, source.read(np.uint8, size, reading), np.uint8(POISON)), size, warp.active)


@HELPERS.per_warp
def combine(_: Warp, code: int, a: Any, b: Any) -> Any:
    return _COMBINERS[code](a, b)


@HELPERS.per_warp
def combine_lanes(_: Warp, code: int, lanes: int, total: Pointer) -> None:
    groups = total.read(np.float32).reshape(-1, lanes)
    total.write(_COMBINERS[code].reduce(groups, axis=1).repeat(lanes).reshape(WARP, 1))


@HELPERS.per_warp
def combine_partials(_: Warp, code: int, count: int, total: Pointer, cells: Pointer) -> None:
    values = cells.read(np.float32, count, aligned=False)
    total.write(_COMBINERS[code].reduce(values, axis=-1, keepdims=True))


@HELPERS.per_lane
def expect_partials(warp: Warp, barrier: Pointer, size: int) -> None:
    """An mbarrier is modelled as the bytes that it still waits for."""
    warp.block.barriers[barrier.offset] = size


@HELPERS.per_warp
def send_partial(warp: Warp, cell: Pointer, total: Pointer, barrier: Pointer, rank: Any) -> None:
    values, offsets = total.read(np.float32), np.broadcast_to(cell.offset, (WARP, 1))
    for lane in np.flatnonzero(warp.active):
        peer = warp.block.cluster[rank[lane, 0]]
        if peer.barriers.get(barrier.offset, 0) < values.itemsize:
            raise Fault("a partial total was sent to a block that does not expect it")
        Pointer(peer.shared, offsets[lane, 0]).write(values[lane])
        peer.barriers[barrier.offset] -= values.itemsize


@HELPERS.per_warp
def wait_for_partials(warp: Warp, barrier: Pointer) -> Wait:
    return lambda: warp.block.barriers[barrier.offset] == 0
