"""Conversions that include the 16-bit floats, in integer arithmetic where the target has none."""

from llvmlite import ir

from rushlight.compiler.dtypes import FLOAT16, FLOAT32, UINT16, UINT32, DType, is_bfloat16, is_half
from rushlight.compiler.emit.language.values import Value, llvm_type, where

_SIGN = 0x8000_0000
_INFINITY = 0x7F80_0000
_REBIAS = (127 - 15) << 23


def convert(value: Value, dtype: DType) -> Value:
    if value.dtype == dtype:
        return value
    if is_half(value.dtype):
        value = _widened(value)
    if is_half(dtype) and _is_native(value, dtype):
        builder, half = value.function.builder, _half_type(value.lanes)
        bits = builder.fptrunc(value.astype(FLOAT32).llvm, half)
        return value.like(builder.bitcast(bits, llvm_type(dtype, value.lanes)), dtype)
    if is_half(dtype):
        return _narrowed(value.astype(FLOAT32), dtype).astype(UINT16).bitcast(dtype)
    return value.astype(dtype)


def _is_native(value: Value, dtype: DType) -> bool:
    target = value.function.target
    return dtype == FLOAT16 and ("f16c" in target.features or target.architecture == "aarch64")


def _half_type(lanes: int) -> ir.Type:
    return ir.VectorType(ir.HalfType(), lanes) if lanes > 1 else ir.HalfType()


def _widened(half: Value) -> Value:
    if _is_native(half, half.dtype):
        builder = half.function.builder
        number = builder.bitcast(half.llvm, _half_type(half.lanes))
        return half.like(builder.fpext(number, llvm_type(FLOAT32, half.lanes)), FLOAT32)
    bits = half.bitcast(UINT16).astype(UINT32)
    if is_bfloat16(half.dtype):
        return (bits << 16).bitcast(FLOAT32)
    magnitude = bits & 0x7FFF
    subnormal = (magnitude.astype(FLOAT32) * 2.0**-24).bitcast(UINT32)
    finite = where(magnitude < 0x400, subnormal, (magnitude << 13) + _REBIAS)
    unsigned = where(magnitude >= 0x7C00, (magnitude << 13) | _INFINITY, finite)
    return (unsigned | ((bits << 16) & _SIGN)).bitcast(FLOAT32)


def _drop_bits(bits: Value, count: int) -> Value:
    """Shift right, rounding to the nearest and ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _narrowed(value: Value, dtype: DType) -> Value:
    bits = value.bitcast(UINT32)
    if is_bfloat16(dtype):
        return where(value.ne(value), 0x7FC0, _drop_bits(bits, 16))
    size = abs(value)
    # Beside 0.5, a float32's last place is worth 2**-24, the step between subnormal halves.
    subnormal = (size + 0.5).bitcast(UINT32) & 0xFFFF
    finite = where(size < 2.0**-14, subnormal, _drop_bits(size.bitcast(UINT32) - _REBIAS, 13))
    unsigned = where(value.ne(value), 0x7E00, where(size >= 65520.0, 0x7C00, finite))
    return unsigned | ((bits & _SIGN) >> 16)
