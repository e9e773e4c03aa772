"""Expressions as TVM's, in the forms that the rules look for."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from tvm import tirx

from ..aliases import Index, IRExpr, TeTensor
from .nodes import FUNCTIONS, Node, gelu_argument

# log2(erfc(x)) / x for x >= 0, the highest power first: a minimax fit that leaves erfc within 6e-7.
_LOG2_ERFC = (-0.0029441621, 0.029590057, -0.14866565, -0.91850936, -1.627889)

_OPERATIONS: dict[str, Callable[..., IRExpr]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "lt", "le", "gt", "ge")},
    **{op: getattr(tirx, op) for op in (*FUNCTIONS, "div", "floordiv", "floormod")},
    "min": lambda a, b: _extreme(a, b, is_max=False),
    "max": lambda a, b: _extreme(a, b, is_max=True),
    "eq": tirx.EQ,
    "ne": tirx.NE,
    "and": tirx.all,
    "or": tirx.any,
    "not": tirx.Not,
    "tanh": lambda x: 1.0 - 2.0 / (1.0 + tirx.exp(2.0 * x)),  # the GPU's own has only 11 good bits
}


def to_tvm(
    root: Node, inputs: Mapping[str, TeTensor], index: Sequence[Index], totals: Sequence[IRExpr] = ()
) -> IRExpr:
    """The value at `index`, where the sums are `totals`."""
    built: dict[Node, IRExpr] = {}

    def build(node: Node) -> IRExpr:
        if node not in built:
            if u := gelu_argument(node):
                built[node] = build(node.args[0]) * _one_plus_erf(build(u))
            else:
                built[node] = combine(node, list(map(build, node.args)))
        return built[node]

    def combine(node: Node, args: list[IRExpr]) -> IRExpr:
        match node.op:
            case "real" | "integer":
                return tirx.const(node.detail, "float32" if node.op == "real" else "int32")
            case "axis":
                return index[node.detail]
            case "sum":
                return totals[node.detail]
            case "read":
                return widened(inputs[node.detail](*args))
            case "cast":
                (value,), storage = args, node.detail.storage
                return value if str(narrowed(value).ty) == storage != "float32" else widened(value, storage)
            case "if" if not node.args[0].is_static:
                return tirx.Select(*args)  # unlike a branch, it can be a vector
            case "if":
                return guarded(*args)
        return _OPERATIONS[node.op](*args)

    return build(root)


def _one_plus_erf(x: IRExpr) -> IRExpr:
    """In under half of erf's instructions, which go to relative accuracy near zero that adding 1 loses."""
    size = tirx.abs(x)
    tail = tirx.exp2(size * functools.reduce(lambda total, next_: total * size + next_, _LOG2_ERFC))
    return tirx.Select(x < 0.0, tail, 2.0 - tail)


def _extreme(a: IRExpr, b: IRExpr, is_max: bool) -> IRExpr:
    """As in PyTorch, NaN wins. CUDA's own max and min would drop it."""
    if str(a.ty) != "float32":
        return tirx.max(a, b) if is_max else tirx.min(a, b)
    if isinstance(a, tirx.FloatImm):
        a, b = b, a
    takes_b = a < b if is_max else b < a  # false if a is NaN, which is then kept
    return tirx.Select(takes_b if isinstance(b, tirx.FloatImm) else tirx.any(takes_b, tirx.isnan(b)), b, a)


def guarded(test: IRExpr, then: IRExpr, otherwise: IRExpr) -> IRExpr:
    """Padding with zeros stays in the tensor's own type, so that the rules see a plain copy."""
    if isinstance(otherwise, tirx.IntImm | tirx.FloatImm) and otherwise.value == 0:
        then = narrowed(then)
        otherwise = tirx.const(0, str(then.ty))
    return widened(tirx.if_then_else(test, then, otherwise))


def widened(value: IRExpr, through: str | None = None) -> IRExpr:
    """As `astype` does, but with constants left unfolded: the rules know a factor's type by its cast."""
    storage = through or str(value.ty)
    value, wide = value.astype(storage), _wide_type(storage)
    return value if storage == wide else tirx.Cast(wide, value)


def narrowed(value: IRExpr) -> IRExpr:
    """The inverse of `widened`."""
    widens = isinstance(value, tirx.Cast) and _wide_type(str(value.value.ty)) == str(value.ty)
    return value.value if widens else value


def _wide_type(storage: str) -> str:
    return "int32" if "int" in storage else "float32"
