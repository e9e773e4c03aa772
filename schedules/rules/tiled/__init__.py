"""Parts of a matrix product that the hopper family and the mma family's multistage kernel share.

`mma.sync` and `wgmma` lay their accumulators out alike, as 16 x 8 fragments, and take their first operand
from the same registers. So all that works on registers is written once: dequantisation, block scales, a
folded norm and the epilogue. So is the way in which rows are cut into tiles.

Inside a kernel, the operand that the instruction takes first is X, and the other Y. They are A and B, or
B and A when the operands are swapped.
"""

from ...glossary import ACCUMULATOR, FRAGMENTS, OUTPUT, SQUARES, Entry
from ...lowering.program import cuda_source
from ...ops.problem import Problem

GLOSSARY = (
    Entry("store_word", "note where an expert's tiles and rows start", OUTPUT),
    Entry("load_words", "load {0} words of packed weights or scales", FRAGMENTS),
    Entry("dequantize", "convert a fragment of {0}-bit weights", FRAGMENTS),
    Entry("load_scale", "load a block scale", ACCUMULATOR),
    Entry("add_squares", "add up the squares of 16 bytes", SQUARES),
    Entry("store_row_sum", "add up {0} lanes' squares, and store the row's sum", SQUARES),
    Entry("named_barrier_sync", "wait at a named barrier"),
    Entry("accumulator", "scale by the row's norm", SQUARES, reads="squares"),
    Entry("store_pair", "store from registers", OUTPUT),
)


def shared_source(problem: Problem) -> str:
    """The device functions that these parts call."""
    needs = {"tiled": True, "dequantize": problem.weight_dtype, "norm": problem.norm}
    return "".join(cuda_source(__package__, name) for name, is_needed in needs.items() if is_needed)
