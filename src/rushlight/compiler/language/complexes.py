"""Functions of complex values, beyond the arithmetic that `Value` has."""

import math

from llvmlite import ir

from rushlight.compiler.dtypes import COMPLEX64, COMPLEX128, FLOAT32, FLOAT64
from rushlight.compiler.language import maths
from rushlight.compiler.language.maths import costs, libm
from rushlight.compiler.language.values import Value, aligned, joined, parts, vector, where


def real(z: Value) -> Value:
    return parts(z)[0]


def imaginary(z: Value) -> Value:
    return parts(z)[1]


def conjugate(z: Value) -> Value:
    x, y = parts(z)
    return joined(x, -y)


def is_infinite(z: Value) -> Value:
    x, y = parts(z)
    return abs(x).eq(math.inf) | abs(y).eq(math.inf)


@costs(16)
def magnitude(z: Value) -> Value:
    if z.dtype != COMPLEX64:
        return libm("hypot", *parts(z))
    x, y = (part.astype(FLOAT64) for part in parts(z))  # where the squares cannot overflow
    return where(is_infinite(z), math.inf, maths.sqrt(x * x + y * y).astype(FLOAT32))


@costs(200)
def angle(z: Value) -> Value:
    x, y = parts(z)
    return libm("atan2", y, x)


@costs(24)
def sign(z: Value) -> Value:
    (x, y), size = parts(z), magnitude(z)
    return where(size.eq(0), 0, joined(x / size, y / size))


@costs(60)
def polar(size: Value, turn: Value) -> Value:
    return joined(size * maths.cos(turn), size * maths.sin(turn))


@costs(80)
def exp(z: Value) -> Value:
    x, y = parts(z)
    size = maths.exp(x)
    return where(y.eq(0) | size.eq(0), joined(size, where(y.eq(0), y, 0)), polar(size, y))


@costs(140)
def expm1(z: Value) -> Value:
    x, y = parts(z)
    half = maths.sin(y * 0.5)
    return joined(maths.expm1(x) * maths.cos(y) - 2 * half * half, maths.exp(x) * maths.sin(y))


@costs(400)
def log1p(z: Value) -> Value:
    # The ratio undoes the rounding of 1 + z.
    rounded = z + 1
    plain = from_library("log", rounded)
    small = where(rounded.eq(1), z, plain * (z / (rounded - 1)))
    return where(magnitude(z) < 0.5, small, plain)


@costs(400)
def from_library(name: str, *operands: Value) -> Value:
    """C's function of `double complex`, which has PyTorch's branch cuts and special values."""
    values = aligned(*operands)
    first, function = values[0], values[0].function
    given = [part for value in values for part in parts(value.astype(COMPLEX128))]
    # The 64-bit calling conventions pass and return such a number as two doubles.
    double, symbol = ir.DoubleType(), f"c{name}"
    signature = ir.FunctionType(ir.LiteralStructType([double] * 2), [double] * len(given))
    callee = function.module.globals.get(symbol) or ir.Function(function.module, signature, symbol)
    pairs = [
        function.builder.call(callee, [part.lane(number).llvm for part in given])
        for number in range(first.lanes)
    ]
    x, y = (
        vector([Value(function, function.builder.extract_value(p, side), FLOAT64) for p in pairs])
        for side in range(2)
    )
    return joined(x, y).astype(first.dtype)
