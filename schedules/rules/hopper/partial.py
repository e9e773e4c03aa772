"""Adding up the sums of blocks that shared a tile's k. The order is fixed, so results repeat."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from ...hardware import WARP
from ...lowering.ir import Buffer
from ...lowering.writer import SharedArray
from ...plan import Bound, Plan, Step
from ...space import Expr, ceil_div, where
from .grid import Grid, Work
from .output import Output
from .ring import BARRIER
from .tiling import Cluster, Tiling

LANE_BYTES = 16  # a lane's four sums of one fragment
FRAGMENT_BYTES = WARP * LANE_BYTES


@dataclass(frozen=True)
class Partial:
    bytes: Expr
    inbox: Step[SharedArray | None]
    delivered: Step[SharedArray | None]
    finish: Step[Callable[[Work, Buffer], None]]  # takes a run's sums all the way to the output


def stage_partial(plan: Plan, tiling: Tiling, cluster: Cluster, grid: Grid, output: Output) -> Partial:
    stage, split = plan.stage(f"{plan.dag.name}.partial"), cluster.split
    wide = plan.instruction.accumulator.storage
    fragments = tiling.storing_warps * tiling.fragments
    owned = ceil_div(fragments, split)  # the most that one block adds up
    size = stage.derive("bytes", where(split > 1, owned * split * FRAGMENT_BYTES + BARRIER, 0))

    @Step
    def inbox(at: Bound) -> SharedArray | None:
        return at[grid.writer].shared(at[owned * split], FRAGMENT_BYTES) if at[split] > 1 else None

    @Step
    def delivered(at: Bound) -> SharedArray | None:
        if at[split] == 1:
            return None
        w, slices = at[grid.writer], at[split]
        barrier = w.shared(1, BARRIER)
        mine = (at[fragments] + slices - 1 - at[grid.walk].coordinate(2)) // slices
        with w.when(w.lane < 1):
            w.call("init_barrier", barrier.at(), 1)
            w.call("arrive_expecting", barrier.at(), mine * (slices * FRAGMENT_BYTES))
        return barrier

    def add_in_cluster(at: Bound, work: Work, sums: Buffer) -> None:
        """Split-K: fragments are dealt to the blocks in turn, through each other's shared memory."""
        w, walk, cells, barrier = at[grid.writer], at[grid.walk], at[inbox], at[delivered]
        assert cells and barrier
        slices, sharing, warps, per_warp = (
            at[x] for x in (split, cluster.sharing, tiling.storing_warps, tiling.fragments)
        )
        here, byte = walk.coordinate(2), w.lane * LANE_BYTES
        if sharing == 1:  # without multicast, this is the first time that a peer is touched
            w.call("wait_cluster")
        with w.unrolled("fragment", per_warp) as fragment:
            index = w.let("index", w.warp * per_warp + fragment)
            cell, owner = cells.at(index // slices * slices + here, byte), index % slices
            w.call(
                "send_sums",
                cell,
                sums.ptr_to([fragment * 4]),
                barrier.at(),
                owner * sharing + walk.rank % sharing,
            )
        w.call("wait_for_peers", barrier.at())
        with w.unrolled("turn", -(-at[owned] // warps)) as turn:
            first = w.let("cell", (turn * warps + w.warp) * slices)
            with w.when(first + here < at[fragments]):
                total = w.registers("total", 4, wide)
                with w.unrolled("entry", 4) as entry:
                    w.assign(total, entry, tirx.const(0, wide))
                with w.unrolled("source", slices) as source:
                    w.call("add_sums", total.ptr_to([0]), cells.at(first + source, byte))
                at[output.results].store_fragment(
                    work, total, 0, (first + here) // per_warp, (first + here) % per_warp
                )

    def add_in_workspace(at: Bound, work: Work, sums: Buffer) -> None:
        """Stream-K: a tile belongs to the block with its first step. Later ones leave it their sums.

        They do so on their own first run, which waits for nothing, so no waits form a cycle.
        """
        w, walk, size = at[grid.writer], at[grid.walk], at[cluster.size]
        blocks, warps, per_warp = at[grid.blocks], at[tiling.storing_warps], at[tiling.fragments]
        left = w.workspace("partial", (blocks, warps, per_warp, WARP, 4), wide)
        flags, warp = w.workspace("flags", (blocks, warps), "int32"), w.warp % at[tiling.tile_warps]
        with w.when(work.first_step > 0):
            with w.unrolled("fragment", per_warp) as fragment:
                w.call(
                    "put_sums", left.ptr_to([w.block, warp, fragment, w.lane, 0]), sums.ptr_to([fragment * 4])
                )
            w.call("raise_flag", flags.ptr_to([w.block, warp]))
        with w.otherwise():
            last = walk.share_holding((work.tile + 1) * walk.k_steps - 1)
            with w.loop("helper", tirx.Select(work.steps < walk.k_steps, last - walk.cluster, 0)) as later:
                peer = w.let("peer", w.block + (later + 1) * size)
                w.call("take_flag", flags.ptr_to([peer, warp]))
                with w.unrolled("fragment", per_warp) as fragment:
                    w.call(
                        "add_sums",
                        sums.ptr_to([fragment * 4]),
                        left.ptr_to([peer, warp, fragment, w.lane, 0]),
                    )
            at[output.results].store_tile(work, sums)

    @Step
    def finish(at: Bound) -> Callable[[Work, Buffer], None]:
        if at[split] > 1:
            return lambda work, sums: add_in_cluster(at, work, sums)
        if at[grid.stream_k]:
            return lambda work, sums: add_in_workspace(at, work, sums)
        return at[output.results].store_tile

    return Partial(size, inbox, delivered, finish)
