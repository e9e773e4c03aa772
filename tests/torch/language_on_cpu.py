"""The backend on the products of language models, with stand-in kernels, against eager PyTorch."""

import json
import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional

from heron_tune.config import load_workload
from heron_tune.torch import backend, ops, optimize, racing, report, workload
from tests.torch.backend_on_cpu import reasons, same_as_eager
from tests.torch.models import Decoder, Experts, Scaled, quantized
from tests.torch.stand_ins import FIRST_ROWS, close, fresh, half, inductor, ran  # noqa: F401 (fixtures)

# ruff: noqa: F811 (a fixture's name is also a parameter's)


def names(problems):
    return [str(x) for x in problems]


def test_a_gated_pair_is_one_dual_gemm_however_it_is_written(ran):
    def new_gelu(x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

    def halves(x, w, activation):
        first, second = functional.linear(x, w).chunk(2, -1)
        return first * activation(second)

    def model(x, w, joined, residual):
        return [
            functional.gelu(x[0] @ w[0]) * (x[0] @ w[1]) + residual,
            (x[1] @ w[0].T) * new_gelu(x[1] @ w[1].T),
            halves(x[2], joined, torch.relu),
            halves(x[3], joined, lambda x: x * (1.702 * x).sigmoid()),  # which has no name
        ]

    x, w = [half(2, 3, 8) for _ in range(4)], [half(8, 8) / 3 for _ in range(2)]
    same_as_eager(model, x, w, half(32, 8) / 3, half(2, 3, 8))
    assert names(ran[:3]) == [
        "dual_gemm [6, 8, 8] float16 gelu NN +residual",
        "dual_gemm [6, 8, 8] float16 gelu_tanh",
        "dual_gemm [6, 8, 16] float16 relu",
    ]
    assert ([x.op for x in ran[3:]], reasons()) == (["custom", "gemm"], [])


def test_the_halves_of_a_product_that_inductor_has_padded_are_one_dual_gemm(ran):
    def model(x, joined):
        padded = functional.pad(x, (0, 0, 0, 3)) @ functional.pad(joined.T, (0, 4))
        first, second = padded[:-3][:, :-4].chunk(2, -1)
        return functional.gelu(first) * second

    same_as_eager(model, half(5, 8), half(20, 8) / 3)
    assert names(ran) == ["dual_gemm [5, 8, 10] float16 gelu"]


def test_products_that_only_look_gated_stay_apart(ran):
    def model(x, y, a, b):
        gate = functional.silu(x[0] @ a)
        return [
            (gate, gate * (x[0] @ b)),
            functional.silu(x[1] @ a) * (y @ b),
            functional.silu(x[2] @ a).T * (x[2] @ b),
            functional.silu(x[3] @ a) * (x[3].T @ b),
            (gate := functional.silu(x[4] @ a)) * (x[4] @ b) + gate,
        ]

    same_as_eager(model, [half(8, 8) for _ in range(5)], half(8, 8), half(8, 8) / 3, half(8, 8) / 3)
    assert ("dual_gemm" in {x.op for x in ran}, reasons()) == (False, [])


def test_experts_follow_offsets_that_change_from_call_to_call(ran):
    model, x = Experts().bfloat16(), half(10, 32).bfloat16()
    fast = torch.compile(model, backend="heron_tune", fullgraph=True)
    with torch.no_grad():
        for chosen in (torch.randint(4, [10]), torch.full([10], 2)):
            close(fast(x, chosen), model(x, chosen))
    wanted = ["grouped_gemm [4, 10, 32, 48] bfloat16 +gelu", "grouped_gemm [4, 10, 48, 32] bfloat16 NN"]
    assert (names(ran), reasons()) == (wanted * 2, [])


@pytest.fixture
def scaled_mm_on_the_cpu():
    """PyTorch's own has no block scales there. This one insists on the strides that cuBLAS does."""

    def scaled_mm(a, b, scale_a, scale_b, bias=None, _=None, dtype=None, *__):
        assert scale_a.T.is_contiguous() and scale_b.T.is_contiguous()
        if scale_a.shape[1] > 1:
            scale_a = scale_a.repeat_interleave(128, 1)
            scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(b)]
        return ((a.float() * scale_a) @ (b.float() * scale_b) + (0 if bias is None else bias)).to(dtype)

    def second_form(a, b, scale_a, _, __, scale_b, ___, ____, bias, dtype, *rest):
        return scaled_mm(a, b, *scale_a, *scale_b, bias, None, dtype)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_mm", scaled_mm, "CPU")
        library.impl("_scaled_mm_v2", second_form, "CPU")
        yield


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_fp8_scales_of_each_kind_and_form(ran, scaled_mm_on_the_cpu):
    kinds = [("tensor", 512), ("row", 512), ("block", 512), ("row", 256, True), ("block", 256, True)]
    layers = nn.ModuleList(Scaled(kind, depth, 256, *recipes) for kind, depth, *recipes in kinds)

    def model(x):
        return [layer(x[:, : layer.weight.shape[1]].contiguous()).relu() for layer in layers]

    same_as_eager(model, half(4, 512), freeze=True)
    assert [(x.scales, x.epilogue) for x in ran] == [
        (kind, ("bias", "relu") if kind == "row" else ("relu",)) for kind, *_ in kinds
    ]


