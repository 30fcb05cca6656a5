"""Attention that never stores the score matrix.

A task takes a block of queries through the keys, a block at a time. Each query keeps its greatest
score so far, and its sums are rescaled whenever that grows. Keys that a causal mask hides are
skipped, unless they hold a NaN or an infinity that PyTorch would spread.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add
from typing import NamedTuple

from rushlight.compiler.algorithms.attention.causal_mask import causal_mask
from rushlight.compiler.dtypes import BOOL, FLOAT32
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import ContractionKernel
from rushlight.compiler.emit.kernels.lanes import lane, lanes_in, widths
from rushlight.compiler.emit.kernels.tile import Point
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value, multiply_add, where
from rushlight.compiler.graph.expression import ATTEND_OR_ZERO, Reduce, as_expr
from rushlight.compiler.graph.index import (
    Index,
    ceil_divide,
    lower,
    maximum,
    minimum,
    prod,
    size_of,
    upper,
)
from rushlight.compiler.graph.primitives.maths import at_least, at_most, exp_of_nonpositive
from rushlight.compiler.graph.term import find, replace, substitute
from rushlight.compiler.schedule.kernel import even_part, helper_tasks
from rushlight.compiler.schedule.nest import Nest
from rushlight.compiler.target import Target

_MOST_TILES_IN_BLOCK = 64


class Keys(NamedTuple):
    first: Index
    length: Index


class Attention(ContractionKernel):
    """The running softmax. A subclass computes the two matmuls around it."""

    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__(nest, target)
        (self._key,), (self._scores,) = self._node.k, find(Reduce, self._node.left)
        (self._depth,), (self._query, self._key_element) = self._scores.axes, self._scores.operands
        self._mask = causal_mask(self._node.reduction)
        pairs = size_of(self._batch) * self.height * self._key.extent
        self.multiply_adds = pairs * (self._column.extent + self._depth.extent)

    def _divide(self, rows: int, key_width: int, value_width: int, target: Target) -> None:
        """Set the tasks and the scratch, for tiles of these sizes."""
        self._tile_rows, outer = rows, [axis.extent for axis in self._batch]
        self._row_tiles = ceil_divide(self.height, rows)
        self._most_tiles = max(min(upper(self._row_tiles), _MOST_TILES_IN_BLOCK), 1)
        wanted = ceil_divide(helper_tasks(target), max(lower(prod(outer)), 1))
        blocks = maximum(ceil_divide(self._row_tiles, self._most_tiles), wanted)
        self._blocks = minimum(blocks, self._row_tiles)
        self.tasks = [*outer, self._blocks]

        key_bytes = 4 * max(upper(self._depth.extent + self._column.extent), 1)
        fitting = self._machine.cache_bytes // 4 // key_bytes
        keys = min(self._machine.most_keys, fitting, upper(self._key.extent))
        self._keys = max(-(-keys // key_width), 1) * key_width
        # Scratch holds one tile's scores, then for each query its sums, its top score and total.
        self._scores_stride = self._keys + self._lanes
        self._top = -(-upper(self._column.extent) // value_width) * value_width
        self._state_stride = self._top + max(self._lanes, 2)
        self._own_scratch = rows * (self._scores_stride + self._most_tiles * self._state_stride)
        self.scratch_bytes = 4 * self._own_scratch

    def _stage(self, code: Evaluator, batch: Point, keys: Keys, to: Pointer) -> None:
        """Prepare a block of keys and values, for all the task's queries."""

    @abstractmethod
    def _score(
        self, code: Evaluator, scores: Pointer, rows: list[Point], keys: Keys, staged: Pointer
    ) -> None:
        """Store the products of a tile's queries and a block's keys."""

    @abstractmethod
    def _mix(
        self,
        code: Evaluator,
        weights: Pointer,
        state: Pointer,
        batch: Point,
        keys: Keys,
        staged: Pointer,
    ) -> None:
        """Add a block's weighted values to the sums of a tile's queries."""

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        *outer, block = task
        batch, rows = dict(zip(self._batch, outer, strict=True)), self._tile_rows
        scores = scratch.cast(FLOAT32)
        states, staged = scores + rows * self._scores_stride, scores + self._own_scratch
        first, end = map(code.word, even_part(block, self._blocks, self._row_tiles))
        first_tile, tiles = code.bind(first, self._row_tiles), end - first
        with code.loop(self._most_tiles * rows, 0, tiles * rows) as number:
            state = code.address(states, number * self._state_stride)
            with code.loop(self._state_stride // self._lanes) as vector:
                zero = code.function.constant(0, FLOAT32, self._lanes)
                code.address(state, vector * self._lanes).store(zero)
            state[self._top] = -math.inf
        first_hidden = self._first_hidden(code, batch, first_tile * rows, tiles * rows)
        with code.loop(ceil_divide(self._key.extent, self._keys)) as key_block:
            first_key = key_block * self._keys
            self._stage(code, batch, self._block(first_key), staged)
            spoiled = self._is_spoiled(code, batch, self._block(first_key), first_hidden)
            with code.loop(self._most_tiles, 0, tiles) as tile:
                first_row = (first_tile + tile) * rows
                state = code.address(states, tile * rows * self._state_stride)
                points = [self._row(batch, first_row + number) for number in range(rows)]
                with self._visible(code, points, first_key, spoiled) as keys:
                    self._score(code, scores, points, keys, staged)
                    with code.loop(rows) as number:
                        row = self._row(batch, first_row + number)
                        row_scores = code.address(scores, number * self._scores_stride)
                        top = self._modify(code, row_scores, row, keys)
                        row_state = code.address(state, number * self._state_stride)
                        self._exponentiate(code, row_scores, row_state, top, keys.length)
                    with code.function.when(~spoiled):
                        self._mix(code, scores, state, batch, keys, staged)
                    with code.function.when(spoiled):
                        self._mix_by_row(code, scores, state, batch, first_row, keys)
        with code.loop(self._most_tiles * rows, 0, tiles * rows) as number:
            state = code.address(states, number * self._state_stride)
            self._finish(code, state, self._row(batch, first_tile * rows + number))

    def _block(self, first_key: Index) -> Keys:
        return Keys(first_key, minimum(self._key.extent - first_key, self._keys))

    def _first_hidden(self, code: Evaluator, batch: Point, first_row: Index, rows: Value) -> Value:
        """The first key that may be skipped for any of a task's queries, yet reach one."""
        first = Variable(code.value(as_expr(self._key.extent)))
        if self._mask and self._mask.reach != self._mask.end:
            with code.loop(self._most_tiles * self._tile_rows, 0, rows) as number:
                end = substitute(self._mask.end, self._row(batch, first_row + number))
                first.set(at_most(first.get(), code.value(as_expr(end))))
        return first.get()

    def _is_spoiled(self, code: Evaluator, batch: Point, block: Keys, first_hidden: Value) -> Value:
        """Whether a block's hidden part holds a number that is not finite, or might overflow."""
        if not self._mask or self._mask.reach == self._mask.end:
            return code.function.constant(False, BOOL)
        operands = {self._column: self._node.right}
        if self._mask.is_added:
            operands[self._depth] = self._key_element
        first, length = (code.value(as_expr(each)) for each in block)
        start = at_most(at_least(first_hidden - first, 0), length)
        totals, wide = [], self._machine.latency * self._lanes
        for axis, operand in operands.items():
            zeros = (code.function.constant(0, FLOAT32, n) for n in widths(axis.extent, wide))
            sums = {zero.lanes: Variable(zero) for zero in zeros}
            with code.loop(self._keys, start, length) as step:
                for position in code.sweep(axis.extent, wide):
                    point = batch | {self._key: block.first + step, axis: position}
                    value, total = code.value(substitute(operand, point)), sums[lanes_in(position)]
                    total.set(multiply_add(value, value, total.get()))
            totals += [total.get().fold(add) for total in sums.values()]
        return ~(reduce(add, totals, code.function.constant(0, FLOAT32)) < math.inf)

    @contextmanager
    def _visible(
        self, code: Evaluator, rows: list[Point], first_key: Index, spoiled: Value
    ) -> Iterator[Keys]:
        """The part of a block that a causal mask leaves to a tile, unless it leaves none."""
        block = self._block(first_key)
        if self._mask is None:
            yield block
            return
        ends = (code.value(as_expr(substitute(self._mask.end, row) - first_key)) for row in rows)
        end = where(spoiled, self._keys, at_most(reduce(at_least, ends), self._keys))
        vectors = (end + (self._lanes - 1)) / self._lanes
        with code.function.when(vectors > 0):
            count = code.bind(vectors, self._keys // self._lanes + 1) * self._lanes
            yield Keys(first_key, minimum(block.length, count))

    def _mix_by_row(
        self,
        code: Evaluator,
        weights: Pointer,
        state: Pointer,
        batch: Point,
        first_row: Index,
        keys: Keys,
    ) -> None:
        """As `_mix`, but each query reads just the values that it would in PyTorch."""
        if self._mask is None:
            return
        with code.loop(self._tile_rows) as number:
            row = self._row(batch, first_row + number)
            count = minimum(keys.length, substitute(self._mask.reach, row) - keys.first)
            with code.loop(self._keys, 0, count) as step:
                weight = code.read(weights, number * self._scores_stride + step)
                for column in code.sweep(self._column.extent, self._lanes):
                    point = row | {self._key: keys.first + step, self._column: column}
                    value = code.value(substitute(self._node.right, point))
                    place = number * self._state_stride + column
                    total = multiply_add(weight, value, code.read(state, place))
                    code.address(state, place).store(total)

    def _modify(self, code: Evaluator, scores: Pointer, row: Point, keys: Keys) -> Value:
        """Scale and mask one query's scores, and return the greatest."""
        extent, lanes, function = self._key.extent, self._lanes, code.function
        tops = {
            n: Variable(function.constant(-math.inf, FLOAT32, n)) for n in widths(extent, lanes)
        }
        first_key, stop = keys.first, keys.first // lanes + ceil_divide(keys.length, lanes)
        for key in code.sweep(extent, lanes, first_key // lanes, stop):
            raw = code.hold(code.read(scores, key - first_key))
            modified = replace(self._node.left, self._scores, raw)
            # Where a mask is known to hide the whole vector, the score is one constant.
            score = code.value(substitute(modified, row | {self._key: key}))
            score = score.broadcast(lanes_in(key))
            code.address(scores, key - first_key).store(score)
            top = tops[lanes_in(key)]
            top.set(at_least(top.get(), score))
        if extent % lanes != 0:  # so that the exponentials need no remainder loop
            padding = function.constant(-math.inf, FLOAT32, lanes)
            code.address(scores, keys.length).store(padding)
        return reduce(at_least, (top.get().fold(at_least) for top in tops.values()))

    def _exponentiate(
        self, code: Evaluator, scores: Pointer, state: Pointer, block_top: Value, count: Index
    ) -> None:
        lanes, old_top = self._lanes, state[self._top]
        top = at_least(old_top, block_top)
        shift = where(top.eq(-math.inf), 0.0, top)
        total, spread = Variable(code.function.constant(0, FLOAT32, lanes)), shift.broadcast(lanes)
        used = ceil_divide(count, lanes)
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

    def _finish(self, code: Evaluator, state: Pointer, row: Point) -> None:
        total = state[self._top + 1]
        scale = 1.0 / total
        if self._node.reduction.reducer is ATTEND_OR_ZERO:
            scale = where(total.eq(0.0), 0.0, scale)
        elif lower(self._key.extent) == 0:
            scale = where(code.value(self._key.extent).eq(0), 0.0, scale)
        for column in code.sweep(self._column.extent, self._lanes):
            self._store(code, row | {self._column: column}, code.read(state, column) * scale)
