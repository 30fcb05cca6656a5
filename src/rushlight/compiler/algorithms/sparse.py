"""Matmuls that skip the zeros in their input, as a ReLU leaves them.

A task takes a block of rows, and makes masks of the words in each that are not zero. A
word is a float, or a pair of 16-bit integers. The weights for one mask stay in the first-level
cache while every row adds up those that its bits select.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rushlight.compiler.algorithms.integer.packing import IntegerSum
from rushlight.compiler.dtypes import BOOL, FLOAT32, INT32, INT64, UINT8, extremes
from rushlight.compiler.emit.kernels.blocks import Blocks
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import ContractionKernel
from rushlight.compiler.emit.kernels.tile import Point, Sums, spill, stage
from rushlight.compiler.emit.language.dot import dot, left_operand
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.shuffles import as_bits
from rushlight.compiler.emit.language.values import Value, where
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import (
    DOT,
    SUM,
    Expr,
    Load,
    arguments_of,
    number,
    reduce,
    reduce_over,
)
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    ceil_divide,
    flatten,
    minimum,
    size_of,
    upper,
)
from rushlight.compiler.graph.method import Assembly, Tensor
from rushlight.compiler.graph.passes.constants import side_tensor
from rushlight.compiler.graph.primitives import maths
from rushlight.compiler.graph.term import free, substitute
from rushlight.compiler.machine import Machine
from rushlight.compiler.schedule.algorithm import Candidate, Tiled, Tiling, tiled
from rushlight.compiler.schedule.costs import cycles, weight_bytes
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.nest import Nest, Read, is_contiguous
from rushlight.compiler.schedule.packing import packed
from rushlight.compiler.target import Dot, Target

WORDS_IN_MASK = 64
_MOST_ROWS = 64
_DENSITY = 0.5


def candidates(tensor: Tensor, node: Contraction, target: Target) -> Iterator[Candidate]:
    if not target.machine.skips_zeros or node.is_attention or node.n is None or tensor.constant:
        return
    if node.in_integers:
        sums = IntegerSum(tensor, node, target)
        if not _suits_integers(sums, node, target.machine):
            return
        form, per_word, total = sums.form, sums.form.depth, sums.total
    elif _suits_floats(node):
        form, per_word, total = None, 1, partial(_float_sum, tensor, node, node.n)
    else:
        return
    share, vectors = _best_tile(ceil_divide(size_of(node.k), per_word), node.n.extent, target)

    def pack() -> Tiled:
        return tiled(node, total(vectors * target.lanes), SparseTiling(1, vectors, form))

    if share < target.machine.worthwhile_share:
        yield Candidate(cycles(node, target, share / per_word), weight_bytes(node), pack)


def _suits_integers(sums: IntegerSum, node: Contraction, machine: Machine) -> bool:
    is_plain = sums.form.left == "int16" and sums.group == 0 and not sums.nibbles
    # A range that starts at 0 is a ReLU's, and the zero point is then the commonest value.
    is_rectified = number(sums.left.zero) == extremes(sums.left.stored.dtype)[0]
    is_tall = upper(size_of(node.m)) >= machine.sparse_integer_rows
    return is_plain and is_rectified and is_tall and sums.is_possible()


def _suits_floats(node: Contraction) -> bool:
    right = node.right
    is_weights = isinstance(right, Load) and right.tensor.constant and right.free.issuperset(node.k)
    return is_weights and right.dtype == FLOAT32 and _is_rectified(node.left)


def _is_rectified(expr: Expr) -> bool:
    """Whether its negative values have just been replaced with 0."""
    while True:
        if isinstance(expr, Load):
            tensor = expr.tensor
            while isinstance(tensor.definition, Assembly):
                tensor = tensor.definition.main_piece
            if tensor.formula is None:
                return False
            expr = tensor.formula.body
        elif capped := arguments_of(maths.minimum, expr):
            expr = capped[0]
        else:
            return any(number(each) == 0 for each in arguments_of(maths.maximum, expr))


def _best_tile(words: Index, width: Index, target: Target) -> tuple[float, int]:
    """For rows of so many words, its share of a direct tile's cycles, and its vectors."""
    if not isinstance(words, int) or not isinstance(width, int) or not words * width:
        return math.inf, 0
    machine, lanes = target.machine, target.lanes
    dense = words * -(-width // lanes) / machine.multiply_adds_per_cycle

    def share(vectors: int) -> float:
        # Each multiply-add loads its own weights, and no branch predicts where a mask ends.
        row = _DENSITY * words * max((vectors + 1) / machine.loads_per_cycle, machine.latency)
        row += machine.misprediction_cycles * -(-words // WORDS_IN_MASK)
        return -(-width // (vectors * lanes)) * row / dense

    most = min(target.registers - 4, machine.first_cache_bytes // (WORDS_IN_MASK * 4 * lanes))
    best = min(range(1, max(most, 1) + 1), key=lambda vectors: share(vectors) + 0.01 * vectors)
    return share(best), best


class _FloatOperands(NamedTuple):
    left: Expr
    right: Expr
    spoiled: Expr
    """Not 0 for a panel with a weight that is not finite. Zero times that is NaN."""


def _float_sum(user: Tensor, node: Contraction, column: Axis, width: int) -> Expr:
    right = packed(user, node.right, node.batch, column, node.k, width)
    assert isinstance(right, Load)
    outer = [axis for axis in node.batch if axis in right.free]
    shape, rank = right.tensor.shape, len(outer) + 1

    def element(*i: Index) -> Expr:
        return reduce(SUM, shape[rank:], lambda *r: right.tensor[*i, *r] * 0.0)

    spoiled = side_tensor(user, shape[:rank], FLOAT32, element)[*outer, column // width]
    return reduce_over(DOT, node.k, *_FloatOperands(node.left, right, spoiled))


@dataclass(frozen=True)
class SparseTiling(Tiling):
    dot: Dot | None
    """For integers, the instruction."""
    has_own_blocks = True

    def kernels(self, nest: Nest, target: Target) -> list[Kernel]:
        return [SparseMatmul(nest, target, self)]


class SparseMatmul(ContractionKernel):
    def __init__(self, nest: Nest, target: Target, tiling: SparseTiling) -> None:
        super().__init__(nest, target)
        self._tiling, self._width, column = tiling, tiling.vectors * self._lanes, self._column
        self._staged = self._node.left.dtype
        self._per_word = 4 // self._staged.itemsize
        self._depth = upper(size_of(self._node.k))
        self._words = -(-self._depth // self._per_word)
        self._masks = -(-self._words // WORDS_IN_MASK)
        # An extra line keeps the rows from sharing sets of the cache.
        self._pitch = self._masks * WORDS_IN_MASK + self._machine.line_bytes // 4
        left = self._node.left
        run = flatten(self._node.k, [axis.extent for axis in self._node.k])
        is_flat = isinstance(left, Read) and free(left.offset - run).isdisjoint(self._node.k)
        self._is_staged = bool(self._tiling.dot or not is_flat or self._words % WORDS_IN_MASK)
        self._streams = self._words * upper(column.extent) * 4 > self._machine.cache_bytes // 8

        outer, panels = [a.extent for a in self._batch], ceil_divide(column.extent, self._width)
        self._blocks = Blocks(outer, self.height, _MOST_ROWS, panels, target)
        self.tasks, rows = self._blocks.tasks, self._blocks.most
        # In words: widened weights, sums, rows and masks.
        self._parts = [WORDS_IN_MASK * self._width * bool(self._tiling.dot), rows * self._width]
        self._parts += [rows * self._pitch * self._is_staged, rows * self._masks * 2]
        self.scratch_bytes = 4 * sum(self._parts)
        self.name = f"{'int8_' * bool(self._tiling.dot)}matmul_sparse_{self._width}"

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        batch = dict(zip(self._batch, task, strict=False))
        first, count = self._blocks.rows(code, task)
        widened, sums, rows, masks = (scratch.cast(INT32) + sum(self._parts[:n]) for n in range(4))
        sums = sums.cast(self._node.reduction.dtype)
        masks = masks.cast(INT64)
        room = self._blocks.most

        def row(number: Index) -> Point:
            return self._row(batch, first + number)

        def words(number: Index, part: Index) -> Pointer:
            if self._is_staged:
                return code.address(rows, number * self._pitch + part * WORDS_IN_MASK)
            start = substitute(self._node.left, row(number) | dict.fromkeys(self._node.k, 0))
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
            corner = batch | {self._column: panel * self._width} | dict.fromkeys(self._node.k, 0)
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
        left, lanes = substitute(self._node.left, row), 4 * self._lanes * self._per_word
        stage(code, left, self._node.k, words.cast(self._staged), lanes)

    def _clear(self, code: Evaluator, sums: Pointer) -> None:
        sums.store(code.function.constant(0, sums.dtype, self._width))

    def _weights(
        self, code: Evaluator, corner: Point, part: Index, widened: Pointer
    ) -> tuple[Pointer, Pointer]:
        """One mask's weights as words, and where those of the next are stored."""
        first, length = substitute(self._node.right, corner), self._width * self._per_word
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
        spoiled = _FloatOperands(*self._node.reduction.operands).spoiled
        return where(code.value(substitute(spoiled, corner)).eq(0.0), 0, every)

    def _prefetch(self, code: Evaluator, following: Pointer, number: Index) -> None:
        """Each row asks for its share of the next mask's weights."""
        size = WORDS_IN_MASK * self._width * self._per_word * self._node.right.dtype.itemsize
        lines = -(-size // (self._machine.line_bytes * max(self._blocks.most * 3 // 4, 1)))
        for line in range(lines if self._streams and lines <= 16 else 0):
            offset = (number * lines + line) * self._machine.line_bytes
            code.address(following, offset).prefetch(near=False)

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
        destination, vectors = self._destination, self._tiling.vectors
        narrows = destination.dtype.itemsize == 1 and is_contiguous(self._column, destination)
        together = math.gcd(vectors, 4 if narrows else 2)
        steps = panel * (vectors // together), (panel + 1) * (vectors // together)
        for column in code.sweep(self._column.extent, together * self._lanes, *steps):
            total = code.read(sums, column - panel * self._width)
            self._store(code, row | {self._column: column}, total)
        self._clear(code, sums)
