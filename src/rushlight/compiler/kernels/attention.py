"""Attention that never stores the score matrix.

A task takes a block of queries through the keys, a block at a time. Each query keeps its greatest
score so far, and its sums are rescaled whenever that grows.
"""

import math
from functools import partial, reduce
from operator import add

from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.ir.expression import ATTEND_OR_ZERO, Reduce, work
from rushlight.compiler.ir.index import Index, ceil_divide, lower, minimum, product, upper
from rushlight.compiler.ir.term import find, replace, substitute
from rushlight.compiler.kernels.evaluator import Evaluator, lane, lanes_in, widths
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.kernels.nest import Nest
from rushlight.compiler.kernels.tile import (
    Point,
    Sums,
    column_vectors,
    multiply,
    roles,
    row_point,
    spill,
)
from rushlight.compiler.language.maths import exp_of_nonpositive
from rushlight.compiler.language.memory import Pointer, Variable
from rushlight.compiler.language.values import Value, at_least, where
from rushlight.compiler.target import Target

_KEYS_IN_BLOCK = 256
_MOST_TILES_IN_BLOCK = 8
_ENOUGH_TASKS = 32


class Attention(Kernel):
    def __init__(self, nest: Nest, target: Target) -> None:
        self._nest, self._lanes = nest, target.lanes
        self._attend, self._dot = find(Reduce, nest.body)
        self._scoring, self._mixing = nest.tilings
        (self._key,), (score, value) = self._attend.axes, self._attend.operands
        self._batch, self._rows, column = roles(nest.axes, score, value, self._dot.operands[1])
        assert column is not None
        self._column = column
        self._height = product(axis.extent for axis in self._rows)
        outer = [axis.extent for axis in self._batch]
        self._row_tiles = ceil_divide(self._height, self._mixing.rows)
        spare = lower(product(outer)) * upper(self._row_tiles) // _ENOUGH_TASKS
        self._tiles = min(max(spare, 1), _MOST_TILES_IN_BLOCK)
        self._key_width = self._scoring.vectors * self._lanes
        self._keys = max(_KEYS_IN_BLOCK // self._key_width, 1) * self._key_width
        self._value_width = self._mixing.vectors * self._lanes
        self._value_panels = ceil_divide(column.extent, self._value_width)

        # Scratch holds one tile's scores, then for each query its sums, its top score and total.
        self._scores_stride = self._keys + self._lanes
        self._top = upper(self._value_panels) * self._value_width
        self._state_stride = self._top + self._lanes
        rows = self._mixing.rows
        self.scratch_bytes = 4 * rows * (self._scores_stride + self._tiles * self._state_stride)
        self.tasks = [*outer, ceil_divide(self._row_tiles, self._tiles)]
        self.work = work(nest.destination, nest.body) // self._lanes
        pairs = upper(product(outer) * self._height * self._key.extent)
        self.multiply_adds = pairs * upper(column.extent + self._dot.axes[0].extent)
        self.name = f"attention_{rows}x{self._key_width}"

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        *outer, block = task
        batch, rows = dict(zip(self._batch, outer, strict=True)), self._mixing.rows
        scores = scratch.cast(FLOAT32)
        states = scores + rows * self._scores_stride
        first_tile = block * self._tiles
        tiles = minimum(self._row_tiles - first_tile, self._tiles)
        with code.loop(self._tiles * rows, 0, tiles * rows) as number:
            state = code.address(states, number * self._state_stride)
            with code.loop(self._state_stride // self._lanes) as vector:
                zero = code.function.constant(0, FLOAT32, self._lanes)
                code.address(state, vector * self._lanes).store(zero)
            state[self._top] = -math.inf
        with (
            code.loop(ceil_divide(self._key.extent, self._keys)) as key_block,
            code.loop(self._tiles, 0, tiles) as tile,
        ):
            first_row, first_key = (first_tile + tile) * rows, key_block * self._keys
            state = code.address(states, tile * rows * self._state_stride)
            self._score(code, scores, batch, first_row, key_block)
            with code.loop(rows) as number:
                row_scores = code.address(scores, number * self._scores_stride)
                top = self._modify(
                    code, row_scores, self._row(batch, first_row + number), first_key
                )
                row_state = code.address(state, number * self._state_stride)
                self._exponentiate(code, row_scores, row_state, top, first_key)
            self._mix(code, scores, state, batch, first_key)
        with code.loop(self._tiles * rows, 0, tiles * rows) as number:
            state = code.address(states, number * self._state_stride)
            self._finish(code, state, self._row(batch, first_tile * rows + number))

    def _row(self, batch: Point, position: Index) -> Point:
        return batch | row_point(self._rows, self._height, position)

    def _key_count(self, first_key: Index) -> Index:
        return minimum(self._key.extent - first_key, self._keys)

    def _score(
        self, code: Evaluator, scores: Pointer, batch: Point, first_row: Index, key_block: Index
    ) -> None:
        query, keys = self._dot.operands
        lefts = [
            substitute(query, self._row(batch, first_row + n)) for n in range(self._scoring.rows)
        ]
        panels = self._keys // self._key_width
        used = ceil_divide(self._key_count(key_block * self._keys), self._key_width)
        with code.loop(panels, 0, used) as panel:
            columns = column_vectors(key_block * panels + panel, self._scoring.vectors, self._lanes)
            rights = [substitute(keys, batch | {self._key: column}) for column in columns]
            tile = multiply(code, self._dot.axes, lefts, rights, self._lanes)
            spill(tile, code.address(scores, panel * self._key_width), self._scores_stride)

    def _modify(self, code: Evaluator, scores: Pointer, row: Point, first_key: Index) -> Value:
        """Scale and mask one query's scores, and return the greatest."""
        extent, lanes, function = self._key.extent, self._lanes, code.function
        tops = {
            n: Variable(function.constant(-math.inf, FLOAT32, n)) for n in widths(extent, lanes)
        }
        for key in code.sweep(extent, lanes, first_key // lanes, (first_key + self._keys) // lanes):
            raw = code.hold(code.read(scores, key - first_key))
            modified = replace(self._attend.operands[0], self._dot, raw)
            score = code.value(substitute(modified, row | {self._key: key}))
            code.address(scores, key - first_key).store(score)
            top = tops[lanes_in(key)]
            top.set(at_least(top.get(), score))
        if extent % lanes != 0:  # so that the exponentials need no remainder loop
            padding = function.constant(-math.inf, FLOAT32, lanes)
            code.address(scores, self._key_count(first_key)).store(padding)
        return reduce(at_least, (top.get().fold(at_least) for top in tops.values()))

    def _exponentiate(
        self, code: Evaluator, scores: Pointer, state: Pointer, block_top: Value, first_key: Index
    ) -> None:
        lanes, old_top = self._lanes, state[self._top]
        top = at_least(old_top, block_top)
        shift = where(top.eq(-math.inf), 0.0, top)
        total, spread = Variable(code.function.constant(0, FLOAT32, lanes)), shift.broadcast(lanes)
        used = ceil_divide(self._key_count(first_key), lanes)
        with code.loop(self._keys // lanes, 0, used) as vector:
            weights = exp_of_nonpositive(code.read(scores, vector * lanes + lane(lanes)) - spread)
            code.address(scores, vector * lanes).store(weights)
            total.set(total.get() + weights)
        new_total = total.get().fold(add)
        if upper(self._key.extent) > self._keys:
            decay = exp_of_nonpositive(old_top - shift)
            new_total = new_total + state[self._top + 1] * decay
            with code.loop(self._top // lanes) as vector:
                sums = code.address(state, vector * lanes)
                sums.store(sums.load(lanes) * decay)
        state[self._top], state[self._top + 1] = top, new_total

    def _mix(
        self, code: Evaluator, weights: Pointer, state: Pointer, batch: Point, first_key: Index
    ) -> None:
        rows, vectors, lanes = self._mixing.rows, self._mixing.vectors, self._lanes
        with code.loop(self._value_panels) as panel:
            start = code.address(state, panel * self._value_width)
            sums = Sums(
                [
                    [
                        (start + (r * self._state_stride + v * lanes)).load(lanes)
                        for v in range(vectors)
                    ]
                    for r in range(rows)
                ]
            )
            with code.loop(self._keys, 0, self._key_count(first_key)) as step:
                at = code.address(weights, step)
                points = (
                    batch | {self._key: first_key + step, self._column: column}
                    for column in column_vectors(panel, vectors, lanes)
                )
                rights = [code.value(substitute(self._attend.operands[1], p)) for p in points]
                lefts = [partial(at.__getitem__, r * self._scores_stride) for r in range(rows)]
                sums.add(lefts, rights)
            spill(sums.tile(), start, self._state_stride)

    def _finish(self, code: Evaluator, state: Pointer, row: Point) -> None:
        total = state[self._top + 1]
        scale = 1.0 / total
        if self._attend.reducer is ATTEND_OR_ZERO:
            scale = where(total.eq(0.0), 0.0, scale)
        elif lower(self._key.extent) == 0:
            scale = where(code.value(self._key.extent).eq(0), 0.0, scale)
        for column in code.sweep(self._column.extent, self._lanes):
            mixed, point = code.read(state, column) * scale, row | {self._column: column}
            code.finish(self._nest.destination, self._nest.body, self._attend, mixed, point)
