"""Every operator is correct on the CPU in the families that take it, and is read in the way it should be."""

import math

import pytest

from heron_tune.export.stock import stocked
from heron_tune.measure.build.compiler import build_kernel
from heron_tune.schedules.check import check_on_cpu
from heron_tune.schedules.families import plan_for
from heron_tune.schedules.families.hopper.tensor_maps import tma_view_of
from heron_tune.store.history import LoggedCase
from heron_tune.store.logs import read_log
from tests.helpers import ROOT, config_with, random_candidates, random_configs, task_of

FUSED = {"epilogue": ("bias", "relu", "residual")}
CASES = [
    (task_of("bmm", 3, 40, 72, 56), "wmma hopper"),
    (task_of("bmm", 2, 40, 72, 24, layout="TN", **FUSED), "mma hopper"),
    (task_of("bmm", 2, 20, 40, 24, dtype="fp8", layout="NN"), "mma hopper"),
    (task_of("gemm", 40, 61, 35), "hopper simt"),
    (task_of("gemv", 70, 136, **FUSED), "mma hopper simt"),
    (task_of("scan", 20, 40, 72), "mma hopper simt"),
    (task_of("mean", 3, 10, 6, 8), "wmma simt"),
    (task_of("var", 3, 5, 7, 7, **FUSED), "simt"),
    (task_of("c1d", 2, 44, 16, 24, 3, 1, 4, 1), "wmma hopper"),
    (task_of("c2d", 2, 8, 8, 16, 24, 3, 3, 1, 1, 1, **FUSED), "mma hopper"),
    (task_of("c2d", 2, 13, 11, 3, 20, 5, 3, 2, 2, 1), "mma hopper simt"),
    (task_of("c2d", 3, 8, 7, 24, 40, 1, 1, 1, 0, 1, **FUSED), "mma hopper"),
    (task_of("c2d", 2, 8, 8, 24, 16, 1, 1, 2, 1, 1), "hopper"),
    (task_of("c2d", 2, 9, 8, 8, 16, 3, 2, 2, 0, 1), "hopper"),
    (task_of("c2d", 1, 3, 3, 1, 1, 3, 3, 1, 0, 1), "mma hopper simt"),
    (task_of("c2d", 2, 6, 6, 16, 8, 3, 3, 1, 1, 1, dtype="int8"), "wmma hopper"),
    (task_of("c2d", 2, 6, 6, 8, 8, 3, 3, 1, 1, 1, gpu="t4"), "wmma"),
    (task_of("c2d_nhwc", 2, 9, 7, 64, 24, 3, 3, 1, 1, 1, **FUSED), "mma hopper"),
    (task_of("c2d_nhwc", 2, 6, 6, 12, 24, 3, 3, 1, 1, 1, dtype="tf32"), "hopper"),
    (task_of("c2d_ohwi", 2, 6, 7, 16, 24, 3, 3, 1, 1, 1, epilogue=("silu", "gate")), "hopper"),
    (task_of("c2d_ohwi", 2, 21, 19, 3, 24, 7, 7, 2, 3, 1, **FUSED), "mma hopper"),
    (task_of("c3d", 1, 4, 9, 9, 5, 8, 2, 3, 3, (1, 2, 2), 1, (2, 1, 1), dtype="int8"), "hopper"),
    (task_of("dil", 2, 9, 9, 24, 16, 3, 2, 2, 1, 2), "wmma hopper"),
    (task_of("c3d", 2, 3, 5, 6, 8, 16, 3, 3, 3, 1, 1, 1), "mma hopper"),
    (task_of("t2d", 2, 5, 6, 8, 12, 3, 3, 2, 1, 1, 1, **FUSED), "mma hopper simt"),
    (task_of("t2d", 1, 4, 5, 8, 8, 3, 2, 3, 1, 2, 1), "wmma hopper"),
    (task_of("dep", 2, 8, 8, 3, 3, 3, 3, 1, 1, 1, **FUSED), "mma simt"),
    (task_of("dep", 2, 9, 7, 2, 4, 3, 3, 2, 1, 1, dtype="bf16"), "simt"),
    (task_of("dep_nhwc", 1, 6, 7, 8, 8, 3, 3, (2, 1), 1, 1, **FUSED), "simt"),
    (task_of("c2d", 2, 6, 7, 24, 12, 3, 2, (2, 1), (1, 0), (1, 2), groups=3, **FUSED), "mma hopper"),
    (task_of("c2d_ohwi", 1, 6, 5, 16, 32, 3, 3, 1, 1, 1, groups=2), "mma hopper"),
    (task_of("t1d", 2, 9, 16, 8, 4, 2, 1, 1, 1, groups=2), "hopper"),
    (task_of("t3d", 1, 2, 3, 4, 8, 8, 1, 2, 3, (1, 2, 2), (0, 0, 1), 1, (0, 1, 0)), "mma"),
]


@pytest.mark.parametrize(
    ("task", "family"),
    [pytest.param(task, x, id=f"{x} {task.problem}") for task, families in CASES for x in families.split()],
)
def test_a_random_point_is_correct(task, family):
    plan = plan_for(task, family)
    (config,) = random_configs(plan, 1, seed=sum(task.problem.numbers))
    assert check_on_cpu(plan, config).op == task.problem.op


