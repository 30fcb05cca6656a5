"""Tensors as ExecuTorch's runtime has them: a type, sizes and a dim order over dense memory."""

import ctypes
import inspect
import math
import operator
from annotationlib import Format
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rushlight.errors import InputError
from rushlight.formats.arrays import borrow_array, dense_dim_order, dense_strides, is_array
from rushlight.formats.checks import member_of, require_type
from rushlight.formats.cord import byte_view
from rushlight.formats.layout import TensorLayout
from rushlight.formats.layout import TensorShapeDynamism as TensorShapeDynamism
from rushlight.formats.scalar_types import ScalarType, dtype_named, numpy_dtype, scalar_type

# DLPack's codes for the types that NumPy cannot export.
_DLPACK_CODES = {
    ScalarType.BFLOAT16: 4,
    ScalarType.COMPLEX32: 5,
    ScalarType.FLOAT8E4M3FN: 10,
    ScalarType.FLOAT8E4M3FNUZ: 11,
    ScalarType.FLOAT8E5M2: 12,
    ScalarType.FLOAT8E5M2FNUZ: 13,
}


class Tensor:
    """Made by `make_tensor` or `parse_tensor`."""

    def __init__(
        self, layout: TensorLayout, storage: np.ndarray | None, dynamism: TensorShapeDynamism
    ) -> None:
        """`storage` is a uint8 array of at least the layout's size; None or empty for no data."""
        self._layout = layout
        self._storage = np.empty(0, np.uint8) if storage is None else storage
        self._capacity = layout.nbytes
        self.dynamism = dynamism

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(self._layout.sizes)

    @property
    def dim_order(self) -> tuple[int, ...]:
        return tuple(self._layout.dim_order)

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return dense_strides(self.sizes, self.dim_order)

    @property
    def dtype(self) -> ScalarType:
        return self._layout.scalar_type

    @property
    def dim(self) -> int:
        return len(self.sizes)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    @property
    def data_ptr(self) -> int:
        """The address of the first element, or 0 if there is none."""
        return self._storage.ctypes.data if self.numel and self._storage.size else 0

    def numpy(self) -> np.ndarray:
        """A view of the elements."""
        if self._storage.size < self.nbytes:
            raise InputError(f"this tensor ({self._layout}) has no data")
        dtype = numpy_dtype(self.dtype)
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.sizes, dtype, self._storage, strides=strides)

    def resize(self, sizes: Iterable[int]) -> None:
        """Change the sizes within the original memory. No element is moved."""
        layout = TensorLayout(self.dtype, _integers(sizes, "sizes"), list(self.dim_order))
        refusal = f"cannot resize {self._layout} to {layout.sizes}"
        if len(layout.sizes) != self.dim:
            raise InputError(f"{refusal}: the number of axes is fixed")
        if fault := layout.fault():
            raise InputError(f"{refusal}: it {fault}")
        if self.dynamism == TensorShapeDynamism.STATIC and layout != self._layout:
            raise InputError(f"{refusal}: its shape is static")
        if layout.nbytes > self._capacity:
            raise InputError(f"{refusal}: it needs {layout.nbytes:,} bytes, of {self._capacity:,}")
        self._layout = layout

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        array = self.numpy()
        if self.dtype not in _DLPACK_CODES:
            return array.__dlpack__(**options)
        capsule = array.view(f"u{array.itemsize}").__dlpack__(**options)
        _set_dlpack_type(capsule, _DLPACK_CODES[self.dtype])
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._storage.__dlpack_device__()

    def __repr__(self) -> str:
        return f"<Tensor {self._layout}>"


def _set_dlpack_type(capsule: Any, code: int) -> None:
    pointer, text, capsule_type = ctypes.c_void_p, ctypes.c_char_p, ctypes.py_object
    name = ctypes.PYFUNCTYPE(text, capsule_type)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    find = ctypes.PYFUNCTYPE(pointer, capsule_type, text)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    # A versioned capsule has a version, two pointers and flags before its DLTensor, in
    # which a pointer, the device and the rank come before the type.
    word = ctypes.sizeof(pointer)
    tensor = find(capsule, name) + (16 + 2 * word if name == b"dltensor_versioned" else 0)
    ctypes.c_uint8.from_address(tensor + word + 12).value = code


