"""Products of 8-bit activations and 8-bit or 4-bit weights.

A task first copies its few rows into scratch, flat and in the type that the dot instruction
takes. That costs little beside the products, and frees them from layout, padding and zero points.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from rushlight.compiler.dtypes import FLOAT32, INT32
from rushlight.compiler.ir.index import Index, ceil_divide, flatten, product, unflatten
from rushlight.compiler.ir.term import substitute
from rushlight.compiler.kernels.arrangement import merge, split
from rushlight.compiler.kernels.evaluator import Evaluator, lanes_in
from rushlight.compiler.kernels.nest import Nest, Read
from rushlight.compiler.kernels.product import Product
from rushlight.compiler.kernels.tile import Point, Sums, Tile, column_vectors, spill
from rushlight.compiler.language.dot import by_row, dot, left_operand
from rushlight.compiler.language.memory import Pointer, stack_array
from rushlight.compiler.language.values import Value, multiply_add
from rushlight.compiler.target import Target

_LINE = 64


class IntegerProduct(Product):
    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__(nest, target)
        assert self._tiling.dot is not None
        self._form = self._tiling.dot
        self._stride = self._form.depth << self._tiling.nibbles
        self._staged = self._dot.operands[0].dtype
        # The padding is multiplied by zero weights, so its contents do not matter.
        self._row_length = -(-self._depth // _LINE) * _LINE
        self.scratch_bytes = self._tiling.rows * self._row_length * self._staged.itemsize
        self.name = f"int{4 if self._tiling.nibbles else 8}_{self.name}"

    def _multiplier(
        self, code: Evaluator, batch: Point, first_row: Index, scratch: Pointer
    ) -> Callable[[Index], Tile]:
        staged = scratch.cast(self._staged)
        with code.loop(self._tiling.rows) as number:
            row = substitute(self._dot.operands[0], self._row(batch, first_row + number))
            axes, (row,) = merge(*split(self._dot.axes, [row]))
            with code.loops(axes[:-1]) as point:
                for position in code.sweep(
                    axes[-1].extent, self._lanes * 4 // self._staged.itemsize
                ):
                    value = code.value(substitute(row, point | {axes[-1]: position}))
                    within = flatten([*point.values(), position], [axis.extent for axis in axes])
                    start = code.address(staged, number * self._row_length + within)
                    start.store(value.broadcast(lanes_in(position)))
        return partial(self._multiply, code, batch, staged)

    def _multiply(self, code: Evaluator, batch: Point, staged: Pointer, panel: Index) -> Tile:
        corner = batch | {self._column: panel * self._width} | dict.fromkeys(self._dot.axes, 0)
        first = substitute(self._dot.operands[1], corner)
        assert isinstance(first, Read)
        weights, extents = code.pointer(first), [axis.extent for axis in self._dot.axes]
        depth, group = product(extents), self._tiling.group
        if not group:
            return self._sums(code, staged, weights, 0, ceil_divide(depth, self._stride))

        # Each group has its own scale, so its sums join a second, float tile in memory.
        rows, vectors, lanes = self._tiling.rows, self._tiling.vectors, self._lanes
        totals = stack_array(code.function, FLOAT32, rows * self._width)
        cells = [[totals + (r * vectors + v) * lanes for v in range(vectors)] for r in range(rows)]
        spill([[code.function.constant(0, FLOAT32, lanes)] * vectors] * rows, totals, self._width)
        with code.loop(depth // group) as number:
            steps = group // self._stride
            tile = self._sums(code, staged, weights, number * steps, steps)
            point = batch | dict(
                zip(self._dot.axes, unflatten(number * group, extents), strict=True)
            )
            for v, column in enumerate(column_vectors(panel, vectors, lanes)):
                scale = code.value(
                    substitute(self._dot.operands[2], point | {self._column: column})
                )
                for cell, sums in zip(cells, tile, strict=True):
                    cell[v].store(multiply_add(sums[v].astype(FLOAT32), scale, cell[v].load(lanes)))
        return [[cell.load(lanes) for cell in row] for row in cells]

    def _sums(
        self, code: Evaluator, staged: Pointer, weights: Pointer, first: Index, steps: Index
    ) -> Tile:
        form, tiling, lanes = self._form, self._tiling, self._lanes
        size = lanes // form.rows * form.depth  # the weights in one vector
        zero = code.function.constant(0, INT32, lanes)
        sums = Sums(
            [[zero] * tiling.vectors * form.rows] * (tiling.rows // form.rows), partial(dot, form)
        )

        def left(start: Pointer, row: int) -> Value:
            rows = [start + (row + n) * self._row_length for n in range(form.rows)]
            return left_operand(form, rows, lanes)

        with code.loop(steps) as step:
            at = code.address(weights, (first + step) * self._width * form.depth)
            stored = [(at + n * size).load(size) for n in range(tiling.vectors * form.rows)]
            wide = [each.astype(np.dtype(form.right)) for each in stored]
            for half, unpack in enumerate((_low, _high) if tiling.nibbles else (lambda x: x,)):
                start = code.address(staged, (first + step) * self._stride) + half * form.depth
                lefts = [partial(left, start, row) for row in range(0, tiling.rows, form.rows)]
                sums.add(lefts, [unpack(each) for each in wide])
        tile = [row for totals in sums.tile() for row in by_row(form, totals)]
        return [[total >> 4 for total in row] for row in tile] if tiling.nibbles else tile


def _low(pair: Value) -> Value:
    """16 times the low nibble. Leaving nibbles in the top of a byte spares shifting them down."""
    spare = 8 * pair.dtype.itemsize - 8
    return (pair << spare + 4) >> spare


def _high(pair: Value) -> Value:
    return pair & -16
