"""A product and its epilogue as a Problem: a built-in one if there is one, and else a Definition."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from heron_tune.schedules.dtypes import FLOAT8, OUTPUTS, DType
from heron_tune.schedules.elementwise.nodes import Node, apply, axis, joined, read, total
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops.custom import CUSTOM
from heron_tune.schedules.ops.custom.definition import Definition, Input
from heron_tune.schedules.ops.custom.sizes import with_arguments
from heron_tune.schedules.ops.custom.stored import to_text
from heron_tune.schedules.ops.epilogue import EPILOGUES
from heron_tune.schedules.ops.problem import Problem, Shape
from heron_tune.schedules.task import Task, check_problem
from heron_tune.schedules.testdata import make_test_data

from .activations import smooth_activation
from .epilogues import Epilogue
from .layouts import Layout, Mode, UnfitError
from .products import Product
from .reads import Source, is_dense_along
from .views import DTYPES, value_of

TRIAL_OUTPUTS, TRIAL_DEPTH = 8192, 16  # of the small product on which an epilogue is tried


def problem_of(product: Product, epilogue: Epilogue, strides: Shape) -> tuple[Problem, list[Source]]:
    """The problem whose output has these strides, and the tensors that its kernel is to be given."""
    roots = *product.factors, epilogue.value
    reads = list(dict.fromkeys(x for root in roots for x in root.walk() if x.op == "read"))
    leading = [next(x for x in factor.walk() if x.op == "read") for factor in product.factors]
    reads = list(dict.fromkeys([*leading, *reads]))
    names = {x: "AB"[place] if place < 2 else f"input_{place}" for place, x in enumerate(reads)}
    out_dtype = DTYPES[value_of(epilogue.end).dtype]

    if math.prod(product.space.reduced) == 1 or math.prod(product.space.spatial) == 1:
        raise UnfitError("it has only one term, or only one output")
    stored = [
        x for x, _ in product.space.moves(epilogue.place, Layout.strided(epilogue.place.shape, strides))
    ]
    try:
        if named := _built_in(product, epilogue.value, stored, out_dtype):
            problem, reads = named[0], [*leading, *named[1]]
        elif not product.is_definable:
            raise UnfitError("its bias or its output is not of a form that a built-in problem has")
        else:
            problem = _custom(_definition(product, epilogue.value, stored, names), product.dtype, out_dtype)
        check_problem(problem)
    except InputError as error:
        raise UnfitError(str(error)) from None
    return dataclasses.replace(problem, dependent_launch=True), [x.detail for x in reads]


@dataclass(frozen=True)
class _Axes:
    """The axes of a Definition: the iteration space, cut wherever any digit begins or ends."""

    modes: list[Mode]

    @classmethod
    def of(cls, digits: Sequence[Mode]) -> "_Axes":
        cuts = sorted({x.stride * factor for x in digits for factor in (1, x.extent)}, reverse=True)
        if any(outer % inner for outer, inner in itertools.pairwise(cuts)):
            raise UnfitError("two reshapes cut across each other")
        return cls([Mode(outer // inner, inner) for outer, inner in itertools.pairwise(cuts)])

    def within(self, digit: Mode) -> list[Mode]:
        return [x for x in self.modes if digit.stride <= x.stride < digit.stride * digit.extent]

    def index(self, digit: Mode, numbers: Sequence[Mode]) -> Node:
        """The digit, where `numbers` gives each axis its number."""
        parts = [(axis(numbers.index(x)), x.stride // digit.stride) for x in self.within(digit)]
        return joined("add", [x if step == 1 else x * step for x, step in parts])


def _definition(product: Product, value: Node, stored: list[Mode], names: dict[Node, str]) -> Definition:
    space = product.space
    digits = [x.detail for root in (*product.factors, value) for x in root.walk() if x.op == "digit"]
    axes = _Axes.of([*space.modes, *stored, *digits])
    # The sums are laid out as the output is, so each lies at its own index.
    spatial = [x for digit in stored for x in axes.within(digit)]
    reduced = [x for x in axes.modes if x.stride < math.prod(space.reduced)]

    def stated(node: Node) -> Node:
        if node.op == "digit":
            return axes.index(node.detail, spatial + reduced)
        return Node(node.op, tuple(map(stated, node.args)), names[node] if node.op == "read" else node.detail)

    shape = tuple(x.extent for x in spatial)
    return Definition(
        inputs={
            name: Input(DTYPES[value_of(x.detail.node).dtype], x.detail.shape, name)
            for x, name in names.items()
        },
        spatial=shape,
        reduced=tuple(x.extent for x in reduced),
        terms=(apply("mul", *map(stated, product.factors)),),
        shape=shape,
        at=tuple(map(axis, range(len(shape)))),
        result=stated(value),
        masked=product.masked,
    )


def _custom(definition: Definition, in_dtype: DType, out_dtype: DType) -> Problem:
    _require_checkable(_unindexed(definition.result), out_dtype)
    general, args = with_arguments(definition)
    return Problem(CUSTOM, args, in_dtype, out_dtype, definition=to_text(general))


def _unindexed(node: Node) -> Node:
    if node.op == "read":
        return read(node.detail, axis(0))
    if node.op == "if" and node.args[0].is_static:
        return _unindexed(node.args[1])
    return Node(node.op, tuple(map(_unindexed, node.args)), node.detail)


@functools.lru_cache(maxsize=256)
def _require_checkable(result: Node, out_dtype: DType) -> None:
    """Raises InputError for an epilogue that jumps or overflows, as no kernel of it could be checked.

    The trial is in fp8, whose rough sums find a jump among few outputs.
    """
    inputs = {name: Input(FLOAT8, (TRIAL_OUTPUTS, TRIAL_DEPTH), name) for name in "AB"}
    inputs |= {name: Input(out_dtype, (TRIAL_OUTPUTS,), name) for name in result.reads}
    term, shape = read("A", axis(0), axis(1)) * read("B", axis(0), axis(1)), (TRIAL_OUTPUTS,)
    text = to_text(Definition(inputs, shape, (TRIAL_DEPTH,), (term,), shape, (axis(0),), result))
    make_test_data(Task(Problem(CUSTOM, (), FLOAT8, out_dtype, definition=text), preset("h100")))


def _built_in(
    product: Product, value: Node, stored: list[Mode], out_dtype: DType
) -> tuple[Problem, list[Node]] | None:
    """With its epilogue's reads. Such a problem reads better, and may be one of the user's own cases."""
    if not product.built_in or stored != [x for x in product.built_in.output if x.extent > 1]:
        return None
    along = {"per channel": [product.built_in.channel], "per element": stored}
    names: list[str] = []
    reads: list[Node] = []
    while value != total():
        if not product.is_definable and (activation := smooth_activation(value)):
            name, value = activation
            names.insert(0, name)
            continue
        for name, step in EPILOGUES.items():
            if len(value.args) != 2 or name in names:
                continue
            before, other = value.args
            if not step.tensor and value == step.formula(before):
                break
            fits = (
                step.tensor
                and is_dense_along(other, along[step.tensor])
                and value == step.formula(before, other)
            )
            if fits and DTYPES[value_of(other.detail.node).dtype] == out_dtype:
                reads.insert(0, other)
                break
        else:
            return None
        names.insert(0, name)
        value = before
    if out_dtype not in OUTPUTS[product.dtype]:
        return None
    problem = dataclasses.replace(product.built_in.problem, in_dtype=product.dtype, out_dtype=out_dtype)
    return dataclasses.replace(problem, epilogue=tuple(names)), reads
