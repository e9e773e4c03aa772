"""Load a built kernel and launch it."""

import ctypes
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

from heron_tune.schedules.kernel import Kernel, Launch, TensorMap

from .driver import DeviceMemory, checked, cu

_CARVE_OUT = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT


class Module:
    def __init__(self, cubin: bytes) -> None:
        self._handle = checked(cu.cuModuleLoadData(cubin))
        weakref.finalize(self, cu.cuModuleUnload, self._handle)

    def function(self, name: str) -> Any:
        return checked(cu.cuModuleGetFunction(self._handle, name.encode()))


class Call:
    """One launch with its arguments packed, ready to be put on a stream any number of times."""

    def __init__(self, function: Any, launch: Launch, arguments: Sequence[Any]) -> None:
        self._function = function
        self._arguments = arguments  # the pointers below are into these
        addresses = [x.getPtr() if isinstance(x, cu.CUtensorMap) else ctypes.addressof(x) for x in arguments]
        self._pointers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._start = ctypes.addressof(self._pointers)
        config = self._config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes = launch.shared_bytes
        attributes = _attributes(launch)
        config.attrs, config.numAttrs = attributes, len(attributes)

    def __call__(self, stream: Any) -> None:
        self.on(stream).again()

    def on(self, stream: Any) -> Self:
        self._config.hStream = stream
        return self

    def again(self) -> None:
        """On the same stream as before."""
        result = cu.cuLaunchKernelEx(self._config, self._function, self._start, 0)
        if result[0]:
            checked(result)


class LoadedKernel:
    def __init__(self, kernel: Kernel) -> None:
        self._module = Module(kernel.cubin)
        self._workspaces = {name: DeviceMemory(size, fill=0) for name, size in kernel.workspaces}
        self._kernel, self._packed_weights = kernel, list[DeviceMemory]()
        self._functions = {x.function: self._module.function(x.function) for x in kernel.all_launches}
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for launch in kernel.all_launches:
            function = self._functions[launch.function]
            checked(cu.cuFuncSetAttribute(function, limit, launch.shared_bytes))
            if kernel.follows_others:
                checked(cu.cuFuncSetAttribute(function, _CARVE_OUT, 100))

    def prepared(
        self, sets: Sequence[Mapping[str, int]], stream: Any, spread: int = 1
    ) -> Sequence[Mapping[str, int]]:
        """Sets of addresses, each with that of a packed copy of its weights if the kernel needs one.

        All sets must hold the same weights, for as long as this kernel lives. They take turns at
        enough copies to fill `spread` bytes.
        """
        if not (prepare := self._kernel.prepare):
            return sets
        copies = self._packed_weights
        while len(copies) < len(sets) and len(copies) * prepare.bytes < spread:
            copies.append(DeviceMemory(prepare.bytes, fill=0xFF))  # so that no earlier copy shows through
            self._call(prepare.launch, {**sets[0], prepare.packed: copies[-1].address})(stream)
            checked(cu.cuStreamSynchronize(stream))
        return [{**x, prepare.packed: copy.address} for x, copy in zip(sets, itertools.cycle(copies))]

    def bind(self, tensors: Mapping[str, int], rows: int = 0, keys: int = 0) -> list[Call]:
        """The launches of one call on the tensors at these addresses, with these run-time lengths."""
        addresses = {**tensors, **{name: memory.address for name, memory in self._workspaces.items()}}
        return [self._call(x.at(rows, keys) if rows or keys else x, addresses) for x in self._kernel.launches]

    def _call(self, launch: Launch, addresses: Mapping[str, int]) -> Call:
        def pack(argument: str | int | TensorMap) -> Any:
            if isinstance(argument, TensorMap):
                return _encode(argument, addresses[argument.tensor])
            return (
                ctypes.c_int32(argument)
                if isinstance(argument, int)
                else ctypes.c_uint64(addresses[argument])
            )

        return Call(self._functions[launch.function], launch, [pack(x) for x in launch.arguments])


def _attributes(launch: Launch) -> list[Any]:
    attributes, kinds = [], cu.CUlaunchAttributeID
    if launch.cluster > 1:
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
    if launch.dependent:
        attributes.append(overlap := cu.CUlaunchAttribute())
        overlap.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    return attributes


def _encode(spec: TensorMap, address: int) -> Any:
    enums = "DataType", "Interleave", "Swizzle", "L2promotion", "FloatOOBfill"
    kind, *manner = (
        getattr(getattr(cu, f"CUtensorMap{x}"), name) for x, name in zip(enums, spec.enumerators, strict=True)
    )
    shape, strides = ([cu.cuuint64_t(x) for x in sizes] for sizes in (spec.shape, spec.byte_strides))
    box, steps = ([cu.cuuint32_t(x) for x in sizes] for sizes in (spec.box_shape, spec.steps))
    tensor = kind, len(shape), address, shape, strides
    if spec.window:
        corners = list(spec.window.lower), list(spec.window.upper)
        return checked(cu.cuTensorMapEncodeIm2col(*tensor, *corners, *spec.box[::-1], steps, *manner))
    return checked(cu.cuTensorMapEncodeTiled(*tensor, box, steps, *manner))
