"""The geometry that convolution and pooling share. Their tensors are viewed channels-last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rushlight.compiler.dtypes import BOOL
from rushlight.compiler.graph.expression import SUM, Expr, as_expr, constant, reduce, where
from rushlight.compiler.graph.index import Index, ceil_divide, clamp, minimum
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators.conditions import require, require_at_most
from rushlight.compiler.graph.operators.views import moved


@dataclass(frozen=True)
class Window:
    """A sliding window along one dimension."""

    size: Index
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> Index:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: Index, ceil: bool = False) -> Index:
        """How many windows fit. With `ceil`, the last may overhang, if it starts inside."""
        room = length + 2 * self.padding
        if ceil:
            count = ceil_divide(room - self.span, self.stride) + 1
            count = minimum(count, ceil_divide(length + self.padding, self.stride))
            require_at_most(1, count, "it needs {} window at least, and {} fit")
            return count
        require_at_most(self.span, room, "a window of {} does not fit a padded input of {}")
        return (room - self.span) // self.stride + 1

    def position(self, window: Index, tap: Index) -> Index:
        """Where a tap falls, counted from the start of the padding."""
        return window * self.stride + tap * self.dilation


def windows_of(
    sizes: Sequence[Index], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Window]:
    options = [for_each(len(sizes), each) for each in (stride, padding, dilation)]
    windows = [Window(*each) for each in zip(sizes, *options, strict=True)]
    for window in windows:
        require_at_most(1, window.size, "a window's size must be {} at least, but is {}")
        valid = window.stride > 0 and window.dilation > 0 and window.padding >= 0
        require(valid, f"{window} needs a positive stride and dilation, and no negative padding")
    return windows


def for_each[T](rank: int, option: Sequence[T]) -> list[T]:
    """An option given once stands for every dimension."""
    require(len(option) in (1, rank), f"{list(option)} does not suit {rank} dimensions")
    return list(option) * (rank // len(option))


def positions(windows: Sequence[Window], at: Sequence[Index], taps: Sequence[Index]) -> list[Index]:
    return [window.position(*each) for window, *each in zip(windows, at, taps, strict=True)]


def channels_last(x: Tensor) -> Tensor:
    return moved(x, 1, -1)


def channels_first(x: Tensor) -> Tensor:
    return moved(x, -1, 1)


def sum_of_covering(
    windows: Sequence[Window],
    counts: Sequence[Index],
    point: Sequence[Index],
    contribution: Callable[[list[Index], list[Index]], Expr],
) -> Expr:
    """Sum `contribution(window, tap)` over the windows that have a tap on an unpadded `point`."""
    for count in counts:
        require_at_most(1, count, "it needs {} window at least, and has {}")

    def candidate(*steps: Index) -> Expr:
        covers: Expr = constant(True, BOOL)
        which, taps = [], []
        for window, count, place, step in zip(windows, counts, point, steps, strict=True):
            place = place + window.padding
            if window.dilation == 1:
                tap, number = place % window.stride + step * window.stride, place // window.stride
                number = number - step
            else:
                tap, number = step, (place - step * window.dilation) // window.stride
            covers &= as_expr(window.position(number, tap)).eq(place) & (as_expr(tap) < window.size)
            covers &= (as_expr(number) >= 0) & (as_expr(number) < count)
            which.append(clamp(number, 0, count - 1))
            taps.append(minimum(tap, window.size - 1))
        return where(covers, contribution(which, taps), 0)

    extents = [ceil_divide(w.size, w.stride) if w.dilation == 1 else w.size for w in windows]
    return reduce(SUM, extents, candidate)
