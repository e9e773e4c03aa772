"""Checkpoints' layers and plain weights, packed with NumPy alone."""

import json

import ml_dtypes
import numpy as np
import pytest

from heron_tune import InputError, pack_weights, quantize
from heron_tune.config import load_workload
from heron_tune.quantization.packed import LAYOUT_VERSION
from heron_tune.schedules.ops import operator_of
from tests.quantization import plain
from tests.release.snapshot import DATA

WEIGHT = np.random.default_rng(0).standard_normal((21, 192), np.float32)


@pytest.mark.parametrize("name", plain.LAYERS)
def test_a_layer_keeps_exactly_the_weights_that_its_format_describes(name):
    format, tensors, expected = plain.layer(name)
    weights = pack_weights(tensors, format)
    assert weights.scales.dtype == expected.dtype
    np.testing.assert_array_equal(weights.dequantize(), expected)
    assert (weights.order is not None) == ("act-order" in name)


def test_its_case_is_a_problem_whose_inputs_are_the_packed_tensors():
    format, tensors, expected = plain.layer("gptq with act-order")
    weights, x = pack_weights(tensors, format), WEIGHT[:5, :96].astype(np.float16)
    (case,) = load_workload({"cases": {"layer": weights.case((1, 5))}}, {}).cases
    inputs = {"A": x[:, weights.order], "B": weights.words, "B_scales": weights.scales}
    operator = operator_of(case.problem)
    assert case.problem.rows == range(1, 6)
    assert {t.name: t.shape for t in operator.tensors(case.problem)[:-1]} == {
        k: v.shape for k, v in inputs.items()
    }
    np.testing.assert_allclose(
        operator.reference(case.problem, inputs), x.astype(float) @ expected.T.astype(float), atol=1e-9
    )


def test_symmetric_gptq_needs_no_zero_points_and_the_wrong_version_is_noticed(caplog):
    tensors, _ = plain.gptq()
    tensors["qzeros"][:] = 0x77777777
    assert not pack_weights(tensors, "gptq").layout.zero_points and not caplog.text
    assert pack_weights(tensors, "gptq_v2").layout.zero_points and "gptq or gptq_v2" in caplog.text


@pytest.mark.parametrize("g_idx", [None, np.zeros(0, np.int32), np.full(96, -1)])
def test_a_placeholder_is_no_g_idx(g_idx):
    tensors, expected = plain.gptq()
    np.testing.assert_array_equal(pack_weights(tensors | {"g_idx": g_idx}, "gptq").dequantize(), expected)


def test_a_short_last_group_is_never_guessed():
    tensors, expected = plain.awq(k=96, group=64)
    with pytest.raises(InputError, match="how K = 96 falls into 2 groups; give group_size"):
        pack_weights(tensors, "awq")
    weights = pack_weights(tensors, "awq", group_size=64)
    assert weights.layout.group_size == 32
    np.testing.assert_array_equal(weights.dequantize(), expected)


def nan_code(weight):
    return np.where(np.eye(*weight.shape, dtype=bool), np.uint8(0xFF), weight.view(np.uint8)).view(
        weight.dtype
    )


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("gptq", "qzeros", lambda x: None, "no tensor named qzeros"),
        ("gptq", "qweight", lambda x: x.astype(np.float32), "qweight must be int32"),
        ("gptq", "qweight", lambda x: x.T, r"qweight must be \[24, 24\].* is \[24, 12\]"),
        ("gptq", "qzeros", lambda x: x[:, :2], "only 4 and 8 bits"),
        ("gptq", "qzeros", lambda x: x[:2], r"qzeros must be \[3, 3\]"),
        ("gptq", "scales", lambda x: x.astype(np.int16), "scales must be float16"),
        ("gptq", "scales", lambda x: x * np.nan, "scales hold NaN"),
        ("gptq", "g_idx", lambda x: x + 1, "g_idx runs from 1 to 3, but there are 3 groups"),
        ("gptq", "g_idx", lambda x: x[1:], "g_idx must be 96 integers"),
        ("gptq", "g_idx", lambda x: np.sort(x * (np.arange(96) < 88)), "multiple of 16.* 24, 32, 40"),
        ("awq", "qweight", lambda x: x.T, 'AWQ\'s version "gemm"'),
        ("awq", "g_idx", lambda x: np.arange(96), "unknown awq tensor 'g_idx'"),
        ("packed", "weight_shape", lambda x: x[::-1], r"weight_shape must be \[21, K\]"),
        ("packed", "weight_scale", lambda x: x.T, "weight_zero_point must be|weight_scale is"),
        ("packed", "input_scale", lambda x: np.ones(1), "unknown compressed-tensors tensor 'input_scale'"),
        ("int8", "weight", lambda x: x.astype(np.float16), "weight must be int8 or float8_e4m3fn"),
        ("int8", "weight_scale", lambda x: x[1:], r"weight_scale is \[18, 1\]"),
        ("fp8", "weight", lambda x: x.astype(ml_dtypes.float8_e5m2), "is float8_e5m2"),
        ("fp8", "weight", nan_code, "NaN"),
        ("fp8", "weight_zero_point", lambda x: np.ones(1), "fp8 weights have no zero points"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, tensor, change, message):
    format, tensors, _ = plain.layer(name)
    with pytest.raises(InputError, match=message):
        pack_weights(tensors | {tensor: change(tensors.get(tensor))}, format)


