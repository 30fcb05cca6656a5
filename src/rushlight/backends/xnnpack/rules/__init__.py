"""How each ATen operator is written in XNNPACK, in a file of its family."""

from rushlight.backends.xnnpack.rules import layers, pointwise, views  # noqa: F401 (they register)
from rushlight.backends.xnnpack.rules.table import RULES

__all__ = ["RULES"]
