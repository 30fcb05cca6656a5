"""Operators that make and split complex numbers, and the complex forms of the others."""

import math
import operator as python
from collections.abc import Callable
from functools import partial
from typing import Any

from rushlight.compiler.dtypes import BOOL, FLOAT32, FLOAT64, complex_type, is_complex, real_type
from rushlight.compiler.graph.expression import Expr, apply, constant
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.conditions import require, require_equal
from rushlight.compiler.graph.operators.elementwise import (
    Argument,
    common_type,
    dtype_named,
    elementwise,
    unary,
)
from rushlight.compiler.graph.operators.joining import stack
from rushlight.compiler.graph.operators.registry import OPERATORS, operator
from rushlight.compiler.graph.operators.views import converted, select
from rushlight.compiler.graph.primitives import Primitive, complexes
from rushlight.compiler.graph.primitives.complexes import from_library
from rushlight.formats.scalar_types import scalar_type

COMPLEX_FORMS: dict[str, Callable[..., Any]] = {}
"""What runs in an operator's place when any of its arguments is complex."""


def _complex_form(function: Callable[..., Any], *names: str) -> None:
    COMPLEX_FORMS.update({f"aten::{name}": function for name in names})


def _require_complex(z: Tensor) -> None:
    require(is_complex(z.dtype), f"it takes complex numbers, not {z.dtype}")


def _measured(function: Primitive, z: Tensor) -> Tensor:
    _require_complex(z)
    dtype = real_type(z.dtype)
    return elementwise(lambda v: apply(function, v, dtype=dtype), z, result=dtype)


def _made(function: Primitive, a: Tensor, b: Tensor) -> Tensor:
    require(
        a.dtype == b.dtype and a.dtype in (FLOAT32, FLOAT64),
        f"a complex number is made of two float32 or two float64, not {a.dtype} and {b.dtype}",
    )
    dtype = complex_type(a.dtype)
    return elementwise(lambda x, y: apply(function, x, y, dtype=dtype), a, b, result=dtype)


real_part = partial(_measured, complexes.real)
imaginary_part = partial(_measured, complexes.imaginary)
from_parts = operator("complex.out")(partial(_made, complexes.joined))
operator("polar.out")(partial(_made, complexes.polar))
operator("_neg_view_copy.out")(unary(partial(elementwise, python.neg)))


@operator("Complex.float")
def complex_scalar(real: float, imaginary: float) -> complex:
    """A `.pte` has no complex values, so an instruction makes each."""
    return complex(real, imaginary)


@operator("view_as_real_copy.out")
def as_pairs(z: Tensor) -> Tensor:
    return stack([real_part(z), imaginary_part(z)], -1)


@operator("view_as_complex_copy.out")
def from_pairs(x: Tensor) -> Tensor:
    require(x.rank > 0, "a scalar is not a pair")
    require_equal(x.shape[-1], 2, "the last axis and 2")
    return from_parts(select(x, -1, 0), select(x, -1, 1))


@operator("_conj_copy.out", "_conj_physical.out", "conj_physical.out")
def conjugate(z: Tensor) -> Tensor:
    return elementwise(complexes.conjugate, z) if is_complex(z.dtype) else z


# Export spells these two with other operators, unless their argument is complex.
operator("angle.out")(partial(_measured, complexes.angle))


@operator("exp2.out")
def power_of_two(z: Tensor) -> Tensor:
    _require_complex(z)
    return elementwise(lambda v: complexes.exp(v * math.log(2)), z)


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "exp": complexes.exp,
    "expm1": complexes.expm1,
    "log1p": complexes.log1p,
    "sgn": complexes.sign,
    "sigmoid": lambda z: 1 / (complexes.exp(-z) + 1),
    "reciprocal": lambda z: 1 / z,
    "rsqrt": lambda z: 1 / from_library("sqrt", z),
    "log2": lambda z: from_library("log", z) / math.log(2),
    "log10": lambda z: from_library("log", z) / math.log(10),
    "sqrt": partial(from_library, "sqrt"),
    "log": partial(from_library, "log"),
}
for _name in ("sin", "cos", "tan"):
    for _variant in (_name, f"a{_name}", f"{_name}h", f"a{_name}h"):
        _FUNCTIONS[_variant] = partial(from_library, _variant)
for _name, _function in _FUNCTIONS.items():
    _complex_form(partial(elementwise, _function), f"{_name}.out")

_SIMPLE_POWERS: dict[complex, Callable[[Expr], Expr]] = {
    0: lambda z: constant(1, z.dtype),
    1: lambda z: z,
    2: lambda z: z * z,
    3: lambda z: z * z * z,
    -2: lambda z: 1 / (z * z),
    -1: _FUNCTIONS["reciprocal"],
    0.5: _FUNCTIONS["sqrt"],
    -0.5: _FUNCTIONS["rsqrt"],
}


def _power(base: Argument, exponent: Argument) -> Tensor:
    if isinstance(exponent, int | float | complex) and exponent in _SIMPLE_POWERS:
        return elementwise(_SIMPLE_POWERS[exponent], base, dtype=common_type(base, exponent))
    return elementwise(partial(from_library, "pow"), base, exponent)


def _is_infinite(z: Tensor) -> Tensor:
    return elementwise(lambda v: apply(complexes.is_infinite, v, dtype=BOOL), z, result=BOOL)


_complex_form(_power, "pow.Tensor_Scalar_out", "pow.Tensor_Tensor_out", "pow.Scalar_out")
_complex_form(partial(elementwise, python.truediv), "div.out", "div.Scalar_out")
_complex_form(partial(_measured, complexes.magnitude), "abs.out")
_complex_form(_is_infinite, "isinf.out")


def _linear_reduction(name: str, z: Tensor, *options: Any) -> Tensor:
    """Each part by itself, with the real operator's precision. `dtype` is the last option."""
    reduction, (*others, dtype) = OPERATORS[f"aten::{name}"], options
    z = converted(z, dtype_named(dtype, z.dtype))
    if not is_complex(z.dtype):
        return reduction(z, *options)
    return from_parts(*(reduction(part(z), *others, None) for part in (real_part, imaginary_part)))


def _prod(name: str, z: Tensor, *options: Any) -> Tensor:
    *others, dtype = options
    return OPERATORS[f"aten::{name}"](z, *others, scalar_type(dtype_named(dtype, z.dtype)))


def _variance(name: str, z: Tensor, *options: Any) -> Tensor:
    spreads = (OPERATORS[f"aten::{name}"](p(z), *options) for p in (real_part, imaginary_part))
    return elementwise(python.add, *spreads)


for _name in ("sum.IntList_out", "sum.out", "mean.out", "mean.dtype_out", "cumsum.out"):
    _complex_form(partial(_linear_reduction, _name), _name)
for _name in ("prod.int_out", "prod.out", "cumprod.out"):
    _complex_form(partial(_prod, _name), _name)
for _name in ("var.correction_out", "var.out"):
    _complex_form(partial(_variance, _name), _name)
