"""Standing in for PyTorch's functions and operators while it traces."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch._C import DispatchKey
from torch._decomp import decomposition_table


def _relay(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


@contextmanager
def redirected(function: Any, replacement: Callable[..., Any]) -> Iterator[None]:
    """Patching a module would miss a model that did `from module import function`."""
    own = function.__code__, function.__kwdefaults__
    function.__code__, function.__kwdefaults__ = _relay.__code__, {"_replacement": replacement}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = own


@contextmanager
def traced_as(kernels: dict[Any, Callable[..., Any]]) -> Iterator[None]:
    """Tracing runs an operator's Python kernels to learn its shapes, even if it stays whole."""
    keys = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd
    with ExitStack() as stack:
        # Fake tensors look here first.
        stack.enter_context(mock.patch.dict(decomposition_table, kernels))
        for operator, kernel in kernels.items():
            stack.enter_context(mock.patch.dict(operator.py_kernels, dict.fromkeys(keys, kernel)))
            stack.enter_context(mock.patch.dict(operator._dispatch_cache, clear=True))
        yield
