"""A Definition: one of a user's operators, with its elementwise stages written out in place."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from ...dtypes import DType
from ...elementwise.nodes import COMPARISONS, FUNCTIONS, Kind, Node, kind_of
from ...errors import InputError

Extent: TypeAlias = Any  # a number; or, until the definition is `sized`, the name of an argument

_NUMBERS: tuple[Kind, ...] = ("real", "integer")
# Operation -> the kinds of its arguments -> the kind of its value
SIGNATURES: dict[str, dict[tuple[Kind, ...], Kind]] = {
    **{op: {(x, x): x for x in _NUMBERS} for op in ("add", "sub", "mul", "min", "max")},
    **{op: {(x, x): "truth" for x in _NUMBERS} for op in COMPARISONS},
    **{op: {("real",): "real"} for op in FUNCTIONS},
    **{op: {("integer", "integer"): "integer"} for op in ("floordiv", "floormod")},
    **{op: {("truth", "truth"): "truth"} for op in ("and", "or")},
    "div": {("real", "real"): "real"},
    "not": {("truth",): "truth"},
    "if": {("truth", x, x): x for x in _NUMBERS},
}


@dataclass(frozen=True)
class Input:
    dtype: DType
    shape: tuple[Extent, ...]
    label: str  # what messages call it; a user's name for it is never stored


@dataclass(frozen=True)
class Definition:
    """output[index] = result, given the sum of each term over `reduced` at the place `at` in `spatial`.

    A term's axes are the spatial ones and then the reduced ones. Those of `at` and `result` are the
    output's. In a chain, each term has a combiner, and may read the totals of earlier terms at its own place.
    """

    inputs: Mapping[str, Input]
    spatial: tuple[Extent, ...]
    reduced: tuple[Extent, ...]
    terms: tuple[Node, ...]
    shape: tuple[Extent, ...]
    at: tuple[Node, ...]
    result: Node
    masked: bool = False  # whether a mask over a whole term was moved onto its factors
    combiners: tuple[str, ...] = ()  # for each term of a chain; none if the terms are plain sums

    @property
    def extents(self) -> tuple[Extent, ...]:
        """Of a term's axes."""
        return self.spatial + self.reduced

    @functools.cached_property
    def arguments(self) -> tuple[str, ...]:
        shapes = [*(x.shape for x in self.inputs.values()), self.extents, self.shape]
        return tuple(dict.fromkeys(x for shape in shapes for x in shape if isinstance(x, str)))

    def sized(self, args: tuple[int, ...]) -> Self:
        sizes = dict(zip(self.arguments, args, strict=True))

        def numbers(shape: tuple[Extent, ...]) -> tuple[int, ...]:
            return tuple(sizes[x] if isinstance(x, str) else x for x in shape)

        return dataclasses.replace(
            self,
            inputs={name: dataclasses.replace(x, shape=numbers(x.shape)) for name, x in self.inputs.items()},
            spatial=numbers(self.spatial),
            reduced=numbers(self.reduced),
            shape=numbers(self.shape),
        )

    def walk(self) -> Iterator[Node]:
        for root in (*self.terms, *self.at, self.result):
            yield from root.walk()

    def kind(self, node: Node) -> Kind:
        """Raises InputError if `node` is not an expression that we can both build and evaluate."""
        kinds = tuple(map(self.kind, node.args))
        match node.op:
            case "real":
                return "real"
            case "integer" | "axis":
                return "integer"
            case "sum":
                return self.kind(self.terms[node.detail])
            case "read":
                tensor = self.inputs[node.detail]
                if not all(x.is_static for x in node.args):
                    raise InputError(
                        f"{tensor.label} is indexed by another tensor's values, and gathers are not supported"
                    )
                if kinds == ("integer",) * len(tensor.shape):
                    return kind_of(tensor.dtype)
            case "cast" if kinds == ("real",) and node.detail.is_integer:
                raise InputError(
                    f"a cast from floating point to {node.detail.name} is not supported: its result jumps "
                    "with the last bits of its argument, so no kernel could be checked"
                )
            case "cast" if kinds in (("real",), ("integer",)):
                return kind_of(node.detail)
            case "floordiv" | "floormod" if not (node.args[-1].op == "integer" and node.args[-1].detail > 0):
                raise InputError("// and % must divide by a positive whole constant")
        if kind := SIGNATURES.get(node.op, {}).get(kinds):
            return kind
        raise InputError(f"{node.op!r:.40} is not supported on arguments of the kinds ({', '.join(kinds)})")
