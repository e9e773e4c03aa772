"""Find the band of keys that attention's score keeps, as a causal mask does. Other tiles are skipped."""

import math

from tvm import tirx

from .. import ir
from ..aliases import IRExpr, Var
from ..ops.attention.variant import Band
from .access import limits_of
from .axes import Axis
from .stages import are_equal, loads, uncast_fully

FINITE_MASK = -1e9  # and below: where a row has other keys, a score this low has a weight of exactly zero


def without_band(whole: IRExpr, query: Var, key: Var, queries: int, keys: int) -> tuple[IRExpr, Band]:
    """Take the masks that compare key - query with a constant out of the score."""
    for lowest in (FINITE_MASK, -math.inf):
        score, tests = _unmasked(whole, lowest)
        lows, highs, others = [], [], []
        for test in tests:
            match _limit(test, query, key):
                case (1, constant):
                    lows.append(-constant)
                case (-1, constant):
                    highs.append(constant)
                case _:
                    others.append(test)
        low, high = max(lows, default=None), min(highs, default=None)
        # Where a finite mask covers a whole row, the softmax weighs its keys alike, and a band would not.
        has_no_empty_row = (high is None or high >= 0) and (
            low is None or (queries - 1 + low < keys and (high is None or low <= high))
        )
        if lowest == -math.inf or (
            has_no_empty_row and not others and not _has_constant_below(score, lowest)
        ):
            break
    # A read at a place such as query - key may be inside its tensor only within the band.
    guards_reads = any(not isinstance(x, tirx.Var | tirx.IntImm) for _, at in loads(whole) for x in at)
    for test in tests if guards_reads else others:
        choose = tirx.if_then_else if loads(score) else tirx.Select
        score = choose(test, score, tirx.const(-math.inf, "float32"))
    return score, (low, high)


def _has_constant_below(score: IRExpr, lowest: float) -> bool:
    return any(x.value <= lowest for x in ir.find(score, tirx.FloatImm))


def _unmasked(score: IRExpr, lowest: float) -> tuple[IRExpr, list[IRExpr]]:
    """The score where all of some tests hold. Elsewhere it is `lowest` or below."""
    if isinstance(score, tirx.Add):
        (a, first), (b, second) = _unmasked(score.a, lowest), _unmasked(score.b, lowest)
        return a + b, first + second
    if isinstance(score, tirx.Select):
        test, then, otherwise = score.condition, score.true_value, score.false_value
    elif ir.is_call(score, "prim.if_then_else"):
        test, then, otherwise = score.args
    else:
        return score, []
    for kept, dropped, holds in ((then, otherwise, True), (otherwise, then, False)):
        if isinstance(dropped := uncast_fully(dropped), tirx.FloatImm) and dropped.value <= lowest:
            inner, tests = _unmasked(kept, lowest)
            return inner, tests + _conjuncts(test, holds)
    return score, []


def _conjuncts(test: IRExpr, holds: bool) -> list[IRExpr]:
    """Tests that all hold just where `test` does, or else just where it does not."""
    name = type(test).__name__.removeprefix("Bitwise")
    if name == "Not":
        return _conjuncts(test.a, not holds)
    if name == ("And" if holds else "Or"):
        return _conjuncts(test.b, holds) + _conjuncts(test.a, holds)
    if name not in _OPPOSITES or "int" not in str(test.a.ty):
        return [test if holds else tirx.Not(test)]
    kind = type(test) if holds else _OPPOSITES[name]
    if kind in (tirx.LT, tirx.LE) and (inner := _inside_abs(test.a)) is not None:
        return [kind(inner, test.b), kind(0 - inner, test.b)]
    return [kind(test.a, test.b)]


_OPPOSITES = {"LT": tirx.GE, "LE": tirx.GT, "GT": tirx.LE, "GE": tirx.LT}


def _inside_abs(expr: IRExpr) -> IRExpr | None:
    is_abs = isinstance(expr, tirx.Select) and are_equal(expr, tirx.abs(expr.true_value))
    return expr.true_value if is_abs else None


def _limit(test: IRExpr, query: Var, key: Var) -> tuple[int, int] | None:
    """(sign, constant), if the test is sign * (key - query) + constant >= 0."""
    axes = Axis(query, 2), Axis(key, 2)  # an extent of 1 would drop the axis
    if not (limits := limits_of(test, axes)):
        return None
    (limit,) = limits
    sign = limit.step(axes[1])
    return (sign, limit.constant) if limit.step(axes[0]) == -sign else None
