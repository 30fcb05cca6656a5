"""Sizes that are known only while a method runs.

A file stores only an upper bound for each. Such a size starts as a symbol. When an operator
shows that it must equal something older, or lie in a narrower range, lifting starts again with
that knowledge, and the size is checked at the point where it arrives.

A number read from a tensor has no bounds at all, until the model's own checks give it some.
"""

from dataclasses import dataclass, field
from typing import Any

from rushlight.compiler.artifact import Problem
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Apply, Const, Expr, as_expr, as_index
from rushlight.compiler.graph.index import Index, Symbol, lower, maximum, minimum, terms_of, upper
from rushlight.compiler.graph.method import Assign, Guard, Method, Shape
from rushlight.compiler.graph.operators.conditions import require_at_most, site
from rushlight.compiler.graph.term import free, substitute

LARGEST = (1 << 63) - 1
_SLACK = 4
# For each comparison of two integers, a difference that is never negative where it holds.
_MARGINS: dict[object, Any] = {
    primitives.le: lambda a, b: b - a,
    primitives.lt: lambda a, b: b - a - 1,
    primitives.ge: lambda a, b: a - b,
    primitives.gt: lambda a, b: a - b - 1,
}


class Learned(Exception):
    """Lift the method again: more is known about a size."""


@dataclass
class Knowledge:
    """What earlier attempts found out, by the slot of each symbol."""

    equal_to: dict[int, Index] = field(default_factory=dict)
    at_most: dict[int, int] = field(default_factory=dict)
    varying: dict[int, set[int]] = field(default_factory=dict)
    """By the number of a reassigned value, the axes whose size it changes."""


