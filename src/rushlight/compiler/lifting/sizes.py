"""Sizes that are known only while a method runs.

A file stores only an upper bound for each. Such a size starts as a symbol. When an operator
shows that it must equal something older, or lie in a narrower range, lifting starts again with
that knowledge, and the size is checked at the point where it arrives.
"""

from dataclasses import dataclass, field

from rushlight.compiler.artifact import Problem
from rushlight.compiler.ir.expression import Const, Expr, as_expr
from rushlight.compiler.ir.graph import Assign, Guard, Method, Shape
from rushlight.compiler.ir.index import Index, Symbol, lower, terms_of, upper
from rushlight.compiler.ir.term import free, substitute
from rushlight.compiler.operators.conditions import require_at_most, site

LARGEST = (1 << 63) - 1
_SLACK = 4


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
        return self.define(self.assigned(value), least, greatest, what)

    def guard(self, condition: Expr, problem: Problem, details: Shape = ()) -> None:
        if not (isinstance(condition, Const) and condition.value):
            self._method.steps.append(Guard(condition, problem, details))

    def unchecked(self) -> Symbol:
        """A word that something else writes, and that nothing has checked."""
        return Symbol(self._method.new_slot(), -LARGEST - 1, LARGEST)

    def assigned(self, value: "Index | Expr") -> Symbol:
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
