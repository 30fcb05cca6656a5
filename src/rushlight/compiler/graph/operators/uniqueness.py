"""The distinct elements or slices of a tensor."""

from rushlight.compiler.dtypes import BOOL, INT64
from rushlight.compiler.graph.expression import GREATEST, SUM, as_expr, reduce
from rushlight.compiler.graph.index import Index, maximum, prod
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.arithmetic import subtract
from rushlight.compiler.graph.operators.conditions import dimension, require
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.indexing import index_select, scatter, scatter_add
from rushlight.compiler.graph.operators.masks import masked_select
from rushlight.compiler.graph.operators.reductions import cumulative
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.sorting import ranking
from rushlight.compiler.graph.operators.views import moved, replaced, reshape


def _distinct(x: Tensor, dim: int, sort: bool) -> list[Tensor]:
    """The first slice of each run of equal ones, the run of each slice, and the runs' lengths."""
    require(x.rank > 0, "a scalar has no slices")
    dim = dimension(dim, x.rank)
    length, width = x.shape[dim], prod(replaced(x.shape, dim))
    rows = reshape(moved(x, dim, 0), [length, width])
    order = compute([length], INT64, lambda n: n)
    if sort:
        order = ranking(reshape(rows, [rows.count]), length, width=width)
    rows = index_select(rows, 0, order)

    def starts_a_run(n: Index) -> object:
        differs = reduce(GREATEST, [width], lambda k: rows[n, k].ne(rows[maximum(n - 1, 0), k]))
        return as_expr(n).eq(0) | differs

    starts = compute([length], BOOL, starts_a_run)
    firsts, runs = masked_select(order, starts), subtract(cumulative(SUM, starts, 0), 1)
    counts = scatter_add(filled(firsts.shape, 0, INT64), 0, runs, filled([length], 1, INT64))
    return [index_select(x, dim, firsts), scatter(runs, 0, order, runs), counts]


def _distinct_elements(x: Tensor, sort: bool, inverse: bool, counts: bool) -> list[Tensor]:
    values, runs, lengths = _distinct(reshape(x, [x.count]), 0, sort)
    nothing = filled([0], 0, INT64)
    return [values, reshape(runs, x.shape) if inverse else nothing, lengths if counts else nothing]


@operator("_unique2.out")
def unique(x: Tensor, sort: bool, inverse: bool, counts: bool) -> list[Tensor]:
    return _distinct_elements(x, True, inverse, counts)


@operator("unique_dim.out")
def unique_slices(x: Tensor, dim: int, sort: bool, inverse: bool, counts: bool) -> list[Tensor]:
    return _distinct(x, dim, True)


@operator("unique_consecutive.out")
def runs_of(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> list[Tensor]:
    if dim is None or not x.shape:
        return _distinct_elements(x, False, inverse, counts)
    return _distinct(x, dim, False)
