"""fp8's scales. It has too little range to go without one for each operand."""

import numpy as np

from ..dtypes import FLOAT8, FLOAT32, Array
from ..elementwise.nodes import Node, axis, constant, read
from .problem import Problem, Shape, Tensor

SCALES = ("scale_a", "scale_b")
SCALINGS = ("tensor", "row", "block")
BLOCK = 128  # a block scale covers this much of k, for one row of A or as many rows of B


def scale_tensors(problem: Problem) -> list[Tensor]:
    if problem.in_dtype != FLOAT8:
        return []
    shapes: tuple[Shape, Shape] = (1,), (1,)
    if problem.scales != "tensor":
        m, k, n = problem.args
        blocks = (m, -(-k // BLOCK)), (-(-n // BLOCK), -(-k // BLOCK))
        shapes = ((m,), (n,)) if problem.scales == "row" else blocks
    return [Tensor(name, shape, FLOAT32, 0) for name, shape in zip(SCALES, shapes, strict=True)]


def scaled(problem: Problem, total: Node) -> Node:
    """Block scales vary along k, so they are part of each term. The others wait for the epilogue."""
    if problem.in_dtype != FLOAT8 or problem.scales == "block":
        return total
    scale_a, scale_b = (
        read(name, axis(number) if problem.scales == "row" else constant(0))
        for number, name in enumerate(SCALES)
    )
    return total * (scale_a * scale_b)


def times_block_scales(matrix: Array, scales: Array, rows: int) -> Array:
    """`matrix` is [position, k], and each of the `scales` covers that many `rows` of it."""
    each = scales.astype(np.float64).repeat(rows, axis=0).repeat(BLOCK, axis=1)
    product: Array = matrix.astype(np.float64) * each[: matrix.shape[0], : matrix.shape[1]]
    return product
