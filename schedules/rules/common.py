"""Declarations that all families share."""

from collections.abc import Sequence

from ..plan import Plan
from ..space import Expr, Knob, Term

AXES = "ij"


def sizes_up_to(extent: int, sizes: Sequence[int], floor: int = 0) -> list[int]:
    """`sizes`, without those beyond the first power of two that covers `extent` and `floor`."""
    cover = 1 << (max(extent, floor, sizes[0]) - 1).bit_length()
    return [size for size in sizes if size <= cover]


def raster_group(plan: Plan, rows: Expr) -> Knob:
    """The order of the grid's tiles, given how many rows of them there are."""
    stage = plan.stage(plan.dag.name)
    group = stage.knob("raster", (1, 2, 4, 8, 16, 32), "rows of tiles walked before stepping right")
    stage.require(group < 2 * rows, "a raster group is not mostly outside the grid")
    return group


def limit_shared(plan: Plan, total: Term) -> Expr:
    stage = plan.stage(plan.dag.name)
    shared = stage.derive("shared_bytes", total)
    stage.require(shared <= plan.task.hardware.shared_per_block, "shared memory fits")
    return shared
