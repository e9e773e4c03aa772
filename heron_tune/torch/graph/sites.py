"""Decide which kernel takes over which nodes of a graph."""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import getitem
from typing import Any

from heron_tune.schedules.ops import operator_of as our_operator
from heron_tune.schedules.ops.problem import Problem, Shape

from .attention import ATTENTIONS, attention_call
from .built_ins import concatenated, concatenation_key, reader_of, with_range
from .calls import Call, call_of, dual_call
from .convolutions import convolution_product
from .epilogues import Epilogue, bare, epilogues_of, is_free_for_inductor, is_generated
from .layouts import UnfitError, dense_order
from .norms import Norm, norm_call, norms_in, pays_to_fold, with_folded, with_residuals
from .products import MATRIX_PRODUCTS, Product, cropped, joined, matrix_part, matrix_product
from .views import (
    FxNode,
    aten,
    is_input,
    is_reshape,
    is_view,
    is_widening,
    operator_of,
    shape_of,
    strides_of,
    under_views,
    value_of,
)

MOST_JOINED = 4
JOINED_WIDTH = 64  # each joined weight has a multiple of this many columns, so that tiles stay within one


@dataclass(frozen=True)
class Site:
    """A part of a graph that our kernels may replace: all of it, or none."""

    flops: int
    calls: tuple[Call, ...]  # in order; the graph reads only the last one's nodes

    @property
    def problems(self) -> tuple[Problem, ...]:
        return tuple(x.problem for x in self.calls)

    @property
    def device(self) -> Any:
        return value_of(self.calls[0].nodes[0]).device


@dataclass(frozen=True)
class Unfit:
    """A product, an attention or a norm that is left to PyTorch without a race."""

    label: str
    reason: str


def sites_in(graph: Any, fuse: bool = True, max_rows: int | None = None) -> list[Site | Unfit]:
    """Every product of a functional ATen graph, and with `fuse` every attention and norm, in its order."""
    _split_convolution_gradients(graph)
    return _Finder(graph, fuse, max_rows).sites()


