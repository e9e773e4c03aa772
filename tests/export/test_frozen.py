"""Exports whose weights are frozen, from the config's key to the prepare step."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import heron_tune
from heron_tune.export import phases
from heron_tune.export.manifest import read_export
from heron_tune.export.writer import built, write_export
from heron_tune.measure.gpu.driver import DeviceMemory, open_device
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.testdata import make_test_data
from heron_tune.store.logs import read_log
from tests.export.programs import (
    KEPT,
    assert_prints,
    needs_gcc,
    output_of_c,
)
from tests.helpers import ROOT, gemm, random_candidates, record_of, task_of

FROZEN = ROOT / "tests/data/export_2"
CONVOLUTION = "c2d", 4, 28, 28, 64, 96, 3, 3, 1, 1, 1


def test_a_frozen_record_is_of_another_problem_and_a_newer_format():
    (kept,) = read_log(ROOT / "tests/data/format_3_frozen/records.txt")
    plain = record_of(*random_candidates(task_of("c2d", *kept.problem.args), "hopper", 1), 1e-5)
    assert kept.problem.freeze and not kept.is_for(plain.candidate.task)
    lines = [json.loads(x.to_line()) for x in (kept, plain)]
    assert [(x["format"], x["task"].get("freeze")) for x in lines] == [(3, True), (1, None)]


@needs_gcc
def test_a_kept_export_packs_its_weights_once(on_a_fake_driver):
    done = on_a_fake_driver("fake_prepare.py", FROZEN, KEPT)
    once, call = ["launched pack_weights_kernel"], ["launched pack_kernel", "launched dense_kernel"]
    expected = [
        *(*once, "freed: True"),
        *(*call, "prepared: True"),
        *(*once, *call, "unprepared: True"),
        "takes the inputs (A), and got 2",
        "A must be on GPU 0, with the weights, not on GPU 1",
        "already prepared",
        "prepares the weights (B), and got 2",
        "B must have shape [8, 8, 3, 3]",
        "B must be aligned to 16 bytes",
        "tune it with freeze",
    ]
    assert_prints(done, expected)


@needs_gcc
def test_a_bench_makes_enough_copies_and_no_call_makes_one(on_a_fake_driver):
    done = on_a_fake_driver("fake_bench.py", FROZEN)
    launches = [line.split()[1] for line in done.stdout.splitlines()]
    assert launches == ["pack_weights_kernel"] * 2 + ["pack_kernel", "dense_kernel"], done.stderr


@needs_gcc
def test_the_header_launches_only_once_it_is_prepared(tmp_path):
    write_export(tmp_path, "heron_case", export := read_export(FROZEN), {})
    assert read_export(tmp_path) == export
    printed = output_of_c("fake_runtime.c", tmp_path)
    once, weights, copy, first, data, workspace, second = printed.split()
    assert (once, first, second) == ("pack_weights_kernel", "pack_kernel", "dense_kernel")
    assert [int(x, 16) >> 24 for x in (weights, data, copy, workspace)] == [2, 1, 9, 9] and copy != workspace


def test_weights_that_are_read_in_place_keep_format_1_and_the_prepare_step(tmp_path):
    write_export(tmp_path, "case", built(*random_candidates(gemm(8, 8, 8, freeze=True), "simt", 1)), {})
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 1
    assert [x.name for x in phases.prepared(read_export(tmp_path)).tensors] == ["B", "A", "dense"]
    assert "Launches still read B." in (tmp_path / "kernel.h").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_frozen_weights_are_tuned_on_the_gpu_and_no_kernel_is_wrong(cache, tmp_path):
    config = {"cases": {"conv": [CONVOLUTION[0], CONVOLUTION[1:]]}}
    (result,) = heron_tune.tune(config, freeze=True, out=tmp_path, runner="gpu", cache=cache, max_trials=16)
    assert (result.source, result.failed) == ("measured", {})


@pytest.mark.gpu
def test_a_prepared_kernel_is_right_in_python_and_in_c(tmp_path):
    from heron_tune.export.runtime import resident

    task = task_of(*CONVOLUTION, gpu=find_gpu(0).hardware, freeze=True)
    export, data = built(*random_candidates(task, "mma", 1)), make_test_data(task)
    open_device(0)
    a, b, out = (DeviceMemory(x.bytes, fill=0xFF) for x in task.tensors)
    a.write(data.inputs["A"])
    b.write(data.inputs["B"])
    _owner, copy = resident(phases.packing(export), 0).run_once([b.address], 0, None, 0)
    b.write(np.zeros_like(data.inputs["B"]))
    resident(phases.prepared(export), 0).launch([copy, a.address, out.address], 0)
    outputs = [out.read(np.float16)]

    if shutil.which("nvcc"):
        write_export(tmp_path, "case", export, {})
        for name, values in data.inputs.items():
            values.tofile(tmp_path / name)
        subprocess.run(["nvcc", "example.cu", "-o", "example"], cwd=tmp_path, check=True)
        subprocess.run(["./example", *data.inputs, "output"], cwd=tmp_path, check=True)
        outputs.append(np.fromfile(tmp_path / "output", np.float16))
    for output in outputs:
        np.testing.assert_allclose(output, data.expected.ravel(), data.relative, data.absolute)
