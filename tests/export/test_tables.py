"""Exports of a range of M. The kernels are made up, so that what each launch must be given is known."""

import json
import shutil
import subprocess

import numpy as np
import pytest

import heron_tune
from heron_tune.export.manifest import Export, read_export, read_exports
from heron_tune.export.writer import built, write_export, write_exports
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.dtypes import FLOAT16, INT32
from heron_tune.schedules.families import plans_for
from heron_tune.schedules.kernel import ROWS, Kernel, Launch, Prepare, RowTiles, Size, TensorMap
from heron_tune.schedules.ops.problem import Tensor
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data
from tests.export.programs import (
    KEPT,
    assert_example_is_valid_cpp,
    assert_prints,
    needs_gcc,
    output_of_c,
)
from tests.helpers import random_candidates, run, task_of

LAUNCHES = [
    "rows_16: 2 blocks, M = 1",
    "rows_16: 3 blocks, M = 16",
    "rows_64: 4 blocks, M = 17",
    "rows_64: 7 blocks, M = 64",
    "rows_100: 4 blocks, M = 65",
    "rows_100: 4 blocks, M = 100",
]


def made_up(least, most, tile, blocks, packs):
    a, b = Tensor("A", (most, 16), FLOAT16, extents=(ROWS, "")), Tensor("B", (8, 16), FLOAT16)
    out, threads = Tensor("dense", (most, 8), FLOAT16, extents=(ROWS, "")), (32, 1, 1)
    rows_of_a = TensorMap("A", FLOAT16, (16, Size(1, (ROWS,))), (1, 16), (8, 16))
    arguments = ROWS, *(("A", "B_packed") if packs else (rows_of_a, "B")), "dense"
    launch = Launch(f"rows_{most}", arguments, (blocks, 1, 1), threads, 0, row_tiles=RowTiles(tile, 2))
    prepare = Prepare(Launch("pack_weights", ("B", "B_packed"), (1, 1, 1), threads, 0), "B_packed", 256)
    kernel = Kernel("", (launch,), (), bytes([most]), prepare if packs else None)
    return Export("a range", 90, 1, (a, b, out), kernel, ("B",), range(least, most + 1))


TABLE = [made_up(1, 16, 8, 3, True), made_up(17, 64, 16, 7, True), made_up(65, 100, 64, 4, False)]


@pytest.fixture
def folder(tmp_path):
    write_exports(tmp_path / "export", "heron_case", TABLE, {})
    return tmp_path / "export"


def test_a_table_is_read_back_and_a_later_one_leaves_none_of_its_files(folder):
    assert read_exports(folder) == TABLE
    assert json.loads((folder / "manifest.json").read_text())["format"] == 3
    (folder / "kernel-mine.cu").write_text("mine")
    write_exports(folder, "heron_case", TABLE[:1], {})
    kept = {"kernel-1-16.cu", "kernel-1-16.cubin", "kernel-mine.cu"}
    assert {x.name for x in folder.glob("kernel-*")} == kept


def test_a_damaged_kernel_of_a_table_is_named(folder):
    (folder / "kernel-17-64.cubin").write_bytes(b"x")
    with pytest.raises(heron_tune.InputError, match=r"kernel-17-64\.cubin is damaged"):
        heron_tune.load(folder)


@pytest.mark.parametrize("kept", sorted(KEPT.parent.glob("export_*")), ids=lambda x: x.name)
def test_a_kept_export_is_written_as_it_was(kept, tmp_path):
    text = (kept / "manifest.json").read_text()
    write_export(tmp_path, "heron_case", read_export(kept), json.loads(text)["origin"])
    assert (tmp_path / "manifest.json").read_text() == text


def test_an_unswizzled_tensor_map_needs_the_new_format(tmp_path):
    words = TensorMap("B", INT32, (128, 4, 2), (1, 128, 512), (1, 2, 128))
    kernel = Kernel("", (Launch("dense", (words, "dense"), (1, 1, 1), (32, 1, 1), 0),), (), b"x")
    tensors = Tensor("B", (2, 4, 128), INT32), Tensor("dense", (8, 8), FLOAT16)
    write_export(tmp_path, "case", export := Export("static", 90, 1, tensors, kernel), {})
    assert json.loads((tmp_path / "manifest.json").read_text())["format"] == 3
    assert read_export(tmp_path) == export
    assert "box[] = {128, 2, 1}" in (tmp_path / "kernel.h").read_text()


@needs_gcc
def test_a_call_runs_the_kernel_of_its_m(folder, on_a_fake_driver):
    done = on_a_fake_driver("fake_rows.py", folder)
    expected = [
        "launched pack_weights",  # once, for two kernels
        "(range(1, 101), <a range: (A: float16[M, 16]) -> float16[M, 8]>)",
        *(line for launch in LAUNCHES for line in (launch, "True")),
        "A has 0 rows, and this export is for M from 1 to 100",
        "A has 101 rows",
        "A must have shape [M, 16], not [5, 8]",
        "out must have shape [5, 8], not [6, 8]",
        "takes the inputs (A), and got 0",
        "A must be a tensor on a GPU",
        *("M = 2", "neighbours: True"),
        *("launched pack_weights", "M = 3", "unprepared: True"),
    ]
    assert_prints(done, expected)


@needs_gcc
def test_the_header_runs_the_kernel_of_its_m(folder):
    printed = output_of_c("fake_table.c", folder)
    mapped = ["map of 65 rows", LAUNCHES[4], "map of 100 rows", LAUNCHES[5]]
    assert printed.splitlines() == ["pack_weights", *LAUNCHES[:4], *mapped, "rows_16: 2 blocks, M = 2"]


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")
def test_the_example_of_a_table_is_valid_cpp(folder):
    assert_example_is_valid_cpp(folder)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
@pytest.mark.parametrize(
    ("op", "before", "options"),
    [
        ("gemm", (), {"epilogue": ("bias",), "layout": "NN", "freeze": True}),
        ("gemm", (), {"weight_dtype": "int4", "group_size": 128}),
        ("gemm", (), {"dtype": "fp8", "scales": "block"}),
        ("dual_gemm", (), {}),
        ("grouped_gemm", (4,), {}),
    ],
)
def test_the_example_program_of_a_range_gives_the_right_answer(tmp_path, op, before, options):
    whole = task_of(op, *before, 100, 256, 256, gpu=find_gpu(0).hardware, least_rows=1, **options)
    pieces = [Task(whole.problem.with_rows(*rows), whole.hardware) for rows in ((1, 16), (17, 100))]
    families = [x.family for x in plans_for(whole, "auto")]
    exports = [built(*random_candidates(x, families[n], 1)) for x, n in zip(pieces, (0, -1), strict=True)]
    write_exports(tmp_path, "case", exports, {})
    subprocess.run(["nvcc", "example.cu", "-o", "example"], cwd=tmp_path, check=True)
    for rows in (3, 37):
        data = make_test_data(Task(whole.problem.at_rows(rows), whole.hardware))
        for name, values in data.inputs.items():
            values.tofile(tmp_path / name)
        done = run(["env", f"ROWS={rows}", "./example", *data.inputs, "output"], tmp_path, gpu=True)
        assert "us a call" in done.stdout, done.stderr
        output = np.fromfile(tmp_path / "output", whole.problem.out_dtype.numpy).reshape(data.expected.shape)
        written = slice(data.inputs["offsets"][-1] if before else rows)
        np.testing.assert_allclose(
            output[written].astype(float), data.expected[written], data.relative, data.absolute
        )
