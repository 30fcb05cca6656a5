"""Convolutions with small windows, by Winograd's transforms: fewer products, and more weights."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add, mul

from rushlight.compiler.algorithms.winograd.kernel import (
    Transformed,
    WinogradOperands,
    WinogradTiling,
)
from rushlight.compiler.algorithms.winograd.transforms import transform
from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import (
    DOT,
    GREATEST,
    SUM,
    Expr,
    Load,
    as_expr,
    reduce_over,
    where,
)
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    ceil_divide,
    fresh_axis,
    prod,
    size_of,
    stride_along,
    unflatten,
    upper,
)
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.passes.constants import side_tensor
from rushlight.compiler.graph.term import free, substitute
from rushlight.compiler.schedule.algorithm import Candidate, Tiled, tiled
from rushlight.compiler.schedule.costs import best_tile, matmul_cycles, weight_bytes
from rushlight.compiler.schedule.packing import packed
from rushlight.compiler.target import Target
from rushlight.formats.container import round_up

_MOST_POINTS = 81


def candidates(tensor: Tensor, node: Contraction, target: Target) -> Iterator[Candidate]:
    source, weights, (*taps, channel) = node.left, node.right, node.k
    if len(taps) not in (1, 2) or node.n is None or tensor.constant:
        return
    if not (isinstance(source, Load) and isinstance(weights, Load) and weights.tensor.constant):
        return
    if weights.dtype != FLOAT32 or not weights.free.issuperset(node.k):
        return
    choices = [list(_transforms(source, node.m, tap)) for tap in taps]
    for windows in itertools.product(*choices) if isinstance(channel.extent, int) else ():
        convolution = _Convolution(tensor, node, node.n, windows, target)
        if len({each.row for each in windows}) == len(taps) and convolution.points <= _MOST_POINTS:
            size = weight_bytes(node) * (1 + convolution.points / upper(size_of(taps)))
            cost = convolution.cycles() / target.machine.worthwhile_share
            yield Candidate(cost, size, convolution.pack, is_exact=False)


def _transforms(source: Load, rows: Sequence[Axis], tap: Axis) -> Iterator[Transformed]:
    """Along the row that a tap slides on: one index is `stride * row + tap`, and no other moves."""
    for row in rows if isinstance(tap.extent, int) else ():
        index, *others = [i for i in source.indices if {row, tap} & free(i)] or [0]
        stride = stride_along(index, row)
        if not others and stride_along(index, tap) == 1 and isinstance(stride, int) and stride > 0:
            found = (transform(outputs, upper(tap.extent), stride) for outputs in (2, 3, 4))
            yield from (Transformed(row, stride, each) for each in found if each)
            return


def _entry(column: Sequence[float], row: Index) -> Expr:
    entry = as_expr(0, FLOAT32)
    for number, value in enumerate(column):
        entry = where(as_expr(row).eq(number), value, entry) if value else entry
    return entry


class _Convolution:
    def __init__(
        self,
        user: Tensor,
        node: Contraction,
        column: Axis,
        windows: tuple[Transformed, ...],
        target: Target,
    ) -> None:
        self._user, self._node, self._column, self._target = user, node, column, target
        self.points = math.prod(each.transform.points for each in windows)
        outputs = {each.row: each.transform.outputs for each in windows}
        self._patches = prod(ceil_divide(row.extent, outputs.get(row, 1)) for row in node.m)
        tile = best_tile(
            self._patches, column.extent, target.lanes, target.registers, target.machine
        )
        self._tiling = WinogradTiling(*tile, windows)

    def cycles(self) -> float:
        node, target, patches = self._node, self._target, upper(self._patches)
        channels, filters = upper(node.k[-1].extent), upper(self._column.extent)
        rows = round_up(patches, self._tiling.rows)
        vectors = sum(-(-count // target.lanes) for count in (channels, filters))
        transforms = (
            upper(size_of(node.batch)) * patches * vectors * target.machine.transform_cycles
        )
        return self.points * (matmul_cycles(node, rows, channels + 4, target) + transforms)

    def pack(self) -> Tiled:
        node, width = self._node, self._tiling.vectors * self._target.lanes
        plain = packed(self._user, node.right, node.batch, self._column, node.k, width)
        outer = [axis for axis in node.batch if axis in plain.free]
        tables = self._transformed(plain, outer, width), self._gains(plain, outer, width)
        operands = WinogradOperands(node.left, plain, *tables)
        return tiled(node, reduce_over(DOT, node.k, *operands), self._tiling)

    def _transformed(self, plain: Expr, outer: list[Axis], width: int) -> Expr:
        (*taps, channel), column, windows = self._node.k, self._column, self._tiling.windows
        counts = [window.transform.points for window in windows]

        def element(*i: Index) -> Expr:
            *batch, panel, point, depth, within = i
            at = dict(zip((*outer, channel), (*batch, depth), strict=True))
            at[column] = panel * width + within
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
        shape = (*(axis.extent for axis in outer), panels, self.points, channel.extent, width)
        table = side_tensor(self._user, shape, FLOAT32, element)
        return table[*outer, column // width, 0, channel, column % width]

    def _gains(self, plain: Expr, outer: list[Axis], width: int) -> Expr:
        (*taps, channel), column = self._node.k, self._column

        def element(*i: Index) -> Expr:
            *batch, panel, depth = i
            within = fresh_axis(width)
            at = dict(zip((*outer, channel), (*batch, depth), strict=True))
            weight = substitute(plain, at | {column: panel * width + within})
            return reduce_over(GREATEST, [within], reduce_over(SUM, taps, weight * weight))

        panels = ceil_divide(column.extent, width)
        shape = (*(axis.extent for axis in outer), panels, channel.extent)
        return side_tensor(self._user, shape, FLOAT32, element)[*outer, column // width, channel]
