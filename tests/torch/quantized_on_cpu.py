"""QuantizedLinear and its operator, with PyTorch's dequantising and with stand-in kernels."""

import copy
import io
import logging

import pytest
import torch
from torch import nn
from torch.nn import functional

import heron_tune
from heron_tune import InputError
from heron_tune.config import load_workload
from heron_tune.quantization.pytorch import as_tensor
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.torch import QuantizedLinear, kernels, load_quantized, ops, quantize, quantized_workload
from heron_tune.trial import Candidate
from tests.helpers import ROOT, record_of
from tests.quantization import plain
from tests.torch.stand_ins import close, fresh, half, ran  # noqa: F401 (fixtures)

# ruff: noqa: F811 (a fixture's name is also a parameter's)


def saved_layer(name):
    format, arrays, weight = plain.layer(name)
    tensors = {key: as_tensor(x) for key, x in arrays.items()}
    return format, tensors | {"bias": half(len(weight))}, as_tensor(weight)


def layer_of(name="gptq with act-order"):
    format, tensors, _ = saved_layer(name)
    return QuantizedLinear.from_checkpoint(tensors, format)


def mlp(*sizes):
    first, hidden, last = sizes or (96, 64, 8)
    return nn.Sequential(
        nn.Linear(first, hidden), nn.LayerNorm(hidden), nn.Linear(hidden, last, bias=False)
    ).half()


@pytest.mark.parametrize("name", plain.LAYERS)
def test_a_checkpoints_layer_multiplies_by_the_weights_that_its_format_describes(name):
    format, tensors, weight = saved_layer(name)
    layer, x = (
        QuantizedLinear.from_checkpoint(tensors, format),
        half(2, 3, weight.shape[1]).to(weight.dtype) / 8,
    )
    assert torch.equal(layer.weight, weight)
    close(layer(x), functional.linear(x, weight, tensors["bias"].to(weight.dtype)))


def test_each_format_has_a_constructor():
    for name, make in {
        "gptq v2": lambda **x: QuantizedLinear.from_gptq(**x, v2=True),
        "gptq": QuantizedLinear.from_gptq,
        "awq": QuantizedLinear.from_awq,
        "packed": QuantizedLinear.from_compressed_tensors,
    }.items():
        _, tensors, weight = saved_layer(name)
        assert torch.equal(make(**tensors).weight, weight)
    with pytest.raises(InputError, match=r"the bias must be \[21\], and is \[1\]"):
        make(**tensors | {"bias": half(1)})


@pytest.mark.parametrize(
    "x", [half(96), half(2, 3, 96), half(96, 4).T, half(193)[1:].view(2, 96), half(0, 96)]
)
@pytest.mark.parametrize("name", ["awq", "gptq with act-order"])
def test_any_input_reaches_the_kernel_for_its_rows(ran, name, x):
    layer = layer_of(name)
    close(layer(x), functional.linear(x, layer.weight, layer.bias))
    problem = f"gemm [{x.numel() // 96}, 96, 24] float16 weights=int4/32 zero_points +bias"
    assert list(map(str, ran)) == ([problem] if x.numel() else [])


def test_the_librarys_kernel_for_a_range_serves_every_m_in_it(monkeypatch):
    layer, chosen = layer_of("awq"), []
    monkeypatch.setattr(kernels, "hardware_of", lambda _: preset("h100"))
    monkeypatch.setattr(kernels, "kernel_of", lambda x, _: lambda *_: chosen.append(x.family))
    (case,) = load_workload(quantized_workload(layer, (1, 64)), {}).cases
    for name, problem in {
        "few": case.problem.with_rows(1, 8),
        "many": case.problem.with_rows(9, 64),
        "dense": Problem("gemm", (64, 96, 24), least_rows=1),
    }.items():
        Library().add(record_of(Candidate(Task(problem, preset("h100")), name, {}), 1e-5, cache="cold"))
    for rows in (1, 8, 9, 64, 65):
        layer(half(rows, 96))
    heron_tune.torch.linear(half(3, 11, 96), layer.weight)
    assert chosen == ["few", "few", "many", "many", "dense"]


def test_with_no_kernel_it_says_once_how_to_tune_and_that_config_has_its_problems(monkeypatch):
    said = []
    monkeypatch.setattr(ops, "_told_to_tune", [])
    monkeypatch.setattr(logging.getLogger("heron_tune"), "warning", lambda text, *_: said.append(text))
    quantize(model := mlp(), group_size=32)
    model(half(3, 96))
    assert len(said) == 1 and "quantized_workload(model)" in said[0]
    cases = load_workload(quantized_workload(nn.ModuleList([model, copy.deepcopy(model)]), (1, 64)), {}).cases
    assert [(str(x.problem), x.count) for x in cases] == [
        ("gemm [[1, 64], 96, 64] float16 weights=int4/32 +bias", 2),
        ("gemm [[1, 64], 64, 8] float16 weights=int4/32", 2),
    ]


def test_tensors_that_a_kernel_would_misread_never_reach_it(ran):
    layer, op = layer_of("awq"), torch.ops.heron_tune.quantized_linear
    with pytest.raises(InputError, match=r"must be \[\.\.\., 96\], and is \[2, 80\]"):
        layer(half(2, 80))
    with pytest.raises(InputError, match=r"scales must be torch\.bfloat16"):
        layer(half(2, 96).bfloat16())
    with pytest.raises(InputError, match=r"words must be torch\.int32 \[3, 2, 128\]"):
        op(half(2, 96), layer.words, layer.scales, None, 40, "int4", 32, True)
    assert not ran


