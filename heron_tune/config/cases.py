"""What to tune: the `cases` of a config."""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from heron_tune.schedules.dtypes import FLOAT8, FLOAT16, FLOAT32, INT8, OUTPUTS, DType, dtype_named
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops import OPERATORS, operator_of
from heron_tune.schedules.ops.attention.operator import MASKS
from heron_tune.schedules.ops.custom import CUSTOM
from heron_tune.schedules.ops.dlboost import ChannelsLast
from heron_tune.schedules.ops.epilogue import ACTIVATIONS, EPILOGUES
from heron_tune.schedules.ops.folded_norm import NORMS
from heron_tune.schedules.ops.operator import Operator
from heron_tune.schedules.ops.problem import Arguments, Problem
from heron_tune.schedules.ops.quantization import WEIGHT_BITS
from heron_tune.schedules.ops.scaling import SCALINGS
from heron_tune.schedules.task import ALL_LAYOUTS, check_problem, each_axis
from heron_tune.support.text import parse_number

from . import values


@dataclass(frozen=True)
class Case:
    name: str
    problem: Problem
    count: int | None = None  # how often it occurs in a network, if the config says

    @property
    def weight(self) -> int:
        return self.count or 1


def _dtype(value: Any) -> DType:
    return dtype_named(values.text(value))


def _accumulate(value: Any) -> DType:
    with contextlib.suppress(InputError):
        if (dtype := _dtype(value)) in (FLOAT32, FLOAT16):
            return dtype
    raise InputError(f"must be fp32 or fp16, not {value!r:.40}")


def _weight_dtype(value: Any) -> str:
    """A case may say none, where its config's other cases are quantised."""
    with contextlib.suppress(InputError):
        value = {FLOAT8: "fp8", INT8: "int8"}.get(_dtype(value), value)
    name: str = values.one_of("weight_dtype", [*WEIGHT_BITS, "none"])(value)
    return "" if name == "none" else name


def _norm(value: Any) -> str:
    name: str = values.one_of("norm", [*NORMS, "none"])(value)
    return "" if name == "none" else name


def _group_size(value: Any) -> int:
    """Checkpoints write -1 for one scale a channel."""
    return 0 if parse_number(value) == -1 else values.index(value)


def _epilogue(value: Any) -> tuple[str, ...]:
    """A list of steps, or one string such as "bias+gelu"."""
    steps = value if isinstance(value, list | tuple) else re.findall(r"[^\s+,]+", str(value))
    return tuple(values.one_of("epilogue", EPILOGUES)(step) for step in steps if str(step).lower() != "none")


def _mask(value: Any) -> str:
    name: str = values.one_of("mask", [*MASKS, "none"])(value)
    return "" if name == "none" else name


