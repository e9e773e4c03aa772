"""The products of language models: ranges of M, quantised weights, scales, two terms, experts and norms."""

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
from tvm import te

from benchmarks.unusual_values import unusual_test_data
from benchmarks.validity import LANGUAGE, failures_on_gpu
from heron_tune import InputError
from heron_tune.analysis.explain.facts import explain
from heron_tune.config import load_workload
from heron_tune.measure.build.nvrtc import compile_cubin
from heron_tune.measure.build.pool import Builders
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules import testdata
from heron_tune.schedules.capture import problem_of
from heron_tune.schedules.dag.stages import from_buffers, inlined
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8, FLOAT16
from heron_tune.schedules.emulator import run_program
from heron_tune.schedules.families import family_named, plan_for, plans_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.lowering.writer import KernelWriter
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.ops.quantization import PackedLayout
from heron_tune.schedules.task import Task, check_problem
from heron_tune.trial import Candidate
from tests.helpers import config_with, gemm, random_configs, task_of
from tests.user_operators import finished, summed, tensor

BOTH = ("hopper", "mma")
FEW_SMS = 4  # so that persistent blocks loop over a handful of tiles


class Case(NamedTuple):
    problem: Problem
    family: str
    pins: dict

    def on(self, hardware):
        plan = plan_for(Task(self.problem, dataclasses.replace(hardware, sms=FEW_SMS)), self.family)
        check_problem(self.problem)
        return Candidate(plan.task, self.family, config_with(plan, **self.pins))

    def __str__(self):
        return " ".join([self.family, str(self.problem), *(f"{k}={v}" for k, v in self.pins.items())])


def cases(task, families=BOTH, **pins):
    return [Case(task.problem, family, pins) for family in families]


def hopper(task, **pins):
    return cases(task, ["hopper"], **pins)


def quantized(m, k, n, weight_dtype, group_size, dtype="fp16", op="gemm", **options):
    return task_of(op, m, k, n, dtype=dtype, weight_dtype=weight_dtype, group_size=group_size, **options)


def gated(m, depth, n, chunked=False):
    """SwiGLU as a user writes it, with two weights or with the halves of one."""
    x = tensor(m, depth)
    gate, up = [tensor(2 * n, depth)] * 2 if chunked else [tensor(n, depth), tensor(n, depth)]
    first = summed(lambda i, j, k: x[i, k] * gate[j, k], (m, n), depth)
    second = summed(lambda i, j, k: up[j + n * chunked, k] * x[i, k], (m, n), depth)
    output = finished(lambda i, j: first[i, j] * te.sigmoid(first[i, j]) * second[i, j], (m, n))
    return Task(problem_of(output, list(dict.fromkeys([x, gate, up]))), preset("h100"))


