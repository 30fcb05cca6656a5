"""Turns a product of dequantized operands into a product of integers, scaled afterwards.

    sum((a - za) * sa * (b - zb) * sb) = sa * sb * (sum((a - za) * b) - zb * sum(a - za))

The left operand is shifted into the type that the target's instruction takes, and what remains of
its zero point is multiplied by the sums of the weights, which are constant. Where a scale changes
along the depth, each group of products is summed in integers and then scaled.
"""

from dataclasses import replace

import numpy as np

from rushlight.compiler.dtypes import FLOAT32, INT8, INT16, INT32, UINT8, extremes
from rushlight.compiler.ir import term
from rushlight.compiler.ir.expression import (
    DOT,
    INTEGER_DOT,
    SUM,
    Expr,
    apply,
    as_expr,
    cast,
    reduce,
    reduce_over,
    where,
)
from rushlight.compiler.ir.graph import Formula, Method, Packing, Tensor
from rushlight.compiler.ir.index import (
    Axis,
    Index,
    ceil_divide,
    flatten,
    minimum,
    product,
    unflatten,
    upper,
)
from rushlight.compiler.ir.quantization import (
    WHOLE_TYPE,
    Dequantized,
    as_dequantized,
    centre,
    centre_whole,
    nibble,
    number,
)
from rushlight.compiler.ir.term import substitute
from rushlight.compiler.ir.tiling import Tiling
from rushlight.compiler.kernels.arrangement import split
from rushlight.compiler.kernels.tile import best_tiling, roles
from rushlight.compiler.language.dot import WIDENING_DEPTH, as_start, packed_place
from rushlight.compiler.passes.packing import (
    packed,
    panel_column,
    side_tensor,
    tabulated,
    untiled_products,
)
from rushlight.compiler.passes.sparsity import sparse_tiling
from rushlight.compiler.target import Dot, Target

_DEEPEST = (1 << 31) // (255 * 255)
"""Beyond this, int32 could overflow."""
_MOST_TAPS = (1 << 24) // (255 * 255)
"""Up to this, float32 holds every sum exactly."""
_SHORTEST_RUN = 8
_SPARSE_ROWS = 24
"""Enough to pay for widening the weights apart from the products."""


def multiply_integers(method: Method, target: Target) -> None:
    for tensor, formula, dot in untiled_products(method):
        depth, operands = split(dot.axes, dot.operands)
        left, right = map(as_dequantized, operands)
        if left is None or right is None or not (_is_bytes(left) and _is_bytes(right)):
            continue
        if (left.zero.free | right.zero.free).isdisjoint(depth):
            found = _Product(tensor, formula, depth, left, right).rewritten(target)
            if found is not None:
                body = term.replace(formula.body, dot, found[0])
                tensor.definition = replace(formula, body=body, tilings=found[1])
    method.tidy()


def _is_bytes(operand: Dequantized) -> bool:
    return operand.stored.dtype in (INT8, UINT8) and abs(number(operand.zero) or 0) < 256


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


