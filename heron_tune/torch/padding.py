"""Take back the rows that Inductor adds to matrix products, before it or we look for anything to fuse.

Inductor pads each odd size of a product if that wins a timing. Further rows align nothing in a row-major
operand, and they would stand between the product and its siblings, its norm and its gate.
"""

import contextlib
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass

from heron_tune.support.version import __version__

from .graph.layouts import UnfitError
from .graph.views import FxNode, aten, is_row_major, operator_of, shape_of, strides_of, value_of


class UnpadRows(CustomGraphPass):  # type: ignore[misc]
    """The last of Inductor's passes over the joint graph. A product whose depth is padded stays as it is."""

    def __call__(self, graph: Any) -> None:
        for product in [x for x in graph.nodes if x.target in (aten.mm.default, aten.addmm.default)]:
            with contextlib.suppress(UnfitError):
                if _has_padded_rows(product):
                    _unpad(product)

    def uuid(self) -> str:
        return f"heron-tune {__version__}"


def _has_padded_rows(product: FxNode) -> bool:
    *bias, padded, _ = product.args
    if operator_of(padded) is not aten.constant_pad_nd or len(product.users) != 1:
        return False
    (crop,), (rows, widths, *_) = product.users, padded.args
    return (
        list(widths[:-1]) == [0, 0, 0]
        and operator_of(crop) is aten.slice
        and crop.args[1:] == (0, 0, -widths[-1])
        and shape_of(crop)[0] == shape_of(rows)[0]
        and is_row_major(rows, strides_of(rows))
        and all(shape_of(x)[:-1] in ((), (1,)) for x in bias)
    )


def _unpad(product: FxNode) -> None:
    (crop,), padded = product.users, product.args[-2]
    product.update_arg(len(product.args) - 2, padded.args[0])
    product.meta["val"] = value_of(crop).clone()
    crop.replace_all_uses_with(product)
    product.graph.erase_node(crop)
    if not padded.users:
        product.graph.erase_node(padded)
