"""GemLite's Triton kernels as peers for int4 weights. Importing it needs a GPU."""

import ast
import functools
from pathlib import Path
from typing import Any

import torch

from heron_tune.measure.gpu.vendor.pytorch import Peer, Tensors, once
from heron_tune.quantization.pytorch import unpack
from heron_tune.schedules.ops.problem import Problem
from heron_tune.schedules.ops.quantization import PackedLayout

CODES_IN_A_WORD, FP16_BY_INT4 = 8, 104  # the end of a key in its table of tuned configs


def peers(problem: Problem) -> dict[str, Peer]:
    """The kernel that GemLite picks for this M, and any other for which it ships a tuned config.

    They run in fp16. Its split-K adds atomically into the output, which in bf16 is too coarse to pass.
    """
    gemlite, layout, rows = _gemlite(), PackedLayout.of(problem), problem.args[0]

    @once
    def converted(words: Any, packed_scales: Any, x: Any) -> tuple[Any, Any]:
        codes, scales, zeros = unpack(layout, words, packed_scales)
        layer = gemlite.GemLiteLinear(layout.bits, layout.group_size, layout.k, layout.n)
        zeros = zeros.half().contiguous() if layout.zero_points else layout.default_zero
        return layer.pack(codes.contiguous(), scales.half().contiguous(), zeros), x.half()

    def run(kernel: str, t: Tensors) -> Any:
        layer, x = converted(t["B"], t["B_scales"], t["A"])
        return layer.forward_manual(x, kernel)

    shape = layout.n, layout.k, layout.group_size, CODES_IN_A_WORD, FP16_BY_INT4
    tuned = [name for name, x in gemlite.core.GEMLITE_TRITON_CONFIG_CACHE.items() if str((rows, *shape)) in x]
    kernels = dict.fromkeys([gemlite.core.get_matmul_type(rows, layout.bits), *tuned])
    for kernel in kernels:
        _skip_autotuning(kernel, rows, shape)
    return {f"gemlite {kernel}": functools.partial(run, kernel) for kernel in kernels}


@functools.cache
def _gemlite() -> Any:
    """It finds its configs by the GPU's name. An H200 has the H100's SMs, and no file of its own."""
    import gemlite

    if not gemlite.core.GEMLITE_TRITON_CONFIG_CACHE and torch.cuda.get_device_capability() == (9, 0):
        gemlite.load_config(str(Path(gemlite.__file__).parent / "configs" / "h100.json"))
    return gemlite


def _skip_autotuning(kernel: str, rows: int, shape: tuple[int, ...]) -> None:
    """It takes minutes for a weight. So an M with no shipped config gets that of the nearest M with one."""
    core = _gemlite().core
    configs = core.GEMLITE_TRITON_CONFIG_CACHE.get(kernel, {})
    shipped = [key[0] for key in map(ast.literal_eval, configs) if key[1:] == shape]
    autotuner = core.GEMLITE_TRITON_MAPPING[kernel].kernel[0]
    vars(autotuner).pop("do_bench", None)
    if shipped:
        nearest = min(shipped, key=lambda x: abs(x - rows))
        configs[str((rows, *shape))] = configs[str((nearest, *shape))]
        # Triton would time even a lone config, on the GPU that our kernels are being tuned on.
        autotuner.do_bench = lambda *_, **__: [0.0] * 3
