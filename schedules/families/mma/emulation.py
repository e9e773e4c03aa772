"""Models of mma.cuh, fp16_sums.cuh, multistage.cuh and mma.sync."""

import numpy as np

from ...dtypes import Array
from ...emulator.helpers import HelperTable
from ...emulator.memory import Pointer
from ...emulator.state import Warp
from ...emulator.tensor_cores import from_lanes, multiply_add, to_lanes, x_from_lanes
from ...hardware import WARP
from ...rules.attention import emulation as attention_emulation
from ...rules.tiled import emulation as tiled_emulation
from ...rules.warp import emulation as warp_emulation

ADA_FP8_GROUP = 16  # products that are added at a time; Ada has the least precise fp8 mma.sync
HELPERS = HelperTable(warp_emulation.HELPERS | tiled_emulation.HELPERS | attention_emulation.HELPERS)


@HELPERS.per_warp
def ldmatrix(_: Warp, transposed: int, fragment: Pointer, row: Pointer, offset: int) -> None:
    matrices = (row + offset).read(np.uint16, 8).reshape(4, 8, 8)
    matrices = matrices.transpose(0, 2, 1) if transposed else matrices
    fragment.write(matrices.reshape(4, WARP, 2).transpose(1, 0, 2).reshape(WARP, 8), 8)


@HELPERS.per_warp
def ldmatrix_x2(_: Warp, transposed: int, fragment: Pointer, row: Pointer) -> None:
    matrices = row.read(np.uint16, 8)[:16].reshape(2, 8, 8)
    matrices = matrices.transpose(0, 2, 1) if transposed else matrices
    fragment.write(matrices.reshape(2, WARP, 2).transpose(1, 0, 2).reshape(WARP, 4), 4)


@HELPERS.per_warp
def warp_is_last_to_arrive(_: Warp, count: int, counter: Pointer) -> bool:
    arrived = counter.read(np.int32) + np.int32(1)
    counter.write(arrived % count)
    return bool(np.all(arrived == count))


@HELPERS.per_warp
def round_to_tf32(_: Warp, fragment: Pointer) -> None:
    bits = fragment.read(np.uint32, 4)
    rounded = (bits + np.uint32(0x1000)) & np.uint32(0xFFFFE000)
    fragment.write(np.where(np.isfinite(bits.view(np.float32)), rounded, bits), 4)


def _mma(warp: Warp, entries: Array, a: Pointer, b: Pointer) -> Array:
    dtype = warp.block.operand.numpy
    packed = 4 // dtype.itemsize  # elements in a register
    left = x_from_lanes(a.read(dtype, 4 * packed))
    right = b.read(dtype, 2 * packed).reshape(8, 4, 2, packed).transpose(0, 2, 1, 3).reshape(8, -1)
    return to_lanes(multiply_add(left, right, from_lanes(entries), warp.block.operand, ADA_FP8_GROUP))


@HELPERS.per_warp
def mma_sync(warp: Warp, accumulator: Pointer, a: Pointer, b: Pointer) -> None:
    accumulator.write(_mma(warp, accumulator.read(warp.block.accumulator.numpy, 4), a, b), 4)


@HELPERS.per_warp
def clear_fp16(_: Warp, unpromoted: Pointer) -> None:
    unpromoted.write(np.zeros(8, np.float16), 8)


@HELPERS.per_warp
def promote(warp: Warp, accumulator: Pointer, unpromoted: Pointer) -> None:
    accumulator.write(accumulator.read(np.float32, 8) + unpromoted.read(np.float16, 8), 8)
    clear_fp16(warp, unpromoted)


@HELPERS.per_warp
def promote_and_store(_: Warp, shared: Pointer, accumulator: Pointer, unpromoted: Pointer) -> None:
    shared.write(accumulator.read(np.float32, 2) + unpromoted.read(np.float16, 2), 2)


@HELPERS.per_warp
def mma_sync_promoted(warp: Warp, accumulator: Pointer, a: Pointer, b: Pointer) -> None:
    accumulator.write(accumulator.read(np.float32, 4) + _mma(warp, np.zeros((WARP, 4)), a, b), 4)
