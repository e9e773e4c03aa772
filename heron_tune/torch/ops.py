"""The custom operators. Each runs the library's kernel for its shapes, or else PyTorch's."""

import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from heron_tune.export.manifest import ALIGNMENT
from heron_tune.schedules.errors import HeronTuneError

from . import kernels
from .calls import Call, Conv2d, Linear, Matmul, PackedLinear, tensors_of

logger = logging.getLogger("heron_tune")

LOOK_AGAIN = 2.0  # seconds for which the library is taken still to lack a problem
MOST_KNOWN = 4096
# For each form of call: its kernel if it has one, and when to look in the library again
_known: dict[Hashable, tuple[kernels.Kernel | None, float]] = {}
_told_to_tune: list[object] = []

_LIBRARY = torch.library.Library("heron_tune", "DEF")


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """As `torch.nn.functional.linear`."""
    return _call("linear", Linear, *autocast(input, weight, bias), "", None, None)


def matmul(input: Any, other: Any) -> Any:
    """As `torch.matmul`."""
    if input.dim() == 1:
        return matmul(input.unsqueeze(0), other).squeeze(-2 if other.dim() > 1 else -1)
    if other.dim() == 1:
        return matmul(input, other.unsqueeze(-1)).squeeze(-1)
    return _call("matmul", Matmul, *autocast(input, other))


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Any:
    """As `torch.nn.functional.conv2d`."""
    if isinstance(padding, str) or input.dim() != 4:
        return torch.nn.functional.conv2d(input, weight, bias, stride, padding, dilation, groups)
    steps = ((x, x) if isinstance(x, int) else tuple(x) for x in (stride, padding, dilation))
    return _call("conv2d", Conv2d, *autocast(input, weight, bias), *steps, groups)


def autocast(*tensors: Any) -> Sequence[Any]:
    """As PyTorch's own products have their inputs cast."""
    device = tensors[0].device.type
    if device not in ("cuda", "cpu") or not torch.is_autocast_enabled(device):
        return tensors
    eligible = torch.float32, torch.float16, torch.bfloat16
    return [
        x.to(torch.get_autocast_dtype(device)) if x is not None and x.dtype in eligible else x
        for x in tensors
    ]


def _call(name: str, kind: Callable[..., Call], *args: Any) -> Any:
    """A call that has no kernel goes straight to PyTorch, as the dispatcher would double its cost."""
    if torch.compiler.is_compiling() or (not _is_transformed() and _kernel_for(kind, args)):
        return getattr(torch.ops.heron_tune, name)(*args, False)
    return kind(*args).by_pytorch()


