"""Maximum and average pooling, and their gradients."""

from collections.abc import Callable, Sequence
from functools import partial

from rushlight.compiler.dtypes import INT64, DType, extremes, is_float
from rushlight.compiler.graph.expression import GREATEST, LEAST, SUM, Expr, as_expr, reduce, where
from rushlight.compiler.graph.index import Index, ceil_divide, flatten, maximum, minimum, prod
from rushlight.compiler.graph.method import Shape, Tensor, compute
from rushlight.compiler.graph.operators.conditions import (
    require,
    require_at_most,
    require_same_shape,
)
from rushlight.compiler.graph.operators.joining import padded
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import moved, require_sizes
from rushlight.compiler.graph.operators.windows import (
    for_each,
    positions,
    sum_of_covering,
    windows_of,
)


class _Pool:
    """Windows over the last `rank` dimensions. Indices are (leading..., window..., channel)."""

    def __init__(
        self,
        rank: int,
        x: Tensor,
        sizes: Sequence[Index],
        stride: list[int],
        padding: list[int],
        dilation: list[int],
        ceil: bool,
    ) -> None:
        require(x.rank - rank in (1, 2), f"it takes rank {rank + 1} or {rank + 2}, not {x.rank}")
        self.x, self.rank = x, rank
        self.sizes = for_each(rank, sizes)
        steps = stride or [size for size in sizes if isinstance(size, int)]
        require(bool(stride) or steps == list(sizes), "a window that varies needs a fixed stride")
        self.windows = windows_of(self.sizes, steps, padding, dilation)
        self.lengths = x.shape[-rank:]
        self.counts = [w.count(n, ceil) for w, n in zip(self.windows, self.lengths, strict=True)]

    def channels_last(self, tensor: Tensor) -> Tensor:
        return moved(tensor, -self.rank - 1, -1)

    def source(self, fill: float) -> Tensor:
        """The input, with margins that every window fits in."""
        margins = [
            (w.padding, maximum(w.position(count - 1, w.size - 1) + 1 - w.padding - length, 0))
            for w, count, length in zip(self.windows, self.counts, self.lengths, strict=True)
        ]
        leading: list[tuple[Index, Index]] = [(0, 0)] * (self.x.rank - self.rank - 1)
        return padded(self.channels_last(self.x), [*leading, *margins, (0, 0)], fill)

    def spatial(self, i: Shape) -> Shape:
        return i[-self.rank - 1 : -1]

    def moved_to(self, i: Shape, at: Sequence[Index]) -> Shape:
        return (*i[: -self.rank - 1], *at, i[-1])

    def tap(self, i: Shape, taps: Sequence[Index]) -> Shape:
        return self.moved_to(i, positions(self.windows, self.spatial(i), taps))

    def result(self, sizes: Sequence[Index], element: Callable[..., Expr], dtype: DType) -> Tensor:
        shape = self.moved_to(self.channels_last(self.x).shape, sizes)
        return moved(compute(shape, dtype, element), -1, -self.rank - 1)

    def gradient(self, outer: Tensor, share: Callable[[Shape, Shape], Expr]) -> Tensor:
        """For each input element, the sum of `share(its index, a window's index)`."""
        expected = (*self.x.shape[: -self.rank], *self.counts)
        require_same_shape(outer.shape, expected, "the gradient and the result")
        return self.result(
            self.lengths,
            lambda *i: sum_of_covering(
                self.windows,
                self.counts,
                self.spatial(i),
                lambda at, taps: share(i, self.moved_to(i, at)),
            ),
            outer.dtype,
        )

    def divisor(self, i: Shape, count_padding: bool, override: int | None) -> Index:
        if override is not None:
            require(override != 0, "the divisor cannot be 0")
            return override
        covered = []
        for window, at, length in zip(self.windows, self.spatial(i), self.lengths, strict=True):
            start, margin = at * window.stride - window.padding, window.padding * count_padding
            covered.append(minimum(start + window.size, length + margin) - maximum(start, -margin))
        return prod(covered)


