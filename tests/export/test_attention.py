"""Exports of attention, with strides and two run-time lengths. Those for the fake driver are made up."""

import dataclasses
import json
import shutil
import subprocess

import numpy as np
import pytest

from heron_tune.export.manifest import Export, read_exports
from heron_tune.export.writer import built, write_exports
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.dtypes import FLOAT16
from heron_tune.schedules.families import plans_for
from heron_tune.schedules.kernel import KEYS, ROWS, Kernel, Launch, Size, TensorMap
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data
from heron_tune.trial import Candidate
from tests.export.programs import (
    HERE,
    assert_example_is_valid_cpp,
    assert_prints,
    needs_gcc,
    output_of_c,
)
from tests.helpers import random_candidates, run, task_of, with_pytorch


def made_up(least, most):
    """K and the output are [B, S, H, D], V is a part of a cache, and the mask has one row."""
    task = task_of(
        "attention", 2, 4, 2, most, 40, 8, least_rows=least, least_keys=2, layout="BSHD", mask="boolean",
        mask_shape=("batch", "1", "1", "keys"), strides=((), (), (1024, 512, 8), ()),
    )  # fmt: skip
    k = TensorMap("K", FLOAT16, (8, Size(1, (KEYS,)), 2, 2), (1, 16, 8, Size(16, (KEYS,))), (1, 1, 16, 8))
    launch = Launch(
        f"keys_{most}", (KEYS, ROWS if least else "Q", "Q", k, "V", "mask", "dense"), (4, 1, 1), (32, 1, 1), 0
    )
    return Export.of(Candidate(task, "", {}), Kernel("", (launch,), (), bytes([most])))


TABLE = [made_up(1, 2), made_up(3, 9)]


@pytest.fixture
def folder(tmp_path):
    write_exports(tmp_path / "export", "heron_case", TABLE, {})
    return tmp_path / "export"


@pytest.mark.parametrize("exports", [TABLE, [made_up(0, 1)]], ids=["both lengths", "keys alone"])
def test_it_is_read_back_and_its_example_is_valid(tmp_path, exports):
    write_exports(tmp_path, "heron_case", exports, {})
    assert read_exports(tmp_path) == [dataclasses.replace(x, problem=exports[-1].problem) for x in exports]
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 3
    if shutil.which("g++"):
        assert_example_is_valid_cpp(tmp_path)


@needs_gcc
def test_a_call_takes_its_lengths_from_q_and_k(folder, on_a_fake_driver):
    write_exports(folder / "decode", "heron_case", [made_up(0, 1)], {})
    done = on_a_fake_driver("fake_attention.py", folder, folder / "decode")
    expected = [
        "(range(1, 10), range(2, 41), range(0, 0), range(2, 41))",
        "K: float16[2, 2, keys, 8] with strides [16 * keys, 8, 16, 1]",
        *("keys_2: 2 keys", "True", "keys_9: 2 keys", "True", "keys_9: 40 keys", "True"),
        "Q has 10 queries, and this export is for queries from 1 to 9",
        "K has 41 keys, and this export is for keys from 2 to 40",
        "V must have shape [2, 2, 7, 8], not [2, 2, 8, 8]",
        "V must have strides [1024, 512, 8, 1], not [112, 56, 8, 1]",
        "mask must be bool, not uint8",
        *("keys_1: 33 keys", "True"),
    ]
    assert_prints(done, expected)


@needs_gcc
def test_the_header_encodes_its_maps_for_the_keys_of_each_call(folder):
    printed = output_of_c("fake_attention.c", folder)
    spans = " ".join(str(x.bytes) for x in TABLE[-1].tensors_at(5, 7))
    assert printed.splitlines() == ["map of 7 keys, 224 bytes a batch", "keys_9: 7 keys, 5 rows", spans]


@pytest.mark.gpu
def test_views_of_pytorch_and_the_example_program_give_the_right_answer(tmp_path):
    cache = 3 * 300 * 64, 300 * 64, 64
    task = task_of(
        "attention", 2, 6, 3, 40, 200, 64, gpu=find_gpu(0).hardware, least_rows=1, least_keys=1,
        mask="boolean", mask_shape=("batch", "1", "queries", "keys"), strides=((), cache, cache, ()),
        layout="BSHD",
    )  # fmt: skip
    pieces = [Task(task.problem.with_rows(*rows), task.hardware) for rows in ((1, 8), (9, 40))]
    families = [x.family for x in plans_for(task, "auto")]
    exports = [built(*random_candidates(x, families[n], 1)) for x, n in zip(pieces, (0, -1), strict=True)]
    write_exports(tmp_path, "case", exports, {})
    with_pytorch(HERE / "attention_on_gpu.py", tmp_path)
    if not shutil.which("nvcc"):
        return
    subprocess.run(["nvcc", "example.cu", "-o", "example"], cwd=tmp_path, check=True)
    call = Task(task.problem.at(33, 77), task.hardware)
    data, (*inputs, output) = make_test_data(call), call.tensors
    for x in inputs:
        x.view(memory := np.zeros(x.bytes, np.uint8))[...] = data.inputs[x.name]
        memory.tofile(tmp_path / x.name)
    done = run(["env", "ROWS=33", "KEYS=77", "./example", *data.inputs, "output"], tmp_path, gpu=True)
    assert "us a call" in done.stdout, done.stderr
    found = output.view(np.fromfile(tmp_path / "output", np.uint8)).astype(float)
    np.testing.assert_allclose(found, data.expected, data.relative, data.absolute)
