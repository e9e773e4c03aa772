import os

from benchmarks.cache import empty_cache
from benchmarks.mma_ceiling import ceilings
from benchmarks.plot import table
from heron_tune.measure.build.nvrtc import compile_with_usage
from heron_tune.support.files import cache_folder
from tests.helpers import gemm


def test_a_ratio_is_against_the_fastest_peer_that_ran():
    times = {"heron_tune": {"us": 100}, "torch": {"us": 110}, "cublaslt": {"us": 95}, "triton": {"us": 90}}
    row = {"suite": "types", "problem": "gemm [8, 8, 8]", "cache": "warm", "tuned_for": "warm", "ratio": 1.1}
    assert "| 110.00 | 95.00 | 90.00 | 0.90 |" in table({"rows": [row | {"times": times}]})


def test_a_benchmark_starts_from_an_empty_cache_and_restores_the_users():
    before = cache_folder()
    with empty_cache():
        assert cache_folder() != before and not os.listdir(cache_folder())
    assert cache_folder() == before


def test_the_ceiling_does_the_arithmetic_of_the_gemm_in_registers():
    shapes = ceilings(gemm(4096, 4096, 4096))
    assert all(abs(shape.work - 1) < 0.01 for shape in shapes)
    largest = max(shapes, key=lambda x: x.warps * x.rows * x.columns)
    _, usage = compile_with_usage(largest.build().source, "sm_86")
    registers, *spills = usage["ceiling"]
    assert registers > 4 * largest.rows * largest.columns and not any(spills)
