"""Time a site's kernels against what Inductor makes of the same nodes, on random tensors."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from heron_tune.schedules.dtypes import BOOL, FLOAT8
from heron_tune.schedules.errors import JobError
from heron_tune.schedules.ops import operator_of
from heron_tune.schedules.ops.problem import Problem, Shape, Tensor

from .dispatch import pytorch_function, pytorch_kernel
from .graph.reads import Source
from .graph.sites import Site
from .graph.views import FxNode, is_input, origins_of, shape_of, under_views, value_of
from .kernels import Kernel
from .launcher import Launcher, with_strides

CALLS, ROUNDS = 16, 15  # in a CUDA graph, and of its replays
LONGEST = 0.2  # seconds of replays, beyond which there are fewer rounds
COLD_SWEEPS = 8  # of L2 between two uses of a weight; with few, some of it stays there
AGREEMENT = 2e-2  # in norm; PyTorch rounds between steps

Tensors: TypeAlias = dict[Any, Any]  # by node, or by a kernel's input


class Race:
    """Use it on a thread of its own: Inductor keeps the graph that it is compiling in thread-local state."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._sources = {x.node: x for call in site.calls for x in call.sources}
        self._own = {node for call in site.calls for node in call.nodes}
        self._module, self._leaves = self._extracted()
        self._rival: Callable[..., Any] | None = None

    def compile_rival(self) -> Callable[..., Any]:
        """This needs no GPU time, so it can be done while the site's kernels are being tuned."""
        if not self._rival:
            with torch.no_grad(), torch._subclasses.FakeTensorMode():
                fakes = [self._empty(x) for x in self._leaves]
                options = {"freezing": False, "triton.cudagraphs": False, "shape_padding": False}
                self._rival = torch._inductor.compile(self._extracted()[0], fakes, options)
        return self._rival

    def run(self, kernels: Sequence[Kernel], cold: bool) -> tuple[float, float]:
        """Seconds on the GPU for our kernels and for Inductor's. Raises JobError if their results differ."""
        rival, launchers = self.compile_rival(), [*map(Launcher, self._site.calls, kernels)]

        def ours(tensors: Tensors) -> Any:
            output = None  # of the call before
            for call, launcher in zip(self._site.calls, launchers, strict=True):
                output = launcher(*(tensors.get(x, output) for x in call.sources))
            return output

        def theirs(tensors: Tensors) -> Any:
            return rival(*(tensors[x] for x in self._leaves))

        with torch.no_grad():
            rounds = self._inputs(cold)
            expected = self._module(*(rounds[0][x] for x in self._leaves))
            _require_agreement(ours(rounds[0]), torch.cat(expected, -1))
            del expected
            first, second = timed([ours, theirs], rounds, self._site)
        return first, second

    def _extracted(self) -> tuple[Any, list[FxNode]]:
        """The nodes that the site replaces as a module, and the nodes that it takes as arguments."""
        graph, copies, leaves = torch.fx.Graph(), {}, []
        read = {x for node in self._sources for x in origins_of(node)} - self._own

        def copy(node: FxNode) -> FxNode:
            if node not in copies:
                if is_input(node) or node in read:
                    leaves.append(node)
                    with graph.inserting_before(None):
                        copies[node] = graph.placeholder(node.name)
                else:
                    arguments = torch.fx.map_arg((node.args, node.kwargs), copy)
                    is_view = node.target is torch.ops.aten.view.default  # layouts may differ here
                    copies[node] = graph.call_function(torch.reshape if is_view else node.target, *arguments)
            return copies[node]

        graph.output(tuple(map(copy, self._site.calls[-1].nodes)))
        return torch.fx.GraphModule({}, graph), leaves[::-1]

    def _empty(self, node: FxNode) -> Any:
        """`_scaled_mm` insists on the strides that it has in the graph."""
        value, source = value_of(node), self._sources.get(node)
        strides = source.strides if source and self._site.problems[0].in_dtype != FLOAT8 else value.stride()
        return torch.empty_strided(value.shape, strides, dtype=value.dtype, device=value.device)

    def _inputs(self, cold: bool) -> list[Tensors]:
        """For successive calls. With a cold cache each has its own weights, and all share the activations."""
        random = _Random(self._site.device)
        roles = {
            origin: (call.problem, tensor)
            for call in self._site.calls
            for source, tensor in zip(
                call.sources, operator_of(call.problem).tensors(call.problem), strict=False
            )
            for origin in origins_of(source.node)
            if len(shape_of(origin)) == len(shape_of(source.node))  # unlike a folded norm's weight
        }

        def drawn(node: FxNode) -> Any:
            shape, dtype = shape_of(node), value_of(node).dtype
            values = random.like(*roles[node], shape, dtype) if node in roles else random.reals(shape, dtype)
            return with_strides(values, self._empty(node).stride())

        weights = [x for x in self._leaves if cold and is_input(under_views(x)[0])]
        size = sum(value_of(x).numel() * value_of(x).element_size() for x in weights)
        rounds = [{x: drawn(x) for x in self._leaves}]
        rounds += [
            rounds[0] | {x: drawn(x) for x in weights} for _ in range(_copies(size, random.device) - 1)
        ]
        given = [x for call in self._site.calls for x in call.sources if x.node not in self._own]
        return [tensors | {x: _as_given(x, tensors) for x in given} for tensors in rounds]


