"""The attention operator: its config, its reference, and what is read from its DAG or from a user's."""

import itertools
import json
import math
import runpy

import numpy as np
import pytest
from tvm import te, tirx

from benchmarks.unusual_values import kinds_for, unusual_test_data
from heron_tune.config.cases import read_cases
from heron_tune.schedules.capture import problem_of
from heron_tune.schedules.check import require_correct, scaled_down
from heron_tune.schedules.dag.attention import attention_of
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.kernel import KEYS, ROWS, Size
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import data_at, make_test_data, one_period, other_lengths
from heron_tune.store.logs import read_log
from heron_tune.store.logs.parsing import parse_record
from heron_tune.trial import Candidate
from tests.helpers import ROOT, config_with, gemm, record_of, task_of

B, H, G, Q, K, D = ARGS = 2, 4, 2, 9, 13, 8
I, J = np.ogrid[:Q, :K]  # noqa: E741
MASKED = tirx.const(-math.inf, "float32")


def attention(*args, **options):
    return task_of("attention", *(args or ARGS), **options)


def case(args=ARGS, op="attention", **keys):
    return read_cases({"case": {"op": op, "args": list(args), **keys}}, {})[0].problem


def plainly(q, k, v, score):
    k, v = (np.repeat(x.astype(float), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = score(q.astype(float) @ k.mT)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True, initial=-1e300))
    return weights @ v / np.maximum(weights.sum(axis=-1, keepdims=True), 1e-300)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"args": (1, 4, 2, 8, 8, 12)}, "multiple of 8 up to 256, not 12"),
        ({"args": (1, 4, 2, 8, 8, 264)}, "up to 256, not 264"),
        ({"args": (1, 4, 3, 8, 8, 8)}, "4 is no multiple of 3"),
        ({"args": (1, 4, 2, 8, [9, 8], 8)}, r"keys must be a range \[least, most\]"),
        ({"in_dtype": "fp8"}, "float16 or bfloat16, not float8"),
        ({"out_dtype": "fp32"}, "must be its in_dtype"),
        ({"epilogue": "relu"}, "no epilogue"),
        ({"scale": 0}, "size of scale"),
        ({"layout": "NN"}, "layout BHSD or BSHD"),
        ({"mask_shape": [1, 1, 1, "keys"]}, "set mask too"),
        ({"mask": "boolean", "mask_shape": [2, 1, 9, 13]}, r"mask_shape is \[batch, heads, queries, keys\]"),
        ({"strides": [[512, 128, 8]]}, "for each of Q, K, V and the output"),
        ({"strides": [[], [512, 132, 8], [], []]}, "strides of K must be multiples of 8"),
        ({"strides": [[], [], [], [512, 64, 8]]}, "elements of the output .* would overlap"),
        ({"strides": [[2**31, 128, 8], [], [], []]}, "Q .* is too large"),
        ({"op": "gemm", "args": (8, 8, 8), "causal": True}, "causal is for attention"),
        ({"op": "gemm", "args": (8, 8, 8), "layout": "BSHD"}, "attention alone"),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(keys, message):
    with pytest.raises(InputError, match=message):
        case(**keys)


@pytest.mark.parametrize("family", ["simt", "wmma"])
def test_two_families_refuse_it_by_name(family):
    with pytest.raises(InputError, match=f"the {family} family cannot take attention"):
        plan_for(attention(), family)


def test_a_case_with_every_key_is_read_back_from_its_record():
    problem = case(
        (B, H, G, [1, Q], [2, K], D), causal=True, mask="boolean", mask_shape=["batch", 1, "queries", "keys"],
        scale=0.3, layout="BSHD", strides=[[], [4096, 1024, 8], [4096, 1024, 8], []],
    )  # fmt: skip
    line = record_of(Candidate(Task(problem, preset("h100")), "mma", {}), 1e-5).to_line()
    assert parse_record(line).problem == problem and json.loads(line)["format"] == 6
    assert case(layout="bhsd", strides=[[]] * 4) == case()
    found = attention_of(problem)
    assert found.q.strides == (Size(H * D, (ROWS,)), D, H * D) and found.k.strides == (4096, 1024, 8)
    assert (found.band, found.scale, found.queries, found.keys) == ((None, 0), None, Q, K)


