"""Symbolic sizes. In the layouts, each symbol is a prime of its own, which is larger than any real size.

Such numbers divide and equal each other only where the sizes do for every value of the symbols. So the
layouts need no algebra of their own, and nothing that they ask adds a guard to the graph.
"""

import functools
import itertools
import math
from typing import Any

import sympy

LEAST_STAND_IN = 2**31  # no kernel takes a size as large
USUAL_ROWS = 512  # are covered if nothing says that there will be more
LOOSE_BOUND = 2**14  # a bound above this says little about the sizes that will come
SMALLEST_TILE = 16  # a range that starts within it starts at 1, so that more graphs share its kernels

_primes = filter(sympy.isprime, itertools.count(LEAST_STAND_IN))


def stand_in(size: Any) -> int:
    """For an int or a SymInt."""
    return size if isinstance(size, int) else _stand_in(size.node.expr)


def is_symbolic(*sizes: int) -> bool:
    return any(x >= LEAST_STAND_IN for x in sizes)


def range_of(rows: Any, max_rows: int | None) -> range:
    """The values of a SymInt that kernels should cover. It is empty if they are all above `max_rows`."""
    bounds = rows.node.shape_env.bound_sympy(rows.node.expr)
    if not max_rows:
        example = 2 ** ((rows.node.hint or 1) - 1).bit_length()
        max_rows = LOOSE_BOUND if bounds.upper <= LOOSE_BOUND else max(USUAL_ROWS, example)
    least = int(bounds.lower) if bounds.lower > SMALLEST_TILE else 1
    return range(least, int(min(bounds.upper, max_rows)) + 1)


@functools.cache
def _stand_in(size: Any) -> int:
    """A factor that is no symbol, such as `s + 1`, is taken for one."""
    if size.is_Integer:
        return int(size)
    count, rest = sympy.factor_terms(size).as_coeff_Mul()
    powers = rest.as_powers_dict()
    if not all(x.is_Integer and x > 0 for x in map(sympy.sympify, (count, *powers.values()))):
        return _prime(size)
    return int(count * math.prod(_prime(x) ** power for x, power in powers.items()))


@functools.cache
def _prime(factor: Any) -> int:
    return int(next(_primes))
