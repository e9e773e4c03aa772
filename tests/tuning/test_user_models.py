"""Users' own cost models, priors and features, in real searches on a runner that stands in for a GPU."""

import logging
import pickle
import re
import runpy
import threading
import time

import numpy as np
import pandas as pd
import pytest

import heron_tune
from ablation.cost_model_study import DATA, contenders, quality
from ablation.measured_spaces import MeasuredSpace
from heron_tune import InputError
from heron_tune.analysis.ablation.baseline import find_baseline
from heron_tune.cli.arguments import overrides, parse_arguments
from heron_tune.config import load_workload, settings_from
from heron_tune.cost_model.features import features_of
from heron_tune.cost_model.frame import frame_of
from heron_tune.cost_model.learned import Training
from heron_tune.cost_model.transfer import SharedModel
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.space import Sampler
from heron_tune.store.logs import read_log
from heron_tune.tuning.models import check_user_code, cost_model_for
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.workload import tune_workload
from tests.helpers import ROOT, gemm
from tests.scripted import Planted

EXAMPLE = f"{ROOT}/examples/five_phases.py:predict"
PLAN = plan_for(gemm(256, 256, 256), "hopper")
POINTS = Sampler(PLAN.space).sample(np.random.default_rng(0), 200)
FRAME = frame_of(PLAN, POINTS, cold=False)


def tune(out, cases=None, **settings):
    workload = load_workload(
        {"cases": cases or {"a": ["gemm", [256, 256, 256]]}},
        {"out_name": out, "family": "hopper", "method": "CRANDS", "max_trials": 8, **settings},
    )
    runner = Planted(lambda x: None if x["dense.tile_j"] == 32 else 1e-7 * x["dense.tile_i"])
    return tune_workload(workload, runner, Observer(), time.monotonic())


def model_of(plan=PLAN, **own):
    return cost_model_for(plan, settings_from(own), Training("cpu"), features_of)


def narrow(frame):
    return 1e-6 * (1 + abs(frame["tile_j"] - 48))


class Spy:
    def __init__(self):
        self.fits, self.columns = [], None

    def predict(self, frame):
        self.columns = list(frame)
        return frame["estimate_ms"] / 1e3

    def fit(self, frame, seconds):
        self.fits.append((frame, seconds))


@pytest.mark.parametrize("role", ["cost_model", "prior"])
def test_a_function_steers_the_search_with_nothing_of_ours_mixed_in(tmp_path, caplog, role):
    caplog.set_level(logging.INFO, "heron_tune")
    (result,) = tune(tmp_path, method="CGA", **{role: narrow})
    assert (heron_tune.dataset(tmp_path)["tile_j"] == 48).mean() >= 0.5
    assert result.warm_start == "off" and (result.cost_model_device is None) == (role == "cost_model")
    assert re.search(f"steered by .*the {role.replace('_', ' ')} narrow", caplog.text)
    assert "narrow" in result.cost_model and "narrow" not in result.records.read_text()


def test_a_warm_start_that_is_asked_for_gives_only_seeds_and_resuming_is_pointed_out(tmp_path, caplog):
    assert tune(tmp_path, prior=narrow, warm_start=True)[0].warm_start == "seeds"
    tune(tmp_path, cost_model=narrow)
    assert "resumed from 8 trials that another model may have chosen" in caplog.text


def test_one_object_learns_from_every_case_of_a_network_in_the_columns_of_dataset(tmp_path):
    cases = {name: {"op": "gemm", "args": [m, 64, 64], "count": 2} for name, m in (("a", 128), ("b", 256))}
    tune(tmp_path, cases, cost_model=(spy := Spy()), max_trials=40)
    frame, seconds = spy.fits[-1]
    assert set(frame["args.M"]) == {128, 256} and frame["latency_ms"].isna().all()
    np.testing.assert_allclose(seconds, 1e-7 * frame["tile_i"])
    assert spy.columns == list(heron_tune.dataset(tmp_path))


@pytest.mark.parametrize(("role", "trains"), [("cost_model", False), ("prior", False), ("features", True)])
def test_a_network_trains_its_shared_model_only_over_our_own_estimate(tmp_path, monkeypatch, role, trains):
    asked = []
    monkeypatch.setattr(SharedModel, "prior", lambda _, family: asked.append(family))
    cases = {"a": {"op": "gemm", "args": [128, 64, 64], "count": 2}}
    tune(tmp_path, cases, **{role: (lambda frame: frame[["tile_j"]]) if trains else narrow})
    assert bool(asked) == trains


