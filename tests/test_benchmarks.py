import os
from collections import Counter

from benchmarks.cache import empty_cache
from benchmarks.mma_ceiling import ceilings
from benchmarks.peer_tables import sustained_table, table
from benchmarks.suites import SUITES, drawn_gemms
from heron_tune.measure.build.nvrtc import compile_with_usage
from heron_tune.support.files import cache_folder
from tests.helpers import gemm


def test_a_ratio_is_against_the_fastest_peer_that_ran():
    times = {"heron_tune": {"us": 100}, "torch": {"us": 110}, "cublaslt": {"us": 95}, "triton": {"us": 90}}
    row = {"suite": "types", "problem": "gemm [8, 8, 8]", "cache": "warm", "tuned_for": "warm", "ratio": 1.1}
    assert "| 110.00 | 95.00 | 90.00 | 0.90 |" in table({"rows": [row | {"times": times}]})


def test_a_kernel_under_its_own_load_is_compared_with_its_peer_under_theirs():
    ours, peer = ({"us": 1, "sustained_us": us, "sustained_clock_mhz": 1300} for us in (200, 210))
    row = {
        "problem": "gemm [8, 8, 8]",
        "cache": "warm",
        "times": {"heron_tune": ours, "torch": {}, "lt": peer},
    }
    assert sustained_table({"rows": [row]}).endswith("| 200.0 | 1,300 | 210.0 | 1,300 | 1.05 |")


def test_the_drawn_gemms_are_fixed_and_of_every_layout():
    *general, _, _, _, _, last = drawn_gemms()
    assert (general[0].args, last.args) == ((6912, 4288, 640), (64, 39680, 64))
    assert Counter(x.layout for x in general) == dict.fromkeys(("NT", "NN", "TN", "TT"), 10)
    assert [len(SUITES[x].problems) for x in ("aligned", "ragged")] == [32, 13]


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
