"""A thread's tile of work: it loads its inputs into registers, and stores its results, in vectors."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tvm
from tvm import te, tirx

from ..aliases import Buffer, Condition, IRExpr
from ..dag.access import Access, linear_access, unguarded
from ..dag.axes import Axis, Linear, Place, placed
from ..dag.cuts import Cut, View, through
from ..dag.footprint import Footprint, Vector, footprint_of
from ..dag.stages import map_loads
from ..ir import flat_pointer, itemsize
from .writer import KernelWriter


@dataclass(frozen=True)
class Box:
    """Values here are expressions of the cuts' `within` axes, to be `placed` inside `each`."""

    w: KernelWriter
    axes: Sequence[Axis]  # of the DAG
    cuts: Sequence[Cut]
    tiles: Place  # which tile of each cut this is
    live: Condition = True  # where it is false, nothing is read that moves with the `live_axes`
    live_axes: Sequence[Axis] = ()

    @property
    def within(self) -> Place:
        return {cut.within: cut.within.var for cut in self.cuts}

    def index(self, cut: Cut) -> IRExpr:
        return tvm.runtime.convert(cut.index.at({**self.tiles, **self.within}))

    @contextlib.contextmanager
    def each(self) -> Iterator[Place]:
        with contextlib.ExitStack() as loops:
            yield {x.within: loops.enter_context(self.w.unrolled("part", x.within.extent)) for x in self.cuts}

    def load(self, values: Sequence[IRExpr]) -> list[IRExpr]:
        """`values`, reading registers. Reads whose indices are not linear stay where they are."""
        staged: list[tuple[Access, IRExpr]] = []

        def read(tensor: te.Tensor, index: list[IRExpr]) -> IRExpr:
            buffer, access = self.w.tensors[tensor.op.name], linear_access(tensor, index, self.axes)
            if known := [value for other, value in staged if other == access]:
                return known[0]
            if not (access and (view := through(access, self.cuts))):
                return buffer[tuple(index)]
            footprint = footprint_of(view, self.cuts, itemsize(buffer.dtype))
            registers = self.w.registers(f"{buffer.name}_part", footprint.slots, str(buffer.dtype))
            for x, address, inside in self._vectors(buffer, footprint):
                self.w.call(
                    f"load_vector<{x.count * itemsize(buffer.dtype)}>",
                    registers.ptr_to([x.slot]),
                    address,
                    inside,
                )
            staged.append((access, registers[footprint.slot.at(self.within)]))
            return staged[-1][1]

        return [
            placed(map_loads(unguarded(x, self.axes, self._is_staged), read), self._place) for x in values
        ]

    def gather(self, access: Access) -> IRExpr:
        """As `load`, element by element, for a padded read. In the padding it loads the nearest element.

        Behind a guard, each load would get a branch, and would work its whole address out again.
        """
        w, buffer = self.w, self.w.tensors[access.name]
        slot, zero = Linear.flat([cut.within for cut in self.cuts]), tirx.const(0, str(buffer.dtype))
        registers = w.registers(f"{buffer.name}_part", slot.bounds[1] + 1, str(buffer.dtype))
        with self.each() as part:
            index = [w.let("index", placed(tvm.runtime.convert(x), part)) for x in access.at(self._place)]
            nearest = [
                x if 0 <= form.bounds[0] <= form.bounds[1] < size else tirx.max(tirx.min(x, size - 1), 0)
                for x, form, size in zip(index, access.index, access.shape, strict=True)
            ]
            moved = functools.reduce(operator.or_, map(operator.xor, index, nearest))
            element = w.let("element", buffer[tuple(nearest)])
            w.assign(registers, slot.at(part), tirx.Select(moved == 0, element, zero))
        return registers[slot.at(self.within)]

    def store(self, buffer: Buffer, view: View, value: IRExpr) -> None:
        w, footprint = self.w, footprint_of(view, self.cuts, itemsize(buffer.dtype), written=True)
        registers = w.registers(f"{buffer.name}_part", footprint.slots, str(buffer.dtype))
        with self.each() as place:
            w.assign(registers, footprint.slot.at(place), placed(value, place).astype(str(buffer.dtype)))
        for x, address, inside in self._vectors(buffer, footprint):
            w.call(
                f"store_vector<{x.count * itemsize(buffer.dtype)}>",
                address,
                registers.ptr_to([x.slot]),
                inside,
            )

    def _is_staged(self, access: Access) -> bool:
        return through(access, self.cuts) is not None

    @property
    def _place(self) -> Place:
        """Of the DAG's axes. Where a tile overhangs, it repeats the last place."""
        place = dict.fromkeys(self.axes, 0)
        for cut in self.cuts:
            index = self.index(cut)
            place |= cut.fold.split(tirx.min(index, cut.fold.run - 1) if cut.overhangs else index)
        return place

    def _vectors(self, buffer: Buffer, footprint: Footprint) -> Iterator[tuple[Vector, IRExpr, IRExpr]]:
        start = self.w.let("start", footprint.start.at(self.tiles))
        # A load that needs no guard can be hoisted out of a loop.
        live = self.live if any(footprint.start.step(axis) for axis in self.live_axes) else True
        for x in footprint.vectors:
            inside = tirx.all(live, *(limit.at(self.tiles) >= 0 for limit in x.limits))
            yield x, flat_pointer(buffer, start + x.offset), inside