def test_an_ablation_checks_the_model_and_says_when_it_has_no_search_to_steer(tmp_path, caplog):
    def baseline(log=None, **own):
        caplog.clear()
        flags = {"out_name": tmp_path, "family": "simt", "method": "CRANDS", "max_trials": 4, **own}
        workload = load_workload({"cases": {"a": ["gemm", [64, 64, 64]]}}, flags)
        find_baseline(*workload.cases, ["simt"], log, workload.settings, Planted(lambda _: 1e-3), Observer())
        return "with no search, so the cost model Spy is not used" in caplog.text

    assert not baseline(cost_model=(spy := Spy())) and spy.columns
    assert baseline(cost_model=Spy()) and baseline(tmp_path / "a/records.txt", cost_model=Spy())
    with pytest.raises(InputError, match="no_such_name"):
        baseline(cost_model=EXAMPLE.replace(":predict", ":no_such_name"))


def test_an_object_keeps_its_columns_across_families_and_a_class_is_made_for_each():
    other = plan_for(PLAN.task, "wmma")
    others = Sampler(other.space).sample(np.random.default_rng(0), 2)
    settings = settings_from({"cost_model": (spy := Spy())})
    first, second = (cost_model_for(x, settings, Training(), features_of) for x in (PLAN, other))
    first.fit(POINTS[:3], np.array([1, np.inf, 3]))
    second.fit(others, np.array([4, 5]))
    first.predict(POINTS)
    frame, seconds = spy.fits[-1]
    assert list(seconds) == [1, 3, 4, 5] and spy.columns == list(frame)

    class Apart(Spy):
        def predict(self, frame):
            return np.full(len(frame), 1 + len(self.fits))

    settings = settings_from({"cost_model": Apart})
    first, second = (cost_model_for(x, settings, Training(), features_of) for x in (PLAN, other))
    first.fit(POINTS[:3], np.ones(3))
    assert (first.predict(POINTS)[0], second.predict(others)[0]) == (2, 1)


def test_xgboost_corrects_a_prior_and_learns_from_further_columns():
    def checksum(frame):
        return frame.assign(log=frame.filter(like="dense.").sum(axis=1) % 2 == 0)

    model, truth = model_of(prior=narrow, features=checksum), narrow(FRAME) * (1 + checksum(FRAME)["log"])
    model.start_from(lambda *_: pytest.fail("a network's shared model was mixed in"))
    np.testing.assert_allclose(model.predict(POINTS), narrow(FRAME))
    model.fit(POINTS[:100], truth[:100].to_numpy())
    assert np.median(abs(np.log(model.predict(POINTS[100:]) / truth[100:]))) < 0.1


def test_rows_that_come_back_sorted_are_put_in_their_places():
    model = model_of(cost_model=lambda frame: narrow(frame).sort_values())
    np.testing.assert_array_equal(model.predict(POINTS), narrow(FRAME))


@pytest.mark.parametrize(
    ("role", "code", "message"),
    [
        ("cost_model", lambda x: x["nothing"], "raised KeyError: 'nothing'"),
        ("cost_model", lambda x: narrow(x).where(x.index > 1), "returned NaN for 2 of 200 rows"),
        ("cost_model", lambda x: 0 * narrow(x), "returned 0 for 200 of 200 rows; each must be a positive"),
        ("prior", lambda x: narrow(x) / 0, "returned inf"),
        ("prior", lambda x: narrow(x)[1:], "returned 199 values for a frame of 200 rows"),
        ("cost_model", lambda x: 1.0, "returned one number"),
        ("cost_model", lambda x: None, "returned None"),
        ("cost_model", lambda x: x["family"], "values that are not numbers"),
        ("cost_model", lambda x: x[["tile_i", "tile_j"]], "returned 2 columns"),
        ("features", lambda x: {"a": x["tile_i"] * np.nan}, "returned NaN in the column 'a'"),
        ("features", lambda x: {"a": [1, 2]}, "returned 2 values"),
        ("features", lambda x: pd.get_dummies(x["tile_j"]), "the same columns"),
    ],
)
def test_a_bad_answer_is_refused_by_name(role, code, message):
    model = model_of(**{role: code})
    with pytest.raises(InputError, match=f"^the {role.replace('_', ' ')} <lambda>: .*hopper.*{message}"):
        model.predict(POINTS)
        model.predict(POINTS[:1])


