"""Distances between the rows of matrices."""

import math
from collections.abc import Callable

from rushlight.compiler.dtypes import FLOAT64, INT64, is_float
from rushlight.compiler.graph.expression import GREATEST, Expr, as_expr, cast, reduce
from rushlight.compiler.graph.index import Index, maximum
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.arithmetic import raised
from rushlight.compiler.graph.operators.conditions import checked_index, require, require_equal
from rushlight.compiler.graph.operators.elementwise import broadcast_shape
from rushlight.compiler.graph.operators.reductions import summed
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import expand
from rushlight.compiler.graph.primitives import maths


def _norm(p: float, length: Index, difference: Callable[[Index], Expr]) -> Expr:
    require(p >= 0, f"there is no distance of order {p}")

    def size(k: Index) -> Expr:
        return abs(difference(k))

    if p == 0:
        return summed([length], lambda k: cast(size(k).ne(0), size(k).dtype))
    if p == 1:
        return summed([length], size)
    if p == 2:
        return maths.sqrt(summed([length], lambda k: difference(k) * difference(k)))
    if p == math.inf:
        return maths.at_least(reduce(GREATEST, [length], size), 0)
    total = summed([length], lambda k: raised(size(k), as_expr(p, size(k).dtype)))
    return raised(total, as_expr(1 / p, total.dtype))


@operator("_cdist_forward.out")
def between(a: Tensor, b: Tensor, p: float, method: int | None) -> Tensor:
    require(a.rank >= 2 and b.rank >= 2, "it takes matrices")
    require(is_float(a.dtype) and a.dtype == b.dtype, "it takes floats of one type")
    require_equal(a.shape[-1], b.shape[-1], "the lengths of the rows")
    batch = broadcast_shape(*(compute(each.shape[:-2], INT64, lambda *i: 0) for each in (a, b)))
    a, b = (expand(each, (*batch, *each.shape[-2:])) for each in (a, b))
    return compute(
        (*batch, a.shape[-2], b.shape[-2]),
        a.dtype,
        lambda *i: _norm(p, a.shape[-1], lambda k: a[*i[:-1], k] - b[*i[:-2], i[-1], k]),
    )


@operator("_pdist_forward.out")
def within(x: Tensor, p: float) -> Tensor:
    require(x.rank == 2 and is_float(x.dtype), "it takes a matrix of floats")
    rows, length = x.shape
    pairs = rows * (rows - 1) // 2

    def element(pair: Index) -> Expr:
        # Counted from the end, the pairs form a triangle, whose row follows from a square root.
        back = as_expr(pairs - 1 - pair)
        row = cast((maths.sqrt(cast(back, FLOAT64) * 8 + 1) - 1) / 2, INT64)
        ends = (-row + (rows - 2), row * (row + 1) / 2 - back + (rows - 1))
        first, second = (checked_index(each, maximum(rows, 1)) for each in ends)
        return _norm(p, length, lambda k: x[first, k] - x[second, k])

    return compute([pairs], x.dtype, element)
