"""Test data that is not ordinary: NaN and infinities, outliers, a large mean, uneven experts, empty rows."""

import dataclasses

import ml_dtypes
import numpy as np

from heron_tune.schedules.dtypes import TFLOAT32, Array
from heron_tune.schedules.ops.attention.variant import MASK
from heron_tune.schedules.ops.grouped import OFFSETS
from heron_tune.schedules.ops.problem import Arrays, Tensor
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import TestData, make_test_data

KINDS = ("non-finite", "outliers", "large mean")
ROUTINGS = ("one expert", "few experts", "unused rows")
SCORES = ("large scores", "masked rows")
SCORE_FACTOR = 300  # the scores then reach thousands, and float32 has no exp of over 88
OUTLIER, LARGE_MEAN = 1e4, 1e3  # in standard deviations


def kinds_for(task: Task) -> tuple[str, ...]:
    """Integers have no unusual values, and scan's mask is documented to spread NaN."""
    if task.problem.op == "attention":
        return SCORES if task.problem.mask else SCORES[:1]
    if task.problem.op == "grouped_gemm":
        return ROUTINGS[:2] if task.problem.in_dtype.is_integer else KINDS[:1] + ROUTINGS
    if task.problem.op == "dual_gemm":  # a large sum multiplies the other's error, so no tolerance would tell
        return KINDS[:1]
    if task.problem.in_dtype.is_integer:
        return ()
    return KINDS[1:] if task.problem.op == "scan" else KINDS


def unusual_test_data(task: Task, kind: str, seed: int = 0) -> TestData:
    ordinary, rng = make_test_data(task, seed), np.random.default_rng(seed)
    inputs = dict(ordinary.inputs)
    if kind in SCORES:
        inputs |= _large_scores(inputs) if kind == "large scores" else _masked_rows(inputs, rng)
        return TestData(inputs, *task.operator.answer(task.problem, inputs), ordinary.relative)
    if kind in ROUTINGS:
        inputs[OFFSETS] = _offsets(task.problem.args[0], task.problem.args[1], kind, rng)
        return dataclasses.replace(
            ordinary, inputs=inputs, expected=task.operator.reference(task.problem, inputs)
        )
    # Scales have no spread. Large values go to the first operand alone, so that products stay in range.
    for tensor in [x for x in task.tensors[:-1] if x.spread][: None if kind == "non-finite" else 1]:
        inputs[tensor.name] = _changed(tensor, inputs[tensor.name], kind, rng)

    with np.errstate(all="ignore"):
        expected = task.operator.reference(task.problem, inputs)
        sums = np.abs(task.operator.totals(task.problem, inputs)[0])
        rounded = expected.astype(task.problem.out_dtype.numpy).astype(np.float64)
    # Rounding errors grow with the largest partial sums, which an output that is small by chance has too.
    scale = 1 if kind == "non-finite" else max(float(sums.max()), 1)
    expected = np.where(np.isinf(rounded), rounded, expected)
    return TestData(inputs, expected, ordinary.absolute * scale, ordinary.relative)


def _large_scores(inputs: Arrays) -> Arrays:
    """All of the first query's scores are far below zero too, so a maximum that starts from zero fails."""
    q, k = (inputs[name].astype(np.float32) for name in "QK")
    k[..., 0] = np.abs(k[..., 0]) + k.std()
    first = q.reshape(-1, q.shape[-1])[0]
    first[:] = [-4 * q.std(), *[0] * (len(first) - 1)]
    return {"Q": (q * SCORE_FACTOR).astype(inputs["Q"].dtype), "K": k.astype(inputs["K"].dtype)}


def _masked_rows(inputs: Arrays, rng: np.random.Generator) -> Arrays:
    """The first row has no key, as have a third of the others. Another third have only their last."""
    mask = inputs[MASK].copy()
    rows, (kept, masked) = (
        mask.reshape(-1, mask.shape[-1]),
        (1, 0) if mask.dtype == np.uint8 else (0, -np.inf),
    )
    fate = np.append(0, rng.integers(3, size=len(rows) - 1))
    rows[fate < 2] = masked
    rows[fate == 1, -1] = kept
    if mask.dtype == ml_dtypes.bfloat16:  # a finite mask, which overflows if it is scaled, weighs keys alike
        rows[-1] = ml_dtypes.finfo(mask.dtype).min
    return {MASK: mask}


def _offsets(experts: int, rows: int, kind: str, rng: np.random.Generator) -> Array:
    shares = (
        np.eye(experts)[rng.integers(experts)] if kind == "one expert" else rng.dirichlet([0.1] * experts)
    )
    return rng.multinomial(rows // 2 if kind == "unused rows" else rows, shares).cumsum().astype(np.int32)


def _changed(tensor: Tensor, ordinary: Array, kind: str, rng: np.random.Generator) -> Array:
    values, largest = ordinary.astype(np.float32), float(ml_dtypes.finfo(tensor.dtype.numpy).max) / 8
    if kind == "non-finite":
        values.flat[rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf
    elif kind == "outliers":  # at the start of each row of the second axis, where a shortcut would look
        values.reshape(len(values), *values.shape[1:2], -1)[0, ..., 0] += min(
            OUTLIER * tensor.spread, largest
        )
    else:
        values += min(LARGE_MEAN * tensor.spread, largest)
    if tensor.dtype == TFLOAT32:  # drop the bits that tensor cores do not read
        values.view(np.uint32)[...] &= np.uint32(0xFFFFE000)
    return values.astype(tensor.dtype.numpy)
