"""The record that goes with a trace to the emitter: its method's sizes, and its share of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from textwrap import shorten
from typing import Any

import numpy as np
import sympy
from torch.export import ExportedProgram

from rushlight.exir.examples import Axis, AxisSizes
from rushlight.exir.ranges.declaration import Declaration, declared_by
from rushlight.exir.ranges.formulas import as_python
from rushlight.exir.ranges.points import Points, evaluate_at
from rushlight.exir.ranges.recording import Guard
from rushlight.formats.metadata import Range

_KEY = "coverage"
_LONGEST = 300


@dataclass(frozen=True)
class Coverage:
    declaration: Declaration
    limits: dict[Axis, Range]
    """The least and the greatest sizes that this trace is used for."""
    condition: Any = sympy.true
    """It is used where this holds, and no earlier trace's condition does."""
    earlier: Any = sympy.false
    """Where an earlier trace is used."""
    example: dict[Axis, int] = field(default_factory=dict)
    """The sizes that it was traced with."""
    refusal: str = ""
    """What a call is told where no condition holds."""
    alternative_to: str | None = None
    """For each trace but the first, the name of its method."""

    def admits(self, sizes: AxisSizes) -> bool:
        return evaluate_at(self.condition, sizes) and not evaluate_at(self.earlier, sizes)

    def attach(self, program: ExportedProgram) -> None:
        program.graph_module.meta[_KEY] = self

    def __deepcopy__(self, memo: Any) -> Coverage:
        return self


def attached_coverage(program: ExportedProgram) -> Coverage | None:
    return program.graph_module.meta.get(_KEY)


def coverage_of(program: ExportedProgram) -> Coverage:
    return attached_coverage(program) or whole_range(declared_by(program))


def first_traces(programs: dict[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    """The programs whose names are those of methods."""
    return {name: each for name, each in programs.items() if _alternative_to(each) is None}


def traces_of(method: str, programs: dict[str, ExportedProgram]) -> dict[str, ExportedProgram]:
    return {n: each for n, each in programs.items() if method in (n, _alternative_to(each))}


def alone(program: ExportedProgram) -> None:
    """Make one trace a method of its own."""
    replace(coverage_of(program), alternative_to=None).attach(program)


def _alternative_to(program: ExportedProgram) -> str | None:
    coverage = attached_coverage(program)
    return coverage.alternative_to if coverage else None


def whole_range(declaration: Declaration) -> Coverage:
    return Coverage(declaration, {axis: declaration.range_of(axis) for axis in declaration.extents})


def divide(points: Points, claims: Sequence[Sequence[Sequence[Guard]]]) -> list[Coverage]:
    """A record for each trace. Its claim is several lists of guards, one of which must all hold."""
    masks = [claimed(claim, points) for claim in claims]
    points, inside = _trimmed(points, np.any(masks, 0))
    declaration, earlier = points.declaration, np.zeros(len(points), bool)
    # The call checks these, since the file's ranges cannot say them.
    given = [
        sympy.Eq(declaration.axes_of(symbol)[0].symbol, formula)
        for symbol, formula in declaration.formulas.items()
    ]
    records: list[Coverage] = []
    for claim, mask in zip(claims, masks, strict=True):
        own, earlier = mask[inside] & ~earlier, mask[inside] | earlier
        condition = _simplest(sympy.Or(*(_conjunction(each, points) for each in claim)), points)
        limits = {axis: points[own].range_of(axis) for axis in declaration.extents}
        before = sympy.Or(*(each.condition for each in records))
        records.append(Coverage(declaration, limits, sympy.And(*given, condition), before))
    either = sympy.Or(*(each.condition for each in records))
    taken = not given and points.describe_exactly(earlier)
    taken = taken or shorten(as_python(either, declaration.labels), _LONGEST)
    refusal = f"The model was exported for sizes where {taken}"
    if points.always(either) or (earlier.all() and points.is_complete):
        records[-1] = replace(records[-1], condition=sympy.And(*given))
    return [replace(record, refusal=refusal) for record in records]


def claimed(claim: Sequence[Sequence[Guard]], points: Points) -> np.ndarray:
    return points.values(sympy.Or(*(sympy.And(*(g.condition for g in each)) for each in claim)))


def _trimmed(points: Points, covered: np.ndarray) -> tuple[Points, np.ndarray]:
    """Cut off the ends of ranges that no trace covers, so that a call is told the true range."""
    declaration, ranges = points.declaration, dict(points.declaration.ranges)
    inside = np.ones(len(points), bool)
    for symbol, limits in declaration.ranges.items():
        axis = declaration.axes_of(symbol)[0]
        extent = declaration.extents[axis]
        values = (points.columns[axis] - extent.offset) // extent.scale
        least, greatest = int(values[covered].min()), int(values[covered].max())
        # Beyond the last point of a sample, nothing is known.
        ranges[symbol] = Range(
            least if least > values.min() else limits.minimum,
            greatest if greatest < values.max() else limits.maximum,
        )
        inside &= (values >= least) & (values <= greatest)
    trimmed = replace(points[inside], declaration=replace(declaration, ranges=ranges))
    return trimmed, inside


def _conjunction(guards: Sequence[Guard], points: Points) -> Any:
    """Without the guards that the ranges, or the other guards, imply."""
    conditions = [c for c in {guard.condition: None for guard in guards} if not points.always(c)]
    conditions.sort(key=sympy.count_ops, reverse=True)
    for condition in list(conditions):
        symbols = condition.free_symbols
        others = sympy.And(
            *(c for c in conditions if c is not condition and c.free_symbols <= symbols)
        )
        if points.always(sympy.Or(condition, sympy.Not(others))):
            conditions.remove(condition)
    return sympy.And(*conditions)


def _simplest(condition: Any, points: Points) -> Any:
    """A condition on one axis that holds for one run of its sizes is said as that."""
    if points.always(condition):
        return sympy.true
    everywhere = points.all_for(condition)
    if len(condition.free_symbols) != 1 or everywhere is None:
        return condition
    (size,) = condition.free_symbols
    sizes, holds = everywhere.values(size), everywhere.values(condition)
    least, greatest = int(sizes[holds].min()), int(sizes[holds].max())
    if (holds != ((sizes >= least) & (sizes <= greatest))).any():
        return condition
    if least == greatest:
        return sympy.Eq(size, least)
    return sympy.And(
        least == int(sizes.min()) or size >= least, greatest == int(sizes.max()) or size <= greatest
    )
