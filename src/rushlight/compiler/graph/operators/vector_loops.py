"""Loops along a row, for routines."""

from collections.abc import Callable

from rushlight.compiler.dtypes import DType
from rushlight.compiler.graph.primitives.language import Value


def by_vectors(start: Value, stop: Value, dtype: DType, body: Callable[[Value, int], None]) -> None:
    """Emit `body(position, lanes)` for whole vectors, and then for each element that is left."""
    code = start.function
    lanes = code.lanes_of(dtype)
    vectors = (stop - start) / lanes
    with code.loop(0, vectors) as number:
        body(start + number * lanes, lanes)
    with code.loop(start + vectors * lanes, stop) as position:
        body(position, 1)
