"""Tools for looking inside a program."""

from typing import TYPE_CHECKING

from rushlight.lazy import lazy_names

if TYPE_CHECKING:
    from rushlight.devtools.comparison import Comparison, Layer, compare

__all__ = ["Comparison", "Layer", "compare"]
# Comparing needs PyTorch, and profiling must not.
__getattr__ = lazy_names(__name__, dict.fromkeys(__all__, "comparison"))
