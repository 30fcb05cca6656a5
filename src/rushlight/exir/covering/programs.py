"""Programs that the user traced. Their Python is gone, so no other trace can be made."""

import warnings
from collections.abc import Collection

import numpy as np
from torch._ops import OpOverload
from torch.export import ExportedProgram

from rushlight.errors import ExportWarning
from rushlight.exir.covering.trace import Trace
from rushlight.exir.edge import to_edge_program
from rushlight.exir.examples import Example
from rushlight.exir.ranges.coverage import attached_coverage, divide, whole_range
from rushlight.exir.ranges.declaration import declared_by
from rushlight.exir.ranges.points import Points, points_of
from rushlight.exir.ranges.recording import Guard, Recording, guards_of


def to_covered_edge(program: ExportedProgram, preserved: Collection[OpOverload]) -> ExportedProgram:
    """The decomposed program. A call with sizes that it would be wrong for is refused."""
    if coverage := attached_coverage(program):
        coverage.attach(edge := to_edge_program(program, preserved))
        return edge
    declaration = declared_by(program)
    if not declaration.extents:
        whole_range(declaration).attach(edge := to_edge_program(program, preserved))
        return edge
    guards, recording, example = guards_of(program), Recording(), Example.of_program(program)
    with recording.decomposing():
        edge = to_edge_program(program, preserved)
    trace = Trace(
        program, edge, example, declaration.extents, [*guards, *recording.guards.values()]
    )
    points = points_of(declaration, trace.example, [guard.condition for guard in trace.guards])
    claim = trace.validity(points)
    _warn_of_gaps(claim, points)
    divide(points, [[claim]])[0].attach(edge)
    return edge


def _warn_of_gaps(claim: list[Guard], points: Points) -> None:
    promised, gaps = is_promised(points), dict[str, np.ndarray]()
    for guard in claim:
        if (broken := promised & ~points.values(guard.condition)).any():
            gaps[guard.line] = gaps.get(guard.line, False) | broken
            promised &= ~broken
    if gaps:
        lines = [
            f"  where {points.describe(broken)}" + (f", because of {line}" if line else "")
            for line, broken in gaps.items()
        ]
        advice = "Give rushlight.export the module itself, and it traces those sizes as well."
        heading = "The program's trace does not hold for all of its sizes. A call will be refused"
        warnings.warn("\n".join([heading, *lines, advice]), ExportWarning, stacklevel=2)


def is_promised(points: Points) -> np.ndarray:
    """Leaves out the sizes that are in a range only by default: 0, and 1 for a hint."""
    declaration, promised = points.declaration, points.count_axes(0) == 0
    for symbol in declaration.no_minimum:
        for axis in declaration.axes_of(symbol):
            promised &= points.columns[axis] > 1
    return promised