def _as_given(source: Source, tensors: Tensors) -> Any:
    """Only the graph's inputs would be copied on each call. Inductor writes the rest as a kernel wants it."""

    def value(node: FxNode) -> Any:
        return tensors[node] if node in tensors else node.target(*torch.fx.map_arg(node.args, value))

    is_an_input = under_views(origins_of(source.node)[0])[0].op == "placeholder"
    return value(source.node) if is_an_input else with_strides(value(source.node), source.strides)


def raced_rows(rows: range) -> int:
    """The middle of a range. cuBLAS takes block scales only for a multiple of four rows."""
    middle = rows[len(rows) // 2]
    return min(middle + -middle % 4, rows[-1])


def race_in_range(site: Site, rows: int, kernels: Sequence[Kernel], cold: bool) -> tuple[float, float]:
    """As `Race.run`, for a kernel of a range, against the operators that would run in its place."""
    (problem,), random = site.problems, _Random(site.device)
    keys = 0 if not problem.keys else rows if problem.keys == problem.rows else raced_rows(problem.keys)
    operator, static = operator_of(problem), problem.at(rows, keys)
    *inputs, output = tensors = operator.tensors(static)
    weights = [x for x in inputs if cold and x.name in operator.weights(problem)]
    rounds = [{x: random.like(static, x) for x in tensors}]
    copies = _copies(sum(x.bytes for x in weights), site.device)
    rounds += [rounds[0] | {x: random.like(static, x) for x in weights} for _ in range(copies - 1)]

    def way(run: Kernel) -> Callable[[Tensors], Any]:
        return lambda given: run([given[x] for x in inputs], given[output])

    ways, results = [way(*kernels), way(pytorch_kernel(problem))], []
    with torch.no_grad():
        for run in ways:
            run(rounds[0])
            results.append(rounds[0][output].clone())
            rounds[0][output].zero_()
        _require_agreement(*results)
        if function := pytorch_function(problem):  # a site that is left to PyTorch copies no result
            ways[1] = lambda given: function([given[x] for x in inputs])
        first, second = timed(ways, rounds, site)
    return first, second


class _Random:
    """Tensors like those on which kernels are tuned."""

    def __init__(self, device: Any) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0)

    def like(self, problem: Problem, tensor: Tensor, shape: Shape | None = None, dtype: Any = None) -> Any:
        if tensor.dtype == BOOL:  # a mask. PyTorch's kernels differ on a row that has no key.
            mask = self.reals(shape or tensor.shape, torch.float16) > -1
            mask[..., 0] = True
            return mask
        if tensor.dtype.is_integer:  # offsets, which must be valid
            given = operator_of(problem).structured_inputs(problem, np.random.default_rng(0))
            return torch.as_tensor(given[tensor.name], device=self.device)
        if shape is not None:
            return self.reals(shape, dtype, tensor.spread)
        values = self.reals(tensor.shape, getattr(torch, tensor.dtype.storage), tensor.spread)
        return with_strides(values, tensor.steps)

    def reals(self, shape: Shape, dtype: Any, spread: float = 1.0) -> Any:
        """With no spread, they are scales."""
        values = torch.empty(shape, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=self.device)
        if spread:
            return values.normal_(0, spread, generator=self._generator).to(dtype)
        return values.uniform_(1.1, 1.3, generator=self._generator).to(dtype)


def _copies(weight_bytes: int, device: Any) -> int:
    return min(COLD_SWEEPS * l2_bytes(device) // weight_bytes + 1, CALLS) if weight_bytes else 1


def _require_agreement(found: Any, expected: Any) -> None:
    if not (found.float() - expected.float()).norm() <= AGREEMENT * expected.float().norm():
        raise JobError("its kernel's result differs from PyTorch's")


def l2_bytes(device: Any) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


def timed(ways: Sequence[Callable[[Tensors], Any]], rounds: Sequence[Tensors], site: Site) -> list[float]:
    """The median seconds of a call in each way, from replays of CUDA graphs in alternation."""
    with torch.cuda.device(site.device):
        graphs = [_captured(way, rounds) for way in ways]
        first = [_replayed(graph) for graph in graphs]
        torch.cuda.synchronize()
        seconds = sum(start.elapsed_time(stop) for start, stop in first) / 1e3
        laps = [[*map(_replayed, graphs)] for _ in range(max(3, min(ROUNDS, int(LONGEST / seconds))))]
        torch.cuda.synchronize()
    return [statistics.median(a.elapsed_time(b) for a, b in x) / CALLS / 1e3 for x in zip(*laps, strict=True)]


def _captured(way: Callable[[Tensors], Any], rounds: Sequence[Tensors]) -> Any:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        way(rounds[0])  # Triton's and cuDNN's first calls choose their kernels
        graph.capture_begin(capture_error_mode="thread_local")  # torch.cuda.graph would also collect garbage
        try:
            for number in range(CALLS):
                way(rounds[number % len(rounds)])
        finally:
            graph.capture_end()
    stream.synchronize()
    return graph


def _replayed(graph: Any) -> tuple[Any, Any]:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    stop.record()
    return start, stop
