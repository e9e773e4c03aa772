"""The references of softmax and the norms give what PyTorch gives, whatever the values."""

import numpy as np
import pytest
import torch

from benchmarks import row_race
from heron_tune.schedules.ops import operator_of
from heron_tune.schedules.ops.problem import Problem


@pytest.mark.parametrize("op", ["softmax", "rms_norm", "layer_norm"])
def test_the_reference_is_pytorchs(op, monkeypatch):
    monkeypatch.setattr(row_race, "_torch", lambda: torch)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    problem = Problem(op, (7, 19), **({} if op == "softmax" else {"residual": True, "epsilon": 0.25}))
    operator, rng = operator_of(problem), np.random.default_rng(0)
    inputs = {x.name: rng.standard_normal(x.shape) for x in operator.tensors(problem)[:-1]}
    inputs["A"][0] = -np.inf
    inputs["A"][[1, 2, 3, 4], [5, 5, 5, 0]] = np.nan, np.inf, -np.inf, np.inf
    output = row_race.peers(problem)[row_race.EAGER](
        {name: torch.from_numpy(x) for name, x in inputs.items()}
    )
    np.testing.assert_allclose(operator.reference(problem, inputs), output.numpy(), 1e-10, 1e-12)
