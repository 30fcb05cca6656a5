"""Cholesky, LU and QR factorisations, and triangular systems.

Each is a serial routine on one matrix in float64, with LAPACK's pivots and signs. The other
solvers are composed from these at export.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rushlight.compiler.dtypes import BOOL, FLOAT64, INT32, INT64, is_float
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import LEAST, Expr, as_expr, reduce, where
from rushlight.compiler.graph.index import Index, minimum, upper
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import checked, require, require_equal
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.elementwise import broadcast_shape, elementwise
from rushlight.compiler.graph.operators.patterns import diagonal, lower_triangle
from rushlight.compiler.graph.operators.reductions import by_rows
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import (
    converted,
    expand,
    flip,
    narrow,
    reshape,
    transpose,
)
from rushlight.compiler.graph.primitives import libm, maths
from rushlight.compiler.graph.primitives.language import Operand, Pointer, Value, variable

Place = Value | int


@dataclass(frozen=True)
class Matrix:
    """Row-major elements, in the kernel language."""

    elements: Pointer
    rows: Value
    columns: Value

    def __getitem__(self, at: tuple[Place, Place]) -> Value:
        return self.elements[self.columns * at[0] + at[1]]

    def __setitem__(self, at: tuple[Place, Place], value: Operand) -> None:
        self.elements[self.columns * at[0] + at[1]] = value

    def loaded(self, source: Pointer) -> Matrix:
        with source.function.loop(0, self.rows * self.columns) as n:
            self.elements[n] = source[n]
        return self

    def subtract_row(self, row: Value, factor: Value, other: Value, start: Place = 0) -> None:
        with row.function.loop(start, self.columns) as column:
            self[row, column] -= factor * self[other, column]


def total(start: Place, stop: Value, term: Callable[[Value], Value]) -> Value:
    result = variable(stop.function.constant(0, FLOAT64))
    with stop.function.loop(start, stop) as n:
        result.set(result.get() + term(n))
    return result.get()


def by_matrices(routine: Callable[..., None], length: Index, *arguments: object) -> Tensor:
    """As `by_rows`, with each matrix in float64 as one row, and batches broadcast."""
    matrices = [each for each in arguments if isinstance(each, Tensor)]
    require(all(each.rank >= 2 and is_float(each.dtype) for each in matrices), "it takes matrices")
    batch = broadcast_shape(*(filled(each.shape[:-2], 0, INT64) for each in matrices))

    def row(x: Tensor) -> Tensor:
        rows, columns = x.shape[-2:]
        wide = expand(converted(x, FLOAT64), (*batch, rows, columns))
        return reshape(wide, (*batch, rows * columns))

    given = (row(each) if isinstance(each, Tensor) else each for each in arguments)
    sweeps = max(upper(minimum(*each.shape[-2:])) for each in matrices)
    return by_rows(routine, length, FLOAT64, *given, sweeps=sweeps)


def part(rows: Tensor, start: Index, *shape: Index) -> Tensor:
    """What a routine left in each row from `start` on."""
    count = shape[0] * shape[-1] if len(shape) == 2 else shape[0]
    return reshape(narrow(rows, -1, start, count), (*rows.shape[:-1], *shape))


def flipped(x: Tensor) -> Tensor:
    return transpose(x, -2, -1)


def identity(shape: Sequence[Index]) -> Tensor:
    return compute(shape, FLOAT64, lambda *i: as_expr(i[-2]).eq(i[-1]))


def order_of(x: Tensor) -> Index:
    require(x.rank >= 2, f"it takes matrices, not rank {x.rank}")
    require_equal(x.shape[-2], x.shape[-1], "a square matrix's rows and columns")
    return x.shape[-1]


def _failures(factor: Tensor, bad: Callable[[Expr], Expr], check: bool, need: str) -> Tensor:
    """For each matrix, the first bad element of the diagonal, counted from 1, or else 0."""
    pivots = diagonal(factor)
    length = pivots.shape[-1]

    def first(*i: Index) -> Expr:
        found = reduce(LEAST, [length], lambda k: where(bad(pivots[*i, k]), k, length))
        return where(found < length, found + 1, 0)

    failures = compute(pivots.shape[:-1], INT32, first)
    if check:
        fine = compute((), BOOL, lambda: reduce(LEAST, failures.shape, lambda *i: failures[i] < 1))
        require(fine[()], need)
    return failures


def _cholesky(result: Pointer, source: Pointer, order: Value) -> None:
    code, a = result.function, Matrix(result, order, order).loaded(source)
    with code.loop(0, order) as j:
        a[j, j] = maths.sqrt(a[j, j] - total(0, j, lambda k: a[j, k] * a[j, k]))
        with code.loop(j + 1, order) as i:
            a[i, j] = (a[i, j] - total(0, j, lambda k: a[i, k] * a[j, k])) / a[j, j]


@operator("linalg_cholesky_ex.L")
def cholesky(x: Tensor, upper: bool, check: bool) -> list[Tensor]:
    n = order_of(x)
    done = by_matrices(_cholesky, n * n, flipped(x) if upper else x, n)
    factor = lower_triangle(part(done, 0, n, n))
    failures = _failures(factor, lambda v: ~(v > 0), check, "a matrix is not positive definite")
    return [converted(flipped(factor) if upper else factor, x.dtype), failures]


def _eliminate(result: Pointer, source: Pointer, rows: Value, columns: Value) -> None:
    """Both triangles, then the row that each row was exchanged with."""
    code, a = result.function, Matrix(result, rows, columns).loaded(source)
    with code.loop(0, maths.at_most(rows, columns)) as j:
        pivot = variable(j)
        with code.loop(j + 1, rows) as i:
            pivot.set(primitives.where(abs(a[i, j]) > abs(a[pivot.get(), j]), i, pivot.get()))
        result[rows * columns + j] = (pivot.get() + 1).astype(FLOAT64)
        with code.loop(0, columns) as k:
            a[j, k], a[pivot.get(), k] = a[pivot.get(), k], a[j, k]
        with code.when(a[j, j].ne(0)), code.loop(j + 1, rows) as i:
            a[i, j] /= a[j, j]
            a.subtract_row(i, a[i, j], j, j + 1)


@operator("linalg_lu_factor_ex.out")
def lu(x: Tensor, pivot: bool, check: bool) -> list[Tensor]:
    require(pivot and x.rank >= 2, "it takes matrices, and pivots")
    m, n = x.shape[-2:]
    done = by_matrices(_eliminate, m * n + minimum(m, n), x, m, n)
    both, pivots = converted(part(done, 0, m, n), x.dtype), part(done, m * n, minimum(m, n))
    failures = _failures(both, lambda v: v.eq(0), check, "a matrix is singular")
    return [both, converted(pivots, INT32), failures]


def _exchange(order: Pointer, pivots: Pointer, rows: Value, count: Value) -> None:
    with order.function.loop(0, rows) as i:
        order[i] = i
    with order.function.loop(0, count) as i:
        order[i], order[pivots[i]] = order[pivots[i]], order[i]


@operator("lu_unpack.out")
def lu_unpack(both: Tensor, pivots: Tensor, triangles: bool, permutation: bool) -> list[Tensor]:
    require(both.rank >= 2, f"it takes matrices, not rank {both.rank}")
    *batch, m, n = both.shape
    k, results = minimum(m, n), [filled([0], 0, both.dtype)] * 3
    if permutation:
        require(pivots.rank > 0, "the pivots cannot be a scalar")
        require_equal(pivots.shape[-1], k, "the pivots' count and the shorter side")
        rows = elementwise(
            lambda p: where(checked((p >= 1) & (p <= m), "a pivot is out of range"), p - 1, 0),
            pivots,
            dtype=INT64,
        )
        order = by_rows(_exchange, m, INT64, rows, m, k)
        shape = (*pivots.shape[:-1], m, m)
        results[0] = compute(shape, both.dtype, lambda *i: order[*i[:-2], i[-1]].eq(i[-2]))
    if triangles:
        below = lower_triangle(both, -1)
        results[1] = compute(
            (*batch, m, k), both.dtype, lambda *i: where(as_expr(i[-2]).eq(i[-1]), 1, below[i])
        )
        results[2] = narrow(flipped(lower_triangle(flipped(both))), -2, 0, k)
    return results


def _substitute(
    result: Pointer, lower: Pointer, given: Pointer, order: Value, width: Value
) -> None:
    code, a, x = result.function, Matrix(lower, order, order), Matrix(result, order, width)
    x.loaded(given)
    with code.loop(0, order) as i:
        with code.loop(0, i) as j:
            x.subtract_row(i, a[i, j], j)
        with code.loop(0, width) as k:
            x[i, k] /= a[i, i]


@operator("linalg_solve_triangular.out")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool) -> Tensor:
    require(a.rank >= 2 and b.rank >= 2, "it takes matrices")
    if not left:
        return flipped(solve_triangular(flipped(a), flipped(b), not upper, True, unit))
    if upper:
        return flip(solve_triangular(flip(a, [-2, -1]), flip(b, [-2]), False, True, unit), [-2])
    n, width = order_of(a), b.shape[-1]
    require_equal(b.shape[-2], n, "the right-hand side's rows and the matrix's")
    lower = compute(a.shape, a.dtype, lambda *i: where(as_expr(i[-2]).eq(i[-1]) & unit, 1, a[i]))
    done = by_matrices(_substitute, n * width, lower, b, n, width)
    return converted(part(done, 0, n, width), b.dtype)


def _reflect(x: Matrix, mirrors: Matrix, j: Value, scale: Value, start: Place) -> None:
    """Reflect columns in the vector that has a 1 in row `j`, and then column `j` of `mirrors`."""
    code = j.function
    with code.loop(start, x.columns) as k:
        share = (x[j, k] + total(j + 1, x.rows, lambda i: mirrors[i, j] * x[i, k])) * scale
        x[j, k] -= share
        with code.loop(j + 1, x.rows) as i:
            x[i, k] -= share * mirrors[i, j]


def _householder(result: Pointer, source: Pointer, rows: Value, columns: Value) -> None:
    """The upper triangle with the mirrors below it, then each mirror's scale."""
    code, a = result.function, Matrix(result, rows, columns).loaded(source)
    scales = result + rows * columns
    with code.loop(0, maths.at_most(rows, columns)) as j:
        below = variable(code.constant(0, FLOAT64))
        with code.loop(j + 1, rows) as i:
            below.set(libm("hypot", below.get(), a[i, j]))
        scales[j] = 0
        with code.when(below.get().ne(0)):
            first = a[j, j]
            a[j, j] = -primitives.copysign(libm("hypot", first, below.get()), first)
            scales[j] = (a[j, j] - first) / a[j, j]
            with code.loop(j + 1, rows) as i:
                a[i, j] /= first - a[j, j]
            _reflect(a, a, j, scales[j], j + 1)


