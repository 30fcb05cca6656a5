"""The register tile that every contraction is built from.

Each step broadcasts one element of the left operand for each row, loads a few vectors of the
right one, and adds all their products to sums that stay in registers.
"""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.lanes import lane, lanes_in
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value, multiply_add
from rushlight.compiler.graph.expression import Expr, as_expr, as_index
from rushlight.compiler.graph.index import Axis, Index, flatten
from rushlight.compiler.graph.strides import split
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.nest import merge

Point = dict[Axis, Index]
Tile = list[list[Value]]

_UNROLLED_DEPTH = 4


def column_vectors(panel: Index, vectors: int, lanes: int) -> list[Index]:
    return [(panel * vectors + number) * lanes + lane(lanes) for number in range(vectors)]


def _multiply_add(total: Value, left: Value, right: Value) -> Value:
    return multiply_add(left, right, total)


class Sums:
    def __init__(
        self, initial: Tile, step: Callable[[Value, Value, Value], Value] = _multiply_add
    ) -> None:
        self._sums = [[Variable(value) for value in row] for row in initial]
        self._step = step

    def add(self, lefts: Sequence[Callable[[], Value]], rights: Sequence[Value]) -> None:
        for row, left in zip(self._sums, lefts, strict=True):
            value = left()
            spread = value.broadcast(max(rights[0].lanes, value.lanes))
            for total, right in zip(row, rights, strict=True):
                total.set(self._step(total.get(), spread, right))

    def tile(self) -> Tile:
        return [[total.get() for total in row] for row in self._sums]


def multiply(
    code: Evaluator,
    depth: Sequence[Axis],
    lefts: list[Expr],
    rights: list[Expr],
    lanes: int,
    at_step: Callable[[Index], None],
) -> Tile:
    """The sums over `depth` of each left expression times each right one."""
    position = as_expr(flatten(depth, [axis.extent for axis in depth]))
    axes, (position, *terms) = merge(*split(depth, [position, *lefts, *rights]))
    zero = code.function.constant(0, lefts[0].dtype, lanes)
    sums = Sums([[zero] * len(rights)] * len(lefts))
    with code.unrolled(axes, _UNROLLED_DEPTH * (1 + (len(rights) == 1))) as points:
        for point in points:
            at_step(as_index(substitute(position, point)) or 0)
            here = [substitute(term, point) for term in terms]
            vectors = [code.value(term).broadcast(lanes) for term in here[len(lefts) :]]
            sums.add([partial(code.value, term) for term in here[: len(lefts)]], vectors)
    return sums.tile()


def stage(code: Evaluator, row: Expr, depth: Sequence[Axis], to: Pointer, lanes: int) -> None:
    """Copy a row of the left operand, flat, `lanes` elements at a time."""
    (*outer, last), (element,) = merge(*split(depth, [row]))
    extents = [axis.extent for axis in (*outer, last)]
    with code.loops(outer) as point:
        for position in code.sweep(last.extent, lanes):
            value = code.value(substitute(element, point | {last: position}))
            start = code.address(to, flatten([*point.values(), position], extents))
            start.store(value.broadcast(lanes_in(position)))


def spill(tile: Tile, to: Pointer, row_stride: int) -> None:
    for number, row in enumerate(tile):
        for position, value in enumerate(row):
            (to + (number * row_stride + position * value.lanes)).store(value)
