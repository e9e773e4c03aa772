"""`optimize` and `workload`: run a copy of a model through the backend, and leave the user's as it was."""

import contextlib
import copy
import itertools
import logging
import types
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from heron_tune.config import settings_from
from heron_tune.schedules.errors import InputError
from heron_tune.schedules.hardware import preset

from . import kernels
from .backend import Compilation
from .cases import cache_mode, cases_of
from .graph import Site, Unfit
from .outcomes import Report

logger = logging.getLogger("heron_tune")

AGREEMENT = 0.05  # in norm; a deep model in bf16 differs from itself by 2% when it rounds in other places
# Dynamo would otherwise miss a hook that is added later, and Inductor would draw other random numbers.
_FAITHFUL_TRACING, _FAITHFUL_KERNELS = {"skip_nnmodule_hook_guards": False}, {"fallback_random": True}


def optimize(
    model: Any,
    example_inputs: Any,
    *,
    time_budget: float = 60,
    fuse: bool = True,
    retune: bool = False,
    freeze: bool = False,
    dynamic: bool = False,
    max_rows: int | None = None,
    **settings: Any,
) -> Any:
    """A copy of `model` that shares its tensors, and is compiled with the backend "heron_tune".

    `example_inputs` is a tensor, a tuple of arguments or a dictionary of keywords. The products that they
    give rise to are tuned within `time_budget` seconds, except those that the kernel library has, unless
    `retune`. With `fuse`, a kernel takes over the pointwise steps after its product. With `freeze`, the
    weights must never change. With `dynamic`, the inputs' sizes are symbolic, and a product's kernels take
    up to `max_rows` rows. `settings` are as for `heron_tune.tune`. The copy's `heron_tune_report` says what
    became of each product.
    """
    _require_module(model, "optimize")
    options = {"time_budget": time_budget, "fuse": fuse, "retune": retune, "freeze": freeze}
    compilation = Compilation(_FAITHFUL_KERNELS | settings | options | {"max_rows": max_rows})
    optimized = _sharing_tensors(model)
    optimized.heron_tune_report = Report()
    tensors = [*model.parameters(), *filter(torch.is_tensor, pytree.tree_leaves(example_inputs))]
    if not any(map(kernels.hardware_of, {x.device for x in tensors})):
        logger.warning("Nothing to tune: the model is not on a GPU that heron-tune can use.")
        return optimized

    call, expected = _Compiled(compilation, dynamic), _tried(model, example_inputs, _plain_call)
    try:
        fault = _difference(_tried(model, example_inputs, call), expected)
    except Exception as error:  # the model itself has just run, so the fault is the compiler's
        fault = f"torch.compile failed: {str(error).strip().partition(chr(10))[0] or repr(error)}"
    compilation.seconds_left = 0  # other shapes use the kernels that the library has
    optimized.heron_tune_report = Report.of(x.left(fault) if fault else x for x in compilation.outcomes)
    if fault:
        logger.warning("The model is left as it was, because %s.", fault)
    elif not compilation.outcomes:
        logger.warning("Nothing to tune: the model has no product that torch.compile could trace.")
    else:
        optimized._compiled_call_impl = types.MethodType(call, optimized)  # as Module.compile does
    return optimized


def workload(
    model: Any,
    example_inputs: Any,
    gpu: str = "h100",
    *,
    fuse: bool = True,
    freeze: bool = False,
    dynamic: bool = False,
    max_rows: int | None = None,
) -> dict[str, Any]:
    """The cases that the backend would tune for inference, as a config for `heron_tune.tune`.

    It needs no GPU: the model is run once where it is, which may be the CPU or the meta device.
    """
    _require_module(model, "workload")
    hardware, listing = (
        preset(settings_from({"gpu": gpu}).gpu or gpu),
        _Listing({"fuse": fuse, "freeze": freeze, "max_rows": max_rows}),
    )
    if any(x.is_meta for x in model.parameters()):  # Inductor would fold all of such a graph away
        model, listing.has_values = _with_memory(model), False
        example_inputs = pytree.tree_map_only(torch.Tensor, _unfilled, example_inputs)
    _tried(model, example_inputs, _Compiled(listing, dynamic))
    if not listing.sites:
        reasons = "".join(f"; {x}" for x in dict.fromkeys(x.reason for x in listing.unfit))
        raise InputError(f"the model has no product to tune{reasons}")
    return {"gpu": gpu, "cache": cache_mode(listing.sites, hardware), "cases": cases_of(listing.sites)}


