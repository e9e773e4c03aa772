"""How wmma and mma kernels read each operand: gathered where it lies, or from a packed copy."""

import contextlib
import dataclasses
import math
from collections.abc import Collection

from ...dag import Contraction, Operand
from ...dag.joining import joined, with_joined_epilogue
from ...dag.packing import by_taps, packed
from ...errors import InputError
from ...instructions import Instruction
from ...lowering.layout import CHUNK
from .pipeline import SMALLEST_ASYNC_COPY

NARROWEST_TILE = 16  # that every instruction covers


def lay_out_operands(
    product: Contraction, instruction: Instruction, packs: bool, frozen: Collection[str]
) -> Contraction:
    if not instruction.transposes:
        product = product.map_operands(lambda x: dataclasses.replace(x, transposed=False))
    if packs and any(map(_is_scattered, product.operands)):
        with contextlib.suppress(InputError):  # an operand that cannot be packed can still be gathered
            product = _with_packed_copies(product)
    product = product.map_operands(lambda x: joined(x, NARROWEST_TILE) or x)
    product = product.map_operands(lambda x: _widest(x) if x.is_made_from(frozen) else x)
    return with_joined_epilogue(product)


def _widest(x: Operand) -> Operand:
    """A copy of frozen weights costs a call nothing, so one is made wherever it widens their loads."""
    chunk = CHUNK // x.dtype.size
    if x.source or x.concatenation:
        return x
    try:
        copy = packed(x, chunk)
    except InputError:
        return x
    is_wider = math.gcd(copy.contiguous, chunk) > math.gcd(x.contiguous, chunk)
    return copy if is_wider or not x.in_memory else x


def _with_packed_copies(product: Contraction) -> Contraction:
    size, channels = product.a.dtype.size, by_taps(product, 1).a.k.run
    granule = next((n for n in (SMALLEST_ASYNC_COPY, 8) if channels * size <= n), CHUNK) // size
    return by_taps(product, granule).map_operands(lambda x: packed(x, granule) if _is_scattered(x) else x)


def _is_scattered(x: Operand) -> bool:
    """Whether it is too finely spread for cp.async. A plain matrix with odd rows is left as it is."""
    # A run of three channels is six bytes long, and still allows no load of four.
    vector = x.contiguous if x.transposed else math.gcd(x.contiguous, CHUNK)
    if not x.in_memory or vector * x.dtype.size >= SMALLEST_ASYNC_COPY:
        return False
    across, along = (fold.dimensions(x.in_memory.offset) for fold in x.stored(x.position, x.k))
    is_plain = len(across) <= 1 and [each.stride for each in along] in ([], [1]) and not x.in_memory.limits
    return not is_plain
