"""Operators that only rearrange elements. Their users absorb them, so they move no data."""

from collections.abc import Sequence
from itertools import accumulate

from rushlight.compiler.dtypes import DType
from rushlight.compiler.graph.expression import as_expr
from rushlight.compiler.graph.index import (
    Index,
    Symbolic,
    ceil_divide,
    clamp,
    flatten,
    lower,
    maximum,
    minimum,
    offset_of,
    prod,
    unflatten,
    upper,
)
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import (
    dimension,
    dimensions,
    require,
    require_at_most,
    require_equal,
)
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.formats.tables.declaration import Int64

type End = Int64 | Symbolic | None
"""Of a slice. Exporters write an open end as the greatest integer."""


def replaced[T](items: Sequence[T], position: int, *new: T) -> tuple[T, ...]:
    """`items` with the one at `position` exchanged for any number of others."""
    return (*items[:position], *new, *items[position + 1 :])


def inserted[T](items: Sequence[T], position: int, new: T) -> tuple[T, ...]:
    return (*items[:position], new, *items[position:])


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else compute(x.shape, dtype, lambda *i: x[i])


@operator(
    "clone.out",
    "alias_copy.out",
    "detach_copy.out",
    "lift_fresh_copy.out",
    "_to_copy.out",
    "dim_order_ops::_to_dim_order_copy.out",
    "dim_order_ops::_clone_dim_order.out",
    "et_copy::_h2d_copy.out",
    "et_copy::_d2h_copy.out",
)
def copy(x: Tensor, *layout_options: object, out: Declared) -> Tensor:
    return converted(x, out.dtype)


