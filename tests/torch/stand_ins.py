"""A GPU's part, played on the CPU. A problem's NumPy reference is its kernel, and reads raw memory."""

import math

import pytest
import torch
from torch._functorch.aot_autograd import make_boxed_func

from heron_tune.schedules.dtypes import BOOL
from heron_tune.schedules.hardware import preset
from heron_tune.schedules.ops import operator_of
from heron_tune.schedules.task import Task
from heron_tune.torch import backend, kernels, ops, racing
from heron_tune.trial import Candidate

SLOW = 7  # a kernel loses its race if this is its problem's last size
FIRST_ROWS = 8  # are those of a table's first kernel
_INDUCTORS_LOWERING = backend.Compilation.lower


def as_a_kernel_sees(tensor, wanted):
    """Beyond the end of the storage, there is NaN."""
    assert tensor.dtype == (torch.bool if wanted.dtype == BOOL else getattr(torch, wanted.dtype.storage))
    assert tensor.data_ptr() % 16 == 0
    stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    memory = torch.full([wanted.bytes // wanted.dtype.size], math.nan, dtype=torch.float64)
    memory[:stored] = tensor.detach().as_strided([min(stored, len(memory))], [1])
    values = memory.as_strided(wanted.shape, wanted.steps).numpy()
    return values.astype(wanted.dtype.numpy) if wanted.dtype.is_integer else values


def reference_kernel(problem, ran):
    operator = operator_of(problem)

    def kernel(inputs, output):
        rows, keys = [x.shape[2] for x in inputs[:2]] if problem.op == "attention" else (len(output), 0)
        assert rows in (problem.rows or [rows]) and keys in (problem.keys or [keys])
        static = problem.at(problem.least_rows and rows, problem.least_keys and keys)
        *wanted, stored = operator.tensors(static)
        named = {x.name: as_a_kernel_sees(given, x) for x, given in zip(wanted, inputs, strict=True)}
        assert (output.numel(), output.dtype) == (
            math.prod(stored.shape),
            getattr(torch, stored.dtype.storage),
        )
        values = operator.reference(static, named)
        output.as_strided(stored.shape, stored.steps).copy_(torch.from_numpy(values.reshape(stored.shape)))
        ran.append(problem)

    return kernel


def two_kernels(problem, gpu, *_):
    """A range's table."""
    least, most = problem.rows[0], problem.rows[-1]
    parts = [(least, FIRST_ROWS), (FIRST_ROWS + 1, most)] if least <= FIRST_ROWS < most else [(least, most)]
    return [Candidate(Task(problem.with_rows(*x), gpu), "", {}) for x in parts]


def interpreted(module, inputs, **_):
    """In place of Inductor's code generation, which takes seconds for a graph on a CPU."""
    torch._inductor.fx_passes.post_grad.view_to_reshape(module)
    module.recompile()
    return make_boxed_func(module.forward)


@pytest.fixture(autouse=True)
def fresh(tmp_path, monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setenv("HERON_TUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend, "_outcomes", [])
    monkeypatch.setattr(ops, "_known", {})


@pytest.fixture
def ran(monkeypatch):
    """Every problem has a kernel. This lists the problems whose kernels have run, apart from races."""
    problems = []

    def timed(ways, rounds, site):
        del problems[-len(site.calls) :]
        return [3e-6 if site.problems[0].args[-1:] == (SLOW,) else 1e-6, 2e-6]

    monkeypatch.setattr(kernels, "hardware_of", lambda _: preset("h100"))
    monkeypatch.setattr(kernels, "best_known", lambda x, gpu, *_: Candidate(Task(x, gpu), "", {}))
    monkeypatch.setattr(kernels, "known_table", two_kernels)
    monkeypatch.setattr(kernels, "kernel_of", lambda x, _: reference_kernel(x.task.problem, problems))
    monkeypatch.setattr(racing, "timed", timed)
    monkeypatch.setattr(racing, "l2_bytes", lambda _: 2**10)
    monkeypatch.setattr(racing.Race, "compile_rival", lambda race: race._module)
    monkeypatch.setattr(backend.Compilation, "lower", lambda _, *args, **kw: interpreted(*args, **kw))
    return problems


@pytest.fixture
def inductor(ran, monkeypatch):
    """Inductor's own code generation, for a graph with nothing but our kernels, which needs no compiler."""
    monkeypatch.setattr(backend.Compilation, "lower", _INDUCTORS_LOWERING)
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):  # probing it takes a compiler too
        yield


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=3e-2, rtol=1e-2)
