"""manifest.json: what an export computes, where it runs, and how it is launched."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from heron_tune.schedules.dtypes import dtype_named
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import Kernel, Launch, Prepare, RowTiles, TensorMap, Window
from heron_tune.schedules.ops.problem import Tensor
from heron_tune.trial import Candidate

T = TypeVar("T")

FORMAT = 1
PREPARE_FORMAT = 2  # it has a prepare launch. All others stay in format 1, which every release reads.
TABLE_FORMAT = NEWEST_FORMAT = 3  # M is a range, or a tensor map is not swizzled
MANIFEST = "manifest.json"
LARGEST = 2**26  # the most bytes that are read of any file
ALIGNMENT = 16  # every tensor's address must be a multiple of this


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

    @classmethod
    def of(cls, candidate: Candidate, kernel: Kernel) -> "Export":
        task = candidate.task
        # With stream-K, blocks wait for each other, so all must be resident at once.
        waits = any(value for name, value in candidate.config.items() if name.endswith(".stream_k"))
        tensors = tuple(Tensor(x.name, x.shape, x.dtype) for x in task.tensors)
        if rows := task.problem.rows or range(0):
            tensors = tuple(
                Tensor(x.name, x.shape, x.dtype, follows_rows=x.follows_rows) for x in task.tensors
            )
        problem, sms = str(task.problem), task.hardware.sms if waits else 1
        return cls(problem, task.hardware.capability, sms, tensors, kernel, task.frozen_weights, rows)

    @property
    def stem(self) -> str:
        """The name of its cubin and of its source, without the suffix."""
        return _stem(self.rows)

    def tensors_at(self, rows: int) -> tuple[Tensor, ...]:
        return _at_rows(self.tensors, rows) if rows else self.tensors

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


def shape_text(tensor: Tensor) -> str:
    first, *others = map(str, tensor.shape or [""])
    return f"[{', '.join(['M' if tensor.follows_rows else first, *others])}]"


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


def _at_rows(tensors: Sequence[Tensor], rows: int) -> tuple[Tensor, ...]:
    return tuple(dataclasses.replace(x, shape=(rows, *x.shape[1:])) if x.follows_rows else x for x in tensors)


def _format_of(export: Export) -> int:
    """The oldest that can hold it."""
    arguments = (x for launch in export.kernel.all_launches for x in launch.arguments)
    if export.rows or any(isinstance(x, TensorMap) and not x.swizzle for x in arguments):
        return TABLE_FORMAT
    return PREPARE_FORMAT if export.kernel.prepare else FORMAT


def _tensor_fields(tensor: Tensor) -> dict[str, Any]:
    fields = {"name": tensor.name, "shape": tensor.shape, "dtype": tensor.dtype.name}
    return fields | {"follows_rows": True} if tensor.follows_rows else fields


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
    return {
        key: x for key, x in fields.items() if x is not None or key not in ("row_tiles", "rows_dimension")
    }


def _export(fields: dict[str, Any], folder: Path) -> Export:
    rows = range(fields["rows"][0], fields["rows"][1] + 1) if "rows" in fields else range(0)
    cubin = _read(path := folder / f"{_stem(rows)}.cubin")
    if hashlib.sha256(cubin).hexdigest() != fields["cubin_sha256"]:
        raise InputError(f"{path} is damaged, or is another export's. Export it again")
    tensors = tuple(
        _made(Tensor, x, dtype=dtype_named(x["dtype"])) for x in (*fields["inputs"], fields["output"])
    )
    launches, once = tuple(map(_launch, fields["launches"])), fields.get("prepare")
    prepare = _made(Prepare, once, launch=_launch(once["launch"])) if once else None
    kernel = Kernel("", launches, tuple(fields["workspaces"].items()), cubin, prepare)
    tensors, weights = _at_rows(tensors, rows[-1]) if rows else tensors, tuple(fields.get("weights", ()))
    return Export(
        fields["problem"], fields["capability"], fields["least_sms"], tensors, kernel, weights, rows
    )


def _launch(given: dict[str, Any]) -> Launch:
    tiles = RowTiles(**given["row_tiles"]) if "row_tiles" in given else None
    return _made(Launch, given, arguments=[*map(_argument, given["arguments"])], row_tiles=tiles)


def _argument(given: Any) -> str | TensorMap:
    if isinstance(given, str):
        return given
    window = given["window"] and _made(Window, given["window"])
    return _made(TensorMap, given, dtype=dtype_named(given["dtype"]), window=window)


def _made(kind: Callable[..., T], fields: dict[str, Any], **changes: Any) -> T:
    return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in (fields | changes).items()})
