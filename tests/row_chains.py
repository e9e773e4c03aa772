"""Users' chains of row reductions. Each gives its output, its inputs, and the same in NumPy."""

import numpy as np
from scipy import special
from tvm import te, tirx

ROWS, COLUMNS = 6, 200


def matrix(name="x", dtype="float16"):
    return te.placeholder((ROWS, COLUMNS), dtype, name)


def over_row(reduce, term, name="total"):
    k = te.reduce_axis((0, COLUMNS), "k")
    return te.compute((ROWS,), lambda i: reduce(term(i, k), axis=k), name=name)


def whole(element, dtype="float16"):
    return te.compute((ROWS, COLUMNS), lambda i, j: element(i, j).astype(dtype), name="out")


def softmax_of(score):
    largest = over_row(te.max, score, "largest")
    powers = whole(lambda i, j: te.exp(score(i, j) - largest[i]), "float32")
    total = over_row(te.sum, lambda i, k: powers[i, k])
    return whole(lambda i, j: powers[i, j] / total[i])


def log_softmax():
    x = matrix(dtype="float32")
    largest = over_row(te.max, x, "largest")
    total = over_row(te.sum, lambda i, k: te.exp(x[i, k] - largest[i]))
    output = whole(lambda i, j: x[i, j] - largest[i] - te.log(total[i]), "float32")
    return output, [x], lambda x: special.log_softmax(x, 1)


def masked_softmax():
    """Scaled, with a causal mask and a mask for each column."""
    x, mask = matrix(), te.placeholder((COLUMNS,), "int8", "mask")

    def score(i, j):
        is_seen = tirx.any(j == 0, tirx.all(j <= 30 * i, mask[j] > 0))
        return te.if_then_else(is_seen, x[i, j].astype("float32") * 0.5, tirx.const(-np.inf, "float32"))

    def in_numpy(x, mask):
        i, j = np.ogrid[:ROWS, :COLUMNS]
        return special.softmax(np.where((j == 0) | (j <= 30 * i) & (mask > 0), x / 2, -np.inf), 1)

    return softmax_of(score), [x, mask], in_numpy


def row_min():
    x = matrix(dtype="bfloat16")
    return over_row(te.min, x), [x], lambda x: x.min(1)


def rescaled_to_one():
    """Two reductions in one pass"""
    x = matrix()
    low, high = over_row(te.min, x, "low"), over_row(te.max, x, "high")
    output = whole(lambda i, j: (x[i, j] - low[i]) / (high[i] - low[i]))
    return output, [x], lambda x: (x - x.min(1, keepdims=True)) / np.ptp(x, 1, keepdims=True)


def unit_channels():
    """L2 normalisation along an axis that is not the last, with the sums' axis kept."""
    x, k = te.placeholder((3, 20, 7), "float16", "x"), te.reduce_axis((0, 20), "k")
    squares = te.compute((3, 1, 7), lambda n, _, p: te.sum(x[n, k, p] * x[n, k, p], axis=k))
    output = te.compute(x.shape, lambda n, c, p: x[n, c, p] * te.rsqrt(squares[n, 0, p]))
    return output, [x], lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)


def instance_norm():
    """Two axes of rows, and two of columns that no vector divides."""
    x, scale = te.placeholder((2, 3, 5, 9), "float32", "x"), te.placeholder((3,), "float32", "scale")
    h, w = te.reduce_axis((0, 5), "h"), te.reduce_axis((0, 9), "w")
    total = te.compute((2, 3), lambda n, c: te.sum(x[n, c, h, w], axis=[h, w]))
    centred = te.compute(x.shape, lambda n, c, i, j: x[n, c, i, j] - total[n, c] / 45)
    squares = te.compute((2, 3), lambda n, c: te.sum(te.power(centred[n, c, h, w], 2), axis=[h, w]))
    output = te.compute(
        x.shape, lambda n, c, i, j: centred[n, c, i, j] * te.rsqrt(squares[n, c] / 45) * scale[c]
    )

    def in_numpy(x, scale):
        return (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True) * scale[:, None, None]

    return output, [x, scale], in_numpy


def max_pool():
    """A window, whose padding is left out by the reduction's condition"""
    x, k = te.placeholder((4, 40), "float16", "x"), te.reduce_axis((0, 3), "k")
    padded = te.compute(
        (4, 41), lambda c, p: te.if_then_else(p > 0, x[c, p - 1], tirx.const(0, "float16")), name="padded"
    )
    output = te.compute((4, 20), lambda c, p: te.max(padded[c, 2 * p + k], axis=k, where=2 * p + k > 0))

    def in_numpy(x):
        wide = np.pad(x, ((0, 0), (1, 0)), constant_values=-np.inf)
        return np.lib.stride_tricks.sliding_window_view(wide, 3, 1)[:, ::2].max(2)

    return output, [x], in_numpy


CHAINS = (log_softmax, masked_softmax, row_min, rescaled_to_one, unit_channels, instance_norm, max_pool)
