"""Delegates and custom operators: Python that runs between compiled regions."""

import ctypes
import math
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from rushlight.compiler.artifact import Callback, Port
from rushlight.errors import ExecutionError, InputError, UnsupportedError
from rushlight.formats.arrays import borrow_array, is_array
from rushlight.formats.scalar_types import dtype_named


class Backend(Protocol):
    def load(self, payload: bytes, compile_specs: list[Any]) -> Callable[..., Any]:
        """A function from the input arrays to a list of output arrays."""


_backends: dict[str, Backend] = {}
_operators: dict[str, Callable[..., Any]] = {}
# The modules that stand in for NPUs, imported only for a file that has one.
_BUILT_IN = {
    "EthosUBackend": "rushlight.backends.tflite.host",
    "NeutronBackend": "rushlight.backends.tflite.host",
    "NeutronTFLiteBackend": "rushlight.backends.nxp.host",
}


def register_backend(backend_id: str, backend: Backend) -> None:
    """Supply the running side of a delegate, for the programs loaded from now on."""
    if not callable(getattr(backend, "load", None)):
        raise InputError(f"the backend {backend_id!r} needs a method load(payload, compile_specs)")
    _backends[backend_id] = backend


def register_operator(name: str, function: Callable[..., Any]) -> None:
    """Supply a custom operator, as "namespace::name" or with its overload after a dot.

    `function` takes the operator's arguments, tensors as arrays, and returns an array or a list.
    """
    if not isinstance(name, str) or "::" not in name or not callable(function):
        raise InputError(f"an operator needs a name like 'mine::op' and a function, not {name!r}")
    _operators[name] = function


def _lookup(registry: dict[str, Any], group: str, names: list[str]) -> Any:
    for name in names:
        if name in registry:
            return registry[name]
    from importlib.metadata import entry_points

    offered = (point for name in names for point in entry_points(group=group, name=name))
    return next((point.load() for point in offered), None)


def is_supplied(callback: Callback) -> bool:
    """Whether something is registered, or installed, to run it."""
    if callback.payload is not None:
        return callback.name in backend_names()
    return not operator_names().isdisjoint([callback.name, callback.name.partition(".")[0]])


def backend_names() -> list[str]:
    return sorted({"XnnpackBackend", *_BUILT_IN, *_backends, *_offered("rushlight.backends")})


def operator_names() -> set[str]:
    from rushlight.compiler.graph.operators import OPERATORS

    return {*OPERATORS, *_operators, *_offered("rushlight.operators")}


def _offered(group: str) -> set[str]:
    from importlib.metadata import entry_points

    return entry_points(group=group).names


def resolve(callback: Callback, payload: bytes | None) -> Callable[..., Any]:
    if payload is None:
        names = [callback.name, callback.name.partition(".")[0]]
        if function := _lookup(_operators, "rushlight.operators", names):
            return function
        raise UnsupportedError(
            f"{callback.origin} is a custom operator that is not registered; "
            f"call rushlight.runtime.register_operator({names[1]!r}, function) first"
        )
    backend = _lookup(_backends, "rushlight.backends", [callback.name])
    if backend is None and callback.name in _BUILT_IN:
        backend = import_module(_BUILT_IN[callback.name])
    if backend is None:
        raise UnsupportedError(
            f"{callback.origin} has no backend to run it; install its package, or "
            f"call rushlight.runtime.register_backend({callback.name!r}, backend) first"
        )
    from rushlight.formats.schema import CompileSpec

    try:
        return backend.load(payload, [CompileSpec(*spec) for spec in callback.compile_specs])
    except UnsupportedError as error:
        raise UnsupportedError(f"{callback.origin} cannot run here: {error}") from error
    except Exception as error:
        raise ExecutionError(f"{callback.origin} failed to load: {error}") from error


def resolve_on_use(callback: Callback, payload: bytes | None) -> Callable[..., Any]:
    resolved = cache(partial(resolve, callback, payload))
    return lambda *arguments: resolved()(*arguments)


def current_shape(port: Port, context: np.ndarray | memoryview) -> tuple[int, ...]:
    shape = list(port.shape)
    for axis, slot in enumerate(port.size_slots):
        if slot is not None:
            shape[axis] = int(context[slot])
    return tuple(shape)


class Dispatcher:
    """What generated code calls. That code undoes its work before an exception goes further."""

    def __init__(
        self, callbacks: list[tuple[Callback, Callable[..., Any]]], context: np.ndarray
    ) -> None:
        self._callbacks, self._context = callbacks, context

    def __call__(self, number: int) -> None:
        callback, function = self._callbacks[number]
        try:
            returned = function(*self._argument(list(callback.arguments)))
            results = returned if isinstance(returned, list | tuple) else [returned]
            if len(results) != len(callback.results):
                raise ValueError(f"it gave {len(results)} results, not {len(callback.results)}")
            for port, result in zip(callback.results, results, strict=True):
                if not is_array(result) and not isinstance(result, np.generic):
                    raise ValueError(f"{port.name} must be an array, not {type(result).__name__}")
                self._receive(port, borrow_array(result))
        except Exception as error:
            raise ExecutionError(f"{callback.origin}: it failed: {error}") from error

    def _array(self, port: Port) -> np.ndarray:
        dtype, shape = dtype_named(port.dtype or ""), current_shape(port, self._context)
        memory = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
        return np.ndarray(
            shape, dtype, memoryview(memory.from_address(int(self._context[port.slot])))
        )

    def _argument(self, port: Port | list[Any]) -> Any:
        if isinstance(port, list):
            return [self._argument(each) for each in port]
        if port.dtype is None:
            return port.value
        # A copy, since the function may keep it or change it.
        return self._array(port).item() if port.scalar else self._array(port).copy()

    def _receive(self, port: Port, result: np.ndarray) -> None:
        axes = list(zip(result.shape, port.shape, port.size_slots, strict=False))
        fits = all(size <= bound if slot else size == bound for size, bound, slot in axes)
        if result.dtype.name != port.dtype or result.ndim != len(port.shape) or not fits:
            raise ValueError(
                f"{port.name} is {result.dtype}{list(result.shape)}, "
                f"but the program expects {port.dtype}{list(port.shape)}"
            )
        for size, _, slot in axes:
            if slot is not None:
                self._context[slot] = size
        self._array(port)[...] = result
