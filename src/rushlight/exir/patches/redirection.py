"""The ways to stand in for one of PyTorch's functions or operators, each for a `with` block."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch.fx._symbolic_trace import _Patcher

type Function = Callable[..., Any]
type Context = AbstractContextManager[Any]


@contextmanager
def together(contexts: Iterable[Context]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def assigned(owner: Any, **values: Any) -> Context:
    """Set attributes for every thread, whether or not they exist."""
    return mock.patch.multiple(owner, create=True, **values)


def wrapped(owner: Any, **wrappers: Function) -> Context:
    """For every thread. A wrapper takes the original function ahead of the call's arguments."""

    def around(wrapper: Function, original: Function) -> Function:
        return lambda *args, **kwargs: wrapper(original, *args, **kwargs)

    stand_ins = {name: around(each, getattr(owner, name)) for name, each in wrappers.items()}
    return assigned(owner, **stand_ins)


@contextmanager
def in_this_thread(original: Function, replacement: Function) -> Iterator[Function]:
    """A function that is the replacement here, and the original in other threads and afterwards."""
    threads = [threading.current_thread()]

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        # Dynamo traces the bodies of branches and loops, and cannot follow a question of threads.
        is_here = torch.compiler.is_dynamo_compiling() or threading.current_thread() in threads
        return (replacement if is_here else original)(*args, **kwargs)

    try:
        yield either
    finally:
        threads.clear()


@contextmanager
def replaced(owner: Any, name: str, replacement: Function) -> Iterator[None]:
    """Patch a function of a module or a class, for this thread alone."""
    with (
        in_this_thread(getattr(owner, name), replacement) as either,
        mock.patch.object(owner, name, either),
    ):
        yield


@contextmanager
def tracing_only_this_thread() -> Iterator[None]:
    """PyTorch's tracer patches `nn.Module`, and would take other threads' calls for the model's."""
    patch_method = _Patcher.patch_method

    def patch_here(patcher: Any, cls: type, name: str, new_fn: Function, **options: Any) -> None:
        either = stack.enter_context(in_this_thread(getattr(cls, name), new_fn))
        patch_method(patcher, cls, name, either, **options)

    with ExitStack() as stack, replaced(_Patcher, "patch_method", patch_here):
        yield


def _relay(*args: Any, _replacement: Any, **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


@contextmanager
def redirected(function: Any, replacement: Function) -> Iterator[None]:
    """Patching a module would miss a model that did `from module import function`."""
    code, keywords = function.__code__, function.__kwdefaults__
    original = FunctionType(
        code, function.__globals__, argdefs=function.__defaults__, kwdefaults=keywords
    )
    with in_this_thread(original, replacement) as either:
        function.__code__, function.__kwdefaults__ = _relay.__code__, {"_replacement": either}
        try:
            yield
        finally:
            function.__code__, function.__kwdefaults__ = code, keywords


@contextmanager
def traced_as(kernels: dict[Any, Function]) -> Iterator[None]:
    """Tracing runs an operator's Python kernels to learn its shapes, even if it stays whole."""
    keys = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd
    with ExitStack() as stack:
        # Fake tensors look here first.
        stack.enter_context(mock.patch.dict(decomposition_table, kernels))
        for operator, kernel in kernels.items():
            stack.enter_context(mock.patch.dict(operator.py_kernels, dict.fromkeys(keys, kernel)))
            stack.enter_context(mock.patch.dict(operator._dispatch_cache, clear=True))
        yield
