"""Bring each operand into a form that TMA can read: where it lies if possible, and else packed."""

import dataclasses

from ...dag import Contraction, Fold, Operand
from ...dag.joining import joined, with_joined_epilogue
from ...dag.packing import by_taps, packed, taps_of
from ...dag.strips import in_strips
from ...errors import InputError
from ...instructions import Instruction
from ...lowering.layout import CHUNK
from .tensor_maps import Tiled, tma_view_of
from .wgmma import PANEL_ROW

MOST_PADDING = 4 / 3  # beyond this, a packed copy costs less than the wasted arithmetic
NARROWEST_TILE = 32  # likewise, where a concatenation's pieces would need a narrower one


def readable_by_tma(product: Contraction, instruction: Instruction) -> Contraction:
    size = instruction.operand.size

    def readable(x: Operand) -> Operand:
        if x.axis and product.quantization:  # whose layout was made for it
            return x
        usable = instruction.transposes or not x.transposed
        in_place = [x, _in_whole_panels(x)] if usable else []
        if found := next(filter(tma_view_of, in_place), None):
            return found
        whole = joined(x, PANEL_ROW // size if x.transposed else NARROWEST_TILE) if usable else None
        if whole and all(isinstance(tma_view_of(piece), Tiled) for piece in whole.pieces):
            return whole
        if tma_view_of(copy := packed(x, CHUNK // size)):
            return copy
        raise InputError(f"the hopper family cannot take {x.name}: TMA cannot walk through its windows")

    if product.more and not product.quantization:
        return _laid_out_alike(product, instruction)
    if (strips := in_strips(product, CHUNK // size)) and all(map(tma_view_of, strips.operands)):
        return with_joined_epilogue(strips)
    if taps_of(product):
        product = by_taps(product, PANEL_ROW // size)
    return with_joined_epilogue(product.map_operands(readable))


def _laid_out_alike(product: Contraction, instruction: Instruction) -> Contraction:
    """One wgmma serves both terms of a dual product. So if one's weights lie along k, the other's must."""

    def in_place(x: Operand) -> bool:
        return isinstance(tma_view_of(x), Tiled) and (instruction.transposes or not x.transposed)

    transposes = all(x.transposed and in_place(x) for x in product.operands[1:])

    def readable(x: Operand) -> Operand:
        is_alike = x.axis == 0 or x.transposed == transposes
        return x if is_alike and in_place(x) else packed(x, CHUNK // x.dtype.size)

    product = product.map_operands(readable)
    if not all(map(tma_view_of, product.operands)):
        raise InputError(f"the hopper family cannot take {product.name}: TMA cannot read its operands")
    return product


def _in_whole_panels(x: Operand) -> Operand:
    """Pad each contiguous run of positions, such as an image's pixels, so that no panel spans two."""
    if not (x.transposed and x.in_memory):
        return x
    axes, offset = [axis for axis in x.position.axes if axis.extent > 1], x.in_memory.offset
    run = x.position.dimensions(offset)[-1].extent if axes else 1
    first = next(n for n in range(len(axes) + 1) if Fold.of(axes[n:]).run == run)
    outer = [axis for axis in x.position.axes if axis not in axes[first:]]
    padded = Fold.of(axes[first:], outer, PANEL_ROW // x.dtype.size)
    return dataclasses.replace(x, position=padded) if padded.pitch <= MOST_PADDING * run else x
