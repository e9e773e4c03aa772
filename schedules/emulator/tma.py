"""Which elements a TMA box covers, and where they lie in shared memory."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import Array
from ..kernel import TensorMap, Window, sizes_at
from .memory import Fault, Memory, Pointer

LARGEST_BOX = 256


def swizzle(address: Any, row_bytes: int) -> Any:
    return address ^ ((address >> 7) % (row_bytes // 16) << 4)


@dataclass(frozen=True)
class MappedTensor:
    spec: TensorMap
    memory: Memory

    def shared_addresses(self, start: Pointer) -> Any:
        spec = self.spec
        if start.offset % 128 or max(spec.box) > LARGEST_BOX:
            raise Fault("a TMA box is misaligned or too large")
        addresses = start.offset + np.arange(math.prod(spec.box)).reshape(spec.box) * spec.dtype.size
        return swizzle(addresses, spec.swizzle) if spec.swizzle else addresses

    def read(self, where: Sequence[int]) -> Array:
        elements, inside = self._covered(where)
        values = elements.read(self.spec.dtype.numpy, active=inside)
        return np.where(inside, values, np.zeros_like(values))

    def write(self, where: Sequence[int], values: Array) -> None:
        elements, inside = self._covered(where)
        elements.write(values, active=inside)

    def _covered(self, where: Sequence[int]) -> tuple[Pointer, Any]:
        spec = self.spec
        if any(x * spec.dtype.size % 16 for x in (where[0], *sizes_at(spec.strides[1:]))):
            raise Fault("a TMA box is misaligned in its tensor")
        across, *down = np.indices(spec.box, sparse=True)[::-1]
        if spec.window:
            outer = self._windows(spec.window, where[1:], *down)
        else:
            outer = [start + x for start, x in itertools.zip_longest(where[1:], down, fillvalue=0)]
        index = np.broadcast_arrays(where[0] + across, *outer)
        inside = np.all([(x >= 0) & (x < size) for x, size in zip(index, spec.shape, strict=True)], axis=0)
        offset = sum(x * stride for x, stride in zip(index, spec.strides, strict=True))
        return Pointer(self.memory, offset * spec.dtype.size), inside

    def _windows(self, window: Window, where: Sequence[int], carry: Any) -> list[Any]:
        """Pixels and images, for each of the windows that lie `carry` after the first."""
        rank, pixel = len(window.steps), []
        sides = zip(window.lower, window.upper, window.steps, sizes_at(self.spec.shape[1:]), strict=False)
        for (lower, upper, step, size), start, tap in zip(sides, where, where[rank + 1 :], strict=False):
            corners = range(lower, size + upper, step)
            if start not in corners or tap < 0:
                raise Fault("a TMA box starts outside an image's windows")
            carry, place = np.divmod(carry + corners.index(start), len(corners))
            pixel.append(lower + place * step + tap)
        return [*pixel, where[rank] + carry]
