"""How near is the mma family's tuned GEMM to a kernel that does nothing but mma.sync?

That kernel does the GEMM's arithmetic, shared equally among the SMs, on random fragments that stay in
registers. So the GEMM's share of it pays for the loads, the stores and the last, partial wave.
"""

import argparse
import contextlib
import dataclasses
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from heron_tune import Result
from heron_tune.config import Case, Settings, Workload
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.measure.build.nvrtc import compile_cubin
from heron_tune.measure.gpu.bench import Bench, BenchOptions
from heron_tune.measure.gpu.driver import DeviceMemory
from heron_tune.measure.gpu.launch import LoadedKernel
from heron_tune.measure.gpu.probe import find_gpu
from heron_tune.measure.gpu.timing import Graph, Timing
from heron_tune.measure.gpu.vendor import cublaslt
from heron_tune.measure.gpu.vendor.race import lenient
from heron_tune.schedules.families.mma.intrinsics import mma_source
from heron_tune.schedules.hardware import WARP
from heron_tune.schedules.kernel import Kernel, Launch
from heron_tune.schedules.lowering.program import cuda_source
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.rules.common import require_instruction
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data, one_period
from heron_tune.support.files import replace_files
from heron_tune.trial import Candidate
from heron_tune.tuning.progress import Observer
from heron_tune.tuning.target import open_runner
from heron_tune.tuning.workload import tune_workload

from .cache import empty_cache

INSTRUCTION_FLOPS = 2 * 16 * 8 * 16
LOOP_INSTRUCTIONS = 128  # in one iteration, so that the branch costs next to nothing
FRAGMENT_WORDS = 32  # for a thread, at most

SOURCE = """
extern "C" __global__ void __launch_bounds__({threads}) ceiling(const uint32_t* fragments, float* totals) {{
  const int thread = blockIdx.x * {threads} + threadIdx.x;
  const uint32_t* next = fragments + threadIdx.x;
  uint32_t a[{rows}][4], b[{columns}][2];
  for (auto& fragment : a) for (auto& word : fragment) word = *next, next += {threads};
  for (auto& fragment : b) for (auto& word : fragment) word = *next, next += {threads};
  float sums[{rows} * {columns}][4] = {{}}, total = 0;
#pragma unroll 1
  for (int iteration = 0; iteration < {iterations}; ++iteration)
#pragma unroll
    for (int n = 0; n < {instructions}; ++n)
      mma_sync(sums[n % ({rows} * {columns})], a[n / {columns} % {rows}], b[n % {columns}]);
#pragma unroll
  for (int n = 0; n < {rows} * {columns}; ++n) total += sums[n][0] + sums[n][1] + sums[n][2] + sums[n][3];
  totals[thread] = total;
}}
"""


@dataclasses.dataclass(frozen=True)
class Ceiling:
    """Each SM has `warps`, and each of them `rows` x `columns` independent m16n8 accumulators."""

    task: Task
    warps: int
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"{self.warps} warps with {self.rows * self.columns} accumulators"

    @property
    def work(self) -> float:
        """Its arithmetic over the task's. It is not quite 1, as all warps make the same whole iterations."""
        return self._iterations * self._iteration_flops / self.task.flops

    @property
    def _iteration_flops(self) -> int:
        return self.task.hardware.sms * self.warps * LOOP_INSTRUCTIONS * INSTRUCTION_FLOPS

    @property
    def _iterations(self) -> int:
        return max(round(self.task.flops / self._iteration_flops), 1)

    def build(self) -> Kernel:
        hardware, threads = self.task.hardware, self.warps * WARP
        sizes = {"rows": self.rows, "columns": self.columns, "threads": threads}
        source = (
            cuda_source("heron_tune.schedules.lowering", "prelude")
            + mma_source(require_instruction(self.task, "mma", "mma"))
            + SOURCE.format(iterations=self._iterations, instructions=LOOP_INSTRUCTIONS, **sizes)
        )
        # A block takes all the shared memory, so that no SM gets two.
        launch = Launch(
            "ceiling",
            ("fragments", "totals"),
            (hardware.sms, 1, 1),
            (threads, 1, 1),
            hardware.shared_per_block,
        )
        workspaces = (("totals", 4 * hardware.sms * threads),)
        return Kernel(source, (launch,), workspaces, compile_cubin(source, hardware.arch))


def ceilings(task: Task) -> list[Ceiling]:
    """Sixteen warps have too few registers for the largest grid of accumulators."""
    grids = {4: [(2, 4), (4, 8)], 8: [(1, 4), (2, 4), (4, 4), (4, 8)], 16: [(1, 4), (2, 4), (4, 4)]}
    return [Ceiling(task, warps, *grid) for warps in grids for grid in grids[warps]]


