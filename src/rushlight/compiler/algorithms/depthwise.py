"""Depthwise convolution and pooling: neighbouring windows at once, which share their loads."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from rushlight.compiler.algorithms.integer.packing import Quantized
from rushlight.compiler.dtypes import FLOAT32, INT32, is_float
from rushlight.compiler.emit.kernels.evaluator import Evaluator, accumulate
from rushlight.compiler.emit.kernels.kernel import CpuKernel
from rushlight.compiler.emit.kernels.lanes import lanes_in
from rushlight.compiler.emit.kernels.loops import arranged
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import (
    DOT,
    SUM,
    Expr,
    Reduce,
    apply,
    cast,
    number,
    reduce_over,
    work,
)
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    ceil_divide,
    fresh_axis,
    lower,
    minimum,
    size_of,
    upper,
)
from rushlight.compiler.graph.method import Formula, Tensor
from rushlight.compiler.graph.passes.constants import tabulated
from rushlight.compiler.graph.quantization import WHOLE_TYPE, centre, centre_whole
from rushlight.compiler.graph.strides import split
from rushlight.compiler.graph.term import find, substitute
from rushlight.compiler.schedule.algorithm import Candidate
from rushlight.compiler.schedule.costs import cycles, weight_bytes
from rushlight.compiler.schedule.nest import Nest, Read, is_contiguous, reads_at
from rushlight.compiler.schedule.packing import packed
from rushlight.compiler.target import Target

_WIDEST_UNROLLED = 7
_RUN_OF_TAPS = 4
"""Of a longer window, the taps whose weights are held in registers together."""
_MOST_UNROLLED = 9
"""A whole window of these taps, where a loop's own instructions take as long as any others."""
_MOST_INTEGER_TAPS = (1 << 24) // (255 * 255)
"""Up to this, float32 holds every sum of bytes' products exactly."""


def candidates(tensor: Tensor, node: Contraction, target: Target) -> Iterator[Candidate]:
    """For any contraction with no columns. Its kernel is picked once the layout is known."""
    if node.is_attention or node.n is not None:
        return

    def pack(total: Callable[[], Expr]) -> Formula:
        return Formula(node.axes, node.index, node.epilogue(total()))

    if node.in_integers and upper(size_of(node.k)) <= _MOST_INTEGER_TAPS:
        operands = Quantized.of(node)
        if operands.group == 0:  # scaling each sum, and not each product, halves the work
            total = partial(_integer_sum, tensor, node, operands, target.lanes)
            yield Candidate(cycles(node, target, 0.5), weight_bytes(node), partial(pack, total))
    total = partial(_sum, tensor, node, *split(node.k, [node.left, node.right]))
    yield Candidate(cycles(node, target), weight_bytes(node), partial(pack, total))


def _sum(user: Tensor, node: Contraction, depth: list[Axis], operands: Sequence[Expr]) -> Expr:
    left, right = operands
    if node.m and node.batch and (channel := node.batch[-1]) is node.axes[-1]:
        # Vectors run along the channels, of the weights as of the input.
        right = packed(user, right, node.batch[:-1], channel, depth, channel.extent)
    return reduce_over(DOT, depth, left, right)


def _integer_sum(user: Tensor, node: Contraction, operands: Quantized, lanes: int) -> Expr:
    """No run of products shares a lane, so in vectors, floats are the quickest exact form."""
    depth, left, right, _ = operands
    weights = apply(centre, right.stored, right.zero, WHOLE_TYPE, dtype=FLOAT32)
    factor = weights if lanes > 1 else apply(centre_whole, right.stored, right.zero, dtype=INT32)
    total = cast(_sum(user, node, depth, [cast(left.stored, factor.dtype), factor]), FLOAT32)
    if number(left.zero) != 0:
        sums = tabulated(user, reduce_over(SUM, depth, weights), node.axes)
        total -= cast(left.zero, FLOAT32) * sums
    return total * (left.scale * right.scale)


class Window(CpuKernel):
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
        self._most_taps = _MOST_UNROLLED if target.machine.has_slow_loops else 0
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
            self.multiply_adds = size_of(nest.axes + self._reduction.axes)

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
        count = size_of(axes)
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
