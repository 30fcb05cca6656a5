"""Export PyTorch models to `.pte` files, and run them on generated code."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from rushlight.api import export
from rushlight.errors import Error
from rushlight.limits import Limits

if TYPE_CHECKING:
    from rushlight.runtime import load

__version__ = "0.1.0"
__all__ = ["Error", "Limits", "export", "load"]


def __getattr__(name: str) -> Any:
    # The runtime imports NumPy, which `import rushlight` should not wait for.
    if name == "load":
        from rushlight.runtime import load

        return load
    if not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
