"""The files beside this one import PyTorch, so they run in a process of their own."""

import importlib
from pathlib import Path

import pytest

from tests.helpers import with_pytorch

FOLDER = Path(__file__).parent


def require_passing(*files):
    # A log handler would make torch.compile record a trace of itself, which takes a third of its time.
    report = with_pytorch("-m", "pytest", "-q", "--noconftest", "--tb=short", "-p", "no:logging", *files)
    assert " passed" in report


def test_on_the_cpu():
    require_passing(*sorted(FOLDER.glob("*_on_cpu.py")))


@pytest.mark.gpu
@pytest.mark.parametrize("file", sorted(FOLDER.glob("*_on_gpu.py")), ids=lambda x: x.stem)
def test_on_the_gpu(file):
    require_passing(file)


def test_without_pytorch_the_import_names_the_extra():
    with pytest.raises(ModuleNotFoundError, match=r"pip install '\.\[torch\]'"):
        importlib.import_module("heron_tune.torch")
