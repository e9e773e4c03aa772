"""Kernels are checked against the NumPy references, and here the references against PyTorch."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from heron_tune.config import load_workload
from heron_tune.schedules.ops import OPERATORS, operator_of
from heron_tune.schedules.ops.problem import ROW_OPERATORS
from tests.helpers import with_pytorch

PLANAR = [  # N, H, W, CI, CO, KH, KW, stride, padding, dilation
    [2, 9, 7, 3, 6, 3, 3, 1, 1, 1],
    [1, 15, 13, 3, 9, 7, 7, 2, 3, 1],
    [3, 11, 14, 5, 5, 1, 1, 2, 0, 1],
    [2, 13, 17, 4, 8, 2, 5, 1, 2, 3],
    [1, 16, 11, 3, 3, 4, 1, 3, 2, 2],
    [1, 5, 7, 1, 2, 3, 4, 1, 0, 2],  # the filter spans the whole image
    [2, 4, 3, 2, 4, 2, 3, 2, 1, 1],
]
BY_AXIS = [[2, 11, 9, 6, 12, 3, 2, [2, 1], [0, 3], [1, 2]], [1, 7, 13, 6, 6, 1, 7, [1, 3], [1, 0], 1]]
ARGUMENTS = {
    "gemm": [[7, 13, 5]],
    "dual_gemm": [[7, 13, 5]],
    "grouped_gemm": [[4, 11, 13, 5], [1, 1, 3, 2]],
    "bmm": [[3, 7, 13, 5], [1, 1, 9, 4]],
    "gemv": [[11, 17], [1, 3]],
    "scan": [[5, 9, 9], [3, 4, 11], [3, 13, 6]],
    "mean": [[3, 5, 7, 9], [1, 3, 1, 1]],
    "var": [[3, 5, 7, 9], [2, 3, 1, 1]],
    "c1d": [
        [2, 19, 6, 12, 3, [2], [1], 1],
        [2, 19, 3, 5, 3, 1, 1, 1],
        [1, 23, 4, 7, 4, 3, 5, 2],
        [3, 8, 5, 2, 1, 2, 0, 1],
    ],
    "c2d": [*PLANAR, *BY_AXIS, [1, 3, 3, 3, 2, 2, 1, 1, 4, 1]],  # the last pads by more than its filter
    "c2d_nhwc": PLANAR + BY_AXIS,
    "c2d_ohwi": PLANAR + BY_AXIS,
    "dil": PLANAR + BY_AXIS,
    "c3d": [
        [1, 5, 7, 6, 6, 12, 2, 3, 3, [1, 2, 3], [0, 1, 2], [2, 1, 1]],
        [2, 5, 7, 6, 3, 4, 3, 3, 3, 1, 1, 1],
        [1, 9, 8, 11, 3, 5, 1, 2, 3, 2, 2, 3],
    ],
    "t1d": [[2, 9, 6, 12, 4, 2, 1, 1, 1], [1, 5, 3, 2, 2, 3, 0, 4, 3]],
    "t2d": [[*x, extra] for x in PLANAR for extra in range(max(x[-3], x[-1]))]
    + [[*BY_AXIS[0], [1, 0]], [*BY_AXIS[1], [0, 2]]],
    "t3d": [
        [2, 3, 4, 5, 3, 2, 2, 2, 2, 2, 0, 1, 0],
        [1, 3, 4, 5, 6, 12, 1, 3, 2, [1, 2, 3], [0, 1, 2], [1, 1, 2], [0, 1, 2]],
    ],
    "dep_nhwc": PLANAR + BY_AXIS,
    "dep": PLANAR + BY_AXIS,
    "attention": [[2, 6, 2, 7, 11, 8], [1, 3, 3, 140, 9, 16]],
}
EPILOGUES = ["none", "bias+relu", "bias+gelu+residual", "residual+gelu_tanh", "silu+gate+bias"]


def cases_of(op):
    """Each problem, with inputs for it."""
    listed = [{"op": op, "args": args, "epilogue": steps} for args in ARGUMENTS[op] for steps in EPILOGUES]
    if op == "attention":
        listed = [{"op": op, "args": args, "causal": True} for args in ARGUMENTS[op]]
    if op == "grouped_gemm":
        listed = [x for x in listed if "bias" not in x["epilogue"]]
    if OPERATORS[op].folds_norms:
        listed += [x | {"norm": "rms", "epsilon": 0.25} for x in listed]
    if OPERATORS[op].takes_groups:
        inputs = OPERATORS[op].arguments.index("CI")
        divisible = [x for x in listed if x["args"][inputs] == 6 and x["epilogue"] == "bias+relu"]
        assert divisible
        listed += [x | {"groups": groups} for x in divisible for groups in (2, 3, 6)]
    rng = np.random.default_rng(0)
    for case in load_workload({"cases": dict(enumerate(listed))}, {}).cases:
        *inputs, _ = operator_of(case.problem).tensors(case.problem)
        arrays = {x.name: rng.standard_normal(x.shape) for x in inputs}
        if op == "grouped_gemm":
            arrays |= OPERATORS[op].structured_inputs(case.problem, rng)
        yield case.problem, arrays


@pytest.fixture(scope="module")
def by_pytorch(tmp_path_factory):
    cases = dict(case for op in ARGUMENTS for case in cases_of(op))
    file = tmp_path_factory.mktemp("pytorch") / "cases"
    plain = [(x.op, x.args, x.groups, x.norm and x.epsilon, x.epilogue, y) for x, y in cases.items()]
    file.write_bytes(pickle.dumps(plain))
    with_pytorch(Path(__file__).with_name("by_pytorch.py"), file)
    return dict(zip(cases, pickle.loads(file.read_bytes()), strict=True))


def test_every_operators_reference_and_shape_are_pytorchs(by_pytorch):
    assert {*ARGUMENTS, *ROW_OPERATORS} == {*OPERATORS}  # tests/torch has the row operators'
    for problem, inputs in (case for op in ARGUMENTS for case in cases_of(op)):
        operator, expected = operator_of(problem), by_pytorch[problem]
        assert operator.tensors(problem)[-1].shape == expected.shape, problem
        found = operator.reference(problem, inputs)
        np.testing.assert_allclose(found, expected, 1e-10, 1e-12, err_msg=str(problem), strict=True)
