"""The warm-start model's features, which carry over to new shapes: choices, ratios and counts for an SM.

A stored model names its columns. So one can be added here, but none may change its meaning.
"""

import math

import numpy as np

from heron_tune.cost_model.features import Features
from heron_tune.cost_model.transfer import Columns
from heron_tune.schedules.analytic import roofline_seconds
from heron_tune.schedules.analytic.gpu import GpuModel
from heron_tune.schedules.analytic.tensor_cores import TensorCoreModel
from heron_tune.schedules.dag import Contraction
from heron_tune.schedules.geometry import Column
from heron_tune.schedules.hardware import LINE
from heron_tune.schedules.plan import Plan


def shape_free_columns(plan: Plan, features: Features) -> Columns:
    task, estimate = plan.task, features.estimate
    of_task = {
        "flops per byte": task.flops / task.bytes,
        "bytes over cache": task.bytes / task.hardware.cache_bytes,
        "output's share of bytes": task.tensors[-1].dense_bytes / task.bytes,
        "first operand's share of bytes": task.tensors[0].dense_bytes / task.bytes,
        "epilogue instructions": task.epilogue_instructions,
        "epilogue inputs": task.elementwise_inputs,
        **(_of_operands(plan.product) if plan.product else {}),
    }
    return {
        **dict(zip(_knobs_by_role(plan), features.matrix.T, strict=False)),
        **{name: np.full_like(estimate, value) for name, value in of_task.items()},
        **features.factors,
        **(_on_gpu(features.model, estimate) if isinstance(features.model, GpuModel) else {}),
        **(_of_tiles(features.model) if isinstance(features.model, TensorCoreModel) else {}),
        "estimate": estimate,
        "estimate over roofline": estimate / roofline_seconds(task, cold=True),
    }


def _knobs_by_role(plan: Plan) -> list[str]:
    """An operand's stages bear its name, which does not say whether it lies along i or along j."""
    roles = {plan.product.a.name: "rows", plan.product.b.name: "columns"} if plan.product else {}
    parts = (knob.name.partition(".") for knob in plan.space.knobs)
    return [f"{roles.get(owner, owner)}.{rest}" for owner, _, rest in parts]


def _of_operands(product: Contraction) -> dict[str, float]:
    a, b = product.a, product.b
    return {
        "rows transposed": a.transposed,
        "columns transposed": b.transposed,
        "axes of k": len(a.k.axes),
        "packed operands": bool(a.source) + bool(b.source),
        "weight bits": product.quantization.bits if product.quantization else 8 * b.dtype.size,
        "operand alignment": math.gcd(a.contiguous * a.dtype.size, b.contiguous * b.dtype.size, LINE),
        "output alignment": math.gcd(product.contiguous, LINE),
    }


def _of_tiles(model: TensorCoreModel) -> Columns:
    g, (rows, columns) = model.g, model.shape
    return {
        "tiles along i": rows / g.tile[0],
        "tiles along j": columns / g.tile[1],
        "slices of k": g.split,
        "blocks on an SM": model.together,
        "waves": model.waves,
    }


def _on_gpu(model: GpuModel, estimate: Column) -> Columns:
    g, sms = model.g, model.plan.task.hardware.sms
    return {
        **{f"share of {resource}": seconds / estimate for resource, seconds in model.demands().items()},
        "tile area": g.tile[0] * g.tile[1],
        "tile aspect": g.tile[0] / g.tile[1],
        "tile alignment i": np.gcd(g.tile[0].astype(int), 64),
        "tile alignment j": np.gcd(g.tile[1].astype(int), 64),
        "warp tile i": g.warp_tile[0],
        "warp tile j": g.warp_tile[1],
        "stage elements": (g.tile[0] + g.tile[1]) * g.tile[2],
        "k in flight": g.stages * g.tile[2],
        "k steps": g.k_steps,
        "stages over k steps": g.stages / g.k_steps,
        "tiles for an SM": g.tiles * g.split / sms,
        "blocks for an SM": g.blocks / sms,
        "tiles for a block": g.tiles * g.split / g.blocks,
        "cluster": g.cluster,
        "threads": g.threads,
        "registers": g.registers,
        "register pressure": model.register_pressure,
        "preloaded inputs": g.store.preloaded,
        "shared bytes": g.shared_bytes,
        "stored row bytes": g.store.row_bytes,
    }
