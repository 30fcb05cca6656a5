"""Orders and splits the axes of a loop nest, so that it walks memory in order."""

from collections.abc import Sequence

from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    Quotient,
    Symbol,
    fresh_axis,
    prod,
    stride_along,
    terms_of,
    upper,
)
from rushlight.compiler.graph.term import find, substitute


def rough_stride(offset: Index, axis: Axis) -> int:
    """Roughly how far an offset moves for one step of an axis."""
    steps = (
        abs(factor) * upper(prod(atom for atom in monomial if _is_size(atom)))
        for monomial, factor in terms_of(offset).items()
        if any(axis in atom.free for atom in monomial)
    )
    return max(steps if stride_along(offset, axis) else [min(steps, default=0)], default=0)


def _is_size(atom: Index) -> bool:
    return not isinstance(atom, int) and all(isinstance(each, Symbol) for each in atom.free)


def by_stride(axes: Sequence[Axis], offset: Index) -> list[Axis]:
    """The longest steps first. Axes that do not move the offset keep their places."""
    strides = {axis: rough_stride(offset, axis) for axis in axes}
    moving = iter(sorted(filter(strides.get, axes), key=lambda axis: -strides[axis]))
    return [next(moving) if strides[axis] else axis for axis in axes]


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
