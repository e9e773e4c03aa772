"""What the rules emit for a few points, as CUDA that can be read in tests/data/golden.

After a deliberate change, rewrite the files with `python -m tests.schedules.test_golden`, and read the diff.
"""

import re

import pytest

from heron_tune.schedules.families import plan_for
from tests.helpers import ROOT, gemm, task_of

WGMMA, MMA = "dense.wgmma.accumulator", "dense.mma.accumulator"
# Knobs that are not given take their defaults.
GOLDEN = {
    "hopper_persistent": (
        gemm(4096, 1024, 4096, epilogue=("bias", "relu")),
        "hopper",
        {"dense.tile_i": 128, "dense.tile_j": 256, "dense.persistent": 1, "B.shared.multicast": 2}
        | {f"{WGMMA}.consumers": 2, f"{WGMMA}.stages": 4, f"{WGMMA}.shared.slots": 2},
    ),
    "hopper_split_k_fp8": (
        gemm(16, 4096, 4096, "fp8"),
        "hopper",
        {"dense.tile_i": 16, "dense.tile_j": 64, "dense.partial.split": 2, f"{WGMMA}.swap": 1},
    ),
    "hopper_int4": (
        gemm(16, 4096, 4096, "bf16", weight_dtype="int4", group_size=128, least_rows=1),
        "hopper",
        {"dense.tile_i": 16, "dense.tile_j": 64, f"{WGMMA}.swap": 1, f"{WGMMA}.panels": 2}
        | {f"{WGMMA}.stages": 4},
    ),
    "mma_pipelined": (
        gemm(256, 256, 256, gpu="rtx3080"),
        "mma",
        {"dense.tile_i": 32, "dense.tile_j": 32, "dense.vectorize": 4, f"{MMA}.k1": 2, f"{MMA}.stages": 3}
        | {f"{x}.shared.{knob}": value for x in "AB" for knob, value in (("vectorize", 8), ("swizzle", 1))},
    ),
    "simt_gemv": (
        task_of("gemv", 512, 1024),
        "simt",
        {
            "dense.threads": 128,
            "dense.simt.accumulator.vectorize": 8,
            "dense.simt.accumulator.shared.lanes": 64,
        },
    ),
}


def path_of(name):
    return ROOT / "tests/data/golden" / f"{name}.cu"


def emitted(name):
    task, family, knobs = GOLDEN[name]
    source = plan_for(task, family).lower(knobs).kernel().source
    definition = source[source.rindex('extern "C" __global__') :]
    return re.sub(r"/\*.*?\*/", "", definition).rstrip() + "\n"


@pytest.mark.parametrize("name", GOLDEN)
def test_the_kernel_is_the_golden_one(name):
    assert emitted(name) == path_of(name).read_text()


def test_a_part_emits_again_when_it_is_called_again(monkeypatch):
    """A kernel with two loops, such as attention, depends on this."""
    from heron_tune.schedules.families.hopper.kernel import WarpSpecializedKernel

    task, family, knobs = GOLDEN["hopper_persistent"]
    once = plan_for(task, family).lower(knobs)
    load_all_steps = WarpSpecializedKernel._load_all_steps
    monkeypatch.setattr(
        WarpSpecializedKernel, "_load_all_steps", lambda *args: (load_all_steps(*args), load_all_steps(*args))
    )
    twice = plan_for(task, family).lower(knobs)
    assert [len(re.findall(r"tma_load<", x.kernel().source)) for x in (once, twice)] == [4, 8]
    assert twice.launches == once.launches  # the same shared memory and tensor maps


if __name__ == "__main__":
    for each in GOLDEN:
        path_of(each).write_text(emitted(each))