@pytest.fixture
def unpacked(monkeypatch):
    """Outside the backend's sites, the operator unpacks its weights."""
    monkeypatch.setattr(ops, "_kernel_for", lambda *_: None)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_quantised_decoder_has_a_dual_gemm_and_joins_frozen_projections(ran, unpacked, freeze):
    same_as_eager(quantized(Decoder().half().eval()), half(2, 2, 128), freeze=freeze)
    assert not any(x["us"] for x in report() if "int4" in x["problem"])  # they need no race
    assert [x.replace(" float16 weights=int4/32", "") for x in names(ran) if "int4" in x] == [
        *(f"gemm [4, 128, {x}]" for x in ([256] if freeze else [128, 64, 64])),
        "gemm [4, 128, 128] +residual",
        "dual_gemm [4, 128, 192]",
        "gemm [4, 192, 128] +residual",
    ]


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.odd, self.last = (nn.Linear(64, x) for x in (16, 32, 20, 64))

    def forward(self, x):
        return self.first(x), self.odd(x), self.second(x), functional.gelu(self.last(x)) + x


def test_quantised_layers_with_biases_take_any_rows(ran, unpacked):
    model = quantized(Biased().bfloat16(), weight_dtype="int8", zero_points=True)
    fast = torch.compile(model, backend="heron_tune", options={"freeze": True, "max_rows": 8}, dynamic=True)
    for tokens in (3, 5):
        with torch.no_grad():
            close(fast(x := half(2, tokens, 64).bfloat16()), model(x))
    assert [(x.args, x.epilogue) for x in ran] == [
        ((8, 64, 48), ("bias",)),
        ((8, 64, 20), ("bias",)),
        ((8, 64, 64), ("bias", "gelu", "residual")),
    ]


def adding_no_guard(step):
    def watched(*args):
        guards = torch._guards.TracingContext.get().fake_mode.shape_env.guards
        before, result = len(guards), step(*args)
        assert guards[before:] == []
        return result

    return watched


