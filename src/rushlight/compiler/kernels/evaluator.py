"""Turns expressions into code.

A kernel opens loops, substitutes their variables into its expressions, and asks for values. Each
part is computed once, in the outermost loop that determines it. An index that contains a `Lane`
gives a vector: whether that is a plain load follows from its algebra.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import add, mul
from typing import Any

from rushlight.compiler.dtypes import INT64, UINT64, DType, extremes, unsigned_type
from rushlight.compiler.ir.expression import (
    DOT,
    Apply,
    Check,
    Const,
    Expr,
    Lookup,
    Position,
    Reduce,
)
from rushlight.compiler.ir.index import (
    Axis,
    Index,
    Minimum,
    Polynomial,
    Quotient,
    Symbol,
    fresh_axis,
    from_terms,
    lower,
    stride_along,
    terms_of,
    upper,
)
from rushlight.compiler.ir.term import Term, Variable, find, free, replace, substitute
from rushlight.compiler.kernels.arrangement import by_pace, is_contiguous, merge, split
from rushlight.compiler.kernels.nest import Read
from rushlight.compiler.language import memory, values
from rushlight.compiler.language.function import Function, Scope
from rushlight.compiler.language.memory import Pointer
from rushlight.compiler.language.values import Value

# Vectors in flight, to cover the latency of a chain of additions.
CHAINS = 4


class Lane(Axis):
    """The position within a vector."""


class Held(Expr, Variable):
    """`Held(dtype, name, lane)`: a value that the kernel has computed itself."""

    def _free(self) -> frozenset[Term]:
        return frozenset((self,)) | free(self.args[2])


def lane(count: int) -> Index:
    return Lane("lane", count) if count > 1 else 0


def lane_of(term: object) -> Lane | None:
    return next((each for each in free(term) if isinstance(each, Lane)), None)


def lanes_in(term: object) -> int:
    across = lane_of(term)
    return upper(across.extent) if across else 1


def accumulate(reduction: Reduce, total: Value, operands: Sequence[Value]) -> Value:
    if reduction.reducer is DOT:
        return values.multiply_add(operands[0], operands[1], total)
    return reduction.reducer.combine(total, operands[0])


class Evaluator:
    def __init__(
        self,
        function: Function,
        context: Pointer,
        operands: Sequence[Value],
        fail: Callable[[int, Sequence[Value]], None],
    ) -> None:
        self.function = function
        self._context, self._operands, self._fail = context, operands, fail
        self._root = function.scope
        self._scopes: dict[Term, Scope] = {}
        self._values: dict[Term, Value] = {}
        self._pointers: dict[Read, Pointer] = {}

    def knowing(self, symbols: Mapping[Symbol, Value], moved: Mapping[int, Value]) -> "Evaluator":
        """An evaluator for this scope, in which symbols have values and operands are moved."""
        operands = [
            each + moved[n] if n in moved else each for n, each in enumerate(self._operands)
        ]
        inner = Evaluator(self.function, self._context, operands, self._fail)
        inner._values = {each: value.astype(self._type(each)) for each, value in symbols.items()}
        return inner

    def bind(self, value: Value, extent: Index) -> Index:
        """An index for a value that is known to be below `extent`."""
        return 0 if extent == 1 else self._name(fresh_axis(extent), self.function.word(value))

    def hold(self, value: Value) -> Expr:
        return self._name(Held(value.dtype, object(), lane(value.lanes)), value)

    def _name(self, variable: Any, value: Value) -> Any:
        self._scopes[variable], self._values[variable] = self.function.scope, value
        return variable

    @contextmanager
    def loop(
        self, extent: Index, start: "Index | Value" = 0, stop: "Index | Value | None" = None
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
        stop: "Index | None" = None,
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
            last = None if stop is None else values.at_most(self.word(stop), self.word(whole))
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

    def value(self, term: "Term | int | Value") -> Value:
        if not isinstance(term, Term):
            return (
                term if isinstance(term, Value) else self.function.constant(term, self._type(term))
            )
        if term not in self._values:
            with self.function.within(self._scope(term)):
                self._values[term] = self._compute(term)
        return self._values[term]

    def word(self, index: "Index | Value") -> Value:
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

    def store(self, destination: Read, value: Value) -> None:
        across = lane_of(destination)
        if across is None:
            self.pointer(destination).store(value)
            return
        value = value.broadcast(upper(across.extent))
        if stride_along(destination.offset, across) == 1:
            self.pointer(substitute(destination, {across: 0})).store(value)
        else:
            for number in range(value.lanes):
                self.pointer(substitute(destination, {across: number})).store(value.lane(number))

    def finish(
        self, destination: Read, body: Expr, part: Expr, known: Value, point: dict[Axis, Index]
    ) -> None:
        """Store `body` at one point, given the value of one of its parts."""
        value = self.value(substitute(replace(body, part, self.hold(known)), point))
        self.store(substitute(destination, point), value)

    def address(self, array: Pointer, position: Index) -> Pointer:
        """In an array of the kernel's own, where the elements at `position` start."""
        across = lane_of(position)
        return array + self.value(substitute(position, {across: 0}))

    def read(self, array: Pointer, position: Index) -> Value:
        return self.address(array, position).load(lanes_in(position))

    def pointer(self, read: Read) -> Pointer:
        if read not in self._pointers:
            with self.function.within(self._scope(read)):
                if read.offset == 0:
                    pointer = Pointer.at(self._operands[read.args[1]], read.dtype)
                else:
                    outer, inner = self._peel(read.offset)
                    pointer = self.pointer(Read(*read.args[:2], outer)) + self.value(inner)
            self._pointers[read] = pointer
        return self._pointers[read]

    def _scope(self, term: Term) -> Scope:
        scopes = (self._scopes.get(variable, self._root) for variable in term.free)
        return max(scopes, key=lambda scope: scope.depth, default=self._root)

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
        function = self.function
        match term:
            case Const():
                return function.constant(term.value, term.dtype)
            case Apply():
                given = (self.value(a) if isinstance(a, Term) else a for a in term.arguments)
                return term.function(*given)
            case Read():
                return self.load(term)
            case Reduce():
                return self._reduce(term)
            case Position():
                return self.value(term.args[1]).astype(INT64)
            case Check():
                condition = self.value(term.args[1])
                with function.when((~condition).any()):
                    self._fail(term.args[2], ())
                return condition
            case Lookup():
                return self._lookup(*term.args).astype(self._type(term))
            case Polynomial():
                return self._polynomial(term)
            case Quotient():
                dividend, divisor = term.args
                exact, _ = self._exactly(dividend, divisor)
                return self._quotient(exact, divisor, lower(dividend) >= 0).astype(self._type(term))
            case Minimum():
                return values.at_most(*self._exactly(*term.args)).astype(self._type(term))
            case Lane():
                return function.lane_numbers(upper(term.extent))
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
        safe = safe if lower(divisor) > 0 else values.at_least(safe, 1)
        if natural:
            unsigned = unsigned_type(dividend.dtype)
            quotient = (dividend.astype(unsigned) / safe.astype(unsigned)).astype(dividend.dtype)
            # LLVM would move all that follows from a variable division into the innermost loop.
            return quotient if isinstance(divisor, int) else quotient.opaque()
        return values.floor_divide(dividend, safe)

    def _lookup(self, data: Expr, extent: Index, wraps: bool, problem: int) -> Value:
        given, size = self.value(data), self.value(extent).astype(INT64)
        index = values.where(given < 0, given + size, given) if wraps else given
        outside = index.astype(UINT64) >= size.astype(UINT64)
        with self.function.when(outside.any()):
            culprit = values.where(outside, given, extremes(INT64)[0]).fold(values.at_least)
            self._fail(problem, (culprit, size))
        return values.where(outside, 0, index)

    def load(self, read: Read) -> Value:
        """The elements as they are at this point of the code."""
        across = lane_of(read)
        if across is None:
            return self.pointer(read).load()
        lanes = upper(across.extent)
        if stride_along(read.offset, across) == 1:
            return self.pointer(substitute(read, {across: 0})).load(lanes)
        return values.vector([self.load(substitute(read, {across: n})) for n in range(lanes)])

    def identity(self, reduction: Reduce, lanes: int = 1) -> memory.Variable:
        start = reduction.reducer.identity(reduction.dtype)
        return memory.Variable(self.function.constant(start, reduction.dtype, lanes))

    def _reduce(self, reduction: Reduce) -> Value:
        axes, operands = split(reduction.axes, reduction.operands)
        reads = [read for read in find(Read, *operands, stop=Reduce) if axes[-1] in read.free]
        axes, operands = merge(by_pace(axes, reads[0].offset) if reads else axes, operands)

        def step(total: memory.Variable, point: dict[Axis, Index]) -> None:
            given = [self.value(substitute(each, point)) for each in operands]
            total.set(accumulate(reduction, total.get(), given))

        across, extent = lane_of(reduction), axes[-1].extent
        result = self.identity(reduction, lanes_in(reduction))
        if across is not None or not is_contiguous(axes[-1], *operands):
            with self.unrolled(axes, 3) as points:
                for point in points:
                    step(result, point)
            return result.get()
        lanes = self.function.target.lanes_of(reduction.dtype.itemsize)
        lanes *= CHAINS if lower(extent) >= 2 * CHAINS * lanes else 1
        totals = {count: self.identity(reduction, count) for count in widths(extent, lanes)}
        with self.loops(axes[:-1]) as outer:
            for position in self.sweep(extent, lanes):
                step(totals[lanes_in(position)], outer | {axes[-1]: position})
        combine = reduction.reducer.combine
        return reduce(combine, (total.get().fold(combine) for total in totals.values()))


def widths(extent: Index, lanes: int) -> set[int]:
    """The vector lengths that a sweep of `extent` uses."""
    rest = extent % lanes
    whole = {lanes} if extent // lanes != 0 else set()
    return whole | ({rest} - {0} if isinstance(rest, int) else {1})
