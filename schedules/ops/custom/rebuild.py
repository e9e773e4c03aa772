"""A Definition as a `te.compute` DAG."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te, tirx

from ...aliases import Index, IRExpr, TeTensor
from ...elementwise.nodes import Node, cast
from ...elementwise.to_tvm import guarded, narrowed, to_tvm, widened
from ...errors import InputError
from ..operator import Formula, Placeholders
from ..problem import Shape
from .bounds import Scope
from .definition import Definition


def formula_of(definition: Definition, inputs: Placeholders) -> Formula:
    k = [te.reduce_axis((0, extent), f"k{number}") for number, extent in enumerate(definition.reduced)]

    def summed(term: Node) -> TeTensor:
        def element(*index: Index) -> IRExpr:
            axes = [*index, *(x.var for x in k)]
            factors = (
                _factor(definition, x, inputs, axes) for x in (term.args if term.op == "mul" else [term])
            )
            return te.sum(functools.reduce(operator.mul, factors), k)

        return te.compute(definition.spatial, element, name="sums")

    def linked(combiner: str, term: Node) -> TeTensor:
        def element(*index: Index) -> IRExpr:
            value = to_tvm(term, inputs, [*index, *(x.var for x in k)], [x(*index) for x in sums])
            return getattr(te, combiner)(value, k)

        return te.compute(definition.spatial, element, name="totals")

    sums: list[TeTensor] = []
    for number, term in enumerate(definition.terms):
        sums.append(linked(definition.combiners[number], term) if definition.combiners else summed(term))

    def formula(*index: Index) -> IRExpr:
        at = [to_tvm(x, inputs, index) for x in definition.at]
        return to_tvm(definition.result, inputs, index, [x(*at) for x in sums])

    return formula


def _factor(definition: Definition, node: Node, inputs: Placeholders, index: Sequence[Index]) -> IRExpr:
    """A window over computed values reads a stage of them, which the rules can then compute once."""
    if not (window := _window_in(definition, node)):
        return to_tvm(node, inputs, index)
    stage = te.compute(
        window.shape, lambda *at: narrowed(to_tvm(window.element, inputs, at)), name="computed"
    )
    value = widened(stage(*(to_tvm(x, inputs, index) for x in window.index)))
    for test in reversed(window.guards):
        value = guarded(to_tvm(test, inputs, index), value, tirx.const(0, str(value.ty)))
    return value


@dataclass(frozen=True)
class _Window:
    """stage[index] where all `guards` hold, and else zero. `element` is in terms of the stage's axes."""

    shape: Shape
    element: Node
    index: tuple[Node, ...]
    guards: list[Node]


def _window_in(definition: Definition, factor: Node) -> _Window | None:
    """Find a stage that was inlined into a factor, such as an activation under a convolution's window."""
    if factor.op != "cast":
        return None
    guards, (value,) = [], factor.args
    while value.op == "if" and value.args[0].is_static and value.args[2].is_zero:
        guards.append(value.args[0])
        value = value.args[1]
    reads = [x for x in value.walk() if x.op == "read" and any(len(at.axes) > 1 for at in x.args)]
    if not reads:
        return None

    index, shape = reads[0].args, definition.inputs[reads[0].detail].shape
    if value.replacing(dict.fromkeys(index, Node("integer", (), 0))).axes:
        return None  # it varies in some way that the window's index does not tell
    element = value.replacing({x: Node("axis", (), axis) for axis, x in enumerate(index) if x.axes})
    try:
        Scope(definition, shape).check(element)  # the stage may be larger than what the window visits
    except InputError:
        return None
    return _Window(shape, cast(element, factor.detail), index, guards)
