"""heron-tune: a constrained autotuner for tensor-core kernels.

The names in `__all__` are the public API. Everything else may change between releases.
"""

import importlib
from typing import TYPE_CHECKING

from heron_tune.schedules.errors import HeronTuneError, InputError, JobError
from heron_tune.support.version import __version__

if TYPE_CHECKING:
    from heron_tune.api import dataset, load, replay, tune, tune_compute
    from heron_tune.quantization import PackedWeights, pack_weights, quantize
    from heron_tune.result import Result

__all__ = [
    "HeronTuneError",
    "InputError",
    "JobError",
    "PackedWeights",
    "Result",
    "__version__",
    "dataset",
    "load",
    "pack_weights",
    "quantize",
    "replay",
    "tune",
    "tune_compute",
]


def __getattr__(name: str) -> object:
    """Import on first use: PyTorch is optional, and a command must handle Ctrl-C before NumPy loads."""
    if name == "torch":
        return importlib.import_module("heron_tune.torch")
    if name in ("PackedWeights", "pack_weights", "quantize"):
        return getattr(importlib.import_module("heron_tune.quantization"), name)
    if name in __all__:
        return getattr(importlib.import_module("heron_tune.api"), name)
    raise AttributeError(f"module 'heron_tune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
