"""Resizing pictures. Each axis has a table of taps, which a pixel's channels all share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from rushlight.compiler.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType, is_float, working_type
from rushlight.compiler.graph.expression import (
    GREATEST,
    SUM,
    Expr,
    Operand,
    as_expr,
    cast,
    reduce,
    where,
)
from rushlight.compiler.graph.index import Index, ceil_divide, minimum, upper
from rushlight.compiler.graph.method import Tensor, compute, private
from rushlight.compiler.graph.operators.conditions import checked_index, require, require_at_most
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, replaced
from rushlight.compiler.graph.primitives import floor, libm, maths, round_away


def clamped(x: Expr, least: Operand, greatest: Operand) -> Expr:
    return maths.at_most(maths.at_least(x, least), greatest)


def cubic(distance: Expr, a: float = -0.75) -> Expr:
    """Keys' cubic convolution kernel."""
    d = abs(distance)
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return where(d < 1, near, where(d < 2, far, 0))


def triangle(distance: Expr) -> Expr:
    return maths.at_least(1 - abs(distance), 0)


@dataclass(frozen=True)
class _Axis:
    dim: int
    length: Index
    size: Index
    factor: float | None
    corners: bool

    def step(self, dtype: DType) -> Expr:
        """The distance in the input between neighbours in the result."""
        if self.corners:
            steps = as_expr(self.size - 1, dtype)
            return where(steps > 0, as_expr(self.length - 1, dtype) / steps, 0)
        if self.factor:
            return as_expr(1 / self.factor, dtype)
        return as_expr(self.length, dtype) / as_expr(self.size, dtype)

    def source(self, at: Index, dtype: DType) -> Expr:
        step, position = self.step(dtype), as_expr(at, dtype)
        return step * position if self.corners else step * (position + 0.5) - 0.5

    def inside(self, position: Expr) -> Expr:
        return clamped(cast(position, INT64), 0, self.length - 1)


def _table(shape: Sequence[Index], dtype: DType, element: Callable[..., Expr]) -> Tensor:
    """In memory, so that it is computed once and not for each pixel."""
    return private(compute(shape, dtype, element))


def _axes(
    x: Tensor, sizes: Sequence[Index] | None, factors: Sequence[Any] | None, corners: bool = False
) -> list[_Axis]:
    require(3 <= x.rank <= 5, f"it takes a batch of channels, not rank {x.rank}")
    lengths = x.shape[2:]
    require(
        len(sizes or factors or ()) == len(lengths), f"it needs {len(lengths)} sizes or factors"
    )
    factors = factors or [None] * len(lengths)
    require(len(factors) == len(lengths), f"it needs {len(lengths)} factors")
    for factor in factors:
        require(not factor or 2**-32 < factor < 2**32, f"a picture cannot be scaled by {factor}")
    require(bool(sizes) or None not in factors, "it needs sizes or factors")
    sizes = sizes or [_scaled(n, factor) for n, factor in zip(lengths, factors, strict=True)]
    for size in (*lengths, *sizes):
        require_at_most(1, size, "a picture's size must be {} at least, but is {}")
    each = zip(range(2, x.rank), lengths, sizes, factors, strict=True)
    return [_Axis(*axis, corners) for axis in each]


def _scaled(length: Index, factor: float) -> Index:
    if isinstance(length, int):
        return int(length * factor)
    # A ratio keeps the size symbolic. It must round as the product of floats does.
    ratio = Fraction(factor).limit_denominator(1 << 20)
    size = length * ratio.numerator // ratio.denominator
    if ratio != factor:
        exact = cast(as_expr(length, FLOAT64) * factor, INT64)
        require(exact.eq(size), f"a size of {{}} times {factor} rounds unevenly", length)
    return size


