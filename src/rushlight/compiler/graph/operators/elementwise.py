"""Broadcasting and type promotion, as PyTorch does them."""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from rushlight.compiler.dtypes import (
    BOOL,
    COMPLEX64,
    FLOAT32,
    INT64,
    DType,
    complex_type,
    is_complex,
    is_float,
    working_type,
)
from rushlight.compiler.graph.expression import Expr, Operand, as_expr, rounded
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Shape, Tensor, compute
from rushlight.compiler.graph.operators.conditions import require, require_equal
from rushlight.formats.scalar_types import ScalarType, numpy_dtype

type Scalar = Operand
type Argument = Tensor | Scalar


def dtype_named(number: int | None, default: DType) -> DType:
    """The type that a `dtype` argument names."""
    if number is None:
        return default
    require(number in list(ScalarType), f"there is no element type {number}")
    return supported(numpy_dtype(ScalarType(number)))


def supported(dtype: DType) -> DType:
    known = dtype.kind in "biu" or is_float(dtype) or is_complex(dtype)
    require(known, f"tensors of type {dtype} are not supported")
    return dtype


def _category(dtype: DType) -> int:
    return 3 if is_complex(dtype) else 2 if is_float(dtype) else int(dtype != BOOL)


def promoted(a: DType, b: DType) -> DType:
    if {_category(a), _category(b)} == {2, 3}:
        return np.promote_types(complex_type(a), complex_type(b))
    if a == b or _category(a) != _category(b):
        return max(a, b, key=_category)
    return np.promote_types(*map(working_type, (a, b)))


def type_of(argument: Argument) -> DType:
    if isinstance(argument, Tensor):
        return argument.dtype
    if isinstance(argument, Expr):
        return (BOOL, INT64, FLOAT32, COMPLEX64)[_category(argument.dtype)]
    if isinstance(argument, complex):
        return COMPLEX64
    return BOOL if isinstance(argument, bool) else FLOAT32 if isinstance(argument, float) else INT64


def common_type(*arguments: Argument) -> DType:
    """Scalars yield to tensors of their category, and so do tensors with no dimensions."""
    ranks: list[list[DType]] = [[], [], []]
    for each in arguments:
        ranks[2 if not isinstance(each, Tensor) else int(not each.shape)].append(type_of(each))
    return reduce(_outranking, (reduce(promoted, types) for types in ranks if types))


def _outranking(first: DType, second: DType) -> DType:
    """`first` keeps its precision, unless `second` is of a higher category."""
    if is_float(first) and is_complex(second):
        return complex_type(first)
    return max(first, second, key=_category)


def float_type(*arguments: Argument) -> DType:
    dtype = common_type(*arguments)
    return dtype if is_float(dtype) else FLOAT32


def broadcast_shape(*arguments: Argument) -> Shape:
    shapes = [each.shape for each in arguments if isinstance(each, Tensor)]
    result: list[Index] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size != 1:
                require_equal(result[dim], size, f"the operands' sizes on axis {dim}")
    return tuple(result)


def element(argument: Argument, indices: Sequence[Index], dtype: DType) -> Expr:
    """An argument's element, broadcast to `indices` and converted for arithmetic on `dtype`."""
    if not isinstance(argument, Tensor):
        return as_expr(argument, working_type(dtype))
    value = argument[indices[len(indices) - argument.rank :]]
    if argument.dtype == dtype or (not argument.shape and is_float(argument.dtype)):
        return as_expr(value, working_type(dtype))
    return rounded(value, dtype)


def elementwise(
    function: Callable[..., Expr],
    *arguments: Argument,
    dtype: DType | None = None,
    result: DType | None = None,
) -> Tensor:
    """Apply `function` to the arguments' elements in `dtype`, by default their common type."""
    common = common_type(*arguments) if dtype is None else dtype
    return compute(
        broadcast_shape(*arguments),
        common if result is None else result,
        lambda *i: function(*(element(each, i, common) for each in arguments)),
    )


def unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """With the signature that a file's arguments are checked against."""

    def on_tensor(x: Tensor) -> Tensor:
        return function(x)

    return on_tensor


def binary(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def on_pair(a: Argument, b: Argument) -> Tensor:
        return function(a, b)

    return on_pair


def floating(function: Callable[..., Expr], *arguments: Argument) -> Tensor:
    """As `elementwise`, with integers promoted to float."""
    return elementwise(function, *arguments, dtype=float_type(*arguments))
