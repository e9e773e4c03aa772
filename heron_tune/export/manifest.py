"""manifest.json: what an export computes, where it runs, and how it is launched."""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from heron_tune.schedules.dtypes import BOOL, UINT8, DType, dtype_named
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import KEYS, ROWS, Kernel, Launch, Prepare, RowTiles, Size, TensorMap, Window
from heron_tune.schedules.ops.problem import Tensor
from heron_tune.trial import Candidate

T = TypeVar("T")

FORMAT = 1
PREPARE_FORMAT = 2  # it has a prepare launch. All others stay in format 1, which every release reads.
TABLE_FORMAT = NEWEST_FORMAT = 3  # it has run-time lengths, strides, or a tensor map that is not swizzled
MANIFEST = "manifest.json"
LARGEST = 2**26  # the most bytes that are read of any file
ALIGNMENT = 16  # every tensor's address must be a multiple of this
_MASK_TYPES = {x.name: x for x in (BOOL, UINT8)}  # which no config names


@dataclass(frozen=True)
class Export:
    """One kernel. A folder holds one, or else those of a range of M."""

    problem: str
    capability: int
    least_sms: int
    tensors: tuple[Tensor, ...]  # the inputs, then the output
    kernel: Kernel
    weights: tuple[str, ...] = ()  # the names of the inputs that were frozen when it was tuned
    rows: range = range(0)  # the values of a run-time M that it serves; `tensors` are for the most
    keys: range = range(0)  # likewise, of attention's run-time keys

    @classmethod
    def of(cls, candidate: Candidate, kernel: Kernel) -> "Export":
        task = candidate.task
        # With stream-K, blocks wait for each other, so all must be resident at once.
        waits = any(value for name, value in candidate.config.items() if name.endswith(".stream_k"))
        tensors = tuple(dataclasses.replace(x, spread=Tensor.spread) for x in task.tensors)
        rows, keys = (x or range(0) for x in (task.problem.rows, task.problem.keys))
        problem, sms = str(task.problem), task.hardware.sms if waits else 1
        return cls(problem, task.hardware.capability, sms, tensors, kernel, task.frozen_weights, rows, keys)

    @property
    def stem(self) -> str:
        """The name of its cubin and of its source, without the suffix."""
        return _stem(self.rows)

    @property
    def lengths(self) -> dict[str, range]:
        """Those that are given at run time, by the names of their arguments."""
        return {name: x for name, x in ((ROWS, self.rows), (KEYS, self.keys)) if x}

    def tensors_at(self, rows: int, keys: int = 0) -> tuple[Tensor, ...]:
        return tuple(x.at(rows, keys) for x in self.tensors) if rows or keys else self.tensors

    @property
    def weight_tensors(self) -> list[Tensor]:
        return [x for x in self.tensors if x.name in self.weights]

    def obstacle(self, gpu: Hardware) -> str | None:
        """The reason why the kernel cannot run on `gpu`, or None if it can."""
        if gpu.capability != self.capability:
            return f"the kernel is for sm_{self.capability}, and the {gpu.name} is sm_{gpu.capability}"
        if gpu.sms < self.least_sms:
            return f"the kernel needs {self.least_sms} SMs, and the {gpu.name} has {gpu.sms}"
        return None


def length_name(tensor: Tensor, extent: str) -> str:
    """What users call one of the tensor's run-time lengths."""
    return extent if extent != ROWS else "M" if tensor.follows_rows else "queries"


def shape_text(tensor: Tensor) -> str:
    return _sizes_text(tensor, tensor.sizes)


def layout_text(tensor: Tensor) -> str:
    """Its type, its shape, and its strides unless it is dense."""
    strides = f" with strides {_sizes_text(tensor, tensor.strides)}" if tensor.strides else ""
    return f"{type_name(tensor.dtype)}{shape_text(tensor)}{strides}"


def type_name(dtype: DType) -> str:
    """As PyTorch and DLPack have it."""
    return dtype.name if dtype == BOOL else dtype.storage


def _sizes_text(tensor: Tensor, sizes: Sequence[int | Size]) -> str:
    def text(size: Size) -> str:
        names = [length_name(tensor, x) for x in size.extents]
        return " * ".join(names if size.factor == 1 else [str(size.factor), *names])

    return f"[{', '.join(text(x) if isinstance(x, Size) else str(x) for x in sizes)}]"


def manifest_text(exports: Sequence[Export], origin: dict[str, Any]) -> str:
    """`exports` are one static kernel, or those of a range. `origin` is for people: nothing reads it back."""
    last = exports[-1]
    *inputs, output = map(_tensor_fields, last.tensors)
    fields = {
        "format": _format_of(last),
        "problem": last.problem,
        "capability": last.capability,
        "least_sms": max(x.least_sms for x in exports),
        "inputs": inputs,
        "output": output,
    }
    if last.keys:
        fields["keys"] = [last.keys[0], last.keys[-1]]
    if last.rows:
        fields["kernels"] = [
            {
                "rows": [x.rows[0], x.rows[-1]],
                "least_sms": x.least_sms,
                **_kernel_fields(x),
                **_prepare_fields(x),
            }
            for x in exports
        ]
    else:
        fields |= _kernel_fields(last)
    fields["origin"] = origin
    if last.weights:
        fields["weights"] = last.weights
    if not last.rows:
        fields |= _prepare_fields(last)
    return json.dumps(fields | {"sha256": _digest(fields)}, indent=1) + "\n"


def read_export(folder: Path) -> Export:
    """Like `read_exports`, for a folder that holds one kernel."""
    first, *others = read_exports(folder)
    if others:
        raise InputError(f"{folder} holds the kernels of a range, and not one")
    return first


