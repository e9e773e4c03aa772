"""Call the exports of attention, as `fake_calls.py` calls a product's."""

import sys

import numpy as np

import heron_tune
from tests.export.fake_tensors import Tensor, report, view, zeros

table, decode = map(heron_tune.load, sys.argv[1:])


def call(queries, keys, kernel=table, v=None, mask=np.bool_):
    q, k, out = (zeros(2, *x, 8).swapaxes(1, 2) for x in ((queries, 4), (keys, 2), (queries, 4)))
    v = view((2, 2, keys, 8), (1024, 512, 8, 1)) if v is None else v
    return lambda: bool(kernel(*map(Tensor, (q, k, v, zeros(2, 1, 1, keys, dtype=mask))), out=Tensor(out)))


report(
    {
        "ranges": lambda: (table.rows, table.keys, decode.rows, decode.keys),
        "shown": lambda: table,
        **{lengths: call(*lengths) for lengths in [(1, 2), (3, 2), (9, 40), (10, 40), (9, 41)]},
        "other keys": call(5, 7, v=view((2, 2, 8, 8), (1024, 512, 8, 1))),
        "dense": call(5, 7, v=zeros(2, 2, 7, 8)),
        "bytes": call(5, 7, mask=np.uint8),
        "keys alone": call(1, 33, decode),
    }
)
