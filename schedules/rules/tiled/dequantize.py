"""Stages `B.shared` and `B.shared.*.matrix_a` of quantised weights: they stay packed until they are used.

before:  B[j, k] = (code[j, k] - zero[j, k // group]) * scale[j, k // group]
after:   slot = the tile's words and scales, as they lie in memory
         for each few fragments: load their words and scales;  convert each in registers;  multiply
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...aliases import Buffer, Index, IRExpr
from ...dag import Operand
from ...dtypes import BFLOAT16, INT32, DType
from ...geometry import Load
from ...hardware import WARP
from ...lowering.layout import CHUNK
from ...lowering.writer import KernelWriter
from ...ops.problem import Shape
from ...ops.quantization import FRAGMENT_K, STRIP, PackedLayout, scales_name
from ...plan import Stage
from ...shared_memory import SharedBuffer
from ...space import Expr, Term, maximum
from .fragments import Fragments
from .rows import OutputTile

WORD = 4  # bytes
FRAGMENT_REGISTERS = 4


@dataclass(frozen=True)
class PackedPart:
    """The words or the scales: a tensor [strip, run, element], of which a slot holds `runs` of each strip."""

    tensor: str
    dtype: DType
    shape: Shape
    run_k: int  # the k that one run covers; 0 for all of it
    runs: Term
    buffer: SharedBuffer

    @property
    def run_bytes(self) -> int:
        return self.shape[-1] * self.dtype.size

    def run_at(self, k: Index) -> Index:
        return k // self.run_k if self.run_k else 0


class PackedTiles:
    """The slots of one packed operand. A family fills them in its own way."""

    def __init__(
        self,
        stage: Stage,
        x: Operand,
        fragments: Fragments,
        tile_j: Expr,
        tile_k: Expr,
        slots: Expr,
        alignment: int = CHUNK,
    ) -> None:
        self.operand, self.strips = x, tile_j // STRIP
        layout = _packed_layout(fragments)
        group = layout.stored_group
        blocks = stage.derive("blocks", tile_k // layout.block_k)
        groups = stage.derive("groups", maximum(tile_k // group, 1) if group else 1)
        stage.require(tile_k % layout.block_k == 0, "a k tile is whole blocks of the packed layout")

        def part(tensor: str, dtype: DType, shape: Shape, run_k: int, runs: Term, label: str) -> PackedPart:
            size = stage.derive(label, self.strips * runs * (shape[-1] * dtype.size) * slots)
            return PackedPart(tensor, dtype, shape, run_k, runs, stage.shared_buffer(size, alignment))

        self.words = part(x.name, INT32, layout.shapes[0], layout.block_k, blocks, "bytes")
        self.scales = part(scales_name(x.name), x.dtype, layout.shapes[1], group, groups, "scale_bytes")
        self.parts = self.words, self.scales
        self.slot_bytes = sum(self.strips * x.runs * x.run_bytes for x in self.parts)

    def geometry(self, evict_first: Term = 0) -> Load[Term]:
        size, row_bytes = self.operand.dtype.size, self.words.runs * self.words.run_bytes
        return Load(self.slot_bytes // size, row_bytes, row_bytes, CHUNK // size, 1, evict_first=evict_first)

    def strip_at(self, tile: OutputTile) -> IRExpr:
        return tile.origin[1] // STRIP

    def address(
        self, w: KernelWriter, part: PackedPart, slot: Index, strip: Index, run: Index, byte: Index
    ) -> IRExpr:
        strips, runs = w.at[self.strips], w.at[part.runs]
        return w.shared(part.buffer, ((slot * strips + strip) * runs + run) * part.run_bytes, byte)


@dataclass(frozen=True)
class Loaded:
    """A lane's words and scales for `depth` of k, for each of its warp's strips."""

    tiles: PackedTiles
    words: Buffer
    scales: Buffer


class Dequantizer:
    """Turns a slot of packed weights into X's fragments, `depth` of k at a time."""

    def __init__(self, stage: Stage, layout: Fragments, depths: Sequence[int]) -> None:
        self._layout = layout
        self.depth = depth = stage.knob("k", depths, "the k of the weights that a lane loads at a time")
        self._packed = packed = _packed_layout(layout)
        self._fragment_words, self._scale_words = packed.bits // 4, 1 + packed.zero_points
        self._words = stage.derive("words", depth // FRAGMENT_K * self._fragment_words)
        self._groups: Term = maximum(depth // packed.stored_group, 1) if packed.stored_group else 1
        strips = layout.m_tiles * layout.product.terms
        self.registers = stage.derive("registers", strips * (self._words + self._groups * self._scale_words))
        self.converted = strips * (depth // FRAGMENT_K) * FRAGMENT_REGISTERS  # what all of that becomes

    def allocate(self, w: KernelWriter, tiles: PackedTiles) -> Loaded:
        name, strips = tiles.operand.name, w.at[self._layout.m_tiles]
        return Loaded(
            tiles,
            w.registers(f"{name}_words", strips * w.at[self._words], "int32"),
            w.registers(f"{name}_scale_words", strips * w.at[self._groups] * self._scale_words, "int32"),
        )

    def load(self, w: KernelWriter, into: Loaded, warp: IRExpr, slot: IRExpr, k: Index) -> None:
        """`k` counts within the slot."""
        tiles, words, groups = into.tiles, w.at[self._words], w.at[self._groups]
        vector = min(words, CHUNK // WORD)
        with w.unrolled("m_tile", w.at[self._layout.m_tiles]) as m_tile:
            strip = self._layout.corner(w, warp, m_tile * w.at[self._layout.across])[0] // STRIP
            with w.unrolled("vector", words // vector) as number:
                byte = (k // FRAGMENT_K * self._fragment_words + number * vector) * WORD
                source = tiles.address(
                    w, tiles.words, slot, strip, byte // CHUNK, w.lane * CHUNK + byte % CHUNK
                )
                w.call(f"load_words<{vector}>", into.words.ptr_to([m_tile * words + number * vector]), source)
            with w.unrolled("group", groups) as group:
                byte = w.lane // (WARP // 8) * self._scale_words * WORD
                source = tiles.address(w, tiles.scales, slot, strip, tiles.scales.run_at(k) + group, byte)
                target = into.scales.ptr_to([(m_tile * groups + group) * self._scale_words])
                w.call(f"load_words<{self._scale_words}>", target, source)

    def convert(self, w: KernelWriter, loaded: Loaded, fragment: IRExpr, m_tile: Index, k: Index) -> None:
        """Fill the registers at `fragment`. `k` counts within what was loaded."""
        packed, is_bfloat = self._packed, loaded.tiles.operand.dtype == BFLOAT16
        word = m_tile * w.at[self._words] + k // FRAGMENT_K * self._fragment_words
        group = m_tile * w.at[self._groups] + loaded.tiles.scales.run_at(k)
        w.call(
            f"dequantize<{packed.bits}, {packed.is_float:d}, {packed.zero_points:d}, {is_bfloat:d}>",
            fragment,
            loaded.words.ptr_to([word]),
            loaded.scales.ptr_to([group * self._scale_words]),
        )


def _packed_layout(fragments: Fragments) -> PackedLayout:
    layout = fragments.product.quantization
    assert layout, "only quantised weights have these stages"
    return layout
