"""Sites as the cases of a config."""

from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops import operator_of
from heron_tune.schedules.ops.problem import KEYS_PLACE, Problem
from heron_tune.store.logs.record import problem_fields

from .graph import Site
from .graph.symbols import is_symbolic
from .graph.views import is_frozen, is_input, origins_of, shape_of, under_views, value_of

_PLAIN = {
    "add",
    "sub",
    "mul",
    "div",
    "if",
    "lt",
    "le",
    "gt",
    "ge",
    "and",
    "or",
    "real",
    "integer",
    "axis",
    "sum",
}


def cases_of(sites: Sequence[Site], wanted: Container[Problem] | None = None) -> dict[str, dict[str, Any]]:
    """The most costly first, since a short budget may not reach them all."""
    calls = [x for site in sites for x in site.calls if wanted is None or x.problem in wanted]
    counts, labels = Counter(x.problem for x in calls), {x.problem: x.label for x in calls}
    problems = sorted(counts, key=lambda x: -counts[x] * operator_of(x).flops(x))
    return {_name(x, labels[x]): _case(x) | {"count": counts[x]} for x in problems}


def _case(problem: Problem) -> dict[str, Any]:
    fields = problem_fields(problem)
    for key, place in ("least_rows", problem.rows_place), ("least_keys", KEYS_PLACE):
        if least := fields.pop(key, 0):
            fields["args"] = args = list(fields["args"])
            args[place] = [least, args[place]]
    return fields


def name_of(site: Site) -> str:
    return " and ".join(_name(x.problem, x.label) for x in site.calls)


def _name(problem: Problem, label: str) -> str:
    """A Definition's own name says little, so it gets the product's, with a hint of its epilogue."""
    if not problem.definition:
        return str(problem)
    epilogue = operator_of(problem).epilogue(problem)
    functions = dict.fromkeys(x.op for x in epilogue.walk() if x.op not in (*_PLAIN, "read"))
    types, checksum = str(problem).split()[-2:]
    return " ".join([label, types, *(f"+{x}" for x in functions), checksum])


def cache_mode(sites: Sequence[Site], hardware: Hardware) -> str:
    """Weights that outgrow L2 come from device memory on every call."""
    read = {under_views(x.node)[0] for site in sites for call in site.calls for x in call.sources}
    read = {x for x in read if is_frozen(x) or is_input(under_views(origins_of(x)[0])[0])}
    weights = [value_of(x) for x in read if not is_symbolic(*shape_of(x))]
    return "cold" if sum(x.numel() * x.element_size() for x in weights) > hardware.l2_bytes else "warm"
