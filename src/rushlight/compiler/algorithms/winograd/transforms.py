"""Winograd's transforms for one dimension of a convolution.

    outputs = leaving @ ((weighing @ taps) * (entering @ inputs))

They evaluate the taps and the outputs as polynomials at a few points, and interpolate. A strided
window is a sum of unstrided ones, each over every `stride`-th input and tap.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

Matrix = tuple[tuple[float, ...], ...]

# By the count of points, the last being infinity. Six are balanced about 1, which rounds least.
_POINTS = {
    1: (),
    2: (0,),
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5)),
}
_LONGEST_STRIDE = 8


class Transform(NamedTuple):
    entering: Matrix
    weighing: Matrix
    leaving: Matrix

    def __repr__(self) -> str:
        return f"F({self.outputs}, {len(self.weighing[0])})"

    @property
    def outputs(self) -> int:
        return len(self.leaving)

    @property
    def points(self) -> int:
        return len(self.entering)

    @property
    def inputs(self) -> int:
        return len(self.entering[0])


def _unstrided(outputs: int, taps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count = outputs + taps - 1
    if taps == 1:
        return np.eye(count), np.ones((count, 1)), np.eye(count)
    points = np.array(_POINTS[count], float)
    entering, weighing, leaving = (np.zeros((count, n)) for n in (count, taps, outputs))
    for row, point in enumerate(points):
        others = np.delete(points, row)
        entering[row, :-1] = polyfromroots(others)
        weighing[row] = point ** np.arange(taps) / np.prod(point - others)
        leaving[row] = point ** np.arange(outputs)
    entering[-1], weighing[-1, -1], leaving[-1, -1] = polyfromroots(points), 1, 1
    return entering, weighing, leaving.T


@cache
def transform(outputs: int, taps: int, stride: int) -> Transform | None:
    """None if it would need so many points that it rounds badly."""
    if stride > _LONGEST_STRIDE or outputs + -(-taps // stride) - 1 not in _POINTS:
        return None
    parts = []
    for phase in range(min(stride, taps)):
        entering, weighing, leaving = _unstrided(outputs, len(range(phase, taps, stride)))
        inputs = np.eye((outputs - 1) * stride + taps)[phase::stride][: len(entering)]
        parts.append((entering @ inputs, weighing @ np.eye(taps)[phase::stride], leaving.T))
    entering, weighing, leaving = (
        np.concatenate(each).round(12) for each in zip(*parts, strict=True)
    )
    return Transform(*(tuple(map(tuple, m.tolist())) for m in (entering, weighing, leaving.T)))
