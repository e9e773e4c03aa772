"""Runs that start warm, with a scripted runner in place of a GPU."""

import time

import pytest

from heron_tune.cli.arguments import overrides, parse_arguments
from heron_tune.config import Settings, load_workload
from heron_tune.measure.estimate import EstimateRunner, estimates
from heron_tune.schedules.dtypes import BFLOAT16, FLOAT8
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.store.warm_start.model import shipped_model
from heron_tune.trial import Outcome
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.seeds import WarmStart
from heron_tune.tuning.workload import tune_workload
from tests.helpers import ROOT, gemm, random_candidates, record_of
from tests.scripted import BROKEN, Scripted

SAMPLE = ROOT / "tests/data/warm_model_1"  # of wmma, where it has learned that unroll 4 is slow
SHAPE = (1536, 1024, 1280)


class AsPredicted(Scripted):
    """Times are the shipped model's, but the `broken` family fails."""

    def __init__(self, broken=None, gpu="h100"):
        super().__init__(self._outcome, gpu=gpu)
        self.batches, self._broken = [], broken

    def submit(self, candidates):
        self.batches.append(candidates)
        return super().submit(candidates)

    def _outcome(self, number):
        candidate = [x for batch in self.batches for x in batch][number]
        (seconds,) = estimates([candidate], False, shipped_model().features)
        return BROKEN if candidate.family == self._broken else Outcome(seconds)


@pytest.fixture
def tune(tmp_path):
    def tune(runner, **settings):
        workload = load_workload({"cases": {"G": ["gemm", SHAPE]}, "out_name": tmp_path} | settings, {})
        return tune_workload(workload, runner, Observer(), time.monotonic())[0]

    return tune


def test_few_trials_go_in_small_rounds_and_hopeless_families_wait(tune):
    result = tune(runner := AsPredicted(), max_trials=16)
    assert [len(batch) for batch in runner.batches] == [8, 8]
    assert {x.family for x in runner.tried} == {"hopper"}
    assert result.warm_start == "model+seeds"


def test_the_cases_of_a_network_share_the_runner_between_their_small_rounds(tmp_path):
    cases = {str(m): ["gemm", [m, 512, 512], 1] for m in (256, 768)}
    settings = {"out_name": tmp_path, "family": "wmma", "max_trials": 12, "time_budget": 600}
    workload = load_workload({"cases": cases}, settings)
    results = tune_workload(workload, runner := AsPredicted(), Observer(), time.monotonic())
    assert [(x.trials, x.warm_start) for x in results] == [(12, "model+seeds")] * 2
    assert sorted(map(len, runner.batches)) == [4, 4, 8, 8]


def test_other_families_get_their_turn_if_the_favourite_fails(tune):
    assert tune(AsPredicted(broken="hopper"), max_trials=16).family != "hopper"


@pytest.mark.parametrize(("warm_start", "used"), [(True, "seeds"), (False, "off")])
def test_the_librarys_winner_is_tried_first_unless_warm_start_is_off(tune, warm_start, used):
    (known,) = random_candidates(gemm(*SHAPE, gpu="a100"), "wmma", 1)
    Library().add(record_of(known, 1e-5))
    result = tune(runner := Scripted(gpu="a100"), family="wmma", max_trials=2, warm_start=warm_start)
    assert (runner.tried[0] == known, result.warm_start) == (warm_start, used)


@pytest.mark.parametrize("cache", ["warm", "cold"])
@pytest.mark.parametrize(
    ("problem", "families"),
    [
        (Problem("dual_gemm", (8, 1024, 2048), weight_dtype="int4", norm="rms"), {"hopper", "mma"}),
        (
            Problem("gemm", (64, 1024, 2048), FLOAT8, BFLOAT16, scales="block", least_rows=1),
            {"hopper", "mma"},
        ),
        (Problem("grouped_gemm", (8, 256, 1024, 2048)), {"hopper", "mma"}),
        (Problem("attention", (2, 8, 8, 640, 640, 64)), {"hopper", "mma"}),
        (Problem("rms_norm", (640, 2048)), {"simt"}),
    ],
)
def test_each_cache_mode_has_trees_and_seeds_for_every_kind_of_kernel(cache, problem, families):
    warm, task = WarmStart.open(Settings(cache=cache), Scripted()), Task(problem, preset("h100"))
    assert (warm.model.cache, warm.known_families(task)) == (cache, families)
    assert {x.task.operator.kernel_kind for x in warm.seeds(task)} == {task.operator.kernel_kind}


def test_seeds_are_the_nearest_winners_of_this_architecture():
    shapes = [(64, 64, 64, "a100"), (512, 512, 256, "a100"), (512, 512, 512, "t4"), (2048, 512, 512, "a100")]
    for *shape, gpu in shapes:
        Library().add(record_of(random_candidates(gemm(*shape, gpu=gpu), "wmma", 1)[0], 1e-5))
    seeds = WarmStart.open(Settings(), Scripted(gpu="a100")).seeds(gemm(512, 512, 512, gpu="a100"))
    assert [x.task.problem.args for x in seeds] == [(512, 512, 256), (2048, 512, 512), (64, 64, 64)]


@pytest.mark.parametrize(
    ("gpu", "settings", "corrected"),
    [
        ("h100", {}, True),
        ("h200", {}, False),
        ("h100", {"cache": "cold"}, False),
        ("h100", {"warm_start": False}, False),
    ],
)
def test_estimates_use_the_model_only_for_what_it_was_trained_on(
    gpu, settings, corrected, caplog, monkeypatch
):
    monkeypatch.setattr("heron_tune.measure.estimate.Builders", lambda *_, **__: None)
    chosen = Settings(warm_start_model=str(SAMPLE), **settings)
    WarmStart.open(chosen, runner := EstimateRunner(preset(gpu), chosen.cold, 1))
    slow = [x for x in random_candidates(gemm(*SHAPE, gpu=gpu), "wmma", 9) if x.config["dense.unroll"] == 4]
    ratio = runner.submit(slow)[0].result().seconds / estimates(slow, chosen.cold)[0]
    assert ratio == pytest.approx(2 if corrected else 1, rel=0.1)
    assert ("its trees are not used" in caplog.text) == (chosen.warm_start and not corrected)


def test_the_flags_reach_the_settings():
    def settings(*flags):
        return load_workload("gemm", overrides(parse_arguments(["tune", "-c", "gemm", *flags]))).settings

    assert (settings().warm_start, settings("--no-warm-start").warm_start) == (True, False)
    assert settings("--warm-start-model", "mine").warm_start_model == "mine"
