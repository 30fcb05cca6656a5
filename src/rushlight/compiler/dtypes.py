"""Element types, as NumPy dtypes."""

import numpy as np

DType = np.dtype

BOOL = np.dtype(np.bool_)
UINT8 = np.dtype(np.uint8)
INT8 = np.dtype(np.int8)
INT16 = np.dtype(np.int16)
UINT16 = np.dtype(np.uint16)
INT32 = np.dtype(np.int32)
UINT32 = np.dtype(np.uint32)
INT64 = np.dtype(np.int64)
UINT64 = np.dtype(np.uint64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)
COMPLEX128 = np.dtype(np.complex128)

COMPLEXES = frozenset({COMPLEX64, COMPLEX128})


def is_bfloat16(dtype: DType) -> bool:
    """By name, since importing the package that defines it takes longer than most compiles."""
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    return dtype == FLOAT16 or is_bfloat16(dtype)


def is_float(dtype: DType) -> bool:
    return dtype in (FLOAT32, FLOAT64) or is_half(dtype)


def is_complex(dtype: DType) -> bool:
    return dtype in COMPLEXES


def real_type(dtype: DType) -> DType:
    """The type of a complex number's parts. Any other type is its own."""
    return FLOAT32 if dtype == COMPLEX64 else FLOAT64 if dtype == COMPLEX128 else dtype


def complex_type(dtype: DType) -> DType:
    return COMPLEX128 if real_type(dtype) == FLOAT64 else COMPLEX64


def is_signed(dtype: DType) -> bool:
    return dtype.kind == "i"


def unsigned_type(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def working_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: 16-bit floats are only stored."""
    return FLOAT32 if is_half(dtype) else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a type."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def converted(number: complex, dtype: DType) -> np.ndarray:
    """A Python number in `dtype`. Integers wrap and floats overflow to infinity, as in C."""
    if isinstance(number, complex) and not is_complex(dtype) and dtype != BOOL:
        number = number.real
    with np.errstate(all="ignore"):
        return np.array(number).astype(dtype)
