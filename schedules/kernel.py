"""A built candidate: plain data that is enough to launch it without TVM."""

from dataclasses import dataclass
from typing import TypeAlias

from .dtypes import DType

Dim3: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor of a row-major matrix, encoded at launch when the address is known."""

    tensor: str
    dtype: DType
    shape: tuple[int, int]
    box: tuple[int, int]  # rows and columns of one copy; its rows are swizzled over their width


@dataclass(frozen=True)
class Launch:
    function: str
    arguments: tuple[str | TensorMap, ...]  # a name stands for a tensor's or workspace's address
    grid: Dim3
    block: Dim3
    shared_bytes: int
    cluster: int = 1
    dependent: bool = False  # may start before the kernel ahead of it in the stream has ended


@dataclass(frozen=True)
class Kernel:
    source: str
    launches: tuple[Launch, ...]
    workspaces: tuple[tuple[str, int], ...]  # name and bytes; zeroed once, before the first call
    cubin: bytes = b""
