"""Expressions: the value of one element of a tensor, in terms of its indices."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from rushlight.compiler.dtypes import (
    BOOL,
    FLOAT32,
    INT64,
    DType,
    converted,
    extremes,
    is_half,
    working_type,
)
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.index import (
    Atom,
    Axis,
    Index,
    Symbolic,
    at_most,
    fresh_axis,
    lower,
    prod,
    total,
    upper,
)
from rushlight.compiler.graph.primitives import Element, Primitive, maths
from rushlight.compiler.graph.term import Term, free, substitute, walk

if TYPE_CHECKING:
    from rushlight.compiler.graph.method import Tensor

type Operand = Expr | float | Symbolic
_NUMBERS: tuple[Any, ...] = (int, float, complex, Symbolic)


class Expr(Term, Element):
    """Its first argument is its type."""

    @property
    def dtype(self) -> DType:
        return self.args[0]

    def apply(self, operation: Primitive, *operands: Any) -> Expr:
        return where(*operands) if operation is primitives.where else apply(operation, *operands)


class Const(Expr):
    """`Const(dtype, bytes)`. As bytes, NaN equals itself and -0.0 differs from 0.0."""

    @cached_property
    def value(self) -> float:
        return np.frombuffer(self.args[1], self.dtype).item()

    def __repr__(self) -> str:
        return repr(self.value)


class Position(Expr):
    """`Position(INT64, index)`: an index, used as a value."""

    def rebuild(self, *args: Any) -> Expr:
        return as_expr(args[1])

    def __repr__(self) -> str:
        return f"({self.args[1]})"


class Load(Expr):
    """`Load(dtype, tensor, *indices)`. The indices always lie within the tensor."""

    @property
    def tensor(self) -> Tensor:
        return self.args[1]

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.args[2:]

    def __repr__(self) -> str:
        return f"{self.tensor.name}{list(self.indices)}"


class Apply(Expr):
    """`Apply(dtype, primitive, *arguments)`."""

    @property
    def primitive(self) -> Primitive:
        return self.args[1]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.args[2:]

    def rebuild(self, *args: Any) -> Expr:
        return _simplified(*args)

    def __repr__(self) -> str:
        return f"{self.primitive.name}({', '.join(map(str, self.arguments))})"


class Check(Expr):
    """`Check(BOOL, condition, problem)`: the condition, and the method fails where it is false."""


class Lookup(Atom):
    """`Lookup(value, extent, wraps, problem)`: an index read from data.

    Out of range, it makes the method fail and stands for 0 meanwhile. If it `wraps`, negative
    values count from the end.
    """

    def rebuild(self, *args: Any) -> Index:
        return lookup(*args)

    def limits(self) -> tuple[Index, Index]:
        return 0, self.args[1] - 1

    def __repr__(self) -> str:
        return f"index({self.args[0]})"


@dataclass(frozen=True, eq=False)
class Reducer:
    name: str
    identity: Callable[[DType], float]
    combine: Primitive


SUM = Reducer("sum", lambda dtype: 0, primitives.add)
PROD = Reducer("prod", lambda dtype: 1, primitives.mul)
GREATEST = Reducer("greatest", lambda dtype: extremes(dtype)[0], maths.maximum)
LEAST = Reducer("least", lambda dtype: extremes(dtype)[1], maths.minimum)
GREATEST_NUMBER = Reducer("greatest_number", GREATEST.identity, maths.at_least)
"""Skips NaN, and is quicker for it."""
DOT = Reducer("dot", SUM.identity, primitives.add)
"""Sums its first operand times its second. An algorithm may add others, for its kernel."""
ATTEND = Reducer("attend", SUM.identity, primitives.add)
"""Sums its second operand, weighted by the softmax of its first."""
ATTEND_OR_ZERO = Reducer("attend_or_zero", SUM.identity, primitives.add)
"""Likewise, but gives 0 and not NaN where every score is minus infinity."""
CONTRACTIONS = DOT, ATTEND, ATTEND_OR_ZERO


class Reduce(Expr):
    """`Reduce(dtype, reducer, axes, *operands)`."""

    @property
    def reducer(self) -> Reducer:
        return self.args[1]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.args[2]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.args[3:]

    def _free(self) -> frozenset[Term]:
        sizes = (free(axis.extent) for axis in self.axes)
        return super()._free().difference(self.axes).union(*sizes)

    def substituted(self, values: Mapping[Any, Any], visit: Callable[[Any], Any]) -> Expr:
        involved = set(values).union(*map(free, values.values()))
        if involved.isdisjoint(self.axes):
            return self.map(visit)

        def renamed(*axes: Index) -> list[Expr]:
            both = {**values, **dict(zip(self.axes, axes, strict=True))}
            return [substitute(operand, both) for operand in self.operands]

        result = reduce(self.reducer, [axis.extent for axis in self.axes], renamed)
        return Reduce(self.dtype, *result.args[1:])

    def __repr__(self) -> str:
        ranges = ", ".join(f"{axis} < {axis.extent}" for axis in self.axes)
        return f"{self.reducer.name}[{ranges}]({', '.join(map(str, self.operands))})"


def constant(number: float, dtype: DType) -> Const:
    return Const(dtype, converted(number, dtype).tobytes())


def as_expr(operand: Operand, dtype: DType = INT64) -> Expr:
    if isinstance(operand, Symbolic):
        operand = Position(INT64, operand)
    return cast(operand, dtype) if isinstance(operand, Expr) else constant(operand, dtype)


def as_index(expr: Expr) -> Index | None:
    """The index that an expression equals, if it is one."""
    if isinstance(expr, Position):
        return expr.args[1]
    return int(expr.value) if isinstance(expr, Const) and expr.dtype == INT64 else None


def _unified(operands: Sequence[Any]) -> list[Any]:
    """Numbers and indices take the type of the first expression; anything else passes as it is."""
    dtype = next((each.dtype for each in operands if isinstance(each, Expr)), INT64)
    return [as_expr(each, dtype) if isinstance(each, _NUMBERS) else each for each in operands]


def apply(primitive: Primitive, *operands: Any, dtype: DType | None = None) -> Expr:
    """The result has the type of the first expression, unless it is a test or a type is given."""
    arguments = _unified(operands)
    if primitive in primitives.COMPARISONS:
        dtype = BOOL
    elif dtype is None:
        named = (each for each in arguments if isinstance(each, DType))
        dtype = next(named, next(each.dtype for each in arguments if isinstance(each, Expr)))
    return _simplified(dtype, primitive, *arguments)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated, so each must be safe to read."""
    a, b = _unified((if_true, if_false))
    return _simplified(a.dtype, primitives.where, condition, a, b)


