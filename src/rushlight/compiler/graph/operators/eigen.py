"""Singular values and symmetric eigenvalues by Jacobi rotations, and the matrix exponential."""

from collections.abc import Callable
from functools import partial

from rushlight.compiler.dtypes import FLOAT64, INT64
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import GREATEST, as_expr, reduce, where
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.arithmetic import add, divide, multiply
from rushlight.compiler.graph.operators.conditions import require
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.elementwise import elementwise
from rushlight.compiler.graph.operators.factorisations import (
    Matrix,
    by_matrices,
    flipped,
    householder,
    identity,
    order_of,
    part,
    times_reflections,
    total,
)
from rushlight.compiler.graph.operators.indexing import gather
from rushlight.compiler.graph.operators.joining import concatenate
from rushlight.compiler.graph.operators.patterns import diagonal
from rushlight.compiler.graph.operators.reductions import along, sum_over
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.sorting import sort
from rushlight.compiler.graph.operators.views import converted, expand, narrow, unsqueeze
from rushlight.compiler.graph.primitives import libm, maths
from rushlight.compiler.graph.primitives.language import Pointer, Value, variable

# Convergence is quadratic, and takes about ten.
_MOST_SWEEPS = 60
_TAYLOR_TERMS = 20


def _rotate(result: Pointer, source: Pointer, rows: Value, columns: Value, width: Value) -> None:
    """Rotate pairs of rows until their first `width` columns are orthogonal."""
    code, a = result.function, Matrix(result, rows, columns).loaded(source)
    sweeps = variable(code.constant(1))
    with code.loop(0, _MOST_SWEEPS) as sweep, code.when(sweep < sweeps.get()):  # noqa: SIM117
        with code.loop(0, rows) as p, code.loop(p + 1, rows) as q:

            def dot(i: Value, j: Value) -> Value:
                return total(0, width, lambda k: a[i, k] * a[j, k])

            first, second, shared = dot(p, p), dot(q, q), dot(p, q)
            with code.when(shared * shared > first * second * 1e-30 + 1e-70):
                sweeps.set(sweep + 2)
                ratio = (second - first) / (shared * 2)
                size = abs(ratio) + maths.sqrt(ratio * ratio + 1)
                tangent = 1 / primitives.copysign(size, ratio)
                cosine = 1 / maths.sqrt(tangent * tangent + 1)
                with code.loop(0, columns) as k:
                    x, y = a[p, k], a[q, k]
                    a[p, k], a[q, k] = (x - y * tangent) * cosine, (y + x * tangent) * cosine


def _scale_of(x: Tensor) -> Tensor:
    """Each matrix's greatest magnitude, or 1. Dividing by it keeps squares in range."""
    greatest = along(elementwise(abs, x), [-2, -1], True, x.dtype, partial(reduce, GREATEST))
    return elementwise(lambda v: where(v > 0, v, 1), greatest)


def _orthogonalised(x: Tensor) -> tuple[Tensor, Tensor]:
    """`Q @ x`, whose rows are orthogonal, and the rotation `Q`."""
    *batch, m, n = x.shape
    both = concatenate([x, identity((*batch, m, m))], -1)
    done = part(by_matrices(_rotate, m * (n + m), both, m, n + m, n), 0, m, n + m)
    return narrow(done, -1, 0, n), narrow(done, -1, n, m)


def _rows_in_order(x: Tensor, order: Tensor) -> Tensor:
    return gather(x, -2, expand(unsqueeze(order, -1), x.shape))


@operator("_linalg_svd.U")
def singular_values(x: Tensor, full: bool, vectors: bool, driver: str | None) -> list[Tensor]:
    require(x.rank >= 2, f"it takes matrices, not rank {x.rank}")
    *batch, m, n = x.shape
    wide = as_expr(m) <= n
    if wide is as_expr(False, wide.dtype):
        u, s, vh = singular_values(flipped(x), full, vectors, driver)
        return [flipped(vh), s, flipped(u)] if vectors else [u, s, vh]
    require(wide, "a matrix whose shape varies must not be taller than it is wide")
    scale = _scale_of(converted(x, FLOAT64))
    rows, rotation = _orthogonalised(divide(converted(x, FLOAT64), scale))
    _, order = sort(sum_over(multiply(rows, rows), -1), -1, True)
    # Normalising by reflections gives orthonormal vectors even where a value is 0.
    mirrors, scales = householder(flipped(_rows_in_order(rows, order)))
    signed = diagonal(mirrors)
    sizes = compute(signed.shape, x.dtype, lambda *i: abs(signed[i]) * scale[*i, 0])
    if not vectors:
        return [filled([0], 0, x.dtype), sizes, filled([0], 0, x.dtype)]
    left = flipped(_rows_in_order(rotation, order))
    u = elementwise(lambda v, s: where(s < 0, -v, v), left, unsqueeze(signed, -2), result=x.dtype)
    v = times_reflections(mirrors, scales, identity((*batch, n, n if full else m)))
    return [u, sizes, converted(flipped(v), x.dtype)]


@operator("_linalg_eigh.eigenvalues")
def symmetric_eigenvalues(x: Tensor, triangle: str, vectors: bool) -> list[Tensor]:
    n = order_of(x)
    lower = flipped(x) if triangle.upper() == "U" else x
    upper = flipped(lower)
    whole = compute(x.shape, FLOAT64, lambda *i: where(as_expr(i[-2]) < i[-1], upper[i], lower[i]))
    scale = _scale_of(whole)
    # Shifted to be positive definite, the matrix has its eigenvectors as singular vectors.
    rows, rotation = _orthogonalised(add(divide(whole, scale), identity((n, n)), n + 1))
    shifted = sum_over(multiply(rows, rotation), -1)
    found = compute(shifted.shape, FLOAT64, lambda *i: (shifted[i] - (n + 1)) * scale[*i, 0])
    found, order = sort(found, -1, False)
    basis = flipped(_rows_in_order(rotation, order)) if vectors else filled([0], 0, x.dtype)
    return [converted(found, x.dtype), converted(basis, x.dtype)]


def _exponentiate(result: Pointer, source: Pointer, order: Value) -> None:
    """Halve the matrix until its Taylor series is short, then square the sum as often."""
    code, a = result.function, Matrix(source, order, order)
    power, spare = (Matrix(result + order * order * n, order, order) for n in range(2))

    def assign(element: Callable[[Value, Value], Value]) -> None:
        with code.loop(0, order) as i, code.loop(0, order) as j:
            spare[i, j] = element(i, j)
        power.loaded(spare.elements)

    def times(left: Matrix, i: Value, j: Value) -> Value:
        return total(0, order, lambda k: left[i, k] * power[k, j])

    size = total(0, order * order, lambda n: abs(source[n]))
    halvings = maths.at_most(libm("log2", size + 1).astype(INT64), 1024) + 1
    scale = libm("exp2", -maths.at_least(halvings, 0).astype(FLOAT64))
    assign(lambda i, j: code.constant(0, FLOAT64))
    with code.loop(0, _TAYLOR_TERMS) as n:
        factor = scale / (_TAYLOR_TERMS - n).astype(FLOAT64)
        assign(lambda i, j: times(a, i, j) * factor + i.eq(j).astype(FLOAT64))
    with code.loop(0, halvings):
        assign(partial(times, power))


@operator("linalg_matrix_exp.out")
def exponential(x: Tensor) -> Tensor:
    n = order_of(x)
    return converted(part(by_matrices(_exponentiate, 2 * n * n, x, n), 0, n, n), x.dtype)
