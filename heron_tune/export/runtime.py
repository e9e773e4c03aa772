"""Load an export and launch it: the callable that `heron_tune.load` returns."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

from heron_tune.measure.gpu.driver import CudaError, DeviceMemory, checked, cu
from heron_tune.measure.gpu.launch import Call, LoadedKernel
from heron_tune.measure.gpu.probe import all_gpus, find_gpu
from heron_tune.schedules.errors import InputError, JobError
from heron_tune.schedules.kernel import KEYS, ROWS
from heron_tune.schedules.ops.problem import places_of_lengths

from . import phases
from .frameworks import AnyFramework, framework_of
from .manifest import ALIGNMENT, Export, layout_text, length_name, read_exports, shape_text
from .workspaces import ZeroedMemory, beside_any_capture, is_capturing, scratch_and_counters, timeline_of

MOST_BOUND = 4096  # sets of addresses whose launches are kept ready
MOST_LENGTHS = 4096  # run-time lengths whose calls are kept ready
NONE = None, 0  # no scratch, and no owner of it


class TunedKernel:
    """`kernel(*inputs, out=None)` puts one call on the current stream, and returns the output."""

    def __init__(
        self, export: Export, held: "HeldWeights | None" = None, rows: int = 0, keys: int = 0
    ) -> None:
        """With `held`, the calls take the inputs that are not weights. The rest are run-time lengths."""
        self._export, self._weights = phases.prepared(export) if held else export, held
        self._rows, self._keys = rows, keys
        self._held = held.addresses(export) if held else []  # they come before a call's own tensors
        self._tensors = self._export.tensors_at(rows, keys)[len(self._held) :]
        self._inputs = len(self._tensors) - 1
        self._frameworks: dict[type, AnyFramework] = {}
        self._residents: dict[int, Resident] = {}

    def __repr__(self) -> str:
        *inputs, output = (f"{x.name}: {layout_text(x)}" for x in self._tensors)
        return f"<{self._export.problem}: ({', '.join(inputs)}) -> {output.partition(': ')[2]}>"

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        if len(inputs) != self._inputs:
            raise self._wrong_count(inputs)
        kind = type(inputs[0])
        if not (framework := self._frameworks.get(kind)):
            framework = self._frameworks[kind] = framework_of(kind)(self._tensors)
        gpu, stream = framework.place(inputs[0])
        if not (here := self._residents.get(gpu)):
            here = self._residents[gpu] = self._resident(gpu)
        out = framework.new_output(inputs[0]) if out is None else out
        addresses = framework.addresses((*inputs, out), gpu, stream)
        _owner, scratch = framework.new_scratch(inputs[0], here.scratch.bytes) if here.scratch.bytes else NONE
        here.launch(self._held + addresses, stream, scratch, False, self._rows, self._keys)
        return out

    def prepare(self, *weights: Any) -> "TunedKernel":
        """The same kernel over the other inputs, with the weights packed once and for all."""
        return TunedKernel(self._export, self._hold(weights, [self._export]))

    def _hold(self, weights: Sequence[Any], exports: Sequence[Export]) -> "HeldWeights":
        export = self._export
        if self._weights:
            raise InputError("this kernel is already prepared; give other weights to the one that was loaded")
        if not export.weights:
            raise InputError(f"{export.problem} has no frozen weights to prepare; tune it with freeze")
        if len(weights) != len(export.weights):
            names = ", ".join(export.weights)
            raise InputError(f"{export.problem} prepares the weights ({names}), and got {len(weights)}")
        return HeldWeights(exports, weights)

    def _wrong_count(self, inputs: Sequence[Any]) -> InputError:
        names = ", ".join(x.name for x in self._tensors[:-1])
        return InputError(f"{self._export.problem} takes the inputs ({names}), and got {len(inputs)}")

    def _resident(self, gpu: int) -> "Resident":
        if self._weights and gpu != self._weights.gpu:
            name = self._tensors[0].name
            raise InputError(f"{name} must be on GPU {self._weights.gpu}, with the weights, not on GPU {gpu}")
        return resident(self._export, gpu)


class KernelTable(TunedKernel):
    """Kernels with run-time lengths. A call takes those from its inputs, and runs the kernel for its rows."""

    def __init__(self, exports: Sequence[Export], held: "HeldWeights | None" = None) -> None:
        super().__init__(exports[-1], held)
        self._exports = exports
        self._by_lengths: dict[tuple[int, int], TunedKernel] = {}
        self.rows, self.keys = range(exports[0].rows.start, exports[-1].rows.stop), exports[0].keys
        self._places = places_of_lengths(self._tensors)
        known = list(filter(None, self._places))
        self._look_at = *known[0], *known[-1]  # one place twice if there is one length, which saves a loop

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        first, down, second, across = self._look_at
        try:
            kernel = self._by_lengths[inputs[first].shape[down], inputs[second].shape[across]]
        except (AttributeError, LookupError, TypeError):
            kernel = self._kernel_for(inputs)
        return kernel(*inputs, out=out)

    def prepare(self, *weights: Any) -> "KernelTable":
        """The same kernels over the other inputs, with the weights packed once and for all."""
        return KernelTable(self._exports, self._hold(weights, self._exports))

    def _kernel_for(self, inputs: Sequence[Any]) -> TunedKernel:
        if len(inputs) != self._inputs:
            raise self._wrong_count(inputs)
        of_rows, of_keys = self._places
        rows, keys = (
            self._length(inputs, of_rows, ROWS, self.rows),
            self._length(inputs, of_keys, KEYS, self.keys),
        )
        if not (kernel := self._by_lengths.get(lengths := (rows or keys, keys or rows))):
            if len(self._by_lengths) >= MOST_LENGTHS:
                self._by_lengths.clear()
            export = next(x for x in self._exports if rows in x.rows or not rows)
            kernel = self._by_lengths[lengths] = TunedKernel(export, self._weights, rows, keys)
        return kernel

    def _length(
        self, inputs: Sequence[Any], place: tuple[int, int] | None, extent: str, allowed: range
    ) -> int:
        if not place:
            return 0
        given, wanted, axis = inputs[place[0]], self._tensors[place[0]], place[1]
        shape = list(framework_of(type(given))([wanted]).shape_of(given))
        if (
            len(shape) != len(wanted.shape)
            or (*shape[:axis], wanted.shape[axis], *shape[axis + 1 :]) != wanted.shape
        ):
            raise InputError(f"{wanted.name} must have shape {shape_text(wanted)}, not {shape}")
        if shape[axis] not in allowed:
            name = length_name(wanted, extent)
            raise InputError(
                f"{wanted.name} has {shape[axis]} {'rows' if name == 'M' else name}, and this export is for "
                f"{name} from {allowed[0]} to {allowed[-1]}; tune and export a wider range"
            )
        return shape[axis]


class HeldWeights:
    """It owns the packed copies of some kernels' weights, and keeps alive the weights that they read."""

    def __init__(self, exports: Sequence[Export], weights: Sequence[Any]) -> None:
        specs = exports[0].weight_tensors
        # The output comes last, so that a refusal calls each of the weights by its name.
        framework = framework_of(type(weights[0]))([*specs, exports[0].tensors[-1]])
        self.gpu, stream = framework.place(weights[0])
        wanted = zip(weights, specs, strict=True)
        known = {spec: (x, framework.address(x, spec, self.gpu, stream)) for x, spec in wanted}
        addresses = [address for _, address in known.values()]
        for copy, packing in phases.packings(exports).items():
            given = framework.new_scratch(weights[0], copy.bytes)
            known[copy] = resident(packing, self.gpu).run_once(addresses, stream, *given)
        self._held = {x: known[x] for export in exports for x in phases.held_tensors(export)}
        for export in exports:  # now, so that a first call need load nothing
            resident(phases.prepared(export), self.gpu)

    def addresses(self, export: Export) -> list[int]:
        return [self._held[x][1] for x in phases.held_tensors(export)]


