"""One trace of a method, and the sizes that it is right for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from rushlight.exir import graphs
from rushlight.exir.covering.witnesses import Witnesses
from rushlight.exir.examples import Axis, Example
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.ranges.points import Points
from rushlight.exir.ranges.recording import Guard
from rushlight.exir.size_graphs import expression_of


class _Doubt(NamedTuple):
    """Guards that break at the same points, so that one witness judges them all."""

    broken: np.ndarray
    guards: list[Guard]


class Trace:
    """`edge` is the decomposed program. Without it, only the captured one is judged."""

    def __init__(
        self,
        program: ExportedProgram,
        edge: ExportedProgram | None,
        example: Example,
        axes: Iterable[Axis],
        guards: Iterable[Guard],
    ) -> None:
        self.program, self.edge = program, edge
        self.sizes = InputSizes.of_program(program, axes)
        self.example = {axis: axis.size_in(example.leaves) for axis in self.sizes.traced}
        self._witnesses = Witnesses(program, edge, example, self.sizes)
        self.guards = translated(guards, self.sizes)

    @property
    def steering(self) -> list[Guard]:
        """Where these hold, Python would call the same operators."""
        return [guard for guard in self.guards if guard.steers]

    def validity(self, points: Points) -> list[Guard]:
        """All that must hold for the trace to be right."""
        return [*self.steering, *self.needs(points[holds(self.steering, points)])]

    def needs(self, points: Points) -> list[Guard]:
        """What else must hold, at points where Python would call the same operators.

        Operators ask much that changes only a layout or an algorithm. Such a guard is dropped if
        the trace is still right at witnesses: sizes that break it, and as little else as may be.
        """
        kept = [Guard(relation, "", steers=False) for relation in self.sizes.relations()]
        points = points[holds(kept, points)]
        if not len(points):
            return kept
        doubts: dict[bytes, _Doubt] = {}
        for guard in [*self.guards, *self._unasked]:
            broken = ~points.values(guard.condition)
            if broken.any():
                key = np.packbits(broken).tobytes()
                doubts.setdefault(key, _Doubt(broken, [])).guards.append(guard)
            elif not points.always(guard.condition):
                kept.append(guard)  # It may break between the points.
        # The widest go first. Those that the trace's own sizes break go last, so that they are not
        # blamed for what another guard explains.
        own = points.mask(self.example)
        ordered = sorted(doubts.values(), key=lambda d: (d.broken[own].any(), -d.broken.sum()))
        return kept + self._confirmed(ordered, points)

    def _confirmed(self, doubts: list[_Doubt], points: Points) -> list[Guard]:
        """The guards at whose witnesses the trace is wrong."""
        confirmed: list[Guard] = []
        doubts_broken = sum((doubt.broken for doubt in doubts), np.zeros(len(points), np.int64))
        valid, totals = np.ones(len(points), bool), points.totals()

        def confirm_if_wrong(doubt: _Doubt, *witnesses: Any) -> bool:
            for index in witnesses:
                if line := self._witnesses.fault_at(points.at(index)):
                    confirmed.extend(guard._replace(line=line) for guard in doubt.guards)
                    valid[doubt.broken] = False
                    return True
            return False

        for doubt in doubts:
            breaking = np.flatnonzero(valid & doubt.broken)
            if not len(breaking):
                continue
            cleanest = breaking[doubts_broken[breaking] == doubts_broken[breaking].min()]
            smallest = cleanest[totals[cleanest].argmin()]
            largest = cleanest[totals[cleanest].argmax()]
            confirm_if_wrong(doubt, smallest, largest)

        # Guards that are harmless one by one may not be so together.
        has_no_empty_axis = points.count_axes(0) == 0
        for among in (has_no_empty_axis, valid):
            while (counts := doubts_broken * (valid & among)).max() > 1:
                corner = counts.argmax()
                broken_there = (doubt for doubt in reversed(doubts) if doubt.broken[corner])
                narrowest = min(broken_there, key=lambda doubt: doubt.broken.sum())
                if not confirm_if_wrong(narrowest, corner):
                    break
        return confirmed

    @cached_property
    def _unasked(self) -> list[Guard]:
        """Tracing takes it for granted that no dynamic size is 0 or 1."""
        sizes = {
            expression_of(size): None
            for node in graphs.all_nodes(self.program.graph)
            if torch.is_tensor(value := node.meta.get("val"))
            for size in value.shape
            if isinstance(size, torch.SymInt)
        }
        formulas = [each for each in map(self.sizes.formula, sizes) if each is not None]
        varying = [formula for formula in formulas if formula.free_symbols]
        conditions = [c for formula in varying for c in (formula > 0, sympy.Ne(formula, 1))]
        return [Guard(condition, "", steers=False) for condition in conditions]


def translated(guards: Iterable[Guard], sizes: InputSizes) -> list[Guard]:
    """In terms of the inputs' sizes. The program itself checks what depends on data."""
    found = (guard._replace(condition=sizes.formula(guard.condition)) for guard in guards)
    return [g for g in found if g.condition is not None and g.condition is not sympy.true]


def holds(guards: Iterable[Guard], points: Points) -> np.ndarray:
    mask = np.ones(len(points), bool)
    for guard in guards:
        mask &= points.values(guard.condition)
    return mask
