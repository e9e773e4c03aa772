"""Stages `Q.shared`, `K.shared` and `V.shared`: every thread copies 16 bytes at a time.

    before:  X[batch, head, token, feature], read from global memory by its strides
    after:   slot[row][feature], with zeros past the head's end and past the last token

A head may be any multiple of 8 wide, which no swizzle fits. Rows are an odd number of chunks apart instead.
"""

from collections.abc import Callable

from tvm import tirx

from ....aliases import Condition, Index, IRExpr
from ....dag.attention import Attention, View
from ....ir import flat_pointer
from ....lowering.layout import CHUNK
from ....lowering.writer import KernelWriter
from ....plan import Stage
from ....rules.attention.work import offset_in
from ....space import Expr, Term
from ..multistage.loads import copy_chunks

ELEMENT = 2  # bytes
VECTOR = CHUNK // ELEMENT


def padded_head(attention: Attention) -> int:
    """To whole instructions along k, and whole pairs of fragments across."""
    return attention.head + -attention.head % 16


class RowCopy:
    def __init__(
        self, stage: Stage, view: View, attention: Attention, rows: Expr, slots: Term, threads: Expr
    ) -> None:
        self.name, self._view, self._rows, self._threads = view.name, view, rows, threads
        self._head, self._chunks = attention.head, padded_head(attention) // VECTOR
        self._pitch = (self._chunks + 1) * CHUNK
        self._buffer = stage.shared_buffer(stage.derive("bytes", rows * self._pitch * slots), CHUNK)

    def address(self, w: KernelWriter, slot: Index, row: Index, feature: Index) -> IRExpr:
        return w.shared(self._buffer, (slot * w.at[self._rows] + row) * self._pitch, feature * ELEMENT)

    def start(
        self, w: KernelWriter, slot: Index, index_of: Callable[[IRExpr], tuple[list[IRExpr], Condition]]
    ) -> None:
        """`index_of` gives a row's batch, head and token, and whether there is such a row."""

        def chunk_at(row: IRExpr, chunk: IRExpr) -> tuple[IRExpr, IRExpr, Condition]:
            (index, exists), feature = index_of(row), chunk * VECTOR
            source = flat_pointer(w.tensors[self.name], offset_in(w, self._view, *index) + feature)
            inside = tirx.all(exists, feature < self._head) if self._head % 16 else exists
            return self.address(w, slot, row, feature), source, inside

        copy_chunks(w, w.at[self._threads], w.at[self._rows], self._chunks, chunk_at)
