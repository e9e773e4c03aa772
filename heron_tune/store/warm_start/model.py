"""Trees that correct the analytic model on one device, and the winners of the training shapes.

A model's folder holds each family's trees in XGBoost's own UBJSON, and a manifest that describes them.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from heron_tune.config.values import located
from heron_tune.cost_model.features import Features, features_of
from heron_tune.cost_model.shape_free import shape_free_columns
from heron_tune.cost_model.transfer import FamilyModel, kinds_of
from heron_tune.schedules.errors import InputError, unknown
from heron_tune.schedules.families import FAMILIES
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.plan import Plan
from heron_tune.schedules.space import Points
from heron_tune.store.logs import Record
from heron_tune.store.logs.parsing import parse_record
from heron_tune.support.files import replace_files
from heron_tune.support.text import read_text

FORMAT = 1
MANIFEST = "model.json"
SIGNATURE = rb'"device".*"cache".*"rows"'  # in the manifest
MAX_FILE_BYTES = 50 * 10**6
SHIPPED = Path(__file__).with_name("shipped")


@dataclass(frozen=True)
class WarmModel:
    families: Mapping[str, FamilyModel]
    winners: Sequence[Record]  # one for each training shape, all of one device and cache mode
    rows: int  # the number of training trials

    @property
    def hardware(self) -> Hardware:
        return self.winners[0].candidate.task.hardware

    @property
    def cache(self) -> str:
        return self.winners[0].cache

    @property
    def problems(self) -> list[Problem]:
        return [record.candidate.task.problem for record in self.winners]

    def features(self, plan: Plan, points: Points, cold: bool) -> Features:
        """A Featurizer whose estimate includes this model's correction. Later trees learn the residual."""
        features = features_of(plan, points, cold)
        if plan.family not in self.families or not len(points):
            return features
        errors = self.families[plan.family](plan, features)
        return dataclasses.replace(features, estimate=features.estimate * np.exp(errors))


def save_model(model: WarmModel, folder: Path) -> None:
    trees = {family: bytes(x.booster.save_raw("ubj")) for family, x in model.families.items()}
    manifest = {
        "format": FORMAT,
        "device": model.hardware.name,
        "cache": model.cache,
        "rows": model.rows,
        "shapes": list(map(str, model.problems)),
        "families": {
            family: {
                "features": x.names,
                "kinds": sorted(x.kinds),
                "sha256": hashlib.sha256(trees[family]).hexdigest(),
            }
            for family, x in model.families.items()
        },
        "winners": [json.loads(record.to_line()) for record in model.winners],
    }
    contents = {folder / MANIFEST: (json.dumps(manifest) + "\n").encode()}
    replace_files(contents | {folder / f"{family}.ubj": data for family, data in trees.items()}, SIGNATURE)


def load_model(path: Path) -> WarmModel:
    """Load a model from its folder or its manifest. Raises InputError if it is damaged."""
    if xgboost.__version__.startswith(("2.", "3.0.")):  # pip lets one overwrite xgboost-cu13 unnoticed
        raise InputError(
            f"XGBoost {xgboost.__version__} would misread a warm-start model's base score. "
            "Install 3.1 or later, or add --no-warm-start"
        )
    manifest = path if path.name == MANIFEST else path / MANIFEST
    with located(f"warm-start model {manifest}"):
        text = read_text(manifest, MAX_FILE_BYTES)
        try:
            return _model(json.loads(text), manifest.parent)
        except InputError:
            raise
        except json.JSONDecodeError:
            fault = "it is not JSON"
        except KeyError as error:
            fault = f"it lacks {error}"
        except ValueError as error:
            fault = f"a winner cannot be read, as {error}"
        except (TypeError, AttributeError, RecursionError):
            fault = "a field has the wrong type"
        raise _damaged(fault)


@functools.cache
def shipped_model(cache: str = "warm") -> WarmModel:
    return load_model(SHIPPED / cache)


def _model(fields: dict[str, Any], folder: Path) -> WarmModel:
    if fields["format"] > FORMAT:
        raise InputError(
            f"it has format version {fields['format']!r:.20}, and this release reads up to {FORMAT}; "
            "upgrade heron-tune"
        )
    winners = [parse_record(json.dumps(x)) for x in fields["winners"]]
    if not winners:
        raise _damaged("it has no winners")
    families = {name: _family(name, x, folder, winners) for name, x in fields["families"].items()}
    return WarmModel(families, winners, fields["rows"])


def _family(family: str, fields: dict[str, Any], folder: Path, winners: Sequence[Record]) -> FamilyModel:
    if family not in FAMILIES:
        raise unknown("family", family, FAMILIES)
    path, names = folder / f"{family}.ubj", tuple(map(str, fields["features"]))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES)
    except OSError as error:
        raise InputError(f"cannot read {path.name}: {error.strerror}") from None
    # XGBoost trusts what it reads: damaged trees could crash it, or just predict nonsense.
    if not data or hashlib.sha256(data).hexdigest() != fields["sha256"]:
        raise _damaged(f"{path.name} does not match its checksum")
    try:
        booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(data))
    except (xgboost.core.XGBoostError, UnicodeError):
        raise _damaged(f"XGBoost {xgboost.__version__} cannot read {path.name}") from None
    if booster.num_features() != len(names):
        raise _damaged(f"it names {len(names)} features, and {path.name} takes {booster.num_features()}")
    # An older manifest lists no kinds, and the training shapes stand in for them.
    kinds = fields.get("kinds") or [kind for x in winners for kind in kinds_of(x.candidate.task)]
    return FamilyModel(names, booster, frozenset(kinds), shape_free_columns)


def _damaged(fault: str) -> InputError:
    return InputError(f"damaged: {fault}. Train it again, or add --no-warm-start")