def cast(expr: Expr, dtype: DType) -> Expr:
    return _simplified(dtype, primitives.convert, expr, dtype)


def rounded(expr: Expr, dtype: DType) -> Expr:
    """The value as `dtype` would store it, ready for more arithmetic."""
    return cast(cast(expr, dtype), working_type(dtype))


def _simplified(dtype: DType, primitive: Primitive, *arguments: Any) -> Expr:
    first = arguments[0]
    if primitive is primitives.convert:
        if first.dtype == dtype:
            return first
        if isinstance(first, Const):
            return constant(first.value, dtype)
        widened = (
            isinstance(first, Apply) and first.primitive is primitive and first.dtype == FLOAT32
        )
        if widened and is_half(dtype) and first.arguments[0].dtype == dtype:
            return first.arguments[0]
    elif primitive is primitives.where and isinstance(first, Const):
        return arguments[1] if first.value else arguments[2]
    elif primitive is primitives.mul and isinstance(arguments[1], Const) and dtype == FLOAT32:
        if arguments[1].value == 1:
            return first
    elif primitive is primitives.and_ and dtype == BOOL:
        for one, other in (arguments, arguments[::-1]):
            if isinstance(one, Const):
                return other if one.value else one
    elif primitive in _INDEX_RULES:
        left, right = map(as_index, arguments)
        if left is not None and right is not None:
            known = _INDEX_RULES[primitive](left, right)
            if known is not None:
                return as_expr(known, dtype)
    return Apply(dtype, primitive, *arguments)


