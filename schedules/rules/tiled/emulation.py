"""Models of tiled.cuh, dequantize.cuh and norm.cuh."""

from typing import Any

import numpy as np

from ...dtypes import BFLOAT16, FLOAT8, FLOAT16, Array
from ...emulator.helpers import PRELUDE, HelperTable, lanes_where, load_vector, require_previous_kernel
from ...emulator.memory import Pointer
from ...emulator.state import LANES, Wait, Warp
from ...hardware import WARP

HELPERS = HelperTable(PRELUDE)


def rounded(values: Pointer, count: int, bfloat: int) -> Array:
    return values.read(np.float32, count).astype((BFLOAT16 if bfloat else FLOAT16).numpy)


@HELPERS.per_warp
def store_pair(warp: Warp, size: int, bfloat: int, target: Pointer, values: Pointer) -> None:
    warp.has_unfenced_writes |= target.memory is warp.block.shared
    target.write(rounded(values, 2, bfloat) if size == 2 else values.read(np.uint32, 2), 2, warp.active)


@HELPERS.per_warp
def store_partials(_: Warp, target: Pointer, accumulator: Pointer) -> None:
    target.write(accumulator.read(np.uint32, 4), 4)


@HELPERS.per_warp
def add_partials(warp: Warp, accumulator: Pointer, source: Pointer) -> None:
    dtype = np.int32 if warp.block.operand.is_integer else np.float32
    accumulator.write(accumulator.read(dtype, 4) + source.read(dtype, 4), 4)


@HELPERS.per_warp
def load_scale(warp: Warp, target: Pointer, source: Pointer) -> None:
    require_previous_kernel(warp)
    load_vector(warp, 4, target, source, True)


@HELPERS.per_warp
def load_word(_: Warp, source: Pointer) -> int:
    """Every lane asks for the same one."""
    return int(source.read(np.int32).item())


@HELPERS.per_warp
def store_word(warp: Warp, target: Pointer, value: Any) -> None:
    target.write(np.asarray(value, np.int32), 1, warp.active)


@HELPERS.per_warp
def from_lane(_: Warp, lane: int, value: Any) -> int:
    return int(np.broadcast_to(value, (WARP, 1))[lane, 0])


@HELPERS.per_warp
def warp_inclusive_sum(_: Warp, value: Any) -> Array:
    return np.cumsum(np.broadcast_to(value, (WARP, 1)), axis=0)


@HELPERS.per_warp
def load_words(warp: Warp, count: int, target: Pointer, source: Pointer) -> None:
    load_vector(warp, 4 * count, target, source, True)


@HELPERS.per_warp
def dequantize(
    warp: Warp, bits: int, is_float: int, zero_points: int, _bfloat: int, fragment: Pointer, words: Pointer,
    scales: Pointer,
) -> None:  # fmt: skip
    dtype, register, per_word = warp.block.operand.numpy, np.arange(8) // 2, 16 // bits
    shift = np.arange(8) % 2 * 16 + register % per_word * bits
    codes = (words.read(np.uint32, bits // 4)[:, register // per_word] >> shift & 2**bits - 1).astype(
        np.uint8
    )
    factors = scales.read(dtype, 2 + 2 * zero_points).astype(np.float32)
    zeros = factors[:, 2 + register % 2] if zero_points else 0 if is_float else 2 ** (bits - 1)
    values = (codes.view(FLOAT8.numpy) if is_float else codes).astype(np.float32)
    fragment.write(((values - zeros) * factors[:, register % 2]).astype(dtype), 8)


@HELPERS.per_warp
def add_squares(warp: Warp, _bfloat: int, total: Pointer, chunk: Pointer) -> None:
    values = chunk.read(warp.block.operand.numpy, 8).astype(np.float32)
    total.write(total.read(np.float32) + np.square(values).sum(axis=1, keepdims=True))


@HELPERS.per_warp
def store_row_sum(warp: Warp, lanes: int, target: Pointer, share: Pointer, writes: Any) -> None:
    sums = share.read(np.float32).reshape(-1, lanes).sum(axis=1)
    target.write(sums[LANES // lanes], 1, lanes_where(warp, writes))


@HELPERS.per_warp
def load_row_sum(warp: Warp, source: Pointer) -> Array:
    return source.read(np.float32, 1, warp.active)


@HELPERS.per_warp
def named_barrier_sync(warp: Warp, threads: int, number: int) -> Wait:
    arrivals = warp.block.named_barriers
    arrivals[number] += WARP
    needed = arrivals[number] + -arrivals[number] % threads
    return lambda: arrivals[number] >= needed