def test_options_that_do_not_fit_are_named():
    tensors, _ = plain.gptq()
    with pytest.raises(InputError, match="did you mean 'gptq_v2'"):
        pack_weights(tensors, "gptq-v2")
    with pytest.raises(InputError, match="makes 2 groups of 64, but the scales have 3"):
        pack_weights(tensors, "gptq", group_size=64)
    with pytest.raises(InputError, match="float16 or bfloat16, not float32"):
        pack_weights(tensors, "gptq", dtype=np.float32)
    tiny = tensors | {"scales": tensors["scales"].astype(np.float32) * 1e-6}
    with pytest.raises(InputError, match="out of float16's range"):
        pack_weights(tiny, "gptq", dtype="fp16")
    assert pack_weights(tiny, "gptq").scales.dtype == ml_dtypes.bfloat16


@pytest.mark.parametrize("group_size", [0, 16, 96])
@pytest.mark.parametrize(
    ("weight_dtype", "zero_points", "levels"),
    [("int4", False, 14), ("int4", True, 15), ("int8", False, 254), ("int8", True, 255), ("fp8", False, 28)],
)
def test_rounding_is_within_half_a_step(weight_dtype, zero_points, levels, group_size):
    weight = WEIGHT + 1
    weight[3], weight[4] = 0, -2
    weights = quantize(weight, weight_dtype, group_size=group_size, zero_points=zero_points, dtype="fp16")
    groups = weight.reshape(21, weights.layout.groups, -1)
    span = groups.max(-1, initial=0) - groups.min(-1, initial=0) if zero_points else 2 * abs(groups).max(-1)
    error = abs(weights.dequantize().reshape(groups.shape) - groups).max(-1)
    assert (error <= span * (0.5 / levels + 2**-10)).all()


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (WEIGHT, {}, "group_size 128 does not divide K, which is 192"),
        (WEIGHT, {"group_size": 24}, "multiple of 16"),
        (WEIGHT, {"group_size": 32.0}, "whole number"),
        (WEIGHT, {"weight_dtype": "int3"}, "unknown weight_dtype"),
        (WEIGHT, {"weight_dtype": "fp8", "zero_points": True}, "no zero points"),
        (WEIGHT[0], {}, "floating-point matrix"),
        (WEIGHT.astype(np.int8), {}, "floating-point matrix"),
        (np.where(WEIGHT > 3, np.nan, WEIGHT), {"group_size": 32}, "NaN or infinity"),
    ],
)
def test_a_weight_that_cannot_be_rounded_is_refused(weight, options, message):
    with pytest.raises(InputError, match=message):
        quantize(weight, **options)


@pytest.mark.parametrize(
    "name", ["gptq", "gptq in groups of 48", "packed symmetric", "packed in 8 bits", "fp8"]
)
def test_the_packed_layout_is_still_the_one_that_saved_models_hold(name):
    """Another order in memory needs another LAYOUT_VERSION, and a sample of its own."""
    saved = json.loads((DATA / f"packed_weights_{LAYOUT_VERSION}.json").read_text())[name]
    format, tensors, _ = plain.layer(name)
    weights = pack_weights(tensors, format)
    assert saved == {"words": weights.words.tobytes().hex(), "scales": weights.scales.tobytes().hex()}
