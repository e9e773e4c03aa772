"""Attention in float64, a block of queries at a time, over only the keys that the band lets them see."""

import contextlib
import ctypes
import importlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...dtypes import Array
from ...elementwise.to_numpy import evaluated
from ..problem import Arrays, Values
from .variant import Band, Variant, scale_of

BLOCK_QUERIES = 128
MOST_THREADS = 8
# A score beyond this is a finite stand-in for a mask, which swallows the dot product that it is added to.
LARGEST_SCORE = 2.0**15


def attend(variant: Variant, q: Array, k: Array, v: Array, others: Arrays) -> tuple[Values, float]:
    """The output, and the size of the largest score that matters to it. All are [B, H, S, D]."""
    batches, heads, queries, _ = q.shape
    output, group, scale = np.zeros(q.shape), heads // k.shape[1], scale_of(variant.score)

    def one_head(place: tuple[int, ...]) -> float:
        batch, head = place
        keys, values = (x[batch, head // group].astype(np.float64) for x in (k, v))
        largest = 0.0
        for first in range(0, queries, BLOCK_QUERIES):
            rows = slice(first, min(first + BLOCK_QUERIES, queries))
            columns = _seen(variant.band, rows, len(keys))
            if columns.start >= columns.stop:
                continue
            scores = (q[batch, head, rows].astype(np.float64) * (1 if scale is None else scale)) @ keys[
                columns
            ].T
            index = np.ogrid[rows, columns]
            if scale is None:
                with np.errstate(all="ignore"):  # a branch that is not chosen may hold anything
                    exact = evaluated(
                        variant.score, [np.array(batch), np.array(head), *index], [scores], others
                    )
                    scores[:] = exact.astype(np.float32)
            _mask_outside(variant.band, scores, rows, columns)
            top = scores.max(axis=1, keepdims=True)
            is_empty = top == -np.inf
            with np.errstate(invalid="ignore"):
                scores -= np.where(is_empty, 0, top)
                weights = np.exp(scores, out=scores)
                sums = np.where(is_empty, 1, weights.sum(axis=1, keepdims=True))
                output[batch, head, rows] = weights @ values[columns] / sums
            largest = np.abs(top).max(where=np.abs(top) < LARGEST_SCORE, initial=largest)
        return float(largest)

    with _threads_in_place_of_blas() as count, ThreadPoolExecutor(count) as threads:
        return output, max(threads.map(one_head, np.ndindex(batches, heads)))


@contextlib.contextmanager
def _threads_in_place_of_blas() -> Iterator[int]:
    """Turns BLAS's threads off, and gives how many to use instead.

    On a busy machine they spend ten times as long waiting for each other as on these small products.
    """
    try:
        blas = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        before, set_threads = blas.scipy_openblas_get_num_threads64_(), blas.scipy_openblas_set_num_threads64_
    except (AttributeError, ImportError, OSError):  # NumPy has some other BLAS than that of its wheels
        yield 1
        return
    set_threads(1)
    try:
        yield min(len(os.sched_getaffinity(0)), MOST_THREADS)
    finally:
        set_threads(before)


def _seen(band: Band, rows: slice, keys: int) -> slice:
    low, high = band
    return slice(
        0 if low is None else max(rows.start + low, 0), keys if high is None else min(rows.stop + high, keys)
    )


def _mask_outside(band: Band, scores: Values, rows: slice, columns: slice) -> None:
    """The band's edges cross only the first and the last few columns of a block."""
    (low, high), (query, key), width = band, np.ogrid[rows, columns], len(scores)
    if low is not None:
        scores[:, :width][key[:, :width] - query < low] = -np.inf
    if high is not None:
        scores[:, -width:][key[:, -width:] - query > high] = -np.inf
