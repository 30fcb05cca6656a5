"""Functions of complex values, beyond their arithmetic."""

import math

from rushlight.compiler.dtypes import COMPLEX64, FLOAT32, FLOAT64
from rushlight.compiler.graph.primitives import Primitive, libm, maths, primitive, where
from rushlight.compiler.graph.primitives.language import Value

joined = Primitive("complex")
from_library = Primitive("complex_libm", 400)
"""C's function of `double complex`, which has PyTorch's branch cuts and special values."""


@primitive()
def real(z: Value) -> Value:
    return z.parts()[0]


@primitive()
def imaginary(z: Value) -> Value:
    return z.parts()[1]


@primitive()
def conjugate(z: Value) -> Value:
    x, y = z.parts()
    return joined(x, -y)


@primitive()
def is_infinite(z: Value) -> Value:
    x, y = z.parts()
    return abs(x).eq(math.inf) | abs(y).eq(math.inf)


@primitive(16)
def magnitude(z: Value) -> Value:
    if z.dtype != COMPLEX64:
        return libm("hypot", *z.parts())
    x, y = (part.astype(FLOAT64) for part in z.parts())  # where the squares cannot overflow
    return where(is_infinite(z), math.inf, maths.sqrt(x * x + y * y).astype(FLOAT32))


@primitive(200)
def angle(z: Value) -> Value:
    x, y = z.parts()
    return libm("atan2", y, x)


@primitive(24)
def sign(z: Value) -> Value:
    (x, y), size = z.parts(), magnitude(z)
    return where(size.eq(0), 0, joined(x / size, y / size))


@primitive(60)
def polar(size: Value, turn: Value) -> Value:
    return joined(size * maths.cos(turn), size * maths.sin(turn))


@primitive(80)
def exp(z: Value) -> Value:
    x, y = z.parts()
    size = maths.exp(x)
    return where(y.eq(0) | size.eq(0), joined(size, where(y.eq(0), y, 0)), polar(size, y))


@primitive(140)
def expm1(z: Value) -> Value:
    x, y = z.parts()
    half = maths.sin(y * 0.5)
    return joined(maths.expm1(x) * maths.cos(y) - 2 * half * half, maths.exp(x) * maths.sin(y))


@primitive(400)
def log1p(z: Value) -> Value:
    # The ratio undoes the rounding of 1 + z.
    rounded = z + 1
    plain = from_library("log", rounded)
    small = where(rounded.eq(1), z, plain * (z / (rounded - 1)))
    return where(magnitude(z) < 0.5, small, plain)
