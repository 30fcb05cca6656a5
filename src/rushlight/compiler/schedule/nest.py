"""A tensor's definition in terms of addresses. Equal layers give equal nests, and share code."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rushlight.compiler.artifact import Problem
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import Check, Expr, Load, Lookup, Position
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    Symbol,
    fresh_axis,
    offset_of,
    size_of,
    stride_along,
    terms_of,
)
from rushlight.compiler.graph.method import Buffer, Formula, Tensor
from rushlight.compiler.graph.primitives import Primitive
from rushlight.compiler.graph.term import Term, find, free, rewrite, substitute


class Read(Expr):
    """`Read(dtype, operand, offset)`: an element of the kernel's operand with that number."""

    @property
    def operand(self) -> int:
        return self.args[1]

    @property
    def offset(self) -> Index:
        return self.args[2]

    def __repr__(self) -> str:
        return f"p{self.args[1]}[{self.offset}]"


@dataclass(frozen=True)
class Nest:
    axes: tuple[Axis, ...]
    destination: Read
    body: Expr
    contraction: Contraction | None
    combine: Primitive | None
    colliding: frozenset[Axis]
    """Axes along which two iterations may write one element, and so must keep their order."""


class Lowering:
    """Numbers the tensors and the problems that one kernel refers to."""

    def __init__(self) -> None:
        self.tensors: dict[Tensor, int] = {}
        self.problems: dict[Problem, int] = {}

    def addresses(self) -> list[int]:
        """For each operand, a slot of the context and a byte offset from the address in it."""
        words = []
        for tensor in self.tensors:
            assert tensor.place is not None
            buffer, start = tensor.place.buffer, _fixed_part(tensor.place.offset)
            words += [buffer.slot, buffer.offset + start * tensor.dtype.itemsize]
        return words

    def starts_in(self, buffer: Buffer) -> dict[int, int]:
        """The operands that lie in a buffer, each with its byte offset there."""
        return {
            number: _fixed_part(tensor.place.offset) * tensor.dtype.itemsize
            for tensor, number in self.tensors.items()
            if tensor.place and tensor.place.buffer is buffer
        }

    def read(self, tensor: Tensor, indices: tuple[Index, ...]) -> Read:
        assert tensor.place is not None
        start = tensor.place.offset - _fixed_part(tensor.place.offset)
        number = self.tensors.setdefault(tensor, len(self.tensors))
        return Read(tensor.dtype, number, start + offset_of(indices, tensor.place.strides))

    def lowered(self, term: Any) -> Any:
        return rewrite(term, self._lower_part)

    def _lower_part(self, part: Term) -> Term | None:
        if isinstance(part, Load):
            return self.read(part.tensor, part.indices)
        if isinstance(part, Lookup | Check) and isinstance(problem := part.args[-1], Problem):
            number = self.problems.setdefault(problem, len(self.problems) + 1)
            return type(part)(*part.args[:-1], number)
        return None

    def nest(
        self,
        tensor: Tensor,
        formula: Formula,
        combine: Primitive | None = None,
        may_collide: bool = False,
    ) -> Nest:
        destination = self.read(tensor, tuple(map(self.lowered, formula.index)))
        colliding = (a for a in formula.axes if may_collide and not _is_distinct(formula, a))
        body = self.lowered(formula.body)
        node = replace(formula, index=(), body=body) if isinstance(formula, Contraction) else None
        return Nest(formula.axes, destination, body, node, combine, frozenset(colliding))


def reads_at(destination: Read, body: Expr, point: dict[Axis, Index]) -> list[Read]:
    """The destination, and then whatever is read to compute it."""
    return [
        substitute(read, point) for read in (destination, *find(Read, destination.offset, body))
    ]


def _fixed_part(offset: Index) -> int:
    return terms_of(offset).get((), 0)


def _is_distinct(formula: Formula, axis: Axis) -> bool:
    """Whether some dimension of the result moves with this axis and no other."""
    return any(
        stride_along(index, axis) and all(isinstance(v, Symbol) for v in free(index) - {axis})
        for index in formula.index
    )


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
        merged.append(fresh_axis(size_of(run)) if len(run) > 1 else run[0])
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
