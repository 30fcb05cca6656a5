"""Tools for looking inside a program."""

from rushlight.devtools.comparison import Comparison, Layer, compare

__all__ = ["Comparison", "Layer", "compare"]
