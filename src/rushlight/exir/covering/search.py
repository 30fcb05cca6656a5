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
from rushlight.exir import patches
from rushlight.exir.covering.empties import drop_empty_work
from rushlight.exir.covering.rejections import Rejections
from rushlight.exir.covering.trace import Trace, holds
from rushlight.exir.covering.tracer import Attempt, Tracer
from rushlight.exir.equivalence import listing
from rushlight.exir.examples import AxisSizes, Example
from rushlight.exir.ranges.coverage import claimed, divide, whole_range
from rushlight.exir.ranges.points import Points, describe, points_of
from rushlight.exir.ranges.recording import Guard

MOST_TRACES = 40
_MOST_ATTEMPTS = 3 * MOST_TRACES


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
        with patches.applied("refusal_log"), warnings.catch_warnings(action="ignore"):
            search.visit(sizes)
    return search.finish(name)


class _Search:
    def __init__(self, tracer: Tracer, first: Attempt) -> None:
        self._tracer = tracer
        self._claims: dict[Trace, list[list[Guard]]] = {}
        self._gains: list[int] = []
        self._untraceable = ""
        trace = first.decomposed()
        conditions = [guard.condition for guard in trace.guards]
        self.points = points_of(tracer.declaration, first.sizes, conditions)
        self._rejections = Rejections(tracer, self.points)
        self.open = np.ones(len(self.points), bool)
        """The points that no trace has claimed, and at which the module is not known to fail."""
        self._claim(trace, trace.validity(self.points))

    def visit(self, sizes: AxisSizes) -> None:
        is_empty = any(size == 0 for axis, size in sizes.items() if axis.dim is not None)
        # Shapes alone would let many operators through that have no answer for no elements.
        if is_empty and (failure := self._tracer.failure_at(sizes)):
            return self._reject(sizes, [[]], failure)
        attempt = Attempt(self._tracer, sizes)
        try:
            self._add(attempt)
            # A trace's guards may leave out its own sizes. One with fixed sizes has no guards.
            if self.open[self.points.mask(sizes)].any():
                self._add(Attempt(self._tracer, sizes, is_fixed=True))
        except Error as error:
            failure = self._tracer.failure_at(sizes)
            where = describe(self.points.declaration, sizes)
            # A named dimension starts at 0 by default, so that size is not worth the whole export.
            if failure is None and not is_empty:
                raise type(error)(
                    f"The model cannot be exported where {where}, though that is in its declared "
                    f"range. {error}"
                ) from error
            if failure is None:
                self._untraceable = f"A call in which {where} will be refused. {error}"
            return self._reject(sizes, attempt.causes_of_failure(), failure or error)
        return None

    def _add(self, attempt: Attempt) -> None:
        if not self._extend_earlier(attempt.captured(), attempt.sizes):
            trace = attempt.decomposed()
            self._claim(trace, trace.validity(self.points))

    def _claim(self, trace: Trace, guards: list[Guard]) -> None:
        gained = self.open & holds(guards, self.points)
        if trace not in self._claims:
            self._gains.append(int(gained.sum()))
        self._claims.setdefault(trace, []).append(guards)
        self.open &= ~gained

    def _extend_earlier(self, trace: Trace, sizes: AxisSizes) -> bool:
        """Python often asks about a size and then does the same. That needs no alternative."""
        guards = trace.validity(self.points)
        points = self.points[holds(guards, self.points)]
        if not len(points):
            return False
        own_listing = _listing(trace, points)
        for earlier in self._claims:
            if _listing(earlier, points) == own_listing:
                extended = [*guards, *earlier.needs(points)]
                if (holds(extended, self.points) & self.points.mask(sizes)).any():
                    self._claim(earlier, extended)
                    return True
        return False

    def _reject(self, sizes: AxisSizes, causes: list[list[Guard]], failure: Exception) -> None:
        """The module fails here, and so it will wherever the same guards lead to the failure."""
        regions = [self.open & holds(guards, self.points) for guards in causes]
        self.open &= ~self._rejections.add(sizes, regions, failure)

    def is_hopeless(self) -> bool:
        """Whether there are too many traces, or will be at the rate of the last few."""
        left = MOST_TRACES - len(self._gains)
        is_size_by_size = len(self._gains) >= 6 and max(self._gains[-6:]) <= 1
        return left <= 0 or (is_size_by_size and int(self.open.sum()) > left)

    def too_many(self, sizes: AxisSizes) -> ExportError:
        last = list(self._claims.values())[-1][0]
        broken = (
            g for g in last if g.line and not holds([g], self.points)[self.points.mask(sizes)].any()
        )
        line = self._tracer.obstacle or next((guard.line for guard in broken), "")
        cause = f", because of {line}" if line else ""
        return ExportError(
            f"The model needs another trace for almost every size{cause}, and {MOST_TRACES} traces "
            f"would not cover its range. None holds where {self.points.describe(self.open)}. "
            "Declare a narrower range, or compute with the size itself: Python's range() and "
            "loops over an axis need it to be fixed."
        )

    def _drop_unused(self) -> None:
        """A trace may hold at no size, or only where an earlier one has since been extended."""
        taken = np.zeros(len(self.points), bool)
        for trace, claim in list(self._claims.items()):
            mask = claimed(claim, self.points)
            if not (mask & ~taken).any():
                del self._claims[trace]
            taken |= mask

    def finish(self, name: str) -> list[Traced]:
        self._drop_unused()
        records = divide(self.points, list(self._claims.values()))
        self._rejections.report(records[0].declaration)
        if self._untraceable:
            warnings.warn(self._untraceable, ExportWarning, stacklevel=2)
        self._tracer.finder.check_across(self._mixed_calls())
        for number, (trace, record) in enumerate(zip(self._claims, records, strict=True)):
            record = replace(record, example=trace.example, alternative_to=name if number else None)
            for program in filter(None, (trace.program, trace.edge)):
                record.attach(program)
                if 0 in trace.example.values():
                    drop_empty_work(program)
        return [Traced(trace.program, trace.edge) for trace in self._claims]

    def _mixed_calls(self) -> list[Example]:
        """Larger than the example, each trace's own sizes, the least, and the example again."""
        claims = [guards for claim in self._claims.values() for guards in claim]
        points = self.points[claimed(claims, self.points)]
        own = [trace.example for trace in self._claims]
        larger, least = (points.nearest({a: n * k for a, n in own[0].items()}) for k in (2, 0))
        return list(map(self._tracer.example.resized, [larger, *own, least, own[0]]))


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
