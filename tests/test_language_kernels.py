"""The benchmark of language models' products, with stand-ins for its tuning and its races."""

import contextlib
import json
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from benchmarks import attention, harness, job_race, jobs, language_kernels
from heron_tune import JobError
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.task import check_problem


def stand_in(monkeypatch, tune, racer):
    monkeypatch.setattr(jobs, "open_runner", lambda _: SimpleNamespace(hardware=preset("h100"), close=bool))
    monkeypatch.setattr(harness, "tune_workload", tune)
    monkeypatch.setattr(jobs, "racing_process", lambda: contextlib.nullcontext(racer))
    monkeypatch.setattr("heron_tune.measure.build.compiler.build_kernel", str)


def test_every_job_has_valid_problems_and_only_picks_jobs_by_their_starts():
    for problem in (x for problems in (language_kernels.JOBS | attention.JOBS).values() for x in problems):
        check_problem(problem)
    arguments = language_kernels.parse_arguments(["--only", "dual-16", "block"])
    assert jobs.chosen_jobs(arguments) == ["dual-16", "block-16", "block-4096"]
    for wrong in (["--only", "int3"], ["--seconds", "31"]):
        with pytest.raises(SystemExit):
            language_kernels.parse_arguments(wrong)


def test_a_failure_costs_only_its_own_row_and_the_figures_say_so(tmp_path, monkeypatch, capsys):
    def tune(workload, runner, observer, started):
        fields = {"trials": 9, "failed": {}, "family": "hopper", "knobs": {}, "latency_ms": 0.01}
        for case in workload.cases[:-1]:
            observer.case_finished(SimpleNamespace(name=case.name, **fields))
        raise JobError("no kernel worked")

    def racer(timeout, function, task, *_):
        future, times = (
            Future(),
            {"heron_tune": 10, "torch": 30, "gemlite GEMM": 20, "dense torch": 50, "dense cublaslt": 40},
        )
        if function is job_race.race and task.problem.args[0] == 8:
            future.set_exception(JobError("our kernel is wrong"))
        else:
            future.set_result({"times": {name: {"us": x} for name, x in times.items()}, "absent": {}})
        return future

    stand_in(monkeypatch, tune, racer)
    path = tmp_path / "results.json"
    language_kernels.main(
        ["--only", "block-16", "int4-4096x4096", "--json", str(path), "--logs", str(tmp_path)]
    )
    reasons = [x["absent"].get("heron_tune") for x in json.loads(path.read_text())["rows"]]
    assert reasons == [
        "no kernel worked",
        None,
        None,
        None,
        "our kernel is wrong",
        *[None] * 4,
        "no kernel worked",
    ]
    printed = capsys.readouterr().out
    assert "16, over dense cuBLAS: geometric mean 4.00, least 4.00 (2 of 3 shapes)" in printed
    assert "better int4 peer: geometric mean 2.00, least 2.00 (7 of 9 shapes)" in printed


def test_attention_is_raced_warm_against_the_fastest_backend(tmp_path, monkeypatch, capsys):
    def tune(workload, runner, observer, started):
        assert (workload.settings.cache, workload.settings.time_budget) == ("warm", 3)
        fields = {"trials": 9, "failed": {}, "family": "hopper", "knobs": {}, "latency_ms": 0.01}
        observer.case_finished(SimpleNamespace(name=workload.cases[0].name, **fields))

    def racer(timeout, function, task, *rest):
        future, times = Future(), {"heron_tune": 10, "torch flash": 40}
        if function is job_race.race:
            assert rest[-1] is False
            times["torch cudnn"] = 90 if task.problem.args[0] == 1 else 10
        future.set_result({"times": {name: {"us": x} for name, x in times.items()}, "absent": {}})
        return future

    stand_in(monkeypatch, tune, racer)
    paths = "--json", str(tmp_path / "results.json"), "--logs", str(tmp_path)
    attention.main(["--only", "decoding", "--seconds", "3", *paths])
    assert "geometric mean 2.00, least 1.00 (2 of 2 shapes)" in capsys.readouterr().out
