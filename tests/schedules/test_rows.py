"""Chains of row reductions: the built-in operators, users' own, and their kernels in the emulator."""

import dataclasses
import json

import numpy as np
import pytest
from tvm import te

import heron_tune
from benchmarks.unusual_values import KINDS, unusual_test_data
from heron_tune import InputError
from heron_tune.config import load_workload
from heron_tune.measure.build.nvrtc import compile_cubin
from heron_tune.schedules.capture import problem_of
from heron_tune.schedules.check import require_correct
from heron_tune.schedules.emulator import run_program
from heron_tune.schedules.families import family_named, plan_for, plans_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops.custom.stored import from_text, to_text
from heron_tune.schedules.task import Task, check_problem
from heron_tune.schedules.testdata import make_test_data
from heron_tune.store.logs import read_log
from tests.helpers import ROOT, config_with, random_configs
from tests.row_chains import CHAINS, COLUMNS, ROWS, masked_softmax, matrix, over_row, whole

SAMPLE = ROOT / "tests/data/definition_3/records.txt"


def plan_of(op, args, gpu="h100", **keys):
    (case,) = load_workload({"cases": {"only": {"op": op, "args": args, **keys}}}, {}).cases
    (plan,) = plans_for(Task(case.problem, preset(gpu)), "auto")
    return plan


def output_of(plan, **inputs):
    program = plan.lower(config_with(plan, vectorize=4, lanes=64, split=1))
    return run_program(program, inputs, family_named("simt").emulated_helpers())


@pytest.mark.parametrize(
    ("op", "args", "keys", "pins"),
    [
        ("softmax", [37, 24], {}, {"lanes": 2, "rows": 16, "vectorize": 8}),
        ("softmax", [9, 77], {"gpu": "t4"}, {"lanes": 4, "vectorize": 8, "reread": 0}),
        ("softmax", [2, 2001], {"in_dtype": "bf16"}, {"split": 2, "lanes": 32, "vectorize": 8, "unroll": 2}),
        (
            "rms_norm",
            [[1, 3], 768],
            {"residual": True},
            {"lanes": 96, "rows": 2, "vectorize": 8, "preload": 1},
        ),
        ("rms_norm", [3, 520], {"out_dtype": "fp32", "epilogue": "silu+gate"}, {"lanes": 32, "vectorize": 8}),
        (
            "layer_norm",
            [[2, 3], 1001],
            {"in_dtype": "fp32", "residual": True, "dependent_launch": True, "epsilon": 0.5},
            {"split": 4, "lanes": 32, "rows": 2, "vectorize": 4, "dependent_launch": 1},
        ),
        ("layer_norm", [[1, 5], 1], {}, {"rows": 32}),
    ],
)
def test_each_way_to_share_a_row_is_one_launch_that_builds_and_is_correct(op, args, keys, pins):
    plan = plan_of(op, args, **keys)
    config = config_with(plan, **pins)
    kernel = plan.lower(config).kernel()
    assert len(kernel.launches) == 1 and not kernel.workspaces
    assert compile_cubin(kernel.source, plan.task.hardware.arch).startswith(b"\x7fELF")
    require_correct(plan, config, make_test_data(plan.task))


@pytest.mark.parametrize("op", ["softmax", "rms_norm", "layer_norm"])
def test_unusual_values_give_what_float64_gives(op):
    plan = plan_of(op, [4, 203], in_dtype="fp32", residual=op != "softmax")
    for kind in KINDS:
        require_correct(plan, config_with(plan, lanes=64, vectorize=4), unusual_test_data(plan.task, kind))


def test_softmax_survives_huge_values_and_a_row_of_minus_infinity_is_nan():
    x = np.zeros((3, 256), np.float32)
    x[0, :2], x[1], x[2, 1:] = 3e38, -np.inf, -np.inf
    output = output_of(plan_of("softmax", [3, 256], in_dtype="fp32"), A=x)
    np.testing.assert_array_equal(output[:, :3], [[0.5, 0.5, 0], [np.nan] * 3, [1, 0, 0]])


