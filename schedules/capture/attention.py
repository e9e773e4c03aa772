"""A user's attention as a Problem, whose score is stored as data."""

import math
from collections.abc import Sequence

from tvm import te

from ..dag.attention import AttentionDag
from ..dtypes import BFLOAT16, FLOAT16
from ..elementwise.nodes import Node, apply, axis, constant, total
from ..errors import InputError
from ..ops.attention.variant import AXES, INPUT_TYPES, OPERANDS, Variant, to_text
from ..ops.custom.bounds import Scope
from ..ops.custom.definition import Extent, Input
from ..ops.problem import Problem
from .translate import Translator

OPERAND_TYPES = {x.storage: x for x in (FLOAT16, BFLOAT16)}
LOWEST = -1e30  # masks as well as the least float32 does, which would overflow if it were scaled


def attention_problem(dag: AttentionDag, inputs: Sequence[te.Tensor]) -> Problem:
    """Raises InputError, saying why, if the types or the score are not supported."""
    types = [str(x.dtype) for x in dag.operands]
    if len(set(types)) > 1 or types[0] not in OPERAND_TYPES:
        raise InputError(
            f"attention's Q, K, V and output must all be float16 or all be bfloat16, not {', '.join(types)}"
        )
    names = {x: f"input_{place}" for place, x in enumerate(inputs)}
    names |= dict(zip(dag.operands, OPERANDS[:-1], strict=False))
    others = {names[x]: x for x in inputs if names[x] not in OPERANDS}
    translator = Translator([*dag.axes, dag.dot], {x: Node("read", (), name) for name, x in others.items()})
    score = translator.node(dag.score).replacing({axis(len(AXES)): total()})
    score = score.replacing(
        {
            x: apply("ne", x, 0)
            for x in score.walk()
            if x.op == "read" and str(others[x.detail].dtype) == "bool"
        }
    )
    score = score.replacing(
        {x: constant(LOWEST) for x in score.walk() if x.op == "real" and -math.inf < x.detail < LOWEST}
    )
    batch, heads, _, queries, keys, _ = dag.args
    extents = batch, heads, queries, keys
    described = {name: _input(x, _sides(name, x, score, extents)) for name, x in others.items()}
    variant = Variant(score, dag.band, described, dag.orders, tuple(names[x] for x in inputs))

    definition = variant.definition(extents)  # now, while refusals can still name the user's own tensors
    definition.kind(score)
    Scope(definition, extents).check(score)
    dtype = OPERAND_TYPES[types[0]]
    return Problem("attention", dag.args, dtype, dtype, definition=to_text(variant))


def _input(tensor: te.Tensor, sides: tuple[Extent, ...]) -> Input:
    label = f"{tensor.op.name!r:.60}"
    if str(tensor.dtype) not in INPUT_TYPES:
        raise InputError(f"{label} is {tensor.dtype}, and must be one of {', '.join(INPUT_TYPES)}")
    return Input(INPUT_TYPES[str(tensor.dtype)], sides, label)


def _sides(name: str, tensor: te.Tensor, score: Node, extents: Sequence[int]) -> tuple[Extent, ...]:
    """A side that one of the score's axes runs along takes that axis's name, so that it shrinks with it."""
    reads = [x.args for x in score.walk() if x.op == "read" and x.detail == name]

    def side(place: int, size: int) -> Extent:
        index, *others = {at[place] for at in reads}
        return (
            AXES[index.detail]
            if not others and index.op == "axis" and extents[index.detail] == size
            else size
        )

    return tuple(side(place, int(size)) for place, size in enumerate(tensor.shape))
