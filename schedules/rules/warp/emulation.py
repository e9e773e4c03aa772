"""Models of warp.cuh."""

from typing import Any

import numpy as np

from ...emulator.helpers import PRELUDE, HelperTable, load_or_zero, load_vector
from ...emulator.memory import POISON, Pointer
from ...emulator.state import Warp

HELPERS = HelperTable(PRELUDE, copy_sync=load_vector)


@HELPERS.per_warp
def opaque(_: Warp, offset: int) -> int:
    return offset


@HELPERS.per_warp
def cp_async(
    warp: Warp, size: int, _bypass: int, base: Pointer, offset: int, source: Pointer, skip: int, inside: Any
) -> None:
    target, active = base + offset, warp.active
    data = load_or_zero(warp, size, source + skip, inside)
    target.write(np.full_like(data, POISON), size, active)  # it may land at any time from now on
    warp.copies.open.append(lambda: target.write(data, size, active))


@HELPERS.per_warp
def cp_async_commit(warp: Warp) -> None:
    warp.copies.commit()


@HELPERS.per_warp
def cp_async_wait(warp: Warp, pending: int) -> None:
    warp.copies.wait(pending)
