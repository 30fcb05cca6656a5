"""Export PyTorch models to `.pte` files, and run them on generated code."""

from typing import TYPE_CHECKING, Any

from rushlight.api import export
from rushlight.errors import Error

if TYPE_CHECKING:
    from rushlight.runtime import load

__version__ = "0.1.0"
__all__ = ["Error", "export", "load"]


def __getattr__(name: str) -> Any:
    # The runtime imports NumPy, which `import rushlight` should not wait for.
    if name == "load":
        from rushlight.runtime import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
