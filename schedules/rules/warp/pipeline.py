"""The mainloop of a wmma or mma kernel: its copies, its software pipeline and its barriers.

TVM's own pipeline pass peels a copy of the loop body for every stage, and its barrier pass puts two
barriers in each iteration. Here the last copies are predicated instead, and one barrier is enough.
"""

import itertools

import tvm
from tvm import tirx

from ... import ir
from ...aliases import Index, IRExpr, Stmt, Var
from .loop_nest import UNROLL
from .scheduler import TileWalk

# Loop annotations, which the stage rules set.
MAINLOOP = "heron.mainloop"  # k0; the value is the number of stages
PREFETCH = "heron.prefetch"  # k1, when its fragments are to be loaded one iteration ahead
SERPENTINE = "heron.serpentine"  # the loop down a column of fragments, each of which is two instructions wide
COPY = "heron.copy"  # a copy from global to shared memory; the value is 1 if it is to bypass L1
STAGE_RESULT = "heron.stage_result"  # fragments to shared memory; the value names the barrier that follows

SMALLEST_ASYNC_COPY = 4  # bytes


def _marked(node: Stmt, mark: str) -> bool:
    return isinstance(node, tirx.For) and mark in node.annotations


def mainloop(body: Stmt) -> Stmt:
    (loop,) = (loop for loop in ir.find(body, tirx.For) if _marked(loop, MAINLOOP))
    return loop


class Pipeline:
    """Expands the marked loops of one kernel, whose `tile` is the plain index of its output tile."""

    def __init__(self, walk: TileWalk, tile: Var) -> None:
        self._walk, self._tile = walk, tile
        self.turn = tirx.Var("turn", "int32")  # the k steps that a block has made, which choose the slot

    def synchronize(self, body: Stmt) -> Stmt:
        """Expand the marked loops, and add every barrier that the kernel needs."""
        return ir.rewrite(body, tirx.For, self._expanded)

    def _expanded(self, loop: Stmt) -> Stmt:
        if _marked(loop, UNROLL):
            return ir.annotated(loop, pragma_unroll=loop.annotations[UNROLL])
        if _marked(loop, STAGE_RESULT):
            # The first barrier lets the previous row of fragments be read before it is replaced.
            barrier = ir.helper_statement(str(loop.annotations[STAGE_RESULT]))
            return ir.sequence([ir.helper_statement("syncwarp"), loop, barrier])
        if _marked(loop, SERPENTINE):
            return _down_and_up(loop)
        if not _marked(loop, MAINLOOP):
            return loop
        stages = int(loop.annotations[MAINLOOP])
        expanded = self._pipelined(loop, stages) if stages > 1 else _unpipelined(loop)
        if self._walk.is_persistent:
            return expanded
        return ir.sequence([expanded, ir.helper_statement("syncthreads")])  # the result overlays the operands

    def _pipelined(self, loop: Stmt, stages: int) -> Stmt:
        """Copy `stages - 1` iterations ahead of the arithmetic."""
        walk, now, steps, lead = self._walk, loop.loop_var, int(loop.extent), stages - 1
        copies = [x for x in ir.statements(loop.body) if _marked(x, COPY)]
        work = [x for x in ir.statements(loop.body) if not _marked(x, COPY)]
        first_turn = walk.wave * (steps % stages) if walk.is_persistent else 0

        def fetch(tile: IRExpr, step: IRExpr, turn: IRExpr, live: IRExpr) -> list[Stmt]:
            nests = [ir.substitute(x, (self._tile, tile), (now, step), (self.turn, turn)) for x in copies]
            *first, last = (_copy(nest, live, overlapped=True) for nest in nests)
            return [*first, ir.sequence([last, ir.helper_statement("cp_async_commit")])]

        def steady(refill: list[Stmt]) -> tuple[Stmt, Stmt]:
            """What comes before the loop, and its body."""
            # Past this barrier the next tile has landed, and no warp still reads the slot to be refilled.
            ready = ir.sequence(map(ir.helper_statement, [f"cp_async_wait<{stages - 2}>", "syncthreads"]))
            if _marked(work[-1], PREFETCH):
                return self._with_prefetch(work[-1], first_turn, now, refill, ready)
            multiply = ir.substitute(ir.sequence(work), (self.turn, first_turn + now))
            return ir.sequence([]), ir.sequence([ready, *refill, multiply])

        early, ahead = tirx.Var("early", "int32"), now + lead
        filling = ir.sequence(fetch(self._tile, early, early, tirx.const(True)))
        prologue = tirx.For(early, 0, lead, tirx.ForKind.UNROLLED, filling)
        if not walk.is_persistent:
            start, body = steady(fetch(self._tile, ahead, ahead, ahead < steps))
            return ir.sequence(
                [prologue, start, ir.with_body(loop, body), ir.helper_statement("cp_async_wait<0>")]
            )

        # The same loop runs twice: while it copies this tile's steps, and then the next one's. So what an
        # address owes to the tile, such as a convolution's image and pixel, is still worked out outside it.
        later, copied = tirx.Var("next_tile", "int32"), tirx.Var("copied", "int32")
        step = tirx.min(tirx.max(ahead - later * steps, 0), steps - 1)
        start, body = steady(fetch(copied, step, first_turn + ahead, walk.has_tile(walk.wave + later)))
        within, count = tirx.Var(now.name, "int32"), steps - lead + later * (2 * lead - steps)
        body = ir.sequence([tirx.Bind(now, later * (steps - lead) + within), body])
        part = tirx.For(within, 0, count, loop.kind, body, None, loop.annotations)
        part = ir.sequence([tirx.Bind(copied, walk.tile_in(walk.wave + later)), part])
        both = tirx.For(later, 0, 2, tirx.ForKind.SERIAL, part, None, {"disable_unroll": 1})
        return ir.sequence([tirx.IfThenElse(tirx.EQ(walk.wave, tirx.const(0)), prologue, None), start, both])

    def _with_prefetch(
        self, inner: Stmt, first_turn: Index, now: Var, refill: list[Stmt], ready: Stmt
    ) -> tuple[Stmt, Stmt]:
        """Load each step's fragments during the step before, into two alternating sets of registers."""
        body = ir.statements(inner.body)
        fragments = [x.buffer for x in body if isinstance(x, tirx.AllocBuffer)]
        work = [x for x in body if not isinstance(x, tirx.AllocBuffer)]
        # A lone fragment has no loop around its instructions, so they may be several statements.
        first = next(place for place, x in enumerate(work) if all(ir.mentions(x, f) for f in fragments))
        loads, multiply = work[:first], ir.sequence(work[first:])
        twins = [
            tirx.decl_buffer(x.shape, x.dtype, f"{x.name}_odd", scope=x.scope(), layout=None)
            for x in fragments
        ]
        steps = int(inner.extent)

        def at(statement: Stmt, iteration: Index, step: int) -> Stmt:
            registers = zip(fragments, twins, strict=True) if step % 2 else ()
            return ir.substitute(
                statement, (self.turn, first_turn + iteration), (inner.loop_var, step), *registers
            )

        load = ir.sequence(loads)
        parts = []
        for step in range(steps):
            last = step == steps - 1
            parts += [ready, at(load, now + 1, 0)] if last else [at(load, now, step + 1)]
            # Spread the copies between the multiplications, but commit them before `ready`.
            parts += [copy for index, copy in enumerate(refill) if min(index, steps - 2) == step]
            parts.append(at(multiply, now, step))
        allocations = [tirx.AllocBuffer(buffer) for buffer in (*fragments, *twins)]
        return ir.sequence([*allocations, ready, at(load, 0, 0)]), ir.sequence(parts)


