"""Symbolic rows and lengths: our kernels where they serve, and PyTorch's operators for the other sizes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from heron_tune.schedules.dtypes import FLOAT8
from heron_tune.schedules.ops import operator_of
from heron_tune.schedules.ops.problem import ROW_OPERATORS, Problem
from heron_tune.schedules.ops.quantization import scales_name

from .calls import ACTIVATIONS
from .kernels import Kernel


def by_rows(problem: Problem, ours: Mapping[range, Kernel]) -> Kernel:
    """A kernel for any number of rows. Where ranges overlap, the one that was tuned for fewer rows serves."""
    otherwise, ranges = pytorch_kernel(problem), sorted(ours, key=lambda x: x.stop)

    @functools.lru_cache(maxsize=4096)
    def kernel_for(rows: int) -> Kernel:
        return next((ours[x] for x in ranges if rows in x), otherwise)

    def attention(inputs: Sequence[Any], output: Any) -> None:
        has_keys = not keys or inputs[2].shape[2] == inputs[1].shape[2] in keys
        (kernel_for(inputs[0].shape[2]) if has_keys else otherwise)(inputs, output)

    if problem.op == "attention":
        keys = problem.keys
        return attention
    return lambda inputs, output: kernel_for(output.shape[0])(inputs, output)


def pytorch_function(problem: Problem) -> Callable[[Sequence[Any]], Any] | None:
    """For a problem that PyTorch can compute only into a tensor of its own. It takes a kernel's inputs."""
    if problem.op == "attention":
        options = {"is_causal": problem.causal, "scale": problem.scale}
        options["enable_gqa"] = problem.args[1] != problem.args[2]
        return lambda inputs: functional.scaled_dot_product_attention(*inputs, **options)
    if problem.op not in ROW_OPERATORS:
        return None

    def along_rows(inputs: Sequence[Any]) -> Any:
        x, *parameters = (inputs[0] + inputs[-1], *inputs[1:-1]) if problem.residual else inputs
        if problem.op == "softmax":
            return x.softmax(-1)
        return getattr(functional, problem.op)(x, x.shape[-1:], *parameters, eps=problem.epsilon)

    return along_rows


def pytorch_kernel(problem: Problem) -> Kernel:
    """It takes contiguous tensors of any shape, as a kernel of ours does, and an output of [rows, N]."""
    if function := pytorch_function(problem):
        return lambda inputs, output: _store(problem, function(inputs), inputs, output)
    shapes = {
        x.name: (-1, *x.shape[1:]) if x.follows_rows else x.shape
        for x in operator_of(problem).tensors(problem)[:-1]
    }
    keeps_type = problem.in_dtype.storage == problem.out_dtype.storage
    has_bias = problem.op == "gemm" and keeps_type and problem.epilogue[:1] == ("bias",)
    steps = problem.epilogue[has_bias:]

    def kernel(inputs: Sequence[Any], output: Any) -> None:
        tensors = {name: x.view(shape) for (name, shape), x in zip(shapes.items(), inputs, strict=True)}
        if problem.norm:
            tensors["A"] = functional.rms_norm(tensors["A"], problem.args[1:2], eps=problem.epsilon)
        if problem.op == "dual_gemm":
            gate, gated = (_product(problem, tensors, x) for x in ("B1", "B2"))
            value = torch.mul(ACTIVATIONS[problem.activation](gate), gated, out=output)
        else:
            value = _product(problem, tensors, "B", has_bias, output if keeps_type else None)
        for step in steps:
            if step in ACTIVATIONS:
                value = ACTIVATIONS[step](value)
            else:
                value = (torch.mul if step == "gate" else torch.add)(value, tensors[step], out=output)
        if value is not output:
            output.copy_(value)

    return kernel


def _store(problem: Problem, value: Any, inputs: Sequence[Any], output: Any) -> None:
    if problem.op == "attention":  # whose output may be given with its dimensions in another order
        stored = operator_of(problem).tensors(problem)[-1].at(inputs[0].shape[2], inputs[1].shape[2])
        output = output.as_strided(stored.shape, stored.steps)
    output.copy_(value.reshape(output.shape))


def _product(
    problem: Problem, tensors: dict[str, Any], name: str, has_bias: bool = False, out: Any = None
) -> Any:
    """It is written to `out` if PyTorch's operator can do that."""
    a, b, bias = tensors["A"], tensors[name], tensors["bias"] if has_bias else None
    if problem.weight_dtype:
        layout = problem.args[-1], problem.weight_dtype, problem.group_size, problem.zero_points
        return torch.ops.heron_tune.quantized_linear(a, b, tensors[scales_name(name)], bias, *layout)
    b = b.mT if problem.layout == "NT" else b
    if problem.op == "grouped_gemm":
        return functional.grouped_mm(a, b, offs=tensors["offsets"])
    if problem.in_dtype == FLOAT8:
        scale_a, scale_b = tensors["scale_a"], tensors["scale_b"]
        if problem.scales == "row":
            scale_a, scale_b = scale_a[:, None], scale_b[None]
        elif problem.scales == "block":
            scale_a, scale_b = scale_a.mT.contiguous().mT, scale_b.mT
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=getattr(torch, problem.out_dtype.storage))
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)