class CeilingReplay:
    """As many launches as a kernel's replay makes on this bench."""

    def __init__(self, kernel: Kernel, bench: Bench) -> None:
        (launch,) = kernel.launches
        values = np.random.default_rng(0).standard_normal(2 * FRAGMENT_WORDS * launch.block[0])
        self._fragments, self._loaded = DeviceMemory(2 * values.size), LoadedKernel(kernel)
        self._fragments.write(values.astype(np.float16))
        calls = self._loaded.bind({"fragments": self._fragments.address}) * bench.race_calls

        def enqueue() -> None:
            for call in calls:
                call(bench.stream)

        self._graph = Graph(bench.stream, enqueue)

    def __call__(self) -> None:
        self._graph()


def tune(problem: Problem, arguments: argparse.Namespace) -> Result:
    settings = Settings(
        runner="gpu",
        family="mma",
        max_trials=10**6,
        time_budget=arguments.seconds,
        seed=arguments.seed,
        warm_start=False,
        vendor=False,
        out_name=tempfile.mkdtemp(prefix="logs-", dir=arguments.out),
    )
    with empty_cache(), contextlib.closing(open_runner(settings)) as runner:
        workload = Workload(settings, [Case(str(problem), problem)])
        (result,) = tune_workload(workload, runner, Observer(), time.monotonic())
    return result


def figures(timing: Timing, work: float = 1) -> dict[str, Any]:
    return {"us": timing.seconds * 1e6 / work, "spread": timing.spread, "clock_mhz": timing.clock_mhz}


def compare(task: Task, kernel: Kernel, seconds: float, report: Callable[[str, Any], None]) -> None:
    """The race in turns takes `seconds`, and so does each kernel under its own load."""
    data, shapes = make_test_data(one_period(task)), ceilings(task)
    with ThreadPoolExecutor() as threads:
        built = list(threads.map(Ceiling.build, shapes))
    bench, loaded = Bench(task, BenchOptions(), data), LoadedKernel(kernel)
    if failure := bench.measure(kernel).failure:
        raise RuntimeError(f"our kernel for {task.problem} is wrong: {failure.message}")

    replays = {shape: CeilingReplay(x, bench) for shape, x in zip(shapes, built, strict=True)}
    timings = bench.race(list(replays.values()), seconds / 2)
    heats = {shape: x.seconds * 1e6 / shape.work for shape, x in zip(shapes, timings, strict=True)}
    report("ceilings_us", {str(shape): us for shape, us in heats.items()})
    best = min(heats, key=heats.__getitem__)

    def shares(ours: Timing, ceiling: Timing) -> dict[str, Any]:
        share = ceiling.seconds / best.work / ours.seconds
        return {"heron_tune": figures(ours), "ceiling": figures(ceiling, best.work), "share": share}

    pair: list[Callable[[], None]] = [bench.graph(loaded, bench.race_calls), replays[best]]
    report("in_turns", shares(*bench.race(pair, seconds)))
    ours, ceiling = bench.sustain(pair, 2 * seconds)
    sustained = shares(ours, ceiling)
    if ours.clock_mhz and ceiling.clock_mhz:  # at the power limit, the GEMM's loads also cost it some clock
        sustained["share_in_clocks"] = sustained["share"] * ceiling.clock_mhz / ours.clock_mhz
    report("sustained", sustained)

    # cuBLASLt runs apart, because the power that it draws would lower the others' clock.
    cublaslt.load(0)
    bench = Bench(task, BenchOptions(), lenient(data))
    fastest = bench.fastest(cublaslt.replays(task, bench), seconds / 4)
    report("cublaslt_sustained", figures(bench.sustain([fastest], seconds)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=[4096] * 3, metavar=("M", "K", "N"))
    parser.add_argument("--seconds", type=float, default=15, help="time to tune")
    parser.add_argument(
        "--race-seconds", type=float, default=0.8, help="time for the race, and for each load"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/mma-ceiling"))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    task = Task(Problem("gemm", tuple(arguments.shape)), find_gpu(0).hardware)
    saved: dict[str, Any] = {"format": 1, "device": task.hardware.name, "problem": str(task.problem)}

    def report(name: str, value: Any) -> None:
        saved[name] = value
        replace_files({arguments.out / "mma-ceiling.json": json.dumps(saved, indent=1) + "\n"})
        print(f"{name}: {json.dumps(value)}", flush=True)

    result = tune(task.problem, arguments)
    report("tuned", {"seconds": result.seconds["total"], "trials": result.trials, "knobs": result.knobs})
    compare(task, build_kernel(Candidate(task, "mma", result.knobs)), arguments.race_seconds, report)


if __name__ == "__main__":
    main()
