"""What a call needs from its tensors' library: addresses, the current stream and a new output."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from heron_tune.schedules.errors import InputError
from heron_tune.schedules.ops.problem import Tensor

from .dlpack import View, gpu_of, view_of
from .manifest import type_name

NOT_DLPACK = AttributeError, BufferError, RuntimeError, TypeError, ValueError


class AnyFramework:
    """DLPack has no current stream and no allocator, so this uses the default stream and needs `out`."""

    def __init__(self, wanted: Sequence[Tensor]) -> None:
        self.wanted = wanted

    def place(self, first: Any) -> tuple[int, int]:
        """The GPU of the first input, and the stream to run on."""
        if not hasattr(first, "__dlpack_device__") or (gpu := gpu_of(first)) is None:
            raise InputError(f"{self.wanted[0].name} must be a tensor on a GPU, not {_described(first)}")
        return gpu, self._stream(gpu)

    def shape_of(self, first: Any) -> Sequence[int]:
        """The shape of the first input, of which DLPack alone may know."""
        stream = self.place(first)[1]
        try:
            return self._view(first, stream).shape
        except NOT_DLPACK as error:
            name, found = self.wanted[0].name, _described(first)
            raise InputError(f"{name} must be a dense DLPack tensor, not {found} ({error})") from None

    def new_output(self, first: Any) -> Any:
        raise InputError("give out=: only for PyTorch and CuPy can the kernel make its own output")

    def new_scratch(self, first: Any, size: int) -> tuple[Any, int]:
        """An object that owns `size` bytes for use on the current stream, and their address, or 0."""
        return None, 0

    def addresses(self, tensors: Sequence[Any], gpu: int, stream: int) -> list[int]:
        """Raises InputError unless the tensors are the wanted ones."""
        return [self.address(x, wanted, gpu, stream) for x, wanted in zip(tensors, self.wanted, strict=True)]

    def _stream(self, gpu: int) -> int:
        return 0

    def _view(self, tensor: Any, stream: int) -> View:
        return view_of(tensor, stream)

    def address(self, tensor: Any, wanted: Tensor, gpu: int, stream: int) -> int:
        def refuse(rule: str, found: object) -> NoReturn:
            raise InputError(
                f"{'out' if wanted is self.wanted[-1] else wanted.name} must {rule}, not {found}"
            )

        try:
            x = self._view(tensor, stream)
        except NOT_DLPACK as error:
            refuse("be a dense DLPack tensor", f"{_described(tensor)} ({error})")
        if x.gpu != gpu:
            refuse(f"be on GPU {gpu}", "on the host" if x.gpu is None else f"on GPU {x.gpu}")
        if x.dtype != type_name(wanted.dtype):
            refuse(f"be {type_name(wanted.dtype)}", x.dtype)
        if x.shape != wanted.shape:
            refuse(f"have shape {list(wanted.shape)}", list(x.shape))
        strides = list(x.strides or (math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))))
        if any(a != b and size > 1 for a, b, size in zip(strides, wanted.steps, x.shape, strict=True)):
            refuse(
                f"{'have' if wanted.strides else 'be contiguous, with'} strides {list(wanted.steps)}", strides
            )
        return x.address


class CuPy(AnyFramework):
    def new_output(self, first: Any) -> Any:
        cupy, x = sys.modules["cupy"], self.wanted[-1]
        with first.device:
            if not x.strides:
                return cupy.empty(x.shape, x.dtype.numpy)
            strides = tuple(step * x.dtype.size for step in x.steps)
            return cupy.ndarray(x.shape, x.dtype.numpy, cupy.cuda.alloc(x.bytes), strides)

    def new_scratch(self, first: Any, size: int) -> tuple[Any, int]:
        with first.device:
            memory = sys.modules["cupy"].cuda.alloc(size)
        return memory, memory.ptr

    def _stream(self, gpu: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)


class PyTorch(AnyFramework):
    """Reading a tensor's attributes directly takes a tenth of the time that DLPack takes."""

    def __init__(self, wanted: Sequence[Tensor]) -> None:
        super().__init__(wanted)
        self._torch = torch = sys.modules["torch"]
        self._types = [
            (getattr(torch, type_name(x.dtype)), torch.Size(x.shape), self._layout_test(x)) for x in wanted
        ]
        self._output_strides = wanted[-1].steps

    def _layout_test(self, wanted: Tensor) -> Callable[[Any], bool]:
        if not wanted.strides:
            return operator.methodcaller("is_contiguous")
        that_matter = operator.itemgetter(*(axis for axis, size in enumerate(wanted.shape) if size > 1))
        strides = that_matter(wanted.steps)
        return lambda x: that_matter(x.stride()) == strides

    def place(self, first: Any) -> tuple[int, int]:
        if not first.is_cuda:
            raise InputError(f"{self.wanted[0].name} must be a tensor on a GPU, not on {first.device}")
        gpu = first.get_device()
        return gpu, self._torch._C._cuda_getCurrentRawStream(gpu)

    def new_output(self, first: Any) -> Any:
        return first.new_empty_strided(self.wanted[-1].shape, self._output_strides, dtype=self._types[-1][0])

    def new_scratch(self, first: Any, size: int) -> tuple[Any, int]:
        memory = first.new_empty(size, dtype=self._torch.uint8)
        return memory, memory.data_ptr()

    def addresses(self, tensors: Sequence[Any], gpu: int, stream: int) -> list[int]:
        try:
            found = [
                x.data_ptr()
                for x, (dtype, shape, is_laid_out) in zip(tensors, self._types, strict=True)
                if x.dtype is dtype and x.shape == shape and is_laid_out(x) and x.get_device() == gpu
            ]
        except (AttributeError, RuntimeError):
            found = []
        return found if len(found) == len(tensors) else super().addresses(tensors, gpu, stream)

    def _view(self, tensor: Any, stream: int) -> View:
        if not isinstance(tensor, self._torch.Tensor):
            return view_of(tensor, stream)
        gpu, dtype = tensor.get_device() if tensor.is_cuda else None, str(tensor.dtype).removeprefix("torch.")
        return View(gpu, dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr())


def framework_of(kind: type) -> type[AnyFramework]:
    libraries = {base.__module__.partition(".")[0] for base in kind.__mro__}
    return PyTorch if "torch" in libraries else CuPy if "cupy" in libraries else AnyFramework


def _described(value: Any) -> str:
    return f"a {type(value).__module__.removeprefix('builtins')}.{type(value).__name__}".replace(" .", " ")
