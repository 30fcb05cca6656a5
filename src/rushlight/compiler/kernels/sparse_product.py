"""Products that skip the zeros in their input, as a ReLU leaves them.

A task takes a block of rows, and makes masks of the words in each that are not zero. A
word is a float, or a pair of 16-bit integers. The weights for one mask stay in the first-level
cache while every row adds up those that its bits select.
"""

import math
from functools import partial

from rushlight.compiler.dtypes import BOOL, INT32, INT64, UINT8
from rushlight.compiler.ir.expression import Reduce, work
from rushlight.compiler.ir.index import Index, ceil_divide, flatten, minimum, product, upper
from rushlight.compiler.ir.term import find, free, substitute
from rushlight.compiler.kernels.arrangement import is_contiguous
from rushlight.compiler.kernels.blocks import Blocks
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.kernel import LINE_BYTES, Kernel
from rushlight.compiler.kernels.nest import Nest, Read
from rushlight.compiler.kernels.tile import Point, Sums, roles, row_point, spill, stage
from rushlight.compiler.language.dot import dot, left_operand
from rushlight.compiler.language.memory import Pointer, Variable
from rushlight.compiler.language.shuffles import as_bits
from rushlight.compiler.language.values import Value, where
from rushlight.compiler.target import Target

WORDS_IN_MASK = 64
_MOST_ROWS = 64


