"""Turns a sum of dequantized products into a sum of integers, scaled afterwards.

    sum((a - za) * sa * (b - zb) * sb) = sa * sb * (sum((a - za) * b) - zb * sum(a - za))

The left operand is shifted into the type that the target's instruction takes, and what remains of
its zero point is multiplied by the sums of the weights, which are constant. Where a scale changes
along the depth, each group of products is summed in integers and then scaled.
"""

from typing import NamedTuple

import numpy as np

from rushlight.compiler.algorithms.integer.kernel import GroupedOperands
from rushlight.compiler.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from rushlight.compiler.emit.language.dot import WIDENING_DEPTH, as_start, packed_place
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import (
    DOT,
    SUM,
    Expr,
    as_expr,
    cast,
    number,
    reduce,
    reduce_over,
    where,
)
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    ceil_divide,
    flatten,
    minimum,
    size_of,
    unflatten,
    upper,
)
from rushlight.compiler.graph.method import Packing, Tensor
from rushlight.compiler.graph.passes.constants import side_tensor, tabulated
from rushlight.compiler.graph.quantization import Dequantized, as_dequantized, nibble
from rushlight.compiler.graph.strides import split
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.packing import packed, panel_column
from rushlight.compiler.target import Dot, Target

_DEEPEST = (1 << 31) // (255 * 255)
"""Beyond this, int32 could overflow."""
_SHORTEST_RUN = 8


class Quantized(NamedTuple):
    """A contraction's operands as integers, scales and zero points."""

    depth: list[Axis]
    left: Dequantized
    right: Dequantized
    group: Index
    """The depth that shares one scale, or 0 if all of it does."""

    @staticmethod
    def of(node: Contraction) -> Quantized:
        depth, operands = split(node.k, [node.left, node.right])
        left, right = map(as_dequantized, operands)
        assert left and right
        scaled = [n for n, axis in enumerate(depth) if axis in left.scale.free | right.scale.free]
        if scaled:
            return Quantized(depth, left, right, size_of(depth[scaled[-1] + 1 :]))
        if upper(depth[-1].extent) < _SHORTEST_RUN and len(depth) > 2:
            depth = [depth[-1], *depth[:-1]]  # a picture's few channels lie in planes
        return Quantized(depth, left, right, 0)


def _in_type(operand: Dequantized, dtype: np.dtype) -> tuple[Expr, Expr]:
    """The operand's integers in `dtype`, and the zero point that they then have."""
    stored, zero = operand.stored, operand.zero
    if dtype == INT16:
        return cast(stored, dtype) - cast(zero, dtype), as_expr(0, INT32)
    if dtype == stored.dtype:
        return stored, zero
    return cast(stored, dtype) ^ 128, _shifted(zero, 128 if dtype == UINT8 else -128)


def _shifted(zero: Expr, shift: int) -> Expr:
    known = number(zero)
    return zero + shift if known is None else as_expr(known + shift, INT32)


