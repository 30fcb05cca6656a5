"""Tensors as PyTorch sees them, over TFLite tensors that may hold their axes in another order.

A permutation or a reshape only changes the description. An operator is added when a user needs
the elements somewhere else, so pictures stay channels-last from one end of a graph to the other.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from rushlight.backends.layout import CHANNELS_LAST, Order, after_permute, moves_between, row_major
from rushlight.backends.tflite.graph import Quantization, Tensor


class Operand(NamedTuple):
    tensor: Tensor
    """Holds the elements with their axes in `order`, under any shape."""
    shape: tuple[int, ...]
    order: Order

    @classmethod
    def of(cls, tensor: Tensor, order: Order | None = None) -> Operand:
        order = order or row_major(len(tensor.shape))
        return cls(tensor, tuple(tensor.shape[order.index(d)] for d in range(len(order))), order)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def quantization(self) -> Quantization | None:
        return self.tensor.quantization

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    def sizes(self, order: Order | None = None) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in (self.order if order is None else order))

    def is_in(self, order: Order) -> bool:
        """Axes of size 1 can go anywhere without moving an element."""
        ours, theirs = ([d for d in each if self.shape[d] > 1] for each in (self.order, order))
        return ours == theirs

    def permuted(self, dims: Sequence[int]) -> Operand:
        return Operand(self.tensor, self.sizes(tuple(dims)), after_permute(self.order, dims))

    def viewed(self, shape: Sequence[int]) -> Operand | None:
        """The same memory under another shape, if no element has to move."""
        try:
            strides = self.outline().view(tuple(shape)).stride()
        except RuntimeError:
            return None
        order = tuple(sorted(range(len(shape)), key=lambda dim: -strides[dim]))
        result = Operand(self.tensor, tuple(shape), order)
        usual = [row_major(len(shape)), *([CHANNELS_LAST] if len(shape) == 4 else [])]
        choices = [each for each in (*usual, order) if result.is_in(each)]
        return result._replace(
            order=min(choices, key=lambda each: result.sizes(each) != self.tensor.shape)
        )

    def outline(self) -> torch.Tensor:
        """A tensor with this shape and these strides, and no data."""
        return torch.empty_permuted(self.shape, self.order, device="meta")

    def stored(self) -> np.ndarray:
        """A constant's elements, as they are kept."""
        assert self.tensor.data is not None
        return self._restored(self.tensor.data)

    def scales(self) -> np.ndarray:
        """The scale of each element of a quantized constant."""
        assert self.quantization is not None
        scales, _, axis = self.quantization
        sizes = [-1 if dim == axis else 1 for dim in range(len(self.tensor.shape))]
        spread = np.array(scales, np.float32).reshape(sizes)
        return self._restored(np.broadcast_to(spread, self.tensor.shape))

    def real(self) -> np.ndarray:
        """The numbers that a constant stands for."""
        if self.quantization is None:
            return self.stored()
        return (self.stored().astype(np.float32) - self.quantization.zero) * self.scales()

    def _restored(self, data: np.ndarray) -> np.ndarray:
        return data.reshape(self.sizes()).transpose(moves_between(self.order, row_major(self.rank)))


class Reshaped(NamedTuple):
    """A reshape that would need a transpose first, which a linear layer's weights may absorb."""

    source: Operand
    shape: tuple[int, ...]

    @property
    def quantization(self) -> Quantization | None:
        return self.source.quantization

    def as_rows(self) -> tuple[Operand, np.ndarray] | None:
        """The memory as a matrix, and which column each of its columns should have been."""
        x, width = self.source, self.shape[-1]
        for split in range(x.rank):
            inner = [dim for dim in x.order if dim >= split]
            if math.prod(x.shape[split:]) == width and x.is_in((*range(split), *inner)):
                columns = np.arange(width).reshape(x.shape[split:])
                rows = Operand(x.tensor, (math.prod(self.shape[:-1]), width), (0, 1))
                return rows, columns.transpose([dim - split for dim in inner]).reshape(-1)
        return None