SMALL = {"tile_i": 16, "tile_j": 64, "split": 1}
NORMED = gemm(150, 136, 130, norm="rms", epilogue=("bias", "relu"))
CASES = [
    *cases(gemm(35, 72, 40, least_rows=1, epilogue=("bias", "residual")), **SMALL),
    *cases(gemm(20, 131, 9, "bf16", least_rows=15, layout="NN"), tile_i=16, split=2),
    *hopper(gemm(200, 64, 128, least_rows=60), tile_i=64, tile_j=64, persistent=1, slots=1),
    *cases(quantized(9, 256, 40, "int4", 128, "bf16", least_rows=8, epilogue=("bias",)), split=2),
    *cases(quantized(3, 96, 17, "int4", 16, zero_points=True)),
    *cases(quantized(1, 192, 1, "int4", 96, "bf16", zero_points=True)),
    *cases(quantized(5, 128, 33, "int8", 32, "bf16", zero_points=True)),
    *cases(quantized(5, 7, 20, "int8", 0)),
    *cases(quantized(18, 128, 16, "fp8", 64)),
    *cases(quantized(2, 100, 16, "fp8", 0, "bf16")),
    *cases(gemm(9, 272, 136, "fp8", scales="block"), swap=1, **SMALL),
    *cases(gemm(17, 256, 130, "fp8", scales="block"), swap=0, tile_i=32, tile_j=128, split=2),
    *cases(gemm(9, 64, 24, "fp8", scales="row", least_rows=8)),
    *cases(task_of("dual_gemm", 20, 136, 40, activation="gelu", epilogue=("residual",)), split=2),
    *cases(task_of("dual_gemm", 1, 13, 24, layout="NN", freeze=True)),
    *cases(quantized(7, 64, 24, "int4", 32, op="dual_gemm")),
    *cases(gated(24, 40, 24)),  # all its inputs have one shape
    *cases(gated(5, 64, 24, chunked=True)),
    *cases(task_of("grouped_gemm", 1, 3, 5, 2)),
    *cases(task_of("grouped_gemm", 40, 9, 64, 16, layout="NN", dependent_launch=True), **SMALL),
    *cases(gemm(1, 523, 40, "bf16", norm="rms", dependent_launch=True), lanes=32, split=1),
    *cases(gemm(20, 200, 72, norm="rms", least_rows=16), swap=1, tile_i=16, tile_j=32, split=2),
    *cases(task_of("dual_gemm", 40, 200, 24, norm="rms", epsilon=1e-3), swap=0, tile_i=32, split=2),
    *cases(quantized(9, 128, 32, "int4", 64, norm="rms")),
    *cases(gemm(16, 128, 32, norm="rms", out="fp32"), ["mma"], warps_k=2, lanes=4, split=2),
    *hopper(NORMED, tile_i=64, tile_j=48, ping_pong=1, stream_k=0, slots=1),
    *hopper(NORMED, tile_i=128, tile_j=48, consumers=2, ping_pong=0, stream_k=1),
    *hopper(NORMED, tile_i=152, tile_j=64, split=2),  # its table is more than a warp copies at once
]
# For five experts and 40 rows
OFFSETS = {
    "uneven": [1, 1, 34, 34, 40],
    "one expert": [0, 0, 0, 0, 40],
    "short": [3, 3, 20, 21, 21],
    "no rows": [0, 0, 0, 0, 0],
    "out of range": [-7, 17, 30, 41, 2**31 - 1],
}
GROUPED = cases(task_of("grouped_gemm", 5, 40, 64, 24), tile_i=16, split=1)


def emulated(candidate, inputs):
    program = plan_for(candidate.task, candidate.family).lower(candidate.config)
    return run_program(program, inputs, family_named(candidate.family).emulated_helpers())


def require_close(output, data):
    expected = data.expected[: len(output)]
    np.testing.assert_allclose(output.astype(np.float64), expected, data.relative, data.absolute)


def routed(task, offsets):
    """Offsets are clamped to the rows. Rows that no expert has keep their poison, which is NaN."""
    data = testdata.make_test_data(task)
    given, clamped = ({**data.inputs, "offsets": np.int32(x)} for x in (offsets, np.clip(offsets, 0, 40)))
    return dataclasses.replace(data, inputs=given, expected=task.operator.reference(task.problem, clamped))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_kernel_is_right_at_the_edges_of_its_range_and_of_a_tile(case):
    candidate = case.on(preset("h100"))
    task, tile = candidate.task, candidate.config["dense.tile_i"]
    data, rows = testdata.make_test_data(task), task.problem.rows
    following = {x.name for x in task.tensors if x.follows_rows}
    program = plan_for(task, case.family).lower(candidate.config)
    for m in {rows[0], rows[-1], tile, tile + 1} & {*rows} if rows else [None]:
        inputs = {name: x[:m] if name in following else x for name, x in data.inputs.items()}
        require_close(run_program(program, inputs, family_named(case.family).emulated_helpers()), data)


@pytest.mark.parametrize("case", GROUPED, ids=str)
def test_any_routing_is_right_and_no_offsets_lead_outside_the_tensors(case):
    candidate = case.on(preset("h100"))
    for offsets in OFFSETS.values():
        data = routed(candidate.task, offsets)
        require_close(emulated(candidate, data.inputs), data)
    # The emulator raises Fault for an access outside a tensor. The first expert's rows are not in doubt.
    falling = emulated(candidate, {**data.inputs, "offsets": np.int32([4, 40, 4, 40, 9])})
    require_close(falling[:4], routed(candidate.task, [4] * 5))


