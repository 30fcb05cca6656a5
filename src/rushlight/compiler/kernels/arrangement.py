"""Reshapes a loop nest so that it walks memory in order, in runs as long as possible."""

from collections.abc import Sequence

from rushlight.compiler.ir.expression import Expr, Position
from rushlight.compiler.ir.index import (
    Axis,
    Index,
    Quotient,
    Symbol,
    fresh_axis,
    product,
    stride_along,
    terms_of,
    upper,
)
from rushlight.compiler.ir.term import find, substitute
from rushlight.compiler.kernels.nest import Read


def pace(offset: Index, axis: Axis) -> int:
    """Roughly how far an offset moves for one step of an axis."""
    steps = (
        abs(factor) * upper(product(atom for atom in monomial if _is_size(atom)))
        for monomial, factor in terms_of(offset).items()
        if any(axis in atom.free for atom in monomial)
    )
    return max(steps if stride_along(offset, axis) else [min(steps, default=0)], default=0)


def _is_size(atom: Index) -> bool:
    return not isinstance(atom, int) and all(isinstance(each, Symbol) for each in atom.free)


def by_pace(axes: Sequence[Axis], offset: Index) -> list[Axis]:
    """The longest steps first. Axes that do not move the offset keep their places."""
    paces = {axis: pace(offset, axis) for axis in axes}
    moving = iter(sorted((axis for axis in axes if paces[axis]), key=lambda axis: -paces[axis]))
    return [next(moving) if paces[axis] else axis for axis in axes]


def split[E: Expr](axes: Sequence[Axis], terms: Sequence[E]) -> tuple[list[Axis], list[E]]:
    """Divide each axis that the terms divide, which turns their quotients into strides."""
    axes, terms = list(axes), list(terms)
    for quotient in find(Quotient, *terms):
        axis, divisor = quotient.args
        if axis in axes and _is_divisor(divisor, axis.extent):
            outer, inner = fresh_axis(axis.extent // divisor), fresh_axis(divisor)
            axes[axes.index(axis) : axes.index(axis) + 1] = [outer, inner]
            return split(
                axes, [substitute(term, {axis: outer * divisor + inner}) for term in terms]
            )
    return axes, terms


def _is_divisor(divisor: Index, extent: Index) -> bool:
    return divisor != extent and extent % divisor == 0


def merge[E: Expr](axes: Sequence[Axis], terms: Sequence[E]) -> tuple[list[Axis], list[E]]:
    """Join neighbouring axes that every index runs through without a gap."""
    indices = [part.args[-1] for part in find(Expr, *terms) if isinstance(part, Read | Position)]
    runs: list[list[Axis]] = []
    for axis in axes:
        if runs and all(_continues(index, runs[-1][-1], axis) for index in indices):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    merged, values = [], dict[Axis, Index]()
    for run in runs:
        merged.append(fresh_axis(product(a.extent for a in run)) if len(run) > 1 else run[0])
        if len(run) > 1:
            values |= dict.fromkeys(run[:-1], 0) | {run[-1]: merged[-1]}
    return merged, [substitute(term, values) for term in terms]


def _continues(index: Index, outer: Axis, inner: Axis) -> bool:
    step = stride_along(index, inner)
    return step is not None and stride_along(index, outer) == step * inner.extent


def is_contiguous(axis: Axis, *terms: Expr) -> bool:
    """Whether vectors along the axis are plain loads or broadcasts."""
    return not gathers(axis, *terms)


def gathers(axis: Axis, *terms: Expr) -> list[Read]:
    return [read for read in find(Read, *terms) if stride_along(read.offset, axis) not in (0, 1)]
