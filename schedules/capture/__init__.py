"""A user's `te.compute` DAG as a Problem. None of the user's names goes into it."""

import dataclasses
from collections.abc import Sequence

from tvm import te, tirx

from ..aliases import TeTensor
from ..dag.attention import attention_in
from ..dag.chain import combiner_of, is_chain, reductions_in
from ..dag.reduction import reduction_in, sums_in
from ..dag.stages import inlined, is_reduction, stages_of
from ..dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ..elementwise.nodes import Node, cast
from ..errors import InputError
from ..hardware import preset
from ..ops.custom.bounds import check_reads
from ..ops.custom.definition import Definition, Input
from ..ops.custom.operator import CUSTOM
from ..ops.custom.sizes import with_arguments
from ..ops.custom.stored import OUTPUT_TYPES, STORED_TYPES, TOO_LONG, to_text
from ..ops.problem import Problem
from ..task import Task, check_problem
from ..testdata import make_test_data
from .attention import attention_problem
from .products import with_products
from .translate import Translator

CORNER = 24  # the most of each argument


def problem_of(output: TeTensor, inputs: Sequence[TeTensor]) -> Problem:
    """Raises InputError, saying why, for a DAG that is not reductions with elementwise stages around them."""
    _check_tensors(output, inputs)
    out_dtype = _type_among(OUTPUT_TYPES, output)
    try:
        if attention := attention_in(output):
            check_problem(problem := attention_problem(attention, inputs))
            return problem
        definition = _definition(output, list(inputs))
        for root in (*definition.at, definition.result):
            definition.kind(root)
        check_reads(definition)
        definition = _before_storing(definition, out_dtype)
        if definition.combiners:
            in_dtype = _row_type(definition)
        else:
            definition, in_dtype = with_products(definition)
        definition, args = with_arguments(_with_operands_named(definition))
        problem = Problem(CUSTOM, args, in_dtype, out_dtype, definition=to_text(definition))
    except RecursionError:
        raise InputError(TOO_LONG) from None
    check_problem(problem)
    _require_checkable(problem)
    return problem


def _require_checkable(problem: Problem) -> None:
    """Try the reference on a corner, so that a refusal comes before any kernel is built."""
    corner = dataclasses.replace(problem, args=tuple(min(size, CORNER) for size in problem.args))
    make_test_data(Task(corner, preset("h100")))  # the data is the same for any GPU


def _label(tensor: te.Tensor) -> str:
    return f"{tensor.op.name!r:.60}"


def _check_tensors(output: TeTensor, inputs: Sequence[TeTensor]) -> None:
    if not isinstance(output, te.Tensor) or not isinstance(output.op, te.ComputeOp):
        raise InputError(f"the output must be one tensor made by te.compute, not {output!r:.60}")
    if not isinstance(inputs, list | tuple) or not inputs:
        raise InputError(f"the inputs must be a list of tensors made by te.placeholder, not {inputs!r:.60}")
    stages, listed = stages_of(output), set()
    for place, x in enumerate(inputs):
        if not isinstance(x, te.Tensor) or not isinstance(x.op, te.PlaceholderOp):
            raise InputError(f"inputs[{place}] must be a tensor made by te.placeholder, not {x!r:.60}")
        if x in listed or x not in stages:
            raise InputError(f"the input {_label(x)} is {'listed twice' if x in listed else 'never read'}")
        listed.add(x)
    for x in stages:
        if not isinstance(x.op, te.ComputeOp | te.PlaceholderOp):
            raise InputError(f"{_label(x)} must be made by te.compute, and it is a {type(x.op).__name__}")
        if isinstance(x.op, te.PlaceholderOp) and x not in listed:
            raise InputError(f"{_label(x)} is read, and is missing from the inputs")
        ranges = [axis.dom for axis in x.op.reduce_axis] if is_reduction(x) else []
        sizes = [*x.shape, *(span.extent for span in ranges)]
        if not all(isinstance(n, tirx.IntImm) for n in (*sizes, *(span.min for span in ranges))):
            raise InputError(
                f"{_label(x)} has a size that is not a constant; a kernel is tuned for one shape"
            )
        if not len(x.shape) or min(map(int, sizes)) < 1:
            raise InputError(
                f"{_label(x)} needs an axis, and none may be empty; give a scalar the shape (1,)"
            )


def _type_among(types: dict[str, DType], tensor: te.Tensor) -> DType:
    if str(tensor.dtype) not in types:
        raise InputError(f"{_label(tensor)} is {tensor.dtype}, and must be one of {', '.join(types)}")
    return types[str(tensor.dtype)]


def _definition(output: te.Tensor, inputs: Sequence[te.Tensor]) -> Definition:
    if is_chain(output):
        sums = reductions_in(output)
        combiners = tuple(map(combiner_of, sums.stages))
    else:
        reduction_in(inputs, output)  # now, while its refusals can still name the user's own stages
        sums, combiners = sums_in(output), ()
    names = {x: f"input_{place}" for place, x in enumerate(inputs)}
    tensors = {x: Node("read", (), name) for x, name in names.items()}
    tensors |= {x: Node("sum", (), number) for number, x in enumerate(sums.stages)}
    outside = Translator([axis.var for axis in output.op.axis], tensors)
    inside = Translator([axis.var for axis in sums.spatial + sums.reduced], tensors)
    return Definition(
        inputs={
            name: Input(_type_among(STORED_TYPES, x), tuple(map(int, x.shape)), _label(x))
            for x, name in names.items()
        },
        spatial=tuple(axis.extent for axis in sums.spatial),
        reduced=tuple(axis.extent for axis in sums.reduced),
        terms=tuple(inside.node(inlined(term)) for term in sums.terms),
        shape=tuple(map(int, output.shape)),
        at=tuple(map(outside.node, sums.at)),
        result=outside.node(sums.result),
        combiners=combiners,
    )


def _row_type(definition: Definition) -> DType:
    """A chain computes in float32 whatever it reads, so this only says what it mostly moves."""
    types = [definition.inputs[name].dtype for term in definition.terms for name in term.reads]
    return next((x for x in types if x in (FLOAT16, BFLOAT16, FLOAT32)), FLOAT32)


def _before_storing(definition: Definition, dtype: DType) -> Definition:
    """Storing rounds the output, and the tolerance allows for that once."""
    result = definition.result
    if (result.op, result.detail) == ("cast", dtype):
        (value,) = result.args
        result = value if definition.kind(value) == "real" else cast(value, FLOAT32)
    return dataclasses.replace(definition, result=result)


def _with_operands_named(definition: Definition) -> Definition:
    """The first input of each factor becomes A and B, so that stages have their usual names."""
    term = definition.terms[0]
    leading = [name for x in (term.args if term.op == "mul" else [term]) for name in x.reads[:1]]
    names = dict(zip(dict.fromkeys(leading), "A" if definition.combiners else "AB", strict=False))

    def renamed(node: Node) -> Node:
        detail = names.get(node.detail, node.detail) if node.op == "read" else node.detail
        return Node(node.op, tuple(map(renamed, node.args)), detail)

    return dataclasses.replace(
        definition,
        inputs={names.get(name, name): x for name, x in definition.inputs.items()},
        terms=tuple(map(renamed, definition.terms)),
        result=renamed(definition.result),
    )
