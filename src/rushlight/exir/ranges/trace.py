"""One trace of a method, and the sizes that it is right for."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram

from rushlight.exir import graphs
from rushlight.exir.examples import Axis, Example
from rushlight.exir.ranges.formulas import InputSizes
from rushlight.exir.ranges.points import Points
from rushlight.exir.ranges.recording import Guard
from rushlight.exir.ranges.witnesses import Witnesses
from rushlight.exir.size_graphs import expression_of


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

    def needs(self, points: Points) -> list[Guard]:
        """What else must hold, at points where Python would call the same operators.

        Operators ask much that changes only a layout or an algorithm. Such a guard is dropped if
        the trace is still right at witnesses: sizes that break it, and as little else as may be.
        """
        kept = [Guard(relation, "", steers=False) for relation in self.sizes.relations()]
        points = points[holds(kept, points)]
        if not len(points):
            return kept
        doubtful: dict[bytes, tuple[np.ndarray, list[Guard]]] = {}
        for guard in [*self.guards, *self._unasked]:
            if (broken := ~points.values(guard.condition)).any():
                key = np.packbits(broken).tobytes()
                doubtful.setdefault(key, (broken, []))[1].append(guard)
            elif not points.always(guard.condition):
                kept.append(guard)  # It may break between the points.
        groups = sorted(doubtful.values(), key=lambda group: -group[0].sum())
        breaks = sum((broken for broken, _ in groups), np.zeros(len(points), np.int64))
        valid, totals = np.ones(len(points), bool), points.totals()

        def keep_if_wrong(group: tuple[np.ndarray, list[Guard]], *witnesses: Any) -> bool:
            faults = (self._witnesses.fault_at(points.at(index)) for index in witnesses)
            if line := next(filter(None, faults), None):
                kept.extend(guard._replace(line=line) for guard in group[1])
                valid[group[0]] = False
            return bool(line)

        for group in groups:
            if len(chosen := np.flatnonzero(valid & group[0])):
                chosen = chosen[breaks[chosen] == breaks[chosen].min()]
                keep_if_wrong(
                    group, chosen[totals[chosen].argmin()], chosen[totals[chosen].argmax()]
                )
        # Guards that are harmless one by one may not be so together.
        for among in (points.count_axes(0) == 0, valid):
            while (breaks * (valid & among)).max() > 1:
                corner = (breaks * (valid & among)).argmax()
                narrowest = next(group for group in reversed(groups) if group[0][corner])
                if not keep_if_wrong(narrowest, corner):
                    break
        return kept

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
