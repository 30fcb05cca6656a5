"""The type, sizes and dim order of stored bytes."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from rushlight.errors import InputError
from rushlight.formats.arrays import borrow_array, dense_dim_order, dim_order_of
from rushlight.formats.scalar_types import ScalarType, byte_size, numpy_dtype, scalar_type
from rushlight.formats.tables.declaration import Int32, UInt8

_MOST_AXES = 64  # as in NumPy


class TensorShapeDynamism(IntEnum):
    STATIC = 0
    DYNAMIC_BOUND = 1  # the stored sizes are upper bounds
    DYNAMIC_UNBOUND = 2


@dataclass
class TensorLayout:
    scalar_type: ScalarType
    sizes: list[Int32]
    dim_order: list[UInt8]

    @classmethod
    def from_tensor(cls, tensor: Any) -> TensorLayout:
        """The layout of a dense torch tensor or array."""
        array = borrow_array(tensor)
        if dense_dim_order(array) is None:
            raise InputError("the tensor is not contiguous: call .contiguous() on it first")
        # Axes of size 1 allow several orders. Programs store the strides' own, or channels-last.
        order = dim_order_of(array.strides) if array.size else tuple(range(array.ndim))
        channels_last = (0, *range(2, array.ndim), 1)
        may_be_last = array.ndim in (4, 5) and list(order) != sorted(order)
        if may_be_last and array.transpose(channels_last).flags.c_contiguous:
            order = channels_last
        return cls(scalar_type(array.dtype), list(array.shape), list(order))

    @property
    def nbytes(self) -> int:
        return byte_size(self.scalar_type, self.sizes)

    def fault(self) -> str | None:
        """Why no tensor can have this layout, as a phrase to follow the tensor's name."""
        rank = len(self.sizes)
        if rank > _MOST_AXES:
            return f"has {rank} axes, and no tensor can have over {_MOST_AXES}"
        if min(self.sizes, default=0) < 0:
            return f"has a negative size in {self.sizes}"
        if sorted(self.dim_order) != list(range(rank)):
            return f"has the dim order {self.dim_order!s:.80}, no permutation of its {rank} axes"
        if byte_size(self.scalar_type, [size or 1 for size in self.sizes]) >= 2**63:
            return f"has the sizes {self.sizes}, too large to address"
        return None

    def __str__(self) -> str:
        text = f"{numpy_dtype(self.scalar_type).name}{list(self.sizes)}"
        if list(self.dim_order) == sorted(self.dim_order):
            return text
        return f"{text} in dim order {list(self.dim_order)}"
