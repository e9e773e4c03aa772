"""Write a GPU kernel in TIRx statement by statement, so that each stage can emit its own piece.

TVMScript's parser takes 0.3 to 0.5 s for a Hopper kernel. Building the nodes takes a tenth of that.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import tvm
from tvm import tirx

from .. import ir
from ..aliases import Buffer, Index, IRExpr, Var
from ..hardware import WARP
from ..kernel import KEYS, ROWS, RowTiles, Size, TensorMap
from ..shared_memory import SharedBuffer, SharedMemoryPlanner
from ..space import Binding, Term
from ..task import Task
from .program import Program, assemble
from .statements import StatementWriter, global_buffer

POOL_ALIGNMENT = 1024  # the period of TMA's widest swizzle
_NO_SHARED_MEMORY = SharedMemoryPlanner(())


class KernelWriter(StatementWriter):
    """`shared`, `workspace` and `tensor_map` only name things: they emit nothing, and can be asked again."""

    def __init__(
        self,
        task: Task,
        at: Binding,
        blocks: Term,
        threads: Term,
        shared_memory: SharedMemoryPlanner = _NO_SHARED_MEMORY,
    ) -> None:
        super().__init__(task, at)
        self._extents = at[blocks], at[threads]
        self._layout = shared_memory.layout(at)
        self._pool = tirx.decl_buffer(
            (self._layout.bytes,),
            "uint8",
            "shared",
            scope=ir.SHARED,
            data_alignment=POOL_ALIGNMENT,
            layout=None,
        )
        self._maps: dict[str, tuple[Var, TensorMap]] = {}
        self.tensors = {x.name: global_buffer(x.name, x.shape, x.dtype.storage) for x in task.tensors}
        self.rows = tirx.Var(ROWS, "int32")  # a parameter, if M is given at run time
        self.keys = tirx.Var(KEYS, "int32")  # likewise
        self.block = tirx.Var("block", "int32")
        self.thread = tirx.Var("thread", "int32")
        self.warp = self.let("warp", self._warp_index())
        self.lane = self.let("lane", self.thread % WARP)

    def _warp_index(self) -> IRExpr:
        return self.thread // WARP

    def size(self, size: int | Size) -> Index:
        if isinstance(size, int):
            return size
        return math.prod((self.rows if x == ROWS else self.keys for x in size.extents), start=size.factor)

    def shared(self, buffer: SharedBuffer, *offsets: Index) -> IRExpr:
        """The address of a declared buffer, plus `offsets` in bytes."""
        return self._pool.ptr_to([sum(offsets, self._layout.offsets[buffer])])

    def workspace(self, name: str, shape: Sequence[int], dtype: str) -> Buffer:
        """Global memory. Only the COUNTERS are zeroed before the first call."""
        return self.tensors.setdefault(name, global_buffer(name, shape, dtype))

    def tensor_map(self, name: str, spec: TensorMap) -> IRExpr:
        parameter = tirx.Var(f"{name}_map", tvm.script.ir_builder.tirx.handle("tensormap").ty)
        return tirx.address_of(self._maps.setdefault(parameter.name, (parameter, spec))[0])

    def call(self, name: str, *args: IRExpr) -> None:
        self._add(ir.helper_statement(name, *args))

    def finish(
        self,
        helpers: str = "",
        name: str = "",
        cluster: int = 1,
        dependent: bool = False,
        whole_sm: bool = False,
        row_tiles: RowTiles | None = None,
    ) -> Program:
        """`whole_sm` lets one block claim the register file, for setmaxnreg to hand out again."""
        body = ir.sequence(self._scopes[0])
        if self._layout.bytes:
            body = ir.sequence([tirx.AllocBuffer(self._pool), body])
        if whole_sm:
            body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", tirx.const(1), body)
        axes = (self.block, "blockIdx.x"), (self.thread, "threadIdx.x")
        for (variable, tag), extent in reversed(list(zip(axes, self._extents, strict=True))):
            axis = tirx.IterVar(tvm.ir.Range(0, extent), variable, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", tirx.const(extent), body)
        parameters = [*self.tensors.values(), *(parameter for parameter, _ in self._maps.values())]
        if self.task.problem.rows:
            parameters.append(self.rows)
        if self.task.problem.keys:
            parameters.append(self.keys)
        function = tirx.PrimFunc(parameters, body).with_attr({"s_tir": True, "tirx.noalias": True})
        maps = {name: spec for name, (_, spec) in self._maps.items()}
        program = assemble(self.task, function, helpers, maps, cluster, dependent, name)
        return replace(program, launches=tuple(replace(x, row_tiles=row_tiles) for x in program.launches))