def max_pool(
    rank: int,
    x: Tensor,
    sizes: Sequence[Index],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil: bool,
) -> list[Tensor]:
    pool = _Pool(rank, x, sizes, stride, padding, dilation, ceil)
    source = pool.source(extremes(x.dtype)[0])

    def greatest(*i: Index) -> Expr:
        return reduce(GREATEST, pool.sizes, lambda *taps: source[pool.tap(i, taps)])

    best = pool.result(pool.counts, greatest, x.dtype)
    by_channel = pool.channels_last(best)

    def rank_of_tap(i: Shape, *taps: Index) -> Expr:
        """Least for the tap that PyTorch reports: the last NaN, or else the first maximum."""
        tap = pool.tap(i, taps)
        at = [p - w.padding for p, w in zip(pool.spatial(tap), pool.windows, strict=True)]
        value, place = source[tap], as_expr(flatten(at, pool.lengths))
        found = value.eq(by_channel[i])
        for position, length in zip(at, pool.lengths, strict=True):
            found &= (as_expr(position) >= 0) & (as_expr(position) < length)
        ranking = where(found, place, prod(pool.lengths))
        return where(value.ne(value), ~place, ranking) if is_float(x.dtype) else ranking

    def index(*i: Index) -> Expr:
        ranking = reduce(LEAST, pool.sizes, partial(rank_of_tap, i))
        return where(ranking < 0, ~ranking, ranking)

    return [best, pool.result(pool.counts, index, INT64)]


def max_pool_backward(
    rank: int,
    gradient: Tensor,
    x: Tensor,
    sizes: Sequence[Index],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil: bool,
    indices: Tensor,
) -> Tensor:
    require_same_shape(indices.shape, gradient.shape, "the indices and the gradient")
    pool = _Pool(rank, x, sizes, stride, padding, dilation, ceil)
    outer, chosen = pool.channels_last(gradient), pool.channels_last(indices)
    return pool.gradient(
        gradient,
        lambda i, at: where(chosen[at].eq(flatten(pool.spatial(i), pool.lengths)), outer[at], 0),
    )


def average_pool(
    rank: int,
    x: Tensor,
    sizes: Sequence[Index],
    stride: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
    divisor: int | None = None,
) -> Tensor:
    pool = _Pool(rank, x, sizes, stride, padding, [1], ceil)
    source = pool.source(0)

    def average(*i: Index) -> Expr:
        total = reduce(SUM, pool.sizes, lambda *taps: source[pool.tap(i, taps)])
        return total / pool.divisor(i, count_padding, divisor)

    return pool.result(pool.counts, average, x.dtype)


def average_pool_backward(
    rank: int,
    gradient: Tensor,
    x: Tensor,
    sizes: Sequence[Index],
    stride: list[int],
    padding: list[int],
    ceil: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    pool = _Pool(rank, x, sizes, stride, padding, [1], ceil)
    outer = pool.channels_last(gradient)
    return pool.gradient(
        gradient, lambda i, at: outer[at] / pool.divisor(at, count_padding, divisor)
    )


def adaptive_average_pool(rank: int, x: Tensor, counts: Sequence[Index]) -> Tensor:
    require(len(counts) == rank < x.rank, f"it pools the last {rank} dimensions")
    require_sizes(counts)
    lengths = x.shape[-rank:]
    for length in lengths:
        require_at_most(1, length, "a pooled size must be {} at least, but is {}")
    widest = [
        n // count if n % count == 0 else minimum(n // count + 2, n)
        for n, count in zip(lengths, counts, strict=True)
        if count != 0
    ]

    def average(*i: Index) -> Expr:
        each = list(zip(i[-rank:], lengths, counts, strict=True))
        starts = [at * n // count for at, n, count in each]
        ends = [ceil_divide((at + 1) * n, count) for at, n, count in each]

        def term(*taps: Index) -> Expr:
            at = [start + tap for start, tap in zip(starts, taps, strict=True)]
            value = x[*i[:-rank], *(minimum(p, n - 1) for p, n in zip(at, lengths, strict=True))]
            for position, end in zip(at, ends, strict=True):
                value = where(as_expr(position) < end, value, 0)
            return value

        area = prod(end - start for start, end in zip(starts, ends, strict=True))
        return reduce(SUM, widest, term) / area

    return compute((*x.shape[:-rank], *counts), x.dtype, average)


for _rank in (2, 3):
    operator(f"max_pool{_rank}d_with_indices.out")(partial(max_pool, _rank))
    operator(f"max_pool{_rank}d_with_indices_backward.grad_input")(
        partial(max_pool_backward, _rank)
    )
    operator(f"avg_pool{_rank}d.out")(partial(average_pool, _rank))
    operator(f"avg_pool{_rank}d_backward.grad_input")(partial(average_pool_backward, _rank))
    operator(f"_adaptive_avg_pool{_rank}d.out")(partial(adaptive_average_pool, _rank))
operator("avg_pool1d.out")(partial(average_pool, 1))
operator("adaptive_avg_pool1d.out")(partial(adaptive_average_pool, 1))