@pytest.mark.parametrize("case", cases(gemm(9, 72, 16, norm="rms")), ids=str)
def test_a_norm_keeps_nan_within_its_row_and_gives_zeros_for_zeros(case):
    candidate = case.on(preset("h100"))
    data = unusual_test_data(candidate.task, "non-finite")
    require_close(emulated(candidate, data.inputs), data)
    inputs = testdata.make_test_data(candidate.task).inputs
    inputs["A"][0], inputs["A"][1], inputs["B"][:] = 0, 60000, 1  # whose squares no fp16 could hold
    assert emulated(candidate, inputs)[:2].tolist() == [[0] * 16, [72] * 16]


def test_a_norm_comes_before_the_activation_and_the_bias():
    task = task_of("dual_gemm", 3, 8, 4, norm="rms", epsilon=0.01, activation="relu", epilogue=("bias",))
    data = testdata.make_test_data(task)
    a, gate, up, bias = (x.astype(np.float64) for x in data.inputs.values())
    normed = a / np.sqrt((a * a).mean(axis=1, keepdims=True) + 0.01)
    np.testing.assert_allclose(data.expected, np.maximum(normed @ gate.T, 0) * (normed @ up.T) + bias)


@pytest.mark.parametrize("family", BOTH)
def test_explain_shows_where_the_squares_are_summed_and_what_they_cost(family):
    plain, normed = (gemm(16, 2048, 2048, least_rows=1, norm=x) for x in ("", "rms"))
    config = config_with(plan_for(normed, family), tile_i=16, tile_j=64, split=2, lanes=8)
    found = explain("normed", Candidate(normed, family, config), "cold", None)[0]
    assert sum(line.stage == "A.shared.squares" for line in found.loop_nest) >= 3
    assert "sums of squares" in found.demands_ms
    assert "A.shared.squares" not in plan_for(plain, family).space.stages


