"""The operator `heron_tune::fused_product`: how a compiled graph calls one of our kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.select_algorithm import extern_kernels
from torch.utils._sympy.functions import FloorDiv

from heron_tune.export.manifest import ALIGNMENT
from heron_tune.export.stock import digest_of

from .graph.calls import Call
from .graph.layouts import Layout, row_major
from .graph.symbols import is_symbolic
from .graph.views import shape_of, value_of
from .kernels import Kernel


class Launcher:
    """A call of a kernel, with all that can be worked out ahead of time."""

    def __init__(self, call: Call, kernel: Kernel) -> None:
        self._kernel, self._shape, self._strides = kernel, call.shape, call.strides
        self._dtype, self._device = value_of(call.nodes[0]).dtype, value_of(call.nodes[0]).device
        self._wanted = [x.strides for x in call.sources]
        self._known_good = self._wanted  # strides also differ harmlessly, along dimensions of one element
        shapes = [shape_of(x.node) for x in call.sources]
        digest = digest_of(call.problem, shapes, self._wanted, call.shape, call.strides, self._device)
        self.name = f"heron_tune_{digest}"

    def register(self) -> None:
        """Inductor's cache keeps a graph as text, so the graph finds its launchers by name."""
        setattr(extern_kernels, self.name, self)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        """Inductor has been told which strides we want. They are checked all the same, as that is cheap."""
        strides, addresses = [], 0
        for x in inputs:
            strides.append(x.stride())
            addresses |= x.data_ptr()
        if strides != self._known_good or addresses % ALIGNMENT:
            laid_out = tuple(map(with_strides, inputs, self._wanted))
            if all(x is y for x, y in zip(laid_out, inputs, strict=True)):
                self._known_good = strides
            inputs = laid_out
        out = self.new_output(inputs) if out is None else out
        self._kernel(inputs, out)
        return out

    def new_output(self, inputs: Sequence[Any]) -> Any:
        return inputs[0].new_empty_strided(self._shape, self._strides, dtype=self._dtype)

    def lowered(self, inputs: Sequence[Any]) -> Any:
        """As a direct call with a buffer of Inductor's own, which halves the host's time."""
        return self._lowered(inputs, self._wanted, self._shape, self._strides)

    def _lowered(self, inputs: Sequence[Any], wanted: Sequence[Any], shape: Any, strides: Any) -> Any:
        kernel = ir.ExternKernel
        given = [
            kernel.require_exact_strides(kernel.realize_input(x), y)
            for x, y in zip(inputs, wanted, strict=True)
        ]
        layout = ir.FixedLayout(self._device, self._dtype, [*shape], [*strides])
        return ir.TensorBox.create(
            ir.ExternKernelOut(layout, given, python_kernel_name=f"extern_kernels.{self.name}")
        )


class RangeLauncher(Launcher):
    """For symbolic rows. It gives a matrix, and its kernel takes any number of rows."""

    def __init__(self, call: Call, kernel: Kernel) -> None:
        super().__init__(call, kernel)
        self._depth, self._columns = call.problem.args[call.problem.rows_place + 1], call.problem.args[-1]
        self._strides = self._columns, 1
        self._orders = [x.order or [] for x in call.sources]
        self._permutations = [None if x == sorted(x) else x for x in self._orders]
        self.name = f"heron_tune_{digest_of(call.problem, self._orders, self._device)}"

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        dense = []
        for x, order in zip(inputs, self._permutations, strict=True):
            x = x.permute(order) if order else x
            is_fit = x.is_contiguous() and not x.data_ptr() % ALIGNMENT
            dense.append(x if is_fit else x.clone(memory_format=torch.contiguous_format))
        out = self.new_output(inputs) if out is None else out
        self._kernel(dense, out)
        return out

    def new_output(self, inputs: Sequence[Any]) -> Any:
        return inputs[0].new_empty((inputs[0].numel() // self._depth, self._columns), dtype=self._dtype)

    def lowered(self, inputs: Sequence[Any]) -> Any:
        strides = [row_major(x.get_size(), order) for x, order in zip(inputs, self._orders, strict=True)]
        shape = FloorDiv(inputs[0].get_numel(), self._depth), self._columns
        return self._lowered(inputs, strides, shape, self._strides)


class AttentionLauncher(Launcher):
    """For symbolic lengths. Each size and stride is a number times some of the lengths of Q, K and V."""

    def __init__(self, call: Call, kernel: Kernel) -> None:
        super().__init__(call, kernel)
        lengths = [x.shape[2] for x in call.sources[:3]]
        every = call.shape, call.strides, *self._wanted
        self._sizes = [[_factored(x, lengths) for x in sizes] for sizes in every]
        self.name = f"heron_tune_{digest_of(call.problem, self._sizes, self._device)}"

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        _, _, *wanted = self._sizes_for([x.shape for x in inputs])
        out = self.new_output(inputs) if out is None else out
        self._kernel([*map(with_strides, inputs, wanted)], out)
        return out

    def new_output(self, inputs: Sequence[Any]) -> Any:
        return inputs[0].new_empty_strided(*self._sizes_for([x.shape for x in inputs])[:2])

    def lowered(self, inputs: Sequence[Any]) -> Any:
        shape, strides, *wanted = self._sizes_for([x.get_size() for x in inputs])
        return self._lowered(inputs, wanted, shape, strides)

    def _sizes_for(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [
            tuple(math.prod((shapes[x][2] for x in places), start=factor) for factor, places in sizes)
            for sizes in self._sizes
        ]


def launcher_of(call: Call, kernel: Kernel) -> Launcher:
    if not (call.problem.rows or call.problem.keys):
        return Launcher(call, kernel)
    return (AttentionLauncher if call.problem.op == "attention" else RangeLauncher)(call, kernel)


def _factored(size: int, lengths: Sequence[int]) -> tuple[int, list[int]]:
    """A number, and the places of the symbolic lengths that multiply it."""
    places = []
    for place, length in enumerate(lengths):
        while is_symbolic(length) and size and not size % length:
            size //= length
            places.append(place)
    return size, places


def with_strides(tensor: Any, strides: Sequence[int]) -> Any:
    """The tensor if it has them and is aligned, and else a copy that does and is."""
    if has_strides(tensor, strides) and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)  # a broadcast element is written once
    copy[once].copy_(tensor[once])
    return copy


def has_strides(tensor: Any, strides: Sequence[int]) -> bool:
    if tensor.stride() == strides:
        return True
    return Layout.strided(tensor.shape, tensor.stride()) == Layout.strided(tensor.shape, strides)


_LIBRARY = torch.library.Library("heron_tune", "FRAGMENT")
_LIBRARY.define("fused_product(Tensor[] inputs, str launcher) -> Tensor")
_LIBRARY.impl(
    "fused_product", lambda inputs, name: getattr(extern_kernels, name)(*inputs), "CompositeExplicitAutograd"
)
torch.library.register_fake(
    "heron_tune::fused_product",
    lambda inputs, name: getattr(extern_kernels, name).new_output(inputs),
    lib=_LIBRARY,
)
register_lowering(torch.ops.heron_tune.fused_product.default, type_promotion_kind=None)(
    lambda inputs, name: getattr(extern_kernels, name).lowered(inputs)
)
