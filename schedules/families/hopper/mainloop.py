"""The consumers' loop over k, and the two ways in which it updates the accumulator."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from ...aliases import Buffer, Condition, Index, IRExpr
from ...ops.scaling import BLOCK
from ...plan import Stage
from ...rules.tiled.block_scales import BlockScales
from ...space import Binding, Expr, where
from .consumers import Consumers
from .parts import (
    MBARRIER,
    AccumulatorUpdate,
    ClusterWriter,
    Issue,
    KStep,
    OperandTransform,
    Release,
    SlotReader,
    Step,
    WorkTile,
)
from .pipeline import Pipeline
from .wgmma import PANEL_ROW, WARPGROUP_WARPS, WGMMA_M, wgmma_from_registers_source, wgmma_source


class Mainloop:
    """Waits for each step's slot, and has an AccumulatorUpdate multiply it.

    Ping-pong consumers take the tensor cores in turn, by a pair of mbarriers. That also keeps them from
    waiting on the pipeline out of order.
    """

    def __init__(
        self,
        stage: Stage,
        consumers: Consumers,
        pipeline: Pipeline,
        operands: Sequence[OperandTransform],
        update: AccumulatorUpdate,
        has_all_of_k: Expr,
        reader: SlotReader | None = None,
    ) -> None:
        """The `operands` are A, and then each term's weights, unless the update converts them itself."""
        self._consumers, self._pipeline, self._operands, self._update = consumers, pipeline, operands, update
        self._has_all_of_k = has_all_of_k  # whether each work tile does
        self._reader = reader  # which needs an update that releases a slot only in the next step
        y_bytes = where(consumers.swap, operands[0].source.bytes, operands[-1].source.bytes)
        stage.require(
            consumers.x_rows * PANEL_ROW + y_bytes >= WGMMA_M * PANEL_ROW,
            "what wgmma reads past a thin tile is within shared memory",
        )
        self._order = stage.shared_buffer(2 * MBARRIER * consumers.ping_pong, MBARRIER)

    def wgmma_source(self, at: Binding) -> str:
        c = self._consumers
        source = wgmma_from_registers_source if c.product.quantization else wgmma_source
        return source(c.instruction, at[c.wgmma_n], self._transposed(at))

    def _transposed(self, at: Binding) -> tuple[bool, bool]:
        a, *weights = (x.transposed for x in self._operands)
        x, y = self._consumers.as_xy(at, (a, any(weights)))
        return x, y

    def init_mbarriers(self, w: ClusterWriter) -> None:
        if w.at[self._consumers.ping_pong]:
            with w.when(w.lane < 2):
                w.call("mbarrier_init", w.shared(self._order, w.lane * MBARRIER), WARPGROUP_WARPS)

    def open(self, w: ClusterWriter) -> Callable[[WorkTile], Buffer]:
        """Emit the set-up for all tiles. The result emits one work tile's loop, and gives its accumulator."""
        at, consumers, tile_k = w.at, self._consumers, w.at[self._consumers.tile_k]
        x_transposed, y_transposed = self._transposed(at)
        warpgroup = w.warp % at[consumers.tile_warps] // WARPGROUP_WARPS
        first_a, first_b = consumers.as_xy(at, (warpgroup * (at[consumers.m_tiles] * WGMMA_M), 0))
        a_at, *b_at = (each.open(w, first_b if n else first_a) for n, each in enumerate(self._operands))
        wgmma = f"wgmma<{at[consumers.wgmma_n]}, {x_transposed:d}, {y_transposed:d}>"
        release = functools.partial(self._pipeline.consumer_release, w)

        def multiply(work: WorkTile) -> Buffer:
            def issue(
                depth: int,
                accumulator: IRExpr,
                term: int,
                x: Index,
                y: Index,
                k: Index,
                add: IRExpr,
                fragment: IRExpr | None = None,
            ) -> None:
                x_at, y_at = consumers.as_xy(
                    at, (a_at, b_at[term] if fragment is None else lambda *_: fragment)
                )
                with w.when(depth == tile_k or k < depth):
                    w.call(wgmma, accumulator, x_at(slot, x, k), y_at(slot, y, k), add)

            accumulator, update = self._update.begin(w, work, release)
            self._wait_for_turn(w, work)
            with self._reader.reading(w) if self._reader else contextlib.nullcontext() as read:
                for step in self.steps(w, work):
                    slot = self._pipeline.consumer_wait(w, step.in_block)
                    if step.is_peeled:  # its update returns only when the tensor cores are already idle
                        self._pass_turn(w, work)
                    update(step, slot, functools.partial(issue, step.depth))
                    if read:
                        read(slot)
                if not step.is_peeled:
                    self._pass_turn(w, work)
            self._update.end(w, accumulator, work, release)
            return accumulator

        return multiply

    def depths(self, at: Binding) -> tuple[int, ...]:
        """Of a whole step, and then of a short last one, if that is peeled to skip its zeros."""
        c, tile_k = self._consumers, at[self._consumers.tile_k]
        rest = (c.product.depth + -c.product.depth % c.instruction.k) % tile_k
        # Where X is in registers, ptxas would answer a short step by serialising every wgmma.
        reads_whole_slots = self._reader or c.product.has_block_scales or c.product.quantization
        return (tile_k, rest) if rest and at[self._has_all_of_k] and not reads_whole_slots else (tile_k,)

    def steps(self, w: ClusterWriter, work: WorkTile) -> Iterator[KStep]:
        """The loop over a work tile's steps, for the producer and the consumers alike."""
        tile_k, *short = self.depths(w.at)
        whole_steps = self._consumers.product.depth // tile_k
        if whole_steps or not short:
            with w.loop("step", whole_steps if short else work.steps) as number:
                is_only = not short and isinstance(number, tirx.IntImm)  # one step makes no loop
                yield KStep(work, number, tile_k, is_peeled=is_only)
        for depth in short:
            yield KStep(work, tirx.const(whole_steps), depth, is_peeled=True)

    def _wait_for_turn(self, w: ClusterWriter, work: WorkTile) -> None:
        if w.at[self._consumers.ping_pong]:
            with w.when(work.number > 0):
                w.call(
                    "mbarrier_wait",
                    w.shared(self._order, work.number % 2 * MBARRIER),
                    (work.number - 1) // 2 % 2,
                )

    def _pass_turn(self, w: ClusterWriter, work: WorkTile) -> None:
        if w.at[self._consumers.ping_pong]:
            with w.when(w.lane < 1):
                w.call("mbarrier_arrive", w.shared(self._order, (1 - work.number % 2) * MBARRIER))


