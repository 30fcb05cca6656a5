"""TFLite's rules. One serves floats and integers: `builder.wanted` tells them apart."""

import torch

from rushlight.backends.rules import Rules

aten = torch.ops.aten
RULES = Rules()
rule = RULES.add