class IntegerSum:
    def __init__(self, user: Tensor, node: Contraction, target: Target) -> None:
        assert node.n is not None
        self._user, self._axes, self._batch, self._column = user, node.axes, node.batch, node.n
        self._depth, self.left, self._right, group = Quantized.of(node)
        self._count = size_of(self._depth)
        self.nibbles = self._right.four_bits and self._right.stored.dtype == INT8
        self.form, self.group = self._form(target, size_of(node.m), group)
        self._inputs, self._zero = _in_type(self.left, np.dtype(self.form.left))
        self._scales_left = not self.left.scale.free.isdisjoint(self._depth)

    def is_possible(self) -> bool:
        step = self.form.depth << self.nibbles
        if upper(self._count) > _DEEPEST or not isinstance(self.group, int) or self.group % step:
            return False
        has_zero = number(self._right.zero) != 0 or (self._scales_left and number(self._zero) != 0)
        return not (self.group and has_zero)

    def total(self, width: int) -> Expr:
        """The contraction's value, from weights that are packed in panels of this width."""
        left, right, zero = self.left, self._right, self._zero
        weights, weight_zero = self._weights()
        operands = self._inputs, self._packed_weights(weights, width)
        if self.group:
            scale = packed(self._user, right.scale, self._batch, self._column, self._depth, width)
            scale = scale * left.scale if self._scales_left else scale
            grouped = GroupedOperands(*operands, scale, self._starts(weight_zero))
            total = reduce_over(DOT, self._depth, *grouped, dtype=FLOAT32)
            if number(zero) != 0:
                total -= cast(zero, FLOAT32) * self._sum(right.of(right.stored))
            return total if self._scales_left else total * left.scale
        total = reduce_over(DOT, self._depth, *operands, dtype=INT32)
        if number(zero) != 0:
            total -= zero * self._sum(cast(weights, INT32))
        if number(weight_zero) != 0:
            total -= weight_zero * self._sum(cast(left.stored, INT32) - left.zero)
        return cast(total, FLOAT32) * (left.scale * right.scale)

    def _form(self, target: Target, height: Index, group: Index) -> tuple[Dot, Index]:
        """The instruction, and the depth after which its sums are scaled."""
        form = next(each for each in target.dots if each.rows <= max(upper(height), 1))
        if self.nibbles and target.nibble_dot and group != 0:
            if upper(group) <= WIDENING_DEPTH and group % (2 * target.nibble_dot.depth) == 0:
                form = target.nibble_dot
            elif group % WIDENING_DEPTH == 0:
                form, group = target.nibble_dot, WIDENING_DEPTH
        if form.left == "uint8" and (self.nibbles or group != 0):
            # Shifting the weights costs a correction for each row and group, and not each column.
            form = form._replace(left=form.right, right=form.left)
        return form, group

    def _weights(self) -> tuple[Expr, Expr]:
        """The weights as they are packed, and their zero point. Nibbles run from 0 to 15."""
        stored, zero = self._right.stored, self._right.zero
        if self.nibbles:
            return cast(stored + 8, UINT8), _shifted(zero, 8)
        return _in_type(self._right, UINT8 if self.form.right == "uint8" else INT8)

    def _starts(self, weight_zero: Expr) -> Expr:
        """What each group's sum starts from, to cancel the weights' zero point."""
        if number(weight_zero) == 0:
            return weight_zero
        inputs, form, group = self._inputs, self.form, upper(self.group)
        axes = [axis for axis in self._axes if axis in inputs.free]
        extents = [axis.extent for axis in self._depth]

        def element(*i: Index) -> Expr:
            def addend(within: Index) -> Expr:
                point = (*i[:-1], *unflatten(i[-1] * group + within, extents))
                return substitute(inputs, dict(zip((*axes, *self._depth), point, strict=True)))

            total = reduce(SUM, [group], lambda within: cast(addend(within), INT32))
            return as_start(total * -weight_zero) if form.widening else total * -weight_zero

        shape = (*(axis.extent for axis in axes), self._count // group)
        table = side_tensor(self._user, shape, INT32, element)
        return table[*axes, flatten(self._depth, extents) // group]

    def _sum(self, expr: Expr) -> Expr:
        return tabulated(self._user, reduce_over(SUM, self._depth, expr), self._axes)

    def _packed_weights(self, weights: Expr, width: int) -> Expr:
        """By panel, step, column and run. With nibbles, two steps share their bytes."""
        form, column = self.form, self._column
        run, extents = form.depth, [a.extent for a in self._depth]
        outer = [axis for axis in self._batch if axis in weights.free]
        stride = run << self.nibbles

        def element(*i: Index) -> Expr:
            *batch, panel, step, within, place = i
            point = dict(zip(outer, batch, strict=True))
            point[column] = panel_column(column, panel, within, width)

            def weight(position: Index) -> Expr:
                at = unflatten(minimum(position, self._count - 1), extents)
                value = substitute(weights, point | dict(zip(self._depth, at, strict=True)))
                return where(as_expr(position) < self._count, value, 0)

            first = step * stride + packed_place(form, place)
            return weight(first) | weight(first + run) * 16 if self.nibbles else weight(first)

        panels, steps = ceil_divide(column.extent, width), ceil_divide(self._count, stride)
        shape = (*(axis.extent for axis in outer), panels, steps, width, run)
        position = flatten(self._depth, extents)
        pack = side_tensor(self._user, shape, weights.dtype, element)
        within = column % width, packed_place(form, position % run)
        load = pack[*outer, column // width, position // stride, *within]
        stored = self._right.stored
        if self.nibbles:
            same = nibble(load, position // run % 2)
        else:
            same = load if load.dtype == stored.dtype else cast(load, stored.dtype) ^ 128
        pack.packing = Packing(stored, same, column, tuple(self._depth))
        return load
