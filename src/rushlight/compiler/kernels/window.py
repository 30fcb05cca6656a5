"""Depthwise convolution and pooling: neighbouring windows at once, which share their loads."""

from collections.abc import Iterator, Sequence

from rushlight.compiler.dtypes import is_float
from rushlight.compiler.ir.expression import DOT, Reduce, work
from rushlight.compiler.ir.index import (
    Axis,
    Index,
    ceil_divide,
    fresh_axis,
    lower,
    minimum,
    product,
    upper,
)
from rushlight.compiler.ir.term import find, substitute
from rushlight.compiler.kernels.arrangement import is_contiguous
from rushlight.compiler.kernels.evaluator import Evaluator, accumulate
from rushlight.compiler.kernels.kernel import Kernel
from rushlight.compiler.kernels.lanes import lanes_in
from rushlight.compiler.kernels.loops import arranged
from rushlight.compiler.kernels.nest import Nest, Read, reads_at
from rushlight.compiler.language.memory import Pointer
from rushlight.compiler.target import Target

_WIDEST_UNROLLED = 7
_RUN_OF_TAPS = 4
"""Of a longer window, the taps whose weights are held in registers together."""
_MOST_UNROLLED = 9
"""A whole window of these taps, where a loop's own instructions take as long as any others."""


class Window(Kernel):
    """Vectors run along the last axis, and a group of windows along the one before."""

    @staticmethod
    def suits(nest: Nest) -> bool:
        reductions = find(Reduce, nest.body)
        if len(reductions) != 1 or len(nest.axes) < 2 or nest.combine or nest.colliding:
            return False
        axes, _, body = arranged(nest)
        (reduction,) = find(Reduce, body)
        return (
            len(axes) > 1 and {*axes[-2:]} <= reduction.free and is_contiguous(axes[-1], reduction)
        )

    def __init__(self, nest: Nest, target: Target) -> None:
        (*self._outer, self._slide, self._vector), self._destination, self._body = arranged(nest)
        (self._reduction,) = find(Reduce, self._body)
        self._lanes = max(target.lanes * 4 // self._reduction.dtype.itemsize, 1)
        self._most_taps = _MOST_UNROLLED if target.bare_metal else 0
        length = self._slide.extent
        # Half of the registers hold sums; the fewest groups are shared out evenly.
        most = min(target.registers // 2, 8)
        if target.lanes == 1 and not is_float(self._reduction.dtype):
            most = target.dots[0].scalar_sums or most
        self._group = (
            ceil_divide(length, ceil_divide(length, most)) if isinstance(length, int) else 4
        )
        self.tasks = [*(axis.extent for axis in self._outer), ceil_divide(length, self._group)]
        self.work = work(self._destination, self._body) // self._lanes
        self.name = "depthwise" if self._reduction.reducer is DOT else "pool"
        if self._reduction.reducer is DOT:
            self.multiply_adds = product(a.extent for a in nest.axes + self._reduction.axes)

    def _window(self, task: Sequence[Index], number: Index) -> dict[Axis, Index]:
        group, length = upper(self._group), self._slide.extent
        if lower(length) >= group:  # the last group steps back to overlap the one before
            slide = minimum(task[-1] * group, length - group) + number
        else:
            slide = minimum(task[-1] * group + number, length - 1)
        return dict(zip(self._outer, task, strict=False)) | {self._slide: slide}

    def touched(self, task: Sequence[Index]) -> list[Read]:
        return reads_at(self._destination, self._body, self._window(task, fresh_axis(self._group)))

    def _rows_of_taps(self, code: Evaluator) -> Iterator[list[dict[Axis, Index]]]:
        axes = self._reduction.axes
        count = product(axis.extent for axis in axes)
        if len(axes) == 2 and isinstance(count, int) and count <= self._most_taps:
            for row in range(upper(axes[0].extent)):
                yield [{axes[0]: row, axes[1]: n} for n in range(upper(axes[1].extent))]
            return
        last = axes[-1].extent
        if not isinstance(last, int) or last <= _WIDEST_UNROLLED:
            with code.unrolled(axes, _WIDEST_UNROLLED) as taps:
                yield taps
            return
        runs, rest = divmod(last, _RUN_OF_TAPS)
        with code.loops(axes[:-1]) as outer:
            with code.loop(runs) as run:
                yield [outer | {axes[-1]: run * _RUN_OF_TAPS + n} for n in range(_RUN_OF_TAPS)]
            yield [outer | {axes[-1]: n} for n in range(last - rest, last)]

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        group = [self._window(task, number) for number in range(upper(self._group))]
        for position in code.sweep(self._vector.extent, self._lanes):
            points = [window | {self._vector: position} for window in group]
            totals = [code.identity(self._reduction, lanes_in(position)) for _ in points]
            windows = [
                [substitute(each, point) for each in self._reduction.operands] for point in points
            ]
            # Window by window, so that each input is finished with soon after it is loaded.
            for taps in self._rows_of_taps(code):
                for total, operands in zip(totals, windows, strict=True):
                    for tap in taps:
                        given = [code.value(substitute(each, tap)) for each in operands]
                        total.set(accumulate(self._reduction, total.get(), given))
            for total, point in zip(totals, points, strict=True):
                code.finish(self._destination, self._body, self._reduction, total.get(), point)
