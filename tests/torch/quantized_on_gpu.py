"""A checkpoint's layer on tuned kernels: eagerly, compiled and in a CUDA graph."""

import pytest
import torch
from torch.nn import functional

import heron_tune
from heron_tune.quantization.pytorch import as_tensor
from heron_tune.torch import QuantizedLinear, quantized_workload
from heron_tune.torch.calls import PackedLinear
from tests.quantization import plain


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0), reason="too old"
)
def test_a_gptq_layer_with_act_order_runs_on_the_librarys_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_TUNE_CACHE", str(tmp_path / "cache"))
    tensors, weight = plain.gptq(k=384, n=136, group=128, act_order=True)
    weight, bias = as_tensor(weight).cuda(), torch.randn(136, dtype=torch.float16, device="cuda")
    layer = QuantizedLinear.from_gptq(**tensors, bias=bias).cuda()

    def check(run, x):
        torch.testing.assert_close(run(x), functional.linear(x, weight, bias), atol=2e-2, rtol=1e-2)

    inputs = [torch.randn(rows, 384, dtype=torch.float16, device="cuda") for rows in (1, 7, 24, 25)]
    check(layer, inputs.pop())  # by PyTorch
    config = quantized_workload(layer, (1, 24))
    heron_tune.tune(config, runner="gpu", out=tmp_path, max_trials=4, time_budget=10, vendor=False)
    monkeypatch.setattr("heron_tune.torch.ops._known", {})
    monkeypatch.delattr(PackedLinear, "by_pytorch")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in inputs:
        check(layer, x)
        check(compiled, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = layer(x)
    x.normal_()
    check(lambda _: graph.replay() or output, x)