def test_a_fault_in_the_middle_of_a_run_leaves_a_log_that_resumes(tmp_path):
    (file := tmp_path / "my model.py").write_text(
        "\ufeffclass Model:\r\n def predict(self, x): return x.tile_i\r\n"
        " def fit(self, *_): raise SystemExit('a\\nb')\r\n"
    )
    with pytest.raises(InputError, match=r"my model\.py:Model: fit, .* raised SystemExit: a b, at line 3"):
        tune(tmp_path, cost_model=f"{file}:Model", max_trials=40)
    kept = (log := tmp_path / "a/records.txt").read_text()
    assert 0 < len(read_log(log)) == len(kept.splitlines()) < 40
    assert tune(tmp_path, cost_model=narrow, max_trials=40)[0].trials == 40
    assert log.read_text().startswith(kept)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cost_model": "mine.py"}, "must be FILE.py:NAME"),
        ({"prior": "missing.py:x"}, "there is no file 'missing.py'"),
        ({"cost_model": EXAMPLE + "s"}, "did you mean 'predict'"),
        ({"cost_model": f"{ROOT}/README.md:x"}, "loading it raised SyntaxError"),
        ({"cost_model": 3}, "has no method predict"),
        ({"cost_model": threading.Timer}, "its constructor raised TypeError"),
        ({"cost_model": narrow, "features": narrow}, "steers alone"),
        ({"prior": narrow, "warm_start_model": "model"}, "which the prior narrow replaces"),
        ({"cost_model": narrow, "method": "CRAND"}, "CRAND consults no cost model"),
    ],
)
def test_unusable_code_is_refused_before_a_log_is_opened(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tune(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("key", ["cost_model", "Prior", "features"])
def test_a_config_cannot_name_code(key):
    with pytest.raises(InputError, match="a config may not name code"):
        load_workload({"config": {"cases": {"a": ["gemm", [64, 64, 64]]}, key: EXAMPLE}}, {})


def test_settings_can_be_sent_to_another_process_whatever_the_object_holds():
    (spy := Spy()).lock = threading.Lock()
    flags = overrides(parse_arguments(["ablate", "--prior", EXAMPLE]))
    check_user_code(settings := settings_from({**flags, "features": lambda _: spy}))
    sent = pickle.loads(pickle.dumps(settings))
    assert list(sent.prior.instance().function(FRAME)) == list(model_of(cost_model=EXAMPLE).predict(POINTS))
    with pytest.raises(InputError, match="an object cannot be sent"):
        sent.features.instance()


def test_the_example_and_the_documented_model_take_every_family(tmp_path):
    frame = heron_tune.dataset(*(ROOT / "tests/data" / x for x in ("format_1", "format_2", "case_1")))
    assert set(frame["family"]) == {"wmma", "mma", "hopper", "simt", "vnni"}
    predict = runpy.run_path(ROOT / "examples/five_phases.py")["predict"]
    for _, rows in frame.groupby("family"):
        assert (predict(rows.dropna(axis=1)).between(rows["flops"] / rows["peak_flops"], 1)).all()

    documented = re.search(r"```python\n(class .*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1]
    (file := tmp_path / "mine.py").write_text(documented)
    assert tune(tmp_path, prior=f"{file}:Traffic", features=f"{file}:ratios")[0].trials == 8
    (model := model_of(cost_model=f"{file}:Traffic")).fit(POINTS, np.ones(200))
    keys = [x.name for x, weight in zip(PLAN.space.variables, model.importance(), strict=True) if weight]
    assert keys == ["dense.tile_i", "dense.tile_j"] and np.median(model.predict(POINTS)) == pytest.approx(
        1, 0.1
    )


def test_the_study_scores_a_users_object_as_it_does_ours_and_leaves_it_untrained():
    space, models = MeasuredSpace.load(DATA / "mma-sample.json"), contenders(cost_model=(spy := Spy()))
    theirs = quality(space, models["the cost model Spy alone"], 64, 2)
    assert theirs == quality(space, "analytic alone", 64, 2) and not spy.fits
