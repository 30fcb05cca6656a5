"""Quantization as expressions. Operators build them here, so that passes can take them apart."""

from typing import NamedTuple

from rushlight.compiler.dtypes import FLOAT32, FLOAT64, INT8, INT32, DType
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import (
    Expr,
    Operand,
    apply,
    arguments_of,
    as_expr,
    cast,
    number,
)
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.primitives import Primitive, primitive, where
from rushlight.compiler.graph.primitives.language import Value
from rushlight.compiler.graph.primitives.maths import at_most

# Adding this to a small float32 rounds it, ties to even.
ROUNDER = 1.5 * 2**23
FOUR_BITS, WHOLE_TYPE = "4 bits", "whole type"

narrow = Primitive("narrow", 6)
"""(steps, least, greatest, zero, dtype): round within the limits, and add the zero point."""
narrow_number = Primitive("narrow_number", 6)
"""The same, for steps that are never NaN. In `narrow`, NaN gives the least."""


def limited_to[V: Value](steps: V, least: V, greatest: V) -> V:
    return at_most(where(steps > least, steps, least), greatest)


@primitive(4)
def round_within(steps: Value, least: Value, greatest: Value) -> Value:
    """`narrow` and then `centre`, without leaving float32."""
    return limited_to(steps, least, greatest) + ROUNDER - ROUNDER


@primitive(3)
def centre(stored: Value, zero: Value, width: str) -> Value:
    return centre_whole(stored, zero).astype(FLOAT32)


@primitive()
def centre_whole(stored: Value, zero: Value) -> Value:
    wide = stored.astype(INT32)
    return wide if zero.literal == 0 else wide - zero


@primitive()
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
    return narrow(steps, *limits, as_expr(zero, INT32), dtype)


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


def as_dequantized(expr: Expr) -> Dequantized | None:
    factors = arguments_of(primitives.mul, expr) or (expr, as_expr(1, FLOAT32))
    if not (inner := arguments_of(centre, factors[0])):
        return None
    return Dequantized(inner[0], factors[1], inner[1], inner[2] == FOUR_BITS)
