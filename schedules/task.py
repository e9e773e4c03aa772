"""A Task: everything that decides which kernels are correct, and where they run."""

import functools
from dataclasses import dataclass

from .dtypes import BFLOAT16, DTYPES, FLOAT8, FLOAT16, FLOAT32, INT8, DType
from .elementwise.cost import instruction_count
from .errors import InputError, unknown
from .hardware import LARGEST_INDEX, Hardware
from .ops import folded_norm, operator_of
from .ops.attention.operator import LAYOUTS as ATTENTION_LAYOUTS
from .ops.epilogue import EPILOGUES
from .ops.gemm import LAYOUTS
from .ops.operator import Operator
from .ops.problem import KEYS_PLACE, Problem, Tensor
from .ops.scaling import SCALINGS

PLATFORMS = ("tensorcore", "dlboost")
ALL_LAYOUTS = (*LAYOUTS, *ATTENTION_LAYOUTS)
MAX_ELEMENTS = LARGEST_INDEX
LEAST_EPSILON = 1e-37  # kernels flush anything much smaller to zero


@dataclass(frozen=True)
class Task:
    problem: Problem
    hardware: Hardware

    @property
    def operator(self) -> Operator:
        return operator_of(self.problem)

    @property
    def tensors(self) -> list[Tensor]:
        """The kernel's inputs, then its output."""
        return self.operator.tensors(self.problem)

    @functools.cached_property
    def epilogue_instructions(self) -> int:
        """Roughly, for each output element."""
        return instruction_count(self.operator.epilogue(self.problem))

    @functools.cached_property
    def elementwise_inputs(self) -> int:
        """How many of the epilogue's inputs have a value for each output, as a residual has."""
        reads = (x for x in self.operator.epilogue(self.problem).walk() if x.op == "read")
        return len({x.detail for x in reads if len(x.args) == len(self.tensors[-1].shape)})

    @property
    def frozen_weights(self) -> tuple[str, ...]:
        """The names of the inputs that are the same on every call."""
        return self.operator.weights(self.problem) if self.problem.freeze else ()

    @property
    def flops(self) -> int:
        return self.operator.flops(self.problem)

    @property
    def peak_flops(self) -> float:
        operand = self.problem.in_dtype
        return self.hardware.peak_flops(operand.size, operand.is_integer, self.problem.sums_in_fp16)

    @functools.cached_property
    def bytes(self) -> int:
        """The least traffic: every tensor moved once."""
        return self.operator.traffic(self.problem)