@operator("geqrf.a")
def householder(x: Tensor) -> list[Tensor]:
    require(x.rank >= 2, f"it takes matrices, not rank {x.rank}")
    m, n = x.shape[-2:]
    done = by_matrices(_householder, m * n + minimum(m, n), x, m, n)
    results = part(done, 0, m, n), part(done, m * n, minimum(m, n))
    return [converted(each, x.dtype) for each in results]


def _reflect_all(
    result: Pointer, mirrors: Pointer, scales: Pointer, given: Pointer, *sizes: Value
) -> None:
    rows, columns, width, count, forwards = sizes
    x = Matrix(result, rows, width).loaded(given)
    with result.function.loop(0, count) as step:
        j = primitives.where(forwards.ne(0), step, count - 1 - step)
        _reflect(x, Matrix(mirrors, rows, columns), j, scales[j], 0)


@operator("ormqr.out")
def times_reflections(
    mirrors: Tensor, scales: Tensor, x: Tensor, left: bool = True, transposed: bool = False
) -> Tensor:
    if not left:
        return flipped(times_reflections(mirrors, scales, flipped(x), True, not transposed))
    require(mirrors.rank == scales.rank + 1 >= 2 and x.rank >= 2, "it takes matrices and scales")
    (m, n), count, width = mirrors.shape[-2:], scales.shape[-1], x.shape[-1]
    require_equal(x.shape[-2], m, "the rows of the matrix and of the reflections")
    require(as_expr(count) <= minimum(m, n), "there are more scales than reflections")
    scales = reshape(scales, (*scales.shape, 1))
    sizes = m, n, width, count, int(transposed)
    done = by_matrices(_reflect_all, m * width, mirrors, scales, x, *sizes)
    return converted(part(done, 0, m, width), x.dtype)
