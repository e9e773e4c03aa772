"""A range of M, from its tuning to its export and its library entries, on a GPU."""

import pytest
import torch

import heron_tune
from heron_tune.cli.arguments import parse_arguments
from heron_tune.cli.export import run as run_export
from heron_tune.schedules.ops.problem import Problem
from heron_tune.torch.kernels import RowDispatcher
from tests.torch.kernels_on_gpu import close, half


def test_every_m_of_a_tuned_range_is_right(tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_TUNE_CACHE", str(tmp_path / "cache"))
    config = {"cases": {"up": ["gemm", [[1, 40], 512, 384]]}, "freeze": True}
    (result,) = heron_tune.tune(config, out=tmp_path, runner="gpu", max_trials=8)
    assert not result.failed
    assert (
        run_export(parse_arguments(["export", str(tmp_path / "up"), "--out", str(tmp_path / "export")])) == 0
    )

    kernel, weights = heron_tune.load(tmp_path / "export"), half(384, 512)
    layer = kernel.prepare(weights)
    dispatcher = RowDispatcher(Problem("gemm", (1, 512, 384), freeze=True), weights.device)
    for rows in range(1, 41):
        x, guarded = half(rows, 512), torch.full((rows + 1, 384), 7.0, dtype=torch.float16, device="cuda")
        dispatcher.kernel_for(rows)([x, weights], guarded[:rows])
        for found in (kernel(x, weights), layer(x), guarded[:rows]):
            close(found, x @ weights.T)
        assert (guarded[rows] == 7).all()
    assert dispatcher.kernel_for(41) is None
    with pytest.raises(heron_tune.InputError, match="for M from 1 to 40"):
        layer(half(41, 512))

    x, graph = half(33, 512), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(x)
    x.copy_(half(33, 512))
    graph.replay()
    close(captured, x @ weights.T)