@operator("copy.out", "copy_", "fill.Tensor_out")
def overwrite(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return converted(expand(source, x.shape), x.dtype)


@operator("view_copy.out", "_unsafe_view.out", "executorch_prim::et_view.default")
def reshape(x: Tensor, sizes: Sequence[Index]) -> Tensor:
    shape = tuple(sizes)
    if -1 in shape:
        known = prod(replaced(shape, shape.index(-1)))
        require(known != 0, "a size cannot be inferred beside a size of 0")
        shape = replaced(shape, shape.index(-1), x.count // known)
    require_sizes(shape)
    require_equal(prod(shape), x.count, "the element counts before and after a reshape")
    if shape == x.shape:
        return x

    # Dimensions that both shapes start with need no arithmetic, which matters when they vary.
    kept = next((d for d, (a, b) in enumerate(zip(shape, x.shape, strict=False)) if a != b), 0)
    return compute(
        shape,
        x.dtype,
        lambda *i: x[(*i[:kept], *unflatten(flatten(i[kept:], shape[kept:]), x.shape[kept:]))],
    )


def require_sizes(shape: Sequence[Index]) -> None:
    for size in shape:
        require(as_expr(size) >= 0, "a size cannot be negative, but is {}", size)


@operator("permute_copy.out")
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    order = [dimension(dim, x.rank) for dim in dims]
    require(sorted(order) == list(range(x.rank)), f"{dims} is not an order of {x.rank} dimensions")
    shape = [x.shape[dim] for dim in order]
    return compute(shape, x.dtype, lambda *i: x[[i[order.index(dim)] for dim in range(x.rank)]])


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    source, destination = dimension(source, x.rank), dimension(destination, x.rank)
    return permute(x, inserted(replaced(range(x.rank), source), destination, source))


@operator("transpose_copy.int_out")
def transpose(x: Tensor, first: int, second: int) -> Tensor:
    a, b = dimension(first, x.rank), dimension(second, x.rank)
    return permute(x, [b if dim == a else a if dim == b else dim for dim in range(x.rank)])


@operator("t_copy.out")
def transpose_matrix(x: Tensor) -> Tensor:
    return transpose(x, 0, -1)


@operator("expand_copy.out")
def expand(x: Tensor, sizes: Sequence[Index], implicit: bool = False) -> Tensor:
    added = len(sizes) - x.rank
    require(added >= 0, f"a tensor of rank {x.rank} cannot expand to rank {len(sizes)}")
    shape = list(sizes)
    for dim, size in enumerate(x.shape, added):
        if shape[dim] == -1:
            shape[dim] = size
        elif size != 1:
            require_equal(size, shape[dim], f"the sizes on axis {dim}")
    require_sizes(shape)
    return compute(shape, x.dtype, lambda *i: x[i[added:]])


@operator("unsqueeze_copy.out")
def unsqueeze(x: Tensor, dim: int) -> Tensor:
    dim = dimension(dim, x.rank + 1)
    return compute(inserted(x.shape, dim, 1), x.dtype, lambda *i: x[replaced(i, dim)])


@operator("squeeze_copy.dims_out", "squeeze_copy.dim_out", "squeeze_copy.out")
def squeeze(x: Tensor, dims: Sequence[int] | int | None = None, *, out: Declared) -> Tensor:
    listed = [] if dims == [] else dimensions(dims, x.rank)
    dropped = [dim for dim in listed if x.shape[dim] == 1]
    if x.rank - len(dropped) > len(out.bounds):
        # The program was traced with these varying sizes equal to 1.
        dropped = [dim for dim in listed if lower(x.shape[dim]) <= 1 <= upper(x.shape[dim])]
    for dim in reversed(dropped):
        require_equal(x.shape[dim], 1, "a squeezed size and 1")
        x = select(x, dim, 0)
    return x


def from_either_end(position: Index, size: Index) -> Index:
    """A position that counts from the end when it is negative."""
    return position - size * clamp(position, -1, 0)


@operator("select_copy.int_out")
def select(x: Tensor, dim: int, index: Index) -> Tensor:
    require(x.rank > 0, "a scalar has no dimension to select from")
    dim = dimension(dim, x.rank)
    size = x.shape[dim]
    within = (as_expr(index) >= -size) & (as_expr(index) < size)
    require(within, "index {} is out of range for an axis of size {}", index, size)
    position = from_either_end(index, size)
    return compute(replaced(x.shape, dim), x.dtype, lambda *i: x[inserted(i, dim, position)])


def slice_range(
    size: Index, start: Index | None, end: Index | None, step: Index
) -> tuple[Index, Index]:
    """The first position and the length of a Python slice."""
    require(as_expr(step) > 0, "the step must be positive, but is {}", step)
    first = 0 if start is None else clamp(from_either_end(start, size), 0, size)
    last = size if end is None else minimum(from_either_end(end, size), size)
    return first, ceil_divide(maximum(last - first, 0), step)


@operator("slice_copy.Tensor_out")
def slice_of(x: Tensor, dim: int, start: End, end: End, step: Index = 1) -> Tensor:
    require(x.rank > 0, "a scalar has no dimension to slice")
    dim = dimension(dim, x.rank)
    first, length = slice_range(x.shape[dim], start, end, step)
    return _strided_part(x, dim, first, length, step)


def _strided_part(x: Tensor, dim: int, first: Index, length: Index, step: Index) -> Tensor:
    shape = replaced(x.shape, dim, length)
    return compute(shape, x.dtype, lambda *i: x[replaced(i, dim, first + i[dim] * step)])


@operator("narrow_copy.out")
def narrow(x: Tensor, dim: int, start: Index, length: Index) -> Tensor:
    require(x.rank > 0, "a scalar has no dimension to narrow")
    dim = dimension(dim, x.rank)
    first = from_either_end(start, x.shape[dim])
    require_sizes((first, length))
    require_at_most(first + length, x.shape[dim], "a part ends at {} on an axis of size {}")
    return _strided_part(x, dim, first, length, 1)


@operator("split_with_sizes_copy.out")
def split_with_sizes(x: Tensor, sizes: Sequence[Index], dim: int) -> list[Tensor]:
    require(x.rank > 0, "a scalar has no dimension to split")
    dim = dimension(dim, x.rank)
    require_equal(sum(sizes), x.shape[dim], "the parts' total and the axis")
    return [narrow(x, dim, *part) for part in zip(accumulate([0, *sizes]), sizes, strict=False)]


@operator("repeat.out")
def repeat(x: Tensor, repeats: Sequence[Index]) -> Tensor:
    added = len(repeats) - x.rank
    require(added >= 0, f"{len(repeats)} repeats are too few for {x.rank} dimensions")
    require_sizes(repeats)
    shape = [size * count for size, count in zip((1,) * added + x.shape, repeats, strict=True)]
    return compute(
        shape, x.dtype, lambda *i: x[[a % size for a, size in zip(i[added:], x.shape, strict=True)]]
    )


@operator("flip.out")
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = dimensions(dims, x.rank) if dims else []
    return compute(
        x.shape,
        x.dtype,
        lambda *i: x[[x.shape[d] - 1 - a if d in flipped else a for d, a in enumerate(i)]],
    )


@operator("as_strided_copy.out")
def as_strided(
    x: Tensor, shape: Sequence[Index], strides: Sequence[Index], offset: Index | None
) -> Tensor:
    first = offset or 0
    require_sizes((*shape, *strides, first))
    require_equal(len(shape), len(strides), "the counts of sizes and strides")
    if 0 not in shape:
        end = first + offset_of([size - 1 for size in shape], strides) + 1
        require_at_most(end, x.count, "the view needs {} elements of a tensor that has {}")
    return compute(shape, x.dtype, lambda *i: x[unflatten(first + offset_of(i, strides), x.shape)])
