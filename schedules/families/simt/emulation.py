"""Models of simt.cuh."""

from typing import Any

import numpy as np

from ...dtypes import accumulator_type
from ...emulator.helpers import PRELUDE, HelperTable, load_vector, store_vector
from ...emulator.memory import Pointer
from ...emulator.state import Warp
from ...hardware import WARP
from .rows import emulation as rows

HELPERS = HelperTable(PRELUDE | rows.HELPERS)


@HELPERS.per_warp
def warp_reduce(warp: Warp, lanes: int, accumulator: Pointer) -> None:
    values = accumulator.read(accumulator_type(warp.block.operand).numpy)
    accumulator.write(values.reshape(-1, lanes).sum(1, values.dtype).repeat(lanes).reshape(WARP, 1))


@HELPERS.per_warp
def store_partial(warp: Warp, target: Pointer, source: Pointer) -> None:
    store_vector(warp, 4, target, source, True)


@HELPERS.per_warp
def load_partial(warp: Warp, target: Pointer, source: Pointer, inside: Any) -> None:
    load_vector(warp, 4, target, source, inside)


@HELPERS.per_warp
def is_last_to_arrive(warp: Warp, count: int, counter: Pointer) -> Any:
    arrived = counter.read(np.int32, 1, warp.active) + np.ones((WARP, 1), np.int32)
    counter.write(arrived % count, 1, warp.active)
    return arrived == count
