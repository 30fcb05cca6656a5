"""The declared sizes that the module itself does not take."""

import warnings

import numpy as np

from rushlight.errors import Error, ExportError, ExportWarning
from rushlight.exir import places
from rushlight.exir.covering.programs import is_promised
from rushlight.exir.covering.tracer import Tracer
from rushlight.exir.examples import AxisSizes
from rushlight.exir.ranges.declaration import Declaration
from rushlight.exir.ranges.points import Points

_MOST_PATTERNS = 27
_PROBES = 5


class Rejections:
    def __init__(self, tracer: Tracer, points: Points) -> None:
        self._tracer, self._points = tracer, points
        self._regions: dict[str, np.ndarray] = {}
        """By the line that fails."""
        self._reasons: dict[str, str] = {}

    def add(
        self, sizes: AxisSizes, suspected: list[np.ndarray], failure: BaseException
    ) -> np.ndarray:
        """The module fails at `sizes`. Give the first region that it seems to fail all over."""
        regions = (self._confirmed(sizes, region) for region in suspected)
        region = next((each for each in regions if each is not None), False) | self._points.mask(
            sizes
        )
        if isinstance(failure, Error) and failure.__cause__:
            failure = failure.__cause__
        line = places.line_of_error(failure)
        self._regions[line] = self._regions.get(line, False) | region
        self._reasons.setdefault(line, places.summary_of_error(failure))
        return region

    def _confirmed(self, sizes: AxisSizes, region: np.ndarray) -> np.ndarray | None:
        """An axis of 0 or 1 may save the module, as by broadcasting, so each pattern is tried."""
        points, fails = self._points, self._tracer.failure_at
        axes = [axis for axis in points.columns if axis.dim is not None]
        patterns = np.zeros(len(points), np.int64)
        for place, axis in enumerate(axes):
            patterns += np.minimum(points.columns[axis], 2) * 3**place
            if sizes[axis] < 2:
                region = region & (points.columns[axis] == sizes[axis])
        own = patterns[points.mask(sizes)][0]
        if not all(map(fails, points[region & (patterns == own)].closest(sizes, _PROBES))):
            return None
        for pattern in np.unique(patterns[region])[::-1][:_MOST_PATTERNS]:
            like = region & (patterns == pattern)
            if pattern != own and not fails(points[like].nearest(sizes)):
                region = region & ~like
        return region

    def report(self, final: Declaration) -> None:
        """Warn of them, unless they are in a range only by default."""
        points, declared = self._points, self._points.declaration
        promised = is_promised(points)
        for symbol in declared.no_minimum & declared.ranges.keys():
            axis = declared.axes_of(symbol)[0]
            promised &= points.columns[axis] >= final.range_of(axis).minimum
        lines = [
            f"  where {points.describe(region)}, {self._reasons[line]}"
            for line, region in self._regions.items()
            if (region & promised).any()
        ]
        if not lines:
            return
        for axis in self._tracer.dims.must_vary():
            before, after = declared.range_of(axis), final.range_of(axis)
            if before.minimum < before.maximum and after.minimum == after.maximum:
                heading = f"{declared.label(axis)} is declared dynamic, but can only be"
                raise ExportError("\n".join([f"{heading} {after.minimum}. PyTorch fails", *lines]))
        heading = "PyTorch fails on some of the declared sizes, so a call will be refused"
        warnings.warn("\n".join([heading, *lines]), ExportWarning, stacklevel=2)
