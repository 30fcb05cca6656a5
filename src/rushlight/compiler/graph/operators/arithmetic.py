"""Pointwise arithmetic and elementary functions."""

import math
import operator as python
from collections.abc import Callable
from functools import partial

from rushlight.compiler.dtypes import BOOL, is_float, is_signed
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Const, Expr, cast, constant, where
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.conditions import checked, require
from rushlight.compiler.graph.operators.elementwise import (
    Argument,
    Scalar,
    common_type,
    elementwise,
    floating,
    unary,
)
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.primitives import Primitive, libm, maths, primitive
from rushlight.compiler.graph.primitives.language import Value, aligned, variable


def scaled(value: Expr, factor: Expr) -> Expr:
    return value if isinstance(factor, Const) and factor.value == 1 else value * factor


@operator("add.out", "add.Scalar_out")
def add(a: Tensor, b: Argument, alpha: Scalar = 1) -> Tensor:
    dtype = common_type(a, b)
    combine = python.or_ if dtype == BOOL else python.add
    return elementwise(lambda x, y, s: combine(x, scaled(y, s)), a, b, alpha, dtype=dtype)


@operator("sub.out", "sub.Scalar_out")
def subtract(a: Argument, b: Argument, alpha: Scalar = 1) -> Tensor:
    return elementwise(lambda x, y, s: x - scaled(y, s), a, b, alpha, dtype=common_type(a, b))


@operator("rsub.Scalar_out", "rsub.Tensor_out")
def subtract_from(a: Tensor, b: Argument, alpha: Scalar = 1) -> Tensor:
    return subtract(b, a, alpha)


def _integer_division(function: Primitive, a: Expr, b: Expr, by_minus_one: Expr) -> Expr:
    """Dividing by 0, or the least integer by -1, would trap."""
    usable = checked(b.ne(0), "integer division by zero")
    if not is_signed(b.dtype):
        return function(a, where(usable, b, 1))
    return where(b.eq(-1), by_minus_one, function(a, where(usable & b.ne(-1), b, 1)))


def truncated_remainder(a: Expr, b: Expr) -> Expr:
    if is_float(a.dtype):
        return libm("fmod", a, b)
    return _integer_division(primitives.rem, a, b, constant(0, a.dtype))


