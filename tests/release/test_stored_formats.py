"""Files that the release wrote, opened by the commands that users run on them.

The samples of older logs, the library, warm-start models and exports are opened by their own folders' tests.
"""

import base64
import csv
import json
import shutil

import pytest

from heron_tune.analysis.report.metrics import phase_seconds
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.store.logs import read_log
from heron_tune.store.logs.record import _SINCE_FORMAT_6
from tests.forked import Command
from tests.release.snapshot import DATA, losses
from tests.release.surface import json_of, stdout_of, study

STAGE = "A.shared.wmma.matrix_a"
ABLATION = f"small/ablation/wmma-{STAGE}-warm-estimated"
LADDER = "small/ladder-estimated.json"


def contents(path):
    """A JSON file without its version, which a later release may raise."""
    return {key: value for key, value in json.loads(path.read_text()).items() if key != "format"}


def rows(path):
    with path.open(newline="") as file:
        return [row | {"format": None} for row in csv.DictReader(file)]


def test_best_json_1_gives_the_best_kernel_and_its_final_time(tmp_path):
    (case,) = json_of(Command(tmp_path, ["explain", DATA / "best_1", "--json"]))["cases"]
    assert losses(contents(DATA / "best_1/small/best.json")["knobs"], case["knobs"]) == []
    assert case["source"] == "measured"
    assert case["latency_ms"] == pytest.approx(0.00724955)  # the log alone would give 0.00733807


def test_a_log_of_format_6_is_read_and_written_alike_and_gives_its_kernels():
    sample = DATA / "format_6/records.txt"
    lines = list(map(json.loads, sample.read_text().splitlines()))
    assert {key for line in lines for key in line["task"]} >= {*_SINCE_FORMAT_6}
    for record, line in zip(read_log(sample), lines, strict=True):
        assert line["format"] == 6
        assert json.loads(record.to_line()).items() >= line.items()
        assert (
            plan_for(record.candidate.task, record.candidate.family).lower(record.candidate.config).launches
        )


def test_a_library_entry_of_a_range_serves_its_rows():
    library = Library(DATA / "library_1_range")
    (record,) = library.records()
    task = record.candidate.task
    assert task.problem.rows == range(1, 9)
    assert library.table(Task(task.problem.with_rows(2, 5), task.hardware)) == [record]


def test_stat_txt_gives_the_seconds_of_each_phase():
    expected = {"search": 9.795, "training": 0.579, "waiting for trials": 0}
    assert phase_seconds(DATA / "stat_1.txt") == pytest.approx(expected)


def test_ablation_1_is_shown_in_a_report(tmp_path):
    printed = json_of(Command(tmp_path, ["report", DATA / "ablation_1", "--out", "report.html", "--json"]))
    case = {"name": "small", "op": "gemm", "args": [64, 64, 64]}
    assert losses({"cases": [case], "page": "report.html"}, printed) == []
    page, plot = (tmp_path / "report.html").read_text("utf-8"), DATA / "ablation_1" / f"{ABLATION}.png"
    assert "Ablation of the wmma family, estimated" in page
    assert base64.b64encode(plot.read_bytes()).decode() in page


def test_ablation_1_resumes_and_gives_the_same_findings(tmp_path):
    kept, out = DATA / "ablation_1", tmp_path / "out"
    shutil.copytree(kept, out, ignore=shutil.ignore_patterns("wmma-*"))
    command = Command(tmp_path, f"ablate --baseline out --stage {STAGE} --samples 3 --json")
    (printed,) = json_of(command)["cases"]
    for found in (printed, contents(out / f"{ABLATION}.json")):
        assert losses(contents(kept / f"{ABLATION}.json"), found) == []
    assert losses(rows(kept / f"{ABLATION}.csv"), rows(out / f"{ABLATION}.csv")) == []
    assert printed["files"].keys() >= {"json", "csv", "png"}


def test_measured_space_1_gives_every_point_and_its_time(tmp_path):
    shutil.copytree(DATA / "measured_space_1", tmp_path / "kept")
    printed = stdout_of(study(tmp_path, "search_study", "--data kept --method CRAND --seeds 1"))
    assert "mma: gemm [1024, 1024, 1024] float16, measured on the NVIDIA H100 80GB HBM3" in printed
    assert "12 points, 2 within 2% of the optimum, 8.36 us" in printed
    assert "8 points, 1 within 2% of the optimum, 6.01 us" in printed


def test_ladder_1_resumes_and_gives_the_same_rungs(tmp_path):
    """An A100 has only one rung for tf32, which keeps this quick."""
    shutil.copytree(DATA / "ladder_1", tmp_path / "out", ignore=shutil.ignore_patterns("ladder-*"))
    (tmp_path / "config.yaml").write_text("cases: {small: {op: gemm, args: [32, 32, 32], in_dtype: tf32}}")
    stdout_of(study(tmp_path, "ladder_study", "-c config.yaml --gpu a100 --trials 1 --out out"))
    kept, found = contents(DATA / "ladder_1" / LADDER), contents(tmp_path / "out" / LADDER)
    for rung in kept["rungs"] + found["rungs"]:  # a later release may estimate, and word errors, differently
        rung.update(seconds=bool(rung["seconds"]), obstacle=bool(rung["obstacle"]))
    assert losses(kept, found) == []
