"""A folded norm in a warp-specialised kernel: the consumers that share a tile add up its rows' squares."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...aliases import Index, IRExpr
from ...hardware import WARP
from ...lowering.writer import KernelWriter
from ...plan import Stage
from ...rules.tiled.norm import FoldedNorm, SlotRows
from ...space import Expr
from .consumers import Consumers
from .parts import ClusterWriter


class ConsumerNorm(FoldedNorm):
    """Each ping-pong consumer has a table and a barrier of its own."""

    def __init__(self, stage: Stage, consumers: Consumers) -> None:
        super().__init__(
            stage, consumers, consumers.tile_k, consumers.tile_warps * WARP, consumers.ping_pong + 1
        )
        self._consumers = consumers

    def _group(self, w: KernelWriter) -> Index:
        return w.warp // w.at[self._consumers.tile_warps] if w.at[self._consumers.ping_pong] else 0

    def sync(self, w: ClusterWriter) -> None:
        w.call(f"named_barrier_sync<{w.at[self._threads]}>", 1 + self._group(w))


@dataclass(frozen=True)
class SquaringReader:
    """A SlotReader that adds up the squares of A's slots."""

    norm: ConsumerNorm
    a: SlotRows
    persistent: Expr

    @contextlib.contextmanager
    def reading(self, w: ClusterWriter) -> Iterator[Callable[[IRExpr], None]]:
        shares = self.norm.begin(w)
        yield functools.partial(self.norm.add, w, shares, self.a)
        if w.at[self.persistent]:  # another warp may still be reading the last tile's table
            self.norm.sync(w)
        self.norm.publish(w, shares)
        self.norm.sync(w)
