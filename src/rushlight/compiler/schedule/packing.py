"""Packs an operand into panels. The pack is a tensor, so it folds away if it is of weights."""

from collections.abc import Sequence

from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import Expr, Load, arguments_of
from rushlight.compiler.graph.index import Axis, Index, ceil_divide, minimum
from rushlight.compiler.graph.method import Packing, Tensor
from rushlight.compiler.graph.passes.constants import side_tensor
from rushlight.compiler.graph.quantization import as_dequantized, centre, centre_whole
from rushlight.compiler.graph.term import substitute


def panel_column(column: Axis, panel: Index, within: Index, width: Index) -> Index:
    """The last panel repeats its last column, whose sums are never stored."""
    return minimum(panel * width + within, column.extent - 1)


def packed(
    user: Tensor,
    operand: Expr,
    batch: Sequence[Axis],
    column: Axis,
    depth: Sequence[Axis],
    width: Index,
) -> Expr:
    """The operand, read from panels of `width` columns that lie in the order a tile needs."""
    if column not in operand.free:
        return operand
    is_scale = not operand.free.issuperset(depth) and arguments_of(primitives.convert, operand)
    is_centred = arguments_of(centre, operand) or arguments_of(centre_whole, operand)
    if as_dequantized(operand) is not None or is_centred or is_scale:
        # Quantized weights and their scales stay as small as they are.
        return operand.map(lambda part: packed(user, part, batch, column, depth, width))
    outer, inner = ([axis for axis in axes if axis in operand.free] for axes in (batch, depth))

    def element(*i: Index) -> Expr:
        *others, within = i
        position = panel_column(column, others.pop(len(outer)), within, width)
        point = zip((*outer, *inner, column), (*others, position), strict=True)
        return substitute(operand, dict(point))

    panels = ceil_divide(column.extent, width)
    shape = (*(a.extent for a in outer), panels, *(a.extent for a in inner), width)
    pack = side_tensor(user, shape, operand.dtype, element)
    load = Load(operand.dtype, pack, *outer, column // width, *inner, column % width)
    pack.packing = Packing(operand, load, column, tuple(depth))
    return load
