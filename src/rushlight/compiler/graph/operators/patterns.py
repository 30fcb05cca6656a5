"""Rearrangements in a fixed pattern: diagonals, windows, shuffles and mirrored borders."""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight.compiler.graph.expression import as_expr, where
from rushlight.compiler.graph.index import (
    Index,
    ceil_divide,
    clamp,
    flatten,
    maximum,
    minimum,
    prod,
)
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import (
    dimension,
    require,
    require_at_most,
    require_equal,
    site,
)
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import (
    narrow,
    replaced,
    require_sizes,
    reshape,
    select,
)
from rushlight.compiler.graph.operators.windows import for_each, sum_of_covering, windows_of


@operator("diagonal_copy.out")
def diagonal(x: Tensor, offset: int = 0, first: int = -2, second: int = -1) -> Tensor:
    rows, columns = dimension(first, x.rank), dimension(second, x.rank)
    require(rows != columns, "a diagonal needs two different dimensions")
    top, left = max(-offset, 0), max(offset, 0)
    length = maximum(minimum(x.shape[rows] - top, x.shape[columns] - left), 0)
    others = [dim for dim in range(x.rank) if dim not in (rows, columns)]

    def element(*i: Index) -> object:
        at = dict(zip(others, i, strict=False)) | {rows: top + i[-1], columns: left + i[-1]}
        return x[[at[dim] for dim in range(x.rank)]]

    return compute([*(x.shape[dim] for dim in others), length], x.dtype, element)


@operator("tril.out")
def lower_triangle(x: Tensor, offset: Index = 0) -> Tensor:
    require(x.rank >= 2, f"it takes matrices, not rank {x.rank}")
    return compute(x.shape, x.dtype, lambda *i: where(as_expr(i[-1]) <= i[-2] + offset, x[i], 0))


@operator("unfold_copy.out")
def unfold(x: Tensor, dim: int, size: int, step: int) -> Tensor:
    dim = dimension(dim, x.rank)
    require(step > 0 and size >= 0, f"windows of size {size} cannot be {step} apart")
    require_at_most(size, x.shape[dim] if x.shape else 1, "a window of {} does not fit in {}")
    if not x.shape:
        return compute([size], x.dtype, lambda i: x[()])
    shape = (*replaced(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    return compute(shape, x.dtype, lambda *i: x[replaced(i[:-1], dim, i[dim] * step + i[-1])])


@operator("col2im.out")
def fold(
    x: Tensor,
    lengths: Sequence[Index],
    sizes: Sequence[Index],
    dilation: list[int],
    padding: list[int],
    stride: list[int],
) -> Tensor:
    require(x.rank in (2, 3) and len(lengths) == 2, "it folds columns into pictures")
    sizes = for_each(2, sizes)
    windows = windows_of(sizes, stride, padding, dilation)
    counts = [window.count(length) for window, length in zip(windows, lengths, strict=True)]
    channels = x.shape[-2] // prod(sizes)
    require_equal(channels * prod(sizes), x.shape[-2], "whole windows and the columns' height")
    require_equal(prod(counts), x.shape[-1], "the counts of windows and columns")

    def element(*i: Index) -> object:
        return sum_of_covering(
            windows,
            counts,
            i[-2:],
            lambda at, taps: x[
                *i[:-3], flatten((i[-3], *taps), (channels, *sizes)), flatten(at, counts)
            ],
        )

    return compute((*x.shape[:-2], channels, *lengths), x.dtype, element)


@operator("split_copy.Tensor_out")
def split(x: Tensor, size: Index, dim: int) -> list[Tensor]:
    require(x.rank > 0, "a scalar has no dimension to split")
    length = x.shape[dimension(dim, x.rank)]
    if length == 0:
        return [x]
    require_at_most(1, size, "a part's size must be {} at least, but is {}")
    parts = range(_fixed(ceil_divide(length, size)))
    return [narrow(x, dim, n * size, minimum(size, length - n * size)) for n in parts]


@operator("unbind_copy.int_out")
def unbind(x: Tensor, dim: int) -> list[Tensor]:
    require(x.rank > 0, "a scalar has no dimension to split")
    return [select(x, dim, n) for n in range(_fixed(x.shape[dimension(dim, x.rank)]))]


def _fixed(parts: Index) -> int:
    require(isinstance(parts, int), "the number of parts must not vary")
    assert isinstance(parts, int)
    require_equal(parts, site.get().result_count, "the counts of parts and of results")
    return parts


@operator("roll.out")
def roll(x: Tensor, shifts: Sequence[Index], dims: Sequence[int]) -> Tensor:
    if not dims or not x.shape:
        return reshape(roll(reshape(x, [x.count]), shifts, [0]), x.shape)
    require_equal(len(shifts), len(dims), "the counts of shifts and dimensions")

    def element(*i: Index) -> object:
        for shift, dim in zip(shifts, (dimension(each, x.rank) for each in dims), strict=True):
            i = replaced(i, dim, (i[dim] - shift) % x.shape[dim])
        return x[i]

    return compute(x.shape, x.dtype, element)


@operator("pixel_shuffle.out")
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    require(x.rank >= 3 and factor > 0, "it takes pictures and a positive factor")
    *batch, depth, height, width = x.shape
    channels = depth // factor**2
    require_equal(channels * factor**2, depth, "whole squares of channels and their count")

    def element(*i: Index) -> object:
        *n, channel, row, column = i
        source = (channel * factor + row % factor) * factor + column % factor
        return x[*n, source, row // factor, column // factor]

    return compute((*batch, channels, height * factor, width * factor), x.dtype, element)


@operator("pixel_unshuffle.out")
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    require(x.rank >= 3 and factor > 0, "it takes pictures and a positive factor")
    *batch, channels, height, width = x.shape
    for size in (height, width):
        require_equal(size // factor * factor, size, "whole squares and the picture's size")

    def element(*i: Index) -> object:
        *n, depth, row, column = i
        down, across = depth // factor % factor, depth % factor
        return x[*n, depth // factor**2, row * factor + down, column * factor + across]

    shape = (*batch, channels * factor**2, height // factor, width // factor)
    return compute(shape, x.dtype, element)


def _reflected(position: Index, size: Index) -> Index:
    return minimum(maximum(position, -position), 2 * (size - 1) - position)


def _replicated(position: Index, size: Index) -> Index:
    return clamp(position, 0, size - 1)


def _bordered(
    source: Callable[[Index, Index], Index], rank: int, x: Tensor, pad: Sequence[Index]
) -> Tensor:
    require(len(pad) == 2 * rank and x.rank > rank, f"{pad} does not pad rank {x.rank}")
    sizes, befores, afters = x.shape[-rank:], pad[::2][::-1], pad[1::2][::-1]
    for size, *margins in zip(sizes, befores, afters, strict=True):
        require(as_expr(size) > 0, "an empty axis has no border")
        for margin in margins if source is _reflected else ():
            require_at_most(margin, size - 1, "a margin of {} cannot mirror {} elements")
    shape = [sum(each) for each in zip(sizes, befores, afters, strict=True)]
    require_sizes(shape)

    def element(*i: Index) -> object:
        each = zip(i[-rank:], befores, sizes, strict=True)
        return x[*i[:-rank], *(source(at - before, size) for at, before, size in each)]

    return compute((*x.shape[:-rank], *shape), x.dtype, element)


for _rank in (1, 2, 3):
    operator(f"reflection_pad{_rank}d.out")(partial(_bordered, _reflected, _rank))
    operator(f"replication_pad{_rank}d.out")(partial(_bordered, _replicated, _rank))
