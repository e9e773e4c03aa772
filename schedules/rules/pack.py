"""Stages `A.packed` and `B.packed`: copies with k contiguous, for operands that cannot be read in place.

    before:  product(A[n, c, h, w], ...)
    after:   A_packed[n, h, w, c] = A[n, c, h, w];  product(A_packed, ...)

One launch makes both copies on every call, and its time counts. But a copy of frozen weights is made
once, by the kernel's prepare launch.
"""

import math
from collections.abc import Sequence

from tvm import tirx

from ..aliases import IRExpr
from ..dag import Axis, Contraction, Fold, Operand
from ..dag.access import accesses_in
from ..dag.cuts import Cut, runs_of, through
from ..dag.footprint import WIDEST_VECTOR, footprint_of
from ..geometry import Pack
from ..hardware import WARP
from ..kernel import PACK, PREPARE
from ..lowering.box import Box
from ..lowering.program import Program
from ..lowering.writer import KernelWriter
from ..plan import PlanBuilder, Stage
from ..space import Binding, Term, ceil_div, lookup
from ..task import Task
from .common import sizes_up_to

THREADS = 128
MOST_ROWS = 32  # for a thread, which holds 16 bytes of each


def is_packed_on_every_call(task: Task, x: Operand) -> bool:
    """A prepare launch makes one copy, which is the first term's."""
    return x.source is not None and (x.term > 0 or not x.is_made_from(task.frozen_weights))


class PackedCopy:
    """A thread transposes a tile in its registers: one vector of channels, from each of a few rows."""

    def __init__(self, stage: Stage, x: Operand) -> None:
        assert x.source and x.access
        self._source, self._name, self._dtype = x.source, x.access.name, x.dtype
        positions, channels = x.source.position, x.source.k
        self._axes = [*positions.axes, *channels.axes]
        self._reads = accesses_in(x.source.value, self._axes)
        *self._outer, self._last = runs_of(positions.axes, self._reads) or [Fold.of(())]
        self._vector = math.gcd(channels.pitch, WIDEST_VECTOR // x.dtype.size)
        self._vectors = channels.pitch // self._vector  # in a row

        run = self._last.extent
        sizes = [n for n in range(1, MOST_ROWS + 1) if run % n == 0 and (n <= 16 or n == run)]
        lanes = sizes_up_to(self._vectors, (1, 2, 4, 8, 16, WARP))
        self.on_every_call = is_packed_on_every_call(stage.task, x)
        if not self.on_every_call:  # it is never timed, so a search would have nothing to choose by
            sizes, lanes = sizes[:1], lanes[-1:]
        self._follows_rows = x.axis == 0 and stage.task.problem.rows is not None
        if self._follows_rows:  # a thread's rows must all be there, or none
            sizes = sizes[:1]
        self._rows = stage.knob("rows", sizes, "neighbouring rows that a thread packs")
        self._lanes = stage.knob("lanes", lanes, "threads side by side in a row")
        self._threads = stage.derive(
            "threads", positions.extent // self._rows * ceil_div(self._vectors, self._lanes) * self._lanes
        )
        self.blocks = ceil_div(self._threads, THREADS)

        strides = [
            read.offset.step(axis) for read in self._reads[:1] for axis in channels.axes if axis.extent > 1
        ]
        self.geometry: Pack[Term] = Pack(
            bytes=positions.extent * channels.pitch * x.dtype.size,
            threads=self._threads,
            loads=lookup(self._rows, {size: self._load_count(size) for size in sizes}),
            stores=self._rows,
            lanes=self._lanes,
            read_pitch=min(map(abs, strides), default=0) * self._vector * x.dtype.size,
            write_pitch=self._rows * (channels.pitch * x.dtype.size),
        )

    def emit(self, w: KernelWriter, thread: IRExpr) -> None:
        """`thread` counts among the threads of this copy."""
        *down, along = cuts = self._cuts(w.at[self._rows])
        lanes = w.at[self._lanes]
        group, lane = Axis(None, -(-self._vectors // lanes)), Axis(None, lanes)
        tiles = Fold.of([group, *(cut.tile for cut in down), lane]).split(thread)
        tiles[along.tile] = tiles[group] * lanes + tiles[lane]
        has_work = [thread < w.at[self._threads], tiles[along.tile] < self._vectors]
        if self._follows_rows:
            has_work.append(w.rows > tiles[down[-1].tile])
        with w.when(tirx.all(*has_work)):
            box = Box(w, self._axes, cuts, {cut.tile: w.let("tile", tiles[cut.tile]) for cut in cuts})
            if (stored := self._source.in_memory) and stored.limits and not through(stored, cuts):
                element = box.gather(stored)
            else:
                (element,) = box.load([self._source.value])
            if along.overhangs:
                zero = tirx.const(0, self._dtype.storage)
                element = tirx.Select(box.index(along) < self._source.k.run, element, zero)
            target = w.workspace(self._name, [cut.fold.extent for cut in cuts], self._dtype.storage)
            box.store(target, [(cut.index, cut.fold.extent) for cut in cuts], element)

    def _cuts(self, rows: int) -> list[Cut]:
        return [*map(Cut.of, self._outer), Cut.of(self._last, rows), Cut.of(self._source.k, self._vector)]

    def _load_count(self, rows: int) -> int:
        cuts = self._cuts(rows)
        views = (through(read, cuts) for read in self._reads)
        return sum(
            len(footprint_of(view, cuts, self._dtype.size).vectors) if view else rows * self._vector
            for view in views
        )


class PackingKernel:
    """With `dependent_launch`, the product may set itself up while the copies are still being made."""

    def __init__(self, builder: PlanBuilder, product: Contraction, dependent_launch: Term = 0) -> None:
        self._task, self._dependent_launch = builder.task, dependent_launch
        copies = [PackedCopy(builder.stage(f"{x.name}.packed"), x) for x in product.operands if x.source]
        self._on_every_call = [copy for copy in copies if copy.on_every_call]
        self._once = [copy for copy in copies if not copy.on_every_call]
        self.geometry = tuple(copy.geometry for copy in self._on_every_call)

    def emit_ahead_of(self, at: Binding, product: Program) -> Program:
        if self._on_every_call:
            overlapped = bool(at[self._dependent_launch])
            product = self._emit(at, self._on_every_call, PACK, overlapped).then(product)
        return product.prepared_by(self._emit(at, self._once, PREPARE)) if self._once else product

    def _emit(
        self, at: Binding, copies: Sequence[PackedCopy], name: str, overlapped: bool = False
    ) -> Program:
        w, start = KernelWriter(self._task, at, sum(x.blocks for x in copies), THREADS), 0
        if overlapped:
            w.call("griddep_launch_dependents")
        for copy in copies:
            with w.when(tirx.all(w.block >= start, w.block < start + at[copy.blocks])):
                copy.emit(w, w.let("item", (w.block - start) * THREADS + w.thread))
            start += at[copy.blocks]
        return w.finish(name=name)