def read_exports(folder: Path) -> list[Export]:
    """Raises InputError, saying why, unless the files are as they were written."""
    if not (folder / MANIFEST).exists():
        inside = sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}"))
        hint = f"; load one of its folders: {', '.join(inside[:8])}" if inside else ""
        raise InputError(f"{folder} is not an export: it has no {MANIFEST}{hint}")
    text = _read(folder / MANIFEST)
    try:
        fields = json.loads(text)
        if fields["format"] > NEWEST_FORMAT:
            raise InputError(
                f"{folder} has format version {fields['format']!r:.20}, and this release reads up to "
                f"{NEWEST_FORMAT}; upgrade heron-tune"
            )
        if fields.pop("sha256") != _digest(fields):
            raise InputError(f"{folder / MANIFEST} is damaged: it fails its checksum. Export it again")
        return [_export(fields | own, folder) for own in fields.get("kernels") or [{}]]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{folder / MANIFEST} is damaged: it is no manifest. Export it again") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(LARGEST)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _digest(fields: dict[str, Any]) -> str:
    """Hash the parsed content, so that changed line ends or indentation do no harm."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def _stem(rows: range) -> str:
    return f"kernel-{rows[0]}-{rows[-1]}" if rows else "kernel"


def _format_of(export: Export) -> int:
    """The oldest that can hold it."""
    arguments = (x for launch in export.kernel.all_launches for x in launch.arguments)
    is_new = any(x.strides or x.dtype in _MASK_TYPES.values() for x in export.tensors)
    if export.lengths or is_new or any(isinstance(x, TensorMap) and not x.swizzle for x in arguments):
        return TABLE_FORMAT
    return PREPARE_FORMAT if export.kernel.prepare else FORMAT


def _tensor_fields(tensor: Tensor) -> dict[str, Any]:
    fields = {"name": tensor.name, "shape": tensor.shape, "dtype": tensor.dtype.name}
    return fields | {
        key: x for key, x in dataclasses.asdict(tensor).items() if key in ("extents", "strides") and x
    }


def _kernel_fields(export: Export) -> dict[str, Any]:
    return {
        "workspaces": dict(export.kernel.workspaces),
        "launches": [_launch_fields(x) for x in export.kernel.launches],
        "cubin_sha256": hashlib.sha256(export.kernel.cubin).hexdigest(),
    }


def _prepare_fields(export: Export) -> dict[str, Any]:
    prepare = export.kernel.prepare
    return {"prepare": vars(prepare) | {"launch": _launch_fields(prepare.launch)}} if prepare else {}


def _launch_fields(launch: Launch) -> dict[str, Any]:
    arguments = [
        _fields_of(x) | {"dtype": x.dtype.name} if isinstance(x, TensorMap) else x for x in launch.arguments
    ]
    return _fields_of(launch) | {"arguments": arguments}


def _fields_of(part: Launch | TensorMap) -> dict[str, Any]:
    """What follows a run-time M is written only where it is set, so that earlier releases read the rest."""
    fields = dataclasses.asdict(part)
    return {key: x for key, x in fields.items() if x or key not in ("row_tiles", "clips_box")}


def _export(fields: dict[str, Any], folder: Path) -> Export:
    rows, keys = (range(fields[x][0], fields[x][1] + 1) if x in fields else range(0) for x in (ROWS, KEYS))
    cubin = _read(path := folder / f"{_stem(rows)}.cubin")
    if hashlib.sha256(cubin).hexdigest() != fields["cubin_sha256"]:
        raise InputError(f"{path} is damaged, or is another export's. Export it again")
    tensors = tuple(_tensor(x, rows) for x in (*fields["inputs"], fields["output"]))
    launches, once = tuple(map(_launch, fields["launches"])), fields.get("prepare")
    prepare = _made(Prepare, once, launch=_launch(once["launch"])) if once else None
    kernel = Kernel("", launches, tuple(fields["workspaces"].items()), cubin, prepare)
    weights = tuple(fields.get("weights", ()))
    return Export(
        fields["problem"], fields["capability"], fields["least_sms"], tensors, kernel, weights, rows, keys
    )


def _tensor(given: dict[str, Any], rows: range) -> Tensor:
    """The manifest has the shape for the last kernel of a table, and this is for the kernel of `rows`."""
    pairs = itertools.zip_longest(given["shape"], given.get("extents", ()))
    shape = [rows[-1] if extent == ROWS else most for most, extent in pairs]
    dtype = _MASK_TYPES.get(given["dtype"]) or dtype_named(given["dtype"])
    return _made(Tensor, given, shape=shape, dtype=dtype, strides=_sizes(given.get("strides", ())))


def _sizes(given: Sequence[Any]) -> list[int | Size]:
    return [_made(Size, x) if isinstance(x, dict) else x for x in given]


def _launch(given: dict[str, Any]) -> Launch:
    tiles = RowTiles(**given["row_tiles"]) if "row_tiles" in given else None
    return _made(Launch, given, arguments=[*map(_argument, given["arguments"])], row_tiles=tiles)


def _argument(given: Any) -> str | TensorMap:
    if isinstance(given, str):
        return given
    window = given["window"] and _made(Window, given["window"])
    sizes = {key: _sizes(given[key]) for key in ("shape", "strides")}
    return _made(TensorMap, given, dtype=dtype_named(given["dtype"]), window=window, **sizes)


def _made(kind: Callable[..., T], fields: dict[str, Any], **changes: Any) -> T:
    return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in (fields | changes).items()})
