"""The parts of a warp-specialised kernel, and what each promises the others.

    producer thread                          consumer warpgroups
    for work in TileScheduler:               for work in TileScheduler:
      for each k step:                         for each k step:
        acquire an empty slot                    wait for a full slot
        OperandLoad: global -> slot              OperandTransform: slot -> wgmma's operand
                                                 AccumulatorUpdate: wgmma, then release the slot
                                               Epilogue: accumulator -> global

Every method that takes a writer emits code where the writer stands, and may be called any number of
times. Shared memory is declared by a part's constructor, never while it emits.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from ... import ir
from ...aliases import Buffer, Index, IRExpr
from ...kernel import RowTiles
from ...lowering.writer import KernelWriter
from ...rules.tiled.rows import OutputTile
from ...shared_memory import SharedBuffer, SharedMemoryPlanner
from ...space import Binding, Expr, Term
from ...task import Task

MBARRIER = 8  # bytes


class ClusterWriter(KernelWriter):
    """A kernel's writer that also knows its block's `cluster`, and its `rank` there."""

    row_tiles: Index  # of this call, which the kernel counts before its warps take their roles

    def __init__(
        self,
        task: Task,
        at: Binding,
        blocks: Term,
        threads: Term,
        shared_memory: SharedMemoryPlanner,
        cluster_size: Term,
    ) -> None:
        super().__init__(task, at, blocks, threads, shared_memory)
        self.cluster = self.let("cluster", self.block // at[cluster_size])
        self.rank = self.let("rank", self.block % at[cluster_size])

    def _warp_index(self) -> IRExpr:
        return ir.helper("warp_index", returns="int32")


@dataclass(frozen=True)
class WorkTile(OutputTile):
    """Some consecutive k steps of one output tile."""

    number: IRExpr  # among this block's work tiles
    tile: IRExpr  # among the grid's cluster tiles
    first_step: IRExpr
    steps: IRExpr  # at least one
    steps_before: IRExpr  # that this block has taken on earlier work tiles


@dataclass(frozen=True)
class KStep:
    work: WorkTile
    number: IRExpr  # within the work tile
    depth: int  # how much of its slot's k is multiplied
    is_peeled: bool = False  # whether it is the work tile's last, and stands outside any loop

    @property
    def in_block(self) -> IRExpr:
        """Its number among all the block's steps"""
        return self.work.steps_before + self.number

    @property
    def in_tile(self) -> IRExpr:
        """Its number along the whole of k"""
        return self.work.first_step + self.number


class TileScheduler(Protocol):
    """Says which block does what.

    Each k step of each tile goes to exactly one block. The producer and the consumers ask separately,
    and must be given the same work in the same order, as must the blocks that share a multicast.
    """

    @property
    def blocks(self) -> Expr: ...

    def work_tiles(
        self, w: ClusterWriter, first: Index = 0, stride: int = 1
    ) -> AbstractContextManager[WorkTile]:
        """A loop over this block's work: from number `first`, every `stride`-th."""

    def total_steps(self, w: ClusterWriter) -> IRExpr:
        """The k steps of all of this block's work."""

    def overhangs(self, at: Binding, axis: int) -> bool:
        """Whether a tile can reach past the output along i (0) or j (1), so that stores need a mask."""

    def row_tiles(self, at: Binding) -> RowTiles | None:
        """How `blocks` follows a run-time M."""


class OperandLoad(Protocol):
    """Brings one k step of an operand into a slot of its own buffer. One thread runs it.

    It fills the step's depth of the slot, with zeros wherever that lies beyond k.
    """

    def tensor_maps(self, w: ClusterWriter, depth: int) -> list[IRExpr]:
        """Those that it uses for a step of this depth, to be prefetched."""

    def transaction_bytes(self, w: ClusterWriter, depth: int) -> Index:
        """That arrive in this block for one step, from its own loads and from its peers' multicasts."""

    def load(self, w: ClusterWriter, step: KStep, slot: IRExpr, mbarrier: IRExpr, alone: bool) -> None:
        """Start the copy. It must complete exactly `transaction_bytes` on `mbarrier`.

        If it is `alone`, so are its peers, and each loads the whole tile for itself.
        """

    def prefetch(self, w: ClusterWriter, step: KStep) -> None:
        """Ask for that step in L2. It may not touch shared memory."""


# (slot, position, k) -> an operand of wgmma. Position and k count elements within the slot.
OperandAt: TypeAlias = Callable[[IRExpr, Index, Index], IRExpr]


class OperandTransform(Protocol):
    """Turns a full slot into what wgmma takes. Each consumer warpgroup runs it."""

    @property
    def transposed(self) -> bool:
        """Whether wgmma must transpose the result, as its k is not the contiguous axis."""

    @property
    def source(self) -> SharedBuffer:
        """The buffer whose slots it reads."""

    def open(self, w: ClusterWriter, first_position: Index) -> OperandAt:
        """Emit what is done once for all tiles. Later positions count from `first_position`."""


class Issue(Protocol):
    def __call__(
        self,
        accumulator: IRExpr,
        term: int,
        x: Index,
        y: Index,
        k: Index,
        add: IRExpr,
        fragment: IRExpr | None = None,
    ) -> None:
        """Emit one wgmma, on those positions of X and Y in the step's slot. Without `add`, it overwrites.

        With the address of a `fragment`, X comes from those registers instead.
        """


# (step, counted across the block's work tiles): tells the producer that this warp has done with its slot
Release: TypeAlias = Callable[[Index], None]
# (step; its slot, which is full; the means to multiply that)
Step: TypeAlias = Callable[[KStep, IRExpr, Issue], None]


class AccumulatorUpdate(Protocol):
    """Adds the products of a work tile's k steps to registers.

    It must release every step once, in order, and only when no wgmma still reads its slot.
    """

    def begin(self, w: ClusterWriter, work: WorkTile, release: Release) -> tuple[Buffer, Step]:
        """The accumulator of a new work tile, and what emits each of its steps."""

    def end(self, w: ClusterWriter, accumulator: Buffer, work: WorkTile, release: Release) -> None:
        """After this, the accumulator may be read."""


class SlotReader(Protocol):
    """Takes something else from the slots, while wgmma works on them. Every consumer warp runs it."""

    def reading(self, w: ClusterWriter) -> AbstractContextManager[Callable[[IRExpr], None]]:
        """Surrounds a work tile's steps, and gives what reads a full slot. It touches no accumulator."""


FinishTile: TypeAlias = Callable[[Buffer], None]  # given the accumulator, after the mainloop
BeginTile: TypeAlias = Callable[[WorkTile], FinishTile]  # before the mainloop, where it may start loads


class Epilogue(Protocol):
    """Takes a work tile's accumulator to global memory.

    Each warp that holds rows of the tile runs it by itself, so it may wait for no barrier of the whole
    block. It writes nothing outside the output.
    """

    def tensor_maps(self, w: ClusterWriter) -> list[IRExpr]:
        """Those that it uses, to be prefetched."""

    def init_mbarriers(self, w: ClusterWriter) -> None:
        """The producer's warp runs this, before any other warp starts."""

    def open(self, w: ClusterWriter) -> AbstractContextManager[BeginTile]:
        """Surrounds the loop over work tiles. At its end, no copy still reads shared memory."""
