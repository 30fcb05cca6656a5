"""Sampling a picture or a volume at the points of a grid."""

import itertools
import operator as python
from collections.abc import Sequence
from functools import reduce

from rushlight.compiler.dtypes import INT64, is_float
from rushlight.compiler.graph.expression import Expr, as_expr, cast, where
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import checked_index, require, require_equal
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.resizing import clamped, cubic
from rushlight.compiler.graph.operators.windows import channels_first
from rushlight.compiler.graph.primitives import floor, maths, round_even

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _brought_inside(position: Expr, size: Index, padding: int, corners: bool) -> Expr:
    if padding == _ZEROS:
        return position
    if padding == _REFLECTION:
        low, span = 0 if corners else -0.5, as_expr(size - corners, position.dtype)
        distance = abs(position - low)
        rest = distance - floor(distance / (span * 2)) * (span * 2)
        position = where(span > 0, maths.at_most(rest, span * 2 - rest) + low, 0)
    return clamped(where(position.ne(position), 0, position), 0, size - 1)


def _taps(
    coordinate: Expr, size: Index, mode: int, padding: int, corners: bool
) -> list[tuple[Expr, Expr | int]]:
    """Whole positions along one axis, with their weights."""
    position = (coordinate + 1) * (as_expr(size - corners, coordinate.dtype) / 2)
    position = position if corners else position - 0.5
    if mode == _CUBIC:
        around = (floor(position) + step for step in range(-1, 3))
        return [(_brought_inside(p, size, padding, corners), cubic(position - p)) for p in around]
    position = _brought_inside(position, size, padding, corners)
    if mode == _NEAREST:
        return [(round_even(position), 1)]
    low = floor(position)
    return [(low, 1 - (position - low)), (low + 1, position - low)]


@operator("grid_sampler_2d.out", "grid_sampler_3d.out")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    require(
        5 >= x.rank == grid.rank > 2, f"an input of rank {x.rank} has a grid of rank {grid.rank}"
    )
    require(is_float(x.dtype) and x.dtype == grid.dtype, "it takes floats of one type")
    require(mode in range(3) and padding in range(3), f"there are no modes {mode} and {padding}")
    require_equal(x.shape[0], grid.shape[0], "the batches of the input and the grid")
    sizes = x.shape[2:]
    require_equal(grid.shape[-1], len(sizes), "the grid's coordinates and the input's axes")

    def read(n: Index, channel: Index, point: Sequence[Expr]) -> Expr:
        each = list(zip(point, sizes, strict=True))
        inside = reduce(python.and_, ((p >= 0) & (p < size) for p, size in each))
        at = (checked_index(cast(where(inside, p, 0), INT64), size) for p, size in each)
        return where(inside, x[n, channel, *at], 0)

    def element(*i: Index) -> Expr:
        # The grid lists coordinates from the last axis to the first.
        axes = [
            _taps(grid[*i[:-1], len(sizes) - 1 - dim], size, mode, padding, corners)
            for dim, size in enumerate(sizes)
        ]
        terms = (
            read(i[0], i[-1], [p for p, _ in taps]) * reduce(python.mul, (w for _, w in taps))
            for taps in itertools.product(*axes)
        )
        return reduce(python.add, terms)

    return channels_first(compute((*grid.shape[:-1], x.shape[1]), x.dtype, element))
