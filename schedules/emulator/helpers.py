"""How a device helper is modelled, and the models of those in prelude.cuh, which every kernel has."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..hardware import WARP
from .memory import EitherPointer, Fault, Pointer
from .state import Wait, Warp

F = TypeVar("F", bound=Callable[..., Any])


class HelperTable(dict[str, Callable[..., Any]]):
    """Its decorators add a model under the function's own name."""

    def per_warp(self, function: F) -> F:
        self[function.__name__] = function
        return function

    def per_lane(self, function: F) -> F:
        """Each active lane runs it for itself."""

        def each_lane(warp: Warp, *args: Any) -> None:
            for lane in range(WARP) if warp.active is None else np.flatnonzero(warp.active):
                function(warp, *(_of_lane(value, int(lane)) for value in args))

        self[function.__name__] = each_lane
        return function

    def ignore(self, *names: str) -> None:
        """These steer the hardware in ways that change no result."""
        self.update(dict.fromkeys(names, lambda *_: None))


def _of_lane(value: Any, lane: int) -> Any:
    if isinstance(value, Pointer):
        return Pointer(value.memory, _of_lane(value.offset, lane))
    return int(value[lane, 0]) if isinstance(value, np.ndarray) and value.ndim else value


PRELUDE = HelperTable()
PRELUDE.ignore("griddep_launch_dependents")


@PRELUDE.per_warp
def griddep_wait(warp: Warp) -> None:
    warp.overlaps_previous_kernel = False


def require_previous_kernel(warp: Warp) -> None:
    if warp.overlaps_previous_kernel:
        raise Fault("global memory was read before griddepcontrol.wait")


@PRELUDE.per_warp
def syncwarp(_: Warp) -> None:
    """A warp's lanes run in step here."""


@PRELUDE.per_warp
def syncthreads(warp: Warp) -> Wait:
    warp.syncs += 1
    return lambda: all(other.syncs >= warp.syncs for other in warp.block.warps)


@PRELUDE.per_warp
def select_pointer(_: Warp, first: Any, a: Pointer, b: Pointer) -> Pointer | EitherPointer:
    if np.all(first) or not np.any(first):
        return a if np.all(first) else b
    return EitherPointer(first, a, b)


def lanes_where(warp: Warp, condition: Any) -> NDArray[np.bool_]:
    holds = np.broadcast_to(np.asarray(condition, bool), (WARP, 1))
    return holds if warp.active is None else holds & warp.active


def load_or_zero(warp: Warp, size: int, source: Pointer, inside: Any) -> NDArray[np.uint8]:
    reading = lanes_where(warp, inside)
    return np.where(reading, source.read(np.uint8, size, reading), np.uint8(0))


@PRELUDE.per_warp
def load_vector(warp: Warp, size: int, target: Pointer, source: Pointer, inside: Any) -> None:
    target.write(load_or_zero(warp, size, source, inside), size, warp.active)


@PRELUDE.per_warp
def load_coherent(warp: Warp, size: int, target: Pointer, source: Pointer) -> None:
    require_previous_kernel(warp)
    load_vector(warp, size, target, source, True)


@PRELUDE.per_warp
def store_vector(warp: Warp, size: int, target: Pointer, source: Pointer, inside: Any) -> None:
    target.write(source.read(np.uint8, size), size, lanes_where(warp, inside))


CLUSTER = HelperTable()  # the barrier of a cluster's blocks, for the kernels that have clusters


@CLUSTER.per_warp
def cluster_arrive(warp: Warp) -> None:
    warp.joined_cluster = True


@CLUSTER.per_warp
def cluster_wait(warp: Warp) -> Wait:
    return lambda: all(other.joined_cluster for block in warp.block.cluster for other in block.warps)
