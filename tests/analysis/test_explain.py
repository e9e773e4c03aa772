import dataclasses
import json
import math
import shutil

import numpy as np
import pytest

from heron_tune import JobError
from heron_tune.analysis.explain import counters
from heron_tune.analysis.explain.facts import explain
from heron_tune.analysis.explain.loop_nest import gpu_loop_nest
from heron_tune.measure.estimate import estimates
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.families.mma import MmaModel
from heron_tune.trial import Candidate
from tests.forked import Command
from tests.helpers import (
    FAMILIES,
    HERON_TUNE,
    config_with,
    gemm,
    random_candidates,
    random_configs,
    record_of,
    run,
)

TASK = gemm(1024, 1024, 1024)


def executions(lines, stage):
    """How often the stage's lines run in all, reading the nest as it is printed."""
    extents, total = [], 0
    for line in lines:
        extents[line.depth :] = [int(line.text.split()[3].strip(":,")) if line.text.startswith("for") else 1]
        if line.stage == stage and "clear" not in line.text:
            total += math.prod(extents) * line.times
    return total


def test_a_persistent_block_is_shown_to_fill_its_pipeline_once():
    plan = plan_for(gemm(1024, 256, 1024), "mma")
    program = plan.lower(config_with(plan, tile_i=32, tile_j=32, persistent=1, stages=3))
    texts = [line.text for line in gpu_loop_nest(plan, program)]
    assert texts[texts.index("for early in 2, unrolled:") - 1] == "if wave == 0:"


def test_no_estimate_passes_the_roofline(monkeypatch):
    streaming = gemm(16, 16384, 65536, gpu="h100")
    candidates, floor = random_candidates(streaming, "mma", 1000), roofline_seconds(streaming, cold=False)
    monkeypatch.setattr(MmaModel, "costs", dataclasses.replace(MmaModel.costs, dram_share=2, l2_bytes=99))
    assert min(estimates(candidates, cold=False)) == floor
    best = candidates[np.argmin(estimates(candidates, cold=False))]
    assert explain("streaming", best, "warm", None)[0].roofline.share == 1


def test_the_printed_extents_multiply_out_to_the_whole_product():
    plan = plan_for(TASK, "wmma")
    for config in random_configs(plan, 6):
        if 1024 % config["dense.tile_i"] == 0 == 1024 % config["dense.tile_j"]:
            lines = gpu_loop_nest(plan, plan.lower(config))
            assert executions(lines, "dense.wmma.accumulator") == 32 * 1024**3 // 4096
    config = config_with(plan, tile_i=64, tile_j=128, stages=1, vectorize=4, warps_i=2, warps_j=2)
    lines = gpu_loop_nest(plan, plan.lower(config))
    assert executions(lines, "dense.wmma.accumulator") == 32 * 1024**3 // 4096
    assert executions(lines, "dense") == 1024**2 // 4


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("task", [TASK, gemm(2003, 520, 3001, layout="NT", epilogue=("bias", "gelu"))])
def test_every_stage_has_its_place(family, task):
    plan = plan_for(task, family)
    for config in random_configs(plan, 5):
        idle = {"dense.partial"} if config.get("dense.partial.split", 1) == 1 else set()
        idle |= {x for x in plan.space.stages if config.get(f"{x}.slots") == 0}
        placed = {line.stage for line in gpu_loop_nest(plan, plan.lower(config))} - {""}
        assert set(plan.space.stages) - idle <= placed <= set(plan.space.stages)


def test_resources_come_from_the_compiler_and_the_launch():
    plan = plan_for(gemm(1024, 1024, 1024, gpu="rtx3080"), "mma")
    tiling = {"tile_i": 128, "tile_j": 128, "warps_i": 2, "warps_j": 2, "split": 2}
    config = config_with(plan, **tiling, stages=3, k1=2, k2=1, bypass_l1=1, swizzle=1)
    x, kernel = explain("case", Candidate(plan.task, "mma", config), "warm", 50e-6)
    main, reduction = x.launches
    assert (main.grid, main.block) == ((64, 2, 1), (32, 4, 1))
    assert 128 < main.registers <= 255 and 0 < reduction.registers < 64
    assert x.occupancy.waves == pytest.approx(128 / 68 / x.occupancy.blocks_per_sm)
    assert x.roofline.tflops == pytest.approx(2 * 1024**3 / 50e-6 / 1e12)
    assert x.bottleneck == "tensor cores" and kernel.cubin


def test_a_logged_time_is_shown_only_for_the_point_that_was_timed(tmp_path):
    plan = plan_for(TASK, "wmma")
    slow, fast = (Candidate(TASK, "wmma", config_with(plan, unroll=1, stages=x)) for x in (1, 2))
    (tmp_path / "log").write_text(record_of(slow, 2e-5).to_line() + record_of(fast, 1e-5).to_line())

    def explained(*flags):
        return json.loads(Command(tmp_path, ["explain", "log", "--json", *flags]).wait().stdout)["cases"][0]

    assert (x := explained("--record", 1))["knobs"] == slow.config and x["latency_ms"] == pytest.approx(0.02)
    x = explained("--set", "unroll=4", "--source")
    assert (x["knobs"], x["latency_ms"]) == (fast.config | {"dense.unroll": 4}, None)
    assert "__global__" in x["cuda_source"]
    text = Command(tmp_path, "explain log").wait().stdout
    assert "10.00 us measured" in text and "Likely bottleneck" in text


@pytest.fixture
def profile_with(tmp_path, monkeypatch):
    plan = plan_for(TASK, "wmma")
    kernel = plan.lower(random_configs(plan, 1)[0]).kernel()

    def profile_with(output, status=0):
        (ncu := tmp_path / "ncu").write_text(f"#!/bin/sh\ncat <<'END'\n{output}\nEND\nexit {status}\n")
        ncu.chmod(0o755)
        monkeypatch.setattr(counters, "find_ncu", lambda: str(ncu))
        return counters.read_counters(TASK, kernel, 0, cold=False)

    return profile_with


def test_counters_are_read_and_a_refusal_is_passed_on(profile_with):
    rows = '"k","gpu__time_duration.sum","12,480"\n"k","lts__t_sector_hit_rate.pct","n/a"'
    output = f'==PROF== Connected\n"Kernel Name","Metric Name","Metric Value"\n{rows}'
    assert profile_with(output) == {"k": {"duration under the profiler, ns": 12480}}
    with pytest.raises(JobError, match="ERR_NVGPUCTRPERM"):
        profile_with("==ERROR== ERR_NVGPUCTRPERM - no permission\n==PROF== Disconnected", status=1)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_the_profiler_sees_the_tensor_cores_work(tmp_path):
    done = run([*HERON_TUNE, "explain", "-c", "gemm", "-eid", 0, "--profile", "--json"], tmp_path, gpu=True)
    assert json.loads(done.stdout)["cases"][0]["counters"]["dense_kernel"]["tensor cores busy, %"] > 1
