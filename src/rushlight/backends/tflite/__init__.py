"""Converts edge programs to TFLite, and holds what the NPU backends that start from it share."""

from rushlight.backends.lazy import lazy_exports

_MODULES = {
    "EdgeProgramToIRConverter": "converter",
    "Layout": "converter",
    "NpuQuantizer": "quantizer",
    "export": "standalone",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