def _is_transformed() -> bool:
    """Under torch.func and forward-mode AD, only PyTorch's own operators carry the tangents along."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def _run(kind: Callable[..., Call], *args: Any) -> Any:
    *given, only_proven = args
    call, kernel = kind(*given), None if only_proven else _kernel_for(kind, given)
    if kernel and not any(x.data_ptr() % ALIGNMENT for x in tensors_of(call).values()):
        return call.by_kernel(kernel)
    return call.by_pytorch()


def _run_packed(*args: Any) -> Any:
    call = PackedLinear(*args)
    if kernel := _kernel_for(PackedLinear, args):
        return call.by_kernel(kernel)
    if not _told_to_tune and (problem := call.problem()):
        _told_to_tune.append(problem)
        reason = "the library has no kernel for it" if call.input.is_cuda else "its kernels need a GPU"
        logger.warning(
            "PyTorch dequantises the weights of %s on every call, which is slow, as %s. To tune all of a "
            "model's quantised layers, run heron_tune.tune(heron_tune.torch.quantized_workload(model)) on "
            "the GPU, or compile it with backend='heron_tune'. This is said only once.",
            *(problem, reason),
        )
    return call.by_pytorch()


def _fake_packed(*args: Any) -> Any:
    (call := PackedLinear(*args)).checked_layout()
    return call.new_output()


def _kernel_for(kind: Callable[..., Call], args: Sequence[Any]) -> kernels.Kernel | None:
    key = kind, *map(_form_of, args)
    if args[0].dtype == torch.float32:
        key += torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision
    kernel, until = _known.get(key, (None, 0))
    if time.monotonic() > until:
        if len(_known) >= MOST_KNOWN:
            _known.clear()
        kernel, _ = _known[key] = _looked_up(kind(*args), args[0].device)
    return kernel


def _form_of(x: Any) -> Hashable:
    if isinstance(x, torch.Tensor):
        return (x.shape, x.stride(), x.dtype, x.device) if x.layout is torch.strided else None
    return tuple(x) if isinstance(x, list) else x


def _looked_up(call: Call, device: Any) -> tuple[kernels.Kernel | None, float]:
    is_dense = all(x.layout is torch.strided for x in tensors_of(call).values())
    if not (is_dense and (hardware := kernels.hardware_of(device)) and (problem := call.problem())):
        return None, math.inf
    cache = "cold" if problem.weight_dtype else "warm"  # a model that is worth quantising outgrows L2
    if problem.op == "gemm":
        candidate = kernels.RowDispatcher(problem, device, cache).candidate_for(problem.args[0])
    else:
        candidate = kernels.best_known(problem, hardware, cache)
    if not candidate:
        return None, time.monotonic() + LOOK_AGAIN
    try:
        return kernels.kernel_of(candidate, device), math.inf
    except HeronTuneError as error:
        logger.warning("PyTorch runs %s, as its kernel in the library is unfit: %s", problem, error)
        return None, math.inf


def _linear_gradients(x: Linear, wanted: Sequence[bool], gradient: Any) -> list[Any]:
    if x.activation or x.gate is not None or x.residual is not None:
        raise NotImplementedError("heron_tune::linear has a gradient only without fused steps")
    weight = torch.atleast_2d(x.weight)
    rows, inputs = gradient.reshape(-1, weight.shape[0]), x.input.reshape(-1, weight.shape[1])
    return [
        matmul(rows, weight).view(x.input.shape) if wanted[0] else None,
        matmul(rows.mT, inputs).view(x.weight.shape) if wanted[1] else None,
        gradient.sum_to_size(x.bias.shape) if x.bias is not None and wanted[2] else None,
    ]


def _packed_gradients(x: PackedLinear, wanted: Sequence[bool], gradient: Any) -> list[Any]:
    if wanted[2]:
        raise NotImplementedError("heron_tune::quantized_linear has no gradient for its scales")
    bias = gradient.sum_to_size(x.bias.shape) if x.bias is not None and wanted[3] else None
    return [gradient @ x.weight() if wanted[0] else None, None, None, bias]


def _matmul_gradients(x: Matmul, wanted: Sequence[bool], gradient: Any) -> list[Any]:
    a, flat = (y.flatten(0, -2) if x.b.dim() == 2 else y for y in (x.a, gradient))
    return [
        matmul(gradient, x.b.mH).sum_to_size(x.a.shape) if wanted[0] else None,
        matmul(a.mH, flat).sum_to_size(x.b.shape) if wanted[1] else None,
    ]


def _conv2d_gradients(x: Conv2d, wanted: Sequence[bool], gradient: Any) -> list[Any]:
    mask = [*wanted[:2], x.bias is not None and wanted[2]]
    geometry = x.stride, x.padding, x.dilation, False, [0, 0], x.groups
    return list(
        torch.ops.aten.convolution_backward(gradient, x.input, x.weight, x.weight.shape[:1], *geometry, mask)
    )


def _register(
    name: str, kind: Callable[..., Call], parameters: str, gradients: Callable[..., list[Any]]
) -> None:
    """With the last parameter, which the first release's `optimize` set, PyTorch's kernel runs."""

    def call_of(*args: Any) -> Call:
        return kind(*args[:-1])

    run, fake = functools.partial(_run, kind), lambda *args: call_of(*args).by_pytorch()
    _define(name, f"{parameters}, bool only_proven", call_of, run, fake, gradients)


def _define(
    name: str,
    parameters: str,
    call_of: Callable[..., Call],
    run: Callable[..., Any],
    fake: Callable[..., Any],
    gradients: Callable[..., list[Any]],
) -> None:
    class Differentiable(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in args))
            ctx.others = [None if isinstance(x, torch.Tensor) else x for x in args]
            return undifferentiated(*args)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
            args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
            found = gradients(call_of(*args), ctx.needs_input_grad, gradient)
            return *found, *[None] * (len(args) - len(found))

    def undifferentiated(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return getattr(torch.ops.heron_tune, name).default(*args)

    def differentiated(*args: Any) -> Any:
        """`torch.library.register_autograd` would drop a tangent without a word."""
        if _is_transformed():
            return call_of(*args).by_pytorch()
        records = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
        return Differentiable.apply(*args) if records else undifferentiated(*args)

    _LIBRARY.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, differentiated, "Autograd")
    torch.library.register_fake(f"heron_tune::{name}", fake, lib=_LIBRARY)


_INPUTS = "Tensor input, Tensor weight, Tensor? bias"
_register("linear", Linear, f"{_INPUTS}, str activation, Tensor? gate, Tensor? residual", _linear_gradients)
_register("matmul", Matmul, "Tensor input, Tensor other", _matmul_gradients)
_register(
    "conv2d", Conv2d, f"{_INPUTS}, int[] stride, int[] padding, int[] dilation, int groups", _conv2d_gradients
)
_define(
    "quantized_linear",
    "Tensor x, Tensor words, Tensor scales, Tensor? bias, int n, str weight_dtype, int group_size, "
    "bool zero_points",
    PackedLinear,
    _run_packed,
    _fake_packed,
    _packed_gradients,
)
