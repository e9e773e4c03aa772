"""Training a model, and its files."""

import json
import shutil

import numpy as np
import pytest

from heron_tune import InputError
from heron_tune.cli import train
from heron_tune.cli.arguments import parse_arguments
from heron_tune.cost_model.features import features_of
from heron_tune.measure.estimate import estimates
from heron_tune.schedules.families import plan_for
from heron_tune.store.history import candidate_for
from heron_tune.store.logs import read_log
from heron_tune.store.warm_start.model import SHIPPED, load_model, save_model, shipped_model
from heron_tune.store.warm_start.training import comparable, train_model
from heron_tune.trial import Candidate
from tests.helpers import ROOT, gemm, random_candidates, record_of

SAMPLE = ROOT / "tests/data/warm_model_1"


def planted(candidates):
    """Times that the analytic model cannot know: twice its own wherever unroll is 4."""
    slowdowns = [1 + (x.config["dense.unroll"] == 4) for x in candidates]
    return np.array(estimates(candidates, cold=False)) * slowdowns


def planted_records(*tasks):
    candidates = [x for task in tasks for x in random_candidates(task, "wmma", 100)]
    return list(map(record_of, candidates, planted(candidates)))


def error_on_a_new_shape(model):
    """The analytic model's is about 0.23."""
    unseen = random_candidates(gemm(384, 768, 640), "wmma", 50)
    return np.mean(np.abs(np.log(estimates(unseen, False, model.features) / planted(unseen))))


def test_the_command_trains_a_model_that_carries_over_to_a_new_shape(tmp_path, capsys):
    records = planted_records(gemm(256, 256, 256), gemm(1024, 512, 1024))
    forged = record_of(Candidate(records[0].candidate.task, "wmma", {"dense.tile_i": 7}), 1e-9)
    guess = record_of(records[0].candidate, 1e-9, source="estimated")
    (tmp_path / "log.txt").write_text("".join(x.to_line() for x in [*records, forged, guess]))
    train.run(parse_arguments(["train", f"{tmp_path}/log.txt", "--out", f"{tmp_path}/model", "--json"]))
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["families"], len(report["cases"])) == (200, ["wmma"], 2)
    model = load_model(tmp_path / "model")
    assert error_on_a_new_shape(model) < 0.16  # 0.05 to 0.14, by XGBoost's seed and release
    assert min(x.seconds for x in model.winners) == min(x.seconds for x in records)


def test_format_1_is_still_read():
    model = load_model(SAMPLE)
    assert (model.hardware.name, model.cache, len(model.problems)) == ("NVIDIA H100 80GB HBM3", "warm", 2)
    assert error_on_a_new_shape(model) < 0.1


def test_trees_correct_only_the_kinds_of_kernel_that_they_saw(tmp_path):
    plain, ranged, quantized, both = (
        gemm(32, 256, 512, **x)
        for x in ({}, {"least_rows": 1}, {"weight_dtype": "int8"}, {"least_rows": 1, "weight_dtype": "int8"})
    )
    candidates = random_candidates(ranged, "mma", 40)
    slower = 3 * np.array(estimates(candidates, cold=False))
    save_model(train_model(list(map(record_of, candidates, slower))), tmp_path)
    model = load_model(tmp_path)
    for task, factor in (ranged, 3), (plain, 1), (quantized, 1), (both, 1):
        points = random_candidates(task, "mma", 3)
        corrected, analytic = (np.array(estimates(points, False, x)) for x in (model.features, None))
        np.testing.assert_allclose(corrected, factor * analytic, rtol=0.01)
    older = load_model(SAMPLE).families["wmma"]  # whose manifest lists no kinds
    assert older.knows(plain) and not older.knows(quantized)


def test_a_cpus_logs_train_a_model_too(tmp_path):
    task = read_log(ROOT / "tests/data/format_2/records.txt")[0].candidate.task
    candidates = random_candidates(task, "vnni", 50)
    slower = 3 * np.array(estimates(candidates, cold=False))
    save_model(train_model(list(map(record_of, candidates, slower))), tmp_path)
    np.testing.assert_allclose(estimates(candidates, False, load_model(tmp_path).features), slower, rtol=0.01)


def test_logs_that_cannot_make_one_model_are_refused():
    here, there = (random_candidates(gemm(64, 64, 64, gpu=gpu), "wmma", 1)[0] for gpu in ("h100", "a100"))
    records = [record_of(here, 1e-6), record_of(there, 1e-6), record_of(here, 1e-6, cache="cold")]
    with pytest.raises(InputError, match=r"A100.*H100.*Choose with --device"):
        comparable(records, "warm")
    assert comparable(records, "warm", "h100") == records[:1]
    with pytest.raises(InputError, match="no measurements"):
        comparable([record_of(here, 1e-6, source="estimated")], "warm")
    with pytest.raises(InputError, match="needs 32 valid trials of one family, and the logs have 1"):
        train_model(records[:1])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.json", lambda data: data[:100], "damaged: it is not JSON"),
        ("model.json", lambda _: b"[]", "damaged: a field has the wrong type"),
        ("model.json", lambda data: data.replace(b'"winners"', b'"losers"'), "damaged: it lacks 'winners'"),
        ("model.json", lambda data: data.replace(b'"measured"', b'"heard"'), "a winner cannot be read"),
        ("model.json", lambda data: data.replace(b'"estimate",', b""), r"names \d+ features"),
        ("model.json", lambda data: data.replace(b'"wmma": ', b'"../x": '), "unknown family '../x'"),
        ("model.json", lambda _: b'{"format": 2}', "format version 2.*upgrade heron-tune"),
        ("wmma.ubj", lambda data: data[:-9] + b"\0" * 9, "wmma.ubj does not match its checksum"),
        ("wmma.ubj", None, "cannot read wmma.ubj: No such file"),
    ],
)
def test_a_damaged_model_is_refused_with_the_cause(tmp_path, name, damage, message):
    path = shutil.copytree(SAMPLE, tmp_path / "model") / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=f"warm-start model .*model.json: .*{message}"):
        load_model(path.parent)


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_a_shipped_model_is_small_and_fits_todays_spaces(cache):
    model = shipped_model(cache)
    assert model.cache == cache
    assert sum(path.stat().st_size for path in (SHIPPED / cache).iterdir()) < 1.2e6
    for record in [*model.winners[::16], *read_log(ROOT / "benchmarks/data/held-out.txt")]:
        assert candidate_for(record.candidate.task, record)

    for family, trees in model.families.items():  # a column that was renamed would silently go missing
        plan = plan_for(gemm(1, 512, 512), family)
        point = plan.space.point(random_candidates(plan.task, family, 1)[0].config)
        columns = trees.describe(plan, features_of(plan, np.array([point]), cold=False))
        shared = {x for x in trees.names if "." not in x and not x.startswith("share of")}
        assert shared - trees.kinds <= set(columns)
