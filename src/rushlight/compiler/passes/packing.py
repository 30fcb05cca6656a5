"""What the passes that tile products share: chiefly, the tensors that they add beside a formula.

Each of those folds away when it depends only on weights.
"""

from collections.abc import Callable, Iterator, Sequence

from rushlight.compiler.dtypes import DType
from rushlight.compiler.ir.expression import DOT, Expr, Load, Reduce
from rushlight.compiler.ir.graph import Formula, Method, Packing, Tensor, compute
from rushlight.compiler.ir.index import Axis, Index, ceil_divide, minimum
from rushlight.compiler.ir.quantization import arguments_of, as_dequantized, centre, centre_whole
from rushlight.compiler.ir.term import substitute
from rushlight.compiler.language.halves import convert
from rushlight.compiler.passes.constants import depends_on_sizes


def untiled_reductions(method: Method) -> Iterator[tuple[Tensor, Formula, Reduce]]:
    """The tensors that have one reduction, and no tile for it yet."""
    for tensor in method.tensors:
        formula = tensor.formula
        if formula is not None and len(formula.reductions) == 1 and not formula.tilings:
            yield tensor, formula, formula.reductions[0]


def untiled_products(method: Method) -> Iterator[tuple[Tensor, Formula, Reduce]]:
    """Not those of constants, which may be folded on another processor than the target."""
    for tensor, formula, reduction in untiled_reductions(method):
        if reduction.reducer is DOT and not tensor.constant:
            yield tensor, formula, reduction


def side_tensor(
    user: Tensor, shape: Sequence[Index], dtype: DType, element: Callable[..., Expr]
) -> Tensor:
    tensor = compute(shape, dtype, element)
    tensor.private = tensor.row_major = True
    tensor.origin = user.origin
    reads_constants = all(each.constant for each in tensor.operands)
    tensor.constant = reads_constants and not depends_on_sizes(tensor)
    return tensor


def tabulated(user: Tensor, expr: Expr, axes: Sequence[Axis]) -> Expr:
    """The expression, read from a table over those of `axes` that it depends on."""
    used = [axis for axis in axes if axis in expr.free]

    def element(*i: Index) -> Expr:
        return substitute(expr, dict(zip(used, i, strict=True)))

    return side_tensor(user, [axis.extent for axis in used], expr.dtype, element)[used]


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
    is_scale = not operand.free.issuperset(depth) and arguments_of(convert, operand)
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
