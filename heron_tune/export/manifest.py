"""manifest.json: what an export computes, where it runs, and how it is launched."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from heron_tune.schedules.dtypes import dtype_named
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import Hardware
from heron_tune.schedules.kernel import Kernel, Launch, Prepare, TensorMap, Window
from heron_tune.schedules.ops.problem import Tensor
from heron_tune.trial import Candidate

T = TypeVar("T")

FORMAT = 1
PREPARE_FORMAT = 2  # it has a prepare launch. All others stay in format 1, which every release reads.
MANIFEST, CUBIN = "manifest.json", "kernel.cubin"
LARGEST = 2**26  # the most bytes that are read of either file
ALIGNMENT = 16  # every tensor's address must be a multiple of this


@dataclass(frozen=True)
class Export:
    problem: str
    capability: int
    least_sms: int
    tensors: tuple[Tensor, ...]  # the inputs, then the output
    kernel: Kernel
    weights: tuple[str, ...] = ()  # the names of the inputs that were frozen when it was tuned

    @classmethod
    def of(cls, candidate: Candidate, kernel: Kernel) -> "Export":
        task = candidate.task
        # With stream-K, blocks wait for each other, so all must be resident at once.
        waits = any(value for name, value in candidate.config.items() if name.endswith(".stream_k"))
        tensors = tuple(Tensor(x.name, x.shape, x.dtype) for x in task.tensors)
        sms = task.hardware.sms if waits else 1
        return cls(str(task.problem), task.hardware.capability, sms, tensors, kernel, task.frozen_weights)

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


def manifest_text(export: Export, origin: dict[str, Any]) -> str:
    """`origin` is for people: nothing reads it back."""
    *inputs, output = ({"name": x.name, "shape": x.shape, "dtype": x.dtype.name} for x in export.tensors)
    fields = {
        "format": FORMAT,
        "problem": export.problem,
        "capability": export.capability,
        "least_sms": export.least_sms,
        "inputs": inputs,
        "output": output,
        "workspaces": dict(export.kernel.workspaces),
        "launches": [_launch_fields(x) for x in export.kernel.launches],
        "cubin_sha256": hashlib.sha256(export.kernel.cubin).hexdigest(),
        "origin": origin,
    }
    if export.weights:
        fields["weights"] = export.weights
    if prepare := export.kernel.prepare:
        fields |= {
            "format": PREPARE_FORMAT,
            "prepare": vars(prepare) | {"launch": _launch_fields(prepare.launch)},
        }
    return json.dumps(fields | {"sha256": _digest(fields)}, indent=1) + "\n"


def read_export(folder: Path) -> Export:
    """Raises InputError, saying why, unless the files are as they were written."""
    if not (folder / MANIFEST).exists():
        inside = sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}"))
        hint = f"; load one of its folders: {', '.join(inside[:8])}" if inside else ""
        raise InputError(f"{folder} is not an export: it has no {MANIFEST}{hint}")
    text, cubin = _read(folder / MANIFEST), _read(folder / CUBIN)
    try:
        fields = json.loads(text)
        if fields["format"] > PREPARE_FORMAT:
            raise InputError(
                f"{folder} has format version {fields['format']!r:.20}, and this release reads up to "
                f"{PREPARE_FORMAT}; upgrade heron-tune"
            )
        if fields.pop("sha256") != _digest(fields):
            raise InputError(f"{folder / MANIFEST} is damaged: it fails its checksum. Export it again")
        if hashlib.sha256(cubin).hexdigest() != fields["cubin_sha256"]:
            raise InputError(f"{folder / CUBIN} is damaged, or is another export's. Export it again")
        return _export(fields, cubin)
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


def _export(fields: dict[str, Any], cubin: bytes) -> Export:
    listed = *fields["inputs"], fields["output"]
    tensors = tuple(Tensor(x["name"], tuple(x["shape"]), dtype_named(x["dtype"])) for x in listed)
    launches, once = tuple(map(_launch, fields["launches"])), fields.get("prepare")
    prepare = _made(Prepare, once, launch=_launch(once["launch"])) if once else None
    kernel = Kernel("", launches, tuple(fields["workspaces"].items()), cubin, prepare)
    weights = tuple(fields.get("weights", ()))
    return Export(fields["problem"], fields["capability"], fields["least_sms"], tensors, kernel, weights)


def _launch(given: dict[str, Any]) -> Launch:
    return _made(Launch, given, arguments=[*map(_argument, given["arguments"])])


def _argument(given: Any) -> str | TensorMap:
    if isinstance(given, str):
        return given
    window = given["window"] and _made(Window, given["window"])
    return _made(TensorMap, given, dtype=dtype_named(given["dtype"]), window=window)


def _made(kind: Callable[..., T], fields: dict[str, Any], **changes: Any) -> T:
    return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in (fields | changes).items()})