def check_problem(problem: Problem) -> None:
    """Raise InputError for a problem that no hardware could tune."""
    _check_platform(problem)
    operator = operator_of(problem)
    _check_arguments(problem, operator)
    if not problem.definition:  # a user's own operator may convert its sums to any type
        _check_types(problem.in_dtype, problem.out_dtype, operator)
    if problem.in_dtype not in operator.in_dtypes:
        choices = ", ".join(dtype.name for dtype in operator.in_dtypes)
        raise InputError(f"{problem.op} takes in_dtype {choices}, not {problem.in_dtype.name}")
    if problem.layout not in ALL_LAYOUTS:
        raise unknown("layout", problem.layout, ALL_LAYOUTS)
    if (
        problem.layout in ATTENTION_LAYOUTS
    ) != operator.takes_attention_keys and problem.layout != Problem.layout:
        choices = " or ".join(ATTENTION_LAYOUTS)
        raise InputError(
            f"attention alone takes layout {choices}, so {problem.op} cannot have {problem.layout}"
        )
    if problem.layout not in operator.layouts:
        raise InputError(f"{problem.op} has one layout of its own, so layout {problem.layout} does not apply")
    _check_epilogue(problem)
    _check_rows(problem, operator)
    _check_attention(problem, operator)
    _check_weights(problem, operator)
    _check_scales_and_activation(problem, operator)
    _check_norm(problem, operator)
    _check_accumulate(problem, operator)
    for tensor in operator.tensors(problem):
        if (elements := tensor.bytes // tensor.dtype.size) > MAX_ELEMENTS:
            raise InputError(
                f"{tensor.name} {list(tensor.shape)} is too large: it has {elements:,} elements, and "
                f"kernels use 32-bit indices, so a tensor may have up to {MAX_ELEMENTS:,} (2^31 - 1)"
            )


def _check_platform(problem: Problem) -> None:
    if problem.platform not in PLATFORMS:
        raise unknown("platform", problem.platform, PLATFORMS)
    if problem.platform != "dlboost":
        if problem.weight_format:
            raise InputError(f"{problem.weight_format!r:.40} is a weight format for dlboost; add -p dlboost")
    elif problem.in_dtype != INT8:
        raise InputError(
            f"dlboost takes in_dtype int8 (uint8 data, int8 weights), not {problem.in_dtype.name}"
        )
    elif problem.dependent_launch:
        raise InputError("dependent_launch is for GPUs, and dlboost runs on the CPU")
    elif problem.freeze:
        raise InputError("freeze is for GPUs; dlboost always packs its weights only once")
    elif problem.sums_in_fp16:
        raise InputError("accumulate fp16 is for GPUs; dlboost sums exactly, in int32")


def _check_arguments(problem: Problem, operator: Operator) -> None:
    names = operator.arguments
    if len(problem.args) != len(names):
        missing = f"; {names[len(problem.args)]} is missing" if len(problem.args) < len(names) else ""
        raise InputError(f"{problem.op} takes [{', '.join(names)}], not {len(problem.args)} values{missing}")
    for name, value in zip(names, problem.args, strict=True):
        for size in each_axis(operator, name, value):
            if type(size) is not int or size < (name not in operator.may_be_zero):
                wanted = (
                    "a whole number from 0 up" if name in operator.may_be_zero else "a positive whole number"
                )
                raise InputError(f"{name} must be {wanted}, not {size!r:.40}")
    if type(problem.groups) is not int or problem.groups < 1:
        raise InputError(f"groups must be a positive whole number, not {problem.groups!r:.40}")
    if problem.groups > 1 and not operator.takes_groups:
        raise InputError(f"{problem.op} takes no groups; on a GPU, c1d to c3d and t1d to t3d do")
    if obstacle := operator.obstacle(problem):
        raise InputError(obstacle)


def each_axis(operator: Operator, name: str, value: object) -> tuple[object, ...]:
    """An argument's one value, or its value for each axis where it may have several."""
    if name not in operator.per_axis or not isinstance(value, tuple | list):
        return (value,)
    if len(value) != len(operator.axes):
        raise InputError(
            f"{name} takes one number, or one for each of [{', '.join(operator.axes)}], not {len(value)}"
        )
    return tuple(value)


def _check_types(operand: DType, output: DType, operator: Operator) -> None:
    if operand not in (outputs := operator.out_dtypes):
        choices = ", ".join(dtype.name for dtype in outputs)
        hint = " (tfloat32 reads float32 tensors)" if operand is DTYPES["float32"] else ""
        raise InputError(f"tensor cores take in_dtype {choices}, not {operand.name}{hint}")
    if output not in outputs[operand]:
        choices = " or ".join(dtype.name for dtype in outputs[operand])
        raise InputError(f"in_dtype {operand.name} gives out_dtype {choices}, not {output.name}")


def _check_accumulate(problem: Problem, operator: Operator) -> None:
    if problem.accumulate not in (FLOAT32, FLOAT16):
        raise InputError(f"accumulate must be fp32 or fp16, not {problem.accumulate.name}")
    if problem.sums_in_fp16 and problem.in_dtype != FLOAT16:
        raise InputError(f"accumulate fp16 needs in_dtype float16, not {problem.in_dtype.name}")
    if problem.sums_in_fp16 and not operator.is_product:
        raise InputError(f"accumulate fp16 needs one sum of products, and {problem.op} is not one")
    if problem.sums_in_fp16 and problem.extensions:
        raise InputError(f"accumulate fp16 does not go with {problem.extensions[0]}")


def _check_rows(problem: Problem, operator: Operator) -> None:
    if not problem.least_rows:
        return
    if not operator.row_argument:
        raise InputError(
            f"{problem.op} takes no range of sizes; on a GPU, gemm, dual_gemm and grouped_gemm do, "
            "and attention, softmax and the norms"
        )
    if not 1 <= (least := problem.least_rows) <= (most := problem.args[problem.rows_place]):
        raise InputError(
            f"{operator.row_argument} must be a range [least, most] from 1 up, not [{least}, {most}]"
        )
    if problem.layout[0] == "T":
        raise InputError(
            f"a range of M needs A stored as [M, K], and layout {problem.layout} has it as [K, M]"
        )


def _check_attention(problem: Problem, operator: Operator) -> None:
    if problem.attention_keys and not operator.takes_attention_keys:
        raise InputError(f"{problem.attention_keys[0]} is for attention, and {problem.op} does not take it")
    if (least := problem.least_keys) and not 1 <= least <= (most := problem.args[KEYS_PLACE]):
        raise InputError(f"keys must be a range [least, most] from 1 up, not [{least}, {most}]")


def _check_weights(problem: Problem, operator: Operator) -> None:
    """`PackedLayout` checks the group size."""
    if not problem.weight_dtype:
        if problem.group_size or problem.zero_points:
            raise InputError("group_size and zero_points describe quantised weights; set weight_dtype too")
    elif not operator.takes_quantized_weights:
        raise InputError(f"{problem.op} takes no weight_dtype; on a GPU, gemm and dual_gemm do")
    elif problem.in_dtype not in (FLOAT16, BFLOAT16):
        raise InputError(f"quantised weights need in_dtype float16 or bfloat16, not {problem.in_dtype.name}")
    elif problem.layout != "NT":
        raise InputError(
            f"quantised weights have a layout of their own, so layout {problem.layout} does not apply"
        )


def _check_scales_and_activation(problem: Problem, operator: Operator) -> None:
    if problem.scales not in SCALINGS:
        raise unknown("scales", problem.scales, SCALINGS)
    if problem.scales != Problem.scales and problem.in_dtype != FLOAT8:
        raise InputError(f"{problem.scales} scales are for in_dtype fp8, not {problem.in_dtype.name}")
    if problem.scales not in operator.scalings:
        raise InputError(f"{problem.op} takes one scale for each tensor; gemm takes {problem.scales} scales")
    if problem.activation != Problem.activation and not operator.activations:
        raise InputError(f"activation is for dual_gemm; give {problem.op} an epilogue instead")
    if operator.activations and problem.activation not in operator.activations:
        raise unknown("activation", problem.activation, operator.activations)


def _check_norm(problem: Problem, operator: Operator) -> None:
    if problem.norm:
        folded_norm.check(problem, operator)
    if problem.residual and not operator.is_norm:
        raise InputError(f"residual is for rms_norm and layer_norm; give {problem.op} the epilogue residual")
    if problem.epsilon != Problem.epsilon and not (operator.is_norm or problem.norm):
        raise InputError(f"epsilon is for a norm, and {problem.op} has none")
    if not LEAST_EPSILON <= problem.epsilon <= 1:
        raise InputError(f"epsilon must be from {LEAST_EPSILON:g} to 1, not {problem.epsilon:g}")


def _check_epilogue(problem: Problem) -> None:
    for name in problem.epilogue:
        if name not in EPILOGUES:
            raise unknown("epilogue", name, EPILOGUES)
        if problem.epilogue.count(name) > 1:
            raise InputError(f"the epilogue names {name} twice")
        if problem.out_dtype.is_integer and not EPILOGUES[name].on_integers:
            raise InputError(f"{name} needs a floating-point out_dtype, not {problem.out_dtype.name}")