def _nearest_source(axis: _Axis) -> Callable[[Index], Index]:
    for times in (1, 2, 4, 8):  # exact in floats, so the result is a view
        whole = axis.factor in (None, times) or times <= 2
        if axis.size == axis.length * times and whole:
            return lambda at: at // times
    table = _table([axis.size], INT64, lambda at: axis.inside(axis.step(FLOAT32) * at))
    return lambda at: checked_index(table[at], axis.length)


@operator("upsample_nearest2d.vec_out")
def nearest(x: Tensor, sizes: Sequence[Index] | None, factors: Sequence[float] | None) -> Tensor:
    axes = _axes(x, sizes, factors)
    sources = [_nearest_source(axis) for axis in axes]
    return compute(
        (*x.shape[:2], *(axis.size for axis in axes)),
        x.dtype,
        lambda n, c, *i: x[n, c, *(source(at) for source, at in zip(sources, i, strict=True))],
    )


def _two_taps(axis: _Axis, dtype: DType) -> tuple[Tensor, Tensor]:
    """The first tap's position, and the second's weight."""

    def source(at: Index) -> Expr:
        exact = maths.at_least(axis.source(at, dtype), 0)
        return where(as_expr(axis.size).eq(axis.length), as_expr(at, dtype), exact)

    def weight(at: Index) -> Expr:
        return clamped(source(at) - cast(axis.inside(source(at)), dtype), 0, 1)

    first = _table([axis.size], INT64, lambda at: axis.inside(source(at)))
    return first, _table([axis.size], dtype, weight)


@operator("upsample_bilinear2d.vec_out")
def linear(
    x: Tensor, sizes: Sequence[Index] | None, corners: bool, factors: Sequence[float] | None
) -> Tensor:
    axes = _axes(x, sizes, factors, corners)
    if x.dtype == UINT8:
        return _resized_bytes(x, axes, triangle, 1)
    require(is_float(x.dtype), f"it takes floats or uint8, not {x.dtype}")
    taps = [_two_taps(axis, working_type(x.dtype)) for axis in axes]

    def blend(i: Sequence[Index], *chosen: Index) -> Expr:
        if len(chosen) == len(axes):
            return x[*i[:2], *chosen]
        axis, (first, weights) = axes[len(chosen)], taps[len(chosen)]
        low, weight = checked_index(first[i[axis.dim]], axis.length), weights[i[axis.dim]]
        high = minimum(low + 1, axis.length - 1)
        return blend(i, *chosen, low) * (1 - weight) + blend(i, *chosen, high) * weight

    return compute((*x.shape[:2], *(axis.size for axis in axes)), x.dtype, lambda *i: blend(i))


@operator("upsample_bicubic2d.out")
def bicubic(x: Tensor, sizes: Sequence[Index], corners: bool, *factors: float | None) -> Tensor:
    require(x.dtype == UINT8, f"it takes uint8, not {x.dtype}; export rewrites it for floats")
    return _resized_bytes(x, _axes(x, sizes, factors, corners), cubic, 2)


def _resized_bytes(
    x: Tensor, axes: Sequence[_Axis], kernel: Callable[[Expr], Expr], radius: int
) -> Tensor:
    """PyTorch rounds to bytes after each axis, from the last to the first."""
    for axis in reversed(axes):
        x = _filtered(x, axis, *_folded_taps(axis, kernel, radius))
    return x


def _folded_taps(axis: _Axis, kernel: Callable[[Expr], Expr], radius: int) -> tuple[Tensor, Tensor]:
    """A tap that falls outside adds its weight to the edge's."""

    def position(at: Index, tap: Index) -> Expr:
        return floor(axis.source(at, FLOAT64)) + (tap + 1 - radius)

    first = _table([axis.size], INT64, lambda at: axis.inside(position(at, 0)))

    def share(at: Index, tap: Index, other: Index) -> Expr:
        lands = axis.inside(position(at, other)).eq(first[at] + tap)
        return where(lands, kernel(axis.source(at, FLOAT64) - position(at, other)), 0)

    shape = axis.size, 2 * radius
    return first, _table(shape, FLOAT64, lambda *i: reduce(SUM, shape[1:], partial(share, *i)))


