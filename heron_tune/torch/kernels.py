"""The library's kernels, ready to launch on PyTorch's tensors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from heron_tune.export.runtime import resident
from heron_tune.export.stock import stocked
from heron_tune.measure.gpu.probe import NoGpuError, find_gpu
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.ops.problem import Problem, places_of_lengths
from heron_tune.schedules.task import Task
from heron_tune.store.library import Library
from heron_tune.store.logs import Record
from heron_tune.trial import Candidate

# It takes the inputs and the output, and checks nothing: each must be aligned, and laid out as it expects.
# One that takes M at run time counts the output's rows, and raises InputError if they are out of its range.
# Attention takes its run-time lengths from Q and K, which must then be [B, H, S, D] views.
Kernel: TypeAlias = Callable[[Sequence[Any], Any], None]


@functools.cache
def hardware_of(device: Any) -> Hardware | None:
    try:
        return find_gpu(device.index).hardware if device.type == "cuda" else None
    except NoGpuError:  # one that PyTorch can use, and CUDA 13 cannot
        return None


def best_known(problem: Problem, hardware: Hardware, cache: str = "warm") -> Candidate | None:
    """A dependent launch is safe here: our kernels wait for the one before, and then read."""
    found = (Library().best(task, cache) for task in _either_launch(problem, hardware))
    return next((_on(hardware, x) for x in found if x), None)


def known_table(problem: Problem, hardware: Hardware, cache: str = "warm") -> list[Candidate]:
    """The kernels that together serve the whole of a range of M, or a static M. Empty if it needs tuning."""
    found = (Library().table(task, cache) for task in _either_launch(problem, hardware))
    return [_on(hardware, x) for x in next(filter(None, found), [])]


def _either_launch(problem: Problem, hardware: Hardware) -> list[Task]:
    return [Task(dataclasses.replace(problem, dependent_launch=x), hardware) for x in (True, False)]


def _on(hardware: Hardware, record: Record) -> Candidate:
    return dataclasses.replace(record.candidate, task=Task(record.problem, hardware))


def kernel_of(candidate: Candidate, device: Any) -> Kernel:
    """Raises InputError or JobError if the candidate cannot be built or loaded."""
    here = resident(export := stocked(candidate), device.index)
    result = export.tensors[-1]
    row = math.prod(result.shape[1:]) if result.follows_rows else 0  # elements
    of_queries, of_keys = (None, None) if row else places_of_lengths(export.tensors)
    launch, scratch_bytes, index = here.launch, here.scratch.bytes, device.index
    current_stream = torch._C._cuda_getCurrentRawStream

    def kernel(inputs: Sequence[Any], output: Any) -> None:
        addresses = [x.data_ptr() for x in inputs]
        addresses.append(output.data_ptr())
        scratch = output.new_empty(scratch_bytes, dtype=torch.uint8) if scratch_bytes else None
        rows = inputs[of_queries[0]].shape[of_queries[1]] if of_queries else row and output.numel() // row
        keys = inputs[of_keys[0]].shape[of_keys[1]] if of_keys else 0
        launch(
            addresses, current_stream(index), 0 if scratch is None else scratch.data_ptr(), True, rows, keys
        )

    return kernel


class RowDispatcher:
    """The library's kernels for one product, by its M.

        dispatcher = RowDispatcher(problem, x.device)
        if kernel := dispatcher.kernel_for(x.shape[0]):
            kernel([x, weight], out)

    `problem` is a gemm, dual_gemm or grouped_gemm, whose own M or range does not matter. The library is read
    once for each M, so make another dispatcher after tuning.
    """

    def __init__(self, problem: Problem, device: Any, cache: str = "warm") -> None:
        self._problem, self._device, self._cache = problem, device, cache
        self._by_rows: dict[int, Kernel | None] = {}
        self._loaded: dict[Problem, Kernel] = {}

    def kernel_for(self, rows: int) -> Kernel | None:
        """The kernel that was tuned for this very M, or else one whose range has it, or else None.

        After the first call for an M, it costs one look-up. Raises InputError or JobError if the kernel
        cannot be built or loaded.
        """
        try:
            return self._by_rows[rows]
        except KeyError:
            candidate = self.candidate_for(rows)
        if candidate and candidate.task.problem not in self._loaded:
            self._loaded[candidate.task.problem] = kernel_of(candidate, self._device)
        kernel = self._by_rows[rows] = self._loaded[candidate.task.problem] if candidate else None
        return kernel

    def candidate_for(self, rows: int) -> Candidate | None:
        """What `kernel_for` would load."""
        if rows < 1 or not (hardware := hardware_of(self._device)):
            return None
        ranged = (x for x in self._ranges if rows in (x.task.problem.rows or ()))
        return best_known(self._problem.at_rows(rows), hardware, self._cache) or next(ranged, None)

    @functools.cached_property
    def _ranges(self) -> list[Candidate]:
        hardware = hardware_of(self._device)
        assert hardware
        tasks = _either_launch(self._problem, hardware)
        return [_on(hardware, x) for task in tasks for x in Library().ranges(task, self._cache)]
