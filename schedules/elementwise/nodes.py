"""Expressions as data. Reals are computed in float32 and integers in int32, whatever a tensor stores."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from ..dtypes import DType

Kind: TypeAlias = Literal["real", "integer", "truth"]

FUNCTIONS = ("abs", "cos", "erf", "exp", "log", "rsqrt", "sigmoid", "sin", "sqrt", "tanh")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
IDENTITIES = {"sum": 0.0, "max": -math.inf, "min": math.inf}  # of the combiners of a reduction
OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq", "and": "or", "or": "and"}


@dataclass(frozen=True)
class Node:
    """Besides the operations that their names explain:

    real, integer   the constant `detail`
    axis            the index along axis number `detail`
    sum             the total of term number `detail`
    read            the input named `detail`, at the index `args`
    cast            args[0], rounded to the type `detail`
    if              args[1] where args[0] holds, and elsewhere args[2]; only the chosen one is read
    """

    op: str
    args: tuple["Node", ...] = ()
    detail: Any = None  # its type depends on `op`

    def __add__(self, other: "Node | float") -> "Node":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Node":
        return apply("add", other, self)

    def __sub__(self, other: "Node | float") -> "Node":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Node":
        return apply("sub", other, self)

    def __mul__(self, other: "Node | float") -> "Node":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Node":
        return apply("mul", other, self)

    def __truediv__(self, other: "Node | float") -> "Node":
        return apply("div", self, other)

    def walk(self) -> Iterator["Node"]:
        yield self
        for arg in self.args:
            yield from arg.walk()

    def replacing(self, parts: Mapping["Node", "Node"]) -> "Node":
        return parts.get(self) or Node(self.op, tuple(x.replacing(parts) for x in self.args), self.detail)

    @property
    def axes(self) -> frozenset[int]:
        return frozenset(x.detail for x in self.walk() if x.op == "axis")

    @property
    def reads(self) -> list[str]:
        return [x.detail for x in self.walk() if x.op == "read"]

    @property
    def is_static(self) -> bool:
        """Whether it follows from the indices alone."""
        return all(x.op not in ("read", "sum") for x in self.walk())

    @property
    def is_constant(self) -> bool:
        return self.op in ("real", "integer")

    @property
    def is_zero(self) -> bool:
        return self.is_constant and self.detail == 0


def kind_of(dtype: DType) -> Kind:
    return "integer" if dtype.is_integer else "real"


def constant(value: float) -> Node:
    return Node("real" if isinstance(value, float) else "integer", (), value)


def axis(number: int) -> Node:
    return Node("axis", (), number)


def total(term: int = 0) -> Node:
    return Node("sum", (), term)


def read(name: str, *index: Node) -> Node:
    return Node("read", index, name)


def apply(op: str, *args: Node | float) -> Node:
    return Node(op, tuple(x if isinstance(x, Node) else constant(x) for x in args))


def cast(value: Node, dtype: DType) -> Node:
    return Node("cast", (value,), dtype)


def joined(op: str, parts: Iterable[Node]) -> Node:
    return functools.reduce(functools.partial(apply, op), parts)


def gelu_argument(node: Node) -> Node | None:
    """u, if the node is x * (1 + erf(u)), and x is no constant."""
    if node.op == "mul" and not node.args[0].is_constant and (gate := node.args[1]).op == "add":
        for one, erf in (gate.args, gate.args[::-1]):
            if one == constant(1.0) and erf.op == "erf":
                return erf.args[0]
    return None


def parts_of(op: str, node: Node) -> list[Node]:
    """The inverse of `joined`, however the parts were bracketed."""
    return [part for arg in node.args for part in parts_of(op, arg)] if node.op == op else [node]
