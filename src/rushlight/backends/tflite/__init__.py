"""Converts edge programs to TFLite, and holds what the NPU backends that start from it share."""

from rushlight.lazy import lazy_names

_MODULES = {
    "EdgeProgramToIRConverter": "converter",
    "Layout": "converter",
    "NpuQuantizer": "quantizer",
    "export": "exporting",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
