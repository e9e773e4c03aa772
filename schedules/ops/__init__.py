"""Operators: each has arguments, a compute DAG and a NumPy reference, and owns no schedule."""

from .base import Operator
from .gemm import Gemm

OPERATORS: dict[str, Operator] = {"gemm": Gemm()}
