"""Operators: each has arguments, a compute DAG and a NumPy reference, and owns no schedule."""

import importlib
import pkgutil

from ..errors import InputError, unknown
from .attention import attention_operator
from .custom import CUSTOM, custom_operator
from .dlboost import dlboost_operator
from .operator import Operator
from .problem import Problem

# A file here adds operators by listing them in an OPERATORS of its own.
_FILES = [importlib.import_module(f".{x.name}", __name__) for x in pkgutil.iter_modules(__path__)]
OPERATORS: dict[str, Operator] = {
    name: x for file in _FILES for name, x in getattr(file, "OPERATORS", {}).items()
}


def operator_of(problem: Problem) -> Operator:
    if problem.platform == "dlboost":
        return dlboost_operator(problem.op)
    if problem.op == CUSTOM:
        return custom_operator(problem.definition)
    if problem.op == "attention":
        return attention_operator(problem.definition)
    if problem.op not in OPERATORS:
        raise unknown("operator", problem.op, OPERATORS)
    if problem.definition:
        raise InputError(f"{problem.op} takes no definition")
    return OPERATORS[problem.op]
