import numpy as np
import pytest
from tvm import te

from heron_tune import InputError
from heron_tune.schedules import plan as planning
from heron_tune.schedules.dag import contraction, contraction_in
from heron_tune.schedules.dag.reduction import reduction_in
from heron_tune.schedules.dtypes import FLOAT16
from heron_tune.schedules.emulator.machine import run_program
from heron_tune.schedules.families import family_named
from heron_tune.schedules.testdata import make_test_data
from tests.helpers import gemm, random_configs

M, K, N = 40, 72, 24
A, B = te.placeholder((M, K), "float16", "A"), te.placeholder((N, K), "float16", "B")


def product(left=lambda i, j, k: A[i, k], right=lambda i, j, k: B[j, k], reduce=te.sum):
    k = te.reduce_axis((0, K), "k")

    def element(i, j):
        return reduce(left(i, j, k).astype("float32") * right(i, j, k).astype("float32"), axis=k)

    return te.compute((M, N), element, name="sums")


def rounded(element):
    return te.compute((M, N), lambda i, j: element(i, j).astype("float16"), name="dense")


def match(output):
    return contraction_in(reduction_in([A, B], output), FLOAT16)


def test_operands_are_told_apart_by_their_axes_and_not_by_their_order():
    dag = match(rounded(product(lambda i, j, k: B[j, k], lambda i, j, k: A[i, k])))
    assert (dag.a.name, dag.b.name, dag.shape, dag.depth) == ("A", "B", (M, N), K)


def between_elementwise_stages():
    halved = te.compute((M, K), lambda i, k: A[i, k] * te.const(0.5, "float16"), name="halved")
    sums = product(left=lambda i, j, k: halved[i, k])
    shifted = te.compute((M, N), lambda i, j: sums[i, j] + 1.0, name="shifted")
    return rounded(shifted)


@pytest.mark.parametrize("family", ["wmma", "mma", "hopper", "simt"])
def test_elementwise_stages_on_both_sides_are_inlined(family, monkeypatch):
    for module in (planning, contraction):
        monkeypatch.setattr(
            module, "reduction_of", lambda _: reduction_in([A, B], between_elementwise_stages())
        )
    plan = family_named(family).plan(gemm(M, K, N))
    data = make_test_data(plan.task)
    output = run_program(
        plan.lower(random_configs(plan, 1)[0]), data.inputs, family_named(family).emulated_helpers()
    )
    np.testing.assert_allclose(output, data.expected / 2 + 1, atol=3e-3)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (lambda: rounded(lambda i, j: A[i, j]), "sums nothing"),
        (
            lambda: rounded(lambda i, j: product()[i, j] + product()[i, j] * product()[i, j]),
            "needs 3 accumulators",
        ),
        (lambda: rounded(lambda i, j: product()[0, j]), "must be elementwise"),
        (lambda: rounded(product(reduce=te.max)), "must be a sum"),
        (lambda: rounded(product(right=lambda i, j, k: product()[i, j])), "sums over the sums"),
    ],
)
def test_a_dag_that_is_not_a_product_is_refused_with_the_reason(output, message):
    with pytest.raises(InputError, match=message):
        match(output())
