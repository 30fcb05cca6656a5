"""Operators that make a tensor from scalars."""

import math
from collections.abc import Sequence

from rushlight.compiler.dtypes import FLOAT64, INT64, DType, is_float
from rushlight.compiler.ir.expression import as_expr
from rushlight.compiler.ir.graph import Tensor, compute
from rushlight.compiler.ir.index import Index, Symbolic, ceil_divide, maximum
from rushlight.compiler.operators.conditions import Refusal, require
from rushlight.compiler.operators.elementwise import Scalar
from rushlight.compiler.operators.registry import Declared, operator
from rushlight.compiler.operators.views import require_sizes

_FIXED = (int, float)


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


@operator("arange.start_out")
def arange(start: Scalar, end: Scalar, step: Scalar, *, out: Declared) -> Tensor:
    require(step != 0, "the step cannot be 0")
    length: Index
    if isinstance(start, int | Symbolic) and isinstance(end, int | Symbolic) and type(step) is int:
        length = ceil_divide(end - start, step) if step > 0 else ceil_divide(start - end, -step)
    elif isinstance(start, _FIXED) and isinstance(end, _FIXED) and isinstance(step, _FIXED):
        steps = (end - start) / step
        require(abs(steps) < 2**63, f"a range from {start} to {end} by {step} has no length")
        length = math.ceil(steps)
    else:
        raise Refusal("a range that varies needs integer ends and a fixed integer step")
    dtype = FLOAT64 if is_float(out.dtype) else INT64
    return compute(
        [maximum(length, 0)],
        out.dtype,
        lambda i: as_expr(start, dtype) + as_expr(i, dtype) * as_expr(step, dtype),
    )


@operator("arange.out")
def arange_from_zero(end: Scalar, *, out: Declared) -> Tensor:
    return arange(0, end, 1, out=out)
