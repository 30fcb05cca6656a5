"""Quantization on torchao's PT2E flow. `rushlight.export(quantize=...)` is the short way in."""

from rushlight.quantization import quiet  # noqa: F401 (it must import torchao first)
from rushlight.quantization.flow import quantize
from rushlight.quantization.quantizers import (
    DynamicInt8Quantizer,
    Int4Quantizer,
    Int8Quantizer,
)

__all__ = ["DynamicInt8Quantizer", "Int4Quantizer", "Int8Quantizer", "quantize"]
