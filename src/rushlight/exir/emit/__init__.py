"""Emission: edge programs become the values, instructions and memory plans of a `.pte`."""

from rushlight.exir.emit.output import EmitterOutput
from rushlight.exir.emit.program import emit_program

__all__ = ["EmitterOutput", "emit_program"]
