"""The element types of tensors, and their NumPy equivalents."""

import math
from collections.abc import Sequence
from enum import IntEnum
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from rushlight.errors import UnsupportedError


class ScalarType(IntEnum):
    BYTE = 0
    CHAR = 1
    SHORT = 2
    INT = 3
    LONG = 4
    HALF = 5
    FLOAT = 6
    DOUBLE = 7
    COMPLEX32 = 8
    COMPLEX64 = 9
    COMPLEX128 = 10
    BOOL = 11
    QINT8 = 12
    QUINT8 = 13
    QINT32 = 14
    BFLOAT16 = 15
    QUINT4x2 = 16
    QUINT2x4 = 17
    BITS16 = 22
    FLOAT8E5M2 = 23
    FLOAT8E4M3FN = 24
    FLOAT8E5M2FNUZ = 25
    FLOAT8E4M3FNUZ = 26
    UINT16 = 27
    UINT32 = 28
    UINT64 = 29


# NumPy and torch agree on these names.
_NAMES = {
    ScalarType.BYTE: "uint8",
    ScalarType.CHAR: "int8",
    ScalarType.SHORT: "int16",
    ScalarType.INT: "int32",
    ScalarType.LONG: "int64",
    ScalarType.HALF: "float16",
    ScalarType.FLOAT: "float32",
    ScalarType.DOUBLE: "float64",
    ScalarType.COMPLEX32: "complex32",
    ScalarType.COMPLEX64: "complex64",
    ScalarType.COMPLEX128: "complex128",
    ScalarType.BOOL: "bool",
    ScalarType.BFLOAT16: "bfloat16",
    ScalarType.FLOAT8E5M2: "float8_e5m2",
    ScalarType.FLOAT8E4M3FN: "float8_e4m3fn",
    ScalarType.FLOAT8E5M2FNUZ: "float8_e5m2fnuz",
    ScalarType.FLOAT8E4M3FNUZ: "float8_e4m3fnuz",
    ScalarType.UINT16: "uint16",
    ScalarType.UINT32: "uint32",
    ScalarType.UINT64: "uint64",
}
_BY_NAME = {name: member for member, name in _NAMES.items()}

# Types that NumPy lacks, and the integers that hold their bits.
_STORED_AS = {
    ScalarType.QINT8: ScalarType.CHAR,
    ScalarType.QUINT8: ScalarType.BYTE,
    ScalarType.QINT32: ScalarType.INT,
    ScalarType.QUINT4x2: ScalarType.BYTE,
    ScalarType.QUINT2x4: ScalarType.BYTE,
    ScalarType.BITS16: ScalarType.UINT16,
}


@cache
def numpy_dtype(member: ScalarType) -> np.dtype:
    return dtype_named(_NAMES[_STORED_AS.get(member, member)])


@cache
def dtype_named(name: str) -> np.dtype:
    """The type that NumPy or torch prints as `name`."""
    name = name.removeprefix("torch.")
    if name not in _BY_NAME:
        raise UnsupportedError(f"tensors of type {name} are not supported")
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes  # only the programs that use its types pay for the import

    return np.dtype(getattr(ml_dtypes, name))


def scalar_type(dtype: DTypeLike) -> ScalarType:
    dtype = np.dtype(dtype)
    if dtype.name not in _BY_NAME or not dtype.isnative:
        raise UnsupportedError(f"tensors of type {dtype} are not supported")
    return _BY_NAME[dtype.name]


def byte_size(member: ScalarType, sizes: Sequence[int]) -> int:
    """The bytes in a dense tensor."""
    return math.prod(sizes) * numpy_dtype(member).itemsize
