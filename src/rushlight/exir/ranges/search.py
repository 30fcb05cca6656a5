"""Traces a module again and again, until every declared size has a trace that is right for it.

The first trace claims the sizes at which its guards hold. One of the others is then traced, and
either shows that Python calls the same operators there, or becomes an alternative that the file
branches to, or fails as the module itself does.
"""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from rushlight.errors import Error, ExportError, ExportWarning
from rushlight.exir import places, tracing
from rushlight.exir.examples import AxisSizes
from rushlight.exir.ranges.coverage import divide, whole_range
from rushlight.exir.ranges.empties import drop_empty_work
from rushlight.exir.ranges.equivalence import listing
from rushlight.exir.ranges.points import Points, describe, points_of
from rushlight.exir.ranges.programs import is_promised
from rushlight.exir.ranges.recording import Guard
from rushlight.exir.ranges.trace import Trace, holds
from rushlight.exir.ranges.tracer import Attempt, Tracer

MOST_TRACES = 40
_MOST_ATTEMPTS = 3 * MOST_TRACES
_MOST_PATTERNS = 27


@dataclass
class Traced:
    """A trace with its coverage attached."""

    program: ExportedProgram
    edge: ExportedProgram | None
    """Its decomposition, if that had to be made."""


def cover(tracer: Tracer, name: str, progress: Callable[[str], None]) -> list[Traced]:
    """The traces of the method of that name, in the order in which their conditions are tested."""
    first = tracer.first()
    if not tracer.declaration.extents:
        if not tracer.has_hidden_axes(first.program):
            whole_range(tracer.declaration).attach(first.program)
        return [Traced(first.program, None)]
    search = _Search(tracer, first)
    for attempts in range(_MOST_ATTEMPTS + 1):
        if not search.open.any():
            break
        sizes = search.points[search.open].nearest(first.sizes)
        if attempts == _MOST_ATTEMPTS or search.is_hopeless():
            raise search.too_many(sizes)
        progress(f"Tracing where {describe(tracer.declaration, sizes)}")
        with tracing.expecting_failures(), warnings.catch_warnings(action="ignore"):
            search.visit(sizes)
    return search.finish(name)


