"""Tracing works out the same few sizes and strides for every tensor. This does each once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

_OPERATIONS = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge")


@contextmanager
def remembering_size_arithmetic() -> Iterator[None]:
    operations: dict[str, Any] = {
        name: _remembering(getattr(SymNode, name)) for name in _OPERATIONS
    }
    with mock.patch.multiple(SymNode, **operations):
        yield


def _remembering(operation: Callable[..., SymNode]) -> Callable[..., SymNode]:
    results: dict[Any, SymNode] = {}

    def remembered(left: SymNode, right: SymNode) -> SymNode:
        if left.pytype is not int or getattr(right, "pytype", None) is not int:
            return operation(left, right)
        # A result belongs to the graph that was being traced when it was made.
        tracer = getattr(get_proxy_mode(), "tracer", None)
        key = tracer, id(left.shape_env), left.expr, right.expr
        if key not in results:
            results[key] = operation(left, right)
        return results[key]

    return remembered
