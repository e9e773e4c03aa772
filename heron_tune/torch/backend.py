"""The torch.compile backend: Inductor, after products, attention and norms are handed to tuned kernels."""

import contextlib
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import compile_fx as inductor

from heron_tune.config import settings_from, values
from heron_tune.config.settings import KEYS
from heron_tune.schedules.ops.problem import ROW_OPERATORS, Problem

from . import kernels
from .attention import simplify_attention
from .cases import name_of
from .freezing import compile_frozen
from .graph import Site, Unfit, sites_in
from .graph.views import aten
from .outcomes import Outcome, Report
from .padding import UnpadRows
from .rewriting import Rewriter
from .rotary import simplify_rotary
from .selection import Choice, Selection

logger = logging.getLogger("heron_tune")

DEFAULT_BUDGET = 60.0  # seconds
# A graph may be the first of several, so it takes no more of the budget than its problems can use.
OPENING_SECONDS, SECONDS_FOR_EACH, SECONDS_FOR_A_RANGE = 10.0, 10.0, 60.0
SHARE_FOR_A_NORM = 0.3  # of those, as its space is small
_FLAGS = {"freeze": False, "fuse": True, "retune": False}
_JOINT_PASS = "joint_custom_post_pass"  # Inductor has room for one, and a user's own comes first


class Compilation:
    """One model's graphs, which share their options, a time budget and a report."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        """Raises InputError for a bad option. Inductor's own options are passed on to it."""
        known = torch._inductor.list_options()
        self._inductor = {key: x for key, x in options.items() if key in known}
        own = {key: x for key, x in options.items() if key not in known}
        given = values.keyed(own, (*_FLAGS, "max_rows", "out", *KEYS))
        flags = {}
        for key, default in _FLAGS.items():
            with values.located(key):
                flags[key] = values.flag(given.pop(key, default))
        self._freeze, self._fuse, self._retune = flags.values()
        with values.located("max_rows"):
            self._max_rows = None if (most := given.pop("max_rows", None)) is None else values.whole(most)
        self._settings = {"out_name" if key == "out" else key: x for key, x in given.items()}
        if self._settings.get("time_budget") == 0:  # only what the library has
            self.seconds_left = float(self._settings.pop("time_budget"))
        else:
            self.seconds_left = settings_from(self._settings).time_budget or DEFAULT_BUDGET
        for code in settings_from(self._settings).user_code:
            if not code.is_in_a_file:
                raise code.fault("the backend tunes in another process, so give it as FILE.py:NAME")
        self.outcomes: list[Outcome] = []
        self._retuned: set[object] = set()

    def __call__(self, module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._fuse:
            simplify_attention(module)
        if self._freeze and not torch.is_grad_enabled():
            return compile_frozen(module, inputs, functools.partial(self._compile, freezing=True))
        return self._compile(module, inputs)

    def _compile(self, module: Any, inputs: Sequence[Any], **patches: Any) -> Callable[..., Any]:
        # On a CPU, which `workload` may trace on, Inductor would otherwise fold weights in another way.
        patches |= {"cpp.weight_prepack": False, "cpp.enable_concat_linear": True} if patches else {}
        if self._fuse and not (self._inductor.get(_JOINT_PASS) or getattr(inductor.config, _JOINT_PASS)):
            patches[_JOINT_PASS] = UnpadRows()
        # AOTAutograd's cache knows nothing of our rewriting. Inductor's own sees the rewritten graph.
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return inductor.compile_fx(module, inputs, self._compile_aten, self._inductor | patches)  # type: ignore[no-any-return]

    def _compile_aten(self, module: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
        """Inductor calls this with each inference, forward and backward graph."""
        with torch.utils._python_dispatch._disable_current_modes():
            inductor.record_original_output_strides(module)
            found = sites_in(module.graph, self._fuse, self._max_rows)
            has_backward = not (keywords.get("is_inference") or keywords.get("is_backward"))
            replaced = self.rewrite(module, found, 1 / 3 if has_backward else 1)
            if self._fuse:
                simplify_rotary(module)
        if any(call.is_channels_last for site in replaced for call in site.calls):
            keywords["layout_opt"] = bool(
                module.graph.find_nodes(op="call_function", target=aten.convolution.default)
            )
        return self.lower(module, inputs, **keywords)

    def lower(self, module: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
        return inductor.compile_fx_inner(module, inputs, **keywords)

    def rewrite(self, module: Any, found: Sequence[Site | Unfit], share: float) -> list[Site]:
        """Returns the sites that it has replaced. Tuning may take that `share` of the time that is left."""
        by_device = defaultdict(list)
        for site in (x for x in found if isinstance(x, Site)):
            by_device[site.device].append(site)
        choices: dict[Site, Choice] = {}
        for number, sites in enumerate(by_device.values()):
            choices |= zip(sites, self._choose(sites, share / (len(by_device) - number)), strict=True)

        rewriter = Rewriter(module)
        for site, choice in choices.items():
            if choice.kernels:
                rewriter.replace(site, choice.kernels)
        rewriter.finish()
        outcomes: list[Outcome] = []
        for x in found:
            outcomes += choices[x].outcomes if isinstance(x, Site) else [Outcome(x.label, reason=x.reason)]
        self.outcomes += outcomes
        _outcomes.extend(outcomes)
        if outcomes:
            logger.info("%s", Report.of(outcomes))
        return [site for site, choice in choices.items() if choice.kernels]

    def _choose(self, sites: Sequence[Site], share: float) -> list[Choice]:
        if not (hardware := kernels.hardware_of(device := sites[0].device)):
            reason = f"it is on {device}, which is no GPU that heron-tune can use"
            return [Choice([Outcome(name_of(x), x.flops, reason=reason)]) for x in sites]
        with contextlib.closing(Selection(sites, hardware, self._settings)) as selection:
            problems = [x for x in selection.untuned(self._retune) if (x, device) not in self._retuned]
            if problems and self.seconds_left > 0:
                started = time.monotonic()
                enough = OPENING_SECONDS + sum(_seconds_for(x) for x in problems)
                selection.tune(problems, min(self.seconds_left * share, enough), self._retune)
                self.seconds_left -= time.monotonic() - started
                self._retuned |= {(x, device) for x in problems}
            return selection.choices()


def _seconds_for(problem: Problem) -> float:
    seconds = SECONDS_FOR_A_RANGE if problem.rows else SECONDS_FOR_EACH
    return seconds * SHARE_FOR_A_NORM if problem.op in ROW_OPERATORS else seconds


_outcomes: list[Outcome] = []
_compilations: list[tuple[Mapping[str, Any], Compilation]] = []


def compile_graph(
    module: Any, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The backend "heron_tune". PyTorch gives it the same `options` object for every graph of one model."""
    if not options:
        return Compilation(torch._inductor.list_mode_options(mode) if mode else {})(module, inputs)
    if not (compilation := next((x for given, x in _compilations if given is options), None)):
        _compilations.append((options, compilation := Compilation(options)))
    return compilation(module, inputs)


def report() -> Report:
    """What became of each product in the graphs that this process has compiled with the backend."""
    return Report.of(_outcomes)
