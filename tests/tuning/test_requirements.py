"""No command yields a kernel that breaks a requirement, though such kernels are planted as the fastest."""

import sys
import time

import pytest

from heron_tune import InputError, replay
from heron_tune.analysis.ablation.study import Request, ablate
from heron_tune.config import load_workload
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.workload import tune_workload
from tests.helpers import run
from tests.scripted import Planted

CONFIG = {"cases": {"G": ["gemm", [256, 256, 256]]}, "family": "wmma", "max_trials": 8, "warm_start": False}
TALL = "tile_i >= 2 * tile_j"


def is_tall(config):
    return config["dense.tile_i"] >= 2 * config["dense.tile_j"]


@pytest.fixture
def runner(monkeypatch):
    runner = Planted(lambda config: 2e-3 if is_tall(config) else 1e-3)
    runner.close = lambda: None
    monkeypatch.setattr("heron_tune.tuning.replay.open_runner", lambda *_: runner)
    return runner


def tune(runner, out, **settings):
    runner.tried.clear()
    workload = load_workload(CONFIG, {"out_name": out} | settings)
    return tune_workload(workload, runner, Observer(), time.monotonic())[0]


def test_resumed_trials_seeds_and_replays_all_meet_it(tmp_path, runner):
    first = tune(runner, tmp_path, require=f"not {TALL}")
    assert not any(is_tall(x.config) for x in runner.tried)

    (replayed,) = replay(first.records, require=TALL)
    moved = [name for name, value in first.knobs.items() if replayed.knobs[name] != value]
    assert is_tall(replayed.knobs) and [x.split()[0] for x in replayed.changes] == moved != []
    with pytest.raises(InputError, match=r"wmma family: no valid point meets '\S+stages == 7'"):
        replay(first.records, require="stages == 7")

    for out, more in ((tmp_path / "seeded", {"seed_from": first.records}), (tmp_path, {})):
        result = tune(runner, out, require=TALL, **more)
        assert (result.latency_ms, len(runner.tried)) == (2, 8)
        assert is_tall(result.knobs) and all(is_tall(x.config) for x in runner.tried)


def test_the_librarys_winners_are_tried_only_as_points_that_meet_it(tmp_path, runner):
    first = tune(runner, tmp_path / "first", require=f"not {TALL}")
    tune(runner, tmp_path / "free", warm_start=True)
    assert runner.tried[0].config == first.knobs
    assert "seeds" in tune(runner, tmp_path / "tall", require=TALL, warm_start=True).warm_start
    assert all(is_tall(x.config) for x in runner.tried)


def test_a_logs_seeds_come_from_a_family_that_can_meet_it(tmp_path, runner):
    cold = tune(runner, tmp_path, family="hopper", cache="cold", require="consumers == 2")
    tune(runner, tmp_path)  # these records have the right cache mode, but wmma has no consumers
    tune(runner, tmp_path / "seeded", family="auto", require="consumers == 2", seed_from=cold.records)
    assert runner.tried[0].config == cold.knobs


def test_an_ablation_stays_within_it(tmp_path, runner):
    first = tune(runner, tmp_path, require=f"not {TALL}")
    workload = load_workload(CONFIG, {"out_name": tmp_path, "require": TALL})
    runner.tried.clear()
    ablation = ablate(
        *workload.cases, Request("dense", 8, first.records), workload.settings, runner, Observer()
    )
    assert is_tall(ablation.baseline.knobs)
    assert runner.tried and all(is_tall(x.config) for x in runner.tried)


def test_a_syntax_error_is_refused_before_tvm_loads(tmp_path):
    arguments = ["tune", "-c", "gemm", "--require", "stages >"]
    script = f"import sys; from heron_tune.cli import main; print(main({arguments}), 'tvm' in sys.modules)"
    done = run([sys.executable, "-c", script], tmp_path)
    assert done.stdout == "2 False\n"
    assert done.stderr == "error: require: 'stages >': expected a name or a number at the end\n"
