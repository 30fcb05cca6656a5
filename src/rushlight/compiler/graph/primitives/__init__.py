"""The operations that formulas are made of.

A back end has a table of code for those that have no definition. The others are written once, in
terms of those, and every back end runs their definitions on its own values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload


@dataclass(frozen=True, eq=False)
class Primitive:
    name: str
    cost: int = 1
    """Roughly its instructions, which decides what is recomputed and what is threaded."""
    definition: Callable[..., Any] | None = None

    @overload
    def __call__[E: Element](self, first: E, /, *others: Any) -> E: ...
    @overload
    def __call__(self, *operands: Any) -> Any: ...
    def __call__(self, *operands: Any) -> Any:
        return next(each for each in operands if isinstance(each, Element)).apply(self, *operands)


def primitive(cost: int = 1) -> Callable[[Callable[..., Any]], Primitive]:
    """Makes a primitive of its definition. If it changes the type, formulas must `apply` it."""
    return lambda definition: Primitive(definition.__name__.lstrip("_"), cost, definition)


def _named(names: str) -> list[Primitive]:
    return [Primitive(name) for name in names.split()]


# Integers divide towards zero, and a remainder has the sign of its dividend, as in C.
add, sub, mul, div, rem, neg, absolute = _named("add sub mul div rem neg abs")
and_, or_, xor, invert, shift_left, shift_right = _named("and or xor invert shift_left shift_right")
COMPARISONS = lt, le, gt, ge, eq, ne = _named("lt le gt ge eq ne")
ROUNDINGS = floor, ceil, trunc, round_even, round_away = _named("floor ceil trunc rint round")
where, multiply_add, copysign, binary_exponent = _named("where multiply_add copysign exponent")
convert, bitcast = _named("convert bitcast")
"""The second operand is a type."""
libm = Primitive("libm", 200)
"""The function of the C library that the first operand names."""


def _operator[E: Element](operation: Primitive) -> Callable[[E, Any], E]:
    return lambda left, right: left.apply(operation, left, right)


def _reflected[E: Element](operation: Primitive) -> Callable[[E, Any], E]:
    return lambda right, left: right.apply(operation, left, right)


def _unary[E: Element](operation: Primitive) -> Callable[[E], E]:
    return lambda operand: operand.apply(operation, operand)


class Element:
    """What a primitive applies to: an expression, or a value in a back end's code.

    Both operands of an operator have one type, which a Python number takes from the other.
    """

    __slots__ = ()

    def apply(self, operation: Primitive, *operands: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _operator(add), _reflected(add)
    __sub__, __rsub__ = _operator(sub), _reflected(sub)
    __mul__, __rmul__ = _operator(mul), _reflected(mul)
    __truediv__, __rtruediv__ = _operator(div), _reflected(div)
    __lshift__, __rlshift__ = _operator(shift_left), _reflected(shift_left)
    __mod__, __rshift__ = _operator(rem), _operator(shift_right)
    __and__, __or__, __xor__ = _operator(and_), _operator(or_), _operator(xor)
    __lt__, __le__, __gt__, __ge__ = _operator(lt), _operator(le), _operator(gt), _operator(ge)
    eq, ne = _operator(eq), _operator(ne)
    __neg__, __invert__, __abs__ = _unary(neg), _unary(invert), _unary(absolute)

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth while compiling; use `where` or `when`")
