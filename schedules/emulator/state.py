"""What a block and a warp hold while they run."""

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from ..dtypes import DType
from ..hardware import WARP
from .memory import Memory

LANES = np.arange(WARP)[:, None]

# By their names in CUDA. Each takes the warp, then the template's arguments, then the call's.
Helpers: TypeAlias = Mapping[str, Callable[..., Any]]
Wait: TypeAlias = Callable[[], bool]  # a helper that blocks returns the condition to wait for


class InFlight:
    """Groups of asynchronous operations, which take effect only when they are waited for."""

    def __init__(self) -> None:
        self.open: list[Callable[[], None]] = []
        self.groups: deque[list[Callable[[], None]]] = deque()

    def commit(self) -> None:
        self.groups.append(self.open)
        self.open = []

    def wait(self, pending: int) -> None:
        while len(self.groups) > pending:
            for operation in self.groups.popleft():
                operation()


@dataclass(eq=False)
class Block:
    index: tuple[int, int]
    shared: Memory
    cluster: list["Block"]
    operand: DType
    accumulator: DType  # in which tensor cores add
    helpers: Helpers
    warps: list["Warp"] = field(default_factory=list)
    barriers: dict[int, Any] = field(default_factory=dict)  # mbarriers, by offset
    named_barriers: Counter[int] = field(default_factory=Counter)  # the threads that have ever arrived


@dataclass(eq=False)
class Warp:
    block: Block
    index: int
    threads: tuple[Any, Any]  # threadIdx.x and threadIdx.y
    variables: dict[Any, Any]
    active: Any = None  # a column of 32 flags; None when all lanes are
    syncs: int = 0
    joined_cluster: bool = False
    finished: bool = False
    overlaps_previous_kernel: bool = False
    has_unfenced_writes: bool = False  # to shared memory, which the async proxy does not see yet
    unfenced_mbarriers: list[Any] = field(default_factory=list)  # that it has initialised
    copies: InFlight = field(default_factory=InFlight)
    wgmmas: InFlight = field(default_factory=InFlight)
    stores: InFlight = field(default_factory=InFlight)
    fragments: dict[tuple[Memory, int], Any] = field(default_factory=dict)  # wmma's are opaque
