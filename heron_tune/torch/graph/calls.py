"""One kernel's part in a graph: its problem, what it reads, and the nodes whose values it gives."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.epilogue import ACTIVATIONS
from heron_tune.schedules.ops.problem import Problem, Shape
from heron_tune.schedules.task import check_problem

from .epilogues import Epilogue
from .layouts import Layout, UnfitError, channels_last_order, dense_order, row_major
from .problems import problem_of
from .products import Product
from .reads import Source
from .symbols import is_symbolic, stand_in
from .views import FxNode, shape_of, strides_of


@dataclass(frozen=True)
class Call:
    label: str
    problem: Problem
    sources: tuple[Source, ...]
    nodes: tuple[FxNode, ...]  # whose values it gives; several lie side by side along its last dimension
    shape: Shape  # of its output
    strides: Shape
    is_channels_last: bool

    @property
    def sizes(self) -> list[int | FxNode]:
        """Its shape as a reshape takes it. A symbolic size is one of the graph's inputs, or else -1."""
        inputs = self.nodes[0].graph.find_nodes(op="placeholder")
        symbols = {stand_in(x.meta["val"]): x for x in inputs if isinstance(x.meta.get("val"), torch.SymInt)}
        return [symbols.get(x, -1) if is_symbolic(x) else x for x in self.shape]


def call_of(product: Product, epilogue: Epilogue) -> Call:
    shape, order = epilogue.place.shape, None
    if product.channels_last and epilogue.place == product.place:
        order = channels_last_order(len(shape))
    elif len(product.nodes) == 1 and not is_symbolic(*shape):
        order = dense_order(shape, strides_of(epilogue.end))
    problem, sources = problem_of(product, epilogue, strides := row_major(shape, order))
    nodes = product.nodes if len(product.nodes) > 1 else (epilogue.end,)
    call = Call(product.label, problem, tuple(sources), nodes, shape, strides, product.channels_last)
    if problem.rows or any(is_symbolic(*shape_of(x.node), *x.strides) for x in sources):
        _require_only_rows_vary(call)
    return call


def checked_call(problem: Problem, sources: Sequence[Source], node: FxNode, strides: Shape) -> Call:
    """Of a built-in problem that is no product, and gives the value of `node` with these strides."""
    problem = dataclasses.replace(problem, dependent_launch=True)
    _require_valid(problem)
    call = Call(problem.op, problem, tuple(sources), (node,), shape_of(node), strides, False)
    if call.sizes.count(-1) > 1:
        raise UnfitError("several of its sizes are symbolic, and are no inputs of the graph")
    return call


def dual_call(gate: Call, gated: Call) -> Call:
    """Two calls as one dual_gemm. `gate` ends with an activation, and `gated` starts by multiplying by it."""
    first, second = gate.problem, gated.problem
    plain = dataclasses.replace(first, epilogue=())
    if (
        first.op != "gemm"
        or plain != dataclasses.replace(second, epilogue=())
        or first.epilogue not in [(x,) for x in ACTIVATIONS]
        or second.epilogue[:1] != ("gate",)
    ):
        raise UnfitError("one is not the other's gate")
    count = len(gate.sources)
    operands, (factor, *others) = gated.sources[:count], gated.sources[count:]
    is_read_as_written = factor.node is gate.nodes[0] and Layout.strided(
        gate.shape, factor.strides
    ) == Layout.strided(gate.shape, gate.strides)
    if operands[0] != gate.sources[0] or not is_read_as_written:
        raise UnfitError("they have different inputs, or their columns do not match")
    if any(x.node is factor.node for x in (*operands, *others)):
        raise UnfitError("the gate is read twice")
    problem = dataclasses.replace(
        plain, op="dual_gemm", activation=first.epilogue[0], epilogue=second.epilogue[1:]
    )
    _require_valid(problem)
    return dataclasses.replace(gated, problem=problem, sources=(*gate.sources, *operands[1:], *others))


def _require_valid(problem: Problem) -> None:
    try:
        check_problem(problem)
    except InputError as error:
        raise UnfitError(str(error)) from None


def _require_only_rows_vary(call: Call) -> None:
    """A launcher counts the rows in its first input, and takes every input whole."""
    is_whole = all(
        math.prod(x.shape) == math.prod(shape_of(x.node)) and x.order is not None for x in call.sources
    )
    if not call.problem.rows or not is_whole or is_symbolic(*call.problem.args) or call.sizes.count(-1) > 1:
        raise UnfitError("sizes other than its rows are symbolic")