def test_one_graph_serves_any_batch_and_sequence(ran, monkeypatch):
    monkeypatch.setattr(backend, "sites_in", adding_no_guard(backend.sites_in))
    monkeypatch.setattr(backend.Compilation, "rewrite", adding_no_guard(backend.Compilation.rewrite))
    model = Decoder().half().eval()
    fast = torch.compile(model, backend="heron_tune", options={"freeze": True, "max_rows": 20}, dynamic=True)
    for batch, tokens, rows in [(2, 3, range(1, 9)), (4, 5, range(9, 21)), (3, 7, None)]:
        ran.clear()
        with torch.no_grad():
            close(fast(x := half(batch, tokens, 128)), model(x))
        products = [("gemm", 256), ("gemm", 128), ("dual_gemm", 192), ("gemm", 128)] if rows else []
        assert [(x.op, x.args[-1], x.rows) for x in ran] == [(*x, rows) for x in products]
    assert [x["count"] for x in report() if x["swapped"]] == [1] * 8
    listed = workload(model, x, freeze=True, dynamic=True, max_rows=20)["cases"].values()
    assert sorted(x["args"] for x in listed) == [
        [[1, 20], *x] for x in [(128, 128), (128, 192), (128, 256), (192, 128)]
    ]


def test_inductors_own_code_dispatches_on_the_rows_and_a_loser_is_left_out(ran, inductor, monkeypatch):
    def timed(ways, rounds, site):
        return [3e-6 if ran.pop().least_rows > FIRST_ROWS else 1e-6, 2e-6]

    monkeypatch.setattr(racing, "timed", timed)
    layer, counter = nn.Linear(8, 16).half(), CompileCounterWithBackend("heron_tune")

    def model(x, residual):
        return functional.silu(layer(x)) + residual

    fast = torch.compile(model, backend=counter)
    with torch.no_grad():
        for batch, tokens in [(5, 6), (2, 3), (4, 2), (3, 3), (30, 40)]:  # the second makes them symbolic
            close(fast(*(inputs := (half(batch, tokens, 8), half(batch, tokens, 16)))), model(*inputs))
    assert names(ran[1:]) == ["gemm [[1, 8], 8, 16] float16 +bias +silu +residual"] * 2
    assert counter.frame_count == 2
    assert [(x["problem"].split(" float16")[0], x["reason"]) for x in report()[1:]] == [
        ("gemm [[1, 8], 8, 16]", None),
        ("gemm [[9, 512], 8, 16]", "its kernel was no faster"),
    ]


@pytest.mark.parametrize(
    ("rows", "bounds", "wanted"), [(40, {"min": 32, "max": 900}, range(32, 901)), (600, {}, range(9, 1025))]
)
def test_a_range_comes_from_the_bounds_or_the_example(ran, rows, bounds, wanted):
    layer, x = nn.Linear(8, 8).half(), half(rows, 8)
    torch._dynamo.mark_dynamic(x, 0, **bounds)
    with torch.no_grad():
        close(torch.compile(layer, backend="heron_tune")(x), layer(x))
    assert [x.rows for x in ran] == [wanted]


@pytest.mark.filterwarnings("ignore:.*Overriding")
def test_experts_and_scales_take_any_rows_too(ran, scaled_mm_on_the_cpu):
    experts, layers = Experts(width=512).bfloat16(), [Scaled(x, 512, 128) for x in ("row", "block")]

    def model(x, chosen):
        return experts(x, chosen), [layer(x) for layer in layers]

    fast = torch.compile(model, backend="heron_tune", options={"max_rows": 8}, dynamic=True)
    for rows in (5, 12):
        with torch.no_grad():
            close(fast(*(inputs := (half(rows, 512).bfloat16(), torch.randint(4, [rows])))), model(*inputs))
    assert (len(ran), reasons()) == (4, [])


def test_optimize_and_workload_take_dynamic(ran):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.GELU()).half(), half(3, 8)
    fast = optimize(model, x, dynamic=True, max_rows=64)
    with torch.no_grad():
        close(fast(y := half(33, 8)), model(y))
    assert str(ran[-1]) == "gemm [[9, 64], 8, 16] float16 +bias +gelu"
    listed = workload(model.to("meta"), x.to("meta"), dynamic=True, max_rows=64)
    (case,) = load_workload(json.loads(json.dumps(listed)), {}).cases
    assert case.problem == ran[-1].with_rows(1, 64)