def make_tensor(
    sizes: Iterable[int] | None = None,
    data: Any = None,
    dim_order: Iterable[int] | None = None,
    strides: Iterable[int] | None = None,
    dtype: Any = None,
    dynamism: TensorShapeDynamism = TensorShapeDynamism.DYNAMIC_BOUND,
    deleter: Callable[..., object] | None = None,
) -> Tensor:
    """A tensor over `data`, which gives the elements in their order in memory.

    Arrays and raw bytes are borrowed, and may be longer than needed; lists are copied.
    `dtype` is a ScalarType or its number, or a NumPy or torch type. `deleter` is called, with
    `data` if it needs an argument, once nothing refers to the tensor's memory.
    """
    wanted = None if dtype is None else _as_scalar_type(dtype)
    array = _as_array(data, wanted)
    if sizes is None:
        if array is None:
            raise InputError("a tensor needs sizes or data")
        sizes = [array.size]
    shape = _integers(sizes, "sizes")
    steps = _integers(strides, "strides")
    order = _integers(dim_order, "dim_order")
    if steps and len(steps) != len(shape):
        raise InputError(f"the strides {steps} do not have the length of the sizes {shape}")
    order = order or _infer_dim_order(shape, steps, array)
    if wanted is None:
        wanted = ScalarType.FLOAT if array is None else scalar_type(array.dtype)
    layout = TensorLayout(wanted, shape, order)
    if fault := layout.fault():
        raise InputError(f"the tensor {fault}")
    _check_strides(layout, steps)
    storage = np.empty(0, np.uint8)
    if array is not None:
        storage = _storage_of(array, layout, exact=isinstance(data, list | tuple | range))
    dynamism = member_of(TensorShapeDynamism, dynamism, "dynamism")
    if deleter is not None:
        require_type(deleter, Callable, "deleter", "callable")
        storage = np.asarray(_Loan(storage, data, deleter))
    return Tensor(layout, storage, dynamism)


def _integers(values: Iterable[int] | None, what: str) -> list[int]:
    try:
        return [] if values is None else [operator.index(value) for value in values]
    except TypeError:
        raise InputError(f"{what} must be a sequence of integers, got {values!r:.80}") from None


def _as_scalar_type(dtype: Any) -> ScalarType:
    if isinstance(dtype, int | np.integer):
        return member_of(ScalarType, dtype, "dtype")
    return scalar_type(dtype if isinstance(dtype, type | np.dtype) else dtype_named(str(dtype)))


def _as_array(data: Any, wanted: ScalarType | None) -> np.ndarray | None:
    if data is None:
        return None
    if is_array(data):
        return borrow_array(data)
    if isinstance(data, list | tuple | range | int | float | complex | np.generic):
        try:
            return np.array(data)
        except ValueError as error:
            raise InputError(f"the data is not a regular list of numbers: {error}") from None
    raw = byte_view(data)
    if memoryview(data).format != "B":  # a buffer with a type of its own, such as array.array
        return np.asarray(data)
    dtype = numpy_dtype(ScalarType.FLOAT if wanted is None else wanted)
    return np.frombuffer(raw, dtype, len(raw) // dtype.itemsize)


def _infer_dim_order(sizes: list[int], strides: list[int], array: np.ndarray | None) -> list[int]:
    if strides:
        # An axis of size 1 has the same stride as the axis just outside it.
        return sorted(range(len(sizes)), key=lambda axis: (-strides[axis], sizes[axis] <= 1))
    # A channels-last or transposed array can only be borrowed in its own order.
    own_order = array is not None and list(array.shape) == sizes and dense_dim_order(array)
    return list(own_order or range(len(sizes)))


def _check_strides(layout: TensorLayout, given: list[int]) -> None:
    dense = dense_strides(layout.sizes, layout.dim_order)
    if any(size != 1 and a != b for size, a, b in zip(layout.sizes, given, dense, strict=False)):
        raise InputError(
            f"the sizes {layout.sizes} in dim order {layout.dim_order} have the strides "
            f"{list(dense)}, not {given}"
        )


def _storage_of(array: np.ndarray, layout: TensorLayout, exact: bool) -> np.ndarray:
    """The bytes of the array's first elements, converted if need be."""
    count, dtype = math.prod(layout.sizes), numpy_dtype(layout.scalar_type)
    if array.size < count or (exact and array.size > count):
        raise InputError(f"{layout} has {count:,} elements, and the data has {array.size:,}")
    if not array.flags.c_contiguous and list(array.shape) == layout.sizes:
        array = array.transpose(layout.dim_order)
    if not array.flags.c_contiguous:
        raise InputError(f"the array's memory is not laid out as {layout}: make it contiguous")
    elements = array.reshape(-1)[:count]
    if elements.dtype != dtype:
        if count and _category(elements.dtype) > _category(dtype):
            raise InputError(f"cannot convert {elements.dtype} to {dtype}: values would be lost")
        with np.errstate(over="ignore"):
            elements = elements.astype(dtype)
    return elements.view(np.uint8)


def _category(dtype: np.dtype) -> int:
    """Bool, integer, float or complex. `torch.can_cast` allows no step down this list."""
    name = numpy_dtype(scalar_type(dtype)).name
    return next(i for i, word in enumerate(("bool", "int", "float", "complex")) if word in name)


class _Loan:
    """The base of every view of some memory, which therefore goes when the last of them does."""

    def __init__(self, storage: np.ndarray, data: Any, deleter: Callable[..., object]) -> None:
        self.__array_interface__ = storage.__array_interface__
        self._storage = storage
        self._deleter = deleter
        self._arguments = (data,) if _needs_argument(deleter) else ()

    def __del__(self) -> None:
        del self._storage  # first, or the deleter could not close a mapping
        self._deleter(*self._arguments)


def _needs_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind()
    except TypeError:
        return True
    except ValueError:  # some built-in methods, such as mmap's close, have no signature
        pass
    return False
