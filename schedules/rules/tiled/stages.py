"""The stages of a tiled product, which have the same names in both kernels."""

from typing import NamedTuple, Self

from ...dag import Contraction, Operand
from ...instructions import Unit
from ...plan import PlanBuilder, Stage


class ProductStages(NamedTuple):
    output: Stage
    partial: Stage
    staging: Stage
    accumulator: Stage
    converting: Stage | None  # for quantised weights
    squares: Stage | None  # for a folded norm
    shared: dict[Operand, Stage]

    @classmethod
    def of(cls, builder: PlanBuilder, product: Contraction, unit: Unit) -> Self:
        stage, has_norm = builder.stage, builder.task.problem.norm
        return cls(
            output=stage(builder.output),
            partial=stage(f"{builder.output}.partial"),
            staging=stage(f"{builder.accumulator}.shared"),
            accumulator=stage(builder.accumulator),
            converting=stage(f"{product.b.name}.shared.{unit}.matrix_a") if product.quantization else None,
            squares=stage(f"{product.a.name}.shared.squares") if has_norm else None,
            shared={x: stage(f"{x.name}.shared") for x in reversed(product.operands)},
        )
