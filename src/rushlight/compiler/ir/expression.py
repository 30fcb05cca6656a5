"""Expressions: the value of one element of a tensor, in terms of its indices."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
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
from rushlight.compiler.ir.index import (
    Atom,
    Axis,
    Index,
    Symbolic,
    at_most,
    fresh_axis,
    lower,
    product,
    total,
    upper,
)
from rushlight.compiler.ir.term import Term, free, substitute, walk
from rushlight.compiler.language import halves, values
from rushlight.compiler.language.values import Value

if TYPE_CHECKING:
    from rushlight.compiler.ir.graph import Tensor

type Operand = Expr | float | Symbolic
_NUMBERS: tuple[Any, ...] = (int, float, complex, Symbolic)


def _binary(function: Callable[..., Value], dtype: DType | None = None) -> Callable[..., Expr]:
    return lambda left, right: apply(function, left, right, dtype=dtype)


def _reflected(function: Callable[..., Value]) -> Callable[..., Expr]:
    return lambda right, left: apply(function, left, right)


class Expr(Term):
    """Its first argument is its type. Operators mean what they do in the kernel language."""

    @property
    def dtype(self) -> DType:
        return self.args[0]

    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __and__, __or__, __xor__ = _binary(operator.and_), _binary(operator.or_), _binary(operator.xor)
    __lt__, __le__ = _binary(operator.lt, BOOL), _binary(operator.le, BOOL)
    __gt__, __ge__ = _binary(operator.gt, BOOL), _binary(operator.ge, BOOL)
    eq, ne = _binary(Value.eq, BOOL), _binary(Value.ne, BOOL)

    def __neg__(self) -> Expr:
        return apply(operator.neg, self)

    def __invert__(self) -> Expr:
        return apply(operator.invert, self)

    def __abs__(self) -> Expr:
        return apply(operator.abs, self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth while compiling; use `where`")


class Const(Expr):
    """`Const(dtype, bytes)`. As bytes, NaN equals itself and -0.0 differs from 0.0."""

    @property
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
    """`Apply(dtype, function, *arguments)`, where the function is in the kernel language."""

    @property
    def function(self) -> Callable[..., Value]:
        return self.args[1]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.args[2:]

    def rebuild(self, *args: Any) -> Expr:
        return _simplified(*args)

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(str, self.arguments))})"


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
    combine: Callable[[Value, Value], Value]


SUM = Reducer("sum", lambda dtype: 0, operator.add)
PRODUCT = Reducer("product", lambda dtype: 1, operator.mul)
GREATEST = Reducer("greatest", lambda dtype: extremes(dtype)[0], values.maximum)
LEAST = Reducer("least", lambda dtype: extremes(dtype)[1], values.minimum)
GREATEST_NUMBER = Reducer("greatest_number", GREATEST.identity, values.at_least)
"""Skips NaN, and is quicker for it."""
DOT = Reducer("dot", SUM.identity, operator.add)
"""Sums the product of two operands. Any third holds more that its kernel needs."""
INTEGER_DOT = Reducer("integer_dot", SUM.identity, operator.add)
"""Likewise, for bytes that are packed for a tile. Where the depth falls into groups, each group's
sum is scaled by a third operand, and starts from a fourth."""
ATTEND = Reducer("attend", SUM.identity, operator.add)
"""Sums its second operand, weighted by the softmax of its first."""
ATTEND_OR_ZERO = Reducer("attend_or_zero", SUM.identity, operator.add)
"""Likewise, but gives 0 and not NaN where every score is minus infinity."""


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


def apply(function: Callable[..., Value], *operands: Any, dtype: DType | None = None) -> Expr:
    """Call a function of the kernel language. By default it gives its operands' type."""
    arguments = _unified(operands)
    if dtype is None:
        dtype = next(each.dtype for each in arguments if isinstance(each, Expr))
    return _simplified(dtype, function, *arguments)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Both sides are evaluated, so each must be safe to read."""
    a, b = _unified((if_true, if_false))
    return _simplified(a.dtype, values.where, condition, a, b)


def cast(expr: Expr, dtype: DType) -> Expr:
    return _simplified(dtype, halves.convert, expr, dtype)


def rounded(expr: Expr, dtype: DType) -> Expr:
    """The value as `dtype` would store it, ready for more arithmetic."""
    return cast(cast(expr, dtype), working_type(dtype))


def _simplified(dtype: DType, function: Callable[..., Value], *arguments: Any) -> Expr:
    first = arguments[0]
    if function is halves.convert:
        if first.dtype == dtype:
            return first
        if isinstance(first, Const):
            return constant(first.value, dtype)
        widened = isinstance(first, Apply) and first.function is function and first.dtype == FLOAT32
        if widened and is_half(dtype) and first.arguments[0].dtype == dtype:
            return first.arguments[0]
    elif function is values.where and isinstance(first, Const):
        return arguments[1] if first.value else arguments[2]
    elif function is operator.mul and isinstance(arguments[1], Const) and dtype == FLOAT32:
        if arguments[1].value == 1:
            return first
    elif function is operator.and_ and dtype == BOOL:
        for one, other in (arguments, arguments[::-1]):
            if isinstance(one, Const):
                return other if one.value else one
    elif function in _INDEX_RULES:
        left, right = map(as_index, arguments)
        if left is not None and right is not None:
            known = _INDEX_RULES[function](left, right)
            if known is not None:
                return as_expr(known, dtype)
    return Apply(dtype, function, *arguments)


def _decide_at_most(left: Index, right: Index) -> bool | None:
    return True if at_most(left, right) else False if at_most(right + 1, left) else None


def _decide_equal(left: Index, right: Index) -> bool | None:
    apart = at_most(left + 1, right) or at_most(right + 1, left)
    return True if left == right else False if apart else None


def _unless_it_wraps(index: Index) -> Index | None:
    least, greatest = extremes(INT64)
    return index if least <= lower(index) and upper(index) <= greatest else None


# Arithmetic on indices stays symbolic, so that masks and aranges cost no memory.
_INDEX_RULES: dict[Callable[..., Any], Callable[[Index, Index], Index | None]] = {
    operator.add: lambda a, b: _unless_it_wraps(a + b),
    operator.sub: lambda a, b: _unless_it_wraps(a - b),
    operator.mul: lambda a, b: _unless_it_wraps(a * b),
    operator.le: _decide_at_most,
    operator.lt: lambda a, b: _decide_at_most(a + 1, b),
    operator.ge: lambda a, b: _decide_at_most(b, a),
    operator.gt: lambda a, b: _decide_at_most(b + 1, a),
    Value.eq: _decide_equal,
    Value.ne: lambda a, b: None if (same := _decide_equal(a, b)) is None else not same,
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


def cost(part: Term) -> int:
    """Roughly how many instructions one part takes, without its operands."""
    if isinstance(part, Apply):
        return getattr(part.function, "cost", 1)
    return int(isinstance(part, Expr) and not isinstance(part, Const))


def work(*roots: Term) -> Index:
    """Instructions over all iterations, when each part runs only in the loops that change it."""
    by_loops: Counter[frozenset[Term]] = Counter()
    for part in walk(*roots):
        by_loops[part.free] += cost(part)
        if isinstance(part, Reduce):
            by_loops[part.free.union(part.axes)] += 1
    return total(
        product(each.extent for each in variables if isinstance(each, Axis)) * count
        for variables, count in by_loops.items()
    )
