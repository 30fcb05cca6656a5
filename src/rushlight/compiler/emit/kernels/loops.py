"""The general kernel: any formula, as a vectorised loop nest."""

from collections.abc import Sequence

from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import CpuKernel
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.graph.expression import Apply, Expr, Reduce, work
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    ceil_divide,
    fresh_axis,
    lower,
    minimum,
    prod,
    upper,
)
from rushlight.compiler.graph.strides import by_stride, split
from rushlight.compiler.graph.term import find, substitute
from rushlight.compiler.machine import Machine
from rushlight.compiler.schedule.nest import Nest, Read, gathers, is_contiguous, merge, reads_at
from rushlight.compiler.target import Target


def arranged(nest: Nest) -> tuple[list[Axis], Read, Expr]:
    """The nest with its loops in the order of memory: of what it reduces, or else of its result."""
    axes, terms = list(nest.axes), [nest.destination, nest.body]
    if not nest.colliding:
        axes, terms = split(axes, terms)
        reduced = find(Read, *find(Reduce, terms[1], stop=Reduce))
        busiest = next((read for read in reduced if read.free.issuperset(axes)), terms[0])
        axes, terms = merge(by_stride(axes, busiest.args[2]), terms)
    assert isinstance(terms[0], Read)
    return axes, terms[0], terms[1]


class Loops(CpuKernel):
    def __init__(self, nest: Nest, target: Target) -> None:
        axes, self._destination, self._body = arranged(nest)
        self._combine = nest.combine
        reductions = find(Reduce, self._body, stop=Reduce)
        self._vector = axes[-1] if axes and axes[-1] not in nest.colliding else None
        self._lanes = self._width(reductions, target)
        # A reduction leaves the loops that do not change it, if those are the inner ones.
        self._axes = sorted(axes, key=lambda axis: sum(axis not in r.free for r in reductions))
        independent = sum(all(axis in r.free for r in reductions) for axis in axes)
        self._divide(0 if nest.colliding else independent, target.machine)
        self.writes_once = self._destination.free.issuperset(axes)
        self.name = "reduce" if reductions else "scatter" if nest.colliding else "map"
        self.work = work(self._destination, self._body) // (
            target.lanes if reductions else self._lanes
        )

    def _width(self, reductions: Sequence[Reduce], target: Target) -> int:
        axis = self._vector
        if axis is None:
            return 1
        changing = [each for each in reductions if axis in each.free]
        if not is_contiguous(axis, *changing):
            return 1  # each reduction is vectorised along its own axis
        # Moving lanes one by one pays only if there is arithmetic to share.
        scattered = gathers(axis, self._destination, self._body)
        if len(scattered) * 2 > len(find(Apply, self._body)):
            return 1
        widen = (
            changing
            and not scattered
            and lower(axis.extent) >= target.machine.latency * target.lanes
        )
        return target.lanes * (target.machine.latency if widen else 1)

    def _divide(self, independent: int, machine: Machine) -> None:
        """Take the leading axes as tasks, and segments of the vector axis if they are few."""
        extents = [axis.extent for axis in self._axes]
        enough, least = machine.loop_tasks, machine.task_elements
        self._leading, self._segment = 0, 0
        self.tasks = []
        while self._leading < independent and lower(self.task_count) < enough:
            axis, inner = self._axes[self._leading], upper(prod(extents[self._leading + 1 :]))
            if axis is self._vector:
                shortest = 1 if find(Reduce, self._body) else least // self._lanes
                share = upper(axis.extent) // (self._lanes * enough * 4)
                self._segment = max(shortest, min(share, 64))
                self.tasks.append(ceil_divide(axis.extent, self._segment * self._lanes))
                return
            if self.tasks and inner < least // 8 and not find(Reduce, self._body):
                return
            self.tasks.append(axis.extent)
            self._leading += 1

    def touched(self, task: Sequence[Index]) -> list[Read]:
        point = dict(zip(self._axes[: self._leading], task, strict=False))
        if self._segment:
            axis, length = self._axes[self._leading], self._segment * self._lanes
            point[axis] = minimum(task[-1] * length + fresh_axis(length), axis.extent - 1)
        return reads_at(self._destination, self._body, point)

    def emit(self, code: Evaluator, task: list[Index], scratch: Pointer) -> None:
        point = dict(zip(self._axes[: self._leading], task, strict=False))
        part = (task[-1] * self._segment, (task[-1] + 1) * self._segment) if self._segment else ()
        self._nest(code, self._axes[self._leading :], point, part)

    def _nest(
        self, code: Evaluator, axes: list[Axis], point: dict[Axis, Index], part: Sequence[Index]
    ) -> None:
        if not axes:
            destination = substitute(self._destination, point)
            value = code.value(substitute(self._body, point))
            if self._combine is not None:
                value = self._combine(code.load(destination), value)
            code.store(destination, value)
        elif axes[0] is self._vector:
            start, stop = part or (0, None)
            for position in code.sweep(axes[0].extent, self._lanes, start, stop):
                self._nest(code, axes[1:], point | {axes[0]: position}, ())
        else:
            with code.loop(axes[0].extent) as position:
                self._nest(code, axes[1:], point | {axes[0]: position}, ())
