"""Collect a schedule's loops, resources and limits, without running it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from heron_tune.measure.build import nvrtc
from heron_tune.schedules.analytic import AnalyticModel, roofline_seconds
from heron_tune.schedules.analytic.phases import resident_blocks
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.families import family_named, plan_for
from heron_tune.schedules.geometry import Column, Geometry, evaluate
from heron_tune.schedules.hardware import Cpu, Hardware
from heron_tune.schedules.kernel import PACK, Kernel
from heron_tune.schedules.lowering.x86 import CpuProgram
from heron_tune.schedules.space import Knob, Space, Values
from heron_tune.schedules.task import Task
from heron_tune.trial import Candidate, Source

from .loop_nest import Line, cpu_loop_nest, gpu_loop_nest


@dataclass(frozen=True)
class StageValues:
    name: str
    knobs: dict[str, int]
    derived: dict[str, int]


@dataclass(frozen=True)
class Resources:
    """The resources that one launch uses."""

    function: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: int
    shared_bytes: int
    registers: int  # per thread; this and the spills are the compiler's figures
    spill_store_bytes: int
    spill_load_bytes: int


@dataclass(frozen=True)
class Occupancy:
    blocks_per_sm: int
    limited_by: list[str]
    share: float  # resident warps over the SM's maximum
    waves: float


@dataclass(frozen=True)
class Roofline:
    flops_per_byte: float  # if each tensor moves once
    ridge_flops_per_byte: float
    peak_tflops: float
    floor_ms: float
    tflops: float  # from the latency, or else from the estimate
    share: float


@dataclass(frozen=True)
class Explanation:
    name: str
    op: str
    args: tuple[int, ...]
    problem: str
    device: str
    cache: str
    source: Source
    latency_ms: float | None  # None unless this very point was measured
    estimate_ms: float
    family: str
    knobs: dict[str, int]
    loop_nest: list[Line]
    stages: list[StageValues]
    launches: list[Resources]
    occupancy: Occupancy | None  # None on a CPU
    phases: dict[str, float]
    roofline: Roofline
    demands_ms: dict[str, float]  # by the analytic model, the largest first
    bottleneck: str

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class CpuResources:
    isa: str
    vnni: bool
    threads: int
    vector_registers: int  # how many the tile needs
    vector_registers_offered: int
    workspace_bytes: dict[str, int]


@dataclass(frozen=True)
class CpuExplanation(Explanation):
    """A CPU kernel has no launches and no occupancy."""

    cpu: CpuResources


def explain(name: str, candidate: Candidate, cache: str, latency: float | None) -> tuple[Explanation, Kernel]:
    """The source of a CPU's kernel is its assembly."""
    task, family = candidate.task, family_named(candidate.family)
    plan, cold = plan_for(task, family.name), cache == "cold"
    program, values = plan.lower(candidate.config), plan.space.evaluate([plan.space.point(candidate.config)])
    geometry = evaluate(plan.geometry, values)
    estimate = max(float(family.model(plan, geometry, cold).seconds()[0]), roofline_seconds(task, cold))
    common: dict[str, Any] = {
        "name": name,
        "op": task.problem.op,
        "args": task.problem.args,
        "problem": str(task.problem),
        "device": task.hardware.name,
        "cache": cache,
        "source": "measured" if latency else "estimated",
        "latency_ms": latency and latency * 1e3,
        "estimate_ms": estimate * 1e3,
        "family": family.name,
        "knobs": dict(candidate.config),
        "stages": [_stage_values(plan.space, stage, values) for stage in plan.space.stages],
        "roofline": _roofline(task, latency or estimate, cold),
    }
    if isinstance(program, CpuProgram):
        cpu = task.hardware
        assert isinstance(cpu, Cpu)
        threads, registers, workspaces = (
            int(geometry.threads[0]),
            int(geometry.registers[0]),
            program.workspaces,
        )
        return CpuExplanation(
            **common,
            **_limits(family.model(plan, geometry, cold)),
            loop_nest=cpu_loop_nest(plan, program),
            launches=[],
            occupancy=None,
            cpu=CpuResources(
                cpu.isa_name, cpu.isa.has_vnni, threads, registers, cpu.isa.registers, dict(workspaces)
            ),
        ), Kernel(program.assembly(), (), workspaces)

    kernel, launches = _compiled(program.kernel(), task.hardware.arch)
    main = next(x for x in launches if not x.function.startswith(PACK))
    # The search has only an estimate of the registers.
    geometry = dataclasses.replace(geometry, registers=np.full(1, float(main.registers)))
    limits = _limits(family.model(plan, geometry, cold))
    occupancy = _occupancy(task.hardware, geometry, limits["phases"], math.prod(main.grid))
    nest = gpu_loop_nest(plan, program)
    return Explanation(**common, **limits, loop_nest=nest, launches=launches, occupancy=occupancy), kernel


def _limits(model: AnalyticModel) -> dict[str, Any]:
    demands = sorted(((float(seconds[0]), unit) for unit, seconds in model.demands().items()), reverse=True)
    return {
        "phases": {factor: float(column[0]) for factor, column in model.factors().items()},
        "demands_ms": {unit: seconds * 1e3 for seconds, unit in demands},
        "bottleneck": demands[0][1],
    }


def _occupancy(
    hardware: Hardware, geometry: Geometry[Column], phases: dict[str, float], grid: int
) -> Occupancy:
    blocks = int(phases["blocks_per_sm"])
    limits = [limit for limit, most in resident_blocks(hardware, geometry).items() if most[0] <= blocks]
    return Occupancy(blocks, limits, phases["p_occupancy"], grid / (blocks * hardware.sms))


def _roofline(task: Task, seconds: float, cold: bool) -> Roofline:
    peak, floor = task.peak_flops, roofline_seconds(task, cold)
    return Roofline(
        flops_per_byte=task.flops / task.bytes,
        ridge_flops_per_byte=peak / (task.hardware.bandwidth_gbs * 1e9),
        peak_tflops=peak / 1e12,
        floor_ms=floor * 1e3,
        tflops=task.flops / seconds / 1e12,
        share=floor / seconds,
    )


def _compiled(kernel: Kernel, arch: str) -> tuple[Kernel, list[Resources]]:
    try:
        cubin, usage = nvrtc.compile_with_usage(kernel.source, arch)
    except nvrtc.CompileError as error:
        raise JobError(f"the kernel does not compile for {arch}: {error}") from None
    launches = [
        Resources(x.function, x.grid, x.block, x.cluster, x.shared_bytes, *usage[x.function])
        for x in kernel.launches
    ]
    return dataclasses.replace(kernel, cubin=cubin), launches


def _stage_values(space: Space, stage: str, values: Values) -> StageValues:
    knobs: dict[str, int] = {}
    derived: dict[str, int] = {}
    for x in space.variables:
        if x.stage == stage:
            (knobs if isinstance(x, Knob) else derived)[x.name.removeprefix(f"{stage}.")] = int(values[x][0])
    return StageValues(stage, knobs, derived)
