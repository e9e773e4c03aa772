"""A Definition as the JSON text in a log. A log is data: only what a Definition can hold is read."""

import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ...dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, INT8, INT32
from ...elementwise.nodes import IDENTITIES, Node, constant
from ...errors import InputError
from .definition import Definition, Extent, Input

T = TypeVar("T")

# 2 adds "masked", and 3 adds chains, with "combiners" and infinite constants. A definition is written in the
# oldest format that holds it, so that it stays the same problem.
FORMAT = 3
LONGEST = 24_000  # characters, which leaves a record well within a log's longest line
DEEPEST = 100
MOST_AXES = 24
STORED_TYPES = {x.storage: x for x in (FLOAT16, BFLOAT16, FLOAT32, FLOAT8, INT8, INT32)}
CAST_TYPES = {name: x for name, x in STORED_TYPES.items() if x != FLOAT8}
OUTPUT_TYPES = {x.storage: x for x in (FLOAT16, BFLOAT16, FLOAT32, INT32)}
LARGEST_REAL = 3.4028235e38
INFINITIES = ("-inf", "inf")  # for which JSON has no numbers

_INPUT_NAME = re.compile(r"A|B|input_[0-9]{1,4}")  # these reach the CUDA source
_ARGUMENT_NAME = re.compile(r"n[0-9]{1,4}")
TOO_LONG = f"with its stages written out, the operator is over {LONGEST:,} characters or {DEEPEST} levels"


def to_text(definition: Definition) -> str:
    fields = {
        "format": 3 if definition.combiners else 2 if definition.masked else 1,
        "inputs": {name: [x.dtype.storage, x.shape] for name, x in definition.inputs.items()},
        "spatial": definition.spatial,
        "reduced": definition.reduced,
        "terms": [listed(x) for x in definition.terms],
        "shape": definition.shape,
        "at": [listed(x) for x in definition.at],
        "result": listed(definition.result),
    }
    if definition.masked:
        fields["masked"] = True
    if definition.combiners:
        fields["combiners"] = definition.combiners
    return json.dumps(fields, separators=(",", ":"))


def listed(node: Node) -> Any:
    if node.is_constant:
        return str(node.detail) if math.isinf(node.detail) else node.detail
    detail = node.detail.storage if node.op == "cast" else node.detail
    head = [node.op] if detail is None else [node.op, detail]
    return [*head, *map(listed, node.args)]


def from_text(text: str) -> Definition:
    """Raises InputError for anything that `to_text` could not have written."""
    return read_stored(text, FORMAT, _definition)


def read_stored(text: str, newest: int, read: Callable[[dict[str, Any]], T]) -> T:
    """`read` is given the JSON's fields. Whatever it stumbles over is reported as damage."""
    try:
        if len(text) > LONGEST:
            raise InputError(TOO_LONG)
        fields = json.loads(text)
        if fields["format"] not in range(1, newest + 1):
            raise InputError(
                f"the operator's definition has format version {fields['format']!r:.20}, and this release "
                f"reads up to {newest}; upgrade heron-tune"
            )
        return read(fields)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise InputError("the operator's definition is damaged") from None


def _definition(fields: dict[str, Any]) -> Definition:
    require(all(_INPUT_NAME.fullmatch(name) for name in fields["inputs"]))
    inputs = {
        name: Input(STORED_TYPES[x], _shape(sides), name) for name, (x, sides) in fields["inputs"].items()
    }
    spatial, reduced, shape = (_shape(fields[key]) for key in ("spatial", "reduced", "shape"))
    if len(spatial + reduced) > MOST_AXES:
        raise InputError(f"a sum may have up to {MOST_AXES} axes")
    combiners = tuple(fields["combiners"]) if fields["format"] >= 3 else ()
    is_chain = bool(combiners)
    terms = tuple(
        expression_of(
            x, {"axis": len(spatial + reduced), "sum": number if is_chain else 0}, may_mask=is_chain
        )
        for number, x in enumerate(fields["terms"])
    )
    at = tuple(expression_of(x, {"axis": len(shape), "sum": 0}) for x in fields["at"])
    result = expression_of(fields["result"], {"axis": len(shape), "sum": len(terms)}, may_mask=is_chain)

    masked = fields.get("masked") is True
    definition = Definition(inputs, spatial, reduced, terms, shape, at, result, masked, combiners)
    if is_chain:
        require(len(combiners) == len(terms) and set(combiners) <= IDENTITIES.keys() and not masked)
        require(all(definition.kind(x) == "real" for x in terms))
    require(all(definition.kind(x) != "truth" for x in (*terms, result)))
    require(len(at) == len(spatial) and all(x.is_static and definition.kind(x) == "integer" for x in at))
    require(len({x.detail for x in definition.walk() if x.op == "sum"}) == len(terms) > 0)
    require({x.detail for x in definition.walk() if x.op == "read"} == inputs.keys() != set())
    return definition


def _shape(sides: list[Any]) -> tuple[Extent, ...]:
    require(0 < len(sides) <= MOST_AXES)
    require(all(x > 0 if type(x) is int else _ARGUMENT_NAME.fullmatch(x) for x in sides))
    return tuple(sides)


def expression_of(given: Any, counts: dict[str, int], depth: int = 0, may_mask: bool = False) -> Node:
    """`counts` says how many axes and sums there are to refer to. Only a mask may be infinite."""
    if given in INFINITIES:
        if not may_mask:
            raise InputError(f"a constant must be finite and fit in 32 bits, and {given} does not")
        return constant(float(given))
    if depth > DEEPEST:
        raise InputError(TOO_LONG)
    if type(given) in (int, float):
        if not abs(given) <= (LARGEST_REAL if type(given) is float else 2**31 - 1):
            raise InputError(f"a constant must be finite and fit in 32 bits, and {given!s:.40} does not")
        return constant(given)
    op, *args = given
    require(op not in ("real", "integer"))
    detail = args.pop(0) if op in (*counts, "read", "cast") else None
    if op in counts:
        require(type(detail) is int and 0 <= detail < counts[op] and not args)
    children = tuple(expression_of(x, counts, depth + 1, may_mask) for x in args)
    return Node(op, children, CAST_TYPES[str(detail)] if op == "cast" else detail)


def require(holds: bool) -> None:
    if not holds:
        raise ValueError
