"""Tuned kernels in PyTorch. It needs the `torch` extra."""

import importlib.metadata
import importlib.util

if not importlib.util.find_spec("torch"):
    raise ModuleNotFoundError(
        "heron_tune.torch needs PyTorch: in heron-tune's folder, run `pip install '.[torch]'`", name="torch"
    )

import torch

from .backend import compile_graph, report
from .ops import conv2d, linear, matmul
from .optimizing import optimize, workload
from .quantized import QuantizedLinear
from .swapping import load_quantized, quantize, quantized_workload

__all__ = [
    "QuantizedLinear",
    "conv2d",
    "linear",
    "load_quantized",
    "matmul",
    "optimize",
    "quantize",
    "quantized_workload",
    "report",
    "workload",
]

# Once the package is installed, PyTorch finds the backend by its entry point, and refuses it a second time.
if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="heron_tune"):
    torch._dynamo.register_backend(compile_graph, "heron_tune")
