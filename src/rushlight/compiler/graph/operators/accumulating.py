"""Scatters that reduce what lands together, and the embedding operators built on them."""

import operator as python

from rushlight.compiler.dtypes import BOOL, FLOAT16, FLOAT32, INT64, is_float, working_type
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import GREATEST, LEAST, PROD, SUM, as_expr, cast, where
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.arithmetic import divide
from rushlight.compiler.graph.operators.conditions import checked_index, require, require_same_shape
from rushlight.compiler.graph.operators.creation import filled
from rushlight.compiler.graph.operators.elementwise import elementwise
from rushlight.compiler.graph.operators.indexing import embedding, scatter, updated
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.sorting import search_sorted
from rushlight.compiler.graph.operators.views import converted, narrow, reshape
from rushlight.compiler.graph.primitives import Primitive, maths

_REDUCERS = {"sum": SUM, "mean": SUM, "prod": PROD, "amax": GREATEST, "amin": LEAST}
_SUM, _MEAN, _MAX = range(3)


@operator("scatter_reduce.two_out")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    require(how in _REDUCERS, f"there is no reduction {how!r}")
    reducer = GREATEST if x.dtype == BOOL and how == "sum" else _REDUCERS[how]
    start = x if include_self else scatter(x, dim, index, reducer.identity(x.dtype))
    result = scatter(start, dim, index, source, combine=reducer.combine)
    if how != "mean":
        return result
    counts = scatter(
        filled(x.shape, int(include_self), INT64), dim, index, 1, combine=primitives.add
    )
    counts = elementwise(lambda n: where(n.eq(0), 1, n), counts)
    return converted(divide(result, counts, None if is_float(x.dtype) else "floor"), x.dtype)


def _into_rows(
    base: Tensor, rows: Tensor, source: Tensor, combine: Primitive = primitives.add
) -> Tensor:
    """`base`, with `source[n]` combined into row `rows[n]`."""
    return updated(
        base,
        source.shape,
        lambda n, *i: ((checked_index(rows[n], base.shape[0]), *i), source[n, *i]),
        combine,
    )


@operator("embedding_dense_backward.out")
def embedding_backward(
    gradient: Tensor, ids: Tensor, rows: Index, padding: Index, by_frequency: bool
) -> Tensor:
    require(gradient.rank > 0, "the gradient cannot be a scalar")
    require_same_shape(gradient.shape[:-1], ids.shape, "the gradient and the indices")
    ids, dtype = reshape(ids, [ids.count]), working_type(gradient.dtype)
    flat = reshape(gradient, [ids.count, gradient.shape[-1]])
    sums = _into_rows(filled([rows, flat.shape[1]], 0, dtype), ids, flat)
    uses = _into_rows(filled([rows], 0, dtype), ids, filled(ids.shape, 1, dtype))

    def element(row: Index, column: Index) -> object:
        divisor = where(uses[row] > 0, uses[row], 1) if by_frequency else 1
        return where(as_expr(row).eq(padding), 0, sums[row, column] / divisor)

    return compute(sums.shape, gradient.dtype, element)


@operator("_embedding_bag.out")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    include_last: bool,
    padding: int,
) -> list[Tensor]:
    require(ids.rank == offsets.rank == 1, "the indices and the offsets must be vectors")
    require(mode in (_SUM, _MEAN, _MAX), f"there is no mode {mode}")
    if weights is not None:
        require_same_shape(weights.shape, ids.shape, "the weights and the indices")
    count, dtype = offsets.shape[0] - include_last, working_type(table.dtype)
    rows = embedding(table, ids)
    ends = search_sorted(offsets, compute(ids.shape, INT64, lambda n: n), right=True)
    # Padding goes to a spare bag, as does anything after the last offset.
    bags = compute(ids.shape, INT64, lambda n: where(ids[n].eq(padding), count, ends[n] - 1))
    shape = (count + 1, table.shape[1])
    sizes = _into_rows(filled(shape[:1], 0, INT64), bags, filled(ids.shape, 1, INT64))
    if mode == _MAX:
        best = _into_rows(filled(shape, GREATEST.identity(dtype), dtype), bags, rows, maths.maximum)
        result = compute(shape, dtype, lambda b, c: where(sizes[b] > 0, best[b, c], 0))
        chosen = _chosen_ids(best, rows, bags, ids)
    else:
        if weights is not None:
            rows = elementwise(python.mul, rows, reshape(weights, (*ids.shape, 1)), result=dtype)
        result, chosen = _into_rows(filled(shape, 0, dtype), bags, rows), sizes
    if mode == _MEAN:
        result = elementwise(
            lambda total, n: total / where(n > 0, n, 1), result, reshape(sizes, (count + 1, 1))
        )
    # PyTorch leaves out the bag of each index when its plain sum has no need for it.
    plain = mode == _SUM and padding < 0 and table.dtype in (FLOAT32, FLOAT16)
    owners = compute([0] if plain else ids.shape, offsets.dtype, lambda n: ends[n] - 1)
    result, sizes, chosen = (narrow(each, 0, 0, count) for each in (result, sizes, chosen))
    return [converted(result, table.dtype), owners, sizes, chosen]


def _chosen_ids(best: Tensor, rows: Tensor, bags: Tensor, ids: Tensor) -> Tensor:
    """For each maximum, the first index that supplied it, or 0 in an empty bag."""
    (length,) = ids.shape
    if length == 0:
        return filled(best.shape, 0, INT64)

    def candidate(n: Index, column: Index) -> object:
        return where(
            rows[n, column] < best[checked_index(bags[n], best.shape[0]), column], length, n
        )

    candidates = compute(rows.shape, INT64, candidate)
    first = _into_rows(filled(best.shape, length, INT64), bags, candidates, maths.minimum)

    def element(*i: Index) -> object:
        found = first[i] < length
        return where(found, cast(ids[checked_index(where(found, first[i], 0), length)], INT64), 0)

    return compute(best.shape, INT64, element)
