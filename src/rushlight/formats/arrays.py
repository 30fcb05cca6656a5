"""Other libraries' tensors as NumPy arrays, and the order of their axes in memory."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rushlight.errors import InputError
from rushlight.formats.scalar_types import dtype_named


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__")


def borrow_array(value: Any) -> np.ndarray:
    """A view of a NumPy array, torch tensor or other DLPack object, which it keeps alive."""
    # A torch tensor can only exist once its owner has imported torch.
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            # As integers, since torch will not hand bfloat16 or float8 to NumPy.
            dtype = dtype_named(str(value.dtype))
            bits = getattr(torch, f"int{8 * dtype.itemsize}", value.dtype)
            return value.detach().resolve_conj().resolve_neg().view(bits).numpy().view(dtype)
        return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"cannot read this {type(value).__name__}'s memory: {error}") from error


def dense_strides(sizes: Sequence[int], dim_order: Sequence[int]) -> tuple[int, ...]:
    """The strides, in elements, of a tensor with no gaps. `dim_order` starts outermost."""
    strides, step = [0] * len(sizes), 1
    for axis in reversed(dim_order):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    return tuple(strides)


def dim_order_of(strides: Sequence[int]) -> tuple[int, ...]:
    """The axes by falling stride, with ties in their own order, as ExecuTorch has them."""
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def dense_dim_order(array: np.ndarray) -> tuple[int, ...] | None:
    """The dim order of an array, or None if its elements leave gaps or overlap."""
    if array.flags.c_contiguous:
        return tuple(range(array.ndim))
    order = dim_order_of(array.strides)
    return order if array.transpose(order).flags.c_contiguous else None
