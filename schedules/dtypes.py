"""Element types, as data."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .errors import unknown

Array: TypeAlias = NDArray[Any]  # whose element type is known only at run time


@dataclass(frozen=True)
class DType:
    name: str
    storage: str  # TVM's and NumPy's name for it in memory
    ptx: str
    size: int  # bytes
    rounding: float  # the largest relative error of one rounding to this type
    aliases: tuple[str, ...] = ()

    @property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, self.storage, self.storage))

    @property
    def is_integer(self) -> bool:
        return self.rounding == 0


FLOAT16 = DType("float16", "float16", "f16", 2, 2**-11, ("fp16", "f16", "half"))
BFLOAT16 = DType("bfloat16", "bfloat16", "bf16", 2, 2**-8, ("bf16",))
FLOAT32 = DType("float32", "float32", "f32", 4, 2**-24, ("fp32", "f32", "float"))
TFLOAT32 = DType("tfloat32", "float32", "tf32", 4, 2**-11, ("tf32",))
FLOAT8 = DType("float8_e4m3", "float8_e4m3fn", "e4m3", 1, 2**-4, ("fp8", "e4m3", "float8_e4m3fn"))
INT8 = DType("int8", "int8", "s8", 1, 0, ("s8", "i8"))
UINT8 = DType("uint8", "uint8", "u8", 1, 0)  # of dlboost's data; its configs say int8
BOOL = DType("bool", "uint8", "u8", 1, 0)  # of a mask: any byte but zero is true
INT32 = DType("int32", "int32", "s32", 4, 0, ("s32", "i32"))

DTYPES = {t.name: t for t in (FLOAT16, BFLOAT16, FLOAT32, TFLOAT32, FLOAT8, INT8, INT32)}

# Input type -> the output types that it may have. The first is the default.
OUTPUTS = {
    FLOAT16: (FLOAT16, FLOAT32),
    BFLOAT16: (BFLOAT16, FLOAT32),
    TFLOAT32: (FLOAT32,),
    FLOAT8: (BFLOAT16, FLOAT16, FLOAT32),
    INT8: (INT32,),
}


def dtype_named(name: str) -> DType:
    spelling = name.strip().lower().removeprefix("torch.")
    for dtype in DTYPES.values():
        if spelling == dtype.name or spelling in dtype.aliases:
            return dtype
    raise unknown("dtype", name, DTYPES)


def accumulator_type(operand: DType) -> DType:
    """The type in which products of `operand` are accumulated."""
    return INT32 if operand.is_integer else FLOAT32
