"""Bytes, and pointers into them that check every access."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..dtypes import Array
from ..hardware import WARP

POISON = 0xFF  # NaN in every floating-point type


class Fault(Exception):
    """The kernel did something that a GPU would punish, or gave a wrong result."""


class Memory:
    def __init__(self, name: str, size: int, fill: int = POISON) -> None:
        self.name = name
        self.size = size
        self.bytes = np.full(size + -size % 16, fill, np.uint8)
        # For registers: wgmma and ordinary instructions must not use them in turn without a fence.
        self.needs_wgmma_fence = True
        self.needs_operand_fence = False

    def array(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return self.bytes[: self.size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class Pointer:
    """One byte offset for the whole warp, or an array with a row for each lane."""

    memory: Memory
    offset: Any

    def __add__(self, more: Any) -> "Pointer":
        return type(self)(self.memory, self.offset + more)

    def read(self, dtype: Any, count: int = 1, active: Any = None, aligned: bool = True) -> Array:
        """`count` elements from each offset. Lanes that are not active read something harmless."""
        index = self._elements(np.dtype(dtype).itemsize, count, active, aligned)
        values: Array = self.memory.bytes.view(dtype)[index]
        return values

    def write(self, values: Array, count: int = 1, active: Any = None, aligned: bool = True) -> None:
        index = self._elements(values.dtype.itemsize, count, active, aligned)
        index, values = np.broadcast_arrays(index, values)
        if active is not None:
            chosen = np.broadcast_to(active, index.shape)
            index, values = index[chosen], values[chosen]
        self.memory.bytes.view(values.dtype)[index] = values

    def _elements(self, itemsize: int, count: int, active: Any, aligned: bool) -> Any:
        offset = np.asarray(self.offset if active is None else self.offset * active, np.int64)
        size = itemsize * count
        if offset.view(np.uint64).max() > self.memory.size - size:  # negative ones are huge
            raise Fault(f"an access outside {self.memory.name}")
        if np.bitwise_or.reduce(offset, axis=None) % (size if aligned else itemsize):
            raise Fault(f"a misaligned access of {size} bytes to {self.memory.name}")
        return offset // itemsize + np.arange(count)


@dataclass(frozen=True)
class EitherPointer:
    """For reading, where the lanes of a warp point into different tensors."""

    condition: Any
    then: "Pointer | EitherPointer"
    otherwise: "Pointer | EitherPointer"

    def __add__(self, more: Any) -> "EitherPointer":
        return EitherPointer(self.condition, self.then + more, self.otherwise + more)

    def read(self, dtype: Any, count: int = 1, active: Any = None, aligned: bool = True) -> Array:
        first, second = (x if active is None else x & active for x in (self.condition, ~self.condition))
        chosen = self.then.read(dtype, count, first, aligned)
        return np.where(first, chosen, self.otherwise.read(dtype, count, second, aligned))


class Registers(Pointer):
    """A place in an array of which each lane has its own copy."""

    @classmethod
    def allocate(cls, name: str, size: int) -> "Registers":
        return cls(Memory(name, WARP * (size + -size % 16)), 0)

    def read(self, dtype: Any, count: int = 1, active: Any = None, aligned: bool = True) -> Array:
        self._note_ordinary_use()
        return self.columns(np.dtype(dtype), count).copy()

    def write(self, values: Array, count: int = 1, active: Any = None, aligned: bool = True) -> None:
        self._note_ordinary_use()
        np.copyto(self.columns(values.dtype, count), values, where=True if active is None else active)

    def _note_ordinary_use(self) -> None:
        if self.memory.needs_operand_fence:
            raise Fault(f"{self.memory.name} was used after wgmma, with no fence for the compiler")
        self.memory.needs_wgmma_fence = True

    def columns(self, dtype: np.dtype[Any], count: int) -> Array:
        """A view with a row for each lane."""
        first = self.offset // dtype.itemsize
        if isinstance(first, np.ndarray):  # under a condition, TVM may add and take away a lane's own value
            if first.min() != first.max():
                raise Fault(f"the lanes of a warp disagree on an index into {self.memory.name}")
            first = int(first.max())
        columns = self.memory.bytes.view(dtype).reshape(WARP, -1)[:, first : first + count]
        if first < 0 or columns.shape[1] < count:
            raise Fault(f"an access outside {self.memory.name}")
        return columns
