"""A PyTorch operation on given tensors: as PyTorch computes it, and as one of our problems."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from heron_tune.export.manifest import ALIGNMENT
from heron_tune.quantization.packed import layout_of
from heron_tune.quantization.pytorch import dequantize
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT16, FLOAT32, TFLOAT32
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.ops.quantization import PackedLayout

from .kernels import Kernel

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "": lambda x: x,
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_HALF_TYPES = {torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


@dataclass(frozen=True)
class Linear:
    """activation(input @ weight.T + bias) * gate + residual"""

    input: Any
    weight: Any
    bias: Any = None
    activation: str = ""
    gate: Any = None
    residual: Any = None

    def by_pytorch(self) -> Any:
        output = ACTIVATIONS[self.activation](functional.linear(self.input, self.weight, self.bias))
        output = output if self.gate is None else output * self.gate
        return (output if self.residual is None else output + self.residual).contiguous()

    def problem(self) -> Problem | None:
        if self.weight.dim() != 2 or self.input.shape[-1:] != self.weight.shape[1:]:
            return None
        (*rows, depth), columns = self.input.shape, len(self.weight)
        wanted = (self.bias, (columns,)), (self.gate, (*rows, columns)), (self.residual, (*rows, columns))
        if any(x is not None and getattr(x, "shape", None) != shape for x, shape in wanted):
            return None
        steps = {
            "bias": self.bias,
            self.activation: self.activation or None,
            "gate": self.gate,
            "residual": self.residual,
        }
        epilogue = tuple(name for name, x in steps.items() if x is not None)
        return _problem(self, "gemm", (math.prod(rows), depth, columns), epilogue=epilogue)

    def by_kernel(self, kernel: Kernel) -> Any:
        x, weight, *rest = (x.contiguous() for x in _given([self.input, self.weight, self.bias]))
        rest += [x.contiguous() for x in _given([self.gate, self.residual])]
        output = x.new_empty((*x.shape[:-1], len(weight)))
        kernel([x, weight, *rest], output)
        return output


@dataclass(frozen=True)
class PackedLinear:
    """input @ weight.T + bias, where the weight is quantised and packed."""

    input: Any
    words: Any
    scales: Any
    bias: Any
    n: int
    weight_dtype: str
    group_size: int
    zero_points: bool

    def checked_layout(self) -> PackedLayout:
        """Raises InputError unless the tensors are those that a kernel for these arguments would read."""
        x = self.input
        if not x.dim() or x.dtype not in _HALF_TYPES:
            raise InputError(f"the input must be [..., K] in float16 or bfloat16, and is {_described(x)}")
        layout = layout_of(self.weight_dtype, self.group_size, self.zero_points, int(x.shape[-1]), self.n)
        wanted = zip(
            ("words", "scales", "bias"),
            (torch.int32, x.dtype, x.dtype),
            (*layout.shapes, (self.n,)),
            strict=True,
        )
        for name, dtype, shape in wanted:
            if (found := getattr(self, name)) is not None and (found.dtype, found.shape, found.device) != (
                dtype,
                shape,
                x.device,
            ):
                raise InputError(
                    f"for an input in {x.dtype} with K = {layout.k}, a quantised layer's {name} must be "
                    f"{dtype} {list(shape)} on {x.device}, not {_described(found)}"
                )
        return layout

    def weight(self) -> Any:
        return dequantize(self.checked_layout(), self.words, self.scales)

    def new_output(self) -> Any:
        return self.input.new_empty((*self.input.shape[:-1], self.n))

    def by_pytorch(self) -> Any:
        with torch.autocast(self.input.device.type, enabled=False):  # the output has a kernel's type
            return functional.linear(self.input, self.weight(), self.bias).contiguous()

    def problem(self) -> Problem | None:
        layout, dtype = self.checked_layout(), _HALF_TYPES[self.input.dtype]
        if not (rows := self.input.numel() // layout.k):
            return None
        return Problem(
            "gemm",
            (rows, layout.k, layout.n),
            dtype,
            dtype,
            epilogue=() if self.bias is None else ("bias",),
            weight_dtype=layout.weight_dtype,
            group_size=layout.group_size,
            zero_points=layout.zero_points,
        )

    def by_kernel(self, kernel: Kernel) -> Any:
        """A misaligned tensor is copied, which costs far less than dequantising the weight would."""
        inputs = (x.contiguous() for x in _given([self.input, self.words, self.scales, self.bias]))
        kernel([x.clone() if x.data_ptr() % ALIGNMENT else x for x in inputs], output := self.new_output())
        return output


@dataclass(frozen=True)
class Matmul:
    a: Any
    b: Any

    def by_pytorch(self) -> Any:
        return torch.matmul(self.a, self.b).contiguous()

    def problem(self) -> Problem | None:
        if min(self.a.dim(), self.b.dim()) < 2 or self.a.shape[-1] != self.b.shape[-2]:
            return None
        (*batch, rows, depth), columns = self.a.shape, self.b.shape[-1]
        if self.b.dim() == 2:
            return _problem(self, "gemm", (math.prod(batch) * rows, depth, columns), layout=self._layout)
        if list(self.b.shape[:-2]) == batch:
            return _problem(self, "bmm", (math.prod(batch), rows, depth, columns), layout=self._layout)
        return None

    def by_kernel(self, kernel: Kernel) -> Any:
        a, b = (
            x.mT if way == "T" else x.contiguous()
            for x, way in zip((self.a, self.b), self._layout, strict=True)
        )
        output = a.new_empty((*self.a.shape[:-1], self.b.shape[-1]))
        kernel([a, b], output)
        return output

    @property
    def _layout(self) -> str:
        a, b = (not x.is_contiguous() and x.mT.is_contiguous() for x in (self.a, self.b))
        return "NT"[a and self.a.dim() == self.b.dim()] + "NT"[b]


@dataclass(frozen=True)
class Conv2d:
    input: Any
    weight: Any
    bias: Any
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def by_pytorch(self) -> Any:
        return functional.conv2d(*vars(self).values()).contiguous(memory_format=self._format)

    def problem(self) -> Problem | None:
        steps = [set(x) for x in (self.stride, self.padding, self.dilation)]
        if self.input.dim() != 4 or self.weight.dim() != 4 or any(len(x) != 1 for x in steps):
            return None
        (batch, channels, *image), (outputs, each, *taps) = self.input.shape, self.weight.shape
        if each * self.groups != channels or (self.bias is not None and self.bias.shape != (outputs,)):
            return None
        if self.groups > 1 and (each > 1 or self._is_channels_last):
            return None
        op = "dep" if self.groups > 1 else "c2d_ohwi" if self._is_channels_last else "c2d"
        args = batch, *image, channels, outputs, *taps, *map(min, steps)
        return _problem(self, op, args, epilogue=() if self.bias is None else ("bias",))

    def by_kernel(self, kernel: Kernel) -> Any:
        order = (0, 2, 3, 1) if self._is_channels_last else (0, 1, 2, 3)
        sides = zip(self.input.shape[2:], self.weight.shape[2:], strict=True)
        padding, dilation, stride = self.padding[0], self.dilation[0], self.stride[0]
        image = ((size + 2 * padding - (taps - 1) * dilation - 1) // stride + 1 for size, taps in sides)
        shape = len(self.input), len(self.weight), *image
        output = torch.empty(
            shape, dtype=self.input.dtype, device=self.input.device, memory_format=self._format
        )
        inputs = [x.permute(order) for x in (self.input, self.weight)] + _given([self.bias])
        kernel([x.contiguous() for x in inputs], output)
        return output

    @property
    def _is_channels_last(self) -> bool:
        return any(
            x.dim() == 4 and not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
            for x in (self.input, self.weight)
        )

    @property
    def _format(self) -> Any:
        return torch.channels_last if self._is_channels_last else torch.contiguous_format


Call = Linear | PackedLinear | Matmul | Conv2d


def tensors_of(call: Call) -> dict[str, Any]:
    return {name: x for name, x in vars(call).items() if isinstance(x, torch.Tensor)}


def _given(tensors: Sequence[Any]) -> list[Any]:
    return [x for x in tensors if x is not None]


def _described(x: Any) -> str:
    return f"{x.dtype} {list(x.shape)} on {x.device}"


def _problem(call: Call, op: str, args: Sequence[int], **options: Any) -> Problem | None:
    """float32 goes to tensor cores only where PyTorch too is allowed tf32."""
    first, *rest = tensors = tensors_of(call).values()
    if any((x.dtype, x.device) != (first.dtype, first.device) for x in rest) or any(
        not x.numel() for x in tensors
    ):
        return None
    types = {torch.float16: (FLOAT16, FLOAT16), torch.bfloat16: (BFLOAT16, BFLOAT16)}.get(first.dtype)
    if first.dtype == torch.float32:
        backend = torch.backends.cudnn.conv if isinstance(call, Conv2d) else torch.backends.cuda.matmul
        types = (TFLOAT32, FLOAT32) if backend.fp32_precision == "tf32" else None
    return Problem(op, tuple(args), *types, **options) if types else None