class _Finder:
    def __init__(self, graph: Any, fuse: bool, max_rows: int | None) -> None:
        nodes = list(graph.nodes)
        self._fuse, self._max_rows, self._products = fuse, max_rows, [x for x in nodes if _is_product(x)]
        # A kernel runs where its last step stood, so it must not move past a write to what it reads.
        self._taken: set[FxNode] = set(itertools.dropwhile(lambda x: not _writes(x), nodes))
        # as_strided sees where elements lie in their storage, which cropping and joining change.
        self._may_restride = not any("as_strided" in str(x.target) for x in nodes)
        # One convolution alone would spend more on changing layouts than it gains.
        self._channels_last = sum(map(_is_convolution, self._products)) > 1
        self._joinable: dict[Hashable, list[Product]] = defaultdict(list)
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
        found = self._product_sites()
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
            return Unfit(f"attention {' '.join(_shapes(node))}", str(reason))

    def _norm_site(self, norm: Norm) -> Site | Unfit:
        if all(map(is_generated, _readers(norm.end))):
            return Unfit(_label(norm), "Inductor fuses it with the steps after it")
        try:
            return _lone(norm_call(norm, self._max_rows))
        except UnfitError as reason:
            return Unfit(_label(norm), str(reason))

    def _folds(self, norm: Norm) -> bool:
        """If it is an RMSNorm that only products of frozen weights read, it is left to them."""
        if norm.op != "rms_norm":
            return False
        readers = _readers(norm.end, aten.constant_pad_nd)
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

    def _product_sites(self) -> dict[FxNode, Site | Unfit]:
        found: dict[FxNode, Site | Unfit] = {}
        while self._products:
            node = self._products.pop()  # a step that two products feed goes to the later one
            try:
                found[node] = self._site(node)
            except UnfitError as reason:
                found[node] = Unfit(_described(node), str(reason))
        for group in self._joinable.values():
            for start in range(0, len(group) - 1, MOST_JOINED):
                with contextlib.suppress(UnfitError):
                    parts = group[::-1][start : start + MOST_JOINED]
                    join = joined if parts[0].is_definable else concatenated
                    product = self._finished(parts[0].nodes[0], join(parts))
                    found[product.nodes[0]] = _site([product], [call_of(product, bare(product))])
                    for node in product.nodes[1:]:
                        del found[node]
        return found

    def _site(self, node: FxNode) -> Site:
        if node in self._taken:
            raise UnfitError("it comes after a write to one of the graph's inputs")
        product, may_join = self._product(node), self._fuse and self._may_restride
        if may_join and (gated := self._gated_halves(node) or self._dual_with_a_sibling(node, product)):
            return gated
        call, epilogue = self._fused(product, self._taken)
        self._taken |= epilogue.steps
        key_of = _join_key if product.is_definable else concatenation_key
        if may_join and epilogue.end is node and (key := key_of(product)):
            self._joinable[key].append(product)
        return _site([product], [call])

    def _product(self, node: FxNode) -> Product:
        if _is_convolution(node):
            return convolution_product(node, self._channels_last)
        product = reader(node) if (reader := reader_of(node)) else matrix_product(node, self._may_restride)
        return self._finished(node, product)

    def _finished(self, node: FxNode, product: Product) -> Product:
        norm = self._folded.get(node)
        return with_range(with_folded(norm, product) if norm else product, self._max_rows)

    def _fused(self, product: Product, taken: set[FxNode]) -> tuple[Call, Epilogue]:
        """With the longest epilogue that is worth a kernel's while."""
        for epilogue in epilogues_of(product, taken)[:-1] if self._fuse else ():
            if is_free_for_inductor(epilogue, taken):
                break
            with contextlib.suppress(UnfitError):
                return call_of(product, epilogue), epilogue
        return call_of(product, bare(product)), bare(product)

    def _dual_with_a_sibling(self, node: FxNode, product: Product) -> Site | None:
        """With an earlier product of the same input."""
        if not product.built_in or product.built_in.problem.op != "gemm":
            return None
        for other in _readers(product.normed or product.factors[0].detail.node, aten.constant_pad_nd):
            if other.target is node.target and other in self._products:
                with contextlib.suppress(UnfitError):
                    if dual := self._dual([self._product(other), product]):
                        self._products.remove(other)
                        return dual
        return None

    def _gated_halves(self, node: FxNode) -> Site | None:
        """activation(one half) * the other. Where no dual_gemm states it, two kernels do."""
        try:
            halves = [self._finished(node, matrix_part(node, *x)) for x in _halves(node)]
        except UnfitError:
            return None
        return self._dual(halves) or self._gated_pair(halves)

    def _dual(self, products: Sequence[Product]) -> Site | None:
        """activation(one) * the other, as in SwiGLU."""
        for gate, gated in itertools.permutations(products, 2):
            for last, gating in self._named(gated):
                if len(last.problem.epilogue) > 1 and is_free_for_inductor(gating, self._taken):
                    continue
                for first, activation in self._named(gate):
                    if _is_only_read_in(activation.end, gating) and not activation.steps & gating.steps:
                        with contextlib.suppress(UnfitError):
                            call = dual_call(first, last)
                            self._taken |= gating.steps | activation.steps
                            return _site(products, [call])
        return None

    def _named(self, product: Product) -> Iterator[tuple[Call, Epilogue]]:
        """With each epilogue that is made of named steps, the longest first."""
        for epilogue in epilogues_of(product, self._taken)[:-1]:
            with contextlib.suppress(UnfitError):
                yield call_of(dataclasses.replace(product, is_definable=False), epilogue), epilogue

    def _gated_pair(self, products: Sequence[Product]) -> Site | None:
        """These leave no pointwise launch behind either, and take any activation."""
        for first, second in itertools.permutations([x for x in products if x.is_definable], 2):
            with contextlib.suppress(UnfitError):
                last, gating = self._fused(second, self._taken)
                gate, activation = self._fused(first, self._taken | gating.steps)
                if len(activation.steps) > 1 and all(x in gating.steps for x in activation.end.users):
                    self._taken |= gating.steps | activation.steps
                    return _site(products, [gate, last])
        return None


def _site(products: Sequence[Product], calls: Sequence[Call]) -> Site:
    flops = sum(2 * math.prod(x.space.spatial + x.space.reduced) for x in products)
    if rows := calls[0].problem.rows:
        flops = flops // products[0].space.spatial[0] * rows[-1]
    return Site(flops, tuple(calls))


