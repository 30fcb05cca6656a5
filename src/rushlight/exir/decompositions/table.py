"""The table of operators that export rewrites as others."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten

DECOMPOSITIONS: dict[OpOverload, Callable[..., Any]] = {}


def decomposes[F: Callable[..., Any]](*operators: OpOverload) -> Callable[[F], F]:
    """The function takes the operator's arguments. Returning `NotImplemented` keeps the call."""

    def register(function: F) -> F:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def widened(x: torch.Tensor) -> torch.Tensor:
    """16-bit floats are only stored: a chain of operators on them would round at each step."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def as_float(x: torch.Tensor) -> torch.Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.float()
