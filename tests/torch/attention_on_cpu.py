"""The backend on attention, softmax and the norms, with stand-in kernels, against eager PyTorch."""

import json

import pytest
import torch
from torch import nn
from torch._inductor.fx_passes import pad_mm
from torch.nn import functional
from torch.nn.functional import scaled_dot_product_attention as attend

from heron_tune.config import load_workload
from heron_tune.torch import backend, cases, report
from heron_tune.torch.graph import norms
from tests.torch.backend_on_cpu import compiled, reasons, same_as_eager
from tests.torch.language_on_cpu import adding_no_guard, names
from tests.torch.models import Decoder, Encoder, LlamaNorm, repeated, rotated
from tests.torch.stand_ins import SLOW, close, fresh, half, inductor, interpreted, ran  # noqa: F401 (fixtures)

# ruff: noqa: F811 (a fixture's name is also a parameter's)


def test_masks_scales_and_repeated_heads(ran):
    def model(q, k, v, kept, bias):
        return [
            attend(q, repeated(k, 2), repeated(v, 2), kept),
            attend(q, k, v, bias, scale=0.5, enable_gqa=True),
            attend(q[:, :2].contiguous(), k, v, is_causal=True).transpose(1, 2).contiguous(),
            attend(q, repeated(k, 2), torch.cat([v, v], 1)),
        ]

    kept = torch.rand(2, 1, 1, 5) < 0.7
    same_as_eager(model, half(2, 4, 3, 8), half(2, 2, 5, 8), half(2, 2, 5, 8), kept, half(3, 5))
    assert [x.replace(" float16", "") for x in names(ran)] == [
        "attention [2, 4, 2, 3, 5, 8] mask=boolean[batch,1,1,keys]",
        "attention [2, 4, 2, 3, 5, 8] mask=additive[1,1,queries,keys] scale=0.5",
        "attention [2, 2, 2, 3, 5, 8] causal strides=[[96,24,8],[],[],[48,8,16]]",
        "attention [2, 4, 4, 3, 5, 8]",
    ]


def test_a_mask_is_read_from_before_pytorch_aligned_it(ran):
    """As it does for its efficient kernel on a GPU."""

    def model(x, kept):
        additive = torch.where(kept, x.new_zeros(()), x.new_full((), -torch.inf))
        aligned = functional.pad(additive, (0, 3))[..., :5].expand(2, 2, 5, 5)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x, attn_mask=aligned)[0]

    same_as_eager(model, half(2, 2, 5, 8), torch.rand(2, 1, 5, 5) < 0.7)
    assert [(x.mask, x.mask_shape) for x in ran] == [("boolean", ("batch", "1", "queries", "keys"))]


def test_attention_that_needs_a_gradient_is_left_to_pytorch(ran):
    x = half(1, 2, 4, 8).requires_grad_()
    close(compiled(lambda x: attend(x, x, x))(x), attend(x, x, x))
    assert (ran, reasons()) == ([], ["more than its output is needed, as for a gradient"])


@pytest.mark.parametrize(("mask_heads", "writes", "heads"), [(1, False, 2), (6, False, 6), (1, True, 6)])
def test_one_tokens_attention_does_not_repeat_the_cache(ran, mask_heads, writes, heads):
    def model(query, cache, mask):
        keys, values = (repeated(x, 3) for x in cache)
        if writes:
            cache[0].neg_()
        return attend(query, keys, values, attn_mask=mask, scale=0.5)

    query, cache, mask = half(2, 6, 1, 8), [half(2, 2, 5, 8) for _ in range(2)], half(2, mask_heads, 1, 5)
    with torch.no_grad():
        expected = model(query, [x.clone() for x in cache], mask)
        close(compiled(model)(query, cache, mask), expected)
    assert [x.args[1:3] for x in ran] == [(heads, 2)]


@pytest.mark.parametrize("tokens", [1, 48])
def test_a_frozen_decoder_is_five_launches(ran, tokens):
    same_as_eager(Decoder().half().eval(), half(3, tokens, 128), freeze=True)
    assert [x.op for x in ran] == ["gemm", "attention", "gemm", "dual_gemm", "gemm"]


def test_the_rows_that_inductor_pads_hide_nothing_from_the_fusions(ran, monkeypatch):
    monkeypatch.setattr(pad_mm, "should_pad", lambda _, a, *rest, **more: len(a) == 15)  # as a GPU may
    same_as_eager(Decoder().half().eval(), half(3, 5, 128), freeze=True)
    assert [(x.op, x.args[0]) for x in ran if x.op != "attention"] == [
        (x, 15) for x in ("gemm", "gemm", "dual_gemm", "gemm")
    ]


@pytest.mark.parametrize(("tokens", "dynamic", "stored"), [(2, False, 0), (512, False, 2), (8, True, 2)])
def test_the_sines_of_a_long_rotary_embedding_are_worked_out_once(ran, monkeypatch, tokens, dynamic, stored):
    def lower(_, module, *inputs, **keywords):
        steps.extend(str(x.target) for x in module.graph.nodes)
        return interpreted(module, *inputs, **keywords)

    steps, inputs = [], (half(32, tokens, 64), torch.arange(float(tokens)), torch.rand(32))
    monkeypatch.setattr(backend.Compilation, "lower", lower)
    for x, place in zip(inputs, (1, 0) if dynamic else (), strict=False):
        torch._dynamo.mark_dynamic(x, place)
    close(torch.compile(rotated, backend="heron_tune")(*inputs), rotated(*inputs))
    assert steps.count("prims.inductor_force_stride_order.default") == stored
    assert "aten.mm.default" not in steps


