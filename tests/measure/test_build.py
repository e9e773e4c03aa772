import contextlib
import dataclasses
import os
import platform
import resource
import sys

import pytest

from heron_tune.measure.build import nvrtc
from heron_tune.measure.build.cache import BuildCache
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.build.pool import Builders
from heron_tune.measure.check import build_and_check
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.hardware import preset
from heron_tune.support.process import usable_cpus
from tests.helpers import gemm, random_candidates, run

(CANDIDATE,) = random_candidates(gemm(64, 64, 64), "mma", 1)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_TUNE_CACHE", str(tmp_path / "cache"))
    return BuildCache()


@pytest.fixture
def compiled(monkeypatch):
    targets, compile_cubin = [], nvrtc.compile_cubin
    monkeypatch.setattr(
        nvrtc, "compile_cubin", lambda x, arch: targets.append(arch) or compile_cubin(x, arch)
    )
    return targets


def test_a_kernel_is_compiled_once_for_each_architecture(cache, compiled):
    assert build_kernel(CANDIDATE) == build_kernel(CANDIDATE)
    build_kernel(dataclasses.replace(CANDIDATE, task=gemm(64, 64, 64, gpu="a100")))
    assert compiled == ["sm_90a", "sm_80"]


def test_a_damaged_build_is_compiled_again(cache, compiled):
    kernel = build_kernel(CANDIDATE)
    (entry,) = cache.folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-10])
    assert build_kernel(CANDIDATE) == kernel
    assert len(compiled) == 2


def test_a_cache_that_cannot_be_written_costs_no_result(cache):
    cache.folder.parent.touch()
    assert build_kernel(CANDIDATE).cubin.startswith(b"\x7fELF")


def test_trimming_keeps_the_newest_builds(cache):
    cache.put("old", b"x" * 100)
    os.utime(next(cache.folder.iterdir()), (0, 0))
    cache.put("new", b"y" * 100)
    cache.trim(200)
    assert (cache.get("old"), cache.get("new")) == (None, b"y" * 100)


def test_headers_are_found_under_a_non_ascii_path_in_the_c_locale(tmp_path, monkeypatch):
    # Only the headers move, as Python 3.13 can import no extension module from such a path.
    (site := tmp_path / "\u5305 \u00e9").mkdir()
    for path in nvrtc.include_folder().parents[2].glob("nvidia*"):
        (site / path.name).symlink_to(path)
    monkeypatch.setenv("LC_ALL", "C")
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); from heron_tune.measure.build import nvrtc;"
        "print(sys.getfilesystemencoding(), str(nvrtc.include_folder()).isascii(),"
        "nvrtc.compile_cubin('#include <cuda_fp16.h>', 'sm_86')[1:4])"
    )
    done = run([sys.executable, "-X", "utf8=0", "-c", script, site], tmp_path)
    assert done.stdout == "ascii False b'ELF'\n", done.stderr


def test_another_librarys_older_nvrtc_is_named(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: "12.8")
    with pytest.raises(JobError, match=r"has loaded NVRTC 12\.8\. If that is PyTorch, install 2\.11"):
        nvrtc.compile_cubin("", "sm_86")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators have no such setting")
def test_a_worker_keeps_its_memory_between_builds_and_makes_the_same_cubin(cache):
    with contextlib.closing(Builders(timeout=60, most=1)) as builders:
        faults = []
        for _ in range(3):
            cache.trim(0)
            kernel = builders.build(CANDIDATE).result
            with builders.workers.borrow() as worker:
                faults.append(worker.call(10, resource.getrusage, resource.RUSAGE_SELF).ru_minflt)
    assert faults[2] - faults[1] < 300
    assert kernel.cubin == nvrtc.compile_cubin(kernel.source, CANDIDATE.task.hardware.arch)


def test_failures_in_the_pool_have_a_cause_and_a_message(cache):
    unheard_of = gemm(64, 64, 64, gpu=dataclasses.replace(preset("a100"), capability=85))
    with contextlib.closing(Builders(timeout=60, most=1)) as builders:
        failure = builders.build(dataclasses.replace(CANDIDATE, task=unheard_of)).result
        assert failure.cause == "build_error" and "gpu-architecture" in failure.message
        assert build_and_check(builders, CANDIDATE).failure is None
    with contextlib.closing(Builders(timeout=1e-3, most=1)) as builders:
        assert builders.build(CANDIDATE).result.cause == "build_timeout"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"jobs/cpu.max": "400000 100000", "jobs/mine/cpu.max": "800000 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_pools_are_sized_by_the_cpu_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name, text in {"membership": "0::/jobs/mine\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected
