"""Matmuls."""

from rushlight.compiler.dtypes import working_type
from rushlight.compiler.graph.expression import DOT, reduce
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.arithmetic import scaled
from rushlight.compiler.graph.operators.conditions import require, require_equal, require_same_shape
from rushlight.compiler.graph.operators.elementwise import Scalar, elementwise
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted, expand, reshape, transpose


def matmul_sums(a: Tensor, b: Tensor) -> Tensor:
    """Matrices with equal batch dimensions. The result is in the working type."""
    require(a.rank == b.rank >= 2, f"matrices of ranks {a.rank} and {b.rank} cannot multiply")
    require(a.dtype == b.dtype, f"the matrices' types must match, but are {a.dtype} and {b.dtype}")
    require_same_shape(a.shape[:-2], b.shape[:-2], "the batches")
    require_equal(a.shape[-1], b.shape[-2], "the left matrix's columns and the right one's rows")
    return compute(
        (*a.shape[:-1], b.shape[-1]),
        working_type(a.dtype),
        lambda *i: reduce(DOT, a.shape[-1:], lambda k: (a[*i[:-1], k], b[*i[:-2], k, i[-1]])),
    )


@operator("mm.out", "bmm.out")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return converted(matmul_sums(a, b), a.dtype)


@operator("addmm.out", "baddbmm.out")
def add_matmul(bias: Tensor, a: Tensor, b: Tensor, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    sums = matmul_sums(a, b)
    if beta == 0:  # the bias is ignored, NaN included
        return elementwise(scaled, sums, alpha, dtype=sums.dtype, result=a.dtype)
    return elementwise(
        lambda total, offset, p, q: scaled(total, p) + scaled(offset, q),
        *(sums, expand(bias, sums.shape), alpha, beta),
        dtype=sums.dtype,
        result=a.dtype,
    )


@operator("linear.out")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require(x.rank > 0 and weight.rank == 2, "it takes rows and a matrix of weights")
    rows, columns = reshape(x, (-1, x.shape[-1])), transpose(weight, 0, 1)
    result = matmul(rows, columns) if bias is None else add_matmul(bias, rows, columns)
    return reshape(result, (*x.shape[:-1], weight.shape[0]))
