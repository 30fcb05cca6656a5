"""Operators on sizes and other scalars.

A scalar is a Python number, a symbolic index, or an expression with no axes.
"""

import inspect
import operator as python
from collections.abc import Callable
from typing import Any

from rushlight.compiler.dtypes import BOOL, FLOAT64, INT64, is_float
from rushlight.compiler.graph import index, primitives
from rushlight.compiler.graph.expression import Const, Expr, as_expr, as_index, cast, where
from rushlight.compiler.graph.index import Index, Symbolic, lower
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.arithmetic import (
    floored_quotient,
    truncated_quotient,
    truncated_remainder,
)
from rushlight.compiler.graph.operators.conditions import dimension, require, require_equal
from rushlight.compiler.graph.operators.elementwise import Scalar, type_of
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.primitives import Primitive, maths

_PRIMITIVE = "executorch_prim::"


def simplest(value: Expr) -> Scalar:
    if isinstance(value, Const):
        return value.value
    known = as_index(value)
    return value if known is None else known


@operator("sym_size.int")
def size(x: Tensor, dim: int) -> Index:
    require(x.rank > 0, "a scalar has no sizes")
    return x.shape[dimension(dim, x.rank)]


@operator("sym_numel")
def count(x: Tensor) -> Index:
    return x.count


@operator("_local_scalar_dense")
def item(x: Tensor) -> Scalar:
    require_equal(x.count, 1, "a scalar's element count and 1")
    dtype = FLOAT64 if is_float(x.dtype) else BOOL if x.dtype == BOOL else INT64
    return cast(x[(0,) * x.rank], dtype)


def _register(
    names: str, on_values: Callable[..., Expr], on_indices: Callable[..., Any] | None = None
) -> None:
    """`on_indices` keeps sizes symbolic. It returns None where it does not apply."""
    arity = len(inspect.signature(on_values).parameters)

    @operator(*(_PRIMITIVE + name for name in names.split()))
    def primitive(*operands: Scalar) -> Scalar:
        require(len(operands) == arity, f"it cannot take {len(operands)} arguments")
        if on_indices and all(isinstance(each, int | Symbolic) for each in operands):
            exact = on_indices(*operands)
            if exact is not None:
                return int(exact) if isinstance(exact, bool) else exact
        dtype = FLOAT64 if any(is_float(type_of(each)) for each in operands) else INT64
        return simplest(on_values(*(as_expr(each, dtype) for each in operands)))


def _if_natural(function: Callable[[Index, Index], Index]) -> Callable[..., Index | None]:
    """For the operators that round towards zero, which equals rounding down on natural numbers."""
    return lambda a, b: function(a, b) if lower(a) >= 0 and lower(b) > 0 else None


def _to_integer(rounding: Primitive) -> Callable[[Expr], Expr]:
    return lambda x: cast(rounding(cast(x, FLOAT64)), INT64)


for _name in ("add", "sub", "mul", "neg"):
    _register(f"{_name}.Scalar", getattr(python, _name), getattr(python, _name))
for _name in ("lt", "le", "gt", "ge"):
    _register(f"{_name}.Scalar", getattr(python, _name))
_register("eq.Scalar", Expr.eq)
_register("truediv.Scalar", lambda a, b: cast(a, FLOAT64) / cast(b, FLOAT64))
_register("floordiv.Scalar", floored_quotient, lambda a, b: a // b if lower(b) > 0 else None)
_register("floordiv.int", truncated_quotient, _if_natural(python.floordiv))
_register("mod.Scalar mod.int", truncated_remainder, _if_natural(python.mod))
_register("sym_max.Scalar", lambda a, b: maths.maximum(a, b), index.maximum)
_register("sym_min.Scalar", lambda a, b: maths.minimum(a, b), index.minimum)
_register("ceil.Scalar", _to_integer(primitives.ceil), lambda a: a)
_register("trunc.Scalar sym_int.Scalar", _to_integer(primitives.trunc), lambda a: a)
_register("round.Scalar", _to_integer(primitives.round_even), lambda a: a)
_register("sym_float.Scalar", lambda a: cast(a, FLOAT64))
_register("sym_not.Scalar", lambda a: a.eq(0))
_register("sym_ite.Scalar", lambda condition, a, b: where(condition.ne(0), a, b))
