"""Attention's two matmuls: in register tiles for many queries, or directly for a few."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from rushlight.compiler.algorithms.attention.softmax import Attention, Keys
from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.lanes import lanes_in, widths
from rushlight.compiler.emit.kernels.tile import Point, Sums, spill
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.shuffles import transposed
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.index import Index, ceil_divide, lower, minimum, upper
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.algorithm import Tiling
from rushlight.compiler.schedule.kernel import Kernel, with_few_rows
from rushlight.compiler.schedule.nest import Nest, is_contiguous
from rushlight.compiler.target import Target

_MOST_DECODED_ROWS = 4


@dataclass(frozen=True)
class AttentionTiling(Tiling):
    """Its `vectors` are of values."""

    key_vectors: int
    has_own_blocks = True

    def kernels(self, nest: Nest, target: Target) -> list[Kernel]:
        usual = TiledAttention(nest, target, self)
        return with_few_rows(usual, usual.height, usual.few, partial(DirectAttention, nest, target))


class TiledAttention(Attention):
    """Each block of keys and values is first copied into panels, as float32."""

    def __init__(self, nest: Nest, target: Target, tiling: AttentionTiling) -> None:
        super().__init__(nest, target)
        self._key_width = tiling.key_vectors * self._lanes
        self._value_width = tiling.vectors * self._lanes
        self._divide(tiling.rows, self._key_width, self._value_width, target)
        self._values_start = self._keys * upper(self._depth.extent)
        self.scratch_bytes += 4 * (self._values_start + self._keys * self._top)
        self.name = f"attention_{tiling.rows}x{self._key_width}"
        # Up to this many rows, reading the keys where they lie is quicker.
        self.few = 2 * _MOST_DECODED_ROWS * is_contiguous(self._depth, *self._scores.operands)

    def _key_panels(self, block: Keys) -> Index:
        return ceil_divide(block.length, self._key_width)

    def _stage(self, code: Evaluator, batch: Point, block: Keys, to: Pointer) -> None:
        lanes, depth, width = self._lanes, self._depth, self._key_width
        used = self._key_panels(block) * (width // lanes)
        with code.loop(self._keys // lanes, 0, used) as group:
            first = group * lanes
            keys = [minimum(block.first + first + n, self._key.extent - 1) for n in range(lanes)]
            panel = code.address(to, first // width * width * upper(depth.extent) + first % width)
            for position in code.sweep(depth.extent, lanes):
                points = (batch | {self._key: key, depth: position} for key in keys)
                rows = [code.value(substitute(self._key_element, each)) for each in points]
                columns = transposed([row.broadcast(lanes_in(position)) for row in rows])
                spill([[each] for each in columns], code.address(panel, position * width), width)

        width, extent = self._value_width, self._column.extent
        with code.loop(self._keys, 0, block.length) as key:
            row = code.address(to, self._values_start + key * width)
            if extent % width != 0:  # leftovers may be denormal, and slow to multiply
                zeros = code.function.constant(0, FLOAT32, width)
                code.address(row, (extent - 1) // width * width * self._keys).store(zeros)
            for column in code.sweep(extent, width):
                point = batch | {self._key: block.first + key, self._column: column}
                value = code.value(substitute(self._node.right, point))
                place = column // width * width * self._keys + column % width
                code.address(row, place).store(value.broadcast(lanes_in(column)))

    def _vectors(self, start: Pointer, width: int) -> list[Value]:
        return [(start + n).load(self._lanes) for n in range(0, width, self._lanes)]

    def _score(
        self, code: Evaluator, scores: Pointer, rows: list[Point], block: Keys, staged: Pointer
    ) -> None:
        width, zero = self._key_width, code.function.constant(0, FLOAT32, self._lanes)
        with code.loop(self._keys // width, 0, self._key_panels(block)) as panel:
            keys = code.address(staged, panel * width * upper(self._depth.extent))
            sums = Sums([[zero] * (width // self._lanes)] * len(rows))
            with code.loop(self._depth.extent) as step:
                queries = (substitute(self._query, r | {self._depth: step}) for r in rows)
                rights = self._vectors(code.address(keys, step * width), width)
                sums.add([partial(code.value, query) for query in queries], rights)
            spill(sums.tile(), code.address(scores, panel * width), self._scores_stride)

    def _mix(
        self,
        code: Evaluator,
        weights: Pointer,
        state: Pointer,
        batch: Point,
        block: Keys,
        staged: Pointer,
    ) -> None:
        rows, width = range(self._tile_rows), self._value_width
        with code.loop(ceil_divide(self._column.extent, width)) as panel:
            start = code.address(state, panel * width)
            values = code.address(staged, self._values_start + panel * width * self._keys)
            sums = Sums([self._vectors(start + row * self._state_stride, width) for row in rows])
            with code.loop(self._keys, 0, block.length) as step:
                at = code.address(weights, step)
                lefts = [partial(at.__getitem__, row * self._scores_stride) for row in rows]
                sums.add(lefts, self._vectors(code.address(values, step * width), width))
            spill(sums.tile(), start, self._state_stride)


class DirectAttention(Attention):
    """Reads keys and values where they lie, once for the heads that share them, as in decoding."""

    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__(nest, target)
        least = max(lower(self.height), 1)
        rows = math.ceil(least / math.ceil(least / _MOST_DECODED_ROWS))  # even tiles
        vectors = min((target.registers - 2) // (rows + 1 if rows == 1 else rows), 8)
        self._value_width = self._lanes << (max(vectors, 1).bit_length() - 1)
        self._divide(rows, self._lanes, self._lanes, target)
        self.name = f"attention_{rows}_direct"

    def _score(
        self, code: Evaluator, scores: Pointer, rows: list[Point], block: Keys, staged: Pointer
    ) -> None:
        (query, keys), extent = self._scores.operands, self._depth.extent
        with code.loop(self._keys, 0, block.length) as step:
            zeros = {n: code.function.constant(0, FLOAT32, n) for n in widths(extent, self._lanes)}
            sums = {n: Sums([[zero]] * len(rows)) for n, zero in zeros.items()}
            for position in code.sweep(extent, self._lanes, unrolled=16):
                at = {self._depth: position, self._key: block.first + step}
                lanes = lanes_in(position)
                key = code.value(substitute(keys, rows[0] | at)).broadcast(lanes)
                sums[lanes].add(
                    [partial(code.value, substitute(query, r | at)) for r in rows], [key]
                )
            parts = zip(*(each.tile() for each in sums.values()), strict=True)
            totals = [[reduce(add, (total.fold(add) for (total,) in row))] for row in parts]
            spill(totals, code.address(scores, step), self._scores_stride)

    def _mix(
        self,
        code: Evaluator,
        weights: Pointer,
        state: Pointer,
        batch: Point,
        block: Keys,
        staged: Pointer,
    ) -> None:
        rows = range(self._tile_rows)
        for column in code.sweep(self._column.extent, self._value_width):
            start, lanes = code.address(state, column), lanes_in(column)
            sums = Sums([[(start + row * self._state_stride).load(lanes)] for row in rows])
            with code.loop(self._keys, 0, block.length) as step:
                at = code.address(weights, step)
                point = batch | {self._key: block.first + step, self._column: column}
                value = code.value(substitute(self._node.right, point)).broadcast(lanes)
                sums.add([partial(at.__getitem__, r * self._scores_stride) for r in rows], [value])
            spill(sums.tile(), start, self._state_stride)
