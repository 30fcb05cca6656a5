"""Comparisons, selections, and logical and bitwise operators."""

import math
import operator as python
from collections.abc import Callable
from functools import partial

from rushlight.compiler.dtypes import BOOL, FLOAT64, is_float, is_signed
from rushlight.compiler.graph.expression import LEAST, Expr, reduce, rounded, where
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import require
from rushlight.compiler.graph.operators.elementwise import (
    Argument,
    binary,
    broadcast_shape,
    common_type,
    element,
    elementwise,
)
from rushlight.compiler.graph.operators.registry import Declared, operator

Binary = Callable[[Expr, Expr], Expr]


def _register_comparison(name: str, relation: Binary) -> None:
    @operator(f"{name}.Tensor_out", f"{name}.Scalar_out")
    def compare(a: Tensor, b: Argument) -> Tensor:
        dtype = common_type(a, b)
        return elementwise(
            lambda x, y: relation(rounded(x, dtype), rounded(y, dtype)), a, b, result=BOOL
        )


def _register_bitwise(name: str, function: Binary, scalar_overload: str = "Scalar_out") -> None:
    @operator(f"bitwise_{name}.Tensor_out", f"bitwise_{name}.{scalar_overload}")
    def bitwise(a: Tensor, b: Argument) -> Tensor:
        require(not is_float(common_type(a, b)), "bitwise operators take integers")
        return elementwise(function, a, b)


def _shift_is_defined(count: Expr) -> Expr:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def _shift_left(x: Expr, count: Expr) -> Expr:
    return where(_shift_is_defined(count), x << count, 0)


def _shift_right(x: Expr, count: Expr) -> Expr:
    sign = x >> 8 * x.dtype.itemsize - 1 if is_signed(x.dtype) else 0
    return where(_shift_is_defined(count), x >> count, sign)


for _name in ("lt", "le", "gt", "ge"):
    _register_comparison(_name, getattr(python, _name))
_register_comparison("eq", Expr.eq)
_register_comparison("ne", Expr.ne)
for _name, _function in (("and", python.and_), ("or", python.or_), ("xor", python.xor)):
    operator(f"logical_{_name}.out")(binary(partial(elementwise, _function, dtype=BOOL)))
    _register_bitwise(_name, _function)
_register_bitwise("left_shift", _shift_left, "Tensor_Scalar_out")
_register_bitwise("right_shift", _shift_right, "Tensor_Scalar_out")


@operator("logical_not.out")
def logical_not(x: Tensor) -> Tensor:
    return elementwise(python.invert, x, dtype=BOOL)


@operator("bitwise_not.out")
def bitwise_not(x: Tensor) -> Tensor:
    require(not is_float(x.dtype), "bitwise operators take integers")
    return elementwise(python.invert, x)


@operator("isnan.out")
def is_nan(x: Tensor) -> Tensor:
    return elementwise(lambda v: v.ne(v), x, result=BOOL)


@operator("isinf.out")
def is_infinite(x: Tensor) -> Tensor:
    return elementwise(
        lambda v: abs(v).eq(math.inf) if is_float(x.dtype) else v.ne(v), x, result=BOOL
    )


@operator("where.self_out")
def choose(condition: Tensor, a: Argument, b: Argument, /) -> Tensor:
    dtype = common_type(a, b)
    return compute(
        broadcast_shape(condition, a, b),
        dtype,
        lambda *i: where(element(condition, i, BOOL), element(a, i, dtype), element(b, i, dtype)),
    )


@operator("masked_fill.Scalar_out", "masked_fill.Tensor_out")
def masked_fill(x: Tensor, mask: Tensor, value: Argument) -> Tensor:
    return choose(mask, elementwise(lambda v: v, value, dtype=x.dtype), x)


@operator("allclose.out")
def all_close(
    a: Tensor,
    b: Tensor,
    relative: float,
    absolute: float,
    equal_nan: bool,
    unused: bool,
    *,
    out: Declared,
) -> Tensor:
    def close(x: Expr, y: Expr) -> Expr:
        near = (abs(x - y) <= abs(y) * relative + absolute) & (abs(x - y) < math.inf)
        return x.eq(y) | near | (x.ne(x) & y.ne(y) & equal_nan)

    each = elementwise(close, a, b, dtype=FLOAT64, result=BOOL)
    return compute(out.bounds, BOOL, lambda *i: reduce(LEAST, each.shape, lambda *r: each[r]))
