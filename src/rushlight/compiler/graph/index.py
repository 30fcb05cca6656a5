"""Symbolic integers, for sizes and addresses.

An index is an int, or a polynomial over atoms whose ranges are known. A remainder is written
`a - b * (a // b)`, so splitting an axis and joining it again cancels by plain arithmetic.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from rushlight.compiler.graph.effort import or_else
from rushlight.compiler.graph.term import Term, Variable, free, walk

type Index = int | Symbolic
type Monomial = tuple[Atom, ...]
type Terms = dict[Monomial, int]

# A model's layers repeat the same arithmetic, on terms that are interned and so cheap to look up.

_memories: list[Any] = []


def remembered[T](function: Callable[..., T]) -> Callable[..., T]:
    _memories.append(lru_cache(maxsize=8192, typed=True)(function))
    return _memories[-1]


def forget_results() -> None:
    """A remembered index may read a tensor, and so keep a whole graph alive."""
    for memory in _memories:
        memory.cache_clear()


class Symbolic(Term):
    terms: Terms

    def __add__(self, other: Index) -> Index:
        return _add(self, other) if isinstance(other, int | Symbolic) else NotImplemented

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other) if isinstance(other, int | Symbolic) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _floor_divide(other, self)

    def __mod__(self, other: Index) -> Index:
        return self - other * (self // other)

    def __rmod__(self, other: Index) -> Index:
        return other - self * (other // self)

    @cached_property
    def upper(self) -> int:
        return _upper_bound(self)

    @cached_property
    def lower(self) -> int:
        return -upper(-self)


class Atom(Symbolic):
    @property
    def terms(self) -> Terms:  # type: ignore[override]
        return {(self,): 1}

    def limits(self) -> tuple[Index, Index]:
        """The least and the greatest value, in terms of older atoms."""
        raise NotImplementedError


class Symbol(Atom, Variable):
    """`Symbol(slot, least, greatest)`: an integer that a running method keeps in its context.

    Its limits may be in terms of older symbols.
    """

    @property
    def slot(self) -> int:
        return self.args[0]

    def limits(self) -> tuple[Index, Index]:
        return self.args[1], self.args[2]

    def __repr__(self) -> str:
        return f"s{self.slot}"


class Axis(Atom, Variable):
    """`Axis(name, extent)`: a loop variable, from 0 to `extent - 1`."""

    @property
    def extent(self) -> Index:
        return self.args[1]

    def limits(self) -> tuple[Index, Index]:
        return 0, self.extent - 1

    def __repr__(self) -> str:
        name = self.args[0]
        return name if isinstance(name, str) else f"t{self.serial}"


class Quotient(Atom):
    """`Quotient(dividend, divisor)`, rounded down. The divisor is positive."""

    def rebuild(self, *args: Any) -> Index:
        return args[0] // args[1]

    def limits(self) -> tuple[Index, Index]:
        dividend, divisor = self.args
        if isinstance(dividend, Axis):
            return 0, (dividend.extent - 1) // divisor
        divisors = max(lower(divisor), 1), max(upper(divisor), 1)
        corners = [n // d for n in (lower(dividend), upper(dividend)) for d in divisors]
        return min(corners), max(corners)

    def __repr__(self) -> str:
        return f"({self.args[0]})//({self.args[1]})"


class Minimum(Atom):
    def rebuild(self, *args: Any) -> Index:
        return minimum(*args)

    def limits(self) -> tuple[Index, Index]:
        return min(map(lower, self.args)), min(map(upper, self.args))

    def __repr__(self) -> str:
        return f"min{self.args}"


class Polynomial(Symbolic):
    """Its arguments are (monomial, coefficient) pairs, in a canonical order."""

    @cached_property
    def terms(self) -> Terms:  # type: ignore[override]
        return dict(self.args)

    def _children(self) -> tuple[Term, ...]:
        return tuple({atom: None for monomial, _ in self.args for atom in monomial})

    def map(self, change: Callable[[Any], Any]) -> Index:
        changed = {atom: change(atom) for atom in self.children}
        if all(new is old for old, new in changed.items()):
            return self
        return total(
            prod([coefficient, *(changed[atom] for atom in monomial)])
            for monomial, coefficient in self.args
        )

    def __repr__(self) -> str:
        return " + ".join(
            "*".join(map(str, monomial if factor == 1 and monomial else (factor, *monomial)))
            for monomial, factor in reversed(self.args)
        )


def _serial(term: Term) -> int:
    return term.serial


def _monomial_order(term: tuple[Monomial, int]) -> list[int]:
    return [len(term[0]), *(atom.serial for atom in reversed(term[0]))]


def terms_of(index: Index) -> Terms:
    return {(): index} if isinstance(index, int) else index.terms


def from_terms(terms: Terms) -> Index:
    kept = [term for term in terms.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        monomial, coefficient = kept[0]
        if not monomial:
            return coefficient
        if len(monomial) == 1 and coefficient == 1:
            return monomial[0]
    return Polynomial(*sorted(kept, key=_monomial_order))


def total(indices: Iterable[Index]) -> Index:
    result: Terms = {}
    for index in indices:
        for monomial, coefficient in terms_of(index).items():
            result[monomial] = result.get(monomial, 0) + coefficient
    return from_terms(result)


@remembered
def _add(left: Index, right: Index) -> Index:
    return total((left, right))


@remembered
def _multiply(first: Index, second: Index) -> Index:
    result: Terms = {}
    for right, factor in terms_of(second).items():
        for left, coefficient in terms_of(first).items():
            monomial = tuple(sorted(left + right, key=_serial)) if right else left
            result[monomial] = result.get(monomial, 0) + coefficient * factor
    return from_terms(result)


def prod(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = index if result == 1 else result * index
    return result


def size_of(axes: Iterable[Axis]) -> Index:
    return prod(axis.extent for axis in axes)


def is_intricate(term: object) -> bool:
    """Whether more algebra on it could take exponential time, or recurse too deeply."""
    parts = nested = 0
    for part in walk(term):
        parts += sum(map(len, part.terms)) if isinstance(part, Polynomial) else 1
        nested += isinstance(part, Quotient | Minimum)
    return parts > 256 or nested > 16


def fresh_axis(extent: Index) -> Axis:
    return Axis(object(), extent)


def upper(index: Index) -> int:
    """A number that the index never exceeds."""
    return index if isinstance(index, int) else index.upper


def lower(index: Index) -> int:
    return index if isinstance(index, int) else index.lower


@remembered
def at_most(left: Index, right: Index) -> bool:
    """Whether `left <= right` is certain."""
    return upper(left - right) <= 0


def minimum(left: Index, right: Index) -> Index:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else Minimum(left, right)


def maximum(left: Index, right: Index) -> Index:
    return -minimum(-left, -right)


def clamp(index: Index, least: Index, greatest: Index) -> Index:
    return minimum(maximum(index, least), greatest)


def ceil_divide(dividend: Index, divisor: Index) -> Index:
    return (dividend + divisor - 1) // divisor


def _factor_out(index: Index, atom: Atom) -> tuple[Index, Index]:
    """`factor` and `rest` such that `index == factor * atom + rest`."""
    factor: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in terms_of(index).items():
        if atom in monomial:
            position = monomial.index(atom)
            factor[monomial[:position] + monomial[position + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    return from_terms(factor), from_terms(rest)


def stride_along(index: Index, axis: Axis) -> Index | None:
    """How far `index` moves for each step of `axis`, or None if the steps are uneven."""
    if axis not in free(index):
        return 0
    factor, rest = _factor_out(index, axis)
    return None if axis in free(factor) or axis in free(rest) else factor


def _loose_upper_bound(index: Symbolic) -> int:
    """As if the atoms were independent."""
    bound = 0
    for monomial, coefficient in index.terms.items():
        ends = [coefficient]
        for atom in monomial:
            least, greatest = atom.limits()
            corners = [end * side for end in ends for side in (lower(least), upper(greatest))]
            ends = [min(corners), max(corners)]
        bound += max(ends)
    return bound


@or_else(_loose_upper_bound)
def _upper_bound(index: Symbolic) -> int:
    """Eliminate the youngest atom, which no other atom contains, and bound what is left."""
    atom = max((atom for monomial in index.terms for atom in monomial), key=_serial)
    factor, rest = _factor_out(index, atom)
    least, greatest = atom.limits()
    rising, falling = lower(factor) >= 0, upper(factor) <= 0
    if not rising and not falling:
        return max(upper(factor * least + rest), upper(factor * greatest + rest))
    if isinstance(atom, Minimum):
        either = [upper(factor * operand + rest) for operand in atom.args]
        return min(either) if rising else max(either)
    bound = upper(factor * (greatest if rising else least) + rest)
    if isinstance(atom, Quotient) and rest != 0:
        # The rest may cancel against the dividend, as in a remainder.
        dividend, divisor = atom.args
        multiple = dividend if rising else dividend - divisor + 1
        times, left_over = _long_divide(factor, divisor)
        if left_over == 0:
            bound = min(bound, upper(times * multiple + rest))
        elif isinstance(divisor, int):
            bound = min(bound, upper(factor * multiple + rest * divisor) // divisor)
    return bound


def _long_divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """`whole` and `rest` with `dividend == whole * divisor + rest`, by the divisor's top term."""
    leading, leading_coefficient = max(terms_of(divisor).items(), key=_monomial_order)
    whole: Terms = {}
    for monomial, coefficient in terms_of(dividend).items():
        if all(monomial.count(atom) >= leading.count(atom) for atom in leading):
            remaining = list(monomial)
            for atom in leading:
                remaining.remove(atom)
            if coefficient % leading_coefficient == 0 or not monomial:
                whole[tuple(remaining)] = coefficient // leading_coefficient
    if len(terms_of(divisor)) > 1 and whole:
        # Subtracting a multiple changes the lower terms, so they wait for the next round.
        top = from_terms(dict([max(whole.items(), key=_monomial_order)]))
        others, rest = _long_divide(dividend - top * divisor, divisor)
        return top + others, rest
    result = from_terms(whole)
    return result, dividend - result * divisor


