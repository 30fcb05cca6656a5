"""Quantizing and dequantizing. Layers that read dequantized operands become integer kernels."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rushlight.compiler.dtypes import FLOAT32, FLOAT64, INT8, INT32, INT64, UINT8, DType, is_float
from rushlight.compiler.graph.expression import GREATEST, Expr, Operand, cast, reduce, where
from rushlight.compiler.graph.index import Index, flatten, prod, unflatten
from rushlight.compiler.graph.method import Shape, Tensor, compute
from rushlight.compiler.graph.operators.conditions import dimension, require, require_equal
from rushlight.compiler.graph.operators.elementwise import Scalar, dtype_named, elementwise
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.compiler.graph.operators.views import reshape
from rushlight.compiler.graph.primitives.maths import at_least
from rushlight.compiler.graph.quantization import dequantized, quantized, round_within

type Parameter = Tensor | Scalar | None
type Blocks = Sequence[Index | None]
"""For each axis, how many neighbours share a scale and a zero point. None is the whole axis."""
type Rule = Callable[[Expr, Expr], tuple[Expr, Operand]]
"""A scale and a zero point, from the least and greatest values, which are taken to include 0."""

_EPSILON = float(np.finfo(np.float32).eps)
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def decomposed(*names: str) -> Callable:
    return operator(*(f"quantized_decomposed::{name}" for name in names))


def _grid(shape: Shape, blocks: Blocks) -> Shape:
    """How many blocks lie along each axis."""
    require_equal(len(blocks), len(shape), "the ranks of the block and the tensor")
    for size, block in zip(shape, blocks, strict=True):
        if block is not None and block != size:
            require(isinstance(block, int) and block > 0, f"a block cannot have size {block}")
            require_equal(size // block * block, size, "an axis and its whole blocks")
    return tuple(
        1 if block is None or block == size else size // block
        for size, block in zip(shape, blocks, strict=True)
    )


def by_element(parameter: Parameter, shape: Shape, blocks: Blocks) -> Callable[..., Operand]:
    """A function from an element's indices to its block's scale or zero point."""
    grid = _grid(shape, blocks)
    if not isinstance(parameter, Tensor):
        return lambda *i: 0 if parameter is None else parameter
    require_equal(parameter.count, prod(grid), "the counts of parameters and of blocks")
    table = parameter

    def element(*i: Index) -> Expr:
        at = [
            0 if n == 1 else k // (block or 1) for k, block, n in zip(i, blocks, grid, strict=True)
        ]
        return table[_regrouped(at, grid, table.shape)]

    return element


def _regrouped(at: Sequence[Index], grid: Shape, shape: Shape) -> list[Index]:
    """The same row-major position in another shape."""
    if [n for n in grid if n != 1] == [n for n in shape if n != 1]:
        moving = (k for k, n in zip(at, grid, strict=True) if n != 1)
        return [0 if n == 1 else next(moving) for n in shape]
    position = flatten(at, grid)
    return list(unflatten(position, shape))


def _whole(x: Tensor) -> Blocks:
    return [None] * x.rank


def _channels(x: Tensor, axis: int) -> Blocks:
    return [1 if dim == dimension(axis, x.rank) else None for dim in range(x.rank)]


def _rows(x: Tensor, group: Index | None = None) -> Blocks:
    require(x.rank > 0, "it takes rows, not a scalar")
    if isinstance(group, int) and isinstance(x.shape[-1], int):
        group = min(group, x.shape[-1])
    return [*[1] * (x.rank - 1), group]


def _limits(dtype: DType, least: int | None, greatest: int | None) -> tuple[int, int]:
    require(dtype.kind in "iu", f"quantized values must be integers, not {dtype}")
    whole = np.iinfo(dtype)
    least = whole.min if least is None else least
    greatest = whole.max if greatest is None else greatest
    fits = whole.min <= least <= greatest <= whole.max
    require(fits, f"{dtype} cannot hold the range from {least} to {greatest}")
    return least, greatest


def quantize(
    x: Tensor,
    blocks: Blocks,
    scale: Parameter,
    zero: Parameter,
    least: int | None,
    greatest: int | None,
    dtype: DType,
) -> Tensor:
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")
    limits = _limits(dtype, least, greatest)
    scales, zeros = (by_element(each, x.shape, blocks) for each in (scale, zero))
    return compute(
        x.shape, dtype, lambda *i: quantized(x[i], scales(*i), zeros(*i), *limits, dtype)
    )


def dequantize(
    x: Tensor,
    blocks: Blocks,
    scale: Parameter,
    zero: Parameter,
    least: int | None = None,
    greatest: int | None = None,
    dtype: DType = FLOAT32,
) -> Tensor:
    least, greatest = _limits(x.dtype, least, greatest)
    four_bits = (least, greatest) in ((-8, 7), (-7, 7))
    scales, zeros = (by_element(each, x.shape, blocks) for each in (scale, zero))
    return compute(x.shape, dtype, lambda *i: dequantized(x[i], scales(*i), zeros(*i), four_bits))


def _register(direction: Callable[..., Tensor]) -> None:
    """Each operator's trailing arguments name types, which its result declares too."""
    name = direction.__name__

    @decomposed(f"{name}_per_tensor.out", f"{name}_per_tensor.Tensor_out")
    def per_tensor(
        x: Tensor,
        scale: Parameter,
        zero: Parameter,
        least: int,
        greatest: int,
        *types: object,
        out: Declared,
    ) -> Tensor:
        return direction(x, _whole(x), scale, zero, least, greatest, out.dtype)

    @decomposed(f"{name}_per_channel.out")
    def per_channel(
        x: Tensor,
        scale: Tensor,
        zero: Parameter,
        axis: int,
        least: int,
        greatest: int,
        *types: object,
        out: Declared,
    ) -> Tensor:
        return direction(x, _channels(x, axis), scale, zero, least, greatest, out.dtype)

    @decomposed(f"{name}_per_token.out")
    def per_token(
        x: Tensor,
        scale: Tensor,
        zero: Tensor,
        least: int,
        greatest: int,
        *types: object,
        out: Declared,
    ) -> Tensor:
        return direction(x, _rows(x), scale, zero, least, greatest, out.dtype)

    @decomposed(f"{name}_per_channel_group.out")
    def per_group(
        x: Tensor,
        scale: Tensor,
        zero: Parameter,
        least: int,
        greatest: int,
        dtype: object,
        group: Index,
        *types: object,
        out: Declared,
    ) -> Tensor:
        return direction(x, _rows(x, group), scale, zero, least, greatest, out.dtype)

    @operator(f"torchao::{name}_affine.out")
    def per_block(
        x: Tensor,
        blocks: Blocks,
        scale: Tensor,
        zero: Tensor | None,
        dtype: object,
        least: int | None = None,
        greatest: int | None = None,
        *types: object,
        out: Declared,
    ) -> Tensor:
        present = zero if zero is not None and zero.count != 0 else None
        return direction(x, blocks, scale, present, least, greatest, out.dtype)