@pytest.mark.parametrize(
    ("task", "family", "pins"),
    [
        (task_of("c2d", 3, 7, 7, 8, 24, 3, 3, 1, 1, 1), "hopper", {"slots": 1, "dependent_launch": 1}),
        (task_of("c2d", 2, 8, 8, 8, 24, 3, 3, 1, 1, 1), "hopper", {"slots": 2}),
        (task_of("gemm", 16, 512, 256, dependent_launch=True), "hopper", {"dependent_launch": 2}),
        (task_of("bmm", 40, 128, 128, 256), "hopper", {"stream_k": 1, "tile_i": 64, "tile_j": 64}),
        (task_of("t2d", 2, 4, 4, 64, 8, 3, 3, 2, 1, 1, 1), "mma", {"split": 2}),
        (task_of("var", 8, 3, 8, 16), "simt", {"split": 2, "lanes": 64, "vectorize": 4}),
        (task_of("dep", 1, 9, 16, 2, 2, 3, 3, 1, 1, 1), "simt", {"tile_i": 2, "tile_j": 8, "lanes": 1}),
    ],
    ids=lambda x: str(getattr(x, "problem", x)),
)
def test_each_technique_is_correct(task, family, pins):
    plan = plan_for(task, family)
    assert check_on_cpu(plan, config_with(plan, **pins)).op == task.problem.op


@pytest.mark.parametrize(
    ("task", "routes"),
    [
        (task_of("bmm", 12, 512, 64, 512), ["Tiled", "Tiled"]),
        (task_of("c2d", 16, 28, 28, 128, 512, 1, 1, 1, 0, 1), ["Tiled", "Tiled"]),
        (task_of("c2d", 16, 7, 7, 512, 2048, 1, 1, 1, 0, 1), ["Tiled", "packed Tiled"]),
        (task_of("c2d", 16, 56, 56, 64, 64, 3, 3, 1, 1, 1), ["packed Tiled", "packed Im2col"]),
        (task_of("c2d_nhwc", 16, 56, 56, 64, 64, 3, 3, 1, 1, 1), ["Im2col", "Tiled"]),
        (task_of("dil", 16, 28, 28, 128, 256, 1, 1, 2, 0, 2), ["Im2col", "Tiled"]),
        (task_of("c2d_ohwi", 16, 28, 28, 128, 128, 3, 1, (2, 1), (1, 0), 1), ["Im2col", "Tiled"]),
        (task_of("c2d_ohwi", 16, 28, 28, 256, 256, 1, 1, 1, 0, 1, groups=4), ["Tiled", "Tiled"]),
        (task_of("c2d_ohwi", 16, 28, 28, 256, 256, 3, 3, 1, 1, 1, groups=4), ["packed Im2col", "Tiled"]),
        (task_of("c2d_ohwi", 16, 224, 224, 3, 64, 7, 7, 2, 3, 1), ["packed Wrapping", "packed Tiled"]),
        (task_of("c2d_ohwi", 16, 224, 224, 3, 64, 7, 7, 2, 3, 2), ["packed Im2col", "packed Tiled"]),
    ],
)
def test_tma_reads_an_operand_where_it_lies_if_it_can(task, routes):
    operands = plan_for(task, "hopper").product.operands
    assert [("packed " if x.source else "") + type(tma_view_of(x)).__name__ for x in operands] == routes


@pytest.mark.parametrize(("family", "depth", "vector"), [("mma", 7 * 7 * 4, 4), ("hopper", 7 * 24, 8)])
@pytest.mark.parametrize("op", ["c2d", "c2d_ohwi"])
def test_three_channels_are_loaded_in_vectors_with_little_padding(op, family, depth, vector):
    product = plan_for(task_of(op, 16, 224, 224, 3, 64, 7, 7, 2, 3, 1), family).product
    assert product.depth == depth and all(x.contiguous % vector == 0 for x in product.operands)


def test_an_older_record_of_three_channels_gives_the_nearest_point():
    (record,) = read_log(log := ROOT / "tests/data/few_channels/records.txt")
    case, old = LoggedCase("stem", record.problem, {log: [record]}), record.candidate.config
    assert not plan_for(case.task, "hopper").space.allows(old)
    new = case.best(case.task, [record])[0].config
    assert all(new[x] == old[x] for x in ("dense.tile_i", "dense.tile_j"))
    assert case.latency_of(record) is None
    assert stocked(record.candidate).kernel.cubin  # as PyTorch's operators build an entry of the library


@pytest.mark.parametrize("family", ["mma", "hopper"])
def test_a_packed_copy_is_no_larger_than_its_input(family):
    task = task_of("c2d", 16, 56, 56, 64, 64, 3, 3, 1, 1, 1)
    copies = [math.prod(x.access.shape) for x in plan_for(task, family).product.operands]
    assert sorted(copies) == sorted(math.prod(x.shape) for x in task.tensors[:2])


@pytest.mark.parametrize(
    ("task", "family"),
    [
        (task_of("c3d", 2, 4, 8, 8, 16, 16, 3, 3, 3, 1, 1, 1), "hopper"),
        (task_of("c2d", 2, 8, 8, 3, 16, 3, 3, 1, 1, 1, gpu="rtx3080"), "mma"),
        (task_of("var", 4, 8, 8, 8, gpu="t4"), "simt"),
        (task_of("gemv", 64, 64, dtype="fp8", gpu="rtx4090"), "simt"),
    ],
)
def test_packing_and_cuda_core_kernels_compile(task, family):
    assert build_kernel(random_candidates(task, family, 1)[0]).cubin.startswith(b"\x7fELF")
