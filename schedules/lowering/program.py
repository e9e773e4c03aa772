"""A Program: the device functions of one candidate, from which CUDA source is printed."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import resources

import tvm
from tvm import tirx

from .. import ir
from ..aliases import Buffer, IRModule, PrimFunc, Stmt
from ..kernel import KEYS, ROWS, Kernel, Launch, Prepare, TensorMap
from ..task import Task
from .hiding import despite_overflow

# TVM's header pulls in libcu++ for eight integer types, and that triples NVRTC's time.
_LIBCUXX = re.compile(r"#ifdef __CUDACC_RTC__\n.*?#include <cuda\.h>\n#endif\n", re.DOTALL)
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"


@dataclass(frozen=True)
class Program:
    task: Task
    module: IRModule  # of device functions
    launches: tuple[Launch, ...]
    workspaces: tuple[tuple[str, int], ...]
    helpers: str  # CUDA source of the device functions that the module calls
    prepare: Prepare | None = field(default=None, kw_only=True)

    @property
    def all_launches(self) -> tuple[Launch, ...]:
        return (self.prepare.launch, *self.launches) if self.prepare else self.launches

    def then(self, other: "Program") -> "Program":
        """Both, one after the other. Workspaces of the same name are one."""
        return Program(
            self.task,
            tvm.IRModule(
                {x.function: part.module[x.function] for part in (self, other) for x in part.all_launches}
            ),
            self.launches + other.launches,
            tuple(dict(self.workspaces + other.workspaces).items()),
            self.helpers + other.helpers,
            prepare=self.prepare or other.prepare,
        )

    def prepared_by(self, packing: "Program") -> "Program":
        """`packing` is one launch that fills one workspace. It runs once, ahead of all calls."""
        (launch,), ((name, size),) = packing.launches, packing.workspaces
        workspaces = tuple(x for x in self.workspaces if x[0] != name)
        once = replace(packing, launches=(), workspaces=(), prepare=Prepare(launch, name, size))
        return once.then(replace(self, workspaces=workspaces))

    def kernel(self) -> Kernel:
        """The source and launches. The cubin is left for a compiler to fill in."""
        target = _target(self.task)
        module = tirx.transform.LowerIntrin()(self.module)
        with target, _source_only():
            source = tvm.get_global_func("target.build.cuda")(module, target).inspect_source()
        header, marker, functions = _LIBCUXX.sub("", source).partition('extern "C" __global__')
        parts = [cuda_source(__package__, "prelude"), header.strip(), self.helpers, marker + functions]
        return Kernel("\n\n".join(parts), self.launches, self.workspaces, prepare=self.prepare)


def cuda_source(package: str, name: str) -> str:
    """The device functions in a package's file NAME.cuh."""
    return (resources.files(package) / f"{name}.cuh").read_text("utf-8")


@contextlib.contextmanager
def _source_only() -> Iterator[None]:
    """Stop TVM at CUDA source, even where its runtime could compile it, but not in a user's own builds."""
    was_set = _SOURCE_ONLY in os.environ
    os.environ.setdefault(_SOURCE_ONLY, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_SOURCE_ONLY, None)


def _target(task: Task) -> tvm.target.Target:
    return tvm.target.Target({"kind": "cuda", "arch": task.hardware.arch}, host="c")


def assemble(
    task: Task,
    function: PrimFunc,
    helpers: str,
    tensor_maps: Mapping[str, TensorMap] | None = None,
    cluster: int = 1,
    dependent: bool = False,
    name: str = "",
    rewrite_flat: Callable[[Stmt], Stmt] = lambda body: body,
) -> Program:
    """Cut `function` into its kernels, and read their launch parameters from the IR.

    `rewrite_flat` is applied to the body once its buffers have been flattened.
    """
    passes = tirx.transform
    module = tvm.IRModule({"main": function.with_attr("global_symbol", name or task.tensors[-1].name)})
    for lower in (
        passes.BindTarget(_target(task)),
        passes.ConvertSSA(),
        despite_overflow(passes.FlattenBuffer()),
        passes.prim_func_pass(lambda f, *_: f.with_body(rewrite_flat(f.body)), opt_level=0, name="rewrite"),
        passes.VectorizeLoop(True),
        tvm.s_tir.transform.InferFragment(),
        passes.SplitHostDevice(),
    ):
        module = lower(module)

    calls = ir.find(module["main"].body, tvm.ir.Call)
    names = [call.args[0].value for call in calls if ir.is_call(call, "tirx.call_ffi_kernel")]
    launches = tuple(_launch(name, module[name], tensor_maps or {}, cluster, dependent) for name in names)
    known = {tensor.name for tensor in task.tensors} | {*(tensor_maps or {}), ROWS, KEYS}
    workspaces = tuple((p.name, _bytes(p)) for p in function.params if p.name not in known)
    kernels = tvm.IRModule({name: module[name] for name in names})
    return Program(task, kernels, launches, workspaces, helpers)


def _bytes(buffer: Buffer) -> int:
    return math.prod(map(int, buffer.shape)) * ir.itemsize(buffer.dtype)


def _launch(
    name: str, function: PrimFunc, tensor_maps: Mapping[str, TensorMap], cluster: int, dependent: bool
) -> Launch:
    attributes = ir.find(function.body, tirx.AttrStmt)
    extent = {a.node.thread_tag: int(a.value) for a in attributes if a.attr_key == "thread_extent"}
    x, y, z = (extent.get(f"blockIdx.{axis}", 1) for axis in "xyz")
    u, v, w = (extent.get(f"threadIdx.{axis}", 1) for axis in "xyz")
    buffers = [allocation.buffer for allocation in ir.find(function.body, tirx.AllocBuffer)]
    shared = sum(_bytes(buffer) for buffer in buffers if buffer.scope() == ir.SHARED)
    arguments = tuple(tensor_maps.get(p.name, p.name.removesuffix("_ptr")) for p in function.params)
    return Launch(name, arguments, (x, y, z), (u, v, w), shared, cluster, dependent)
