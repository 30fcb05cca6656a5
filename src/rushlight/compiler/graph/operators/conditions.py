"""What operators require of their arguments.

A requirement that cannot hold refuses the program, one that must hold costs nothing, and any
other is checked while the method runs.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from rushlight.compiler.artifact import Problem
from rushlight.compiler.dtypes import BOOL, INT64
from rushlight.compiler.graph.expression import Check, Const, Expr, as_expr, cast, lookup
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Shape


class Refusal(Exception):
    """An operator cannot take these arguments. The lifter adds which operator, and where."""


class Site(Protocol):
    """The instruction being lifted."""

    origin: str
    result_count: int

    def guard(self, condition: Expr, problem: Problem, details: Shape = ()) -> None: ...

    def size(self, value: Expr, least: int, greatest: int) -> Index: ...

    def seed(self) -> Expr: ...

    def unify(self, left: Index, right: Index) -> None:
        """If one side is a size that nothing has fixed yet, lift again with it fixed."""


site: ContextVar[Site] = ContextVar("site")


def counted(count: Expr, greatest: int) -> Index:
    """A size that depends on data: the value of an int64 expression with no axes."""
    return site.get().size(count, 0, greatest)


def fresh_seed() -> Expr:
    """An int64 that differs each time the operator runs, to hash with an element's position."""
    return site.get().seed()


def require(condition: bool | Expr, need: str, *details: Index) -> None:
    """`need` says what is needed and what arrived, with `{}` for each of up to two details."""
    if isinstance(condition, Const):
        condition = bool(condition.value)
    if isinstance(condition, Expr):
        site.get().guard(condition, _problem(need), details)
    elif not condition:
        raise Refusal(need.format(*details) if details else need)


def require_equal(left: Index, right: Index, what: str) -> None:
    if left != right:
        site.get().unify(left, right)
        require(as_expr(left).eq(right), what + " must match, but are {} and {}", left, right)


def require_at_most(left: Index, right: Index, need: str) -> None:
    require(as_expr(left) <= right, need, left, right)


def require_same_shape(left: Sequence[Index], right: Sequence[Index], what: str) -> None:
    require_equal(len(left), len(right), f"the ranks of {what}")
    for dim, (a, b) in enumerate(zip(left, right, strict=True)):
        require_equal(a, b, f"the sizes of {what} on axis {dim}")


def checked(condition: Expr, failure: str) -> Expr:
    """The condition on an element's value; the method fails where it is false."""
    if isinstance(condition, Const) and condition.value:
        return condition
    return Check(BOOL, condition, _problem(failure))


def checked_index(value: Expr, extent: Index, wraps: bool = False) -> Index:
    """An index from data. With `wraps`, negative values count from the end."""
    require(value.dtype.kind in "iu", f"indices must be integers, not {value.dtype}")
    require(as_expr(extent) > 0, "an empty axis cannot be indexed")
    problem = _problem("index {} is out of range for an axis of size {}")
    return lookup(cast(value, INT64), extent, wraps, problem)


def dimension(dim: int, rank: int) -> int:
    """A dimension counted from either end. A scalar counts as having one."""
    span = max(rank, 1)
    require(-span <= dim < span, f"dimension {dim} does not exist in a tensor of rank {rank}")
    return dim % span


def dimensions(dims: Sequence[int] | int | None, rank: int) -> list[int]:
    """Distinct dimensions in order. None or an empty list means all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    found = sorted(dimension(dim, rank) for dim in listed)
    require(len(set(found)) == len(found), f"a dimension is repeated in {dims}")
    return found if rank else []


def _problem(text: str) -> Problem:
    return Problem(site.get().origin, tuple(text.split("{}")))