@pytest.mark.parametrize("freeze", [False, True])
def test_an_encoder_leaves_inductor_no_kernel_to_write(ran, inductor, freeze):
    """So nothing is copied: Q, K and V are read as slices of one product, and each norm adds its residual."""
    same_as_eager(Encoder().half().eval(), half(2, 3, 64), freeze=freeze)
    assert [x.op for x in ran][1:] == ["attention", "gemm", "layer_norm", "gemm", "layer_norm"]
    assert [x.residual for x in ran if x.op == "layer_norm"] == [True, True]


def test_symbolic_lengths_go_to_kernels_within_their_ranges_and_to_pytorch_beyond(ran, inductor, monkeypatch):
    def model(q, k, v):
        return attend(q.transpose(1, 2), k, v, enable_gqa=True).transpose(1, 2).contiguous()

    def inputs(queries, keys):
        given = half(1, queries, 4, 8), half(1, 2, keys, 8), half(1, 2, keys, 8)
        for x, place in zip(given, (1, 2, 2), strict=True):
            torch._dynamo.maybe_mark_dynamic(x, place)
        return given

    monkeypatch.setattr(backend, "sites_in", adding_no_guard(backend.sites_in))
    fast = torch.compile(model, backend="heron_tune", options={"max_rows": 12})
    for queries, keys, rows in [
        (3, 5, [1]),
        (11, 40, [9]),
        (13, 5, []),
        (3, 600, []),
        (1, 7, [0]),
        (1, 600, []),
    ]:
        ran.clear()
        with torch.no_grad():
            close(fast(*(given := inputs(queries, keys))), model(*given))
        assert [(x.least_rows, x.keys) for x in ran] == [(x, range(1, 513)) for x in rows]


def test_symbolic_rows_of_norms_and_their_ranges_as_cases(ran):
    model = Encoder().half().eval()
    fast = torch.compile(model, backend="heron_tune", options={"freeze": True, "max_rows": 8}, dynamic=True)
    for tokens in (3, 20):
        with torch.no_grad():
            close(fast(x := half(1, tokens, 64)), model(x))
    assert [x.op for x in ran] == ["gemm", "attention", "gemm", "layer_norm", "gemm", "layer_norm"]
    listed = json.loads(json.dumps({"cases": {str(x): cases._case(x) for x in ran}}))
    assert {x.problem for x in load_workload(listed, {}).cases} == set(ran)


def test_norms_and_softmax_however_they_are_written(ran):
    ours, llamas, plain = nn.RMSNorm(16, 1e-3), LlamaNorm(16), nn.LayerNorm(16, bias=False)
    for x in (ours, llamas, plain):
        nn.init.normal_(x.half().weight)

    def model(x, w, wide):
        rows = [
            ours(x[0]),
            llamas(x[1]),
            (x[2] @ w + x[0]).softmax(-1, torch.float32).half(),
            wide.softmax(1),
        ]
        left = plain(x[3]), ours(x[4].sin()), llamas(x[5]).sin(), llamas(x[6].mT)
        return (
            rows,
            left,
            x[7].softmax(0),
            x[7].log_softmax(-1),
            x[7] * x[7].square().mean(0, True).add(0.1).rsqrt(),
        )

    same_as_eager(model, [half(16, 16) for _ in range(8)], half(16, 16), torch.randn(3, 9))
    assert [x for x in names(ran) if not x.startswith("gemm")] == [
        "rms_norm [16, 16] float16 epsilon=0.001",
        "rms_norm [16, 16] float16 epsilon=1e-06",
        "softmax [16, 16] float16",
        "softmax [3, 9] float32",
    ]
    assert reasons() == [
        "it lacks a weight or a bias",
        "Inductor fuses it with the steps before it",
        "Inductor fuses it with the steps after it",
        "its rows are not contiguous",
    ]


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(LlamaNorm(16) for _ in range(5))
        self.layers = nn.ModuleList(nn.Linear(16, x) for x in (32, 32, 8, 4096, SLOW))

    def forward(self, x):
        normed = [norm(given) for norm, given in zip(self.norms, x, strict=True)]
        return [layer(given) for layer, given in zip(self.layers, normed, strict=True)], normed[2]


def test_a_norm_is_folded_only_into_products_that_alone_read_it_and_are_not_too_wide(ran, monkeypatch):
    monkeypatch.setattr(norms, "FLOPS_FOR_A_LAUNCH", 0)
    monkeypatch.setattr(norms, "FLOPS_FOR_AN_ELEMENT", 1000)
    same_as_eager(Normed().half(), [half(4, 16) for _ in range(5)], freeze=True)
    assert sorted((x.op, x.args[-1], x.norm) for x in ran) == [
        ("gemm", 8, ""),
        *[("gemm", 32, "rms")] * 2,
        ("gemm", 4096, ""),
        *[("rms_norm", 16, "")] * 2,
    ]
    assert [(x["problem"].split()[3], x["reason"]) for x in report() if x["reason"]] == [
        ("7]", "its kernel was no faster")
    ]