@pytest.mark.parametrize(
    ("weight_dtype", "group_size", "zero_points", "dtype"),
    [
        ("int4", 48, True, FLOAT16),
        ("int4", 0, False, BFLOAT16),
        ("int8", 32, True, BFLOAT16),
        ("fp8", 16, False, FLOAT16),
    ],
)
def test_the_dag_and_numpy_unpack_the_same_weights(weight_dtype, group_size, zero_points, dtype):
    (n, k), rng = (19, 96), np.random.default_rng(0)
    layout = PackedLayout(weight_dtype, group_size, zero_points, k, n)
    codes = rng.integers(0, 16 if weight_dtype == "int4" else 127, (n, k), np.uint8)
    scales = rng.uniform(0.5, 2, (n, layout.groups)).astype(dtype.numpy)
    zeros = rng.integers(0, 16, scales.shape) if zero_points else np.full(scales.shape, layout.default_zero)
    words, packed_scales = layout.pack(codes, scales, zeros if zero_points else None)
    values = (codes.view(FLOAT8.numpy) if layout.is_float else codes).astype(np.float64)
    each_zero, each_scale = (x.astype(np.float64).repeat(k // layout.groups, axis=1) for x in (zeros, scales))
    expected = ((values - each_zero) * each_scale).astype(dtype.numpy)
    np.testing.assert_array_equal(layout.dequantize(words, packed_scales), expected)

    # A kernel with a block for each channel and a thread for each k evaluates the DAG's own stage.
    task = quantized(k, k, n, weight_dtype, group_size, dtype.name, zero_points=zero_points)
    plan = plan_for(task, "mma")
    w = KernelWriter(task, plan.space.bind(random_configs(plan, 1)[0]), n, k)
    stage = layout.stage(*(te.placeholder(x.shape, x.dtype.storage, x.name) for x in task.tensors[1:3]))
    w.assign(
        w.tensors["dense"], (w.thread, w.block), from_buffers(inlined(stage(w.block, w.thread)), w.tensors)
    )
    inputs = {"A": np.zeros((k, k), dtype.numpy), "B": words, "B_scales": packed_scales}
    output = run_program(w.finish(), inputs, {"reinterpret": lambda _, bits: bits.view(FLOAT8.numpy)})
    np.testing.assert_array_equal(output.T, expected)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_users_gated_pair_gets_tensor_cores_and_is_read_in_place(chunked):
    task = gated(256, 256, 256, chunked)
    plans = plans_for(task, "auto")
    assert [(x.family, x.product.terms, x.geometry.packs) for x in plans] == [
        ("mma", 2, ()),
        ("hopper", 2, ()),
    ]
    assert [x.family for x in plans_for(Task(task.problem, preset("t4")), "auto")] == ["simt"]


def test_two_products_that_share_no_factor_stay_on_cuda_cores():
    a, b, c, d = (tensor(32, 32) for _ in range(4))
    first, second = (
        summed(lambda i, j, k, x=x, y=y: x[i, k] * y[j, k], (32, 32), 32) for x, y in [(a, b), (c, d)]
    )
    problem = problem_of(finished(lambda i, j: first[i, j] * second[i, j], (32, 32)), [a, b, c, d])
    assert [x.family for x in plans_for(Task(problem, preset("h100")), "auto")] == ["simt"]


@pytest.mark.parametrize("kind", ["ranges", "quantized", "dual", "norm", "grouped"])
def test_an_rtx_3080_gets_kernels_that_it_can_hold(kind):
    (plan,) = plans_for(Task(LANGUAGE[kind][0], gpu := preset("rtx3080")), "auto")
    configs = random_configs(plan, 100)
    config = max(configs, key=lambda x: plan.space.bind(x)[plan.geometry.shared_bytes])
    program = plan.lower(config)
    assert gpu.shared_per_block / 2 < program.launches[-1].shared_bytes <= gpu.shared_per_block
    if kind in ("quantized", "norm"):  # which between them have most of the device functions
        small = min(configs, key=lambda x: plan.space.bind(x)[plan.geometry.registers])
        assert compile_cubin(plan.lower(small).kernel().source, gpu.arch)


@pytest.mark.parametrize(
    ("task", "family", "reason"),
    [
        (gemm(8, 128, 8, "fp8", scales="block", gpu="rtx3080"), "auto", r"8\.9|sm_89"),
        (quantized(8, 128, 8, "int4", 0, gpu="t4"), "auto", r"8\.0|sm_80"),
        (gemm(8, 8, 8, norm="rms"), "wmma", "cannot take a folded norm, as mma and hopper can"),
        (gemm(8, 8, 8, least_rows=1), "simt", "cannot take a range of M"),
    ],
)
def test_a_gpu_or_a_family_that_cannot_is_named(task, family, reason):
    with pytest.raises(InputError, match=reason):
        plans_for(task, family)


def configured(defaults=(), **keys):
    case = {"op": "gemm", "args": [8, 128, 16]} | keys
    return load_workload({**dict(defaults), "cases": {"case": case}}, {}).cases[0].problem


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"args": [[1, "8"], 128, 16]}, "gemm [[1, 8], 128, 16] float16"),
        ({"weight_dtype": "INT4", "group_size": 32, "zero_points": "yes"}, "weights=int4/32 zero_points"),
        ({"weight_dtype": "float8_e4m3", "group_size": -1}, "float16 weights=fp8"),
        ({"in_dtype": "fp8", "scales": "Block"}, "scales=block"),
        (
            {"op": "dual_gemm", "activation": "gelu", "norm": "RMS", "epsilon": "1e-6"},
            "gelu norm=rms epsilon=1e-06",
        ),
        ({"op": "grouped_gemm", "args": [4, [2, 8], 16, 16]}, "grouped_gemm [4, [2, 8], 16, 16] float16"),
    ],
)
def test_the_keys_of_a_config(keys, text):
    assert str(configured(**keys)).endswith(text)


