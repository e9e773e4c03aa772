"""The torch.compile backend, with stand-in kernels. What it computes is compared with eager PyTorch."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import heron_tune
from heron_tune.config import load_workload
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops import operator_of
from heron_tune.store.library import Library
from heron_tune.torch import kernels, racing, report, selection, workload
from tests.torch.models import Bottleneck, Decoder, random_graph
from tests.torch.stand_ins import SLOW, close, fresh, half, inductor, ran  # noqa: F401 (fixtures)

# ruff: noqa: F811 (a fixture's name is also a parameter's)


def compiled(model, **options):
    return torch.compile(model, backend="heron_tune", options=options, fullgraph=True, dynamic=False)


def same_as_eager(model, *inputs, **options):
    with torch.no_grad():
        found, expected = compiled(model, **options)(*inputs), model(*inputs)
    close(found, expected)
    return found


def reasons():
    return [x["reason"] for x in report() if not x["swapped"]]


def operations(problem):
    return {x.op for x in operator_of(problem).epilogue(problem).walk()}


@pytest.mark.parametrize("freeze", [False, True])
def test_a_decoder_joins_its_projections_and_fuses_its_gate(ran, freeze):
    same_as_eager(Decoder().half().eval(), half(2, 3, 128), freeze=freeze)
    norm, first = ([], "gemm") if freeze else (["rms_norm"], "custom")
    assert [x.op for x in ran] == [*norm, first, "attention", "gemm", *norm, "dual_gemm", "gemm"]
    products = [x for x in ran if x.op not in ("rms_norm", "attention")]
    assert [operator_of(x).shapes(x)[-1][-1] for x in products] == [128 + 64 + 64, 128, 192, 128]
    assert [x.epilogue for x in products] == [(), ("residual",), (), ("residual",)]
    assert [x.norm for x in products] == ["rms" if freeze else "", ""] * 2
    assert ran[len(norm) + 1].strides == ((768, 32, 256),) * 3 + ((),)  # slices of the joined product


def test_a_residual_is_left_to_a_norm_that_reads_it_anyway(ran):
    same_as_eager(lambda x, w: functional.layer_norm(x @ w + x, [8]), half(4, 8), half(8, 8))
    assert [str(x) for x in ran] == ["gemm [4, 8, 8] float16 NN"]


@pytest.mark.parametrize("freeze", [False, True])
def test_a_residual_network_is_one_kernel_a_convolution_in_channels_last(ran, freeze):
    model, x = Bottleneck().half().eval(), half(2, 16, 6, 6)
    assert same_as_eager(model, x, freeze=freeze).is_contiguous()
    assert len(ran) == 4
    assert sum("max" in operations(x) for x in ran) == 3
    if freeze:  # the batch norms have become biases
        assert {(x.op, x.epilogue[0]) for x in ran} == {("c2d_ohwi", "bias")}


PRODUCTS = {
    "einsum": (lambda a, b: torch.einsum("bhqd,bhkd->bhqk", a, b), [(2, 3, 4, 8), (2, 3, 5, 8)]),
    "heads in place": (lambda a, b: a.transpose(1, 2) @ b.permute(0, 2, 3, 1), [(2, 4, 3, 8), (2, 5, 3, 8)]),
    "baddbmm": (lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5, beta=2), [(1, 5), (2, 4, 8), (2, 8, 5)]),
    "slices": (lambda a, b: a[1:, 8:] @ b[::2, :5], [(5, 16), (16, 8)]),
    "misaligned": (lambda a, b: a[:, 1:9] @ b.T, [(5, 11), (3, 8)]),
    "overlapping": (lambda a, b: a.unfold(0, 8, 2) @ b, [(16,), (8, 3)]),
    "itself": (lambda a: (a @ a.T) * a, [(8, 8)]),
    "row and column": (lambda a, b, r, c: ((a @ b) * r + c).relu(), [(8, 8), (8, 8), (8, 1), (8,)]),
    "transposed": (lambda a, b, c: (a @ b).T + c, [(8, 8), (8, 8), (8, 8)]),
    "cropped": (lambda a, b: (a @ functional.pad(b, (0, 3)))[:, :5], [(4, 8), (8, 5)]),
    "grouped": (
        lambda x, w: functional.conv2d(x, w, None, (2, 1), (1, 0), (1, 2), 2),
        [(2, 4, 7, 6), (6, 2, 3, 2)],
    ),
    "depthwise": (
        lambda x, w, b: functional.conv1d(x, w, b, 1, 2, 1, 4).sigmoid(),
        [(2, 4, 7), (4, 1, 5), (4,)],
    ),
    "3d": (lambda x, w: functional.conv3d(x, w, padding=1), [(1, 2, 3, 4, 3), (4, 2, 3, 3, 3)]),
    "upsampling": (
        lambda x, w: functional.conv_transpose2d(x, w, None, 2, 1, (1, 0), 2),
        [(2, 4, 3, 4), (4, 3, 3, 4)],
    ),
    "t1d": (
        lambda x, w, b: functional.conv_transpose1d(x, w, b, 1, 1, 0, 1, 2),
        [(2, 4, 5), (4, 3, 3), (3,)],
    ),
}


def test_every_kind_of_product_is_found_and_read_in_place(ran):
    """In one graph, as each costs a second to trace."""
    inputs = {name: [half(*x) for x in shapes] for name, (_, shapes) in PRODUCTS.items()}
    same_as_eager(lambda given: {name: PRODUCTS[name][0](*x) for name, x in given.items()}, inputs)
    assert (reasons(), len(ran)) == ([], len(PRODUCTS))


def test_the_products_of_a_backward_graph_are_found_too(ran):
    layers = (
        nn.Conv2d(4, 6, 3, 2, 1),
        nn.ReLU(),
        nn.ConvTranspose2d(6, 4, 2, 2, groups=2),
        nn.Linear(6, 5),
        nn.GELU(),
    )
    model, x = nn.Sequential(*layers).half(), half(2, 4, 6, 6).requires_grad_()
    found, expected = (
        torch.autograd.grad(f(x).float().square().sum(), [x, *model.parameters()])
        for f in (compiled(model), model)
    )
    close(found, expected)
    assert (reasons(), len(ran)) == ([], 9)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HERON_TUNE_DRAWS", 3))))
def test_random_graphs_compute_what_they_did(ran, seed):
    graphs = [random_graph(random.Random(f"{seed}.{number}")) for number in range(4)]
    found = same_as_eager(
        lambda given: [f(*x) for (f, _), x in zip(graphs, given, strict=True)], [x for _, x in graphs]
    )
    assert all(x.isfinite().all() for outputs in found for x in outputs)
    assert len(ran) >= 4
    assert not [x for x in reasons() if "differs" in x]


def test_what_is_left_to_pytorch_has_its_reason_in_the_table(ran):
    def model(x, w, slow, wide):
        steps = (x @ w > 0).half(), (x @ w.T).floor()  # a jump cannot be checked, and floor is not translated
        return steps, x @ slow, wide @ wide

    same_as_eager(model, half(4, 8), half(8, 8), half(8, SLOW), torch.ones(4, 4))
    assert [x.op for x in ran] == ["gemm", "gemm"]
    assert reasons() == [
        "its kernel was no faster",
        "it is in float32, and PyTorch's settings do not allow tf32",
    ]
    lines = str(report()).splitlines()
    assert lines[0].split()[:3] == ["Product", "Count", "Share"]
    assert (
        " ".join(lines[1].split())
        == "gemm [4, 8, 7] float16 NN 1 50.0% 3.0 2.0 0.67x its kernel was no faster"
    )


def test_inductors_own_code_calls_the_kernels_with_the_strides_that_they_want(ran, inductor):
    same_as_eager(lambda a, b: ((a[:, 8:] @ b).relu().T @ b).tanh(), half(8, 16), half(8, 8))
    assert len(ran) == 2


def test_symbolic_weights_run_in_pytorch(ran):
    x, w = half(4, 8), half(8, 6)
    close(
        torch.compile(lambda x, w: (x @ w).relu(), backend="heron_tune", dynamic=True)(x, w), (x @ w).relu()
    )
    assert (ran, reasons()) == ([], ["sizes other than its rows are symbolic"])


def test_a_wrong_kernel_is_not_used(ran, monkeypatch):
    monkeypatch.setattr(kernels, "kernel_of", lambda *_: lambda inputs, output: output.zero_())
    same_as_eager(lambda a, b: a @ b, half(4, 8), half(8, 8))
    assert reasons() == ["its kernel's result differs from PyTorch's"]


def test_a_race_is_run_once_and_kept_in_the_library(ran, monkeypatch):
    inputs = half(4, 8), half(8, 8)
    same_as_eager(lambda a, b: a @ b, *inputs)
    (path,) = (Library().folder / "races").iterdir()
    sample = Path(__file__).parents[1] / "data/race-1.json"
    assert json.loads(path.read_text()) == json.loads(sample.read_text())
    monkeypatch.setattr(racing, "timed", None)
    same_as_eager(lambda a, b: a.mm(b), *inputs)
    assert len(ran) == 2


def test_a_refusal_is_kept_in_the_library_and_no_later_graph_asks_again(ran, monkeypatch):
    sample = json.loads((Path(__file__).parents[1] / "data/race-1-refusal.json").read_text())
    answers = [sample["refusal"]]  # a second run would find none left
    monkeypatch.setattr(kernels, "best_known", lambda *_: None)
    monkeypatch.setattr(selection, "tune_in_a_worker", lambda x: {x.cases[0].problem: answers.pop()})
    for product in (lambda a, b: a @ b, lambda a, b: a.mm(b)):
        same_as_eager(product, half(4, 8), half(8, 8))
    (path,) = (Library().folder / "races").iterdir()
    assert json.loads(path.read_text()) == sample
    assert reasons() == [sample["refusal"]]


def test_frozen_weights_belong_to_one_model_and_must_not_change(ran):
    first, second = (nn.Sequential(nn.Linear(8, 8), nn.ReLU()).half() for _ in range(2))
    run, x = compiled(lambda model, x: model(x), freeze=True), half(2, 8)
    with torch.no_grad():
        close([run(first, x), run(second, x)], [first(x), second(x)])
        first.load_state_dict(second.state_dict())
        with pytest.raises(heron_tune.JobError, match=r"weight.* has changed since"):
            run(first, x)


def test_a_bad_option_is_named():
    with pytest.raises(Exception, match=r"'freez'.*did you mean 'freeze'"):
        compiled(lambda x: x + 1, freez=True)(half(2))
    with pytest.raises(Exception, match=r"the cost model len: .* give it as FILE.py:NAME"):
        compiled(lambda x: x + 1, cost_model=len)(half(2))


def test_a_workload_is_what_the_backend_tunes(ran, monkeypatch):
    model, x, tuned = Decoder().half().eval(), half(2, 3, 128), []
    monkeypatch.setattr(kernels, "best_known", lambda *_: None)
    monkeypatch.setattr(selection, "tune_in_a_worker", lambda workload: tuned.append(workload) or {})
    same_as_eager(model, x, time_budget=20)
    assert set(reasons()) == {"the library has no kernel, and there was no time to tune one"}
    (found,) = tuned
    assert found.settings.time_budget == 20

    monkeypatch.setattr(kernels, "hardware_of", None)
    listed = workload(model.to("meta"), x.to("meta"), gpu="rtx4090")
    assert load_workload(json.loads(json.dumps(listed)), {}).cases == found.cases
    assert preset(listed["gpu"]).capability == 89