def test_it_compiles_once_for_any_rows_and_has_gradients(ran):
    layer, graphs = layer_of().requires_grad_(), []
    arguments = half(2, 96).requires_grad_(), layer.words, layer.scales, layer.bias, 24, "int4", 32, True
    tests = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(torch.ops.heron_tune.quantized_linear.default, arguments, test_utils=tests)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 17):
        x = half(2, rows, 96).requires_grad_()
        outputs = compiled(x), functional.linear(x, layer.weight, layer.bias)
        close(*outputs)
        close(*(torch.autograd.grad(y.sum(), (x, layer.bias)) for y in outputs))
        assert ran[-1].args[0] == 2 * rows
    assert len(graphs) == 1


def test_a_cast_converts_the_scales_or_leaves_the_layer_as_it_is():
    layer, x = layer_of(), torch.randn(4, 96)
    before, expected = copy.deepcopy(layer.state_dict()), layer(x)
    assert expected.dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x), expected)
    for cast in (
        layer.float,
        layer.double,
        lambda: layer.type(torch.float16),
        lambda: layer.to(torch.float8_e4m3fn),
    ):
        torch.testing.assert_close(cast().state_dict(), before, atol=0, rtol=0)
    close(layer.bfloat16()(x.bfloat16()).float(), expected)
    assert {x.device.type for x in (*layer.to("meta").buffers(), layer.bias)} == {"meta"}

    tiny = QuantizedLinear.from_packed(heron_tune.quantize(torch.randn(8, 128) * 1e-8, zero_points=True))
    for narrow in (
        tiny.half,
        lambda: QuantizedLinear(128, 8, False, zero_points=True).load_state_dict(tiny.state_dict()),
    ):
        with pytest.raises((InputError, RuntimeError), match="out of float16's range"):
            narrow()
    assert tiny.scales.dtype == torch.bfloat16


def test_a_state_dict_that_the_release_saved_gives_the_same_weight():
    model = nn.Sequential(nn.Linear(96, 24)).half()
    load_quantized(model, torch.load(ROOT / "tests/data/quantized_state_1.pt"))
    torch.testing.assert_close(model[0].weight, layer_of().weight, atol=0, rtol=0)


def test_a_saved_model_loads_into_a_plain_one_or_a_quantised_one():
    model, x, file = mlp(96, 24, 8), half(3, 96), io.BytesIO()
    model[0] = layer_of()
    torch.save(model.state_dict(), file)
    file.seek(0)
    first, second, state = mlp(96, 24, 8), mlp(96, 24, 8), torch.load(file)
    assert load_quantized(first, state) == ["0"]
    second[0] = QuantizedLinear(96, 24, group_size=32, zero_points=True, act_order=True)
    second.load_state_dict(state)
    assert torch.equal(first(x), model(x)) and torch.equal(second(x), model(x))


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (
            "packing",
            lambda x: x + torch.eye(6, dtype=int)[0],
            "packed in layout 2, and this release reads layout 1",
        ),
        ("packing", lambda x: x + torch.eye(6, dtype=int)[5], "n=25.*this layer has.*n=24"),
        ("packing", None, "lack `packing`"),
        ("order", None, "act_order=False"),
        ("words", lambda x: x.half(), "words must be torch.int32"),
        ("scales", None, "scales must be"),
    ],
)
def test_weights_in_another_layout_are_refused_even_by_a_load_that_is_not_strict(key, change, message):
    state, empty = (
        layer_of().state_dict(),
        QuantizedLinear(96, 24, group_size=32, zero_points=True, act_order=True),
    )
    if change:
        state[key] = change(state[key])
    else:
        del state[key]
    with pytest.raises(RuntimeError, match=message):
        empty.load_state_dict(state, strict=False)
    assert not empty.words.any()


def test_quantize_swaps_a_models_linears_or_changes_nothing():
    model = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).half().eval()
    expected = model(x := half(2, 5, 32))
    with pytest.raises(InputError, match="layer linear2: group_size 32 does not divide K, which is 48"):
        quantize(model, group_size=32)
    with pytest.raises(InputError, match="'head', which matches no Linear"):
        quantize(model, skip="head")
    assert type(model.linear1) is nn.Linear
    assert quantize(model, "int8", group_size=32, skip=["*2"]) == ["linear1"]
    assert quantize(model, "int8", group_size=0) == ["linear2"] and not model.linear2.training
    with torch.no_grad():  # in which it reads its Linears' weights, and does not call them
        close(model(x), expected)


def test_a_shared_linear_stays_shared_and_hooks_are_not_lost():
    model = nn.Sequential(linear := nn.Linear(128, 128), linear)
    with linear.register_forward_hook(print), pytest.raises(InputError, match="has hooks"):
        quantize(model)
    assert quantize(model) == ["0", "1"] and model[0] is model[1]


def test_load_quantized_takes_a_whole_checkpoint_or_changes_nothing():
    format, tensors, weight = saved_layer("awq")
    source, model, x = mlp(96, 24, 8), mlp(96, 24, 8).bfloat16(), half(3, 96)
    source[0].load_state_dict({"weight": weight, "bias": tensors["bias"]})
    checkpoint = source.state_dict() | {f"0.{name}": tensor for name, tensor in tensors.items()}
    with pytest.raises(InputError, match=r"no place for 0\.weight"):
        load_quantized(model, checkpoint, format)
    del checkpoint["0.weight"]
    with pytest.raises(InputError, match=r"lacks 2\.weight"):
        load_quantized(model, {key: y for key, y in checkpoint.items() if key != "2.weight"}, format)
    with pytest.raises(InputError, match=r"layer 0: the checkpoint's weight is \[24, 96\]"):
        load_quantized(mlp(), checkpoint, format)
    assert type(model[0]) is nn.Linear and load_quantized(model, checkpoint, format) == ["0"]
    close(model(x.bfloat16()).half(), source(x))
