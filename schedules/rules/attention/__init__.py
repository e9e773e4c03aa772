"""The stages of attention that the hopper and mma families share.

    Q.shared, K.shared -> scores -> probabilities -> dense.*.accumulator -> dense.partial -> dense
                                       V.shared ---/

A block takes a tile of queries, and steps through the keys that it can see. The scores never leave the
registers: an accumulator's fragments are laid out as the next product's first operand is.
"""

from ...glossary import ACCUMULATOR, OUTPUT, PARTIAL, Entry
from ...lowering.program import cuda_source
from ...ops.problem import Problem
from ..tiled import shared_source

SCORES, PROBABILITIES = "scores", "probabilities"  # the names of two stages
GLOSSARY = (
    Entry("scores", "exp2 of a score, less its row's max", PROBABILITIES, reads="shift"),
    Entry("scores", "mask a score at an edge", SCORES, reads="visible*"),
    Entry("scores", "change a score", SCORES, reads="scores"),
    Entry("row_max", "take a score into its row's max", PROBABILITIES, reads="scores"),
    Entry("pack_fragment", "round a fragment to the input type", PROBABILITIES),
    Entry("context", "rescale an entry", ACCUMULATOR, reads="correction"),
    Entry("store_vector", "store a partial result", PARTIAL, reads="partial*"),
    Entry("load_coherent", "load a partial result", PARTIAL, reads="partial*"),
    Entry("partial", "store a row's max", PARTIAL, reads="row_max"),
    Entry("partial", "store a row's sum", PARTIAL, reads="row_sum"),
    Entry("store_word", "count this split's arrival", PARTIAL, reads="arrivals*"),
    Entry("merged", "add a weighted part", PARTIAL, reads="weight"),
    Entry("store_fragments", "divide by the row's sum, and store two fragments", OUTPUT),
)


def attention_source(problem: Problem) -> str:
    return shared_source(problem) + cuda_source(__package__, "attention")
