"""Gathers and scatters. An index out of range makes the method fail, and touches nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from rushlight.compiler.dtypes import BOOL, UINT8, working_type
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Expr, as_expr
from rushlight.compiler.graph.index import Index, maximum, prod
from rushlight.compiler.graph.method import Shape, Tensor, Update, compute, formula_over, private
from rushlight.compiler.graph.operators.conditions import (
    checked_index,
    dimension,
    require,
    require_at_most,
    require_equal,
    require_same_shape,
)
from rushlight.compiler.graph.operators.elementwise import Argument, broadcast_shape, element
from rushlight.compiler.graph.operators.logic import masked_fill
from rushlight.compiler.graph.operators.masks import nonzero
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import (
    End,
    converted,
    expand,
    from_either_end,
    replaced,
    reshape,
    select,
    slice_of,
    slice_range,
    unsqueeze,
)
from rushlight.compiler.graph.primitives import Primitive


def updated(
    x: Tensor,
    extents: Sequence[Index],
    point: Callable[..., tuple[Sequence[Index], Any]],
    combine: Primitive | None = None,
) -> Tensor:
    """`x` with elements replaced or combined. `point(*indices)` gives an index and a value."""
    if 0 in extents:
        return x
    base = x if combine is None else converted(x, working_type(x.dtype))
    update = Update(private(base), formula_over(extents, base.dtype, point), combine)
    return converted(Tensor(x.shape, base.dtype, update), x.dtype)


def adding(x: Tensor) -> Primitive:
    return primitives.or_ if x.dtype == BOOL else primitives.add


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.shape else unsqueeze(x, 0)


def _position(value: Expr, extent: Index, uses: Index, wraps: bool = False) -> Index:
    """As `checked_index`, but the axis may be empty while there are no `uses` of it."""
    if maximum(extent, 1) != extent:
        require((as_expr(extent) > 0) | as_expr(uses).eq(0), "an empty axis cannot be indexed")
    return checked_index(value, maximum(extent, 1), wraps)


@operator("embedding.out")
def embedding(table: Tensor, ids: Tensor, *training_options: object) -> Tensor:
    require(table.rank == 2, f"the table must have rank 2, not {table.rank}")
    return compute(
        (*ids.shape, table.shape[1]),
        table.dtype,
        lambda *i: table[checked_index(ids[i[:-1]], table.shape[0]), i[-1]],
    )


@operator("index_select.out")
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    require(index.rank <= 1, f"the index must be a vector, not of rank {index.rank}")
    dim, source, chosen = dimension(dim, x.rank), _at_least_1d(x), _at_least_1d(index)
    result = compute(
        replaced(source.shape, dim, chosen.shape[0]),
        x.dtype,
        lambda *i: source[
            replaced(i, dim, _position(chosen[i[dim]], source.shape[dim], index.count))
        ],
    )
    return result if x.shape else reshape(result, ())


def _require_within(index: Tensor, x: Tensor, free: int | None) -> None:
    require_equal(index.rank, x.rank, "the ranks of the index and the tensor")
    for dim in range(x.rank):
        if dim != free:
            require_at_most(index.shape[dim], x.shape[dim], "an index of size {} exceeds {}")


@operator("gather.out")
def gather(x: Tensor, dim: int, index: Tensor, sparse_gradient: bool = False) -> Tensor:
    dim, source, chosen = dimension(dim, x.rank), _at_least_1d(x), _at_least_1d(index)
    if 0 in index.shape:
        return converted(index, x.dtype)
    _require_within(chosen, source, dim)
    result = compute(
        chosen.shape,
        x.dtype,
        lambda *i: source[replaced(i, dim, _position(chosen[i], source.shape[dim], index.count))],
    )
    return reshape(result, index.shape)


@operator("scatter.src_out", "scatter.value_out")
def scatter(
    x: Tensor, dim: int, index: Tensor, source: Argument, *, combine: Primitive | None = None
) -> Tensor:
    dim, base, chosen = dimension(dim, x.rank), _at_least_1d(x), _at_least_1d(index)
    if 0 in index.shape:
        return x
    _require_within(chosen, base, dim)
    if isinstance(source, Tensor):
        source = _at_least_1d(source)
        _require_within(chosen, source, None)

    def point(*i: Index) -> tuple[Shape, Any]:
        position = _position(chosen[i], base.shape[dim], index.count)
        return replaced(i, dim, position), element(source, i, x.dtype)

    return reshape(updated(base, chosen.shape, point, combine), x.shape)


@operator("scatter_add.out")
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, combine=adding(x))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    """A mask stands for the coordinates of its true elements."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None or not _is_mask(index):
            result.append(index)
            continue
        require(index.rank > 0, "a mask needs a dimension")
        covered = x.shape[len(result) : len(result) + index.rank]
        require_same_shape(index.shape, covered, "the mask and what it indexes")
        found = nonzero(index)
        result += [select(found, 1, dim) for dim in range(index.rank)]
    return result


def _advanced(x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Shape, Callable[..., Shape]]:
    """The shape of `x[indices]`, and the function from its indices to those of `x`."""
    indices = _without_masks(x, indices)
    require(len(indices) <= x.rank, f"{len(indices)} indices are too many for rank {x.rank}")
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    require(len(given) > 0, "it needs an index tensor")
    chosen = broadcast_shape(*given.values())
    others = [dim for dim in range(x.rank) if dim not in given]
    # The indexed dimensions stay in place if they are adjacent, and otherwise come first.
    start = min(given) if max(given) - min(given) < len(given) else 0
    sizes = [x.shape[dim] for dim in others]

    def locate(*i: Index) -> Shape:
        choice = i[start : start + len(chosen)]
        at = dict(zip(others, i[:start] + i[start + len(chosen) :], strict=True))
        for dim, index in given.items():
            value = element(index, choice, index.dtype)
            at[dim] = _position(value, x.shape[dim], prod(chosen), wraps=True)
        return tuple(at[dim] for dim in range(x.rank))

    return (*sizes[:start], *chosen, *sizes[start:]), locate


@operator("index.Tensor_out")
def index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    shape, locate = _advanced(x, indices)
    return compute(shape, x.dtype, lambda *i: x[locate(*i)])


@operator("index_put.out", "index_put_")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and _is_mask(mask) and values.count == 1 and not accumulate:
        require_same_shape(mask.shape, x.shape[: mask.rank], "the mask and what it indexes")
        spread = reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
        return masked_fill(x, spread, reshape(values, ()))
    shape, locate = _advanced(x, indices)
    if values.rank > len(shape):
        values = reshape(values, values.shape[values.rank - len(shape) :])
    source = expand(values, shape)
    return updated(x, shape, lambda *i: (locate(*i), source[i]), adding(x) if accumulate else None)


@operator("slice_scatter.out")
def slice_scatter(x: Tensor, source: Tensor, dim: int, start: End, end: End, step: Index) -> Tensor:
    source = expand(source, slice_of(x, dim, start, end, step).shape)
    dim = dimension(dim, x.rank)
    first, _ = slice_range(x.shape[dim], start, end, step)
    return updated(x, source.shape, lambda *i: (replaced(i, dim, first + i[dim] * step), source[i]))


@operator("select_scatter.out")
def select_scatter(x: Tensor, source: Tensor, dim: int, position: Index) -> Tensor:
    select(x, dim, position)  # checks the position
    dim = dimension(dim, x.rank)
    first = from_either_end(position, x.shape[dim])
    return slice_scatter(x, unsqueeze(source, dim), dim, first, first + 1, 1)
