"""Matmuls and convolutions, summed directly, with any pointwise epilogue.

A task is one tile of rows by one block of panels. The rows stay in the first-level cache while
the block streams from the second, where consecutive tasks find it again.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import ContractionKernel
from rushlight.compiler.emit.kernels.prefetch import Prefetcher
from rushlight.compiler.emit.kernels.tile import Point, Tile, column_vectors, multiply, spill
from rushlight.compiler.emit.language.memory import Pointer, stack_array
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import DOT, Load, Reduce, cost, reduce_over
from rushlight.compiler.graph.index import (
    Index,
    ceil_divide,
    fresh_axis,
    lower,
    minimum,
    prod,
    size_of,
    upper,
)
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.strides import split
from rushlight.compiler.graph.term import substitute, walk
from rushlight.compiler.machine import Machine
from rushlight.compiler.schedule.algorithm import Candidate, Tiled, Tiling, tiled
from rushlight.compiler.schedule.costs import best_tile, cycles, weight_bytes
from rushlight.compiler.schedule.kernel import Kernel, with_few_rows
from rushlight.compiler.schedule.nest import Nest, Read, is_contiguous, reads_at
from rushlight.compiler.schedule.packing import packed
from rushlight.compiler.target import Target

# An epilogue is written out for the whole tile only where it is short and so is the depth.
_SHORT_EPILOGUE = 16

Fetch = Callable[[Index, int, Index], None]


def candidates(tensor: Tensor, node: Contraction, target: Target) -> Iterator[Candidate]:
    if node.is_attention or (column := node.n) is None:
        return

    def pack() -> Tiled:
        depth, (left, right) = split(node.k, [node.left, node.right])
        height, lanes = size_of(node.m), target.lanes_of(node.reduction.dtype.itemsize)
        rows, vectors = best_tile(height, column.extent, lanes, target.registers, target.machine)
        right = packed(tensor, right, node.batch, column, depth, vectors * lanes)
        return tiled(node, reduce_over(DOT, depth, left, right), DirectTiling(rows, vectors))

    # Converting an operand inside the loop takes about as long again.
    converts = not (isinstance(node.left, Load) and isinstance(node.right, Load))
    yield Candidate(cycles(node, target, 1 + converts), weight_bytes(node), pack)


@dataclass(frozen=True)
class DirectTiling(Tiling):
    def kernels(self, nest: Nest, target: Target) -> list[Kernel]:
        usual = self.kernel(nest, target, few_rows=False)
        few = 0 if target.machine.prefers_small_code else (self.rows + 1) // 3
        return with_few_rows(usual, usual.height, few, partial(self.kernel, nest, target, True))

    def kernel(self, nest: Nest, target: Target, few_rows: bool) -> Matmul:
        return Matmul(nest, target, self, few_rows)

    def for_few_rows(self, width: Index, lanes: int, machine: Machine) -> Self:
        """One row, over as many panels as keep its sums in flight."""
        panels = ceil_divide(width, self.vectors * lanes)
        most = max(machine.most_vectors // self.vectors, 1)
        together = next(count for count in range(most, 0, -1) if panels % count == 0)
        return replace(self, rows=1, vectors=self.vectors * together)


class Matmul(ContractionKernel):
    def __init__(
        self,
        nest: Nest,
        target: Target,
        tiling: DirectTiling,
        few_rows: bool,
        nibbles: bool = False,
    ) -> None:
        super().__init__(nest, target)
        node, column, machine = self._node, self._column, self._machine
        self._tiling = (
            tiling.for_few_rows(column.extent, self._lanes, machine) if few_rows else tiling
        )
        self._width = self._tiling.vectors * self._lanes
        self._panels = ceil_divide(column.extent, self._width)
        self._depth = upper(size_of(node.k))
        outer = [axis.extent for axis in self._batch]
        m_tiles = ceil_divide(self.height, self._tiling.rows)
        panel_bytes = self._depth * self._width * node.right.dtype.itemsize
        self._panel_bytes = panel_bytes = max(panel_bytes >> nibbles, 1)
        # Where the height varies, a second kernel takes the calls with the fewest rows.
        least_tiles = 1 if few_rows else max(min(upper(m_tiles), 4), 1)
        is_large = panel_bytes * upper(self._panels) > machine.cache_bytes // 8
        is_short = lower(m_tiles) <= machine.tiles_to_hide_memory
        is_one_stream = self._tiling.vectors == tiling.vectors
        self._streams = is_large and is_short and is_one_stream and machine.prefetch_bytes > 0
        self._m_tiles = 1 if few_rows else m_tiles
        enough = machine.matmul_tasks if target.threaded else 1
        blocks = max(
            ceil_divide(upper(self._panels), max(machine.cache_bytes // 4 // panel_bytes, 1)),
            ceil_divide(enough, max(lower(prod(outer) * m_tiles), least_tiles)),
            key=upper,
        )
        self._block = max(upper(ceil_divide(upper(self._panels), blocks)), 1)
        # A convolution's groups lie side by side, so small ones take a tile's rows in turn.
        is_small = panel_bytes * upper(prod(outer) * self._panels) <= machine.cache_bytes // 4
        self._in_turn = is_small and nest.axes[-1 - len(outer) : -1] == tuple(self._batch)
        self._in_turn &= bool(outer and node.m)
        batches = [] if self._in_turn else outer
        self.tasks = [*batches, ceil_divide(self._panels, self._block), m_tiles]
        self.name = f"matmul_{self._tiling.rows}x{self._width}"
        self.writes_once = self.height % self._tiling.rows == 0

    def touched(self, task: Sequence[Index]) -> list[Read]:
        *outer, _, m_tile = task
        position = m_tile * self._tiling.rows + fresh_axis(self._tiling.rows)
        row = self._row(dict(zip(self._batch, outer, strict=False)), position)
        return reads_at(self._destination, self._node.body, row)

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        *outer, block, m_tile = task
        with code.loops(self._batch if self._in_turn else ()) as batch:
            self._emit_tile(
                code, batch or dict(zip(self._batch, outer, strict=True)), block, m_tile, scratch
            )

    def _emit_tile(
        self, code: Evaluator, batch: Point, block: Index, m_tile: Index, scratch: Pointer
    ) -> None:
        first_row, first = m_tile * self._tiling.rows, block * self._block
        fetch = self._prefetcher(code, batch, first, m_tile)
        multiply_panel = self._multiplier(code, batch, first_row, scratch, fetch)
        with code.loop(self._panels, first, minimum(first + self._block, self._panels)) as panel:
            tile = multiply_panel(panel)
            with code.fenced():
                if self._finishes_in_registers():
                    columns = column_vectors(panel, self._tiling.vectors, self._lanes)
                    for number, sums in enumerate(tile):
                        row = self._row(batch, first_row + number)
                        for column, total in zip(columns, sums, strict=True):
                            self._store(code, row | {self._column: column}, total)
                else:
                    self._finish_row_by_row(code, tile, batch, first_row, panel)

    def _multiplier(
        self, code: Evaluator, batch: Point, first_row: Index, scratch: Pointer, fetch: Fetch
    ) -> Callable[[Index], Tile]:
        """A function that generates the sums of these rows and one panel."""
        left, right = self._node.left, self._node.right
        rows = (self._row(batch, first_row + number) for number in range(self._tiling.rows))
        lefts = [substitute(left, row) for row in rows]

        def multiply_panel(panel: Index) -> Tile:
            columns = column_vectors(panel, self._tiling.vectors, self._lanes)
            rights = [substitute(right, batch | {self._column: column}) for column in columns]
            size = self._width * right.dtype.itemsize
            at_step = partial(fetch, panel, size)
            return multiply(code, self._node.k, lefts, rights, self._lanes, at_step)

        return multiply_panel

    def _prefetcher(self, code: Evaluator, batch: Point, first: Index, tile: Index) -> Fetch:
        """What to call at each step of a panel, given the bytes that a step reads."""
        right, corner = self._node.right, batch | dict.fromkeys(self._node.k, 0)
        if not self._streams or not isinstance(right, Read):
            return lambda *step: None
        start = code.pointer(substitute(right, corner | {self._column: first * self._width}))
        ahead = Prefetcher(code, start, self._block * self._panel_bytes, tile, self._m_tiles)
        return lambda panel, size, step: ahead.fetch(
            (panel - first) * -(-self._panel_bytes // size) + step, size
        )

    def _finishes_in_registers(self) -> bool:
        short = sum(map(cost, walk(self._node.body, stop=Reduce))) <= _SHORT_EPILOGUE
        whole = self._column.extent % self._width == 0
        matters = self._depth <= self._machine.shallow_depth or self._machine.has_slow_loops
        return short and whole and matters and self._vectors_at_once() == 1

    def _vectors_at_once(self) -> int:
        """Results narrower than their sums are packed best from several vectors together."""
        destination = self._destination
        packs = destination.dtype.itemsize == 1 and self._machine.packs_bytes
        if not packs or not is_contiguous(self._column, destination):
            return 1
        return math.gcd(self._tiling.vectors, 4)

    def _finish_row_by_row(
        self, code: Evaluator, tile: Tile, batch: Point, first_row: Index, panel: Index
    ) -> None:
        rows, extent = self._tiling.rows, self._column.extent
        lanes = self._lanes * self._vectors_at_once()
        vectors = self._width // lanes
        sums = stack_array(code.function, self._node.reduction.dtype, rows * self._width)
        spill(tile, sums, self._width)
        for first, columns in code.panel(extent, lanes, vectors, panel):
            with code.loop(rows) as number:
                row = self._row(batch, first_row + number)
                for column in columns():
                    total = code.read(sums, number * self._width + column - first)
                    self._store(code, row | {self._column: column}, total)
