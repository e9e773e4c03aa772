import math

import numpy as np
import pytest

from heron_tune.schedules.ops import gemm as gemm_module
from heron_tune.schedules.ops.testdata import make_test_data
from tests.helpers import gemm

A, B = np.array([[1.0, 2.0], [-3.0, 0.5]]), np.array([[1.0, 0.0, -1.0], [2.0, 1.0, 0.25]])
PRODUCT = np.array([[5.0, 2.0, -0.5], [-2.0, 0.5, 3.125]])


def reference(task, **inputs):
    return task.operator.reference(task.problem, {"A": A, "B": B.T} | inputs)


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
def test_layouts_name_the_same_product(layout, monkeypatch):
    monkeypatch.setattr(gemm_module, "BLOCK", 2)
    a, b = (x.T if letter == "T" else x for x, letter in zip((A, B), layout, strict=True))
    task = gemm(2, 2, 3, layout=layout)
    assert [x.shape for x in task.tensors] == [a.shape, b.shape, (2, 3)]
    np.testing.assert_array_equal(reference(task, A=a, B=b), PRODUCT)


@pytest.mark.parametrize(
    ("step", "formula"),
    [
        ("relu", lambda x: max(x, 0)),
        ("gelu", lambda x: x * (1 + math.erf(x / 2**0.5)) / 2),
        ("gelu_tanh", lambda x: x * (1 + math.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2),
        ("silu", lambda x: x / (1 + math.exp(-x))),
    ],
)
def test_epilogues_apply_in_order(step, formula):
    bias, task = np.array([0.5, -1.0, 2.0]), gemm(2, 2, 3, epilogue=("bias", step, "residual"))
    expected = np.vectorize(formula, otypes=[float])(PRODUCT + bias) - PRODUCT
    np.testing.assert_allclose(reference(task, bias=bias, residual=-PRODUCT), expected)


def test_fp8_has_a_scale_for_each_operand():
    np.testing.assert_array_equal(reference(gemm(2, 2, 3, "fp8"), scale_a=[2.0], scale_b=[3.0]), 6 * PRODUCT)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "tf32", "fp8", "int8"])
def test_the_tolerance_passes_rounding_but_not_one_missing_term(dtype):
    task = gemm(32, 4096, 32, dtype)
    data = make_test_data(task)
    short = {**data.inputs, "A": data.inputs["A"].copy()}
    short["A"][:, -1] = 0

    def passes(sums):
        output = sums.astype(task.problem.out_dtype.numpy).astype(np.float64)
        return np.all(np.abs(output - data.expected) <= data.absolute + data.relative * np.abs(data.expected))

    assert passes(data.expected)
    assert not passes(task.operator.reference(task.problem, short))
