"""How a matrix product is to be computed. A pass decides it, and a kernel carries it out."""

from typing import NamedTuple

from rushlight.compiler.ir.transforms import Transform
from rushlight.compiler.target import Dot


class Transformed(NamedTuple):
    """A dimension of a convolution, computed by Winograd's method."""

    axis: int
    """Of the formula, counted from the end."""
    stride: int
    transform: Transform


class Tiling(NamedTuple):
    """A register tile: rows of the result, by vectors of its columns."""

    rows: int
    vectors: int
    dot: Dot | None = None
    """For integers, the instruction."""
    group: int = 0
    """The depth that shares one scale, where scales change along it."""
    nibbles: bool = False
    windows: tuple[Transformed, ...] = ()
    """One for each axis of taps, where the tile multiplies transformed patches."""
    sparse: bool = False
    """The tile is one row, whose zeros it skips."""
