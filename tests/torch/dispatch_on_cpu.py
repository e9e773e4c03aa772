"""Which of the library's kernels an M is given."""

import torch

from heron_tune.schedules.hardware import preset
from heron_tune.store.library import Library
from heron_tune.torch import kernels
from heron_tune.trial import Candidate
from tests.helpers import gemm, record_of


def test_an_m_gets_its_own_kernel_or_else_that_of_a_range(tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_TUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(kernels, "hardware_of", lambda _: preset("h100"))
    loaded = []
    monkeypatch.setattr(kernels, "kernel_of", lambda x, _: loaded.append(x) or x.family)
    for name, least, most in ("few", 1, 16), ("many", 17, 64), ("eight", 0, 8):
        Library().add(record_of(Candidate(gemm(most, 64, 64, least_rows=least), name, {}), 1e-5))

    problem = gemm(1000, 64, 64).problem
    dispatcher = kernels.RowDispatcher(problem, torch.device("cpu"))
    found = [dispatcher.kernel_for(rows) for rows in (0, 1, 8, 16, 17, 64, 65, 1)]
    assert found == [None, "few", "eight", "few", "many", "many", None, "few"]
    assert len(loaded) == 3
    assert [x.family for x in kernels.known_table(problem.with_rows(4, 20), preset("h100"))] == [
        "few",
        "many",
    ]
    assert kernels.known_table(problem.with_rows(4, 65), preset("h100")) == []
