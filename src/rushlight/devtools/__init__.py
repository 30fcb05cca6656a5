"""Tools for looking inside a program."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rushlight.devtools.comparison import Comparison, Layer, compare

__all__ = ["Comparison", "Layer", "compare"]


def __getattr__(name: str) -> Any:
    # Comparing needs PyTorch, and profiling must not.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.comparison"), name)
