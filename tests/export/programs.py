"""Build and run the programs that call an export, and check what they print."""

import shutil
from pathlib import Path

import pytest

from heron_tune.measure.build.nvrtc import include_folder
from tests.helpers import ROOT, run

HERE, KEPT = Path(__file__).parent, ROOT / "tests/data/export_1"
STRICT = ["-Wall", "-Werror", "-I.", "-isystem", include_folder()]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="there is no C compiler")


def assert_prints(done, expected):
    """Each line of the output holds its part of `expected`. Launches are listed without their stream."""
    assert done.returncode == 0, done.stderr
    for wanted, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert wanted in line.replace(" on stream 0", "")


def output_of_c(program, folder):
    """The program includes the header in `folder`, and fakes the CUDA runtime."""
    assert run(["gcc", "-std=c99", *STRICT, HERE / program], folder).stderr == ""
    done = run(["./a.out"], folder)
    assert done.returncode == 0
    return done.stdout


def assert_example_is_valid_cpp(folder):
    assert run(["g++", "-x", "c++", *STRICT, "-fsyntax-only", "example.cu"], folder).stderr == ""
