"""Ranges of M, with a runner whose kernels take as long as their padded rows."""

import importlib
import json
import math
import shutil
import time
from concurrent.futures import Future

import pytest

import heron_tune
from heron_tune import InputError
from heron_tune.cli.arguments import parse_arguments
from heron_tune.config import Settings, load_workload
from heron_tune.schedules.families import plan_for
from heron_tune.store.library import Library, entry_name
from heron_tune.store.logs import read_log
from heron_tune.store.lookup import cases_in, logged_cases
from heron_tune.store.ranges import bounds, choose_table
from heron_tune.trial import Candidate, Outcome
from heron_tune.tuning import replay
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.ranges import pieces_of
from heron_tune.tuning.workload import tune_workload
from tests.helpers import ROOT, config_with, gemm, record_of
from tests.scripted import WRONG, Scripted


def ranged(least, most, k=256, n=256):
    return gemm(most, k, n, least_rows=least)


class Padding(Scripted):
    def __init__(self, fails=lambda _: False):
        super().__init__()
        self.confirmed, self._fails = [], fails

    def close(self):
        pass

    def outcome(self, candidate):
        tile, rows = candidate.config["dense.tile_i"], candidate.task.problem.args[0]
        seconds = 1e-5 + math.ceil(rows / tile) * (tile + 16) * 1e-7
        return WRONG if self._fails(candidate) else Outcome(seconds, source_code="// kernel")

    def submit(self, candidates):
        self.tried += candidates
        futures = [Future() for _ in candidates]
        for future, candidate in zip(futures, candidates, strict=True):
            future.set_result(self.outcome(candidate))
        return futures

    def confirm(self, candidates):
        self.confirmed += candidates
        return list(map(self.outcome, candidates))


def tune(out, runner, *cases, observer=None, **settings):
    config = {"out_name": out, "method": "CRAND", "family": "hopper", "max_trials": 12, "warm_start": False}
    named = {f"L{n}": ["gemm", [rows, 256, 256], *count] for n, (rows, *count) in enumerate(cases)}
    workload = load_workload({**config, **settings, "cases": named}, {})
    return tune_workload(workload, runner, observer or Observer(), time.monotonic())


def command(capsys, *words):
    arguments = parse_arguments([*map(str, words), "--json"])
    assert importlib.import_module(f"heron_tune.cli.{words[0]}").run(arguments) == 0
    return json.loads(capsys.readouterr().out)["cases"]


def rows_of(table):
    return [m for least, most in table for m in range(least, most + 1)]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    out, runner = tmp_path_factory.mktemp("ranges"), Padding()
    (result,) = tune(out, runner, ([1, 40],))
    return out, result, runner


@pytest.mark.parametrize(("least", "most"), [(1, 512), (1, 8192), (100, 110), (7, 7), (1, 9), (64, 65)])
def test_the_pieces_are_few_and_cover_the_range_once(least, most, monkeypatch):
    monkeypatch.setattr(Settings, "plans", lambda *_: [])
    pieces = [bounds(x.problem) for x in pieces_of(ranged(least, most, 4096, 4096), Settings())]
    assert rows_of(pieces) == list(range(least, most + 1))
    assert len(pieces) <= 12 and all(top % 8 == 0 for _, top in pieces[:-1])
    if most >= 512:
        assert {32, 64, 128, 256} <= {top for _, top in pieces}


def test_a_piece_that_the_pins_leave_without_a_kernel_joins_the_next():
    free, pinned = (
        pieces_of(ranged(1, 128), Settings(family="hopper", set=x)) for x in ({}, {"tile_i": (128,)})
    )
    assert len(pinned) < len(free)
    assert rows_of(bounds(x.problem) for x in pinned) == list(range(1, 129))


