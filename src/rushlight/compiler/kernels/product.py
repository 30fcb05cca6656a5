"""Matrix products and convolutions, with any pointwise epilogue.

A task is one tile of rows by one block of panels. The rows stay in the first-level cache while
the block streams from the second, where consecutive tasks find it again.
"""

import math
from collections.abc import Callable, Sequence

from rushlight.compiler.ir.expression import Reduce, cost, work
from rushlight.compiler.ir.index import (
    Index,
    ceil_divide,
    fresh_axis,
    lower,
    minimum,
    product,
    upper,
)
from rushlight.compiler.ir.term import find, substitute, walk
from rushlight.compiler.kernels.arrangement import is_contiguous
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.kernels.lookahead import Lookahead
from rushlight.compiler.kernels.nest import Nest, Read, reads_at
from rushlight.compiler.kernels.tile import (
    Point,
    Tile,
    column_vectors,
    multiply,
    one_row,
    roles,
    row_point,
    spill,
)
from rushlight.compiler.language.memory import Pointer, stack_array
from rushlight.compiler.language.values import Value
from rushlight.compiler.target import Target

_ENOUGH_TASKS = 16
_MOST_TILES_TO_PREFETCH = 32
# An epilogue is written out for the whole tile only where it is short and so is the product.
_SHALLOW, _SHORT_EPILOGUE = 128, 16

Fetch = Callable[[Index, Index, int], None]


