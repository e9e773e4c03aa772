"""A task's tensors on the GPU, and the check of a kernel's output against the reference."""

import ctypes
import functools
import math
from importlib import resources
from typing import Any

import numpy as np

from heron_tune.measure.build.nvrtc import compile_cubin
from heron_tune.schedules.dtypes import Array
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import Launch
from heron_tune.schedules.ops.problem import Shape, Tensor
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import TestData, one_period, other_lengths

from .driver import DeviceMemory, checked, cu
from .launch import Call, Module

GUARD = 2**18  # bytes of poison around every tensor
POISON = 0xFF  # NaN in every floating-point type


@functools.cache
def _tools(arch: str) -> Module:
    return Module(compile_cubin((resources.files(__package__) / "tools.cu").read_text("utf-8"), arch))


def tool(hardware: Hardware, name: str, *arguments: int | float) -> Call:
    """A call to one of the kernels in tools.cu."""
    packed = [ctypes.c_double(x) if isinstance(x, float) else ctypes.c_uint64(x) for x in arguments]
    launch = Launch(name, (), (8 * hardware.sms, 1, 1), (256, 1, 1), 0)
    return Call(_tools(hardware.arch).function(name), launch, packed)


def _layout(task: Task) -> tuple[dict[str, int], int]:
    offsets, end = {}, GUARD
    for tensor in task.tensors:
        offsets[tensor.name] = end
        end += tensor.bytes + -tensor.bytes % 1024 + GUARD
    return offsets, end


def set_bytes(task: Task) -> int:
    return _layout(task)[1]


def shorter_calls(task: Task) -> dict[tuple[int, int], Task]:
    """By their run-time lengths, the calls that are checked on tensors of their own.

    A call with fewer rows needs none where they are the first axis, as it can use the start of the longest's.
    """
    lengths = [] if task.tensors[-1].follows_rows else other_lengths(task)
    return {x: Task(task.problem.at(*x), task.hardware) for x in lengths}


def reference_bytes(task: Task) -> int:
    return 8 * math.prod(one_period(task).tensors[-1].shape)


def _uploaded(values: Array) -> DeviceMemory:
    memory = DeviceMemory(values.nbytes)
    memory.write(np.ascontiguousarray(values))
    return memory


def _axes(tensor: Tensor, period: Shape) -> DeviceMemory:
    """The table that `place_of` of tools.cu reads. It is empty for a dense tensor that does not repeat."""
    is_plain = tensor.shape == period and not tensor.strides
    axes = [] if is_plain else list(zip(tensor.shape, period, tensor.steps, strict=True))[::-1]
    return _uploaded(np.array([len(axes), *(size for axis in axes for size in axis)], np.uint64))


def _fill(hardware: Hardware, address: int, tensor: Tensor, period: Array) -> None:
    """Repeat `period` over the tensor at `address`, and leave its gaps as they are."""
    source, axes = _uploaded(period), _axes(tensor, period.shape)
    repeat = tool(
        hardware, "repeat", address, source.address, axes.address, math.prod(tensor.shape), period.itemsize
    )
    repeat(cu.CUstream(0))  # the stream that the uploads are on
    checked(cu.cuCtxSynchronize())


class TensorSets:
    """`count` copies of the same random inputs, each with an output of its own.

    `data` is for the task, or for one period of it.
    """

    def __init__(self, task: Task, data: TestData, count: int) -> None:
        offsets, size = _layout(task)
        self._memory = DeviceMemory(size * count, fill=POISON)
        self._output = output = task.tensors[-1]
        self._expected, self._axes = _uploaded(data.expected), _axes(output, data.expected.shape)
        self._faults = DeviceMemory(16)
        starts = [self._memory.address + index * size for index in range(count)]
        self.addresses = [{name: start + at for name, at in offsets.items()} for start in starts]

        for tensor in task.tensors[:-1]:
            values = data.inputs[tensor.name]
            if values.shape == tensor.shape and not tensor.strides:
                self._memory.write(np.ascontiguousarray(values), offsets[tensor.name])
            else:
                _fill(task.hardware, self.addresses[0][tensor.name], tensor, values)
        for start in starts[1:]:
            checked(cu.cuMemcpyDtoD(start, starts[0], size))
        checked(cu.cuCtxSynchronize())

        self._hardware, self._tolerance = task.hardware, (float(data.absolute), float(data.relative))

    def poison_output(self, stream: Any) -> None:
        """Fill the first set's output with NaN, so that an earlier result cannot pass for a new one."""
        address = self.addresses[0][self._output.name]
        checked(cu.cuMemsetD8Async(address, POISON, self._output.bytes, stream))

    def fault(self, stream: Any, rows: int = 0) -> str | None:
        """What is wrong with the first set's output, if anything. It may end after a run-time M's `rows`."""
        output = self._output.at(rows) if rows else self._output
        count, span = math.prod(output.shape), output.bytes // output.dtype.size
        compare = tool(
            self._hardware, f"compare_{output.dtype.storage}", self.addresses[0][output.name],
            self._expected.address, self._axes.address, count, span, GUARD, *self._tolerance,
            self._faults.address,
        )  # fmt: skip
        checked(cu.cuMemsetD8Async(self._faults.address, 0, self._faults.size, stream))
        compare(stream)
        checked(cu.cuStreamSynchronize(stream))
        wrong, stray = self._faults.read(np.uint64)
        faults = []
        if wrong:
            faults.append(f"{wrong} of {count} outputs are wrong")
        if stray:
            faults.append(f"{stray} bytes outside the output changed")
        return "; ".join(faults) or None