def test_a_plain_score_is_known_by_its_scale_and_a_product_is_no_attention():
    found = attention_of(attention(least_keys=1).problem)
    assert (found.scale, found.band) == (pytest.approx(D**-0.5), (None, None))
    assert found.v.strides == (Size(G * D, (KEYS,)), Size(D, (KEYS,)), D)
    assert attention_of(attention(scale=-1.0).problem).scale is None
    assert attention_of(gemm(8, 8, 8).problem) is None


@pytest.mark.parametrize("mask", ["", "additive", "boolean"])
@pytest.mark.parametrize(("queries", "keys"), [(150, 290), (290, 150)])
def test_the_reference_is_the_plain_formula_at_any_lengths(mask, queries, keys):
    task = attention(B, H, G, queries, keys, D, causal=True, mask=mask, least_rows=1, least_keys=1)
    data = make_test_data(task)
    assert (1, 1) in other_lengths(task) and len(other_lengths(task)) == 4
    for lengths in [(queries, keys), *other_lengths(task)]:
        call = data_at(task, data, *lengths)
        q, k, v, given = (*call.inputs.values(), 0)[:4]
        bias = np.where(given, 0, -np.inf) if mask == "boolean" else given
        expected = plainly(q, k, v, lambda s: np.where(np.tri(*s.shape[2:]), s / D**0.5 + bias, -np.inf))  # noqa: B023
        np.testing.assert_allclose(call.expected, expected, atol=1e-5)
    assert not mask or not data.expected[0, 0, 1].any()
    assert task.flops == 4 * B * H * D * np.tri(queries, keys).sum()


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_the_tolerance_passes_rounded_weights_and_no_lost_key(dtype):
    task = attention(1, 2, 2, 256, 512, 64, dtype=dtype)
    data, narrow = make_test_data(task), task.problem.in_dtype.numpy
    q, k, v = (x.astype(np.float32) for x in data.inputs.values())
    scores = q @ k.mT / 8
    assert 1.8 < scores.std() < 2.2

    def passes(keys):
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))[..., :keys]
        output = weights.astype(narrow).astype(np.float32) @ v[:, :, :keys] / weights.sum(-1, keepdims=True)
        return np.allclose(output.astype(narrow).astype(float), data.expected, data.relative, data.absolute)

    assert passes(512) and not passes(511)
    assert data.absolute < 2.2 * task.problem.in_dtype.rounding


def test_a_large_case_repeats_along_its_batch_and_its_groups():
    task = attention(6, 12, 6, 4, 1024, 64, mask="additive", mask_shape=("batch", "1", "1", "keys"))
    period = one_period(task)
    assert period.problem.args[0] < 6 and period.problem.args[1] == 2 * period.problem.args[2] < 12
    data = make_test_data(period)

    def repeated(values, tensor):
        return values[
            np.ix_(*(np.arange(n) % own for n, own in zip(tensor.shape, values.shape, strict=True)))
        ]

    inputs = {x.name: repeated(data.inputs[x.name], x) for x in task.tensors[:-1]}
    np.testing.assert_allclose(
        task.operator.reference(task.problem, inputs), repeated(data.expected, task.tensors[-1])
    )


def test_unusual_data_has_huge_scores_and_empty_rows():
    task = attention(mask="boolean")
    large, empty = (unusual_test_data(task, kind) for kind in kinds_for(task))
    scores = large.inputs["Q"][0, 0].astype(float) @ large.inputs["K"][0, 0].T.astype(float) / D**0.5
    assert scores.max() > 500 and scores[0].max() < -500
    assert np.isfinite(large.expected).all() and large.absolute < 0.01
    assert 0.2 < (~empty.expected.any(axis=-1)).mean() < 0.5