class Product(Kernel):
    def __init__(self, nest: Nest, target: Target, few_rows: bool = False) -> None:
        """With `few_rows`, a tile is one row by several panels, as when a model decodes."""
        self._nest, self._target = nest, target
        (self._dot,), (self._tiling,) = find(Reduce, nest.body), nest.tilings
        self._batch, self._rows, column = roles(nest.axes, *self._dot.operands[:2])
        assert column is not None
        self._column = column
        self.height = product(axis.extent for axis in self._rows)
        self._lanes = target.lanes_of(self._dot.dtype.itemsize)
        if few_rows:
            self._tiling = one_row(self._tiling, column.extent, self._lanes)
        self.few_rows = 0 if target.bare_metal else (self._tiling.rows + 1) // 3  # to spare flash
        self._width = self._tiling.vectors * self._lanes
        self._panels = ceil_divide(column.extent, self._width)
        self._depth = upper(product(axis.extent for axis in self._dot.axes))
        outer = [axis.extent for axis in self._batch]
        row_tiles = ceil_divide(self.height, self._tiling.rows)
        panel_bytes = self._depth * self._width * self._dot.operands[1].dtype.itemsize
        self._panel_bytes = panel_bytes = max(panel_bytes >> self._tiling.nibbles, 1)
        # Where the height varies, a second kernel takes the calls with the fewest rows.
        least_tiles = 1 if few_rows else max(min(upper(row_tiles), 4), 1)
        is_large = panel_bytes * upper(self._panels) > target.cache_bytes // 8
        is_short = lower(row_tiles) <= _MOST_TILES_TO_PREFETCH
        is_one_stream = self._tiling.vectors == nest.tilings[0].vectors
        self._streams = is_large and is_short and is_one_stream and not target.bare_metal
        self._row_tiles = 1 if few_rows else row_tiles
        enough = _ENOUGH_TASKS if target.threaded else 1
        blocks = max(
            ceil_divide(upper(self._panels), max(target.cache_bytes // 4 // panel_bytes, 1)),
            ceil_divide(enough, max(lower(product(outer) * row_tiles), least_tiles)),
            key=upper,
        )
        self._block = max(upper(ceil_divide(upper(self._panels), blocks)), 1)
        # A convolution's groups lie side by side, so small ones take a tile's rows in turn.
        is_small = panel_bytes * upper(product(outer) * self._panels) <= target.cache_bytes // 4
        self._in_turn = is_small and nest.axes[-1 - len(outer) : -1] == tuple(self._batch)
        self._in_turn &= bool(outer and self._rows)
        self.tasks = [
            *outer * (not self._in_turn),
            ceil_divide(self._panels, self._block),
            row_tiles,
        ]
        self.work = work(nest.destination, nest.body) // self._lanes
        self.multiply_adds = product(axis.extent for axis in nest.axes + self._dot.axes)
        self.name = f"product_{self._tiling.rows}x{self._width}"
        self.writes_once = self.height % self._tiling.rows == 0

    def touched(self, task: Sequence[Index]) -> list[Read]:
        *outer, _, row_tile = task
        position = row_tile * self._tiling.rows + fresh_axis(self._tiling.rows)
        row = self._row(dict(zip(self._batch, outer, strict=False)), position)
        return reads_at(self._nest.destination, self._nest.body, row)

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        *outer, block, row_tile = task
        with code.loops(self._batch if self._in_turn else ()) as batch:
            self._emit_tile(
                code, batch or dict(zip(self._batch, outer, strict=True)), block, row_tile, scratch
            )

    def _emit_tile(
        self, code: Evaluator, batch: Point, block: Index, row_tile: Index, scratch: Pointer
    ) -> None:
        first_row, first = row_tile * self._tiling.rows, block * self._block
        fetch = self._lookahead(code, batch, first, row_tile)
        multiply_panel = self._multiplier(code, batch, first_row, scratch, fetch)
        with code.loop(self._panels, first, minimum(first + self._block, self._panels)) as panel:
            tile = multiply_panel(panel)
            with code.fenced():
                if self._finishes_in_registers():
                    columns = column_vectors(panel, self._tiling.vectors, self._lanes)
                    for number, sums in enumerate(tile):
                        row = self._row(batch, first_row + number)
                        for column, total in zip(columns, sums, strict=True):
                            self._finish(code, row | {self._column: column}, total)
                else:
                    self._finish_row_by_row(code, tile, batch, first_row, panel)

    def _multiplier(
        self, code: Evaluator, batch: Point, first_row: Index, scratch: Pointer, fetch: Fetch
    ) -> Callable[[Index], Tile]:
        """A function that generates the sums of these rows and one panel."""
        left, right = self._dot.operands
        rows = (self._row(batch, first_row + number) for number in range(self._tiling.rows))
        lefts = [substitute(left, row) for row in rows]

        def multiply_panel(panel: Index) -> Tile:
            columns = column_vectors(panel, self._tiling.vectors, self._lanes)
            rights = [substitute(right, batch | {self._column: column}) for column in columns]
            size = self._width * right.dtype.itemsize
            return multiply(
                code,
                self._dot.axes,
                lefts,
                rights,
                self._lanes,
                lambda step: fetch(panel, step, size),
            )

        return multiply_panel

    def _lookahead(self, code: Evaluator, batch: Point, first: Index, tile: Index) -> Fetch:
        """What to call at each step of a panel, given the bytes that a step reads."""
        right, corner = self._dot.operands[1], batch | dict.fromkeys(self._dot.axes, 0)
        if not self._streams or not isinstance(right, Read):
            return lambda *step: None
        start = code.pointer(substitute(right, corner | {self._column: first * self._width}))
        ahead = Lookahead(code, start, self._block * self._panel_bytes, tile, self._row_tiles)
        return lambda panel, step, size: ahead.fetch(
            (panel - first) * -(-self._panel_bytes // size) + step, size
        )

    def _row(self, batch: Point, position: Index) -> Point:
        return batch | row_point(self._rows, self.height, position)

    def _finishes_in_registers(self) -> bool:
        short = sum(map(cost, walk(self._nest.body, stop=Reduce))) <= _SHORT_EPILOGUE
        whole = self._column.extent % self._width == 0
        matters = self._depth <= _SHALLOW or self._target.bare_metal
        return short and whole and matters and self._vectors_at_once() == 1

    def _vectors_at_once(self) -> int:
        """Results narrower than their sums are packed best from several vectors together."""
        destination = self._nest.destination
        packs = destination.dtype.itemsize == 1 and not self._target.bare_metal
        if not packs or not is_contiguous(self._column, destination):
            return 1
        return math.gcd(self._tiling.vectors, 4)

    def _finish_row_by_row(
        self, code: Evaluator, tile: Tile, batch: Point, first_row: Index, panel: Index
    ) -> None:
        rows, extent = self._tiling.rows, self._column.extent
        lanes = self._lanes * self._vectors_at_once()
        vectors = self._width // lanes
        sums = stack_array(code.function, self._dot.dtype, rows * self._width)
        spill(tile, sums, self._width)
        for first, columns in code.panel(extent, lanes, vectors, panel):
            with code.loop(rows) as number:
                row = self._row(batch, first_row + number)
                for column in columns():
                    total = code.read(sums, number * self._width + column - first)
                    self._finish(code, row | {self._column: column}, total)

    def _finish(self, code: Evaluator, point: Point, total: Value) -> None:
        code.finish(self._nest.destination, self._nest.body, self._dot, total, point)