def _rounded_the_wrong_way(rest: Expr, b: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def floored_remainder(a: Expr, b: Expr) -> Expr:
    rest = truncated_remainder(a, b)
    return where(_rounded_the_wrong_way(rest, b), rest + b, rest)


def truncated_quotient(a: Expr, b: Expr) -> Expr:
    if is_float(a.dtype):
        return primitives.trunc(a / b)
    return _integer_division(primitives.div, a, b, -a)


def floored_quotient(a: Expr, b: Expr) -> Expr:
    if not is_float(a.dtype):
        return _integer_division(maths.floor_divide, a, b, -a)
    # Through the exact remainder: the rounded a / b can land on the wrong side of an integer.
    rest = truncated_remainder(a, b)
    near = (a - rest) / b - cast(_rounded_the_wrong_way(rest, b), a.dtype)
    whole = where(near.eq(0), primitives.copysign(near, a / b), primitives.round_even(near))
    return where(b.eq(0), a / b, whole)


@operator("div.out", "div.Scalar_out")
def true_divide(a: Tensor, b: Argument) -> Tensor:
    return floating(python.truediv, a, b)


@operator("div.out_mode", "div.Scalar_mode_out")
def divide(a: Tensor, b: Argument, rounding: str | None = None) -> Tensor:
    if rounding is None:
        return true_divide(a, b)
    require(rounding in ("floor", "trunc"), f"there is no rounding mode {rounding!r}")
    return elementwise(floored_quotient if rounding == "floor" else truncated_quotient, a, b)


def _register_binary(function: Callable[[Expr, Expr], Expr], *names: str) -> Callable[..., Tensor]:
    @operator(*names)
    def on_pair(a: Tensor, b: Argument) -> Tensor:
        return elementwise(function, a, b)

    return on_pair


multiply = _register_binary(python.mul, "mul.out", "mul.Scalar_out")
floor_divide = _register_binary(floored_quotient, "floor_divide.out")
remainder = _register_binary(floored_remainder, "remainder.Tensor_out", "remainder.Scalar_out")
_register_binary(truncated_remainder, "fmod.Tensor_out", "fmod.Scalar_out")
_register_binary(maths.maximum, "maximum.out")
_register_binary(maths.minimum, "minimum.out")


@primitive(200)
def _integer_power(base: Value, exponent: Value) -> Value:
    base, exponent, one = aligned(base, exponent, 1)
    result, square, bits = variable(one), variable(base), variable(exponent)
    with base.function.loop(0, 8 * base.dtype.itemsize):
        result.set(
            primitives.where((bits.get() & 1).ne(0), result.get() * square.get(), result.get())
        )
        square.set(square.get() * square.get())
        bits.set(bits.get() >> 1)
    return primitives.where((exponent < 0) & abs(base).ne(1), 0, result.get())


_SIMPLE_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: maths.sqrt,
    -0.5: lambda x: 1 / maths.sqrt(x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def raised(base: Expr, exponent: Expr) -> Expr:
    if not is_float(base.dtype):
        return _integer_power(base, exponent)
    return libm("pow", base, exponent)


@operator("pow.Tensor_Scalar_out", "pow.Tensor_Tensor_out", "pow.Scalar_out")
def power(base: Argument, exponent: Argument) -> Tensor:
    dtype = common_type(base, exponent)
    simple = _SIMPLE_POWERS.get(exponent) if isinstance(exponent, int | float) else None
    if simple and (is_float(dtype) or exponent in (1, 2, 3)):
        return elementwise(simple, base, dtype=dtype)
    return elementwise(raised, base, exponent)


operator("neg.out")(unary(partial(elementwise, python.neg)))
operator("abs.out")(unary(partial(elementwise, python.abs)))


@operator("sign.out", "sgn.out")
def sign(x: Tensor) -> Tensor:
    return elementwise(lambda v: cast(v > 0, v.dtype) - cast(v < 0, v.dtype), x)


@operator("clamp.out", "clamp.Tensor_out")
def clamp(x: Tensor, low: Tensor | Scalar | None, high: Tensor | Scalar | None) -> Tensor:
    dtype = common_type(*(each for each in (x, low, high) if each is not None))
    for limit, function in ((low, maths.maximum), (high, maths.minimum)):
        if limit is not None:
            x = elementwise(function, x, limit, dtype=dtype)
    return x


def _register_rounding(name: str, rounding: Primitive) -> None:
    @operator(f"{name}.out")
    def to_integer(x: Tensor) -> Tensor:
        return elementwise(rounding, x) if is_float(x.dtype) else x


for _name in ("floor", "ceil", "trunc"):
    _register_rounding(_name, getattr(primitives, _name))
_register_rounding("round", primitives.round_even)


def _register_function(name: str, function: Callable[[Expr], Expr]) -> None:
    operator(f"{name}.out")(unary(lambda x: floating(function, x)))


for _name in ("exp", "expm1", "log", "log1p", "erf", "tanh", "sigmoid", "sin", "cos", "sqrt"):
    _register_function(_name, getattr(maths, _name))
for _name in ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erfc"):
    _register_function(_name, partial(libm, _name))
_register_function("reciprocal", _SIMPLE_POWERS[-1])
_register_function("rsqrt", _SIMPLE_POWERS[-0.5])
_register_function("log2", lambda x: maths.log(x) / math.log(2))
_register_function("log10", lambda x: maths.log(x) / math.log(10))


@operator("atan2.out")
def atan2(a: Tensor, b: Tensor) -> Tensor:
    return floating(partial(libm, "atan2"), a, b)
