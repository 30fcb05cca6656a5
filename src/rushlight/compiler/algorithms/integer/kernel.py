"""The kernel of integer matmuls.

A task first copies its few rows into scratch, flat and in the type that the dot instruction
takes. That costs little beside the products, and frees them from layout, padding and zero points.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Self

from rushlight.compiler.algorithms.direct import DirectTiling, Fetch, Matmul
from rushlight.compiler.dtypes import FLOAT32, INT32
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.tile import Point, Sums, Tile, column_vectors, spill, stage
from rushlight.compiler.emit.language.dot import (
    by_row,
    dot,
    left_operand,
    nibbles,
    opening,
    right_operand,
)
from rushlight.compiler.emit.language.memory import Pointer, stack_array
from rushlight.compiler.emit.language.values import Value, multiply_add
from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.index import Index, ceil_divide, prod, unflatten
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.machine import Machine
from rushlight.compiler.schedule.nest import Nest, Read
from rushlight.compiler.target import Dot, Target

_SHORTEST_COPY = 4


@dataclass(frozen=True)
class IntegerTiling(DirectTiling):
    dot: Dot
    group: int
    """The depth that shares one scale, where scales change along it."""
    nibbles: bool

    def kernel(self, nest: Nest, target: Target, few_rows: bool) -> Matmul:
        return IntegerMatmul(nest, target, self, few_rows)

    def for_few_rows(self, width: Index, lanes: int, machine: Machine) -> Self:
        """Integer additions are quick, and one stream of weights is fetched best."""
        return replace(self, rows=self.dot.rows)


class GroupedOperands(NamedTuple):
    """Where the depth falls into groups, each group's sum has a start and a scale."""

    left: Expr
    right: Expr
    scale: Expr
    start: Expr


class IntegerMatmul(Matmul):
    _tiling: IntegerTiling

    def __init__(self, nest: Nest, target: Target, tiling: IntegerTiling, few_rows: bool) -> None:
        super().__init__(nest, target, tiling, few_rows, tiling.nibbles)
        self._form = tiling.dot
        self._columns_at_once = 1 if self._form.scalar_sums else self._lanes // self._form.rows
        self._stride = self._form.depth << self._tiling.nibbles
        self._staged = self._node.left.dtype
        line = max(target.alignment, self._stride)
        # The padding is multiplied by zero weights, so its contents do not matter.
        self._row_length = -(-self._depth // line) * line
        self.scratch_bytes = self._tiling.rows * self._row_length * self._staged.itemsize
        self.name = f"int{4 if self._tiling.nibbles else 8}_{self.name}"

    def touched(self, task: Sequence[Index]) -> list[Read]:
        """The right operand's last step is read whole, with the zeros that pad it."""
        reads, right = super().touched(task), self._node.right
        assert isinstance(right, Read)
        step = self._width * self._form.depth
        packed = (read for read in reads if read.operand == right.operand)
        return [*reads, *(Read(read.dtype, read.operand, read.offset + step) for read in packed)]

    def _multiplier(
        self, code: Evaluator, batch: Point, first_row: Index, scratch: Pointer, fetch: Fetch
    ) -> Callable[[Index], Tile]:
        staged = scratch.cast(self._staged)
        lanes = max(self._lanes * 4 // self._staged.itemsize, _SHORTEST_COPY)
        with code.loop(self._tiling.rows) as number:
            row = substitute(self._node.left, self._row(batch, first_row + number))
            stage(code, row, self._node.k, code.address(staged, number * self._row_length), lanes)
        rows = [self._row(batch, first_row + number) for number in range(self._tiling.rows)]
        return partial(self._multiply, code, batch, rows, staged, fetch)

    def _multiply(
        self,
        code: Evaluator,
        batch: Point,
        rows: list[Point],
        staged: Pointer,
        fetch: Fetch,
        panel: Index,
    ) -> Tile:
        lanes, group = self._lanes, self._tiling.group
        corner = batch | {self._column: panel * self._width} | dict.fromkeys(self._node.k, 0)
        first = substitute(self._node.right, corner)
        assert isinstance(first, Read)
        sums_of = partial(self._sums, code, staged, code.pointer(first), partial(fetch, panel))
        extents = [axis.extent for axis in self._node.k]
        if not group:
            zeros = [code.function.constant(0, INT32)] * len(rows)
            steps = ceil_divide(prod(extents), self._stride)
            return sums_of(zeros, 0, steps)

        grouped = GroupedOperands(*self._node.reduction.operands)
        columns = column_vectors(panel, self._tiling.vectors, lanes)
        zero = code.function.constant(0, FLOAT32, lanes)
        # The integer sums take the registers, so these lie in memory.
        cells = stack_array(code.function, FLOAT32, len(rows) * self._width)
        spill([[zero] * len(columns)] * len(rows), cells, self._width)
        totals = [
            [cells + (row * self._width + start) for start in range(0, self._width, lanes)]
            for row in range(len(rows))
        ]
        with code.loop(prod(extents) // group) as number:
            at = dict(zip(self._node.k, unflatten(number * group, extents), strict=True))
            starts = [code.value(substitute(grouped.start, row | at)) for row in rows]
            steps = group // self._stride
            tile = sums_of(starts, number * steps, steps)
            for row, row_totals, sums in zip(rows, totals, tile, strict=True):
                for column, total, whole in zip(columns, row_totals, sums, strict=True):
                    factor = code.value(
                        substitute(grouped.scale, row | at | {self._column: column})
                    )
                    total.store(multiply_add(whole.astype(FLOAT32), factor, total.load(lanes)))
        return [[total.load(lanes) for total in row] for row in totals]

    def _sums(
        self,
        code: Evaluator,
        staged: Pointer,
        weights: Pointer,
        fetch: Callable[[int, Index], None],
        starts: list[Value],
        first: Index,
        steps: Index,
    ) -> Tile:
        form, tiling = self._form, self._tiling
        lanes = self._columns_at_once * form.rows
        size = self._columns_at_once * form.depth  # the weights in one operand
        count = self._width // self._columns_at_once
        leading = range(0, tiling.rows, form.rows)
        initial = (opening(form, starts[row : row + form.rows], lanes) for row in leading)
        sums = Sums([[each] * count for each in initial], partial(dot, form))

        def left(start: Pointer, row: int) -> Value:
            rows = [start + (row + n) * self._row_length for n in range(form.rows)]
            return left_operand(form, rows, lanes)

        together = self._steps_together(steps)
        with code.loop(steps // together) as turn:
            for step in (first + turn * together + n for n in range(together)):
                at = code.address(weights, step * self._width * form.depth)
                wide = [right_operand(form, at + n * size, lanes) for n in range(count)]
                fetch(count * size, step)
                for half in range(1 + tiling.nibbles):
                    start = code.address(staged, step * self._stride) + half * form.depth
                    rights = [nibbles(form, w, half) for w in wide] if tiling.nibbles else wide
                    sums.add([partial(left, start, row) for row in leading], rights)
        return [row for totals in sums.tile() for row in by_row(form, totals)]

    def _steps_together(self, steps: Index) -> int:
        dots = self._tiling.rows * self._width // self._columns_at_once << self._tiling.nibbles
        most = max(self._machine.unrolled_dots // dots, 1) if self._form.scalar_sums else 1
        return next(count for count in range(most, 0, -1) if steps % count == 0)
