"""Embeddings and matmuls whose weights are stored as bytes, with scales for each row."""

from collections.abc import Callable

from rushlight.compiler.dtypes import FLOAT32, INT8, UINT8, DType
from rushlight.compiler.graph.expression import Expr, apply, as_expr
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Shape, Tensor, compute
from rushlight.compiler.graph.operators.conditions import checked_index, require
from rushlight.compiler.graph.operators.elementwise import dtype_named
from rushlight.compiler.graph.operators.linear import linear, matmul
from rushlight.compiler.graph.operators.quantized import by_element, decomposed
from rushlight.compiler.graph.operators.registry import Declared, operator
from rushlight.compiler.graph.operators.views import converted
from rushlight.compiler.graph.primitives import primitive
from rushlight.compiler.graph.primitives.language import Value
from rushlight.compiler.graph.quantization import dequantized, nibble


def _by_groups(
    shape: Shape,
    stored: Callable[[Index, Index], Expr],
    scales: Tensor,
    zeros: Tensor | None,
    dtype: DType,
    four_bits: bool = False,
) -> Tensor:
    """A matrix with a scale for each row, or for each of a row's equal groups."""
    require(scales.rank in (1, 2), f"the scales must have rank 1 or 2, not {scales.rank}")
    groups, width = (*scales.shape, 1)[1], shape[1]
    require(isinstance(groups, int) and groups > 0, "the scales need a fixed count of groups")
    blocks = (1, width // groups)
    scale, zero = (by_element(each, shape, blocks) for each in (scales, zeros))
    return compute(shape, dtype, lambda *i: dequantized(stored(*i), scale(*i), zero(*i), four_bits))


def _unpacked_shape(packed: Tensor, per_byte: int) -> Shape:
    require(packed.rank == 2, f"the weights must have rank 2, not {packed.rank}")
    wanted = (UINT8,) if per_byte > 1 else (INT8, UINT8)
    require(packed.dtype in wanted, f"the weights must be {wanted[0]}, not {packed.dtype}")
    return packed.shape[0], packed.shape[1] * per_byte


@operator("rushlight::dequantize_int4.out")
def dequantize_int4(packed: Tensor, scales: Tensor) -> Tensor:
    """Each byte holds two values plus 8, the even column in its low half."""
    return _by_groups(
        _unpacked_shape(packed, 2),
        lambda row, column: nibble(packed[row, column // 2], column % 2),
        *(scales, None, FLOAT32),
        four_bits=True,
    )


@primitive()
def _two_bits(byte: Value, shift: Value) -> Value:
    return ((byte >> shift.astype(byte.dtype)) & 3).astype(INT8) - 2


def _register_embedding(name: str, per_byte: int, unpack: Callable[[Expr, Index], Expr]) -> None:
    @decomposed(f"embedding_{name}.out", f"embedding_{name}.dtype_out")
    def look_up(
        packed: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        least: int,
        greatest: int,
        ids: Tensor,
        dtype: int | None = None,
        *,
        out: Declared,
    ) -> Tensor:
        table = _by_groups(
            _unpacked_shape(packed, per_byte),
            lambda row, column: unpack(packed[row, column // per_byte], column % per_byte),
            *(scales, zeros, out.dtype),
            four_bits=per_byte == 2,
        )
        rows, width = table.shape
        return compute(
            (*ids.shape, width),
            out.dtype,
            lambda *i: table.inlined((checked_index(ids[i[:-1]], rows), i[-1])),
        )


_register_embedding("byte", 1, lambda byte, part: byte)
_register_embedding("4bit", 2, lambda byte, part: nibble(byte, 1 - part))
_register_embedding(
    "2bit", 4, lambda byte, part: apply(_two_bits, byte, as_expr(part * 2), dtype=INT8)
)


@decomposed("mixed_linear.out")
def mixed_linear(
    x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None, dtype: int | None
) -> Tensor:
    matrix = _by_groups(_unpacked_shape(weight, 1), lambda *i: weight[i], scales, zeros, x.dtype)
    return converted(linear(x, matrix, None), dtype_named(dtype, x.dtype))


@decomposed("mixed_mm.out")
def mixed_matmul(x: Tensor, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """The scales belong to the weight's rows, which the matmul sums over."""
    matrix = _by_groups(_unpacked_shape(weight, 1), lambda *i: weight[i], scales, zeros, x.dtype)
    return matmul(x, matrix)
