"""Decide which kernel takes over which nodes of a graph: first norms, then products, then attention."""

import itertools
from typing import Any

from heron_tune.schedules.ops import operator_of as our_operator
from heron_tune.schedules.ops.problem import Shape

from .attention import ATTENTIONS, attention_call
from .built_ins import with_range
from .calls import Call, call_of
from .convolutions import split_gradients
from .epilogues import bare, is_generated
from .layouts import UnfitError
from .norms import Norm, norm_call, norms_in, pays_to_fold, with_folded, with_residuals
from .product_sites import ProductFinder, is_product
from .products import matrix_product
from .sites import Site, Unfit
from .views import FxNode, aten, input_shapes, is_input, operator_of, readers_of, under_views, value_of


def sites_in(graph: Any, fuse: bool = True, max_rows: int | None = None) -> list[Site | Unfit]:
    """Every product of a functional ATen graph, and with `fuse` every attention and norm, in its order."""
    split_gradients(graph)
    return _Finder(graph, fuse, max_rows).sites()


class _Finder:
    def __init__(self, graph: Any, fuse: bool, max_rows: int | None) -> None:
        nodes = list(graph.nodes)
        self._fuse, self._max_rows, self._products = fuse, max_rows, [x for x in nodes if is_product(x)]
        # A kernel runs where its last step stood, so it must not move past a write to what it reads.
        self._taken: set[FxNode] = set(itertools.dropwhile(lambda x: not _writes(x), nodes))
        # as_strided sees where elements lie in their storage, which cropping and joining change.
        self._may_restride = not any("as_strided" in str(x.target) for x in nodes)
        others = [x for x in nodes if fuse and self._may_restride and x not in self._taken]
        self._attentions = [x for x in others if operator_of(x) in ATTENTIONS]
        self._norms = [x for x in norms_in(others) if x.end not in self._taken]
        self._folded: dict[FxNode, Norm] = {}  # by the products that read them

    def sites(self) -> list[Site | Unfit]:
        """The norms claim their steps first, so that products take the steps up to them."""
        unfolded = [x for x in self._norms if not self._folds(x)]
        norms = {x: self._norm_site(x) for x in with_residuals(unfolded)}
        for norm in (*self._folded.values(), *(x for x in norms if isinstance(norms[x], Site))):
            self._taken.update(norm.steps)
        found = ProductFinder(
            self._products,
            self._taken,
            self._folded,
            fuse=self._fuse,
            may_restride=self._may_restride,
            max_rows=self._max_rows,
        ).sites()
        calls = [call for x in found.values() if isinstance(x, Site) for call in x.calls]
        joined_strides = {node: x.strides for x in calls if len(x.nodes) > 1 for node in x.nodes}
        found |= {x: self._attention_site(x, joined_strides) for x in self._attentions}
        stored = {x.nodes[0] for x in calls} | {x.end for x in norms}
        stored |= {under_views(x.node)[0] for call in calls for x in call.sources}
        for norm, site in norms.items():
            if isinstance(site, Site) and not all(_is_stored(x, stored) for x in norm.rows):
                site = Unfit(_label(norm), "Inductor fuses it with the steps before it")
            found[norm.end] = site
        return [found[x] for x in sorted(found)]

    def _attention_site(self, node: FxNode, known: dict[FxNode, Shape]) -> Site | Unfit:
        try:
            return _lone(attention_call(node, known, self._max_rows))
        except UnfitError as reason:
            return Unfit(f"attention {input_shapes(node)}", str(reason))

    def _norm_site(self, norm: Norm) -> Site | Unfit:
        if all(map(is_generated, readers_of(norm.end))):
            return Unfit(_label(norm), "Inductor fuses it with the steps after it")
        try:
            return _lone(norm_call(norm, self._max_rows))
        except UnfitError as reason:
            return Unfit(_label(norm), str(reason))

    def _folds(self, norm: Norm) -> bool:
        """If it is an RMSNorm that only products of frozen weights read, it is left to them."""
        if norm.op != "rms_norm":
            return False
        readers = readers_of(norm.end, aten.constant_pad_nd)
        if not all(operator_of(x) in (aten.mm, aten.addmm) for x in readers):
            return False
        try:
            products = [with_folded(norm, matrix_product(x, self._may_restride)) for x in readers]
            for product in products:
                call_of(product := with_range(product, self._max_rows), bare(product))
            if not pays_to_fold(norm, sum(x.space.spatial[1] for x in products), self._max_rows):
                return False
        except UnfitError:
            return False
        self._folded |= dict.fromkeys(readers, norm)
        return True


def _lone(call: Call) -> Site:
    return Site(our_operator(call.problem).flops(call.problem), (call,))


def _label(norm: Norm) -> str:
    return f"{norm.op} {list(value_of(norm.x).shape)}"


def _is_stored(node: FxNode, by_ours: set[FxNode]) -> bool:
    """Whether it is in memory anyway, so that reading it takes no further launch of Inductor's."""
    base, _ = under_views(node)
    if base in by_ours or is_input(base) or is_product(base):
        return True
    return any(x.op == "output" or is_product(x) for x in readers_of(base))


def _writes(node: FxNode) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))