class Sizes:
    def __init__(self, method: Method, knowledge: Knowledge) -> None:
        self._method = method
        self._knowledge = knowledge
        self._current: dict[int, Index] = {}
        self.block = 0
        """Counts the stretches of code between jumps and their destinations."""
        self._first_open = 0
        self._values: dict[Index, Expr] = {}
        self._unused: set[int] = set()
        """The slots of numbers read from data, on which no tensor depends yet."""
        self._narrowed: dict[Symbol, Symbol] = {}

    def start_block(self, conditional: bool) -> None:
        """What a branch requires says nothing about the sizes from before it."""
        self.block += 1
        self._first_open = self._method.slots if conditional else 0

    def forget(self) -> None:
        """Drop what is known by slot, when the next attempt will hand out slots differently."""
        self._knowledge.equal_to.clear()
        self._knowledge.at_most.clear()

    def of_value(self, value: Expr, least: int, greatest: int) -> Index:
        what = Problem(site.get().origin, ("a value is ", ""))
        size = self.define(self.assigned(value), least, greatest, what)
        if isinstance(size, Symbol) and size.slot == self._method.slots - 1:
            self._values[size] = value
            self._unused.add(size.slot)
        return size

    def value_of(self, number: Any) -> Expr:
        """What a number was computed from."""
        return self._values.get(number, as_expr(number))

    def note_used(self, argument: Any) -> None:
        for each in argument if isinstance(argument, list) else (argument,):
            self._unused.difference_update(s.slot for s in free(each) if isinstance(s, Symbol))

    def narrowed(self, number: Any) -> Any:
        """A number in terms of the symbols with the best limits so far."""
        changes = {each: self._narrowed[each] for each in free(number) if each in self._narrowed}
        return self.narrowed(substitute(number, changes)) if changes else number

    def assume(self, condition: Expr) -> None:
        """Take a limit from a comparison that has just been checked, on every path."""
        if not isinstance(condition, Apply) or condition.primitive not in _MARGINS:
            return
        sides = [self.narrowed(as_index(each)) for each in condition.arguments]
        if any(
            each is None or lower(each) < -LARGEST - 1 or upper(each) > LARGEST for each in sides
        ):
            return  # it may have wrapped around
        margin = _MARGINS[condition.primitive](*sides)
        if upper(margin) < 0 or not (line := self._line(margin)):
            return
        symbol, factor, rest = line
        if symbol.slot in self._unused and abs(factor) == 1:
            least, greatest = symbol.limits()
            limits = (
                (maximum(least, -rest), greatest)
                if factor > 0
                else (least, minimum(greatest, rest))
            )
            if limits != symbol.limits():
                self._narrowed[symbol] = self._current[symbol.slot] = Symbol(symbol.slot, *limits)

    def guard(self, condition: Expr, problem: Problem, details: Shape = ()) -> None:
        if not (isinstance(condition, Const) and condition.value):
            self._method.steps.append(Guard(condition, problem, details))

    def unchecked(self) -> Symbol:
        """A word that something else writes, and that nothing has checked."""
        return Symbol(self._method.new_slot(), -LARGEST - 1, LARGEST)

    def assigned(self, value: Index | Expr) -> Symbol:
        symbol = self.unchecked()
        self._method.steps.append(Assign(as_expr(value), symbol))
        return symbol

    def define(
        self,
        given: Symbol,
        least: int,
        greatest: int,
        what: Problem,
        scale: int = 1,
        shift: int = 0,
    ) -> Index:
        """The `n` from `least` to `greatest` for which `given == scale * n + shift`.

        The text of `what` describes `given`, and has a gap for its value.
        """
        slot = self._method.new_slot()
        greatest = min(greatest, self._knowledge.at_most.get(slot, greatest))
        low, high = scale * least + shift, scale * greatest + shift
        allowed = f"from {low} to {high}" if least > -LARGEST else f"at most {high}"
        allowed += f" in steps of {scale}" if scale != 1 else ""
        steps = (given - shift) // scale
        fits = (as_expr(given) >= low) & (as_expr(given) <= high)
        problem = _extended(what, f", but must be {allowed}")
        self.guard(fits & as_expr(steps * scale + shift).eq(given), problem, (given,))
        size: Index
        if least == greatest:
            size = least
        elif slot in self._knowledge.equal_to:
            known = self._knowledge.equal_to[slot]
            size = substitute(known, {each: self._current[each.args[0]] for each in free(known)})
            self.confirm(given, size * scale + shift, what)
        else:
            size = Symbol(slot, least, greatest)
            self._method.steps.append(Assign(as_expr(steps), size))
        self._current[slot] = size
        return size

    def confirm(self, given: Symbol, size: Index, what: Problem) -> None:
        reason = "" if isinstance(size, int) else " to agree with the sizes before it"
        problem = _extended(what, ", but must be ", reason)
        self.guard(as_expr(given).eq(size), problem, (given, size))

    def unify(self, left: Index, right: Index) -> None:
        if lower(left - right) <= 0 <= upper(left - right) and (line := self._line(left - right)):
            symbol, factor, rest = line
            if rest % factor == 0:
                self._knowledge.equal_to[symbol.slot] = -rest // factor
                raise Learned

    def within(self, size: Index, bound: int) -> Index:
        """`size`, held to a bound: by narrowing the symbol that it grows with, or as a new one."""
        if upper(size) <= bound:
            return size
        if line := self._line(size):
            symbol, factor, rest = line
            if factor > 0 and isinstance(rest, int) and lower(size) <= bound < upper(size):
                self._knowledge.at_most[symbol.slot] = (bound - rest) // factor
                raise Learned
        require_at_most(size, bound, "a size of {} is over the program's bound of {}")
        # Bounds worked out from an expression can be loose, or too large to allocate.
        return size if upper(size) <= _SLACK * bound else self.of_value(as_expr(size), 0, bound)

    def _line(self, size: Index) -> tuple[Symbol, int, Index] | None:
        """`size` as `factor * symbol + rest`, for its youngest symbol."""
        symbols = [each for each in free(size) if isinstance(each, Symbol)]
        if not symbols or any(each.slot not in self._current for each in symbols):
            return None
        symbol = max(symbols, key=lambda each: each.slot)
        if symbol.slot < self._first_open:
            return None
        factor = terms_of(size).get((symbol,), 0)
        rest = size - symbol * factor
        return None if symbol in free(rest) else (symbol, factor, rest)


def _extended(problem: Problem, ending: str, *more: str) -> Problem:
    return problem._replace(text=(*problem.text[:-1], problem.text[-1] + ending, *more))
