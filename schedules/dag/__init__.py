"""What the rules read from a `te.compute` DAG: its sums, and the matrix product among them."""

from .axes import Axis, Dimension, Fold, Linear
from .contraction import Contraction, contraction_in, product_of
from .operand import Operand
from .reduction import Reduction, reduction_of

__all__ = [
    "Axis",
    "Contraction",
    "Dimension",
    "Fold",
    "Linear",
    "Operand",
    "Reduction",
    "contraction_in",
    "product_of",
    "reduction_of",
]