def load_export(folder: Path) -> TunedKernel:
    exports = read_exports(folder)
    neediest = max(exports, key=lambda x: x.least_sms)
    obstacles = [neediest.obstacle(gpu.hardware) for gpu in all_gpus()]
    if all(obstacles):
        raise InputError(f"{folder}: {obstacles[0]}; tune and export it for that GPU")
    return KernelTable(exports) if exports[0].lengths else TunedKernel(exports[0])


@functools.cache
def resident(export: Export, gpu: int) -> "Resident":
    if obstacle := export.obstacle(find_gpu(gpu).hardware):
        raise InputError(f"{obstacle}; tune and export it for that GPU")
    try:
        return Resident(phases.unprepared(export), gpu)
    except CudaError as error:
        raise JobError(f"could not load the kernel of {export.problem} on GPU {gpu}: {error}") from None


@functools.cache
def _zeroed_memory(gpu: int) -> ZeroedMemory:
    return ZeroedMemory()


class Resident:
    """An export on one GPU. It stays until the process ends, since a CUDA graph may outlive its callable."""

    def __init__(self, export: Export, gpu: int) -> None:
        self._export = export
        self._context = checked(cu.cuDevicePrimaryCtxRetain(checked(cu.cuDeviceGet(gpu))))
        self._handle = int(self._context)
        self._lock = threading.Lock()  # another thread's launch must not come between two of one call
        self.scratch, self._counters = scratch_and_counters(export.kernel.workspaces)
        self._kept: dict[Hashable, int] = {}  # where each timeline's counters, or its own scratch, start
        self._bound: dict[Hashable, list[Call]] = {}
        with self._current(), beside_any_capture():
            self._kernel = LoadedKernel(dataclasses.replace(export.kernel, workspaces=()))
            self._memory = _zeroed_memory(gpu)  # now, before the caller's allocator has filled the card

    def launch(
        self,
        addresses: Sequence[int],
        stream: int,
        scratch: int = 0,
        vetted: bool = False,
        rows: int = 0,
        keys: int = 0,
    ) -> None:
        """`scratch` is the address of `self.scratch.bytes` that this call may use, if the caller has any.

        With `vetted`, the caller answers for the tensors' alignment and for their not overlapping.
        `rows` and `keys` are the run-time lengths.
        """
        try:
            with self._lock:
                if int(cu.cuCtxGetCurrent()[1] or 0) == self._handle:
                    return self._launch(addresses, stream, scratch, vetted, rows, keys)
                with self._current():
                    return self._launch(addresses, stream, scratch, vetted, rows, keys)
        except CudaError as error:
            raise JobError(f"could not launch the kernel of {self._export.problem}: {error}") from None

    def run_once(self, inputs: Sequence[int], stream: int, owner: Any, output: int) -> tuple[Any, int]:
        """Launch it and wait, so that any stream may read the output. Returns its owner and its address.

        If the caller has no memory for the output, and gives the address 0, some is allocated.
        """
        try:
            with self._current(), beside_any_capture():
                if is_capturing(stream):
                    raise InputError("prepare the weights before the capture of a CUDA graph begins")
                if not output:
                    owner = DeviceMemory(self._export.tensors[-1].bytes)
                    output = owner.address
                self.launch([*inputs, output], stream)
                checked(cu.cuStreamSynchronize(stream))
        except CudaError as error:
            raise JobError(f"could not prepare the weights of {self._export.problem}: {error}") from None
        return owner, output

    def _launch(
        self, addresses: Sequence[int], stream: int, scratch: int, vetted: bool, rows: int, keys: int
    ) -> None:
        if self.scratch.bytes and not scratch:
            scratch = self._kept_for(("scratch", timeline_of(stream)), self.scratch.bytes)
        counters = self._counters.bytes and self._kept_for(timeline_of(stream), self._counters.bytes)
        key = stream, scratch, counters, rows, keys, *addresses
        if not (calls := self._bound.get(key)):
            for extent, allowed in self._export.lengths.items():
                if (given := rows if extent == ROWS else keys) not in allowed:
                    name = length_name(self._export.tensors[-1], extent)
                    raise InputError(
                        f"this kernel is for {name} from {allowed[0]} to {allowed[-1]}, not {given}"
                    )
            if not vetted:
                self._vet(addresses, rows, keys)
            if len(self._bound) >= MOST_BOUND:
                self._bound.clear()
            tensors = {x.name: address for x, address in zip(self._export.tensors, addresses, strict=True)}
            bound = self._kernel.bind(
                tensors | self.scratch.at(scratch) | self._counters.at(counters), rows, keys
            )
            calls = self._bound[key] = [call.on(cu.CUstream(stream)) for call in bound]
        for call in calls:
            call.again()

    def _kept_for(self, user: Hashable, size: int) -> int:
        if user not in self._kept:
            self._kept[user] = self._memory.take(size)
        return self._kept[user]

    def _vet(self, addresses: Sequence[int], rows: int, keys: int) -> None:
        *inputs, (output, start) = pairs = list(
            zip(self._export.tensors_at(rows, keys), addresses, strict=True)
        )
        for tensor, address in pairs:
            if not address or address % ALIGNMENT:
                name = "out" if tensor is output else tensor.name
                raise InputError(f"{name} must be aligned to {ALIGNMENT} bytes, and starts at {address:#x}")
        for tensor, address in inputs:
            if address < start + output.bytes and start < address + tensor.bytes:
                raise InputError(f"out must not overlap {tensor.name}")

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        checked(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()
