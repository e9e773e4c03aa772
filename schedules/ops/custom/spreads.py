"""Test data that suits an operator: sums near 1, where activations bend, and no roots of negatives."""

import math
from collections.abc import Iterator

from ...elementwise.nodes import Node, constant
from .definition import Definition

POSITIVE = 0.0  # the spread that asks for values a little above 1
INTEGER_SPREAD = 74.0  # of random bytes
_NEVER_NEGATIVE = ("abs", "exp", "rsqrt", "sigmoid", "sqrt")


def spreads(definition: Definition) -> dict[str, float]:
    """The standard deviation of each input's test data."""
    found = dict.fromkeys(definition.inputs, 1.0) | ({} if definition.combiners else _balanced(definition))
    return found | dict.fromkeys(positive_inputs(definition), POSITIVE)


def positive_inputs(definition: Definition) -> Iterator[str]:
    """Those that reach a divisor, a logarithm or a root."""
    for node in definition.walk():
        if node.op in ("div", "log", "rsqrt", "sqrt"):
            yield from _deciding_sign(definition, node.args[-1])


def _balanced(definition: Definition) -> dict[str, float]:
    """Bring the first sum, with all that multiplies it, near 1. A bias beside it could hide it otherwise."""
    inside = _factors(definition.terms[0])
    products = (_factors(node) for node in definition.result.walk())
    outside = next(x for x in products if any(factor.op == "sum" for factor in x))

    size = math.sqrt(math.prod(definition.reduced))
    for x in (*inside, *outside):
        if x.op == "read" and definition.inputs[x.detail].dtype.is_integer:
            size *= INTEGER_SPREAD
        elif x.is_constant and x.detail:
            size *= abs(x.detail)
    for factors in (inside, outside):
        read = [name for x in factors for name in x.reads[:1]]
        if free := [name for name in read if not definition.inputs[name].dtype.is_integer]:
            # fp16 keeps its precision, and fp8 any at all, only so far from 1.
            least = min(2**-5 if definition.inputs[name].dtype.size == 1 else 2**-20 for name in free)
            pieces = [name for x in factors for name in _pieces(x) if x.reads[0] in free]
            return dict.fromkeys(free + pieces, min(max(size ** (-1 / len(free)), least), 32))
    return {}


def _pieces(node: Node) -> list[str]:
    """The inputs that `node` picks among by position."""
    if node.op == "if" and node.args[0].is_static:
        return [name for branch in node.args[1:] for name in _pieces(branch)]
    return [node.detail] if node.op == "read" else []


def _factors(node: Node) -> list[Node]:
    if node.op == "div" and node.args[1].is_constant and node.args[1].detail:
        return [*_factors(node.args[0]), constant(1 / node.args[1].detail)]
    if node.op == "if" and node.args[2].is_zero:
        return _factors(node.args[1])
    return [x for arg in node.args for x in _factors(arg)] if node.op in ("mul", "cast") else [node]


def _deciding_sign(definition: Definition, node: Node) -> Iterator[str]:
    """The inputs that must be positive for `node` to be."""
    if node.op == "read":
        yield node.detail
    elif node.op == "sum":
        yield from _deciding_sign(definition, definition.terms[node.detail])
    elif not _is_never_negative(node):
        for arg in node.args[node.op == "if" :]:
            yield from _deciding_sign(definition, arg)


def _is_never_negative(node: Node) -> bool:
    if node.op == "max":
        return any(map(_is_never_negative, node.args))
    is_square = node.op == "mul" and node.args[0] == node.args[1]
    return is_square or node.op in _NEVER_NEGATIVE or (node.is_constant and node.detail >= 0)