class _Search:
    def __init__(self, tracer: Tracer, first: Attempt) -> None:
        self._tracer, self._example = tracer, first.sizes
        self._claims: dict[Trace, list[list[Guard]]] = {}
        self._rejections: list[tuple[np.ndarray, str]] = []
        self._gains: list[int] = []
        trace = first.decomposed()
        conditions = [guard.condition for guard in trace.guards]
        self.points = points_of(tracer.declaration, first.sizes, conditions)
        self.open = np.ones(len(self.points), bool)
        """The points that are still to be dealt with."""
        self._claim(trace, self._validity(trace))

    def visit(self, sizes: AxisSizes) -> None:
        is_empty = any(size == 0 for axis, size in sizes.items() if axis.dim is not None)
        # Shapes alone would let many operators through that have no answer for no elements.
        if is_empty and (failure := self._tracer.failure_at(sizes)):
            return self._reject(sizes, [], failure)
        attempt = self._tracer.attempt(sizes)
        try:
            captured = attempt.captured()
            if not self._extend_earlier(captured, sizes):
                trace = attempt.decomposed()
                self._claim(trace, self._validity(trace))
        except Error as error:
            failure = self._tracer.failure_at(sizes)
            if failure is None and not is_empty:
                where = describe(self.points.declaration, sizes)
                raise type(error)(
                    f"The model cannot be exported where {where}, though that is in its declared "
                    f"range. {error}"
                ) from error
            return self._reject(sizes, attempt.leading_to_failure(), failure or error)
        # No size is visited twice, even if a guard on floats evaluates differently here.
        self.open &= ~self._at(sizes)
        return None

    def _at(self, sizes: AxisSizes) -> np.ndarray:
        return np.all([self.points.columns[axis] == size for axis, size in sizes.items()], 0)

    def _validity(self, trace: Trace) -> list[Guard]:
        return [*trace.steering, *trace.needs(self.points[holds(trace.steering, self.points)])]

    def _claim(self, trace: Trace, guards: list[Guard]) -> None:
        gained = self.open & holds(guards, self.points)
        if trace not in self._claims:
            self._gains.append(int(gained.sum()))
        self._claims.setdefault(trace, []).append(guards)
        self.open &= ~gained

    def _extend_earlier(self, trace: Trace, sizes: AxisSizes) -> bool:
        """Python often asks about a size and then does the same. That needs no alternative."""
        guards = self._validity(trace)
        points = self.points[holds(guards, self.points)]
        if not len(points):
            return False
        for earlier in self._claims:
            if _listing(earlier, points) == _listing(trace, points):
                extended = [*guards, *earlier.needs(points)]
                if (holds(extended, self.points) & self._at(sizes)).any():
                    self._claim(earlier, extended)
                    return True
        return False

    def _reject(self, sizes: AxisSizes, guards: list[Guard], failure: BaseException) -> None:
        """The module fails here, and so it will wherever the same things lead to the failure."""
        points, region = self.points, self.open & holds(guards, self.points)
        for axis, size in sizes.items():
            if axis.dim is not None and size < 2:
                region &= points.columns[axis] == size
        # An axis of 0 or 1 may save it, as by broadcasting, so each such pattern is tried.
        axes = [np.minimum(c, 2) for axis, c in points.columns.items() if axis.dim is not None]
        patterns = sum((c * 3**n for n, c in enumerate(axes)), np.zeros(len(points), np.int64))
        own = patterns[self._at(sizes)][0]
        for pattern in np.unique(patterns[region])[::-1][:_MOST_PATTERNS]:
            like = region & (patterns == pattern)
            if pattern != own and not self._tracer.failure_at(points[like].nearest(self._example)):
                region &= ~like
        region |= self._at(sizes)
        self.open &= ~region
        failure = failure.__cause__ if isinstance(failure, Error) and failure.__cause__ else failure
        line, (summary, *_) = places.line_of_error(failure), [*str(failure).splitlines(), ""]
        reason = f"{type(failure).__name__}: {summary}".removesuffix(": ")
        self._rejections.append((region, f"{line}: {reason}" if line else reason))

    def is_hopeless(self) -> bool:
        """Whether there are too many traces, or will be at the rate of the last few."""
        left = MOST_TRACES - len(self._gains)
        is_size_by_size = len(self._gains) >= 6 and max(self._gains[-6:]) <= 1
        return left <= 0 or (is_size_by_size and int(self.open.sum()) > left)

    def too_many(self, sizes: AxisSizes) -> ExportError:
        last = list(self._claims.values())[-1][0]
        broken = (g for g in last if g.line and not holds([g], self.points)[self._at(sizes)].any())
        line = self._tracer.obstacle or next((guard.line for guard in broken), "")
        cause = f", because of {line}" if line else ""
        return ExportError(
            f"The model needs another trace for almost every size{cause}, and {MOST_TRACES} traces "
            f"would not cover its range. None holds where {self.points.describe(self.open)}. "
            "Declare a narrower range, or compute with the size itself: Python's range() and "
            "loops over an axis need it to be fixed."
        )

    def finish(self, name: str) -> list[Traced]:
        records = divide(self.points, list(self._claims.values()))
        self._report(records[0].declaration)
        for number, (trace, record) in enumerate(zip(self._claims, records, strict=True)):
            record = replace(record, example=trace.example, alternative_to=name if number else None)
            for program in filter(None, (trace.program, trace.edge)):
                record.attach(program)
                if any(size == 0 for size in trace.example.values()):
                    drop_empty_work(program)
        return [Traced(trace.program, trace.edge) for trace in self._claims]

    def _report(self, final: Any) -> None:
        """Say which of the declared sizes the module itself does not take."""
        points, declared = self.points, self.points.declaration
        promised = is_promised(points)
        for symbol in declared.no_minimum & declared.ranges.keys():
            axis = declared.axes_of(symbol)[0]
            promised &= points.columns[axis] >= final.range_of(axis).minimum
        by_line: dict[str, tuple[np.ndarray, str]] = {}
        for region, reason in self._rejections:
            line = reason.partition(": ")[0]
            known, reason = by_line.get(line, (False, reason))  # type: ignore[assignment]
            by_line[line] = region | known, reason
        lines = [
            f"  where {points.describe(region)}, at {reason}"
            for region, reason in by_line.values()
            if (region & promised).any()
        ]
        for axis in self._tracer.must_vary():
            before, after = declared.range_of(axis), final.range_of(axis)
            if before.minimum < before.maximum and after.minimum == after.maximum and lines:
                heading = f"{declared.label(axis)} is declared dynamic, but can only be "
                raise ExportError("\n".join([f"{heading}{after.minimum}. PyTorch fails", *lines]))
        if lines:
            heading = "PyTorch fails on some of the declared sizes, so a call will be refused"
            warnings.warn("\n".join([heading, *lines]), ExportWarning, stacklevel=2)


def _listing(trace: Trace, points: Points) -> list[Any]:
    """With each number as its values at the points."""
    known: dict[Any, Any] = {}

    def meaning(number: Any) -> Any:
        key = number.node._expr if hasattr(number, "node") else (type(number), number)
        if key not in known:
            formula = trace.sizes.formula(number) if hasattr(number, "node") else None
            if formula is not None:
                values = points.values(formula)
                is_one_value = (values == values[0]).all()
                digest = hashlib.sha1(values.tobytes()).digest()
                known[key] = repr(number.node.pytype(values[0])) if is_one_value else digest
            else:
                known[key] = None if hasattr(number, "node") else repr(number)
        return known[key]

    return listing(trace.program, meaning)