_register(quantize)
_register(dequantize)


def _parameters(
    x: Tensor, blocks: Blocks, rule: Rule, dtypes: tuple[DType, DType] = (FLOAT64, INT64)
) -> list[Tensor]:
    """A scale and a zero point for each block."""
    require(is_float(x.dtype), f"it takes floats, not {x.dtype}")
    grid = _grid(x.shape, blocks)
    extents = [size if n == 1 else b or 1 for size, b, n in zip(x.shape, blocks, grid, strict=True)]

    def reach(sign: Callable[[Expr], Expr], *i: Index) -> Expr:
        def element(*r: Index) -> Expr:
            at = [block * size + k for block, size, k in zip(i, extents, r, strict=True)]
            return sign(cast(x[at], FLOAT32))

        return at_least(reduce(GREATEST, extents, element), 0)

    low = compute(grid, FLOAT32, lambda *i: -reach(Expr.__neg__, *i))
    high = compute(grid, FLOAT32, partial(reach, lambda value: value))
    scale = compute(grid, dtypes[0], lambda *i: rule(low[i], high[i])[0])
    return [scale, compute(grid, dtypes[1], lambda *i: rule(low[i], high[i])[1])]


def _asymmetric(least: int, greatest: int, eps: float) -> Rule:
    def rule(low: Expr, high: Expr) -> tuple[Expr, Operand]:
        half_width = high * 0.5 - low * 0.5  # The whole could overflow.
        scale = at_least(half_width / ((greatest - least) / 2), eps)
        return scale, round_within(-low / scale, 0, greatest - least) + least

    return rule


def _symmetric(below: float, above: float, eps: float, zero: int) -> Rule:
    """The scale at which `below` and `above` steps from zero cover the values."""
    return lambda low, high: (
        at_least(at_least(-low / below, high / above), eps),
        zero,
    )


