"""Computes a convolution with Winograd's transforms, where a count of cycles says that it pays."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import add, mul
from typing import NamedTuple

from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.ir import term
from rushlight.compiler.ir.expression import (
    DOT,
    GREATEST,
    SUM,
    Expr,
    Load,
    Reduce,
    as_expr,
    reduce_over,
    where,
)
from rushlight.compiler.ir.graph import Formula, Method, Tensor
from rushlight.compiler.ir.index import (
    Axis,
    Index,
    ceil_divide,
    fresh_axis,
    product,
    stride_along,
    unflatten,
    upper,
)
from rushlight.compiler.ir.term import substitute
from rushlight.compiler.ir.tiling import Tiling, Transformed
from rushlight.compiler.ir.transforms import transform
from rushlight.compiler.kernels.tile import best_tiling, roles
from rushlight.compiler.passes.exactness import exact_products
from rushlight.compiler.passes.packing import packed, side_tensor, untiled_products
from rushlight.compiler.passes.sparsity import share_of_cycles
from rushlight.compiler.target import Target

_MOST_POINTS = 81
_BYTES_PER_CYCLE = 6
"""From memory, where the weights of all but small models lie."""
_TRANSFORM_CYCLES = 2
"""For each point, and each vector of channels that enters or leaves."""
_WORTHWHILE = 0.85


class _Window(NamedTuple):
    row: Axis
    tap: Axis
    stride: int


def use_winograd(method: Method, target: Target) -> None:
    if target.bare_metal:  # the weights would grow, in a flash that has no room
        return
    exact = exact_products(method)
    for tensor, formula, dot in untiled_products(method):
        if dot.dtype == FLOAT32 and len(dot.axes) in (2, 3) and dot not in exact:
            tensor.definition = _Convolution(tensor, formula, dot, target).rewritten() or formula
    method.tidy()


def _window(source: Load, rows: Sequence[Axis], tap: Axis) -> _Window | None:
    """The row along which a tap slides, if one index is `stride * row + tap` and no other moves."""
    for row in rows:
        index, *others = [i for i in source.indices if {row, tap} & term.free(i)] or [0]
        stride = stride_along(index, row)
        if not others and stride_along(index, tap) == 1 and isinstance(stride, int) and stride > 0:
            return _Window(row, tap, stride) if isinstance(tap.extent, int) else None
    return None


def _entry(column: Sequence[float], row: Index) -> Expr:
    entry = as_expr(0, FLOAT32)
    for number, value in enumerate(column):
        entry = where(as_expr(row).eq(number), value, entry) if value else entry
    return entry


class _Convolution:
    def __init__(self, user: Tensor, formula: Formula, dot: Reduce, target: Target) -> None:
        self._user, self._formula, self._dot, self._target = user, formula, dot, target
        self._batch, self._rows, self._column = roles(formula.axes, *dot.operands)

    def rewritten(self) -> Formula | None:
        (source, weights), column, dot = self._dot.operands, self._column, self._dot
        if column is None or not (isinstance(source, Load) and isinstance(weights, Load)):
            return None
        windows = [found for tap in dot.axes[:-1] if (found := _window(source, self._rows, tap))]
        if len({each.row for each in windows}) != len(dot.axes) - 1 or not weights.tensor.constant:
            return None
        if not weights.free.issuperset(dot.axes) or not isinstance(dot.axes[-1].extent, int):
            return None
        best = min(self._tilings(windows), key=self._cycles, default=None)
        if best is None or self._cycles(best) > _WORTHWHILE * self._direct_cycles():
            return None
        width = best.vectors * self._target.lanes
        plain = packed(self._user, weights, self._batch, column, dot.axes, width)
        tables = self._transformed(plain, best.windows, width), self._gains(plain, width)
        operands = source, plain, *tables
        body = term.replace(self._formula.body, dot, reduce_over(DOT, dot.axes, *operands))
        return replace(self._formula, body=body, tilings=(best,))

    def _tilings(self, windows: list[_Window]) -> Iterator[Tiling]:
        assert self._column is not None
        axes, target = self._formula.axes, self._target
        choices = [
            [
                Transformed(axes.index(row) - len(axes), stride, found)
                for outputs in (2, 3, 4)
                if (found := transform(outputs, upper(tap.extent), stride))
            ]
            for row, tap, stride in windows
        ]
        for chosen in itertools.product(*choices):
            if math.prod(each.transform.points for each in chosen) <= _MOST_POINTS:
                patches = self._patches(chosen)
                tiling = best_tiling(patches, self._column.extent, target.lanes, target.registers)
                yield tiling._replace(windows=chosen)

    def _patches(self, windows: Sequence[Transformed]) -> Index:
        sizes = {self._formula.axes[each.axis]: each.transform.outputs for each in windows}
        return product(ceil_divide(row.extent, sizes.get(row, 1)) for row in self._rows)

    def _product_cycles(self, rows: int, depth: int, share: float = 1.0) -> float:
        assert self._column is not None
        weights = depth * upper(self._column.extent)
        arithmetic = share * rows * weights / self._target.lanes / 2
        memory = 4 * weights / _BYTES_PER_CYCLE
        return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)

    def _direct_cycles(self) -> float:
        rows, depth = (upper(product(a.extent for a in s)) for s in (self._rows, self._dot.axes))
        share = share_of_cycles(self._formula, self._dot, self._target)
        return self._product_cycles(rows, depth, share)

    def _cycles(self, tiling: Tiling) -> float:
        assert self._column is not None
        patches, channels = upper(self._patches(tiling.windows)), upper(self._dot.axes[-1].extent)
        rows = -(-patches // tiling.rows) * tiling.rows
        vectors = sum(-(-n // self._target.lanes) for n in (channels, upper(self._column.extent)))
        each = self._product_cycles(rows, channels + 4) + patches * vectors * _TRANSFORM_CYCLES
        return math.prod(window.transform.points for window in tiling.windows) * each

    def _transformed(self, plain: Expr, windows: Sequence[Transformed], width: int) -> Expr:
        """The weights by panel, point and channel. The result reads them at the first point."""
        assert self._column is not None
        (*taps, channel), column = self._dot.axes, self._column
        outer = [axis for axis in self._batch if axis in plain.free]
        counts = [window.transform.points for window in windows]

        def element(*i: Index) -> Expr:
            *batch, panel, point, depth, within = i
            at = dict(zip(outer, batch, strict=True)) | {
                channel: depth,
                column: panel * width + within,
            }
            factors = [
                [_entry(entries, row) for entries in zip(*window.transform.weighing, strict=True)]
                for window, row in zip(windows, unflatten(point, counts), strict=True)
            ]
            terms = (
                reduce(mul, (entries[n] for entries, n in zip(factors, place, strict=True)))
                * substitute(plain, at | dict(zip(taps, place, strict=True)))
                for place in itertools.product(*(range(len(each)) for each in factors))
            )
            return reduce(add, terms)

        panels = ceil_divide(column.extent, width)
        shape = (*(axis.extent for axis in outer), panels, math.prod(counts), channel.extent, width)
        table = side_tensor(self._user, shape, FLOAT32, element)
        return table[*outer, column // width, 0, channel, column % width]

    def _gains(self, plain: Expr, width: int) -> Expr:
        """For each panel and channel, the greatest sum of squares that a filter's taps have."""
        assert self._column is not None
        (*taps, channel), column = self._dot.axes, self._column
        outer = [axis for axis in self._batch if axis in plain.free]

        def element(*i: Index) -> Expr:
            *batch, panel, depth = i
            within = fresh_axis(width)
            at = dict(zip((*outer, channel), (*batch, depth), strict=True))
            weight = substitute(plain, at | {column: panel * width + within})
            return reduce_over(GREATEST, [within], reduce_over(SUM, taps, weight * weight))

        shape = (
            *(axis.extent for axis in outer),
            ceil_divide(column.extent, width),
            channel.extent,
        )
        return side_tensor(self._user, shape, FLOAT32, element)[*outer, column // width, channel]