def _lone(call: Call) -> Site:
    return Site(our_operator(call.problem).flops(call.problem), (call,))


def _label(norm: Norm) -> str:
    return f"{norm.op} {list(value_of(norm.x).shape)}"


def _readers(node: FxNode, *past: Any) -> list[FxNode]:
    """Through any views, and any steps with those operators."""
    return [
        x
        for user in node.users
        for x in (_readers(user, *past) if is_view(user) or operator_of(user) in past else [user])
    ]


def _is_stored(node: FxNode, by_ours: set[FxNode]) -> bool:
    """Whether it is in memory anyway, so that reading it takes no further launch of Inductor's."""
    base, _ = under_views(node)
    if base in by_ours or is_input(base) or _is_product(base):
        return True
    return any(x.op == "output" or _is_product(x) for x in _readers(base))


def _is_only_read_in(node: FxNode, epilogue: Epilogue) -> bool:
    return all(
        x in epilogue.steps or ((is_view(x) or is_widening(x)) and _is_only_read_in(x, epilogue))
        for x in node.users
    )


def _join_key(product: Product) -> Hashable:
    """Equal for products that can be one launch, and None for one that cannot join any."""
    (node,) = product.nodes
    if operator_of(node) not in (aten.mm, aten.addmm) or node.kwargs:
        return None
    *bias, _, weight = node.args
    (rows, columns), left = product.space.spatial, product.factors[0]
    order = dense_order(shape_of(weight), strides_of(weight))
    if columns % JOINED_WIDTH or not order or any(shape_of(x) != (columns,) for x in bias):
        return None
    if not all(is_input(under_views(x)[0]) for x in (*bias, weight)):
        return None  # it might depend on one of the other products
    is_by_rows = left.args[-1] == product.space.digits[-1]
    return left.detail, rows, product.space.reduced, is_by_rows, tuple(order), len(bias)


def _halves(node: FxNode) -> list[tuple[FxNode, int]]:
    """If the product is only split into two groups of columns: each, and its first column."""
    split, *others = (result := cropped(node)).users
    while not others and split.users and is_reshape(split) and shape_of(split)[-1:] == shape_of(result)[-1:]:
        split, *others = split.users
    if (
        others
        or operator_of(node) is not aten.mm
        or operator_of(split) not in (aten.split, aten.split_with_sizes)
    ):
        return []
    parts = sorted(split.users, key=lambda x: x.args[1])
    if (
        len(split.meta["val"]) != 2
        or [x.args[1] for x in parts] != [0, 1]
        or split.args[2:] not in ((len(shape_of(parts[0])) - 1,), (-1,))
    ):
        return []
    return [(parts[0], 0), (parts[1], shape_of(parts[0])[-1])]


def _is_product(node: FxNode) -> bool:
    is_matrix_product = operator_of(node) in MATRIX_PRODUCTS or reader_of(node)
    return bool(node.users and (is_matrix_product or _is_convolution(node)))


def _is_convolution(node: FxNode) -> bool:
    if node.target is getitem:
        return operator_of(node.args[0]) is aten.convolution_backward and node.args[1] < 2
    return operator_of(node) is aten.convolution


def _writes(node: FxNode) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _split_convolution_gradients(graph: Any) -> None:
    """Give each gradient a node of its own, so that either can be replaced. cuDNN runs them apart anyway."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        for user in list(node.users):
            mask = [place == user.args[1] for place in range(3)]
            with graph.inserting_before(node):
                own = graph.node_copy(node)
            own.update_arg(len(node.args) - 1, mask)
            own.meta["val"] = tuple(
                x if wanted else None for x, wanted in zip(node.meta["val"], mask, strict=True)
            )
            user.update_arg(0, own)
        graph.erase_node(node)


def _described(node: FxNode) -> str:
    node = node.args[0] if node.target is getitem else node
    return f"{operator_of(node).__name__} {' '.join(_shapes(node))}"


def _shapes(node: FxNode) -> Iterator[str]:
    for x in node.all_input_nodes:
        if hasattr(value := x.meta.get("val"), "shape"):
            yield str(list(value.shape))
