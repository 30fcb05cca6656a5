"""Extremes and elementary functions, written once on primitives.

The float32 forms are branch-free vector code, within a few units in the last place. Their
coefficients are minimax fits for relative error on the range that each names. float64 goes to the
C library.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps

from rushlight.compiler.dtypes import FLOAT32, INT32, is_float, is_signed
from rushlight.compiler.graph.primitives import (
    Primitive,
    copysign,
    libm,
    multiply_add,
    primitive,
    where,
)
from rushlight.compiler.graph.primitives.language import Operand, Value, aligned

# (exp(r) - 1) / r, for |r| <= ln(2) / 2
_EXPM1 = (1.0, 0.499999981, 0.166665062, 0.0416671362, 0.00836906856, 0.00138888723)
# erf(x) / x as a ratio of polynomials in x * x, for |x| <= 3.92
_ERF_ABOVE = (1.12837915, 0.190406447, 0.0527487269, 0.00376561759, 2.84882988e-4, 2.05009083e-6)
_ERF_BELOW = (1.0, 0.502076061, 0.114109109, 0.014969218, 0.00116253611, 3.80917652e-5)
# tanh(x) / x likewise, for |x| <= 9.02
_TANH_ABOVE = (1.0, 0.133797222, 0.00349403943, 2.05835562e-5, 1.3319166e-8)
_TANH_BELOW = (1.0, 0.467130374, 0.0258710921, 3.28310058e-4, 7.76206e-7)
# log((1 + s) / (1 - s)) / s in s * s, for |s| <= 0.1716
_LOG = (2.0, 0.66666816, 0.399747824, 0.29926021)

# ln(2) in two parts; the first has few enough bits that its multiples are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH

sin, cos, sqrt = Primitive("sin", 28), Primitive("cos", 28), Primitive("sqrt", 6)


@primitive()
def at_least(value: Value, floor: Operand) -> Value:
    """The greater, in one instruction: NaN passes through `value` but not through `floor`."""
    return where(value < floor, floor, value)


@primitive()
def at_most(value: Value, ceiling: Operand) -> Value:
    return where(value > ceiling, ceiling, value)


def _may_be_nan(value: Value) -> bool:
    return is_float(value.dtype) and (value.literal is None or value.literal != value.literal)


@primitive()
def maximum(a: Value, b: Value) -> Value:
    """The greater, and NaN if either is."""
    return where(b.ne(b), b, at_least(a, b)) if _may_be_nan(b) else at_least(a, b)


@primitive()
def minimum(a: Value, b: Value) -> Value:
    return where(b.ne(b), b, at_most(a, b)) if _may_be_nan(b) else at_most(a, b)


@primitive()
def floor_divide(dividend: Value, divisor: Operand) -> Value:
    """Integer division that rounds down."""
    a, b = aligned(dividend, divisor)
    if not is_signed(a.dtype):
        return a / b
    return a / b - ((a % b).ne(0) & ((a ^ b) < 0)).astype(a.dtype)


def _for_float32(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """float64 goes to the C function of the same name."""

    @wraps(function)
    def either(x: Value) -> Value:
        return function(x) if x.dtype == FLOAT32 else libm(function.__name__, x)

    return either


def polynomial[V: Value](x: V, coefficients: Sequence[float]) -> V:
    result = multiply_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = multiply_add(result, x, coefficient)
    return result


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """`fraction` and `power` such that `exp(x) == (1 + fraction) * 2**power`."""
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
    shifted = multiply_add(x, 1 / math.log(2), 1.5 * 2**23)
    whole = shifted - 1.5 * 2**23
    rest = multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, x))
    return polynomial(rest, _EXPM1) * rest, shifted.bitcast(INT32) - 0x4B40_0000


def _power_of_two(power: Value) -> Value:
    return ((power + 127) << 23).bitcast(FLOAT32)


@primitive(20)
@_for_float32
def exp(x: Value) -> Value:
    fraction, power = _split_exponential(at_most(at_least(x, -104.0), 89.0))
    half = power >> 1  # in two steps, to reach the subnormals and infinity
    return (fraction + 1.0) * _power_of_two(half) * _power_of_two(power - half)


def _normal_exponential(x: Value, ln2: Sequence[float]) -> tuple[Value, Value]:
    """Two factors of `exp(x)`, for x from -87.5 to 89. The second may be infinity."""
    shifted, rest = multiply_add(x, 1 / math.log(2), 1.5 * 2**23 + 127), x
    whole = shifted - (1.5 * 2**23 + 127)
    for part in ln2:
        rest = multiply_add(whole, -part, rest)
    return polynomial(rest, (1.0, *_EXPM1)), (shifted.bitcast(INT32) << 23).bitcast(FLOAT32)


@primitive(14)
def exp_of_nonpositive(x: Value) -> Value:
    """For softmax. Results below 2**-125 are zero, which a sum of at least 1 cannot show."""
    if x.dtype != FLOAT32:
        return exp(x)
    # ln(2) in one part is enough, since its error grows only as the result shrinks.
    fraction, scale = _normal_exponential(x, [math.log(2)])
    return where(x < -87.0, 0.0, fraction * scale)


@primitive(24)
@_for_float32
def expm1(x: Value) -> Value:
    return where(abs(x) < 0.34, polynomial(x, _EXPM1) * x, exp(x) - 1.0)


@primitive(24)
@_for_float32
def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**23, x).bitcast(INT32)
    power = (bits - 0x3F35_04F3) >> 23  # leaves a mantissa from sqrt(1/2) to sqrt(2)
    mantissa = (bits - (power << 23)).bitcast(FLOAT32)
    exponent = where(subnormal, power - 23, power).astype(FLOAT32)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    result = multiply_add(exponent, math.log(2), polynomial(s * s, _LOG) * s)
    result = where(x > 0.0, where(x < math.inf, result, x), math.nan)
    return where(x.eq(0.0), -math.inf, result)


@primitive(32)
@_for_float32
def log1p(x: Value) -> Value:
    # The ratio undoes the rounding of 1 + x.
    rounded = x + 1.0
    return where(rounded.eq(1.0) | x.eq(math.inf), x, log(rounded) * (x / (rounded - 1.0)))


def _odd_step(x: Value, above: Sequence[float], below: Sequence[float], limit: float) -> Value:
    """An odd function that is exactly 1 from `limit` on."""
    square = x * x
    ratio = x * polynomial(square, above) / polynomial(square, below)
    bounded = at_most(at_least(ratio, -1.0), 1.0)
    return where(square > limit * limit, copysign(1.0, x), bounded)


@primitive(20)
@_for_float32
def erf(x: Value) -> Value:
    return _odd_step(x, _ERF_ABOVE, _ERF_BELOW, 3.92)


@primitive(18)
@_for_float32
def tanh(x: Value) -> Value:
    return _odd_step(x, _TANH_ABOVE, _TANH_BELOW, 9.02)


@primitive(18)
def sigmoid(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return 1.0 / (exp(-x) + 1.0)
    fraction, scale = _normal_exponential(at_most(at_least(-x, -87.0), 89.0), [_LN2_HIGH, _LN2_LOW])
    return 1.0 / multiply_add(fraction, scale, 1.0)