@decomposed("choose_qparams.Tensor_out")
def choose(x: Tensor, least: int, greatest: int, eps: float, dtype: int) -> list[Tensor]:
    return [reshape(p, (1,)) for p in _parameters(x, _whole(x), _asymmetric(least, greatest, eps))]


@decomposed("choose_qparams_symmetric.Tensor_out")
def choose_symmetric(x: Tensor, least: int, greatest: int, eps: float, dtype: int) -> list[Tensor]:
    half, zero = (greatest - least) / 2, 128 if dtype_named(dtype, INT8) == UINT8 else 0
    return [reshape(p, (1,)) for p in _parameters(x, _whole(x), _symmetric(half, half, eps, zero))]


@decomposed("choose_qparams_per_token.out")
def choose_per_token(x: Tensor, dtype: int) -> list[Tensor]:
    return _parameters(x, _rows(x), _symmetric(127, 127, 1e-5 / 127, 0))


@decomposed("choose_qparams_per_token_asymmetric.out")
def choose_per_token_asymmetric(x: Tensor, dtype: int) -> list[Tensor]:
    """Runtimes differ in the least scale. PyTorch's, 1e-7, would round a small row to zeros."""

    def rule(low: Expr, high: Expr) -> tuple[Expr, Operand]:
        scale, zero = _asymmetric(-128, 127, _SMALLEST_NORMAL)(low, high)
        # A row of zeros keeps PyTorch's, whose products are not subnormal and so slow.
        return where(low.eq(high), _EPSILON, scale), zero

    return _parameters(x, _rows(x), rule)


@operator("torchao::choose_qparams_affine.out")
def choose_per_block(
    x: Tensor,
    mapping: str,
    blocks: Blocks,
    dtype: int,
    least: int | None,
    greatest: int | None,
    eps: float | None,
    scale_dtype: int | None,
    zero_dtype: int | None,
    keepdim: bool = False,
) -> list[Tensor]:
    least, greatest = _limits(dtype_named(dtype, INT8), least, greatest)
    eps = _SMALLEST_NORMAL if eps is None else eps
    half, middle = (greatest - least) / 2, int((greatest + least + 1) / 2)
    rules = {
        "ASYMMETRIC": _asymmetric(least, greatest, eps),
        "SYMMETRIC": _symmetric(half, half, eps, middle),
        "SYMMETRIC_NO_CLIPPING_ERR": _symmetric(-least, greatest, eps, middle),
    }
    require(mapping in rules, f"the mapping must be one of {list(rules)}, not {mapping!r}")
    dtypes = dtype_named(scale_dtype, x.dtype), dtype_named(zero_dtype, INT32)
    parameters = _parameters(x, blocks, rules[mapping], dtypes)
    sizes = zip(parameters[0].shape, x.shape, strict=True)
    shape = [count for count, size in sizes if keepdim or count != 1 or size == 1]
    return [reshape(each, shape) for each in parameters]


@operator("rushlight::round_to_int8.out")
def round_to_int8(x: Tensor, group: int) -> Tensor:
    """`x` after a trip through int8. In each group along a row, the largest magnitude is 127."""
    require(x.dtype == FLOAT32, f"it takes float32, not {x.dtype}")
    require(group > 0, f"a group cannot have size {group}")
    blocks = [*_rows(x)[:-1], group]

    def scale(*i: Index) -> Expr:
        reach = reduce(GREATEST, [group], lambda r: abs(x[(*i[:-1], i[-1] * group + r)]))
        return at_least(reach / 127, _SMALLEST_NORMAL)

    scales = compute(_grid(x.shape, blocks), FLOAT32, scale)
    stored = quantize(x, blocks, scales, None, -127, 127, INT8)
    return dequantize(stored, blocks, scales, None)


@decomposed("add.out")
def add(
    a: Tensor,
    a_scale: float,
    a_zero: int,
    a_least: int,
    a_greatest: int,
    b: Tensor,
    b_scale: float,
    b_zero: int,
    b_least: int,
    b_greatest: int,
    scale: float,
    zero: int,
    least: int,
    greatest: int,
) -> Tensor:
    first = dequantize(a, _whole(a), a_scale, a_zero, a_least, a_greatest)
    second = dequantize(b, _whole(b), b_scale, b_zero, b_least, b_greatest)
    total = elementwise(Expr.__add__, first, second, dtype=FLOAT32)
    return quantize(total, _whole(total), scale, zero, least, greatest, a.dtype)
