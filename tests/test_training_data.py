"""The shipped models' data: how it is drawn and measured, and that no benchmark's shape is in it."""

import dataclasses
import io
import itertools
import json
import lzma
import re
import time
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import calibrate
from benchmarks.reserved import twin_of
from benchmarks.training import collect, searching
from benchmarks.training.problems import KINDS, Job, drawn_jobs
from heron_tune.cost_model.transfer import kinds_of
from heron_tune.schedules.families import plans_for
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.task import Task
from heron_tune.store.logs.parsing import parse_record
from heron_tune.store.warm_start.model import shipped_model
from tests.helpers import ROOT, gemm, random_candidates, record_of
from tests.scripted import WRONG


@pytest.mark.parametrize(
    ("problem", "is_twin"),
    [
        (Problem("gemv", (11008, 4096)), True),  # of gemm [1, 4096, 11008]
        (Problem("gemm", (50176, 576, 64), layout="TN"), True),  # of a 3 x 3 convolution
        (Problem("gemm", (333, 4096, 4096)), True),  # within a benchmark's range
        (Problem("gemm", (24, 2048, 8192), least_rows=9), True),  # its range holds a benchmark's M
        (Problem("gemm", (24, 2048, 8192), least_rows=17), False),
        (Problem("attention", (8, 12, 4, 512, 512, 64), causal=True), True),
        (Problem("gemm", (1024, 1088, 1024)), False),
    ],
)
def test_a_twin_has_as_many_outputs_of_as_many_terms(problem, is_twin):
    assert bool(twin_of(problem)) == is_twin


@pytest.mark.parametrize("results", ["whole-models", "decoding"])
def test_what_the_backend_found_in_the_whole_models_is_reserved(results):
    text = (ROOT / f"docs/data/{results}.json").read_text()
    found = set(re.findall(r'"problem": "(\w+) \[([\d, +]+)\] b?float', text))
    assert len(found) > 8
    for op, sizes in found:
        args = tuple(sum(map(int, x.split("+"))) for x in sizes.split(","))
        assert twin_of(Problem(op, args)), (op, args)


def test_no_shipped_model_or_training_record_has_a_benchmarks_problem_or_its_twin():
    with lzma.open(ROOT / "benchmarks/data/training.txt.xz", "rt") as log:
        one_of_each = {line.partition('"task": ')[2].partition('"device"')[0]: line for line in log}
    measured = {parse_record(line).problem for line in one_of_each.values()}
    assert len(measured) > 100 and {x: twin_of(x) for x in measured if twin_of(x)} == {}
    for cache in "warm", "cold":
        assert set(shipped_model(cache).problems) <= measured


def test_a_seed_draws_the_same_problems_of_every_kind():
    first, again, other = (list(itertools.islice(drawn_jobs(x, preset("h100")), 100)) for x in (0, 0, 1))
    assert first == again != other and sum(x.share for x in KINDS) == 100
    problems = {x.task.problem for x in first}
    assert len(problems) == 100 and not any(map(twin_of, problems))
    assert {x.op for x in problems} >= {"gemm", "c2d", "c2d_ohwi", "dual_gemm", "grouped_gemm", "attention"}
    assert {kind for x in first for kind in kinds_of(x.task)} == {
        *("plain product", "a range of M", "quantised weights", "block scales", "a folded norm", "experts"),
        *("several sums", "attention", "chain"),
    }


@pytest.fixture
def collected(monkeypatch):
    """One problem's records, from a worker in this process that builds nothing."""
    monkeypatch.setattr(searching, "build_kernel", lambda _: None)
    monkeypatch.setattr(searching, "start", lambda: None)
    monkeypatch.setattr(collect, "MOST_TRIALS", 30)

    def collected(device):
        jobs, log = iter([Job(gemm(320, 448, 704), "cold", "", 0)]), io.StringIO()
        teacher = collect.Teacher(worker := SimpleNamespace(call=lambda _, function, *args: function(*args)))
        with pytest.raises(StopIteration):
            collect.Collector(device, teacher, jobs, log, time.monotonic() + 600, 600).work(worker)
        teacher.tell([]).result()  # it has then learned all that it was told before
        return list(map(parse_record, log.getvalue().splitlines())), teacher.lessons["cold"]

    return collected


def test_each_kernel_is_logged_in_both_cache_modes_and_a_rival_family_gets_a_round(collected):
    records, lessons = collected(collect.Estimates())
    warm, cold = records[::2], records[1::2]
    assert all(x.candidate == y.candidate and x.seconds < y.seconds for x, y in zip(warm, cold, strict=True))
    assert {(x.cache, x.source) for x in cold} == {("cold", "estimated")}
    assert len({json.dumps(x.candidate.config) for x in cold}) == len(cold) >= 30
    assert [x.seconds for x in lessons.winners] == [
        min(x.seconds for x in cold)
    ] and "hopper" in lessons.priors
    families = [x.candidate.family for x in cold]
    assert (
        families[0] == "hopper" != families[10] in [x.family for x in plans_for(gemm(320, 448, 704), "auto")]
    )


def test_a_problem_whose_kernels_fail_is_given_up(collected, capsys):
    device = collect.Estimates()
    device.measure = lambda *_: {"warm": WRONG, "cold": WRONG}
    assert [x.failure for x in collected(device)[0]] == [WRONG.failure] * 4
    assert "given up, as kernels fail: 7 outputs are wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("problem", "family"),
    [
        (Problem("gemm", (640, 448, 704)), "hopper"),
        (Problem("dual_gemm", (24, 1280, 704), weight_dtype="int4", group_size=128, norm="rms"), "mma"),
        (Problem("attention", (2, 6, 6, 320, 320, 64), causal=True), "hopper"),
        (Problem("layer_norm", (300, 640)), "simt"),
        (Problem("gemv", (1280, 640)), "simt"),
    ],
)
def test_a_fit_finds_a_planted_launch_time_in_each_kind_of_model(problem, family):
    candidates = random_candidates(Task(problem, preset("h100")), family, 60)
    ((kind, (group,)),) = calibrate.groups_by_model([record_of(x, 1e-6) for x in candidates]).items()
    start = kind.starting_costs
    planted = dataclasses.replace(group, seconds=group.estimates(dataclasses.replace(start, launch=5000)))
    fitted = calibrate.fit([planted], start)
    assert np.median(np.abs(np.log(planted.estimates(fitted) / planted.seconds))) < 0.02
    assert fitted.launch > 1.3 * start.launch
    assert f"launch={fitted.launch:g}" in calibrate.source_of(kind, [planted], fitted)
