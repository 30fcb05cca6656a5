"""The table of rules.

A rule takes the builder and the operator's arguments in declared order, with an `Operand` for each
tensor. It adds the nodes and returns the result, or raises `Declined`. A node is supported if its
rule runs to the end.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

aten = torch.ops.aten


class Rule(NamedTuple):
    write: Callable[..., Any]
    whole: bool
    """The operator should not be decomposed."""


RULES: dict[Any, Rule] = {}


def rule[F: Callable[..., Any]](*operators: OpOverload, whole: bool = False) -> Callable[[F], F]:
    def register(write: F) -> F:
        RULES.update(dict.fromkeys(operators, Rule(write, whole)))
        return write

    return register
