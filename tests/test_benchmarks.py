import os

from benchmarks.cache import empty_cache
from benchmarks.plot import table
from heron_tune.support.files import cache_folder


def test_a_ratio_is_against_the_fastest_peer_that_ran():
    times = {"heron_tune": {"us": 100}, "torch": {"us": 110}, "cublaslt": {"us": 95}, "triton": {"us": 90}}
    row = {"suite": "types", "problem": "gemm [8, 8, 8]", "cache": "warm", "tuned_for": "warm", "ratio": 1.1}
    assert "| 110.00 | 95.00 | 90.00 | 0.90 |" in table({"rows": [row | {"times": times}]})


def test_a_benchmark_starts_from_an_empty_cache_and_restores_the_users():
    before = cache_folder()
    with empty_cache():
        assert cache_folder() != before and not os.listdir(cache_folder())
    assert cache_folder() == before