def test_a_case_can_opt_out_of_its_configs_weights_and_norm():
    defaults = {"weight_dtype": "int4", "group_size": 32, "zero_points": True, "norm": "rms", "epsilon": 1e-6}
    assert configured(defaults, weight_dtype="none", norm="none") == configured()


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"args": [[9, 8], 128, 16]}, r"range \[least, most\] from 1 up, not \[9, 8\]"),
        ({"args": [[1, 2, 3], 128, 16]}, r"a range is \[least, most\]"),
        ({"args": [[1, 8], 128, 16], "layout": "TN"}, "a range of M needs A stored as"),
        ({"args": [[1, 8], 128, 16], "accumulate": "fp16"}, "does not go with a range of M"),
        ({"weight_dtype": "int3"}, "weight_dtype"),
        ({"weight_dtype": "int4", "group_size": 48}, "48 does not divide K"),
        ({"weight_dtype": "int4", "group_size": 8}, "a multiple of 16"),
        ({"weight_dtype": "fp8", "zero_points": True}, "no zero points"),
        ({"weight_dtype": "int4", "in_dtype": "tf32"}, "need in_dtype float16 or bfloat16"),
        ({"weight_dtype": "int4", "layout": "NN"}, "a layout of their own"),
        ({"group_size": 32}, "set weight_dtype too"),
        ({"scales": "block"}, "block scales are for in_dtype fp8"),
        ({"activation": "gelu"}, "activation is for dual_gemm"),
        ({"op": "dual_gemm", "in_dtype": "int8"}, "dual_gemm takes in_dtype"),
        ({"op": "grouped_gemm", "args": [2, 8, 16, 16], "epilogue": "bias"}, "takes no bias"),
        ({"op": "grouped_gemm", "args": [5000, 8, 16, 16]}, "up to 4096 experts"),
        ({"op": "grouped_gemm", "args": [2, 8, 16, 16], "weight_dtype": "int4"}, "takes no weight_dtype"),
        ({"op": "bmm", "args": [2, 8, 16, 16], "norm": "rms"}, "bmm takes no norm"),
        ({"norm": "layer"}, "norm"),
        ({"norm": "rms", "in_dtype": "fp8"}, "a folded norm needs in_dtype"),
        ({"norm": "rms", "layout": "TT"}, "a folded norm needs A stored as"),
        ({"norm": "rms", "accumulate": "fp16"}, "does not go with a folded norm"),
        ({"norm": "rms", "residual": True}, "residual is for rms_norm"),
        ({"epsilon": 1e-6}, "epsilon is for a norm"),
    ],
)
def test_keys_that_do_not_fit_are_refused_by_name(keys, reason):
    with pytest.raises(InputError, match=reason):
        configured(**keys)


@pytest.fixture(scope="module")
def on_gpu():
    """Gives a case's task and kernel. All are built at once, to keep the time on a GPU short."""
    hardware, candidates = find_gpu(0).hardware, {}
    for case in CASES + GROUPED:
        with contextlib.suppress(InputError):  # the GPU is too old for it
            candidates[str(case)] = case.on(hardware)
    with contextlib.closing(Builders(timeout=120, most=12)) as builders:
        builds = {name: builders.spawn(builders.build, x) for name, x in candidates.items()}
        kernels = {name: x.result().result for name, x in builds.items()}

    def built(case):
        if str(case) not in kernels:
            pytest.skip(f"the {hardware.name} cannot run it")
        kernel = kernels[str(case)]
        assert isinstance(kernel, Kernel), kernel
        return Task(case.problem, hardware), kernel

    return built


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_kernel_is_right_on_the_gpu(on_gpu, case):
    task, kernel = on_gpu(case)
    assert failures_on_gpu(task, [kernel], testdata.make_test_data(task)) == [None]


@pytest.mark.gpu
@pytest.mark.parametrize("routing", OFFSETS)
@pytest.mark.parametrize("case", GROUPED, ids=str)
def test_any_routing_is_right_on_the_gpu(on_gpu, case, routing):
    task, kernel = on_gpu(case)
    assert failures_on_gpu(task, [kernel], routed(task, OFFSETS[routing])) == [None]
