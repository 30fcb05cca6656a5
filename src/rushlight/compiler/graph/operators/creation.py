"""Operators that make a tensor from scalars."""

import math
from collections.abc import Sequence

from rushlight.compiler.dtypes import FLOAT64, INT64, DType, is_float
from rushlight.compiler.graph.expression import as_expr
from rushlight.compiler.graph.index import Index, Symbolic, ceil_divide, maximum
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import Refusal, require
from rushlight.compiler.graph.operators.elementwise import Scalar
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.compiler.graph.operators.views import require_sizes

_FIXED = (int, float)
_PARTS = 1024
"""Floats hold such fractions of a size exactly, so integers count a range as PyTorch does."""


def filled(shape: Sequence[Index], value: Scalar, dtype: DType) -> Tensor:
    require_sizes(shape)
    return compute(shape, dtype, lambda *i: value)


@operator("full.out")
def full(shape: Sequence[Index], value: Scalar, *, out: Declared) -> Tensor:
    return filled(shape, value, out.dtype)


@operator("full_like.out", "fill.Scalar_out")
def full_like(x: Tensor, value: Scalar, memory_format: object = None, *, out: Declared) -> Tensor:
    return filled(x.shape, value, out.dtype)


@operator("scalar_tensor.out")
def scalar_tensor(value: Scalar, *, out: Declared) -> Tensor:
    return filled((), value, out.dtype)


@operator("zeros.out", "empty.out", "dim_order_ops::_empty_dim_order.out")
def zeros(shape: Sequence[Index], layout: object = None, *, out: Declared) -> Tensor:
    return filled(shape, 0, out.dtype)


@operator("ones.out")
def ones(shape: Sequence[Index], *, out: Declared) -> Tensor:
    return filled(shape, 1, out.dtype)


def _whole(number: Scalar) -> Index:
    if isinstance(number, float) and number.is_integer() and abs(number) < 2**53:
        return int(number)
    if isinstance(number, int | Symbolic):
        return number
    raise Refusal(
        f"a range that varies needs ends and a step that are sizes or multiples of 1/{_PARTS}"
    )


def _length(start: Scalar, end: Scalar, step: Scalar) -> Index:
    if not isinstance(step, _FIXED):
        raise Refusal("the step of a range cannot vary")
    if any(isinstance(each, float) for each in (start, end, step)):
        if isinstance(start, _FIXED) and isinstance(end, _FIXED):
            steps = (end - start) / step
            require(abs(steps) < 2**63, f"a range from {start} to {end} by {step} has no length")
            return math.ceil(steps)
        start, end, step = start * _PARTS, end * _PARTS, step * _PARTS
    distance = _whole(end) - _whole(start)
    return ceil_divide(distance if step > 0 else -distance, _whole(abs(step)))


@operator("arange.start_out")
def arange(start: Scalar, end: Scalar, step: Scalar, *, out: Declared) -> Tensor:
    require(step != 0, "the step cannot be 0")
    length = _length(start, end, step)
    dtype = FLOAT64 if is_float(out.dtype) else INT64
    return compute(
        [maximum(length, 0)],
        out.dtype,
        lambda i: as_expr(start, dtype) + as_expr(i, dtype) * as_expr(step, dtype),
    )


@operator("arange.out")
def arange_from_zero(end: Scalar, *, out: Declared) -> Tensor:
    return arange(0, end, 1, out=out)
