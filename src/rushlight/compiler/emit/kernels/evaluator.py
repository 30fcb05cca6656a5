"""Turns expressions into code.

A kernel opens loops, substitutes their variables into its expressions, and asks for values. An
index that contains a `Lane` gives a vector: whether that is a plain load follows from its algebra.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce

from rushlight.compiler.dtypes import INT64, UINT64, extremes
from rushlight.compiler.emit.kernels.indexer import Indexer
from rushlight.compiler.emit.kernels.lanes import lane, lane_of, lanes_in, widths
from rushlight.compiler.emit.language import memory, values
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.expression import (
    DOT,
    Apply,
    Check,
    Const,
    Expr,
    Lookup,
    Position,
    Reduce,
)
from rushlight.compiler.graph.index import Axis, Index, Symbol, lower, stride_along, upper
from rushlight.compiler.graph.primitives import maths
from rushlight.compiler.graph.strides import by_stride, split
from rushlight.compiler.graph.term import Term, Variable, find, replace, substitute
from rushlight.compiler.schedule.nest import Read, is_contiguous, merge


class Held(Expr, Variable):
    """`Held(dtype, name)`: a value that the kernel has computed itself."""


class HeldLane(Expr):
    """`HeldLane(dtype, held, lane)`: all of a held vector, or one lane once that is a number."""


def accumulate(reduction: Reduce, total: Value, operands: Sequence[Value]) -> Value:
    if reduction.reducer is DOT:
        return values.multiply_add(operands[0], operands[1], total)
    return reduction.reducer.combine(total, operands[0])


class Evaluator(Indexer):
    def __init__(
        self,
        function: Function,
        context: Pointer,
        operands: Sequence[Value],
        fail: Callable[[int, Sequence[Value]], None],
    ) -> None:
        super().__init__(function, context)
        self._operands, self._fail = operands, fail
        self._pointers: dict[Read, Pointer] = {}

    def knowing(self, symbols: Mapping[Symbol, Value], moved: Mapping[int, Value]) -> Evaluator:
        """An evaluator for this scope, in which symbols have values and operands are moved."""
        operands = [
            each + moved[n] if n in moved else each for n, each in enumerate(self._operands)
        ]
        inner = Evaluator(self.function, self._context, operands, self._fail)
        inner._values = {each: value.astype(self._type(each)) for each, value in symbols.items()}
        return inner

    def hold(self, value: Value) -> Expr:
        held = self._name(Held(value.dtype, object()), value)
        return HeldLane(value.dtype, held, lane(value.lanes))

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

    def _compute(self, term: Term) -> Value:
        function = self.function
        match term:
            case Const():
                return function.constant(term.value, term.dtype)
            case Apply():
                given = (self.value(a) if isinstance(a, Term) else a for a in term.arguments)
                return function.code_for(term.primitive)(*given)
            case Read():
                return self.load(term)
            case HeldLane():
                held, position = self.value(term.args[1]), term.args[2]
                return held.lane(position) if isinstance(position, int) else held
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
        return super()._compute(term)

    def _lookup(self, data: Expr, extent: Index, wraps: bool, problem: int) -> Value:
        given, size = self.value(data), self.value(extent).astype(INT64)
        index = values.where(given < 0, given + size, given) if wraps else given
        outside = index.astype(UINT64) >= size.astype(UINT64)
        with self.function.when(outside.any()):
            culprit = values.where(outside, given, extremes(INT64)[0]).fold(maths.at_least)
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
        positions = [each.args[0] for each in find(Lookup, read.offset) if across in each.free]
        if not all(isinstance(each, Read) for each in positions):
            # Working them out may cost much, as in grid sampling, so do it for all lanes at once.
            start, offsets = self.pointer(Read(*read.args[:2], 0)), self.value(read.offset)
            return values.vector([(start + offsets.lane(n)).load() for n in range(lanes)])
        return values.vector([self.load(substitute(read, {across: n})) for n in range(lanes)])

    def identity(self, reduction: Reduce, lanes: int = 1) -> memory.Variable:
        start = reduction.reducer.identity(reduction.dtype)
        return memory.Variable(self.function.constant(start, reduction.dtype, lanes))

    def _reduce(self, reduction: Reduce) -> Value:
        axes, operands = split(reduction.axes, reduction.operands)
        reads = [read for read in find(Read, *operands, stop=Reduce) if axes[-1] in read.free]
        axes, operands = merge(by_stride(axes, reads[0].offset) if reads else axes, operands)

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
        chains = self.function.target.machine.latency
        lanes *= chains if lower(extent) >= 2 * chains * lanes else 1
        totals = {count: self.identity(reduction, count) for count in widths(extent, lanes)}
        with self.loops(axes[:-1]) as outer:
            for position in self.sweep(extent, lanes):
                step(totals[lanes_in(position)], outer | {axes[-1]: position})
        combine = reduction.reducer.combine
        return reduce(combine, (total.get().fold(combine) for total in totals.values()))
