"""What PyTorch is asked for as the vendor, against each operator's reference."""

import numpy as np
import pytest
import torch

from heron_tune.measure.gpu.vendor.pytorch import SDPA_BACKENDS, as_ours, attention, eager
from heron_tune.measure.gpu.vendor.race import lenient
from heron_tune.schedules.ops.epilogue import EPILOGUES
from heron_tune.schedules.testdata import make_test_data
from tests.helpers import gemm, task_of

IMAGE = 2, 9, 7, 4, 8, 3, 3, 2, 1, 1
TASKS = [
    *(gemm(8, 32, 24, layout=x, epilogue=steps) for x in ("NT", "TN") for steps in ((), ("bias", "gelu"))),
    gemm(8, 32, 24, "bf16", epilogue=tuple(EPILOGUES)),
    gemm(24, 32, 24, "int8", epilogue=("bias", "relu")),
    task_of("bmm", 3, 8, 32, 24, layout="TT", epilogue=("bias", "silu")),
    task_of("gemv", 8, 32, epilogue=("bias",)),
    *(task_of("scan", 4, n, 16) for n in (8, 16, 24)),
    *(task_of(op, 2, 4, 5, 6, epilogue=("bias",)) for op in ("mean", "var")),
    *(task_of(op, *IMAGE, epilogue=("bias",)) for op in ("c2d", "c2d_nhwc", "c2d_ohwi", "dep", "dep_nhwc")),
    task_of("c1d", 2, 9, 4, 8, 3, 1, 1, 2, dtype="tf32", groups=2),
    task_of("t2d", *IMAGE, 1, epilogue=("bias", "residual")),
    gemm(8, 256, 24, "bf16", weight_dtype="int4", group_size=128, epilogue=("bias", "gelu")),
    gemm(8, 192, 24, "bf16", weight_dtype="int4", group_size=96, zero_points=True, least_rows=1),
    gemm(8, 512, 24, "bf16", weight_dtype="int4"),
    *(gemm(8, 512, 144, "fp8", scales=x, epilogue=("bias",)) for x in ("tensor", "row", "block")),
    gemm(8, 32, 24, norm="rms", epsilon=0.01, epilogue=("bias",)),
    task_of("dual_gemm", 8, 32, 24, norm="rms"),
    task_of("dual_gemm", 8, 32, 24, layout="NN", activation="gelu", epilogue=("bias",)),
    task_of("dual_gemm", 8, 64, 24, dtype="bf16", weight_dtype="int4", group_size=32),
    *(
        task_of("grouped_gemm", 5, 9, 32, 24, dtype="bf16", layout=x, epilogue=("relu",))
        for x in ("NT", "NN")
    ),
    task_of("softmax", 5, 24),
    task_of("rms_norm", 5, 24, epsilon=0.5, epilogue=("bias",)),
    task_of("layer_norm", 5, 24, residual=True),
    task_of("attention", 2, 4, 2, 5, 9, 8, causal=True, layout="BSHD"),
    task_of("attention", 2, 2, 2, 5, 9, 8, causal=True, mask="boolean", mask_shape=("batch", 1, 1, "keys")),
    task_of("attention", 2, 2, 1, 5, 9, 8, mask="additive", scale=0.2),
]


@pytest.fixture(autouse=True)
def cuda_only_operators(monkeypatch):
    """Each takes its arguments as PyTorch's CUDA operator does, and has its checks of their layouts."""

    def int4pack_mm(x, pairs, group, parameters):
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(1)
        assert group in (32, 64, 128, 256) and pairs.is_contiguous() and parameters.is_contiguous()
        assert (parameters.shape, parameters.dtype) == ((x.shape[1] // group, len(codes), 2), torch.bfloat16)
        scales, offsets = parameters.repeat_interleave(group, dim=0).unbind(-1)
        return x @ ((codes.T.to(x.dtype) - 8) * scales + offsets)

    def scaled_mm(a, b, scale_a, scale_b, out_dtype, out):
        (m, k), n, a, b = a.shape, b.shape[1], a.float(), b.float()
        if scale_a.shape == (m, k // 128):
            assert (scale_a.stride(), scale_b.stride()) == ((1, m), (1, k // 128))
            scale_a = scale_a.repeat_interleave(128, dim=1)
            scale_b = scale_b.repeat_interleave(128, dim=0).repeat_interleave(128, dim=1)[:, :n]
        else:
            assert (scale_a.shape, scale_b.shape) in (((1,), (1,)), ((m, 1), (1, n)))
        return out.copy_((a * scale_a) @ (b * scale_b))

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda pairs, inner_tiles: pairs)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", int4pack_mm)
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)


def as_tensor(array, dtype):
    return torch.from_numpy(array.astype(np.float64)).to(getattr(torch, dtype.storage))


@pytest.mark.parametrize("task", TASKS, ids=lambda task: str(task.problem))
def test_eager_pytorch_computes_the_task_within_a_vendors_tolerance(task):
    data = lenient(make_test_data(task))
    arrays = {**data.inputs, "dense": np.zeros_like(data.expected)}
    tensors = {x.name: as_tensor(arrays[x.name], x.dtype) for x in task.tensors}
    is_attention = task.problem.op == "attention"
    peer = attention(task.problem, SDPA_BACKENDS["flash"]) if is_attention else eager(task.problem)
    output = as_ours(task.problem, peer(tensors))
    assert output.dtype == tensors["dense"].dtype
    np.testing.assert_allclose(output.double(), data.expected, data.relative, data.absolute)
