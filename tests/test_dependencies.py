"""The versions that pyproject.toml declares. `make test-lowest` runs these on the lowest ones too."""

import json
import re
import tomllib

import pytest
import xgboost
from packaging.requirements import Requirement

from heron_tune import InputError
from heron_tune.store.warm_start.model import SHIPPED, load_model, shipped_model
from tests.helpers import ROOT


def test_xgboost_reads_the_base_scores_that_the_shipped_model_holds():
    for family, model in shipped_model().families.items():
        (stored,) = re.findall(
            rb"base_scoreSL.{8}\[(.+?)\]", (SHIPPED / f"warm/{family}.ubj").read_bytes(), re.S
        )
        read = json.loads(model.booster.save_config())["learner"]["learner_model_param"]["base_score"]
        assert float(read.strip("[]")) == pytest.approx(float(stored))


def test_an_xgboost_that_would_misread_them_is_refused(monkeypatch):
    monkeypatch.setattr(xgboost, "__version__", "3.0.5")
    with pytest.raises(InputError, match=r"XGBoost 3\.0\.5 would misread .* Install 3\.1 or later"):
        load_model(SHIPPED / "warm")


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_each_python_gets_one_xgboost_and_it_brings_no_nccl_for_cuda_12(python):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    builds = [x for x in map(Requirement, declared) if x.name.startswith("xgboost")]
    (chosen,) = (x for x in builds if x.marker.evaluate({"python_version": python}))
    assert chosen.name == "xgboost-cu13" or "3.3.0" not in chosen.specifier
