"""The register tile that every matrix product is built from.

Each step broadcasts one element of the left operand for each row, loads a few vectors of the
right one, and adds all their products to sums that stay in registers.
"""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight.compiler.ir.expression import Expr, as_expr, as_index
from rushlight.compiler.ir.index import Axis, Index, ceil_divide, flatten, minimum, unflatten, upper
from rushlight.compiler.ir.term import substitute
from rushlight.compiler.ir.tiling import Tiling
from rushlight.compiler.kernels.arrangement import merge, split
from rushlight.compiler.kernels.evaluator import Evaluator
from rushlight.compiler.kernels.lanes import lane, lanes_in
from rushlight.compiler.language.memory import Pointer, Variable
from rushlight.compiler.language.values import Value, multiply_add

Point = dict[Axis, Index]
Tile = list[list[Value]]

MOST_ROWS = 8
"""Each row may need a pointer, and x86 has few registers for them."""
_MOST_VECTORS = 8
_UNROLLED_DEPTH = 4


def roles(
    axes: Sequence[Axis], left: Expr, *rights: Expr
) -> tuple[list[Axis], list[Axis], Axis | None]:
    """The batch axes, the rows and the column. The column is of the first right operand."""
    rows = [axis for axis in axes if all(axis not in right.free for right in rights)]
    column = next((a for a in reversed(axes) if a in rights[0].free and a not in left.free), None)
    return [axis for axis in axes if axis not in rows and axis is not column], rows, column


def best_tiling(
    height: Index,
    width: Index,
    lanes: int,
    registers: int,
    together: int = 1,
    rows: int = 0,
    scalar_sums: int = 0,
) -> Tiling:
    """`together` rows share an instruction. `rows` fixes their count.

    Sums that are scalars are limited by their own number, and not by the vector registers.
    """

    candidates = (
        Tiling(count, vectors)
        for count in ([rows] if rows else range(together, MOST_ROWS + 1, together))
        for vectors in range(1, _MOST_VECTORS + 1)
        # One row uses each vector once, straight from memory.
        if count * vectors + (vectors * together if count > 1 else 1) + 1 <= registers
        and (not scalar_sums or count * vectors * lanes <= scalar_sums)
    )
    return min(candidates, key=lambda tiling: cycles(tiling, height, width, lanes))


def cycles(tiling: Tiling, height: Index, width: Index, lanes: int) -> float:
    """For a step of the depth, at two multiply-adds and two loads a cycle and a latency of four."""
    step = max(tiling.rows * tiling.vectors / 2, (tiling.rows + tiling.vectors) / 2, 4)
    # Vectors cost a little more than broadcasts, since they stream from the second-level cache.
    step += 0.2 * tiling.vectors + 0.05 * tiling.rows
    return (
        step * _expected_tiles(height, tiling.rows) * _expected_tiles(width, tiling.vectors * lanes)
    )


def one_row(tiling: Tiling, width: Index, lanes: int) -> Tiling:
    """A tile for a single row, over as many of `tiling`'s panels as keep its sums in flight."""
    if tiling.dot:  # integer additions are quick, and one stream of weights is fetched best
        return tiling._replace(rows=tiling.dot.rows)
    panels = ceil_divide(width, tiling.vectors * lanes)
    most = max(_MOST_VECTORS // tiling.vectors, 1)
    together = next(count for count in range(most, 0, -1) if panels % count == 0)
    return tiling._replace(rows=1, vectors=tiling.vectors * together)


def _expected_tiles(extent: Index, size: int) -> float:
    if isinstance(extent, int):
        return -(-extent // size)
    return max(upper(extent) / 2 / size + 0.5, 1)


def row_point(rows: Sequence[Axis], count: Index, position: Index) -> Point:
    """The indices of a row. Past the end, the last row is computed again."""
    indices = unflatten(minimum(position, count - 1), [axis.extent for axis in rows])
    return dict(zip(rows, indices, strict=True))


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
