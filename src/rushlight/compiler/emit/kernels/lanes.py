"""Vectors, as indices: one that contains a `Lane` stands for several positions at once."""

from rushlight.compiler.graph.index import Axis, Index, upper
from rushlight.compiler.graph.term import free


class Lane(Axis):
    """The position within a vector."""


def lane(count: int) -> Index:
    return Lane("lane", count) if count > 1 else 0


def lane_of(term: object) -> Lane | None:
    return next((each for each in free(term) if isinstance(each, Lane)), None)


def lanes_in(term: object) -> int:
    across = lane_of(term)
    return upper(across.extent) if across else 1


def widths(extent: Index, lanes: int) -> set[int]:
    """The vector lengths that a sweep of `extent` uses."""
    rest = extent % lanes
    whole = {lanes} if extent // lanes != 0 else set()
    return whole | ({rest} - {0} if isinstance(rest, int) else {1})