def _mask_shape(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise InputError(f'must be a list such as ["batch", 1, "queries", "keys"], not {value!r:.40}')
    return tuple(str(x).strip().lower() for x in value)


def _scale(value: Any) -> float:
    if (number := parse_number(value)) is None:
        raise InputError(f"must be a number, not {value!r:.40}")
    return float(number)


def _strides(value: Any) -> tuple[tuple[int, ...], ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(x, list | tuple) for x in value):
        raise InputError(f"must be a list for each of Q, K, V and the output, not {value!r:.40}")
    return tuple(tuple(map(values.index, x)) for x in value)


# A config sets these for all its cases, and a case can set them for itself.
_READERS: dict[str, Any] = {
    "in_dtype": _dtype,
    "out_dtype": _dtype,
    "accumulate": _accumulate,
    "layout": values.one_of("layout", ALL_LAYOUTS),
    "epilogue": _epilogue,
    "dependent_launch": values.flag,
    "freeze": values.flag,
    "groups": values.whole,
    "weight_dtype": _weight_dtype,
    "group_size": _group_size,
    "zero_points": values.flag,
    "scales": values.one_of("scales", SCALINGS),
    "activation": values.one_of("activation", ACTIVATIONS),
    "epsilon": values.positive,
    "residual": values.flag,
    "norm": _norm,
    "causal": values.flag,
    "mask": _mask,
    "mask_shape": _mask_shape,
    "scale": _scale,
    "strides": _strides,
}
KEYS = tuple(_READERS)


def problem_options(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {}
    for key in (key for key in given if key in _READERS):
        with values.located(key):
            options[key] = _READERS[key](given[key])
    return options


def platform_options(platform: str) -> dict[str, Any]:
    return {"platform": platform} | ({"in_dtype": INT8} if platform == "dlboost" else {})


def read_cases(given: Any, defaults: Mapping[str, Any]) -> list[Case]:
    if not isinstance(given, Mapping) or not given:
        raise InputError('"cases" must name at least one, as in {"G1": ["gemm", [1024, 1024, 1024]]}')
    cases: dict[str, Case] = {}
    for key, entry in given.items():
        name = str(key).strip()
        with values.located(f"case {name!r:.80}"):
            if not name or name in cases:
                raise InputError("duplicate case name" if name else "a case needs a name")
            cases[name] = _case(name, entry, defaults)
    return list(cases.values())


def _case(name: str, entry: Any, defaults: Mapping[str, Any]) -> Case:
    if isinstance(entry, list | tuple) and len(entry) in (2, 3):
        entry = dict(zip(("op", "args", "count"), entry, strict=False))
    if not isinstance(entry, Mapping):
        raise InputError('must be [op, [arguments]], [op, [arguments], count] or {"op": ..., "args": ...}')
    entry = values.keyed(entry, ("op", "args", "count", "definition", *KEYS))
    if missing := [key for key in ("op", "args") if key not in entry]:
        raise InputError(f"{missing[0]} is missing")
    with values.located("op"):
        op = values.one_of("operator", [CUSTOM, "attention"] if "definition" in entry else OPERATORS)(
            entry["op"]
        )
    with values.located("count"):
        count = values.whole(entry["count"]) if "count" in entry else None

    own = problem_options(entry)
    options = {**defaults, **own}
    if "in_dtype" in options and "out_dtype" not in (own if "in_dtype" in own else options):
        options["out_dtype"] = OUTPUTS.get(options["in_dtype"], [options["in_dtype"]])[0]
    if own.get("weight_dtype") == "":
        options |= {"group_size": 0, "zero_points": False} | own
    if own.get("norm") == "" and "norm" in defaults:
        options |= {"epsilon": Problem.epsilon} | own
    if "definition" in entry:
        with values.located("definition"):
            options["definition"] = values.text(entry["definition"])
    operator = operator_of(Problem(op, (), **options))
    given, weight_format = _without_weight_format(operator, entry["args"])
    given, options["least_rows"] = _without_range(operator, operator.row_argument, given)
    given, options["least_keys"] = _without_range(operator, operator.key_argument, given)
    problem = Problem(op, _arguments(op, operator, given), weight_format=weight_format, **options)
    check_problem(problem)
    return Case(name, problem, count)


def _without_weight_format(operator: Operator, given: Any) -> tuple[Any, str]:
    """A convolution for dlboost may have one more argument, which is a word."""
    word = given[-1] if isinstance(given, list | tuple) and given else None
    if not isinstance(word, str) or not re.match(r"\s*[A-Za-z]{3}", word):
        return given, ""
    if isinstance(operator, ChannelsLast):
        return given[:-1], str(operator.format_named(word.strip()))
    return (given[:-1], word.strip()) if len(given) > len(operator.arguments) else (given, "")


def _without_range(operator: Operator, argument: str, given: Any) -> tuple[Any, int]:
    """[least, most] in place of an argument says that it is given at run time. Returns the least, or 0."""
    if not argument or not isinstance(given, list | tuple):
        return given, 0
    place = operator.arguments.index(argument)
    if place >= len(given) or not isinstance(bounds := given[place], list | tuple):
        return given, 0
    with values.located(argument):
        if len(bounds) != 2:
            raise InputError(f"a range is [least, most], not {bounds!s:.40}")
        return [*given[:place], bounds[1], *given[place + 1 :]], values.whole(bounds[0])


def _arguments(op: str, operator: Operator, given: Any) -> Arguments:
    names = operator.arguments
    if not isinstance(given, list | tuple) or len(given) > len(names):
        raise InputError(f"{op} takes the arguments [{', '.join(names)}], not {given!s:.60}")
    sizes = []
    for name, value in zip(names, given, strict=False):
        given_axes = each_axis(operator, name, value)
        with values.located(name):
            sizes.append(
                tuple(values.whole(x, least=int(name not in operator.may_be_zero)) for x in given_axes)
            )
    return tuple(sizes)