def test_pieces_share_a_kernel_only_where_that_costs_next_to_nothing():

    pieces = [ranged(1, 64), ranged(65, 128), ranged(129, 256)]
    small, large = (config_with(plan_for(pieces[0], "hopper"), tile_i=x, persistent=0) for x in (32, 64))

    def table(seconds_of_large):
        trials = [(Candidate(pieces[0], "hopper", small), 10.0)]
        trials += [
            (Candidate(x, "hopper", large), y) for x, y in zip(pieces, seconds_of_large, strict=True) if y
        ]
        return [(bounds(x.task.problem), x.config) for x, *_ in choose_table(ranged(1, 256), trials)]

    apart = [((1, 64), small), ((65, 256), large)]
    assert table([10.01, 20, 30]) == [((1, 256), large)]
    assert table([11, 20, 30]) == table([None, 20, 30]) == table([math.inf, 20, 30]) == apart
    assert table([10, 20, None]) == []


def test_no_table_has_over_eight_kernels(tmp_path):
    (result,) = tune(tmp_path, Padding(), ([1, 512],), max_trials=4)
    assert 1 < len(result.table) <= 8 and rows_of(x.rows for x in result.table) == list(range(1, 513))
    assert result.trials == len(read_log(result.records)) == 12 * 4


def test_each_row_was_checked_for_its_whole_range_and_is_stored(tuned):
    out, result, runner = tuned
    assert rows_of(x.rows for x in result.table) == list(range(1, 41))
    for row in result.table:
        winner = Candidate(ranged(*row.rows), row.family, row.knobs)
        assert winner in runner.confirmed and row.latency_ms == runner.outcome(winner).seconds * 1e3
    assert (result.latency_ms, result.count) == (result.table[-1].latency_ms, None)
    assert json.loads((out / "L0/best.json").read_text())["table"] == result.to_json()["table"]


def test_a_resumed_run_adds_no_trial_and_fills_the_library(tuned, tmp_path):
    out, first, _ = tuned
    (again,) = tune(shutil.copytree(out, tmp_path / "out"), Padding(), ([1, 40],))
    assert (again.new_trials, again.trials, again.table) == (0, first.trials, first.table)
    assert [bounds(x.problem) for x in Library().table(ranged(1, 40))] == [x.rows for x in first.table]
    assert Library().table(ranged(1, 41)) == []
    with Library().claim([ranged(3, 33), ranged(1, 41)]) as lacking:
        assert lacking == [ranged(1, 41)]


def test_of_two_ranges_that_have_an_m_the_library_gives_the_faster(tmp_path):
    library = Library(tmp_path)
    for rows, seconds in {(1, 64): 2e-5, (1, 16): 3e-5, (17, 32): 1e-5}.items():
        library.add(record_of(Candidate(ranged(*rows), "hopper", {}), seconds))
    library.add(record_of(Candidate(ranged(1, 64, n=512), "hopper", {}), 1e-6))
    assert [bounds(x.problem) for x in library.table(ranged(1, 64))] == [(1, 64), (17, 32), (1, 64)]


def test_a_kernel_that_fails_over_a_wider_range_is_not_in_the_table(tuned, tmp_path):
    pieces = pieces_of(ranged(1, 24), Settings(family="hopper"))

    class Flat(Padding):
        def outcome(self, candidate):
            return WRONG if candidate.task == ranged(1, 24) else Outcome(1e-5, source_code="// kernel")

    (result,) = tune(tmp_path, runner := Flat(), ([1, 24],), max_trials=3)
    assert ranged(1, 24) in {x.task for x in runner.tried} - set(pieces)
    assert len(result.table) == 2 and rows_of(x.rows for x in result.table) == list(range(1, 25))


def test_ranges_that_overlap_are_part_of_a_network_and_each_has_a_whole_log(tmp_path):
    results = tune(tmp_path, Padding(), ([1, 16], 2), (16, 3), ([1, 24], 1), ([1, 16], 5), max_trials=4)
    assert [(x.name, x.count, bool(x.table)) for x in results] == [
        ("L0", 2, True),
        ("L1", 3, False),
        ("L2", 1, True),
        ("L3", 5, True),
    ]
    assert [x.new_trials for x in results[1::2]] == [4, 0]
    assert [x.name for x in logged_cases(tmp_path / "L2")] == ["L2@1-8", "L2@9-16", "L2@17-24"]
    assert [str(x.problem) for x in cases_in(tmp_path, "auto", None)] == [x.problem for x in results]


