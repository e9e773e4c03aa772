"""In the machine code, nothing touches the registers of a wgmma that is in flight."""

import pytest

from benchmarks.hazards import disassemble, hazards
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.schedules.families import plan_for
from heron_tune.trial import Candidate
from tests.helpers import config_with, gemm

# ptxas hoists the conversions of these scalar stores as far as it believes that it may.
TEMPTING = {"tile_i": 64, "tile_j": 64, "swap": 1, "ping_pong": 1, "panels": 1, "slots": 0, "stream_k": 0}


@pytest.mark.parametrize(
    ("k", "multicast", "weights"),
    [(1040, 2, None), (1088, 2, None), (64, 1, "int8")],
    ids=["peeled", "loop", "one step"],
)
def test_the_accumulator_is_read_only_after_its_last_wgmma(k, multicast, weights):
    plan = plan_for(gemm(4096, k, 4096, weight_dtype=weights), "hopper")
    config = config_with(plan, **TEMPTING, multicast=multicast, split=1)
    sass = disassemble(build_kernel(Candidate(plan.task, "hopper", config)).cubin)
    assert "HGMMA" in sass
    assert not hazards(sass)


@pytest.mark.parametrize(
    ("instruction", "pending", "is_hazard"),
    [
        ("FADD R0, R1, R27", 1, True),
        ("FADD R0, R1, R27", 0, False),
        ("FADD R0, R1, R28", 1, False),
        ("MOV R11, RZ", 1, True),
        ("MOV R0, R11", 1, False),
    ],
)
def test_a_hazard_is_followed_across_a_branch(instruction, pending, is_hazard):
    lines = [
        "HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0",
        "@P0 BRA `(.L_x_0)",
        "WARPGROUP.DEPBAR.LE gsb0, 0x0",
        ".L_x_0:",
        f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}",
        instruction,
        "EXIT",
    ]
    sass = "\n".join(x if x.endswith(":") else f"  /*0000*/  {x} ;" for x in [".text.kernel:", *lines])
    assert hazards(sass) == [instruction] * is_hazard
