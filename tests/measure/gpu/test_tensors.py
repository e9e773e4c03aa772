"""Test data and the check of an output, with tools.cu compiled for the CPU and host memory as the GPU's."""

import ctypes
import functools
import shutil
import subprocess
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest

from heron_tune.measure.gpu import bench, tensors
from heron_tune.measure.gpu.driver import cu
from heron_tune.schedules.task import Task
from heron_tune.schedules.testdata import make_test_data
from tests.helpers import task_of

# One thread runs each loop. No bfloat16 output is compared, so that type need only exist.
AS_ONE_THREAD = """
#include <math.h>
#define __device__
#define __global__
struct Index { unsigned x, y; };
typedef Index uint4;
static const Index blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
struct ulonglong2 { unsigned long long x, y; };
#define make_ulonglong2(x, y) ulonglong2{x, y}
#define asm(...)
typedef _Float16 __half;
typedef short __nv_bfloat16;
static void atomicAdd(unsigned long long* total, unsigned long long x) { *total += x; }
static unsigned long long clock64() { static unsigned long long now; return now += 100000; }
"""


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    source = (resources.files("heron_tune.measure.gpu") / "tools.cu").read_text("utf-8")
    library = tmp_path_factory.mktemp("tools") / "tools.so"
    text = AS_ONE_THREAD + source.replace("#include", "//")
    subprocess.run(["g++", "-xc++", "-shared", "-fPIC", "-o", library, "-"], input=text.encode(), check=True)
    return ctypes.CDLL(str(library))


def on_the_host(monkeypatch, tools):
    held = []

    def allocate(size):
        held.append(np.empty(size, np.uint8))
        return held[-1].ctypes.data

    calls = {
        "cuMemAlloc": allocate,
        "cuMemsetD8": ctypes.memset,
        "cuMemsetD8Async": lambda address, value, size, _: ctypes.memset(address, value, size),
        **dict.fromkeys(("cuMemcpyHtoD", "cuMemcpyDtoH", "cuMemcpyDtoD"), ctypes.memmove),
        **dict.fromkeys(("cuMemFree", "cuCtxSynchronize", "cuStreamSynchronize"), lambda *_: None),
    }
    for name, call in calls.items():
        monkeypatch.setattr(cu, name, lambda *args, call=call: (cu.CUresult.CUDA_SUCCESS, call(*args)))
    monkeypatch.setattr(tensors, "_tools", lambda _: SimpleNamespace(function=tools.__getitem__))
    monkeypatch.setattr(tensors, "Call", lambda function, _, arguments: lambda _: function(*arguments))


@pytest.mark.parametrize("period", [(5, 20, 8, 30), (3, 7, 8, 13)], ids=["whole", "one period"])
def test_every_output_is_checked_against_the_inputs_that_the_kernel_was_given(monkeypatch, tools, period):
    on_the_host(monkeypatch, tools)
    task, small = (task_of("bmm", *x, out="fp32", epilogue=("bias",)) for x in ((5, 20, 8, 30), period))
    sets = tensors.TensorSets(task, make_test_data(small), 2)

    def arrays(addresses):
        memories = ((x, (ctypes.c_char * x.bytes).from_address(addresses[x.name])) for x in task.tensors)
        return [np.frombuffer(memory, x.dtype.numpy).reshape(x.shape) for x, memory in memories]

    (a, b, bias, _), (*_, output) = arrays(sets.addresses[1]), arrays(sets.addresses[0])
    assert sets.fault(None) == "3000 of 3000 outputs are wrong"
    output[:] = a.astype(np.float32) @ b.astype(np.float32).mT + bias
    assert sets.fault(None) is None
    output[-1, -1, -1] += 0.01
    assert sets.fault(None) == "1 of 3000 outputs are wrong"


def on_a_fake_device(monkeypatch, tools, time):
    on_the_host(monkeypatch, tools)
    success = cu.CUresult.CUDA_SUCCESS
    monkeypatch.setattr(cu, "cuStreamCreate", lambda _: (success, object()))
    monkeypatch.setattr(cu, "cuMemGetInfo", lambda: (success, 2**24, 2**24))
    monkeypatch.setattr(bench, "open_device", lambda _: None)
    monkeypatch.setattr(bench, "Stopwatch", lambda _: SimpleNamespace(time=time))
    monkeypatch.setattr(bench, "_device", functools.cache(bench._Device))
    monkeypatch.setattr(bench, "IDLE_SECONDS", 600)


def spoil_a_gap(output, memory, _):
    memory[output.shape[-1] * 2] = 0


def spoil_the_least(output, memory, keys):
    output.view(memory)[-1, -1, -1, -1] += keys == 2


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (None, None),
        (spoil_a_gap, "1 bytes outside the output changed"),
        (spoil_the_least, "at queries = 1 and keys = 2, 1 of 192 outputs are wrong"),
    ],
)
def test_strided_attention_is_checked_at_several_lengths(monkeypatch, tools, spoil, fault):
    """The reference stands in for a kernel, on the very bytes that one would be given."""
    cache, padded = (4096, 512, 8), (2048, 16, 96)
    task = task_of(
        "attention", 4, 6, 6, 20, 50, 8, gpu="t4", least_rows=1, least_keys=2, layout="BSHD", causal=True,
        mask="boolean", strides=((), cache, cache, padded),
    )  # fmt: skip
    period, seen = Task(task.operator.resized(task.problem.at(20, 50), "batch", 3), task.hardware), set()

    def launch(addresses, rows, keys, _stream):
        seen.add((rows, keys))
        *inputs, output = given = [x.at(rows, keys) for x in task.tensors]
        memory = {
            x: np.frombuffer((ctypes.c_char * x.bytes).from_address(addresses[x.name]), np.uint8)
            for x in given
        }
        values = {x.name: x.view(memory[x]) for x in inputs}
        assert (memory[inputs[1]][keys * 16 : 1024] == tensors.POISON).all()
        output.view(memory[output])[...] = task.operator.reference(task.problem.at(rows, keys), values)
        if spoil:
            spoil(output, memory[output], keys)

    loaded = SimpleNamespace(prepared=lambda sets, *_: sets, bind=lambda *x: [functools.partial(launch, *x)])
    on_a_fake_device(monkeypatch, tools, lambda *_: [SimpleNamespace(seconds=1e-3, spread=0)])
    monkeypatch.setattr(bench, "LoadedKernel", lambda _: loaded)
    monkeypatch.setattr(bench, "Graph", lambda _, enqueue: enqueue)
    monkeypatch.setattr(bench, "MAX_CALLS", 2)
    outcome = bench.Bench(task, bench.BenchOptions(), make_test_data(period)).measure(None)
    assert (outcome.failure and outcome.failure.message) == fault
    assert fault or len(seen) == 5


def test_benches_share_a_device_that_is_warmed_up_once(monkeypatch, tools):
    timed = []
    on_a_fake_device(monkeypatch, tools, lambda *args: timed.append(args))
    task = task_of("gemm", 8, 8, 8, out="fp32", gpu="t4")

    warm = bench.Bench(task, bench.BenchOptions())
    warm_ups = len(timed)
    cold = bench.Bench(task, bench.BenchOptions(cold=True))
    assert len(timed) == warm_ups > 0 and cold.stream is warm.stream
    assert (len(warm.tensors.addresses), warm.race_calls) == (1, bench.MAX_CALLS)
    assert len(cold.tensors.addresses) == cold.race_calls == 7  # as many as fit in half of the memory
    assert cold.fault(lambda: None) == "64 of 64 outputs are wrong"
