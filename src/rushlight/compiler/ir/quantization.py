"""Quantization as expressions. Operators build them here, so that passes can take them apart."""

import operator
from typing import Any, NamedTuple

from rushlight.compiler.dtypes import FLOAT32, FLOAT64, INT8, INT32, DType, extremes
from rushlight.compiler.ir.expression import Apply, Const, Expr, Operand, apply, as_expr, cast
from rushlight.compiler.ir.index import Index
from rushlight.compiler.language.maths import costs
from rushlight.compiler.language.values import Value, at_most, intrinsic, where

# Adding this to a small float32 rounds it, ties to even.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B40_0000
_QUIET = 0x40_0000
"""The bit that every NaN has after arithmetic."""
_WITH_LRINT = ("x86_64", "aarch64")
FOUR_BITS, WHOLE_TYPE = "4 bits", "whole type"


def _limited(steps: Value, least: Value, greatest: Value) -> Value:
    return at_most(where(steps > least, steps, least), greatest)


def _rounded_by_adding(steps: Value, least: Value, greatest: Value) -> Value:
    """Beside `_ROUNDER`, a float's bits count in whole numbers."""
    function = steps.function
    if steps.lanes > 1 and function.target.lanes > 1:
        limited = (
            intrinsic("minnum", intrinsic("maxnum", steps, least), greatest)
            if function.target.is_cortex_m
            else _limited(steps, least, greatest)
        )
        return (limited + _ROUNDER).bitcast(INT32) - _ROUNDER_BITS

    # Small processors compare integers sooner than floats. Bits keep the order of positive floats,
    # negative ones lie below them all, and NaN's wrap around to join those.
    def counted(value: Value) -> Value:
        if value.literal is not None:
            return function.constant(round(value.literal), INT32)
        bits = (value + _ROUNDER).bitcast(INT32) + _QUIET
        return intrinsic("ssub.sat", bits, _ROUNDER_BITS + _QUIET)

    return intrinsic("smin", intrinsic("smax", counted(steps), counted(least)), counted(greatest))


@costs(6)
def narrow(steps: Value, least: Value, greatest: Value, zero: Value, dtype: DType) -> Value:
    """Round to an integer within the limits, and add the zero point. NaN gives the least."""
    lowest, highest = extremes(dtype)
    target = steps.function.target
    if dtype.itemsize < 4 and target.architecture not in _WITH_LRINT:
        whole = _rounded_by_adding(steps, least, greatest)
        return (whole if zero.literal == 0 else whole + zero).astype(dtype)
    limited = _limited(steps, least, greatest)
    kind = "" if limited.lanes == 1 else f"v{limited.lanes}"
    name = f"llvm.lrint.{kind}i32.{kind}f32"
    whole = steps.function.call(name, limited, returns=INT32, lanes=limited.lanes)
    whole = whole if zero.literal == 0 else whole + zero
    if dtype.itemsize < 4:  # this changes nothing, but it selects the target's saturating packs
        whole = intrinsic("smin", intrinsic("smax", whole, lowest), highest)
    return whole.astype(dtype)


@costs(6)
def narrow_number(steps: Value, least: Value, greatest: Value, zero: Value, dtype: DType) -> Value:
    """`narrow`, for steps that are never NaN. A Cortex-M rounds those in one instruction."""
    low, high, function = least.literal, greatest.literal, steps.function
    if not function.target.is_cortex_m or steps.lanes > 1 or low is None or high is None:
        return narrow(steps, least, greatest, zero, dtype)
    whole = function.call("llvm.arm.vcvtr.f32", steps, returns=FLOAT32).bitcast(INT32)
    limited = intrinsic("smin", intrinsic("smax", whole, round(low)), round(high))
    return (limited if zero.literal == 0 else limited + zero).astype(dtype)


@costs(4)
def round_within(steps: Value, least: Value, greatest: Value) -> Value:
    """`narrow` and then `centre`, without leaving float32."""
    return _limited(steps, least, greatest) + _ROUNDER - _ROUNDER


@costs(3)
def centre(stored: Value, zero: Value, width: str) -> Value:
    return centre_whole(stored, zero).astype(FLOAT32)


def centre_whole(stored: Value, zero: Value) -> Value:
    wide = stored.astype(INT32)
    return wide if zero.literal == 0 else wide - zero


def _nibble(byte: Value, shift: Value) -> Value:
    return ((byte >> shift.astype(byte.dtype)) & 15).astype(INT8) - 8


def quantized(
    x: Expr, scale: Operand, zero: Operand, least: int, greatest: int, dtype: DType
) -> Expr:
    """`clamp(round(x / scale) + zero, least, greatest)`, with PyTorch's rounding."""
    known = number(as_expr(scale, FLOAT64))
    inverse = 1 / known if known else 1 / as_expr(scale, FLOAT32)
    limits = (_less(limit, as_expr(zero, INT32)) for limit in (least, greatest))
    steps = cast(x, FLOAT32) * inverse
    return apply(narrow, steps, *limits, as_expr(zero, INT32), dtype, dtype=dtype)


def _less(limit: int, zero: Expr) -> Expr:
    known = number(zero)
    return limit - cast(zero, FLOAT32) if known is None else as_expr(limit - known, FLOAT32)


def dequantized(stored: Expr, scale: Operand, zero: Operand, four_bits: bool = False) -> Expr:
    """`(stored - zero) * scale` in float32. `four_bits` promises values from -8 to 7."""
    width = FOUR_BITS if four_bits else WHOLE_TYPE
    steps = apply(centre, stored, as_expr(zero, INT32), width, dtype=FLOAT32)
    return steps * as_expr(scale, FLOAT32)


def nibble(byte: Expr, high: Index) -> Expr:
    """The int8 in the low (0) or high (1) half of a uint8, which holds it plus 8."""
    return apply(_nibble, byte, as_expr(high * 4), dtype=INT8)


class Dequantized(NamedTuple):
    stored: Expr
    scale: Expr
    zero: Expr
    four_bits: bool

    def of(self, stored: Expr) -> Expr:
        return dequantized(stored, self.scale, self.zero, self.four_bits)


def arguments_of(function: object, expr: object) -> tuple[Any, ...]:
    """The arguments, if `expr` applies that function; otherwise none."""
    return expr.arguments if isinstance(expr, Apply) and expr.function is function else ()


def as_dequantized(expr: Expr) -> Dequantized | None:
    factors = arguments_of(operator.mul, expr) or (expr, as_expr(1, FLOAT32))
    if not (inner := arguments_of(centre, factors[0])):
        return None
    return Dequantized(inner[0], factors[1], inner[1], inner[2] == FOUR_BITS)


def number(expr: Expr) -> float | None:
    return expr.value if isinstance(expr, Const) else None