class SparseProduct(Kernel):
    def __init__(self, nest: Nest, target: Target) -> None:
        self._nest, self._lanes = nest, target.lanes
        (self._dot,), (self._tiling,) = find(Reduce, nest.body), nest.tilings
        self._batch, self._rows, column = roles(nest.axes, *self._dot.operands[:2])
        assert column is not None
        self._column, self._width = column, self._tiling.vectors * self._lanes
        self.height = product(axis.extent for axis in self._rows)
        self._staged = self._dot.operands[0].dtype
        self._per_word = 4 // self._staged.itemsize
        self._depth = upper(product(axis.extent for axis in self._dot.axes))
        self._words = -(-self._depth // self._per_word)
        self._masks = -(-self._words // WORDS_IN_MASK)
        self._pitch = (
            self._masks * WORDS_IN_MASK + LINE_BYTES // 4
        )  # rows must not share cache sets
        left = self._dot.operands[0]
        run = flatten(self._dot.axes, [axis.extent for axis in self._dot.axes])
        is_flat = isinstance(left, Read) and free(left.offset - run).isdisjoint(self._dot.axes)
        self._is_staged = bool(self._tiling.dot or not is_flat or self._words % WORDS_IN_MASK)
        self._streams = self._words * upper(column.extent) * 4 > target.cache_bytes // 8

        outer, panels = [a.extent for a in self._batch], ceil_divide(column.extent, self._width)
        self._blocks = Blocks(outer, self.height, _MOST_ROWS, panels, target)
        self.tasks, rows = self._blocks.tasks, self._blocks.most
        # In words: widened weights, sums, rows and masks.
        self._parts = [WORDS_IN_MASK * self._width * bool(self._tiling.dot), rows * self._width]
        self._parts += [rows * self._pitch * self._is_staged, rows * self._masks * 2]
        self.scratch_bytes = 4 * sum(self._parts)
        self.work = work(nest.destination, nest.body) // self._lanes
        self.multiply_adds = product(axis.extent for axis in nest.axes + self._dot.axes)
        self.name = f"{'int8_' * bool(self._tiling.dot)}product_sparse_{self._width}"

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        batch = dict(zip(self._batch, task, strict=False))
        first, count = self._blocks.rows(code, task)
        widened, sums, rows, masks = (scratch.cast(INT32) + sum(self._parts[:n]) for n in range(4))
        sums, masks, room = sums.cast(self._dot.dtype), masks.cast(INT64), self._blocks.most

        def row(number: Index) -> Point:
            return batch | row_point(self._rows, self.height, first + number)

        def words(number: Index, part: Index) -> Pointer:
            if self._is_staged:
                return code.address(rows, number * self._pitch + part * WORDS_IN_MASK)
            start = substitute(
                self._dot.operands[0], row(number) | dict.fromkeys(self._dot.axes, 0)
            )
            assert isinstance(start, Read)
            return code.address(code.pointer(start).cast(INT32), part * WORDS_IN_MASK)

        if self._is_staged:
            with code.loop(room, 0, count) as number:
                self._stage(code, row(number), words(number, 0))
        with code.loop(room, 0, count) as number:
            self._clear(code, code.address(sums, number * self._width))
            with code.loop(self._masks) as part:
                mask = as_bits(words(number, part).load(WORDS_IN_MASK).ne(0))
                code.address(masks, part * room + number).store(mask)
        with self._blocks.columns(code, task) as panel:
            corner = batch | {self._column: panel * self._width} | dict.fromkeys(self._dot.axes, 0)
            with code.loop(self._masks) as part:
                weights, following = self._weights(code, corner, part, widened)
                forced = self._unskippable(code, corner, part)
                with code.loop(room, 0, count) as number:
                    self._prefetch(code, following, number)
                    mask = code.address(masks, part * room + number).load() | forced
                    totals = code.address(sums, number * self._width)
                    self._add(code, totals, words(number, part), mask, weights)
            with code.loop(room, 0, count) as number:
                self._finish(code, code.address(sums, number * self._width), row(number), panel)

    def _stage(self, code: Evaluator, row: Point, words: Pointer) -> None:
        if self._depth % (WORDS_IN_MASK * self._per_word):
            last = words + (self._masks - 1) * WORDS_IN_MASK
            last.store(code.function.constant(0, INT32, WORDS_IN_MASK))
        left, lanes = substitute(self._dot.operands[0], row), 4 * self._lanes * self._per_word
        stage(code, left, self._dot.axes, words.cast(self._staged), lanes)

    def _clear(self, code: Evaluator, sums: Pointer) -> None:
        sums.store(code.function.constant(0, sums.dtype, self._width))

    def _weights(
        self, code: Evaluator, corner: Point, part: Index, widened: Pointer
    ) -> tuple[Pointer, Pointer]:
        """One mask's weights as words, and where those of the next are stored."""
        first, length = substitute(self._dot.operands[1], corner), self._width * self._per_word
        assert isinstance(first, Read)
        words = minimum(self._words - part * WORDS_IN_MASK, WORDS_IN_MASK)
        stored = code.address(code.pointer(first), part * WORDS_IN_MASK * length)
        following = code.address(stored, words * length).cast(UINT8)
        if not self._tiling.dot:
            return stored, following
        widened = widened.cast(self._staged)
        with code.loop(WORDS_IN_MASK, 0, words) as word:
            bytes_ = code.address(stored, word * length).load(length)
            code.address(widened, word * length).store(bytes_.astype(self._staged))
        return widened, following

    def _unskippable(self, code: Evaluator, corner: Point, part: Index) -> Value:
        """Every bit of a mask, if the panel holds a weight that is not finite."""
        if self._tiling.dot:
            return code.function.constant(0)
        last = code.function.constant((1 << (self._words % WORDS_IN_MASK or WORDS_IN_MASK)) - 1)
        every = where(code.value(part).eq(self._masks - 1), last, -1)
        return where(code.value(substitute(self._dot.operands[2], corner)).eq(0.0), 0, every)

    def _prefetch(self, code: Evaluator, following: Pointer, number: Index) -> None:
        """Each row asks for its share of the next mask's weights."""
        size = WORDS_IN_MASK * self._width * self._per_word * self._dot.operands[1].dtype.itemsize
        lines = -(-size // (LINE_BYTES * max(self._blocks.most * 3 // 4, 1)))
        for line in range(lines if self._streams and lines <= 16 else 0):
            code.address(following, (number * lines + line) * LINE_BYTES).prefetch(near=False)

    def _add(
        self, code: Evaluator, totals: Pointer, words: Pointer, mask: Value, weights: Pointer
    ) -> None:
        function, lanes, form = code.function, self._lanes, self._tiling.dot
        initial = [[(totals + start).load(lanes) for start in range(0, self._width, lanes)]]
        sums, bits = Sums(initial, partial(dot, form)) if form else Sums(initial), Variable(mask)
        with function.forever() as done:
            with function.when(bits.get().eq(0)):
                function.jump(done)
            never_zero = function.constant(True, BOOL)
            word = function.call("llvm.cttz.i64", bits.get(), never_zero, returns=INT64)
            bits.set(bits.get() & (bits.get() - 1))
            left, size = (words + word).cast(self._staged), lanes * self._per_word
            right = weights + word * (self._width * self._per_word)
            rights = [(right + vector * size).load(size) for vector in range(self._tiling.vectors)]
            sums.add([partial(left_operand, form, [left], lanes) if form else left.load], rights)
        spill(sums.tile(), totals, self._width)

    def _finish(self, code: Evaluator, sums: Pointer, row: Point, panel: Index) -> None:
        destination, vectors = self._nest.destination, self._tiling.vectors
        narrows = destination.dtype.itemsize == 1 and is_contiguous(self._column, destination)
        together = math.gcd(vectors, 4 if narrows else 2)
        steps = panel * (vectors // together), (panel + 1) * (vectors // together)
        for column in code.sweep(self._column.extent, together * self._lanes, *steps):
            total = code.read(sums, column - panel * self._width)
            code.finish(
                destination, self._nest.body, self._dot, total, row | {self._column: column}
            )
        self._clear(code, sums)