class InPlaceUpdate:
    """wgmma adds to the accumulator itself. One step stays in flight while the next is issued."""

    def __init__(self, consumers: Consumers) -> None:
        self.consumers = consumers

    def begin(self, w: ClusterWriter, work: WorkTile, release: Release) -> tuple[Buffer, Step]:
        accumulator = self.consumers.new_accumulator(w)  # it needs no clearing: the first wgmma overwrites it

        def update(step: KStep, _slot: IRExpr, issue: Issue) -> None:
            self._multiply(w, accumulator, step.number, 0, w.at[self.consumers.tile_k], issue)
            self._wait(w, ends_peeled_step=step.is_peeled)
            with w.when(step.number > 0):
                release(step.in_block - 1)

        return accumulator, update

    def _multiply(
        self,
        w: ClusterWriter,
        accumulator: Buffer,
        step: IRExpr,
        first: Index,
        depth: int,
        issue: Issue,
        fragment: Callable[[int, Index, Index], IRExpr | None] = lambda *_: None,
    ) -> None:
        """Issue `depth` of k from `first` on. `fragment(term, m_tile, k)` gives X, if it is in registers."""
        c, m_tiles = self.consumers, w.at[self.consumers.m_tiles]
        w.call("wgmma_fence")
        with w.unrolled("k", depth // c.instruction.k) as number, w.unrolled("m_tile", m_tiles) as m_tile:
            k = first + number * c.instruction.k
            for term in range(c.product.terms):
                own = accumulator.ptr_to([(term * m_tiles + m_tile) * (w.at[c.wgmma_n] // 2)])
                issue(own, term, m_tile * WGMMA_M, 0, k, tirx.any(k > 0, step > 0), fragment(term, m_tile, k))
        w.call("wgmma_commit")

    def _wait(self, w: ClusterWriter, ends_peeled_step: Condition) -> None:
        """Leaves the newest group in flight, unless it ends a peeled step.

        Outside a loop, ptxas 13.0 takes the accumulator to be complete although a group is in flight. It may
        then read it before the wait in `end`, and so lose the last step from some of the sums.
        """
        if isinstance(ends_peeled_step, bool):
            w.call(f"wgmma_wait<{0 if ends_peeled_step else 1}>")
            return
        with w.when(ends_peeled_step):
            w.call("wgmma_wait<0>")
        with w.otherwise():
            w.call("wgmma_wait<1>")

    def end(self, w: ClusterWriter, accumulator: Buffer, work: WorkTile, release: Release) -> None:
        w.call("wgmma_wait<0>")
        w.call(f"fence_operands<{accumulator.shape[0]}>", accumulator.ptr_to([0]))
        release(work.steps_before + work.steps - 1)


@dataclass(frozen=True)
class PromotedUpdate:
    """fp8 tensor cores accumulate in few bits, so CUDA cores promote each step's results to fp32."""

    consumers: Consumers
    scales: BlockScales | None = None

    def begin(self, w: ClusterWriter, work: WorkTile, release: Release) -> tuple[Buffer, Step]:
        c, n, tile_k = self.consumers, w.at[self.consumers.wgmma_n], w.at[self.consumers.tile_k]
        entries, n_tiles, depth = n // 2, w.at[c.y_rows] // n, BLOCK if self.scales else tile_k
        parts, blocks = w.at[c.m_tiles] * n_tiles, tile_k // depth
        w.clear(accumulator := c.new_accumulator(w))
        next_scales = (
            self.scales.open(w, work, w.warp % w.at[c.tile_warps], work.first_step * blocks)
            if self.scales
            else None
        )

        def update(step: KStep, _slot: IRExpr, issue: Issue) -> None:
            unpromoted = w.registers("unpromoted", entries, str(accumulator.dtype))
            with w.unrolled("block", blocks) as block:
                scale = next_scales(step.in_tile * blocks + block + 1) if next_scales else None
                with w.unrolled("part", parts) as part:
                    multiply(unpromoted, part, block * depth, issue)
                    with w.when(tirx.EQ(block * parts + part, tirx.const(blocks * parts - 1))):
                        release(step.in_block)
                    with w.unrolled("entry", entries) as entry:
                        place = part * entries + entry
                        value = unpromoted[entry] * scale(place) if scale else unpromoted[entry]
                        w.assign(accumulator, place, accumulator[place] + value)

        def multiply(unpromoted: Buffer, part: IRExpr, first: IRExpr, issue: Issue) -> None:
            w.call("wgmma_fence")
            with w.unrolled("k", depth // c.instruction.k) as k:
                x, y = part // n_tiles * WGMMA_M, part % n_tiles * n
                issue(unpromoted.ptr_to([0]), 0, x, y, first + k * c.instruction.k, k > 0)
            w.call("wgmma_commit")
            w.call("wgmma_wait<0>")
            w.call(f"fence_operands<{entries}>", unpromoted.ptr_to([0]))

        return accumulator, update

    def end(self, w: ClusterWriter, accumulator: Buffer, work: WorkTile, release: Release) -> None:
        """Every step has already been waited for and released."""
