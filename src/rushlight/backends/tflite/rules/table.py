"""The table of rules, which both converts a node and says why it cannot be converted.

A rule takes the builder and the operator's arguments in declared order, with an `Operand` for each
tensor. It adds operators and returns the result, or raises `Declined`. One rule serves floats and
integers: `builder.wanted` tells them apart.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

aten = torch.ops.aten


class Rule(NamedTuple):
    write: Callable[..., Any]
    whole: bool = False
    """The operator should not be decomposed."""
    lazy: bool = False
    """Its input may be a `Reshaped`."""


RULES: dict[Any, Rule] = {}


def rule[F: Callable[..., Any]](*operators: OpOverload, **traits: bool) -> Callable[[F], F]:
    def register(write: F) -> F:
        RULES.update(dict.fromkeys(operators, Rule(write, **traits)))
        return write

    return register
