"""The backend on a GPU, with real kernels and Inductor's own code around them."""

import pytest
import torch
from torch import nn

from heron_tune.export.runtime import Resident
from heron_tune.torch import backend, optimize, report, selection
from tests.torch.models import Bottleneck, Decoder

BRIEFLY = {"max_trials": 6, "time_budget": 15}


@pytest.fixture(autouse=True)
def launches(tmp_path, monkeypatch):
    """Every kernel that is right wins its race, so that all of them run in the model."""
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setenv("HERON_TUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "_outcomes", [])
    monkeypatch.setattr(selection, "MARGIN", 0)
    calls, launch = [], Resident._launch
    monkeypatch.setattr(Resident, "_launch", lambda *args: calls.append(launch(*args)))
    return calls


def close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.stride() == theirs.stride()
        assert (ours - theirs).float().norm() < 1e-2 * theirs.float().norm()


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.decoder = Bottleneck(64, 32, 128), Decoder()

    def forward(self, x):
        image = self.block(x)
        return image, self.decoder(image.flatten(2).mT.contiguous())


def test_optimize_runs_the_kernels_that_it_reports_and_a_second_call_tunes_nothing(launches, monkeypatch):
    model, x = Both().cuda().half().eval(), torch.randn(4, 64, 12, 12).cuda().half()
    fast = optimize(model, x, **BRIEFLY)
    assert [row["reason"] for row in fast.heron_tune_report if not row["swapped"]] == []
    launches.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            outputs = fast(x)
        assert len(launches) == sum(row["count"] for row in fast.heron_tune_report) == 11
        x.normal_()
        graph.replay()
        close(outputs, model(x))
    monkeypatch.setattr(selection, "tune_in_a_worker", None)
    assert optimize(model, x).heron_tune_report == fast.heron_tune_report


def test_frozen_weights_under_inductors_own_cuda_graphs():
    model, x = Both().cuda().bfloat16().eval(), torch.randn(4, 64, 12, 12).cuda().bfloat16()
    fast = torch.compile(
        model, backend="heron_tune", options={"freeze": True, "triton.cudagraphs": True, **BRIEFLY}
    )
    with torch.no_grad():
        for _ in range(4):
            close(fast(x.normal_()), model(x))
    assert all(row["swapped"] for row in report())


def test_training_under_autocast(launches):
    layers = (
        nn.Conv2d(16, 32, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, 1, 1),
        nn.Flatten(),
        nn.Linear(2048, 64),
        nn.GELU(),
    )
    model, x = nn.Sequential(*layers).cuda(), torch.randn(16, 16, 16, 16).cuda().requires_grad_()

    def gradients(run):
        with torch.autocast("cuda"):
            loss = run(x).float().square().sum()
        return [x.contiguous() for x in torch.autograd.grad(loss, [x, *model.parameters()])]

    close(
        gradients(torch.compile(model, backend="heron_tune", options=BRIEFLY | {"time_budget": 30})),
        gradients(model),
    )
    assert [row["swapped"] for row in report()] == [True] * 9