class _Product:
    def __init__(
        self,
        user: Tensor,
        formula: Formula,
        depth: list[Axis],
        left: Dequantized,
        right: Dequantized,
    ) -> None:
        self._user, self._axes, self._left, self._right = user, formula.axes, left, right
        self._batch, self._rows, self._column = roles(formula.axes, left.stored, right.stored)
        scaled = [n for n, axis in enumerate(depth) if axis in left.scale.free | right.scale.free]
        self._group = product(axis.extent for axis in depth[scaled[-1] + 1 :]) if scaled else 0
        self._nibbles = right.four_bits and right.stored.dtype == INT8
        if upper(depth[-1].extent) < _SHORTEST_RUN and not scaled and len(depth) > 2:
            depth = [depth[-1], *depth[:-1]]  # a picture's few channels lie in planes
        self._depth = depth
        self._count = product(axis.extent for axis in depth)

    def rewritten(self, target: Target) -> tuple[Expr, tuple[Tiling, ...]] | None:
        left, right = self._left, self._right
        if self._column is None:
            return self._depthwise(target)
        height = product(axis.extent for axis in self._rows)
        form, group = self._form(target, height)
        whole_steps = isinstance(group, int) and group % (form.depth << self._nibbles) == 0
        if upper(self._count) > _DEEPEST or not whole_steps:
            return None
        inputs, zero = _in_type(left, np.dtype(form.left))
        weights, weight_zero = self._weights(form)
        scaled_left = not left.scale.free.isdisjoint(self._depth)
        if group and (number(right.zero) != 0 or (scaled_left and number(zero) != 0)):
            return None
        spare = 2 if self._nibbles or not form.accumulates else 0  # for products and unpacking
        tiling = best_tiling(
            height,
            self._column.extent,
            target.lanes,
            target.registers - spare,
            form.rows,
            scalar_sums=form.scalar_sums,
        )
        if form.left == "int16" and not (group or self._nibbles) and upper(height) >= _SPARSE_ROWS:
            # A range that starts at 0 is a ReLU's, and the zero point is then the commonest value.
            rectified = number(left.zero) == extremes(left.stored.dtype)[0]
            words = ceil_divide(self._count, form.depth)
            sparse = rectified and sparse_tiling(words, self._column.extent, target)
            tiling = sparse[1] if sparse else tiling
        tiling = tiling._replace(dot=form, group=upper(group), nibbles=self._nibbles)
        width = tiling.vectors * target.lanes
        operands = [inputs, self._packed_weights(weights, tiling, width)]
        if group:
            scale = packed(self._user, right.scale, self._batch, self._column, self._depth, width)
            operands.append(scale * left.scale if scaled_left else scale)
            operands.append(self._starts(inputs, weight_zero, form, tiling.group))
            total = reduce_over(INTEGER_DOT, self._depth, *operands, dtype=FLOAT32)
            if number(zero) != 0:
                total -= cast(zero, FLOAT32) * self._sum(right.of(right.stored))
            return total if scaled_left else total * left.scale, (tiling,)
        total = reduce_over(INTEGER_DOT, self._depth, *operands, dtype=INT32)
        if number(zero) != 0:
            total -= zero * self._sum(cast(weights, INT32))
        if number(weight_zero) != 0:
            total -= weight_zero * self._sum(cast(left.stored, INT32) - left.zero)
        return cast(total, FLOAT32) * (left.scale * right.scale), (tiling,)

    def _form(self, target: Target, height: Index) -> tuple[Dot, Index]:
        """The instruction, and the depth after which its sums are scaled."""
        form = next(each for each in target.dots if each.rows <= max(upper(height), 1))
        group = self._group
        if self._nibbles and target.nibble_dot and group != 0:
            if upper(group) <= WIDENING_DEPTH and group % (2 * target.nibble_dot.depth) == 0:
                form = target.nibble_dot
            elif group % WIDENING_DEPTH == 0:
                form, group = target.nibble_dot, WIDENING_DEPTH
        if form.left == "uint8" and (self._nibbles or group != 0):
            # Shifting the weights costs a correction for each row and group, and not each column.
            form = form._replace(left=form.right, right=form.left)
        return form, group

    def _weights(self, form: Dot) -> tuple[Expr, Expr]:
        """The weights as they are packed, and their zero point. Nibbles run from 0 to 15."""
        stored, zero = self._right.stored, self._right.zero
        if self._nibbles:
            return cast(stored + 8, UINT8), _shifted(zero, 8)
        return _in_type(self._right, UINT8 if form.right == "uint8" else INT8)

    def _starts(self, inputs: Expr, weight_zero: Expr, form: Dot, group: int) -> Expr:
        """What each group's sum starts from, to cancel the weights' zero point."""
        if number(weight_zero) == 0:
            return weight_zero
        axes = [axis for axis in self._axes if axis in inputs.free]
        extents = [axis.extent for axis in self._depth]

        def element(*i: Index) -> Expr:
            def addend(within: Index) -> Expr:
                point = (*i[:-1], *unflatten(i[-1] * group + within, extents))
                return substitute(inputs, dict(zip((*axes, *self._depth), point, strict=True)))

            total = reduce(SUM, [group], lambda within: cast(addend(within), INT32))
            return apply(as_start, total * -weight_zero) if form.widening else total * -weight_zero

        shape = (*(axis.extent for axis in axes), self._count // group)
        table = side_tensor(self._user, shape, INT32, element)
        return table[*axes, flatten(self._depth, extents) // group]

    def _sum(self, expr: Expr) -> Expr:
        return tabulated(self._user, reduce_over(SUM, self._depth, expr), self._axes)

    def _depthwise(self, target: Target) -> tuple[Expr, tuple[Tiling, ...]] | None:
        """No run of products shares a lane, so in vectors, floats are the quickest exact form."""
        left, right = self._left, self._right
        if upper(self._count) > _MOST_TAPS or self._group != 0:
            return None
        weights = apply(centre, right.stored, right.zero, WHOLE_TYPE, dtype=FLOAT32)
        if target.lanes > 1:
            total = reduce_over(DOT, self._depth, cast(left.stored, FLOAT32), weights)
        else:
            factors = (
                cast(left.stored, INT32),
                apply(centre_whole, right.stored, right.zero, dtype=INT32),
            )
            total = cast(reduce_over(DOT, self._depth, *factors), FLOAT32)
        if number(left.zero) != 0:
            total -= cast(left.zero, FLOAT32) * self._sum(weights)
        return total * (left.scale * right.scale), ()

    def _packed_weights(self, weights: Expr, tiling: Tiling, width: int) -> Expr:
        """By panel, step, column and run. With nibbles, two steps share their bytes."""
        form, column = tiling.dot, self._column
        assert form is not None and column is not None
        run, extents = form.depth, [a.extent for a in self._depth]
        outer = [axis for axis in self._batch if axis in weights.free]
        stride = run << tiling.nibbles

        def element(*i: Index) -> Expr:
            *batch, panel, step, within, place = i
            point = dict(zip(outer, batch, strict=True))
            point[column] = panel_column(column, panel, within, width)

            def weight(position: Index) -> Expr:
                at = unflatten(minimum(position, self._count - 1), extents)
                value = substitute(weights, point | dict(zip(self._depth, at, strict=True)))
                return where(as_expr(position) < self._count, value, 0)

            first = step * stride + packed_place(form, place)
            return weight(first) | weight(first + run) * 16 if tiling.nibbles else weight(first)

        panels, steps = ceil_divide(column.extent, width), ceil_divide(self._count, stride)
        shape = (*(axis.extent for axis in outer), panels, steps, width, run)
        position = flatten(self._depth, extents)
        pack = side_tensor(self._user, shape, weights.dtype, element)
        within = column % width, packed_place(form, position % run)
        load = pack[*outer, column // width, position // stride, *within]
        stored = self._right.stored
        if tiling.nibbles:
            same = nibble(load, position // run % 2)
        else:
            same = load if load.dtype == stored.dtype else cast(load, stored.dtype) ^ 128
        pack.packing = Packing(stored, same, column, tuple(self._depth))
        return load
