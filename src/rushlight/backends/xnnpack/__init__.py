"""Writes XNNPACK delegates, for devices that run ExecuTorch itself."""

from rushlight.backends.xnnpack.backend import XnnpackBackend
from rushlight.backends.xnnpack.partitioner import ConfigPrecisionType, XnnpackPartitioner

__all__ = ["ConfigPrecisionType", "XnnpackBackend", "XnnpackPartitioner"]
