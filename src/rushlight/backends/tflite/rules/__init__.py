"""How each ATen operator is written in TFLite. Importing a module fills the table."""

from rushlight.backends.tflite.rules import layers, pointwise, views, windows
from rushlight.backends.tflite.rules.table import RULES

WHOLE = [operator for operator, rule in RULES.items() if rule.whole]

__all__ = ["RULES", "WHOLE", "layers", "pointwise", "views", "windows"]
