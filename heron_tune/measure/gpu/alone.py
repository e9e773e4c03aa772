"""Launch a kernel with nothing else around it, for a profiler or a sanitizer to watch."""

import pickle
import sys
from pathlib import Path

import numpy as np

from heron_tune.schedules.kernel import Kernel
from heron_tune.schedules.task import Task

from .driver import DeviceMemory, checked, cu, open_device
from .launch import LoadedKernel


def launch_alone(
    ordinal: int, task: Task, kernel: Kernel, calls: int = 1, rows: int = 0, keys: int = 0
) -> None:
    """Each tensor has an allocation of its own, so that a tool knows where it ends.

    Run-time lengths are `rows` and `keys`, or else the most that they may be.
    """
    open_device(ordinal)
    rows, keys = (
        most and (given or most) for given, most in zip((rows, keys), task.problem.most, strict=True)
    )
    task = Task(task.problem.at(rows, keys), task.hardware)
    tensors = {x.name: DeviceMemory(x.bytes, fill=0x30) for x in task.tensors}
    given = task.operator.structured_inputs(task.problem, np.random.default_rng(0))
    for x in (x for x in task.tensors if x.name in given):
        x.view(memory := np.zeros(x.bytes, np.uint8))[...] = given[x.name]
        tensors[x.name].write(memory)
    loaded = LoadedKernel(kernel)
    (addresses,) = loaded.prepared([{name: x.address for name, x in tensors.items()}], cu.CUstream(0))
    for launch in loaded.bind(addresses, rows, keys) * calls:
        launch(cu.CUstream(0))
    checked(cu.cuCtxSynchronize())


if __name__ == "__main__":  # the pickle is trusted, as the parent has just written it to a private file
    launch_alone(*pickle.loads(Path(sys.argv[1]).read_bytes()))