def _in_fixed_point(weights: Tensor) -> Tensor:
    """Weights with as many binary places as fit in 16 bits, as PyTorch has them for bytes."""

    def unit() -> Expr:
        greatest = reduce(GREATEST, weights.shape, lambda *i: weights[i])
        places = floor(libm("log2", 32767.5 / greatest))
        return libm("exp2", maths.at_most(places, 22))

    one = compute((), FLOAT64, unit)

    def whole(*i: Index) -> Expr:
        return round_away(weights[i] * one[()]) / one[()]

    return compute(weights.shape, FLOAT64, whole)


def _filtered(x: Tensor, axis: _Axis, first: Tensor, weights: Tensor) -> Tensor:
    """Along one axis, the weighted sums of the elements from each `first` on."""
    if axis.size == axis.length:
        return x
    if x.dtype == UINT8:
        weights = _in_fixed_point(weights)

    def element(*i: Index) -> Expr:
        at = i[axis.dim]

        def term(tap: Index) -> Expr:
            position = minimum(checked_index(first[at], axis.length) + tap, axis.length - 1)
            value, weight = x[replaced(i, axis.dim, position)], weights[at, tap]
            return where(weight.eq(0), 0, cast(value, weights.dtype) * weight)

        total = reduce(SUM, weights.shape[1:], term)
        return clamped(floor(total + 0.5), 0, 255) if x.dtype == UINT8 else total

    return compute(replaced(x.shape, axis.dim, axis.size), x.dtype, element)


def _wide_taps(
    axis: _Axis, kernel: Callable[[Expr], Expr], radius: int, dtype: DType
) -> tuple[Tensor, Tensor]:
    """The kernel is stretched over all the elements that one of the result stands for."""
    step = axis.step(dtype)
    stretch = maths.at_least(step, 1)
    if axis.factor and not axis.corners:
        most: Index = int(1 / axis.factor) + 1
    else:
        most = upper(ceil_divide(axis.length, axis.size)) * (1 + axis.corners)
    taps = minimum(2 * radius * most + 1, axis.length)

    def edge(at: Index, side: int) -> Expr:
        position = cast(step * (as_expr(at, dtype) + 0.5) + stretch * (side * radius) + 0.5, INT64)
        return clamped(position, 0, axis.length)

    def raw(at: Index, tap: Index) -> Expr:
        position = edge(at, -1) + tap
        distance = cast(position, dtype) - step * (as_expr(at, dtype) + 0.5) + 0.5
        return where(position < edge(at, 1), kernel(distance / stretch), 0)

    def weight(at: Index, tap: Index) -> Expr:
        total = reduce(SUM, [taps], partial(raw, at))
        return raw(at, tap) / where(total.eq(0), 1, total)

    first = _table([axis.size], INT64, lambda at: axis.inside(edge(at, -1)))
    return first, _table([axis.size, taps], dtype, weight)


def _antialiased(
    kernel: Callable[[Expr], Expr],
    radius: int,
    x: Tensor,
    sizes: Sequence[Index],
    corners: bool,
    *factors: float | None,
) -> Tensor:
    require(is_float(x.dtype) or x.dtype == UINT8, f"it takes floats or uint8, not {x.dtype}")
    result = converted(x, working_type(x.dtype))
    dtype = FLOAT64 if x.dtype == UINT8 else result.dtype
    for axis in reversed(_axes(x, sizes, factors, corners)):
        result = _filtered(result, axis, *_wide_taps(axis, kernel, radius, dtype))
    return converted(result, x.dtype)


operator("_upsample_bilinear2d_aa.out")(partial(_antialiased, triangle, 1))
operator("_upsample_bicubic2d_aa.out")(partial(_antialiased, partial(cubic, a=-0.5), 2))
