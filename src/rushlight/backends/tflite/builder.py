"""What rules add operators with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rushlight.backends.layout import Order, moves_between, row_major
from rushlight.backends.partitioning import need
from rushlight.backends.tflite.graph import (
    GREATEST,
    Operator,
    Quantization,
    Tensor,
    constant,
    integers,
)
from rushlight.backends.tflite.operand import Operand, Reshaped


def _reshaping(tensor: Tensor, shape: tuple[int, ...]) -> tuple[str, Tensor, Order | None]:
    # A scalar's shape would be an empty constant, which Vela refuses.
    return ("RESHAPE", tensor, shape) if shape else ("SQUEEZE", tensor, None)


class Builder:
    def __init__(self, check: Callable[[Operator], None] = lambda operator: None) -> None:
        """`check` raises `Declined` for an operator that the target lacks."""
        self._check = check
        self._made: dict[tuple[Any, ...], Tensor] = {}
        # These describe the PyTorch node being written.
        self.name = ""
        self.shape: tuple[int, ...] = ()
        self.wanted: Quantization | None = None
        """How its result is going to be quantized, if it is computed in integers."""
        self.rounded = True
        """PyTorch rounds it too. Otherwise it may hold only values that its input could."""

    def add(
        self,
        code: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[int],
        quantization: Quantization | None,
        **options: Any,
    ) -> Tensor:
        output = Tensor(tuple(shape), "int8" if quantization else "float32", quantization)
        output.name, output.producer = self.name, Operator(code, list(inputs), output, options)
        self._check(output.producer)
        return output

    def result(
        self, code: str, inputs: Sequence[Tensor | None], order: Order, **options: Any
    ) -> Operand:
        """Add the operator that computes the node's result, with its axes in `order`."""
        sizes = [self.shape[dim] for dim in order]
        return Operand(self.add(code, inputs, sizes, self.wanted, **options), self.shape, order)

    def amended(self, tensor: Tensor, inputs: Any = None, **options: Any) -> Tensor:
        """The result of `tensor`'s producer, given other inputs or options."""
        old = tensor.producer
        assert old is not None
        shape, quantization = tensor.shape, tensor.quantization
        return self.add(
            old.code, inputs or old.inputs, shape, quantization, **old.options | options
        )

    def tensor(self, x: Operand, order: Order | None = None) -> Tensor:
        """`x` with its axes in `order`, by default the one that it has."""
        order = x.order if order is None else order
        if x.is_constant:
            return self._constant(x, order)
        if x.is_in(order):
            return self._reshaped(x.tensor, x.sizes(order))
        source, moves = self._reshaped(x.tensor, x.sizes()), moves_between(x.order, order)
        return self._once("TRANSPOSE", source, moves, x.sizes(order), x.quantization)

    def view(self, x: Operand | Reshaped, shape: Sequence[int]) -> Operand:
        source = x.source if isinstance(x, Reshaped) else x
        if viewed := source.viewed(shape):
            return viewed
        moved = self.tensor(source, row_major(source.rank))
        return Operand(moved, tuple(shape), row_major(len(shape)))

    def converted(self, x: Operand, quantization: Quantization | None) -> Operand:
        """`x` with another quantization, or with None as floats."""
        if x.quantization == quantization:
            return x
        if not x.is_constant:
            code = "QUANTIZE" if quantization else "DEQUANTIZE"
            return x._replace(tensor=self._once(code, x.tensor, None, x.tensor.shape, quantization))
        if quantization is None:
            return Operand.of(constant(x.real(), "float32"))
        stored = np.vectorize(quantization.stored)(x.real())
        return Operand.of(constant(stored, "int8", quantization))

    def copy(self, tensor: Tensor) -> Tensor:
        code, _, shape = _reshaping(tensor, tensor.shape)
        inputs = [tensor, *([integers(*shape)] if shape else [])]
        copied = self.add(code, inputs, tensor.shape, tensor.quantization)
        copied.dtype = tensor.dtype
        return copied

    def _constant(self, x: Operand, order: Order) -> Tensor:
        if x.quantization:
            need(len(x.quantization.scales) == 1, "its constant is quantized by channel")
        elif self.wanted:
            # Only a single number can be quantized here without changing it.
            size = float(np.abs(x.real()).max())
            need(np.ptp(x.real()) == 0 and np.isfinite(size), "its constant is not quantized")
            x = self.converted(x, Quantization.of((size or 1) / GREATEST))
        data = x.stored().transpose(order)
        return replace(x.tensor, shape=data.shape, data=data)

    def _reshaped(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return self._once(*_reshaping(tensor, shape), shape, tensor.quantization)

    def _once(
        self,
        code: str,
        source: Tensor,
        parameter: tuple[int, ...] | None,
        shape: tuple[int, ...],
        quantization: Quantization | None,
    ) -> Tensor:
        """A conversion, which all of its users share."""
        key = code, source, parameter, quantization
        if key not in self._made:
            inputs = [source] if parameter is None else [source, integers(*parameter)]
            self._made[key] = self.add(code, inputs, shape, quantization)
        return self._made[key]
