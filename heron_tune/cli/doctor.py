"""The `doctor` command. Each check imports what it tests, so that a missing module is a finding."""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass

INSTALL = "run `pip install .` in a checkout, or `make install`"
PINNED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}  # a newer ffi crashes TVM
MODULES = (
    "numpy", "scipy", "ml_dtypes", "yaml", "msgspec", "rich", "ortools", "xgboost", "cuda.bindings",
    "llvmlite", "matplotlib", "pandas",
)  # fmt: skip


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # ok; warning, if tuning works without it; or error
    detail: str
    fix: str = ""


def run(arguments: argparse.Namespace) -> int:
    ordinal = arguments.device_id or "0"
    findings = [
        _examine("Python", _python, "use Python 3.11 to 3.13"),
        *(
            _examine(name, _pinned, f"pip install {name}=={wanted}", name, wanted)
            for name, wanted in PINNED.items()
        ),
        *(_examine(name, _module, INSTALL, name) for name in MODULES),
        _examine("compiler", _compiler, INSTALL),
        _examine("GPU", _gpu, "until there is one, times are estimated", ordinal, needed=False),
        _examine(
            "XGBoost on the GPU",
            _xgboost,
            "it trains on the CPU, which is as fast for small logs",
            ordinal,
            needed=False,
        ),
        _examine("dlboost", _dlboost, "only -p dlboost needs this", needed=False),
        _examine("cores", _cores, ""),
        _examine("build cache", _cache, "set HERON_TUNE_CACHE to a folder that you can write", needed=False),
    ]
    broken = any(finding.status == "error" for finding in findings)
    document: dict[str, object] = {"checks": [dataclasses.asdict(finding) for finding in findings]}
    if not arguments.json:
        for x in findings:
            print(f"{x.status:8}{x.name:20}{x.detail}")
            if x.fix:
                print(f"{'':28}-> {x.fix}")
    if arguments.speed and broken:
        print("Nothing is timed until the errors are fixed.", file=sys.stderr)
    elif arguments.speed:
        from .speed import report_speed  # only now, as it needs what has just been checked

        document["speed"] = report_speed(ordinal, arguments.json)
    if arguments.json:
        print(json.dumps(document))
    return int(broken)


def _examine(name: str, check: Callable[..., str], fix: str, *args: str, needed: bool = True) -> Finding:
    try:
        return Finding(name, "ok", check(*args))
    except Exception as error:  # whatever went wrong is the finding
        return Finding(
            name, "error" if needed else "warning", (str(error) or repr(error)).splitlines()[0], fix
        )


def _python() -> str:
    if sys.version_info[:2] not in ((3, 11), (3, 12), (3, 13)):
        raise RuntimeError(f"{platform.python_version()} is not supported")
    return platform.python_version()


def _pinned(name: str, wanted: str) -> str:
    if (found := importlib.metadata.version(name)) != wanted:
        raise RuntimeError(f"{found} is installed, but only {wanted} works")
    return found


def _module(name: str) -> str:
    return str(getattr(importlib.import_module(name), "__version__", "installed"))


def _compiler() -> str:
    from heron_tune.measure.build import nvrtc

    nvrtc.compile_cubin('#include <mma.h>\nextern "C" __global__ void f(half* x) { x[0] = x[1]; }', "sm_90a")
    return f"NVRTC {nvrtc.version()} compiles a test kernel"


def _gpu(ordinal: str) -> str:
    from heron_tune.config.values import index
    from heron_tune.measure.gpu.probe import find_gpu

    gpu = find_gpu(index(ordinal))
    name, capability, sms = gpu.hardware.model
    return f"{name}, sm_{capability}, {sms} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"


def _xgboost(ordinal: str) -> str:
    from heron_tune.cost_model.device import cuda_obstacle

    if obstacle := cuda_obstacle(int(ordinal)):
        raise RuntimeError(obstacle)
    return "trains there"


def _dlboost() -> str:
    from heron_tune.measure.check import fault_on_cpu
    from heron_tune.measure.cpu.probe import find_cpu
    from heron_tune.schedules.dtypes import INT8, INT32
    from heron_tune.schedules.families import plans_for
    from heron_tune.schedules.ops.problem import Problem
    from heron_tune.schedules.task import Task
    from heron_tune.trial import Candidate

    task = Task(Problem("gemm", (8, 64, 32), INT8, INT32, platform="dlboost"), cpu := find_cpu())
    if fault := fault_on_cpu(Candidate(task, plans_for(task, "auto")[0].family, {})):
        raise RuntimeError(f"a test kernel failed on the {cpu.name}: {fault}")
    if cpu.isa.has_vnni:
        return f"{cpu.name} runs a test kernel"
    return f"{cpu.name} runs a test kernel; it has no VNNI, so that is the portable one"


def _cores() -> str:
    from heron_tune.support.process import usable_cpus

    return f"{usable_cpus()} usable"


def _cache() -> str:
    from heron_tune.support.files import cache_folder

    folder = cache_folder().absolute()
    if not os.access(next(x for x in (folder, *folder.parents) if x.exists()), os.W_OK):
        raise RuntimeError(f"{folder} is read-only")
    return str(folder)
