import json
import shutil
import subprocess

import numpy as np
import pytest

import heron_tune
from heron_tune.cli.arguments import parse_arguments
from heron_tune.cli.export import run as run_export
from heron_tune.export.manifest import read_export
from heron_tune.export.writer import built, write_export
from heron_tune.measure.build.nvrtc import include_folder
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.testdata import make_test_data
from heron_tune.trial import Candidate
from tests.export.programs import (
    KEPT,
    STRICT,
    assert_prints,
    needs_gcc,
)
from tests.helpers import config_with, gemm, random_candidates, record_of, run, task_of

CONVOLUTION = task_of("c2d", 2, 8, 8, 8, 8, 3, 3, 1, 1, 1)


def export(log, out, *flags):
    return run_export(parse_arguments(["export", str(log), "--out", str(out), *flags]))


def log_of(folder, *records):
    folder.mkdir(parents=True)
    (folder / "records.txt").write_text("".join(x.to_line() for x in records))
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    slow, fast, wrong = random_candidates(CONVOLUTION, "hopper", 3)
    log = log_of(folder / "a b; #1", record_of(slow, 2e-5), record_of(fast, 1e-5), record_of(wrong, None))
    assert export(log, folder / "out") == 0
    return folder / "out", fast


def test_the_best_kernel_is_written_and_read_back(exported):
    folder, best = exported
    names = {"kernel.cu", "kernel.cubin", "kernel.h", "example.cu", "manifest.json"}
    assert {x.name for x in folder.iterdir()} == names
    origin = json.loads((folder / "manifest.json").read_text())["origin"]
    assert (origin["knobs"], origin["latency_ms"]) == (best.config, 0.01)
    found, made = read_export(folder), built(best)
    assert (found.tensors, found.kernel.launches) == (made.tensors, made.kernel.launches)
    assert (found.kernel.cubin, found.kernel.workspaces) == (made.kernel.cubin, made.kernel.workspaces)


@needs_gcc
def test_the_header_is_plain_c_under_a_name_made_from_the_cases(exported, tmp_path):
    (tmp_path / "user.c").write_text(
        '#include "kernel.h"\nint f(heron_a_b_1_t* k) { return heron_a_b_1_load(k); }'
    )
    flags = ["-std=c99", *STRICT, "-fsyntax-only", f"-I{exported[0]}"]
    assert run(["gcc", *flags, "user.c"], tmp_path).stderr == ""


def test_several_cases_get_a_folder_each_and_an_estimate_is_called_one(tmp_path, caplog):
    for name, size in (("one", 16), ("two", 32)):
        log_of(
            tmp_path / "logs" / name,
            record_of(*random_candidates(gemm(size, 16, 16), "simt", 1), 1e-6, "estimated"),
        )
    export(tmp_path / "logs", tmp_path / "out")
    assert read_export(tmp_path / "out/two").tensors[0].shape == (32, 16)
    assert json.loads((tmp_path / "out/two/manifest.json").read_text())["origin"]["latency_ms"] is None
    assert "never checked or timed" in caplog.text
    with pytest.raises(heron_tune.InputError, match="load one of its folders: one, two"):
        heron_tune.load(tmp_path / "out")


def test_a_users_file_is_not_replaced(exported, tmp_path):
    (tmp_path / "kernel.cu").write_text("mine")
    with pytest.raises(heron_tune.InputError, match="heron-tune did not write it"):
        write_export(tmp_path, "case", read_export(exported[0]), {})
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("kernel.cubin", lambda x: x[:-1], "kernel.cubin is damaged"),
        ("kernel.cubin", None, "cannot read"),
        ("manifest.json", None, "is not an export"),
        ("manifest.json", lambda x: x[:200], "it is no manifest"),
        ("manifest.json", lambda _: b"[]", "it is no manifest"),
        ("manifest.json", lambda x: x.replace(b"128", b"129"), "fails its checksum"),
        ("manifest.json", lambda x: x.replace(b'"format": 1', b'"format": 4'), "format version 4"),
    ],
)
def test_a_damaged_export_is_refused(tmp_path, file, damage, message):
    path = shutil.copytree(KEPT, tmp_path / "export") / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(heron_tune.InputError, match=message):
        heron_tune.load(path.parent)


@needs_gcc
def test_a_kept_export_launches_only_on_the_right_tensors(on_a_fake_driver):
    done = on_a_fake_driver("fake_calls.py", KEPT)
    expected = [
        "launched pack_kernel",
        "launched dense_kernel",
        "right: True",
        "takes the inputs (A, B), and got 1",
        "give out=",
        "A must be a tensor on a GPU, not a numpy.ndarray",
        "B must be on GPU 0, not on the host",
        "B must be on GPU 0, not on GPU 1",
        "B must be a dense DLPack tensor, not a list",
        "B must have shape [8, 8, 3, 3], not [2, 8, 8, 8]",
        "out must be float16, not float32",
        "A must be contiguous, with strides [512, 64, 8, 1], not [512, 64, 1, 8]",
        "A must be aligned to 16 bytes",
        "out must not overlap A",
        "loaded: []",
    ]
    assert_prints(done, expected)
    assert done.stdout.count(" on stream 0") == 2


@needs_gcc
def test_an_export_for_another_architecture_is_refused(on_a_fake_driver):
    done = on_a_fake_driver("fake_calls.py", KEPT, major=8)
    assert "the kernel is for sm_90, and the Fake is sm_80" in done.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
@pytest.mark.parametrize(
    ("op", "args", "family", "pins"),
    [
        ("c2d", (4, 28, 28, 64, 96, 3, 3, 1, 1, 1), "hopper", {"multicast": 2, "dependent_launch": 1}),
        ("gemm", (200, 1024, 136), "mma", {"split": 2}),
    ],
)
def test_the_example_program_gives_the_right_answer(tmp_path, op, args, family, pins):
    task = task_of(op, *args, gpu=find_gpu(0).hardware, epilogue=("bias",))
    if family == "hopper" and task.hardware.capability != 90:
        pytest.skip("it needs a Hopper GPU")
    write_export(
        tmp_path, "case", built(Candidate(task, family, config_with(plan_for(task, family), **pins))), {}
    )
    data = make_test_data(task)
    for name, values in data.inputs.items():
        values.tofile(tmp_path / name)
    subprocess.run(["nvcc", "example.cu", "-o", "example"], cwd=tmp_path, check=True)
    done = run(["./example", *data.inputs, "output"], tmp_path, gpu=True)
    assert "us a call" in done.stdout, done.stderr
    output = np.fromfile(tmp_path / "output", np.float16).reshape(data.expected.shape)
    np.testing.assert_allclose(output, data.expected, data.relative, data.absolute)


@needs_gcc
def test_two_kernels_of_one_name_cannot_hide_each_other_in_c(exported, tmp_path):
    write_export(tmp_path / "other", "heron_a_b_1", built(*random_candidates(gemm(8, 8, 8), "simt", 1)), {})
    (tmp_path / "user.c").write_text(f'#include "{exported[0]}/kernel.h"\n#include "other/kernel.h"\n')
    done = run(["gcc", "-fsyntax-only", "-isystem", include_folder(), "user.c"], tmp_path)
    assert "Another kernel named heron_a_b_1 is already included" in done.stderr
