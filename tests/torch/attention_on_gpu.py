"""The backend on attention and the norms, with real kernels, against eager PyTorch."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.torch.backend_on_gpu import close, launches  # noqa: F401 (a fixture)
from tests.torch.language_on_gpu import compiled, random, swapped
from tests.torch.models import Decoder, Encoder, repeated, rotated

# ruff: noqa: F811 (a fixture's name is also a parameter's)


@pytest.mark.parametrize(("layer", "width", "count"), [(Encoder, 64, 6), (Decoder, 128, 5)])
@torch.no_grad()
def test_a_frozen_layer_is_all_our_kernels(launches, layer, width, count):
    model, x = layer().cuda().bfloat16().eval(), random(3, 50, width)
    (fast := compiled(model, freeze=True))(x)
    assert "attention" in [x.split()[0] for x in swapped()]
    launches.clear()
    close([fast(x)], [model(x)])
    assert len(launches) == count


def test_a_rotary_embeddings_sines_are_a_kernel_of_their_own(launches):
    inputs = random(32, 512, 64), torch.arange(512.0, device="cuda"), torch.rand(32, device="cuda")
    found, (code,) = run_and_get_code(compiled(rotated), *inputs)
    close([found], [rotated(*inputs)])
    tables, _, rotation = code.rpartition("@triton.jit")
    assert ".cos(" in tables and ".cos(" not in rotation and "extern_kernels.mm" not in code


@torch.no_grad()
def test_each_of_pytorchs_operators_is_taken_over(launches):
    def model(q, k, v, kept, bias):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            flash = attend(q, k, v, scale=0.1, enable_gqa=True)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            efficient = attend(q, repeated(k, 2), repeated(v, 2), kept)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return flash, efficient, attend(q[:, :2], k[:, :, :64], v[:, :, :64], bias)

    kept = torch.arange(77, device="cuda") < torch.tensor([9, 70], device="cuda").view(2, 1, 1, 1)
    inputs = random(2, 4, 40, 64), random(2, 2, 77, 64), random(2, 2, 77, 64), kept, random(1, 1, 40, 64)
    (fast := compiled(model))(*inputs)
    assert [x.split("bfloat16 ")[1].split("[")[0].split()[0] for x in swapped()] == [
        "scale=0.1",
        "mask=boolean",
        "mask=additive",
    ]
    launches.clear()
    close(fast(*inputs), model(*inputs))
    assert len(launches) == 3


@torch.no_grad()
def test_one_graph_decodes_from_a_growing_cache(launches):
    def model(q, k, v):
        return [attend(q, k, v, enable_gqa=True).flatten(1)]

    fast = compiled(model)
    for keys, count in [(40, 1), (333, 1), (600, 0)]:
        inputs = random(2, 8, 1, 64), random(2, 2, keys, 64), random(2, 2, keys, 64)
        for cache in inputs[1:]:
            torch._dynamo.maybe_mark_dynamic(cache, 2)
        fast(*inputs)
        launches.clear()
        close(fast(*inputs), model(*inputs))
        assert len(launches) == count
    assert swapped() == ["attention [2, 8, 2, 1, [1, 512], 64] bfloat16"]
