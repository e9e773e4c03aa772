import subprocess
import sys

import pytest

from heron_tune.measure.build.nvrtc import include_folder
from tests.export.programs import HERE
from tests.helpers import run


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", f"-I{include_folder()}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["gcc", *flags, HERE / "fake_driver.c", "-o", library], check=True)
    return library


@pytest.fixture
def on_a_fake_driver(fake_driver, tmp_path, monkeypatch):
    """Runs one of the scripts beside this file on some exports, with a GPU of that major version."""

    def calls(script, *exports, major=9):
        with monkeypatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(fake_driver))
            patch.setenv("FAKE_MAJOR", str(major))
            return run([sys.executable, HERE / script, *exports], tmp_path)

    return calls
