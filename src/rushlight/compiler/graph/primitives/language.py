"""The kernel language, as definitions and routines see it. A back end implements it."""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any, Protocol, Self

from rushlight.compiler.dtypes import INT64, DType
from rushlight.compiler.graph import primitives

type Operand = Value | float


class Value(primitives.Element):
    """A scalar or a vector in generated code. A scalar beside a vector is broadcast."""

    __slots__ = ()
    function: Function
    dtype: DType
    lanes: int
    literal: float | None
    """Its number, if it is a constant."""

    def astype(self, dtype: DType) -> Self:
        return primitives.convert(self, dtype)

    def bitcast(self, dtype: DType) -> Self:
        return primitives.bitcast(self, dtype)

    @abstractmethod
    def broadcast(self, lanes: int) -> Self: ...
    @abstractmethod
    def any(self) -> Self: ...
    @abstractmethod
    def parts(self) -> tuple[Self, Self]:
        """Of a complex number, the real and the imaginary."""


class Pointer(Protocol):
    @property
    def function(self) -> Function: ...
    @property
    def dtype(self) -> DType: ...
    def load(self, lanes: int = 1) -> Value: ...
    def __add__(self, elements: Any) -> Pointer: ...
    def __getitem__(self, position: Any) -> Value: ...
    def __setitem__(self, position: Any, value: Any) -> None: ...


class Variable(Protocol):
    def get(self) -> Value: ...
    def set(self, value: Any) -> None: ...


class Function(Protocol):
    def constant(self, number: float, dtype: DType = INT64, lanes: int = 1) -> Value: ...
    def variable(self, initial: Any) -> Variable: ...
    def lanes_of(self, dtype: DType) -> int: ...
    def loop(self, start: Any, stop: Any) -> AbstractContextManager[Value]: ...
    def when(self, condition: Any) -> AbstractContextManager[None]: ...
    def forever(self) -> AbstractContextManager[Any]: ...
    def jump(self, label: Any) -> None: ...


def variable(initial: Value) -> Variable:
    return initial.function.variable(initial)


def aligned(*operands: Operand) -> list[Any]:
    """The operands as values of one type and length."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    function, dtype = values[0].function, values[0].dtype
    lanes = max(value.lanes for value in values)
    assert all(value.dtype == dtype for value in values), [value.dtype for value in values]
    return [
        each.broadcast(lanes) if isinstance(each, Value) else function.constant(each, dtype, lanes)
        for each in operands
    ]
