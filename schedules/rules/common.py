"""Declarations that most families make."""

from collections.abc import Sequence

from ..dag import Operand
from ..errors import InputError, OldGpuError
from ..instructions import Instruction, Unit, instruction_for
from ..plan import Stage
from ..space import Expr, Knob
from ..task import Task

AXES = "ij"
MAX_PARTIALS = 2**26  # accumulators of four bytes each, in a split-K workspace


def require_instruction(task: Task, family: str, unit: Unit) -> Instruction:
    operand, hardware = task.problem.in_dtype, task.hardware
    instruction = instruction_for(unit, operand)
    if instruction is None:
        raise InputError(f"the {family} family has no {operand.name} instruction; try --family auto")
    if not instruction.runs_on(hardware):
        later = " or later" if instruction.highest > instruction.lowest else ""
        raise OldGpuError(
            f"{operand.name} in the {family} family needs sm_{instruction.lowest}{later}, "
            f"and {hardware.name} is sm_{hardware.capability}",
            instruction.lowest,
        )
    return instruction


def sizes_up_to(extent: int, sizes: Sequence[int], floor: int = 0) -> list[int]:
    """`sizes`, without those beyond the first power of two that covers `extent` and `floor`."""
    cover = 1 << (max(extent, floor, sizes[0]) - 1).bit_length()
    return [size for size in sizes if size <= cover]


def block_tile(stage: Stage, shape: tuple[int, int], sizes: Sequence[int], floor: int) -> tuple[Knob, Knob]:
    """The extents of the output tile that one block computes."""
    rows, columns = (
        stage.knob(f"tile_{axis}", sizes_up_to(extent, sizes, floor), f"a block's extent along {axis}")
        for axis, extent in zip(AXES, shape, strict=True)
    )
    return rows, columns


def keep_within_pieces(stage: Stage, x: Operand, tile: Expr) -> None:
    """`tile` is a block's extent along the positions of `x`."""
    if x.concatenation:
        stage.require(tile.divides(x.concatenation.granule), "a tile lies within one piece")


def raster_group(stage: Stage, rows: Expr) -> Knob:
    """The rasterisation order of the grid's tiles, given how many rows of them there are."""
    group = stage.knob("raster", (1, 2, 4, 8, 16, 32), "rows of tiles that are taken before stepping right")
    stage.require(group < 2 * rows, "a raster group is not mostly outside the grid")
    return group
