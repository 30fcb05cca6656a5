"""Export PyTorch models to `.pte` files, and run them on generated code."""

from rushlight.errors import Error

__version__ = "0.1.0"
__all__ = ["Error"]