@remembered
def _floor_divide(dividend: Index, divisor: Index) -> Index:
    if isinstance(divisor, int) and (isinstance(dividend, int) or divisor == 0):
        return upper(dividend) // divisor
    if upper(divisor) < 0:
        return -dividend // -divisor
    whole, rest = _long_divide(dividend, divisor)
    if rest == 0 or (lower(rest) >= 0 and at_most(rest, divisor - 1)):
        return whole
    if upper(rest) < 0 and at_most(-divisor, rest):
        return whole - 1
    constant = terms_of(rest).get((), 0)
    if isinstance(inner := rest - constant, Quotient):
        return whole + (inner.args[0] + constant * inner.args[1]) // (inner.args[1] * divisor)
    # (g * a + b) // (g * d) is a // d when b is below g.
    content = math.gcd(*terms_of(divisor).values())
    shared = {math.gcd(content, factor) for factor in terms_of(rest).values()}
    for common in sorted(shared - {1}, reverse=True):
        coarse, fine = _long_divide(rest, common)
        if lower(fine) >= 0 and upper(fine) < common:
            return whole + coarse // (divisor // common)
    return whole + Quotient(rest, divisor)


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """The strides of a gapless array whose dimensions lie in `order`, outermost first."""
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * shape[dim]
    return tuple(strides)


def offset_of(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return total(index * stride for index, stride in zip(indices, strides, strict=True))


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    return offset_of(indices, dense_strides(shape))


def unflatten(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The indices of a row-major position that lies within `shape`."""
    if 0 in shape or not shape:
        return (0,) * len(shape)
    indices = []
    for size in reversed(shape[1:]):
        outer = position // size
        indices.append(position - outer * size)
        position = outer
    return (0 if shape[0] == 1 else position, *reversed(indices))
