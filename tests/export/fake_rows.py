"""Call the export of a range with frozen weights, as `fake_calls.py` calls a static one."""

import sys

import heron_tune
from tests.export.fake_tensors import Tensor, report, zeros

kernel = heron_tune.load(sys.argv[1])
layer = kernel.prepare(b := Tensor(zeros(8, 16)))


def call(rows, columns=16, output_rows=None):
    out = Tensor(zeros(rows if output_rows is None else output_rows, 8))
    return lambda: layer(Tensor(zeros(rows, columns)), out=out) is out


whole = zeros(100, 16)
report(
    {
        "shown": lambda: (kernel.rows, layer),
        **{rows: call(rows) for rows in (1, 16, 17, 64, 65, 100, 0, 101)},
        "columns": call(5, columns=8),
        "output": call(5, output_rows=6),
        "count": lambda: layer(),
        "host": lambda: layer(whole),
        "neighbours": lambda: bool(layer(Tensor(whole[:2]), out=Tensor(whole[2:3].reshape(2, 8)))),
        "unprepared": lambda: bool(kernel(Tensor(whole[:3]), b, out=Tensor(zeros(3, 8)))),
    }
)
