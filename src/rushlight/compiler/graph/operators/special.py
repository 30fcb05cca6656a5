"""Special functions, orthogonal polynomials, and operators on a number's representation."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from rushlight.compiler.dtypes import BOOL, FLOAT64, INT32, is_float
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Expr, apply, as_expr, cast, where
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.conditions import checked, require
from rushlight.compiler.graph.operators.elementwise import (
    Argument,
    binary,
    common_type,
    elementwise,
    float_type,
    floating,
    unary,
)
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.primitives import Primitive, libm, primitive, special
from rushlight.compiler.graph.primitives.language import Value, aligned
from rushlight.compiler.graph.primitives.maths import exp

_MOST_STEPS = 1 << 20


def _in_float64(name: str, definition: Callable[..., Value]) -> Callable[..., Tensor]:
    costly = Primitive(name, 200, definition)
    return partial(floating, lambda *v: costly(*(cast(each, FLOAT64) for each in v)))


def _bessel_i(order: int, x: Value) -> Value:
    return special.scaled_bessel_i(order, x) * exp(abs(x))


def _bessel_k(order: int, x: Value) -> Value:
    return special.scaled_bessel_k(order, x) * exp(-x)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "digamma": special.digamma,
    "erfinv": special.erfinv,
    "hypot": partial(libm, "hypot"),
    "i0": partial(_bessel_i, 0),
    "igamma": lambda a, x: special.incomplete_gamma(a, x)[0],
    "igammac": lambda a, x: special.incomplete_gamma(a, x)[1],
    "lgamma": partial(libm, "lgamma"),
    "special_airy_ai": special.airy,
    "special_erfcx": special.erfcx,
    "special_i1": partial(_bessel_i, 1),
    "special_ndtri": special.ndtri,
}
for _order in (0, 1):
    _FUNCTIONS |= {
        f"special_bessel_j{_order}": partial(libm, f"j{_order}"),
        f"special_bessel_y{_order}": partial(libm, f"y{_order}"),
        f"special_i{_order}e": partial(special.scaled_bessel_i, _order),
        f"special_modified_bessel_i{_order}": partial(_bessel_i, _order),
        f"special_modified_bessel_k{_order}": partial(_bessel_k, _order),
        f"special_scaled_modified_bessel_k{_order}": partial(special.scaled_bessel_k, _order),
    }
for _name, _function in _FUNCTIONS.items():
    _arity = binary if _name in ("hypot", "igamma", "igammac") else unary
    operator(f"{_name}.out")(_arity(_in_float64(_name, _function)))


def _within_reach(steps: Expr, value: Expr, what: str) -> Expr:
    """`value`, where it takes no more `steps` of a recurrence than are reasonable."""
    return where(checked(~(steps > _MOST_STEPS), f"{what} is beyond {_MOST_STEPS:,}"), value, 1)


def _summable(q: Argument) -> Tensor:
    """The zeta function sums from `q` up to 10, unless that is a pole."""

    def limited(v: Expr) -> Expr:
        steps = where(primitives.floor(v).eq(v), 0, -v)
        return _within_reach(steps, v, "a negative argument")

    return elementwise(limited, q, dtype=FLOAT64)


@operator("special_zeta.out", "special_zeta.self_scalar_out", "special_zeta.other_scalar_out")
def zeta(s: Argument, q: Argument) -> Tensor:
    return _in_float64("zeta", special.zeta)(s, _summable(q))


@operator("polygamma.out")
def polygamma(order: int, x: Tensor) -> Tensor:
    require(order >= 0, f"there is no derivative of order {order}")
    if order == 0:
        return _in_float64("digamma", special.digamma)(x)
    return _in_float64("polygamma", special.polygamma)(order, _summable(x) if order > 1 else x)


def _register_polynomial(
    name: str,
    first: Callable[[Value], Value],
    following: Callable[[Value, Value, Value, Value], Value],
    shifted: bool = False,
) -> None:
    """`following(x, k, p, q)` is the polynomial of degree `k + 1`, after `p` and `q`."""

    @primitive(200)
    def evaluate(x: Value, degree: Value) -> Value:
        x, degree = aligned(x + x - 1 if shifted else x, primitives.trunc(degree))
        last = special.iterate(
            (1, first(x), 1),
            lambda p, q, k: (k < degree) & (k + 1 > k) & q.eq(q),
            lambda p, q, k: (q, following(x, k, p, q), k + 1),
        )[1]
        return primitives.where(degree > 0, last, degree.eq(0).astype(x.dtype))

    overloads = (f"special_{name}.{each}out" for each in ("", "x_scalar_", "n_scalar_"))

    def polynomial(x: Expr, degree: Expr) -> Expr:
        return evaluate(x, _within_reach(degree, degree, "a polynomial's degree"))

    operator(*overloads)(binary(partial(floating, polynomial)))


for _kind, _slope, _shift in (("t", 1, 0), ("u", 2, 0), ("v", 2, -1), ("w", 2, 1)):
    for _prefix in ("", "shifted_"):
        _register_polynomial(
            f"{_prefix}chebyshev_polynomial_{_kind}",
            partial(lambda slope, shift, x: x * slope + shift, _slope, _shift),
            lambda x, k, p, q: (x + x) * q - p,
            shifted=bool(_prefix),
        )
_register_polynomial(
    "hermite_polynomial_h", lambda x: x + x, lambda x, k, p, q: (x * q - k * p) * 2
)
_register_polynomial("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * q - k * p)
_register_polynomial(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1),
)
_register_polynomial(
    "legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1)
)


@primitive(200)
def _euclid(a: Value, b: Value) -> Value:
    def step(a: Value, b: Value) -> tuple[Value, Value]:
        # Lanes that have finished still divide, and the least integer by -1 would trap.
        return b, a % primitives.where(b.eq(0) | (b + 1).eq(0) & (b < 0), 1, b)

    return special.iterate((abs(a), abs(b)), lambda a, b: b.ne(0), step)[0]


@operator("gcd.out")
def common_divisor(a: Tensor, b: Tensor) -> Tensor:
    require(common_type(a, b).kind in "iu", "it takes integers")
    return elementwise(_euclid, a, b)


@operator("copysign.out", "copysign.Scalar_out")
def with_sign(size: Tensor, sign: Argument) -> Tensor:
    return floating(primitives.copysign, size, sign)


@operator("signbit.out")
def sign_bit(x: Tensor) -> Tensor:
    def negative(v: Expr) -> Expr:
        return primitives.copysign(as_expr(1, v.dtype), v) < 0

    return elementwise(negative, x, dtype=float_type(x), result=BOOL)


@operator("nextafter.out")
def next_after(x: Tensor, towards: Tensor) -> Tensor:
    dtype = float_type(x, towards)
    integer = np.dtype(f"i{dtype.itemsize}")

    def step(v: Expr, goal: Expr) -> Expr:
        bits = primitives.bitcast(cast(abs(v), dtype), integer)
        outwards = v.eq(0) | ((goal > v) ^ (v < 0))
        size = primitives.bitcast(where(outwards, bits + 1, bits - 1), dtype)
        moved = primitives.copysign(cast(size, v.dtype), where(v.eq(0), goal, v))
        return where(v.eq(goal), goal, where(v.ne(v) | goal.ne(goal), math.nan, moved))

    return floating(step, x, towards)


@operator("frexp.Tensor_out")
def mantissa_and_exponent(x: Tensor) -> list[Tensor]:
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")

    def exponent(v: Expr) -> Expr:
        return apply(primitives.binary_exponent, v, dtype=INT32)

    def mantissa(v: Expr) -> Expr:
        # In two halves, since a subnormal's scale overflows.
        half, power = exponent(v) / 2, exponent(v)
        first, second = (libm("exp2", cast(-n, FLOAT64)) for n in (half, power - half))
        return cast(v, FLOAT64) * first * second

    return [elementwise(mantissa, x), elementwise(exponent, x, result=INT32)]
