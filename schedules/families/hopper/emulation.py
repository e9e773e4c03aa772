"""Models of hopper.cuh and wgmma."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...dtypes import Array, accumulator_type
from ...emulator.helpers import (
    CLUSTER,
    HelperTable,
    load_vector,
    require_previous_kernel,
    store_vector,
    syncthreads,
)
from ...emulator.interpreter import uniform
from ...emulator.memory import Fault, Pointer, Registers
from ...emulator.state import LANES, Block, Wait, Warp
from ...emulator.tensor_cores import from_lanes, multiply_add, to_lanes, x_from_lanes
from ...emulator.tma import MappedTensor, swizzle
from ...hardware import WARP
from ...rules.attention.emulation import HELPERS as ATTENTION
from ...rules.tiled.emulation import HELPERS as TILED
from ...rules.tiled.emulation import rounded, store_partials

HELPERS = HelperTable(TILED | ATTENTION | CLUSTER, store_staged=store_vector)
HELPERS.ignore("setmaxnreg_inc", "setmaxnreg_dec", "prefetch_tensormap", "tma_prefetch")


@dataclass
class Mbarrier:
    arrivals: int
    pending: int
    bytes: int = 0
    phase: int = 0
    is_fenced: bool = False  # until then, TMA and peer blocks may not see that it was initialised

    def update(self, arrived: int = 0, expected: int = 0) -> None:
        self.pending -= arrived
        self.bytes += expected
        if self.pending < 0:
            raise Fault("a barrier had more arrivals than it counts")
        if self.pending == 0 and self.bytes == 0:
            self.pending, self.phase = self.arrivals, self.phase ^ 1


def _mbarrier(block: Block, pointer: Pointer) -> Mbarrier:
    if pointer.offset not in block.barriers or all(warp.finished for warp in block.warps):
        raise Fault("a barrier was used before its block set it up, or after the block ended")
    barrier: Mbarrier = block.barriers[pointer.offset]
    return barrier


def _remote_mbarrier(block: Block, pointer: Pointer) -> Mbarrier:
    """As TMA or another block sees it."""
    if not (barrier := _mbarrier(block, pointer)).is_fenced:
        raise Fault("an mbarrier was used from outside its block with no fence after its initialisation")
    return barrier


@HELPERS.per_warp
def warp_index(warp: Warp) -> int:
    return warp.index


@HELPERS.per_warp
def elect_one(_: Warp) -> Any:
    return LANES == 0


@HELPERS.per_warp
def pipeline_slot(warp: Warp, stages: int, step: Any) -> int:
    return uniform(step, warp) % stages


@HELPERS.per_warp
def phase_parity(warp: Warp, stages: int, step: Any) -> int:
    return uniform(step, warp) // stages % 2


@HELPERS.per_warp
def bar_arrive(warp: Warp, _threads: int) -> None:
    warp.syncs += 1


@HELPERS.per_warp
def bar_sync(warp: Warp, _threads: int) -> Wait:
    return syncthreads(warp)


@HELPERS.per_lane
def mbarrier_init(warp: Warp, barrier: Pointer, arrivals: int) -> None:
    barrier.read(np.uint64)  # for its checks
    warp.block.barriers[barrier.offset] = Mbarrier(arrivals, arrivals)
    warp.unfenced_mbarriers.append(warp.block.barriers[barrier.offset])


@HELPERS.per_warp
def fence_mbarrier_init(warp: Warp) -> None:
    while warp.unfenced_mbarriers:
        warp.unfenced_mbarriers.pop().is_fenced = True


@HELPERS.per_lane
def mbarrier_arrive(warp: Warp, barrier: Pointer) -> None:
    _mbarrier(warp.block, barrier).update(arrived=1)


@HELPERS.per_lane
def mbarrier_arrive_cluster(warp: Warp, barrier: Pointer, rank: int) -> None:
    _remote_mbarrier(warp.block.cluster[rank], barrier).update(arrived=1)


@HELPERS.per_lane
def mbarrier_arrive_expect_tx(warp: Warp, barrier: Pointer, size: int) -> None:
    _mbarrier(warp.block, barrier).update(arrived=1, expected=size)


@HELPERS.per_warp
def mbarrier_wait(warp: Warp, pointer: Pointer, parity: int) -> Wait:
    barrier = _mbarrier(warp.block, pointer)
    return lambda: bool(barrier.phase != parity)


@HELPERS.per_warp
def mbarrier_wait_cluster(warp: Warp, barrier: Pointer) -> Wait:
    return mbarrier_wait(warp, barrier, 0)


@HELPERS.per_lane
def tma_load(
    warp: Warp, multicast: int, _evict_first: int, _rank: int, target: Pointer, tensor: MappedTensor,
    barrier: Pointer, peers: int, *where: int,
) -> None:  # fmt: skip
    require_previous_kernel(warp)
    addresses, values = tensor.shared_addresses(target), tensor.read(where)
    receivers = [block for rank, block in enumerate(warp.block.cluster) if peers >> rank & 1]
    for block in receivers if multicast else [warp.block]:
        Pointer(block.shared, addresses).write(values)
        _remote_mbarrier(block, barrier).update(expected=-values.nbytes)


@HELPERS.per_warp
def fence_proxy_async(warp: Warp) -> None:
    warp.has_unfenced_writes = False


@HELPERS.per_lane
def tma_store(warp: Warp, source: Pointer, tensor: MappedTensor, *where: int) -> None:
    if warp.has_unfenced_writes:
        raise Fault("TMA read shared memory that was written with no fence.proxy.async")
    staged = Pointer(source.memory, tensor.shared_addresses(source))
    warp.stores.open.append(lambda: tensor.write(where, staged.read(tensor.spec.dtype.numpy)))
    warp.stores.commit()


@HELPERS.per_warp
def tma_store_wait(warp: Warp, pending: int) -> None:
    warp.stores.wait(pending)


@HELPERS.per_warp
def matrix_descriptor(_: Warp, panel_bytes: int, tile: Pointer) -> int:
    return panel_bytes >> 4 << 16 | int(tile.offset) >> 4


def _described(warp: Warp, descriptor: int, rows: Any, transposed: int) -> Array:
    dtype = warp.block.operand
    start, panel = (descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4
    k = np.arange(32 // dtype.size)
    within = rows // 64 * panel + k * 128 + rows % 64 * 2 if transposed else rows * 128 + k * dtype.size
    return Pointer(warp.block.shared, swizzle(start + within, 128)).read(dtype.numpy)


@HELPERS.per_warp
def wgmma_fence(warp: Warp) -> None:
    for value in warp.variables.values():
        if isinstance(value, Registers):
            value.memory.needs_wgmma_fence = False


@HELPERS.per_warp
def fence_operands(_: Warp, _count: int, accumulator: Registers) -> None:
    accumulator.memory.needs_operand_fence = False


@HELPERS.per_warp
def wgmma(
    warp: Warp, n: int, x_transposed: int, y_transposed: int, accumulator: Registers, x: int | Registers,
    y: int, add: Any,
) -> None:  # fmt: skip
    if any(isinstance(each, Registers) and each.memory.needs_wgmma_fence for each in (accumulator, x)):
        raise Fault("wgmma was given registers with no wgmma.fence since their last ordinary use")
    accumulator.memory.needs_operand_fence = True
    operand = warp.block.operand

    def complete() -> None:
        if isinstance(x, Registers):
            left = x_from_lanes(x.columns(operand.numpy, 16 // operand.size))
        else:
            left = _described(warp, x, warp.index % 4 * 16 + np.arange(16)[:, None], x_transposed)
        right = _described(warp, y, np.arange(n)[:, None], y_transposed)
        entries = accumulator.columns(accumulator_type(operand).numpy, n // 2)
        before = from_lanes(entries) if add else np.zeros((16, n))
        entries[:] = to_lanes(multiply_add(left, right, before, operand))

    warp.wgmmas.open.append(complete)


@HELPERS.per_warp
def wgmma_commit(warp: Warp) -> None:
    warp.wgmmas.commit()


@HELPERS.per_warp
def wgmma_wait(warp: Warp, pending: int) -> None:
    warp.wgmmas.wait(pending)


@HELPERS.per_warp
def preload(warp: Warp, size: int, words: Pointer, source: Pointer) -> None:
    require_previous_kernel(warp)
    load_vector(warp, size, words, source, True)


@HELPERS.per_warp
def unpack(warp: Warp, size: int, target: Pointer, words: Pointer) -> None:
    target.write(words.read(np.uint8, size), size, warp.active)


@HELPERS.per_warp
def stmatrix(warp: Warp, bfloat: int, row: Pointer, values: Pointer) -> None:
    warp.has_unfenced_writes = True
    row.write(rounded(values, 8, bfloat).reshape(WARP, 4, 2).transpose(1, 0, 2).reshape(WARP, 8), 8)


@HELPERS.per_warp
def stmatrix_trans(warp: Warp, bfloat: int, column: Pointer, values: Pointer) -> None:
    warp.has_unfenced_writes = True
    by_row_pair_matrix = rounded(values, 8, bfloat).reshape(8, 4, 4, 2)
    column.write(by_row_pair_matrix.transpose(2, 1, 3, 0).reshape(WARP, 8), 8)


@HELPERS.per_warp
def st_async_partials(warp: Warp, target: Pointer, accumulator: Pointer, barrier: Pointer, rank: int) -> None:
    peer = warp.block.cluster[rank]
    store_partials(warp, Pointer(peer.shared, target.offset), accumulator)
    _remote_mbarrier(peer, barrier).update(expected=-WARP * 16)


@HELPERS.per_warp
def flag_release(_: Warp, flag: Pointer) -> None:
    flag.write(np.ones(1, np.int32))


@HELPERS.per_warp
def flag_acquire(_: Warp, flag: Pointer) -> Wait:
    def taken() -> bool:
        raised = bool(flag.read(np.int32)[0])
        flag.write(np.zeros(1, np.int32))
        return raised

    return taken
