"""dense = epilogue(A @ B), with arguments M, K, N."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..dtypes import FLOAT8, FLOAT32, sum_type
from . import epilogue
from .base import Arrays, Problem, Tensor

SCALES = ("scale_a", "scale_b")  # fp8 has too little range to go without one for each operand
BLOCK = 2**24  # elements of an operand that the reference holds in float64 at a time


class Gemm:
    arguments: tuple[str, ...] = ("M", "K", "N")

    def tensors(self, problem: Problem) -> list[Tensor]:
        m, k, n = problem.args
        spread = k**-0.25  # so that sums have unit variance, where activations bend
        output = Tensor("dense", (m, n), problem.out_dtype)
        return [
            Tensor("A", (m, k) if problem.layout[0] == "N" else (k, m), problem.in_dtype, spread),
            Tensor("B", (k, n) if problem.layout[1] == "N" else (n, k), problem.in_dtype, spread),
            *(Tensor(name, (1,), FLOAT32, 0) for name in SCALES if problem.in_dtype == FLOAT8),
            *epilogue.inputs(problem.epilogue, output),
            output,
        ]

    def flops(self, problem: Problem) -> int:
        m, k, n = problem.args
        return 2 * m * k * n

    def terms(self, problem: Problem) -> int:
        return problem.args[1]

    def compute(self, problem: Problem, inputs: Mapping[str, Any]) -> Any:
        from tvm import te

        m, depth, n = problem.args
        wide = sum_type(problem.in_dtype).storage
        k = te.reduce_axis((0, depth), "k")

        def product(i: Any, j: Any) -> Any:
            a = inputs["A"][i, k] if problem.layout[0] == "N" else inputs["A"][k, i]
            b = inputs["B"][k, j] if problem.layout[1] == "N" else inputs["B"][j, k]
            return te.sum(a.astype(wide) * b.astype(wide), axis=k)

        def finish(i: Any, j: Any) -> Any:
            value = sums[i, j]
            if problem.in_dtype == FLOAT8:
                value = value * (inputs["scale_a"][0] * inputs["scale_b"][0])
            value = epilogue.compute(problem.epilogue, value, (i, j), inputs, wide)
            return value.astype(problem.out_dtype.storage)

        sums = te.compute((m, n), product, name="sums")
        return te.compute((m, n), finish, name="dense")

    def reference(self, problem: Problem, inputs: Arrays) -> NDArray[np.float64]:
        m, k, n = problem.args
        a = inputs["A"] if problem.layout[0] == "N" else inputs["A"].T
        b = inputs["B"] if problem.layout[1] == "N" else inputs["B"].T
        sums = np.empty((m, n))
        step = max(1, BLOCK // k)
        for j in range(0, n, step):
            columns = b[:, j : j + step].astype(np.float64)
            for i in range(0, m, step):
                sums[i : i + step, j : j + step] = a[i : i + step].astype(np.float64) @ columns
        if problem.in_dtype == FLOAT8:
            sums *= float(inputs["scale_a"][0]) * float(inputs["scale_b"][0])
        return epilogue.reference(problem.epilogue, sums, inputs)

    def resized(self, problem: Problem, i: int, j: int, k: int) -> Problem:
        return dataclasses.replace(problem, args=(i, k, j))