def _down_and_up(loop: Stmt) -> Stmt:
    """Each instruction then shares its B with the one before it, or at a turn its A."""
    left, right = ir.statements(loop.body)
    upwards = ir.substitute(right, (loop.loop_var, loop.extent - 1 - loop.loop_var))
    return ir.sequence(tirx.For(loop.loop_var, 0, loop.extent, loop.kind, x) for x in (left, upwards))


def _unpipelined(loop: Stmt) -> Stmt:
    """Put a barrier on either side of each run of copies."""

    def fence(block: Stmt) -> Stmt:
        parts = []
        for are_copies, run in itertools.groupby(block.seq, lambda x: _marked(x, COPY)):
            if are_copies:
                copies = [_copy(nest, live=tirx.const(True), overlapped=False) for nest in run]
                parts += [ir.helper_statement("syncthreads"), *copies, ir.helper_statement("syncthreads")]
            else:
                parts += run
        return ir.sequence(parts)

    return ir.rewrite(loop, tirx.SeqStmt, fence)


def _copy(nest: Stmt, live: IRExpr, overlapped: bool) -> Stmt:
    """Turn the innermost, vectorized loop of a copy into one predicated instruction."""
    (store,) = ir.find(nest, tirx.BufferStore)
    padded = ir.is_call(store.value, "prim.if_then_else")
    inside, source = store.value.args[:2] if padded else (tirx.const(True), store.value)
    if not isinstance(source, tvm.ir.TensorLoad):  # computed, or all padding
        return tirx.IfThenElse(live, ir.rewrite(nest, tirx.For, _by_element), None)

    vectors = [x for x in ir.find(nest, tirx.For) if x.kind == tirx.ForKind.VECTORIZED]
    size = ir.itemsize(source.ty) * (int(vectors[0].extent) if vectors else 1)
    is_async = overlapped and size >= SMALLEST_ASYNC_COPY
    name = f"cp_async<{size}, {int(nest.annotations[COPY])}>" if is_async else f"copy_sync<{size}>"
    target = store.buffer.ptr_to(list(store.indices))
    call = ir.helper_statement(name, target, tirx.address_of(source), tirx.all(inside, live))
    nest = ir.rewrite(nest, tirx.BufferStore, lambda _: call)
    return ir.rewrite(nest, tirx.For, _first_lane)


def _by_element(loop: Stmt) -> Stmt:
    """TVM cannot print a wide vector of fp8 zeros."""
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.UNROLLED, loop.body)


def _first_lane(loop: Stmt) -> Stmt:
    if loop.kind != tirx.ForKind.VECTORIZED:
        return loop
    return ir.substitute(loop.body, (loop.loop_var, 0))