def test_a_large_mean_costs_layer_norm_no_accuracy():
    x = np.full((2, 300), 1000000.1, np.float32)
    x[1] += np.random.default_rng(0).standard_normal(300, np.float32)
    ones, centred = np.ones(300, np.float32), x - x.mean(1, np.float64, keepdims=True)
    output = output_of(plan_of("layer_norm", [2, 300], in_dtype="fp32"), A=x, weight=ones, bias=0 * ones)
    np.testing.assert_allclose(output, centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5), atol=2e-6)


@pytest.mark.parametrize(
    ("op", "keys", "message"),
    [
        ("softmax", {"residual": True}, "residual is for rms_norm and layer_norm"),
        ("softmax", {"epsilon": 0.1}, "epsilon is for"),
        ("rms_norm", {"epsilon": 1e-60}, "epsilon must be"),
        ("layer_norm", {"epilogue": "bias"}, "has an input named bias"),
        ("rms_norm", {"in_dtype": "fp32", "out_dtype": "fp16"}, "gives out_dtype float32"),
        ("softmax", {"in_dtype": "int8"}, "takes in_dtype float16, bfloat16, float32"),
    ],
)
def test_a_key_that_does_not_apply_is_refused(op, keys, message):
    with pytest.raises(InputError, match=message):
        plan_of(op, [4, 8], **keys)


@pytest.mark.parametrize("family", ["wmma", "mma", "hopper"])
def test_tensor_cores_say_which_family_takes_a_chain(family):
    with pytest.raises(InputError, match="try --family simt"):
        plan_for(plan_of("rms_norm", [[1, 64], 1]).task, family)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_users_chain_is_stored_and_computed_as_it_was_written(chain):
    output, inputs, in_numpy = chain()
    problem = problem_of(output, inputs)
    assert to_text(from_text(problem.definition)) == problem.definition
    (plan,) = plans_for(Task(problem, preset("h100")), "auto")
    data = make_test_data(plan.task)
    meant = in_numpy(*(x.astype(np.float64) for x in data.inputs.values()))
    np.testing.assert_allclose(data.expected, meant, 1e-6, 1e-7)
    assert data.absolute < 1e-4 * np.abs(meant).max()
    for config in random_configs(plan, 2):
        require_correct(plan, config, data)


def test_a_chain_whose_stages_do_not_share_rows_is_refused_with_the_reason():
    x, counts = matrix(), matrix(dtype="int32")
    largest = over_row(te.max, x, "largest")
    refusals = {
        "total must read largest at its own row": over_row(te.sum, lambda i, k: x[i, k] - largest[0]),
        "out must read largest at its own row": whole(lambda i, j: largest[i] - largest[ROWS - 1 - i]),
        rf"must have the reduced axes \[{COLUMNS}\] or none": te.compute((ROWS, 3), lambda i, j: largest[i]),
    }
    for message, output in refusals.items():
        with pytest.raises(InputError, match=message):
            problem_of(output, [x])
    with pytest.raises(InputError, match="takes only floating point"):
        problem_of(over_row(te.max, counts), [counts])


@pytest.mark.parametrize(
    ("old", "new"), [('"max","sum"', '"max","prod"'), ('"max","sum"', '"max"'), ('"format":3', '"format":1')]
)
def test_a_damaged_chain_is_refused(old, new):
    problem = read_log(SAMPLE)[0].problem
    with pytest.raises(InputError, match=r"damaged|must be finite"):
        check_problem(dataclasses.replace(problem, definition=problem.definition.replace(old, new)))


def test_a_definition_of_format_3_keeps_its_meaning_and_replays():
    (record,) = read_log(SAMPLE)
    assert json.loads(record.problem.definition)["format"] == 3
    data = make_test_data(record.candidate.task)
    meant = masked_softmax()[2](*(x.astype(np.float64) for x in data.inputs.values()))
    np.testing.assert_allclose(data.expected, meant, atol=1e-7)
    assert [x.family for x in heron_tune.replay(SAMPLE, runner="estimate")] == ["simt"]


@pytest.mark.gpu
@pytest.mark.parametrize("chain", CHAINS)
def test_each_chain_is_tuned_on_the_gpu_and_no_kernel_is_wrong(chain, tmp_path):
    output, inputs, _ = chain()
    result = heron_tune.tune_compute(output, inputs, out=tmp_path, runner="gpu", max_trials=12)
    assert (result.source, result.failed) == ("measured", {}) and result.latency_ms > 0