def _decide_at_most(left: Index, right: Index) -> bool | None:
    return True if at_most(left, right) else False if at_most(right + 1, left) else None


def _decide_equal(left: Index, right: Index) -> bool | None:
    apart = at_most(left + 1, right) or at_most(right + 1, left)
    return True if left == right else False if apart else None


def _unless_it_wraps(index: Index) -> Index | None:
    least, greatest = extremes(INT64)
    return index if least <= lower(index) and upper(index) <= greatest else None


# Arithmetic on indices stays symbolic, so that masks and aranges cost no memory.
_INDEX_RULES: dict[Primitive, Callable[[Index, Index], Index | None]] = {
    primitives.add: lambda a, b: _unless_it_wraps(a + b),
    primitives.sub: lambda a, b: _unless_it_wraps(a - b),
    primitives.mul: lambda a, b: _unless_it_wraps(a * b),
    primitives.le: _decide_at_most,
    primitives.lt: lambda a, b: _decide_at_most(a + 1, b),
    primitives.ge: lambda a, b: _decide_at_most(b, a),
    primitives.gt: lambda a, b: _decide_at_most(b + 1, a),
    primitives.eq: _decide_equal,
    primitives.ne: lambda a, b: None if (same := _decide_equal(a, b)) is None else not same,
}


def lookup(value: Expr, extent: Index, wraps: bool, problem: object) -> Index:
    known = as_index(value)
    if known is not None and lower(known) >= 0 and at_most(known, extent - 1):
        return known
    return Lookup(value, extent, wraps, problem)


def reduce(
    reducer: Reducer, extents: Sequence[Index], element: Callable[..., Expr | Sequence[Expr]]
) -> Expr:
    """Combine `element(*indices)` over every index within `extents`."""
    indices = [0 if extent == 1 else fresh_axis(extent) for extent in extents]
    made = element(*indices)
    operands = [made] if isinstance(made, Expr) else list(made)
    axes = [index for index in indices if isinstance(index, Axis)]
    dtype = operands[0].dtype
    if 0 in extents:
        return constant(reducer.identity(dtype), dtype)
    if not axes:
        return operands[0] * operands[1] if reducer is DOT else operands[0]
    # The axes take the first names that are free, so that equal reductions are one term.
    taken = {each.args[0] for operand in operands for each in operand.free}
    names = (f"r{n}" for n in range(len(taken) + len(axes)) if f"r{n}" not in taken)
    named = {axis: Axis(next(names), axis.extent) for axis in axes}
    renamed = (substitute(operand, named) for operand in operands)
    return Reduce(dtype, reducer, tuple(named.values()), *renamed)


def reduce_over(
    reducer: Reducer, axes: Sequence[Axis], *operands: Expr, dtype: DType | None = None
) -> Expr:
    """As `reduce`, for operands that are already written in terms of some axes."""

    def element(*indices: Index) -> list[Expr]:
        return [substitute(each, dict(zip(axes, indices, strict=True))) for each in operands]

    result = reduce(reducer, [axis.extent for axis in axes], element)
    return result if dtype is None else Reduce(dtype, *result.args[1:])


def arguments_of(primitive: Primitive, expr: object) -> tuple[Any, ...]:
    """The arguments, if `expr` applies that primitive; otherwise none."""
    return expr.arguments if isinstance(expr, Apply) and expr.primitive is primitive else ()


def number(expr: Expr) -> float | None:
    return expr.value if isinstance(expr, Const) else None


def cost(part: Term) -> int:
    """Roughly how many instructions one part takes, without its operands."""
    if isinstance(part, Apply):
        return part.primitive.cost
    return int(isinstance(part, Expr) and not isinstance(part, Const))


def work(*roots: Term) -> Index:
    """Instructions over all iterations, when each part runs only in the loops that change it."""
    by_loops: Counter[frozenset[Term]] = Counter()
    for part in walk(*roots):
        by_loops[part.free] += cost(part)
        if isinstance(part, Reduce):
            by_loops[part.free.union(part.axes)] += 1
    return total(
        prod(each.extent for each in variables if isinstance(each, Axis)) * count
        for variables, count in by_loops.items()
    )
