"""The backend on the products of language models, with real kernels, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from heron_tune.torch import report
from tests.torch.backend_on_gpu import close, launches  # noqa: F401 (a fixture)
from tests.torch.models import Decoder, Experts, Scaled, quantized

# ruff: noqa: F811 (a fixture's name is also a parameter's)

BRIEFLY = {"max_trials": 4, "time_budget": 10}


def compiled(model, dynamic=False, **options):
    options = BRIEFLY | options
    return torch.compile(model, backend="heron_tune", options=options, fullgraph=True, dynamic=dynamic)


def swapped():
    assert [row["reason"] for row in report() if not row["swapped"]] == []
    return [row["problem"] for row in report()]


def random(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@torch.no_grad()
def test_a_gated_pair_is_one_launch(launches):
    def model(x, gate, up, joined):
        first, second = functional.linear(x, joined).chunk(2, -1)
        return functional.silu(x @ gate) * (x @ up), functional.gelu(first) * second

    inputs = random(3, 11, 256), random(256, 384) / 16, random(256, 384) / 16, random(640, 256) / 16
    (fast := compiled(model))(*inputs)
    assert swapped() == ["dual_gemm [33, 256, 320] bfloat16 gelu", "dual_gemm [33, 256, 384] bfloat16 NN"]
    launches.clear()
    close(fast(*inputs), model(*inputs))
    assert len(launches) == 2


@torch.no_grad()
def test_experts_are_routed_anew_in_each_replay_of_a_cuda_graph():
    model, x = Experts(8, 128, 192).cuda().bfloat16(), random(200, 128)
    fast, chosen, graph = compiled(model), torch.randint(8, [200], device="cuda"), torch.cuda.CUDAGraph()
    fast(x, chosen)
    assert [x.split()[0] for x in swapped()] == ["grouped_gemm"] * 2
    with torch.cuda.graph(graph):
        output = fast(x, chosen)
    for routing in (chosen.flip(0), chosen // 5 * 7, torch.full_like(chosen, 3)):
        chosen.copy_(routing)
        graph.replay()
        close([output], [model(x, chosen)])


@torch.no_grad()
def test_fp8_with_row_and_block_scales():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch has block scales only on Hopper")
    layers = nn.ModuleList([Scaled("row", 512, 256), Scaled("block", 512, 384)]).cuda()

    def model(x):
        return [layer(x) for layer in layers]

    close(compiled(model)(x := random(48, 512)), model(x))
    assert [x.split("bfloat16 ")[1] for x in swapped()] == ["scales=row +bias", "scales=block"]


@torch.no_grad()
def test_a_quantised_decoder_is_four_products(launches):
    model, x = quantized(Decoder().cuda().bfloat16().eval(), zero_points=True), random(4, 2, 128)
    expected = model(x)  # while the library is empty, so PyTorch computes it
    (fast := compiled(model, freeze=True))(x)
    assert [x.split()[0] for x in swapped()] == ["rms_norm", "gemm", "attention", "gemm", "dual_gemm", "gemm"]
    launches.clear()
    close([fast(x)], [expected])
    assert len(launches) == 7


@torch.no_grad()
def test_one_graph_dispatches_on_the_rows(launches):
    gate, up, down = (nn.Linear(*x).cuda().bfloat16() for x in [(256, 384, False)] * 2 + [(384, 256)])

    def model(x):
        return x + down(functional.silu(gate(x)) * up(x))

    (fast := compiled(model, dynamic=True, max_rows=48))(random(2, 3, 256))
    assert {x.split()[0] for x in swapped()} == {"dual_gemm", "gemm"}
    for batch, tokens in [(2, 2), (3, 11), (4, 12), (7, 7), (9, 100)]:
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            close([fast(x := random(batch, tokens, 256))], [model(x)])
        assert len(launches) == (2 if batch * tokens <= 48 else 0)


@torch.no_grad()
def test_one_tokens_attention_with_repeated_heads():
    def model(query, cache, mask):
        keys, values = (x[:, :, None].expand(2, 2, 4, 64, 64).reshape(2, 8, 64, 64) for x in cache)
        return [functional.scaled_dot_product_attention(query, keys, values, mask).flatten(1)]

    mask = torch.arange(64, device="cuda") < torch.tensor([9, 40], device="cuda").view(2, 1, 1, 1)
    inputs = random(2, 8, 1, 64), [random(2, 2, 64, 64) for _ in range(2)], mask
    close(compiled(model)(*inputs), model(*inputs))
