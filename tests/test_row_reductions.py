"""The benchmark of softmax and the norms, with stand-ins for its tuning and its races."""

import contextlib
import json
from concurrent.futures import Future
from types import SimpleNamespace

from benchmarks import harness, row_race, row_reductions
from heron_tune import JobError
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.task import check_problem


def test_a_shape_counts_against_the_better_peer_and_only_if_all_have_a_time(tmp_path, monkeypatch, capsys):
    def tune(workload, runner, observer, started):
        fields = {"trials": 9, "failed": {}, "family": "simt", "knobs": {}, "latency_ms": 0.01}
        for case in workload.cases[:-1]:
            check_problem(case.problem)
            observer.case_finished(SimpleNamespace(name=case.name, **fields))
        raise JobError("no kernel worked")

    def racer(timeout, function, task, *_):
        future, times = Future(), {"heron_tune": 10, row_race.EAGER: 30, row_race.COMPILED: 20}
        absent = {}
        if function is row_race.race and task.problem.args == (16, 4096):
            absent[row_race.COMPILED] = f"it failed after {times.pop(row_race.COMPILED)} s"
        future.set_result({"times": {name: {"us": x} for name, x in times.items()}, "absent": absent})
        return future

    runner = SimpleNamespace(hardware=preset("h100"), close=bool)
    monkeypatch.setattr(row_reductions, "open_runner", lambda _: runner)
    monkeypatch.setattr(harness, "tune_workload", tune)
    monkeypatch.setattr(row_reductions, "racing_process", lambda: contextlib.nullcontext(racer))
    monkeypatch.setattr("heron_tune.measure.build.compiler.build_kernel", str)
    row_reductions.main(["--json", str(path := tmp_path / "results.json"), "--logs", str(tmp_path)])
    assert json.loads(path.read_text())["rows"][-1]["absent"] == {"heron_tune": "no kernel worked"}
    assert capsys.readouterr().out.splitlines()[-3:] == [
        f"{op}, over the better peer: geometric mean 2.00, least 2.00 ({count} of 4 shapes)"
        for op, count in (("softmax", 4), ("rms_norm", 3), ("layer_norm", 3))
    ]
