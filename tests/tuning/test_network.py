"""Networks, with a scripted runner in place of a GPU."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from heron_tune import InputError, JobError
from heron_tune.config import load_workload
from heron_tune.store.logs import CaseFolder, read_log
from heron_tune.trial import Outcome
from heron_tune.tuning import budget, network
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.workload import tune_workload
from tests.scripted import BROKEN, Planted, Scripted

A, B, C = (256, 256, 256), (512, 256, 256), (256, 512, 512)


class Listener(Observer):
    def __init__(self):
        self.results = []

    def case_finished(self, result):
        self.results.append(result)


class Slow(Scripted):
    """Trials end one by one, long after they were submitted."""

    appetite, epoch = 28, 0

    def __init__(self, thread):
        super().__init__(lambda _: Outcome(1e-3))
        self._thread = thread

    def submit(self, candidates):
        return [self._thread.submit(self._end, x, self.epoch) for x in super().submit(candidates)]

    def abandon(self):
        self.epoch += 1

    def _end(self, trial, epoch):
        time.sleep(0.001 * (epoch == self.epoch))
        return trial.result()


@pytest.fixture
def tune(tmp_path):
    def tune(runner, *counted, observer=None, **settings):
        cases = {f"L{number}": ["gemm", *entry] for number, entry in enumerate(counted)}
        config = {
            "out_name": tmp_path,
            "method": "CRAND",
            "family": "hopper",
            "max_trials": 40,
            "warm_start": False,
        }
        workload = load_workload(config | settings | {"cases": cases}, {})
        return tune_workload(workload, runner, observer or Observer(), time.monotonic())

    return tune


def shapes(candidates):
    return Counter(x.task.problem.args for x in candidates)


def test_cases_of_one_problem_are_tuned_once_and_each_gets_a_result(tune):
    first, other, twin = tune(runner := Scripted(), (A, 2), (B,), (A, 5))
    assert shapes(runner.tried) == {A: 40, B: 40}
    assert [(x.name, x.count, x.new_trials) for x in (first, other, twin)] == [
        ("L0", 2, 40),
        ("L1", 1, 40),
        ("L2", 5, 0),
    ]
    assert (twin.knobs, twin.latency_ms, twin.records) == (first.knobs, first.latency_ms, first.records)
    assert first.records.with_name("best.cu").exists() and first.stopped_by == "max_trials"


def test_the_budget_is_used_up_and_goes_mostly_to_the_heavy_case(tune, monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(budget, "PATIENCE", 10**6)
        runner, start = Slow(thread), time.monotonic()
        # A clock on which a trial takes a second, however busy this machine is
        monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: start + len(runner.tried)))
        light, heavy, _ = tune(runner, (A, 10), (B, 1), (B, 499), time_budget=600, max_trials=10**6)
    assert abs(len(runner.tried) - 600) <= 56  # a round is submitted whole
    assert (light.stopped_by, heavy.stopped_by) == ("time_budget", "time_budget")
    assert heavy.trials > 3 * light.trials > 0


def test_under_a_budget_a_case_stops_once_it_has_converged(tune):
    def outcome(number):
        is_flat = runner.tried_next[number].task.problem.args == A
        return Outcome(1e-3 if is_flat else 1e-3 * 0.99**number)

    class Runner(Scripted):
        def submit(self, candidates):
            self.tried_next = [*self.tried, *candidates]
            return super().submit(candidates)

    flat, improving = tune(runner := Runner(outcome), (A, 1), (B, 1), time_budget=600, max_trials=250)
    assert (flat.stopped_by, improving.stopped_by) == ("converged", "max_trials")
    assert budget.PATIENCE < flat.trials < 200
    assert tune(Scripted(), (A, 1), max_trials=250)[0].trials == 250  # with no budget, it goes on


def test_every_case_gets_a_kernel_however_small_the_budget(tune, caplog):
    results = tune(Scripted(), (A, 1), (B, 100), (C, 1), time_budget=0.001, max_trials=10**6)
    assert [(x.stopped_by, x.trials) for x in results] == [("time_budget", 12)] * 3
    assert "more than the time budget" in caplog.text


def test_with_no_time_to_search_a_case_tries_only_the_winners_of_similar_ones(tune):
    results = tune(Scripted(), (A, 1), (B, 1), time_budget=0.001, method="CGA", warm_start=True)
    assert all(0 < x.trials <= budget.BORROWED_ROUND for x in results)


def test_running_again_measures_only_what_remains_even_if_cases_must_be_released(tune, monkeypatch):
    monkeypatch.setattr(network, "MOST_ACTIVE", 1)
    tune(Scripted(), (A, 1), (B, 3), max_trials=20)
    results = tune(Scripted(), (A, 1), (B, 3), (C, 2), max_trials=70)
    assert [x.new_trials for x in results] == [50, 50, 70]
    assert [len({str(x.candidate) for x in read_log(result.records)}) for result in results] == [70] * 3


def test_an_interrupted_run_logs_every_finished_trial_and_reports_each_best(tune):
    class Impatient(Listener):
        def trial_finished(self, record, trials, best):
            if (record.candidate.task.problem.args, trials) == (B, 5):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(Scripted(), (A, 2), (B, 3), (C, 1), observer=(observer := Impatient()))
    assert [(x.name, x.count, x.stopped_by, len(read_log(x.records))) for x in observer.results] == [
        ("L0", 2, "interrupted", 32),
        ("L1", 3, "interrupted", 32),
    ]


def test_a_case_with_no_kernel_fails_the_run_only_after_the_others_are_done(tune):
    runner = Scripted(lambda n: BROKEN if n < 32 else Outcome(1e-3))
    with pytest.raises(JobError, match=r"every kernel for gemm \[256, 256, 256\]"):
        tune(runner, (A, 1), (B, 1), observer=(observer := Listener()))
    assert [(x.name, x.trials) for x in observer.results] == [("L1", 40)]


@pytest.mark.parametrize("step", ["__init__", "start_round"])
def test_cases_that_cannot_be_searched_cost_no_other_its_kernel(tune, monkeypatch, step):
    as_usual = getattr(network.CaseTuner, step)

    def refuse(self, *arguments, **keywords):
        as_usual(self, *arguments, **keywords)
        if self.task.problem.args != C:
            raise InputError("no rule fits")

    monkeypatch.setattr(network.CaseTuner, step, refuse)
    with pytest.raises(InputError, match="no rule fits"):
        tune(Scripted(), (A, 1), (B, 1), (C, 1), observer=(observer := Listener()), max_trials=4)
    assert [x.name for x in observer.results] == ["L2"]


def test_products_with_a_folded_norm_are_tuned_under_the_warm_start_and_the_shared_model(tmp_path):
    cases = {
        op: {"op": op, "args": [16, 256, 256], "norm": "rms", "count": 2} for op in ("gemm", "dual_gemm")
    }
    settings = {"out_name": tmp_path, "family": "hopper", "max_trials": 16}
    results = tune_workload(
        load_workload({"cases": cases}, settings), Scripted(), Observer(), time.monotonic()
    )
    assert [(x.name, x.trials) for x in results] == [("gemm", 16), ("dual_gemm", 16)]


def test_a_machine_on_which_nothing_builds_stops_the_run_early(tune):
    with pytest.raises(JobError, match="32 build_error"):
        tune(runner := Scripted(lambda _: BROKEN), (A, 1), (B, 1), (C, 1))
    assert shapes(runner.tried) == {A: 32, B: 32}


def test_a_case_keeps_its_log_locked_while_others_are_tuned(tune, tmp_path):
    refusals = []

    class Rival(Observer):
        def network_advanced(self, *_):
            with pytest.raises(JobError, match="another run is writing") as refusal:
                CaseFolder(tmp_path, "L0")
            refusals.append(refusal)

    tune(Scripted(), (A, 1), (B, 1), observer=Rival())
    assert refusals
    CaseFolder(tmp_path, "L0").close()


def test_a_new_case_starts_from_what_a_similar_one_learned(tune, tmp_path):
    def seconds_of(config):  # a taste that the analytic model does not share
        return 1e-3 * (1 + (config["dense.tile_j"] != 64) + (config["dense.raster"] != 4))

    known, new = (2048, 1024, 2048), (2048, 1024, 3072)
    tune(Planted(seconds_of), (known, 1), method="CRAND", max_trials=200)
    (alone,) = tune(
        cold := Planted(seconds_of), (new, 1), method="CGA", max_trials=32, out_name=tmp_path / "a"
    )
    tune(warm := Planted(seconds_of), (known, 1), (new, 1), method="CGA", max_trials=32)
    cold_hits, warm_hits = (sum(seconds_of(x.config) == 1e-3 for x in y.tried) for y in (cold, warm))
    assert len(warm.tried) == alone.trials == 32
    assert warm_hits > cold_hits + 8  # more than the borrowed winners alone