def users(score=lambda s, *_: s * 0.25, others=(), subtracts=True, divides="after", bshd=False, **faults):
    """An output and its inputs, which are not in the usual order. The `faults` change one stage each."""

    def laid(b, h, s, d):
        return (b, s, h, d) if bshd else (b, h, s, d)

    def stage(name, shape, formula):
        return te.compute(shape, lambda *at: faults.get(name, lambda x, *_: x)(formula(*at), *at), name)

    dtype = faults.get("dtype", "float16")
    q, k, v = (te.placeholder(laid(B, *x, D), dtype) for x in ((H, Q), (G, K), (G, K)))
    shared = faults.get("shared", lambda h: h // (H // G))
    d, j0, j1, j2 = (te.reduce_axis((0, n)) for n in (D, K, faults.get("summed", K), K))
    dots = stage("dots", (B, H, Q, K), lambda b, h, i, j: te.sum(
        q(*laid(b, h, i, d)).astype("float32") * k(*laid(b, shared(h), j, d)), d))  # fmt: skip
    scores = stage("scores", dots.shape, lambda *at: score(dots(*at), *at))
    top = stage("top", (B, H, Q), lambda *at: te.max((dots if "raw_max" in faults else scores)(*at, j0), j0))
    powers = stage(
        "powers", dots.shape, lambda *at: te.exp(scores(*at) - top(*at[:3]) if subtracts else scores(*at))
    )
    total = stage("total", (B, H, Q), lambda *at: te.sum(powers(*at, j1), j1))
    weights = stage("weights", dots.shape, lambda *at: (
        powers(*at) * (1 / total(*at[:3]) if divides == "before" else 1)).astype(dtype))  # fmt: skip
    sums = stage("sums", (B, H, Q, D), lambda b, h, i, e: te.sum(
        (weights[b, h, i, j2] * v(*laid(b, shared(h), j2, e))).astype("float32"), j2))  # fmt: skip
    means = stage(
        "means", sums.shape, lambda *at: sums(*at) / total(*at[:3]) if divides == "after" else sums(*at)
    )
    return stage("output", q.shape, lambda *at: means(*laid(*at)).astype(dtype)), [v, *others, q, k]


BIAS, SLOPES = te.placeholder((H, Q, K), "float16"), te.placeholder((H,), "float32")
KEEP, TABLE = te.placeholder((B, K), "bool"), te.placeholder((Q,), "float32", "table")
LENGTHS = te.placeholder((B,), "int32")
KEY, ALL = te.reduce_axis((0, K)), (None, None)
SCORES = {
    "bias": (lambda s, b, h, i, j: s / 4 + BIAS[h, i, j], [BIAS], ALL, lambda s, x: s / 4 + x),
    "alibi": (
        lambda s, b, h, i, j: s / 4 + SLOPES[h] * (j - i), [SLOPES], ALL,
        lambda s, x: s / 4 + x[:, None, None] * (J - I),
    ),
    "cap": (lambda s, *_: 3 * te.tanh(s / 12), [], ALL, lambda s: 3 * np.tanh(s / 12)),
    "window": (
        lambda s, b, h, i, j: te.if_then_else(te.any(j > i, i - j >= 3), MASKED, s), [], (-2, 0),
        lambda s: np.where((J <= I) & (I - J < 3), s, -np.inf),
    ),
    "added window": (
        lambda s, b, h, i, j: s + tirx.Select(te.abs(i - j) <= 2, 0.0, -1e9), [], (-2, 2),
        lambda s: np.where(abs(I - J) <= 2, s, -np.inf),
    ),
    "a finite mask over a whole row": (
        lambda s, b, h, i, j: te.if_then_else(j < i, s, -1e9), [], ALL, lambda s: np.where(J < I, s, -1e9),
    ),
    "padding": (
        lambda s, b, h, i, j: te.if_then_else(te.all(KEEP[b, j], j <= i + 4), s, MASKED), [KEEP], (None, 4),
        lambda s, x: np.where(x[:, None, None] & (J <= I + 4), s, -np.inf),
    ),
    "lengths": (
        lambda s, b, h, i, j: te.if_then_else(j < LENGTHS[b], s, MASKED), [LENGTHS], ALL,
        lambda s, x: np.where(x[:, None, None, None] > J, s, -np.inf),
    ),
    "a table inside the band": (
        lambda s, b, h, i, j: te.if_then_else(j <= i, s + TABLE[i - j], MASKED), [TABLE], (None, 0),
        lambda s, x: np.where(J <= I, s + x[np.maximum(I - J, 0)], -np.inf),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", SCORES)
def test_a_users_score_is_captured_with_its_band(name):
    score, others, band, plain = SCORES[name]
    task = Task(problem_of(*users(score, others)), preset("h100"))
    assert (task.problem.op, task.problem.args, attention_of(task.problem).band) == ("attention", ARGS, band)
    low, high = (default if x is None else x for x, default in zip(band, (-Q, K), strict=True))
    assert task.flops == 4 * B * H * D * ((low <= J - I) & (high >= J - I)).sum()
    data = make_test_data(task)
    v, *given, q, k = data.inputs.values()
    np.testing.assert_allclose(data.expected, plainly(q, k, v, lambda s: plain(s, *given)), atol=1e-5)


@pytest.mark.parametrize(("name", "family"), [*zip(SCORES, itertools.cycle(["mma", "hopper"]))])
def test_a_kernel_with_a_users_score_is_right(name, family):
    plan = plan_for(Task(problem_of(*users(*SCORES[name][:2], bshd=True)), preset("h100")), family)
    require_correct(plan, config_with(plan, pack_heads=1, split=1), make_test_data(plan.task))


def test_a_large_case_is_checked_on_a_small_one_that_keeps_its_gaps_and_its_odd_groups():
    cache = (8 * 8192 * 64, 8192 * 64, 64)
    plan = plan_for(attention(16, 56, 8, 1, 4096, 64, least_keys=1, strides=((), cache, cache, ())), "mma")
    small = scaled_down(plan, config_with(plan, pack_heads=1, split=2)).task
    _, heads, kv_heads, *_ = small.problem.args
    assert heads // kv_heads in (3, 5, 7) and small.problem.least_keys == 1
    assert small.tensors[1].dense_bytes < small.tensors[1].bytes < 2**21


def test_the_usual_spellings_are_one_problem():
    problem = problem_of(*users())
    assert problem == problem_of(*users(subtracts=False)) == problem_of(*users(divides="before"))
    assert attention_of(problem).scale == 0.25


def test_tokens_may_come_before_heads():
    task = Task(problem_of(*users(bshd=True)), preset("h100"))
    assert attention_of(task.problem).k.strides == (K * G * D, D, G * D)
    data = make_test_data(task)
    v, q, k, expected = (x.swapaxes(1, 2) for x in (*data.inputs.values(), data.expected))
    np.testing.assert_allclose(expected, plainly(q, k, v, lambda s: s / 4), atol=1e-9)


def test_a_score_that_reads_the_index_of_its_head_does_not_repeat_along_heads():
    for score, others, repeating in [
        (*SCORES["alibi"][:2], ("batch", "kv_heads")),
        (lambda s, b, h, i, j: s + (h * j).astype("float32"), [], ("batch",)),
    ]:
        task = Task(problem_of(*users(score, others)), preset("h100"))
        assert task.operator.independent_arguments(task.problem) == repeating


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"divides": "never"}, "divided once by their own sum"),
        ({"summed": K - 1}, "own sum over all the keys"),
        ({"raw_max": None}, "less only its row's maximum"),
        ({"shared": lambda h: h % G}, "h // group"),
        ({"means": lambda x, *_: te.tanh(x)}, "no epilogue"),
        ({"weights": lambda x, *_: x * x}, "by an element of V alone"),
        ({"powers": lambda x, b, h, i, j: x * BIAS[h, i, j], "others": [BIAS]}, "by an element of V alone"),
        ({"top": lambda x, *_: te.max(BIAS[0, 0, KEY], KEY), "others": [BIAS]}, "its row's maximum"),
        ({"dtype": "float32"}, "all be float16 or all be bfloat16"),
        ({"score": lambda s, b, h, i, j: s + TABLE[i - j], "others": [TABLE]}, "'table' .* out of bounds"),
    ],
)
def test_what_is_nearly_attention_is_refused_with_the_reason(changes, message):
    with pytest.raises(InputError, match=message):
        problem_of(*users(**changes))


def test_the_example_is_the_problem_of_the_kept_log():
    example = runpy.run_path(ROOT / "examples/own_attention.py")
    problem = problem_of(example["output"], [example[x] for x in ("q", "k", "v", "slopes")])
    built_in, own = read_log(ROOT / "tests/data/attention_1/records.txt")
    assert own.problem == problem and attention_of(problem).band == (-255, 0)
    assert built_in.problem.keys == range(1, 4097)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "upgrade heron-tune"),
        ({"inputs": ["Q", "K", "V", "x;"]}, "damaged"),
        ({"band": [0.5, 1]}, "damaged"),
    ],
)
def test_a_stored_score_is_read_with_care(change, message):
    fields = json.loads(problem_of(*users()).definition)
    assert case(definition=json.dumps(fields)).args == ARGS
    with pytest.raises(InputError, match=message):
        case(definition=json.dumps(fields | change))