class _Listing(Compilation):
    """It notes each graph's sites, and runs the graph as it is."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        self.sites: list[Site] = []
        self.unfit: list[Unfit] = []
        self.has_values = True

    def rewrite(self, module: Any, found: Sequence[Site | Unfit], share: float) -> list[Site]:
        self.sites += [x for x in found if isinstance(x, Site)]
        self.unfit += [x for x in found if isinstance(x, Unfit)]
        return []

    def lower(self, module: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
        module.recompile()
        results = torch.fx.map_arg(module.graph.output_node().args[0], lambda x: x.meta["val"])

        def skipped(*_: Any) -> Any:
            return pytree.tree_map_only(torch.Tensor, lambda x: _unfilled(x).zero_(), results)

        return torch._functorch.aot_autograd.make_boxed_func(module.forward if self.has_values else skipped)


def _with_memory(model: Any) -> Any:
    """A copy on the CPU. The system lends no pages for a tensor until it is written to."""
    stand_ins = {id(x): _unfilled(x).zero_() for x in _own_tensors(model)}
    stand_ins |= {id(x): torch.nn.Parameter(_unfilled(x), False) for x in model.parameters()}
    return copy.deepcopy(model, stand_ins)


def _unfilled(like: Any) -> Any:
    shape, strides = ([*map(_example_of, x)] for x in (like.shape, like.stride()))
    return torch.empty_strided(shape, strides, dtype=like.dtype)


def _example_of(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def _plain_call(model: Any, /, *args: Any, **keywords: Any) -> Any:
    return model._call_impl(*args, **keywords)


class _Compiled:
    """`_plain_call`, compiled for each new shape or state of the model, up to Dynamo's limit."""

    def __init__(self, compilation: Compilation, dynamic: bool) -> None:
        # Dynamo keeps its graphs, and counts them, with the code object.
        own = types.FunctionType(_plain_call.__code__.replace(), globals())
        # Left to itself, Dynamo would make sizes symbolic after tuning is over, for the example's calls too.
        self._compiling = torch.compile(own, backend=compilation, dynamic=bool(dynamic))
        self._running = torch._dynamo.run(own)

    def __call__(self, model: Any, /, *args: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return _plain_call(model, *args, **keywords)
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return self._running(model, *args, **keywords)  # compiling would spoil the capture
        with torch._dynamo.config.patch(_FAITHFUL_TRACING):
            return self._compiling(model, *args, **keywords)


def _require_module(model: Any, caller: str) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{caller} takes a torch.nn.Module, not a {type(model).__name__}")


def _own_tensors(model: Any) -> list[Any]:
    attributes = (x for module in model.modules() for x in vars(module).values() if torch.is_tensor(x))
    return [*itertools.chain(model.buffers(), attributes)]


def _sharing_tensors(model: Any) -> Any:
    """A copy of the modules, with the same parameters and buffers, and whatever else cannot be copied."""
    shared = {id(x): x for x in (*model.parameters(), *_own_tensors(model))}
    modules = {id(x): x for x in model.modules()}
    for value in (x for module in modules.values() for x in vars(module).values()):
        try:
            copy.deepcopy(value, ChainMap({}, shared, modules))  # type: ignore[arg-type]
        except Exception:  # a lock, a file or a stream, for one
            shared[id(value)] = value
    return copy.deepcopy(model, shared)


def _tried(model: Any, inputs: Any, call: Callable[..., Any]) -> list[Any]:
    """The tensors that one call returns or is given, from a run that leaves no trace."""
    inputs = copy.deepcopy(
        inputs, {id(x): x.detach().clone() for x in pytree.tree_leaves(inputs) if torch.is_tensor(x)}
    )
    probe = _sharing_tensors(model)
    gpus = {x.device for x in model.parameters() if x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), _restoring(model):
        if isinstance(inputs, Mapping):
            outputs = call(probe, **inputs)
        else:
            outputs = call(probe, *(inputs if isinstance(inputs, tuple | list) else [inputs]))
        return [x.clone() for x in pytree.tree_leaves((outputs, inputs)) if torch.is_tensor(x)]


@contextlib.contextmanager
def _restoring(model: Any) -> Iterator[None]:
    """Undo a forward pass's writes: to buffers, and to an embedding that rescales its own weights."""
    written = _own_tensors(model) + [x.weight for x in model.modules() if getattr(x, "max_norm", None)]
    saved = [(x, x.clone()) for x in written if x.layout == torch.strided]
    try:
        yield
    finally:
        for tensor, values in saved:
            if not torch.equal(tensor, values):
                tensor.data.copy_(values)


def _difference(found: Sequence[Any], expected: Sequence[Any]) -> str | None:
    if [(x.shape, x.dtype) for x in found] != [(x.shape, x.dtype) for x in expected]:
        return "the compiled model's outputs have other shapes or types"
    for ours, theirs in zip(found, expected, strict=True):
        if not theirs.is_floating_point():
            continue  # an argmax may rightly change with the last bit of its input
        is_finite = theirs.isfinite()
        error, size = (
            (x * is_finite).nan_to_num(0).double().norm() for x in (ours.float() - theirs.float(), theirs)
        )
        if not torch.equal(ours.isfinite(), is_finite) or error > AGREEMENT * size:
            return f"the compiled model's output differs from the original's by {float(error / size):.1%}"
    return None
