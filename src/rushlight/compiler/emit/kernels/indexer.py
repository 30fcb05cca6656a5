"""Opens loops, and turns indices into code.

Each part of a term is computed once, in the outermost loop that determines it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from operator import add, mul
from typing import Any

from rushlight.compiler.dtypes import INT64, DType, extremes, unsigned_type
from rushlight.compiler.emit.kernels.lanes import Lane, lane, lane_of
from rushlight.compiler.emit.language.function import Function, Scope
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.index import (
    Axis,
    Index,
    Minimum,
    Polynomial,
    Quotient,
    Symbol,
    fresh_axis,
    from_terms,
    lower,
    terms_of,
    upper,
)
from rushlight.compiler.graph.primitives import maths
from rushlight.compiler.graph.term import Term

_UNROLLED_VECTORS = 4


class Indexer:
    def __init__(self, function: Function, context: Pointer) -> None:
        self.function, self._context = function, context
        self._root = self._fence = function.scope
        self._scopes: dict[Term, Scope] = {}
        self._values: dict[Term, Value] = {}

    def bind(self, value: Value, extent: Index) -> Index:
        """An index for a value that is known to be below `extent`."""
        return 0 if extent == 1 else self._name(fresh_axis(extent), self.function.word(value))

    def _name(self, variable: Any, value: Value) -> Any:
        self._scopes[variable], self._values[variable] = self.function.scope, value
        return variable

    @contextmanager
    def loop(
        self, extent: Index, start: Index | Value = 0, stop: Index | Value | None = None
    ) -> Iterator[Index]:
        """Over `extent`, or over a part of it."""
        if extent == 1 and stop is None:
            yield 0
            return
        ends = (start, extent if stop is None else stop)
        with self.function.loop(*map(self.word, ends)) as counter:
            yield self.bind(counter, extent)

    @contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[dict[Axis, Index]]:
        with ExitStack() as nest:
            yield {axis: nest.enter_context(self.loop(axis.extent)) for axis in axes}

    @contextmanager
    def unrolled(self, axes: Sequence[Axis], longest: int) -> Iterator[list[dict[Axis, Index]]]:
        """Loops over the axes, and one iteration's points: a short last axis is written out."""
        extent = axes[-1].extent
        if isinstance(extent, int) and extent <= longest:
            with self.loops(axes[:-1]) as outer:
                yield [outer | {axes[-1]: step} for step in range(extent)]
        else:
            with self.loops(axes) as point:
                yield [point]

    @contextmanager
    def tasks(self, extents: Sequence[Index], begin: Value, end: Value) -> Iterator[list[Index]]:
        """A loop over a range of the row-major positions within `extents`."""
        with self.function.loop(begin, end) as position:
            indices: list[Index] = []
            for axis, extent in reversed(list(enumerate(extents))):
                if all(each == 1 for each in extents[:axis]):
                    indices += [self.bind(position, extent), *[0] * axis]
                    break
                outer = self._quotient(position, extent, natural=True)
                indices.append(self.bind(position - outer * self.word(extent), extent))
                position = outer
            yield indices[::-1]

    def sweep(
        self,
        extent: Index,
        lanes: int,
        start: Index = 0,
        stop: Index | None = None,
        unrolled: int = 0,
    ) -> Iterator[Index]:
        """Positions along an axis, a vector at a time, from vector number `start` to `stop`.

        It yields once within the loop over whole vectors, and once more for any remainder. A whole
        axis of no more than `unrolled` vectors needs no loop, and yields for each.
        """
        whole, rest = extent // lanes, extent % lanes
        if isinstance(whole, int) and whole <= unrolled and stop is None:
            yield from (vector * lanes + lane(lanes) for vector in range(whole))
        elif whole != 0:
            last = None if stop is None else maths.at_most(self.word(stop), self.word(whole))
            with self.loop(whole, start, last) as vector:
                yield vector * lanes + lane(lanes)
        if rest != 0:
            with ExitStack() as tail:
                if stop is not None:
                    tail.enter_context(self.function.when(self.word(stop) > self.word(whole)))
                within = (
                    lane(rest) if isinstance(rest, int) else tail.enter_context(self.loop(rest))
                )
                yield whole * lanes + within

    def panel(
        self, extent: Index, lanes: int, vectors: int, number: Index
    ) -> Iterator[tuple[Index, Callable[[], Iterator[Index]]]]:
        """Where a panel starts and what sweeps it, in one branch if it is whole and one if not.

        Branching here spares each row of a tile from finding out where the axis ends.
        """
        width = lanes * vectors
        spares_flash = self.function.target.machine.prefers_small_code and extent % width != 0
        if not isinstance(extent, int) or spares_flash:
            swept = partial(self.sweep, extent, lanes, number * vectors, (number + 1) * vectors)
            yield number * width, swept
            return
        whole, rest = divmod(extent, width)

        def columns(first: Index, count: int) -> Iterator[Index]:
            return (first + each for each in self.sweep(count, lanes, unrolled=_UNROLLED_VECTORS))

        if not (whole and rest):
            yield number * width, partial(columns, number * width, rest or width)
            return
        with self.function.when(self.word(number) < whole):
            first = self.bind(self.word(number), whole) * width
            yield first, partial(columns, first, width)
        with self.function.when(self.word(number) >= whole):
            yield whole * width, partial(columns, whole * width, rest)

    @contextmanager
    def fenced(self) -> Iterator[None]:
        """No vector is computed before this point, where it would take a register from a tile."""
        known, self._fence = dict(self._values), self.function.scope
        yield
        self._values, self._fence = known, self._root

    def value(self, term: Term | int | Value) -> Value:
        if not isinstance(term, Term):
            return (
                term if isinstance(term, Value) else self.function.constant(term, self._type(term))
            )
        if term not in self._values:
            with self.function.within(self._scope(term)):
                self._values[term] = self._compute(term)
        return self._values[term]

    def word(self, index: Index | Value) -> Value:
        """An index that counts things in memory, and so fits the target's word."""
        return self.function.word(self.value(index))

    def _type(self, *indices: Index) -> DType:
        """The target's word, unless one of the indices may exceed it."""
        word = self.function.target.word
        least, greatest = extremes(word)
        fits = word == INT64 or all(least < lower(i) and upper(i) <= greatest for i in indices)
        return word if fits else INT64

    def _exactly(self, *indices: Index) -> list[Value]:
        """The indices in one type, which holds them all."""
        return [self.value(index).astype(self._type(*indices)) for index in indices]

    def _scope(self, term: Term) -> Scope:
        scopes = (self._scopes.get(variable, self._root) for variable in term.free)
        earliest = self._fence if lane_of(term) else self._root
        return max((earliest, *scopes), key=lambda scope: scope.depth)

    def _peel(self, index: Index) -> tuple[Index, Index]:
        """Two addends: the second is the constant, or else the terms of the innermost loop."""
        terms = terms_of(index)
        if () in terms:
            return index - terms[()], terms[()]
        depths = {each: max(self._scope(atom).depth for atom in each) for each in terms}
        deepest = max(depths.values())
        inner = from_terms({each: terms[each] for each in terms if depths[each] == deepest})
        return index - inner, inner

    def _compute(self, term: Term) -> Value:
        match term:
            case Polynomial():
                return self._polynomial(term)
            case Quotient():
                dividend, divisor = term.args
                exact, _ = self._exactly(dividend, divisor)
                return self._quotient(exact, divisor, lower(dividend) >= 0).astype(self._type(term))
            case Minimum():
                return maths.at_most(*self._exactly(*term.args)).astype(self._type(term))
            case Lane():
                return self.function.lane_numbers(upper(term.extent))
            case Symbol():
                return self._context[term.slot].astype(self._type(term))
        raise AssertionError(f"{term} is not bound")

    def _polynomial(self, polynomial: Polynomial) -> Value:
        # Parts may wrap around in a type that holds the whole.
        (outer, inner), dtype = self._peel(polynomial), self._type(polynomial)
        if outer != 0:
            return self.value(outer).astype(dtype) + self.value(inner).astype(dtype)
        addends = []
        for monomial, factor in polynomial.terms.items():
            atoms: Value = reduce(mul, [self.value(atom).astype(dtype) for atom in monomial])
            addends.append(atoms if factor == 1 else atoms * factor)
        return reduce(add, addends)

    def _quotient(self, dividend: Value, divisor: Index, natural: bool) -> Value:
        # A divisor is 0 only in a loop that never runs, but its quotient may have left that loop.
        safe = self.value(divisor).astype(dividend.dtype)
        safe = safe if lower(divisor) > 0 else maths.at_least(safe, 1)
        if natural:
            unsigned = unsigned_type(dividend.dtype)
            quotient = (dividend.astype(unsigned) / safe.astype(unsigned)).astype(dividend.dtype)
            # LLVM would move all that follows from a variable division into the innermost loop.
            return quotient if isinstance(divisor, int) else quotient.opaque()
        return maths.floor_divide(dividend, safe)
