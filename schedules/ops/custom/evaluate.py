"""The reference: a Definition worked out by NumPy, a block at a time, and without TVM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...dtypes import FLOAT8, TFLOAT32, DType
from ...elementwise.nodes import IDENTITIES, Node
from ...elementwise.to_numpy import OUTPUT_BLOCK, blocks, gather
from ...errors import InputError
from .. import fp16_sums
from ..problem import Arrays, Problem
from .definition import Definition
from .inexact import Inexact, Numeric, applied, chosen, rounded

FACTOR_BLOCK = 2**22  # elements; large, as each block of one factor meets every block of the other
CHAIN_ERROR = 2**-18  # of a sum on CUDA cores, as a share of its terms' sizes. They round, so errors cancel.
_COMBINERS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def evaluate(definition: Definition, problem: Problem, inputs: Arrays) -> Inexact:
    """The output before its last rounding, and how far a correct kernel may be from each element."""
    output = Inexact(np.empty(definition.shape), np.empty(definition.shape))
    with np.errstate(all="ignore"):  # a branch that is not chosen may hold anything
        if definition.combiners:
            sums = _chained(definition, inputs)
        else:
            sums = [_summed(definition, term, problem, inputs) for term in definition.terms]
        for block in blocks(definition.shape, [set(range(len(definition.shape)))], OUTPUT_BLOCK):
            index = np.ogrid[block]
            at = tuple(_Place(inputs, index).value(x).value for x in definition.at)
            place = _Place(inputs, index, [Inexact(x.value[at], x.error[at]) for x in sums])
            output.value[block], output.error[block] = place.value(definition.result)
    return output


@dataclass(frozen=True)
class _Place:
    inputs: Arrays
    index: Sequence[Numeric]  # an open grid
    totals: Sequence[Inexact] = ()

    def value(self, node: Node) -> Inexact:
        args = [self.value(x) for x in node.args]
        match node.op:
            case "real" | "integer":
                return Inexact(np.float64(np.float32(node.detail)) if node.op == "real" else node.detail)
            case "axis":
                return Inexact(self.index[node.detail])
            case "sum":
                return self.totals[int(node.detail)]
            case "read":
                return Inexact(gather(self.inputs[node.detail], [x.value for x in args]))
            case "cast":
                return rounded(args[0], node.detail)
            case "if":
                return chosen(*args)
        return applied(node.op, *args)


def _chained(definition: Definition, inputs: Arrays) -> list[Inexact]:
    """A total lies between those of its terms' lowest and highest values."""
    kept, extents = len(definition.spatial), definition.extents
    reduced = tuple(range(kept, len(extents)))
    totals: list[Inexact] = []
    for name, term in zip(definition.combiners, definition.terms, strict=True):
        combine, bounds = _COMBINERS[name], np.full((3, *definition.spatial), IDENTITIES[name])
        for block in blocks(extents, [set(range(len(extents)))], OUTPUT_BLOCK):
            index, sides = np.ogrid[block], [x.stop - x.start for x in block]
            row = tuple(index[:kept])
            value, error = _Place(inputs, index, [Inexact(x.value[row], x.error[row]) for x in totals]).value(
                term
            )
            error = np.where(np.isinf(value), 0, error + (CHAIN_ERROR * abs(value) if name == "sum" else 0))
            for bound, x in zip(bounds, (value, value - error, value + error), strict=True):
                part = combine.reduce(np.broadcast_to(x, sides), axis=reduced)
                bound[block[:kept]] = combine(bound[block[:kept]], part)
        total, low, high = bounds
        totals.append(Inexact(total, np.where(np.isinf(total), 0, np.maximum(total - low, high - total))))
    return totals


def _summed(definition: Definition, term: Node, problem: Problem, inputs: Arrays) -> Inexact:
    kept, extents = len(definition.spatial), definition.extents
    reduced = set(range(kept, len(extents)))
    factors = term.args if term.op == "mul" else (term,)
    sums, errors = np.zeros(definition.spatial), np.zeros(definition.spatial)
    squares = np.zeros(len(factors))  # each factor's mean square

    for block in blocks(extents, [x.axes | reduced for x in factors], FACTOR_BLOCK):
        place, sides = _Place(inputs, np.ogrid[block]), [x.stop - x.start for x in block]
        values = [_as_multiplied(place.value(x), problem.in_dtype) for x in factors]
        sums[block[:kept]] += _contracted([x.value for x in values], sides, kept)
        for number, x in enumerate(values):
            squares[number] += np.mean(np.square(x.value)) * math.prod(sides) / math.prod(extents)
            if np.any(x.error):
                others = [abs(other.value) for other in values if other is not x]
                errors[block[:kept]] += _contracted([x.error, *others], sides, kept)
    if definition.kind(term) == "integer":
        return Inexact(sums.astype(np.int64), errors)

    # Tensor cores truncate at each addition, so errors grow with the number of terms rather than with
    # its root, and with the sum itself where terms do not cancel. fp8 units keep only some 14 bits.
    count = math.prod(definition.reduced)
    share, spread = 1e-5 + min(count * 2**-23, 2**-7), math.sqrt(count * squares.prod())
    if problem.in_dtype == FLOAT8:
        share += 2**-8
    if problem.sums_in_fp16:
        if fp16_sums.may_overflow(count, spread, abs(sums).max()):
            raise InputError(
                f"on random inputs fp16 sums could pass {fp16_sums.LARGEST:,.0f} and overflow, so no kernel "
                "could be checked; accumulate in fp32"
            )
        errors += fp16_sums.error_bound(count, spread, abs(sums))
    return Inexact(sums, errors + share * (spread + abs(sums) / 2))


def _as_multiplied(x: Inexact, in_dtype: DType) -> Inexact:
    """In tfloat32, the bits that are dropped count as error, as units differ in how they round."""
    value = np.asarray(x.value, np.float64)
    if in_dtype != TFLOAT32:
        return Inexact(value, x.error)
    has_low_bits = (value.astype(np.float32).view(np.uint32) & 0x1FFF != 0) | (x.error > 0)
    return Inexact(value, x.error + has_low_bits * 2 * TFLOAT32.rounding * abs(value))


def _contracted(factors: Sequence[Numeric], sides: Sequence[int], kept: int) -> Numeric:
    """The sum of the factors' product over all but the first `kept` axes. Factors may be broadcast."""
    operands: list[Numeric] = []
    shape = [1] * kept
    for factor in factors:
        full = np.broadcast_arrays(factor, np.empty([1] * kept + [*sides[kept:]], bool))[0]
        operands += [full.squeeze(), [axis for axis, size in enumerate(full.shape) if size > 1]]
        shape = list(map(max, shape, full.shape))
    return np.einsum(*operands, [axis for axis in range(kept) if shape[axis] > 1], optimize=True).reshape(
        shape
    )
