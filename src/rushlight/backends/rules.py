"""A backend's table of rules, which both converts a node and says why it cannot be converted.

A rule takes the builder and the operator's arguments in declared order, with an `Operand` for each
tensor. It adds to the graph and returns the result, or raises `Declined`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Rule(NamedTuple):
    write: Callable[..., Any]
    whole: bool = False
    """The operator should not be decomposed."""
    lazy: bool = False
    """Its input may be a reshape that has yet to be written."""


class Rules(dict[Any, Rule]):
    def add[F: Callable[..., Any]](self, *operators: Any, **options: bool) -> Callable[[F], F]:
        def register(write: F) -> F:
            self.update(dict.fromkeys(operators, Rule(write, **options)))
            return write

        return register
