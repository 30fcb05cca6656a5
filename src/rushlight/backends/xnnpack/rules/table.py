"""XNNPACK's rules. A node is supported if its rule runs to the end."""

import torch

from rushlight.backends.rules import Rules

aten = torch.ops.aten
RULES = Rules()
rule = RULES.add
