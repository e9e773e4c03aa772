import dataclasses
import itertools

import numpy as np
import pytest
from tvm import te, tirx

from heron_tune import InputError
from heron_tune.measure.build.nvrtc import compile_cubin
from heron_tune.schedules.capture import problem_of
from heron_tune.schedules.check import check_on_cpu
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.task import Task, check_problem
from tests import user_operators
from tests.helpers import config_with, gemm, random_configs
from tests.user_operators import GALLERY, K, M, N, finished, summed, tensor

X, W = tensor(M, K, name="x"), tensor(N, K, name="w")
ROWS = tensor(M, dtype="int32", name="rows")


def task_of(operator, *sizes):
    output, inputs, _ = operator(*sizes)
    return Task(problem_of(output, inputs), preset("h100"))


@pytest.mark.parametrize(
    ("name", "family"),
    [
        *zip(GALLERY, itertools.cycle(["mma", "hopper"])),
        *((name, "hopper") for name in ("quantized", "activated_convolution")),
        *((name, "simt") for name in ("distances", "cosines", "causal_scores")),
        ("every_function", "wmma"),
    ],
)
def test_a_kernel_of_each_operator_compiles_and_is_right(name, family):
    plan = plan_for(task_of(getattr(user_operators, name)), family)
    (config,) = random_configs(plan, 1)
    check_on_cpu(plan, config)
    assert compile_cubin(plan.lower(config).kernel().source, plan.task.hardware.arch)


def test_a_plain_product_has_the_arguments_and_the_knobs_of_gemm():
    own, built_in = task_of(user_operators.bare_sum), gemm(M, K, N)
    assert own.problem.args == built_in.problem.args
    for family in ("wmma", "mma"):
        assert plan_for(own, family).space.fingerprint == plan_for(built_in, family).space.fingerprint


def test_padding_and_masks_stay_plain_copies():
    for operator in (user_operators.padded_convolution, user_operators.causal_scores):
        assert all(x.in_memory for x in plan_for(task_of(operator), "mma").product.operands)


def test_users_names_reach_neither_the_log_nor_the_code():
    task = task_of(user_operators.awkward_names)
    assert [x.name for x in task.tensors] == ["input_0", "A", "input_2", "B", "input_4", "dense"]
    assert not any(name in task.problem.definition for name in ("partial", "shared", "A_tile"))


def test_a_large_operator_is_checked_on_a_corner():
    plan = plan_for(task_of(user_operators.bare_sum, 2048, 4096, 1000), "wmma")
    assert max(check_on_cpu(plan, config_with(plan, tile_i=32, tile_j=32, stages=2)).args) <= 512


@pytest.mark.parametrize("name", GALLERY)
def test_any_smaller_arguments_are_valid_too(name):
    problem, rng = task_of(GALLERY[name]).problem, np.random.default_rng(0)
    assert problem.args
    for _ in range(5):
        args = tuple(int(rng.integers(size)) + 1 for size in problem.args)
        check_problem(dataclasses.replace(problem, args=args))


def product(**options):
    return summed(lambda i, j, k: X[i, k] * W[j, k], **options)


def after(function, dtype="float16"):
    total = product()
    return finished(lambda i, j: function(total[i, j]), dtype=dtype)


def test_operators_of_one_shape_are_told_apart():
    plain, squashed = (problem_of(after(function), [X, W]) for function in (lambda x: x, te.tanh))
    assert plain.args == squashed.args and str(plain) != str(squashed)


def of_one_input(x):
    return summed(lambda i, j, k: x[i, k] * x[j, k]), [x]


def chained(times):
    stage = product()
    for _ in range(times):
        stage = finished(lambda i, j, x=stage: x[i, j] * te.sigmoid(x[i, j]))
    return stage


PRODUCT = te.comm_reducer(lambda a, b: a * b, lambda dtype: tirx.const(1, dtype))


def padded_output():
    total = product()
    return finished(lambda i, j: te.if_then_else(i < M, total[i, j], 0), (M + 8, N))


@pytest.mark.parametrize(
    ("dag", "message"),
    [
        (lambda: ([product()], [X, W]), "the output must be one tensor made by te.compute"),
        (lambda: (product(), X), "the inputs must be a list"),
        (lambda: (product(), [X, np.zeros(3)]), r"inputs\[1\] must be a tensor made by te.placeholder"),
        (lambda: (product(), [X]), "'w' is read, and is missing from the inputs"),
        (lambda: (product(), [X, W, X]), "'x' is listed twice"),
        (lambda: (product(), [X, W, ROWS]), "'rows' is never read"),
        (lambda: of_one_input(tensor(tirx.Var("m", "int32"), K)), "a size that is not a constant"),
        (lambda: of_one_input(tensor(M, K, dtype="int16")), "is int16, and must be one of float16"),
        (lambda: (after(lambda x: x, "int8"), [X, W]), "'out' is int8, and must be one of"),
        (lambda: (summed(lambda k: X[0, k], ()), [X]), r"give a scalar the shape \(1,\)"),
        (lambda: (finished(lambda i, j: X[i, j]), [X]), "out sums nothing"),
        (lambda: (product(reduce=PRODUCT), [X, W]), "total must be a sum, a max or a min"),
        (lambda: (product(init=te.const(1, "float16")), [X, W]), "total must start from zero"),
        (lambda: (summed(lambda i, j, k: product()[i, k], depth=N), [X, W]), "cannot be fused"),
        (lambda: (finished(lambda i, j: product()[0, j]), [X, W]), "must be elementwise"),
        (lambda: (padded_output(), [X, W]), "out must have an axis for each of total's"),
        (lambda: (product(depth=K + 1), [X, W]), r"'x' \[40, 72\] .* bounds: index 1 runs from 0 to 72"),
        (
            lambda: (summed(lambda i, j, k: te.if_then_else(k > 0, X[i, k - 2], 0)), [X]),
            "out of bounds: index 1 runs from -1",
        ),
        (lambda: (summed(lambda i, j, k: X[ROWS[i], k] * W[j, k]), [X, W, ROWS]), "gathers are not"),
        (lambda: (summed(lambda i, j, k: X[i, k % (j + 1)]), [X]), "by a positive whole constant"),
        (lambda: (after(te.atan), [X, W]), "atan is not supported; these are: .*sigmoid"),
        (lambda: (after(lambda x: x.astype("float64")), [X, W]), "float64 is not supported"),
        (lambda: (after(lambda x: x, "int32"), [X, W]), "a cast from floating point to int32"),
        (lambda: (after(lambda x: x * tirx.Var("alpha", "float16")), [X, W]), "'alpha' is not an axis"),
        (lambda: (after(lambda x: tirx.max(x, -np.inf)), [X, W]), "a constant must be finite"),
        (lambda: (after(lambda x: te.sqrt(x * -1)), [X, W]), "the output is NaN or overflows float16"),
        (lambda: (after(lambda x: tirx.Select(x * x > x * x, 0.0, 1.0)), [X, W]), "the output jumps"),
        (lambda: (chained(10), [X, W]), "over 24,000 characters"),
    ],
)
def test_a_dag_that_no_rule_fits_is_refused_with_the_reason(dag, message):
    with pytest.raises(InputError, match=message):
        problem_of(*dag())
