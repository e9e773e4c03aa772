"""A Variant: what tells one kind of attention from another, apart from its sizes. A user's own is stored."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ...dtypes import BOOL, UINT8
from ...elementwise.nodes import Node, constant, total
from ..custom.definition import Definition, Input
from ..custom.stored import STORED_TYPES, expression_of, listed, read_stored, require

# The score is masked unless low <= key - query <= high. None sets no limit.
Band: TypeAlias = tuple[int | None, int | None]

FORMAT = 1
AXES = ("batch", "heads", "queries", "keys")  # of a score
OPERANDS = ("Q", "K", "V", "dense")
ORDERS = ("BHSD", "BSHD", "HSD", "SHD", "SD")  # of an operand's axes: batch, heads, sequence and head
MASK = "mask"  # the name of a built-in mask
MASKED = constant(-math.inf)
INPUT_TYPES = STORED_TYPES | {x.name: x for x in (BOOL, UINT8)}


@dataclass(frozen=True)
class Variant:
    score: Node  # at the `AXES`, from the sum that is the dot product of a query and a key
    band: Band = (None, None)
    others: Mapping[str, Input] = field(default_factory=dict)  # that it reads; a side may name one of `AXES`
    orders: tuple[str, ...] = ("BHSD",) * len(OPERANDS)
    given: tuple[str, ...] = ()  # the inputs' names in the order of a call, unless Q, K and V come first

    def definition(self, extents: tuple[int, ...]) -> Definition:
        """The score as an epilogue of the dot products, so that its kinds and its reads can be checked."""
        sizes = dict(zip(AXES, extents, strict=True))
        others = {
            name: Input(x.dtype, tuple(sizes.get(side, side) for side in x.shape), x.label)
            for name, x in self.others.items()
        }
        return Definition(others, (), (1,), (constant(1.0),), extents, (), self.score)

    def repeats_along(self, axis: int) -> bool:
        """Whether scores repeat along one of the `AXES` if the inputs do."""
        index = Node("axis", (), axis)

        def sees_index(node: Node) -> bool:
            if node.op != "read":
                return node == index or any(map(sees_index, node.args))
            sides = zip(node.args, self.others[node.detail].shape, strict=True)
            return any(side != AXES[axis] if x == index else axis in x.axes for x, side in sides)

        return not sees_index(self.score)


def scale_of(score: Node) -> float | None:
    """If the score is only the dot product times a constant."""
    is_plain = score.op == "mul" and score.args[0] == total() and score.args[1].is_constant
    return float(score.args[1].detail) if is_plain else None


def scores_in(band: Band, queries: int, keys: int) -> int:
    """How many of one head's scores the band keeps."""

    def staircase(rows: int) -> int:
        """The scores in so many rows, of which the first has none and each has one more, up to `keys`."""
        rising = min(max(rows, 0), keys)
        return rising * (rising - 1) // 2 + max(rows - keys, 0) * keys

    low, high = band
    first, stop = -queries if low is None else low, keys if high is None else high + 1
    return max(staircase(stop + queries) - staircase(stop) - staircase(first + queries) + staircase(first), 0)


def to_text(variant: Variant) -> str:
    fields = {
        "format": FORMAT,
        "inputs": variant.given,
        "orders": variant.orders,
        "others": {name: [x.dtype.name, x.shape] for name, x in variant.others.items()},
        "band": variant.band,
        "score": listed(variant.score),
    }
    return json.dumps(fields, separators=(",", ":"))


def from_text(text: str) -> Variant:
    """Raises InputError for anything that `to_text` could not have written."""
    return read_stored(text, FORMAT, _variant)


def _variant(fields: dict[str, Any]) -> Variant:
    types = {x.name: x for x in INPUT_TYPES.values()}
    others = {name: Input(types[x], tuple(sides), name) for name, (x, sides) in fields["others"].items()}
    given, orders, (low, high) = tuple(fields["inputs"]), tuple(fields["orders"]), fields["band"]
    names = {f"input_{place}" for place in range(len(given))}  # these reach the CUDA source
    require(others.keys() <= names and sorted(given) == sorted([*OPERANDS[:-1], *others]))
    require(len(orders) == len(OPERANDS) and all(x in ORDERS for x in orders))
    require(all(x is None or (type(x) is int and abs(x) < 2**30) for x in (low, high)))
    sides = [side for x in others.values() for side in x.shape or [0]]
    require(all(x in AXES or (type(x) is int and x > 0) for x in sides))
    score = expression_of(fields["score"], {"axis": len(AXES), "sum": 1}, may_mask=True)
    variant = Variant(score, (low, high), others, orders, given)
    require(variant.definition((1,) * len(AXES)).kind(score) == "real" and set(score.reads) == others.keys())
    return variant