def test_an_interrupted_run_reports_the_best_of_each_piece(tmp_path):
    class Interrupted(Padding):
        def confirm(self, candidates):
            raise KeyboardInterrupt

    results, observer = [], Observer()
    observer.case_finished = results.append
    with pytest.raises(KeyboardInterrupt):
        tune(tmp_path, Interrupted(), ([1, 16],), observer=observer, max_trials=4)
    assert [(x.stopped_by, [y.rows for y in x.table]) for x in results] == [
        ("interrupted", [(1, 8), (9, 16)])
    ]


def test_a_replay_times_the_stored_table_or_else_one_from_the_log(tuned, tmp_path, monkeypatch):
    out, result, _ = tuned
    monkeypatch.setattr(replay, "open_runner", lambda *_: Padding())
    (again,) = heron_tune.replay(out)
    assert (again.name, again.problem, again.table) == ("L0", result.problem, result.table)

    (alone,) = heron_tune.replay(shutil.copy(result.records, tmp_path / "copy.txt"))
    assert rows_of(x.rows for x in alone.table) == list(range(1, 41))
    (part,) = heron_tune.replay(out, {"cases": {"part": ["gemm", [[9, 24], 256, 256]]}})
    assert rows_of(x.rows for x in part.table) == list(range(9, 25))
    with pytest.raises(InputError, match=r"has no kernels for all of gemm \[\[1, 64\]"):
        heron_tune.replay(out, {"cases": {"wider": ["gemm", [[1, 64], 256, 256]]}})


def test_a_kept_range_gives_its_table_and_a_damaged_table_is_chosen_again(tmp_path):
    def table():
        (case,) = cases_in(folder, "auto", None)
        return [x.records[0] for x in case.table(case.task, case.comparable(case.task, "warm"))]

    folder = shutil.copytree(ROOT / "tests/data/range_1", tmp_path / "out")
    best = json.loads((path := folder / "small/best.json").read_text())
    (row,) = table()
    assert (bounds(row.problem), row.candidate.config) == ((1, 16), best["table"][0]["knobs"])
    assert entry_name(row.candidate.task, "warm") == "kernel-4e49304c3900a1a4b54941ff-1-16.json"
    for damage in ({"rows": [1, 8]}, {"rows": "ab"}, {"knobs": {"dense.tile_i": 7}}, {"estimate_ms": None}):
        path.write_text(json.dumps(best | {"table": [best["table"][0] | damage]}))
        assert rows_of(bounds(x.problem) for x in table()) == list(range(1, 17))


def test_the_commands_find_the_table_and_the_pieces(tuned, tmp_path, capsys):
    out, result, _ = tuned
    row = result.table[-1]
    (explained,) = command(capsys, "explain", out, "--rows", 40)
    assert (explained["name"], explained["latency_ms"]) == (
        "L0@{}-{}".format(*row.rows),
        pytest.approx(row.latency_ms),
    )
    pieces = [x["name"] for x in command(capsys, "dataset", out, "--out", tmp_path / "trials.csv")]
    assert pieces == [x["name"] for x in command(capsys, "compare", out)]
    assert pieces == [f"L0@{x + 1}-{x + 8}" for x in range(0, 40, 8)]

    flags = "--stage", "A.shared", "--samples", 2, "--runner", "estimate", "--out", tmp_path
    (ablated,) = command(capsys, "ablate", "--baseline", out, "--rows", 40, *flags)
    assert ablated["baseline"]["knobs"] == row.knobs

    (exported,) = command(capsys, "export", out, "--out", tmp_path / "export")
    assert [(tuple(x["rows"]), x["knobs"]) for x in exported["table"]] == [
        (x.rows, x.knobs) for x in result.table
    ]
    assert len(list((tmp_path / "export").glob("kernel-*.cubin"))) == len(result.table)
