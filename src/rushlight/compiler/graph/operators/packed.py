"""torchao's operators on weights of 1 to 8 bits, which the exporter packed for its Arm kernels.

Each describes the plain weights in terms of the packed bytes, so they are packed afresh at load.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import and_, or_
from typing import NamedTuple

from rushlight.compiler.dtypes import FLOAT32, INT8, INT32, UINT8
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Expr, apply, as_expr, cast, where
from rushlight.compiler.graph.index import Index
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import checked, checked_index, require
from rushlight.compiler.graph.operators.joining import concatenate
from rushlight.compiler.graph.operators.linear import linear
from rushlight.compiler.graph.operators.quantized import choose_per_block, dequantize, quantize
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.primitives import primitive
from rushlight.compiler.graph.primitives.language import Value
from rushlight.compiler.graph.quantization import dequantized, nibble
from rushlight.formats.schema import ScalarType

_HEADER_BYTES, _MAGIC = 64, 6712
_UNIVERSAL, _EMBEDDING, _KLEIDI = 1, 2, 3
_PANEL = 8
"""The rows of a linear layer that are packed together."""
_UNKNOWN = (
    "torchao packed these weights in an unknown way. Export again without its kernels: "
    "qmode 8da4w, and an embedding_quantize such as 4,32"
)

# By width, the bytes that hold values a, b, c... A letter is a bit, and the lowest is first.
# A value's bits come in rising order.
_BYTES = {
    1: "hgfedcba",
    2: "ddccbbaa",
    3: "bbbaaagg dddccchh fffeeehg",
    4: "aaaabbbb",
    5: "aaaaabbb cccccddd eeeeefff ggggghhh bbddffhh",
    6: "aaaaaadd bbbbbbdd ccccccdd",
    7: "aaaaaaah bbbbbbbh ccccccch dddddddh eeeeeeeh fffffffh gggggggh",
    8: "aaaaaaaa",
}
_BYTES_IN_CHUNKS_OF_64 = _BYTES | {
    1: "gecahfdb",
    5: "aaaaaccc bbbbbddd eeeeeggg fffffhhh ccddgghh",
}


@primitive()
def _gathered(chosen: Value, pattern: str, *stored: Value) -> Value:
    """The int8 whose letter has the number `chosen`."""
    letters = sorted(set(pattern) - {" "})
    result = stored[0]
    for number, letter in enumerate(letters):
        fields, width = [], 0
        for byte, bits in zip(stored, pattern.split(), strict=True):
            if count := bits.count(letter):
                fields.append((byte >> bits.index(letter) & (1 << count) - 1) << width)
                width += count
        result = primitives.where(chosen.eq(number), reduce(or_, fields), result)
    return result.astype(INT8) - (0 if width == 8 else 1 << width - 1)


class _Bytes(NamedTuple):
    """Offsets count from the end of the header."""

    tensor: Tensor

    @classmethod
    def of(cls, packed: Tensor) -> _Bytes:
        flat = packed.rank == 1 and packed.dtype == INT8 and isinstance(packed.count, int)
        require(flat, f"the packed weights must be int8[n], not {packed.dtype}{list(packed.shape)}")
        return cls(packed)

    @property
    def size(self) -> Index:
        return self.tensor.count - _HEADER_BYTES

    def byte(self, offset: Index) -> Expr:
        return cast(self.tensor[_HEADER_BYTES + offset], UINT8)

    def integer(self, offset: Index, size: int = 4) -> Expr:
        return reduce(or_, (cast(self.byte(offset + n), INT32) * 256**n for n in range(size)))

    def real(self, offset: Index, size: int = 4) -> Expr:
        """A float32, or in two bytes a bfloat16."""
        bits = self.integer(offset, size) * 256 ** (4 - size)
        return primitives.bitcast(bits, FLOAT32)

    def header(self, word: int) -> Expr:
        return self.integer(4 * word - _HEADER_BYTES)

    def vouched(self, scale: Expr, *words: Expr | int) -> Expr:
        """The scale, if the header starts as expected. Its bytes may not arrive until load."""
        same = (self.header(n).eq(word) for n, word in enumerate((_MAGIC, *words)))
        return where(checked(reduce(and_, same), _UNKNOWN), scale, 0)

    def value(self, start: Index, bits: int, chunk: int, position: Index) -> Expr:
        """One of a run of chunks. Each letter stands for a vector of neighbouring values."""
        pattern = (_BYTES_IN_CHUNKS_OF_64 if chunk == 64 else _BYTES)[bits]
        count = len(pattern.split())
        letters = count * 8 // bits
        lanes = 1 if (letters, chunk) == (8, 32) else min(16, chunk // letters)
        first = start + position // (letters * lanes) * count * lanes + position % lanes
        stored = (self.byte(first + n * lanes) for n in range(count))
        chosen = as_expr(position // lanes % letters, UINT8)
        return apply(_gathered, chosen, pattern, *stored, dtype=INT8)


class _Matrix(NamedTuple):
    """Values by row and column, scales and zero points by row and group, and biases by row."""

    value: Callable[[Index, Index], Expr]
    scale: Callable[[Index, Index], Expr]
    zero: Callable[[Index, Index], Expr] | None
    bias: Callable[[Index], Expr] | None


def _universal(packed: _Bytes, bits: int, group: int, groups: int, row_bytes: int) -> _Matrix:
    """A panel has each group's values, scales, sums and any zero points, and then any biases."""
    value_bytes = group * bits // 8
    spare = row_bytes - groups * (value_bytes + 8)
    require(spare in (0, 4, 4 * groups, 4 * groups + 4), _UNKNOWN)
    has_zeros, has_bias = spare >= 4 * groups, spare not in (0, 4 * groups)
    # With one group, only the header tells a zero point from a bias in the same place.
    either = groups == 1 and spare == 4
    flags = (packed.header(3) & 1, 1 - packed.header(3)) if either else (has_zeros, has_bias)

    def start(row: Index, number: Index) -> Index:
        return (row // _PANEL * row_bytes + number * (value_bytes + 8 + 4 * has_zeros)) * _PANEL

    def word(row: Index, number: Index, which: int) -> Index:
        return start(row, number) + (value_bytes + 4 * which) * _PANEL + row % _PANEL * 4

    def value(row: Index, column: Index) -> Expr:
        position = (column % group // 8 * _PANEL + row % _PANEL) * 8 + column % 8
        return packed.value(start(row, column // group), bits, 128, position)

    def scale(row: Index, number: Index) -> Expr:
        header = _UNIVERSAL, bits, *flags, _PANEL, 16, 2
        return packed.vouched(packed.real(word(row, number, 0)), *header)

    def zero(row: Index, number: Index) -> Expr:
        return packed.integer(word(row, number, 2)) * flags[0]

    def bias(row: Index) -> Expr:
        return where(packed.header(4).eq(1), _last_float(packed, row_bytes, row), 0)

    return _Matrix(value, scale, zero if has_zeros else None, bias if has_bias or either else None)


def _kleidi(packed: _Bytes, group: int, row_bytes: int) -> _Matrix:
    """A panel has each group's signed nibbles and bfloat16 scales, and then sums and biases."""
    deep = packed.header(6).eq(16)

    def start(row: Index, number: Index) -> Index:
        return (row // _PANEL * row_bytes + number * (group // 2 + 2)) * _PANEL

    def value(row: Index, column: Index) -> Expr:
        first = start(row, column // group) + column % group // 32 * 16 * _PANEL
        long, short = (
            packed.byte(first + (column % 16 // run * _PANEL + row % _PANEL) * run + column % run)
            for run in (8, 4)
        )
        return nibble(where(deep, long, short) ^ 0x88, column // 16 % 2)

    def scale(row: Index, number: Index) -> Expr:
        stored = packed.real(start(row, number) + group // 2 * _PANEL + row % _PANEL * 2, 2)
        depth = where(deep, as_expr(16, INT32), 8)
        return packed.vouched(stored, _KLEIDI, 4, 0, packed.header(4), _PANEL, depth, 2)

    return _Matrix(value, scale, None, partial(_last_float, packed, row_bytes))


def _last_float(packed: _Bytes, row_bytes: int, row: Index) -> Expr:
    return packed.real(((row // _PANEL + 1) * row_bytes - 4) * _PANEL + row % _PANEL * 4)


def _require_groups(rows: int, width: int, group: int, multiple: int) -> None:
    fixed = all(isinstance(size, int) and size > 0 for size in (rows, width, group))
    whole = fixed and width % group == 0 and group % multiple == 0
    require(whole, f"groups of {group} do not suit {rows} rows of {width}")


def _matrix(tensor: Tensor, bits: int, group: int, rows: int, width: int) -> _Matrix:
    """The layouts differ in size, which is known before their bytes are."""
    _require_groups(rows, width, group, 16)
    packed, padded = _Bytes.of(tensor), -(-rows // _PANEL) * _PANEL
    row_bytes = packed.size // padded
    assert isinstance(row_bytes, int)
    require(row_bytes * padded == packed.size, _UNKNOWN)
    if bits == 4 and group % 32 == 0 and row_bytes == width // 2 + width // group * 2 + 8:
        return _kleidi(packed, group, row_bytes)
    return _universal(packed, bits, group, width // group, row_bytes)


def _dequantized(matrix: _Matrix, bits: int, group: int, rows: int, width: int) -> Tensor:
    stored = compute((rows, width), INT8, matrix.value)
    scales = compute((rows, width // group), FLOAT32, matrix.scale)
    zeros = compute(scales.shape, INT32, matrix.zero) if matrix.zero else None

    def element(row: Index, column: Index) -> Expr:
        at = row, column // group
        # As a tensor, the values can be shared with an embedding. Narrow ones would not fold.
        value = stored[row, column] if bits >= 4 else matrix.value(row, column)
        return dequantized(value, scales[at], zeros[at] if zeros else 0, bits <= 4)

    return compute((rows, width), FLOAT32, element)


def _linear(bits: int, x: Tensor, packed: Tensor, group: int, rows: int, width: int) -> Tensor:
    matrix, blocks = _matrix(packed, bits, group, rows, width), (1, None)
    scale, zero = choose_per_block(x, "ASYMMETRIC", blocks, ScalarType.CHAR, *(None,) * 5)
    rounded = dequantize(quantize(x, blocks, scale, zero, None, None, INT8), blocks, scale, zero)
    bias = compute((rows,), FLOAT32, matrix.bias) if matrix.bias else None
    return linear(rounded, _dequantized(matrix, bits, group, rows, width), bias)


def _shared_embedding(
    bits: int, packed: Tensor, group: int, rows: int, width: int, ids: Tensor
) -> Tensor:
    table = _dequantized(_matrix(packed, bits, group, rows, width), bits, group, rows, width)
    return compute(
        (*ids.shape, width),
        FLOAT32,
        lambda *i: table.inlined((checked_index(ids[i[:-1]], rows), i[-1])),
    )


def _embedding(
    bits: int, tensor: Tensor, rows: int, width: int, scales: Tensor, zeros: Tensor, ids: Tensor
) -> Tensor:
    """A row is chunks of 128 values, and then one of 64 and one of 32 if it needs them."""
    by_group = scales.rank == 2 and zeros.shape == scales.shape and scales.shape[0] == rows
    groups = scales.shape[1] if by_group else 0
    require(isinstance(groups, int) and groups > 0, "each row needs its scales and zero points")
    assert isinstance(groups, int)
    group = width // groups
    _require_groups(rows, width, group, 32)
    packed = _Bytes.of(tensor)
    require(packed.size * 8 == rows * width * bits and group * groups == width, _UNKNOWN)
    header = _EMBEDDING, 1, bits, 32, 128
    vouched = compute(scales.shape, FLOAT32, lambda *i: packed.vouched(scales[i], *header))

    def element(first: int, chunk: int, *i: Index) -> Expr:
        row = checked_index(ids[i[:-1]], rows)
        value = packed.value(row * (width * bits // 8) + first * bits // 8, bits, chunk, i[-1])
        at = row, (first + i[-1]) // group
        return dequantized(value, vouched[at], zeros[at])

    ends = {chunk: width // chunk * chunk for chunk in (128, 64, 32)}
    pieces = [
        compute((*ids.shape, end - first), FLOAT32, partial(element, first, chunk))
        for first, (chunk, end) in zip((0, *ends.values()), ends.items(), strict=False)
        if end > first
    ]
    return concatenate(pieces, -1)


for _bits in _BYTES:
    operator(f"torchao::_linear_8bit_act_{_bits}bit_weight.out")(partial(_linear, _bits))
    operator(f"torchao::_shared_embedding_{_bits}bit.out")(partial(_shared_embedding, _bits))
    operator(f"torchao::_embedding_{_bits}bit.out")(partial(_embedding, _bits))
