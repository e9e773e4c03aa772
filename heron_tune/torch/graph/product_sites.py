"""Decide which steps each product's kernel takes over, and which products share a kernel."""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from operator import getitem

from .built_ins import concatenated, concatenation_key, reader_of, with_range
from .calls import Call, call_of, dual_call
from .convolutions import convolution_product, is_convolution
from .epilogues import Epilogue, bare, epilogues_of, is_free_for_inductor, is_only_read_in
from .layouts import UnfitError
from .norms import Norm, with_folded
from .products import MATRIX_PRODUCTS, Product, halves_of, join_key, joined, matrix_part, matrix_product
from .sites import Site, Unfit
from .views import FxNode, aten, input_shapes, operator_of, readers_of

MOST_JOINED = 4


def is_product(node: FxNode) -> bool:
    is_matrix_product = operator_of(node) in MATRIX_PRODUCTS or reader_of(node)
    return bool(node.users and (is_matrix_product or is_convolution(node)))


class ProductFinder:
    """`taken` are the steps that no product may claim, and `folded` the norms that products apply."""

    def __init__(
        self,
        products: Sequence[FxNode],
        taken: Set[FxNode],
        folded: Mapping[FxNode, Norm],
        *,
        fuse: bool,
        may_restride: bool,
        max_rows: int | None,
    ) -> None:
        self._products, self._taken, self._folded = list(products), set(taken), folded
        self._fuse, self._may_restride, self._max_rows = fuse, may_restride, max_rows
        # One convolution alone would spend more on changing layouts than it gains.
        self._channels_last = sum(map(is_convolution, products)) > 1
        self._joinable: dict[Hashable, list[Product]] = defaultdict(list)

    def sites(self) -> dict[FxNode, Site | Unfit]:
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
        key_of = join_key if product.is_definable else concatenation_key
        if may_join and epilogue.end is node and (key := key_of(product)):
            self._joinable[key].append(product)
        return _site([product], [call])

    def _product(self, node: FxNode) -> Product:
        if is_convolution(node):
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
        for other in readers_of(product.normed or product.factors[0].detail.node, aten.constant_pad_nd):
            if other.target is node.target and other in self._products:
                with contextlib.suppress(UnfitError):
                    if dual := self._dual([self._product(other), product]):
                        self._products.remove(other)
                        return dual
        return None

    def _gated_halves(self, node: FxNode) -> Site | None:
        """activation(one half) * the other. Where no dual_gemm states it, two kernels do."""
        try:
            halves = [self._finished(node, matrix_part(node, *x)) for x in halves_of(node)]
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
                    if is_only_read_in(activation.end, gating) and not activation.steps & gating.steps:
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


def _described(node: FxNode) -> str:
    node = node.args[0] if node.target is getitem else node
    return f"{operator_of(node).__name__} {input_shapes(node)}"
