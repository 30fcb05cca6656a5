"""Chooses a register tile for each matrix product, and packs its right operand to match.

Packing is a tensor like any other, so it folds away when the operand is a weight.
"""

from dataclasses import replace

from rushlight.compiler.dtypes import BOOL
from rushlight.compiler.ir import term
from rushlight.compiler.ir.expression import ATTEND, ATTEND_OR_ZERO, DOT, Expr, Reduce
from rushlight.compiler.ir.graph import Formula, Method, Tensor, Tiling, compute
from rushlight.compiler.ir.index import Axis, Index, ceil_divide, minimum, product
from rushlight.compiler.ir.term import find, substitute
from rushlight.compiler.kernels.tile import best_tiling, roles
from rushlight.compiler.passes.constants import depends_on_sizes
from rushlight.compiler.target import Target


def tile_products(method: Method, target: Target) -> None:
    for tensor in method.tensors:
        formula = tensor.formula
        if formula is not None and len(formula.reductions) == 1:
            (reduction,) = formula.reductions
            if reduction.reducer is DOT and reduction.dtype != BOOL:
                tensor.definition = _tile_product(tensor, formula, reduction, target)
            elif reduction.reducer in (ATTEND, ATTEND_OR_ZERO):
                tensor.definition = _tile_attention(tensor, formula, reduction, target)
    method.tidy()


def _tile_product(tensor: Tensor, formula: Formula, dot: Reduce, target: Target) -> Formula:
    left, right = dot.operands
    batch, rows, column = roles(formula.axes, left, right)
    if column is None:
        return formula
    lanes = target.lanes_of(dot.dtype.itemsize)
    tiling = best_tiling(product(axis.extent for axis in rows), column.extent, lanes, target)
    packed = _packed(tensor, right, batch, column, dot.axes, tiling.vectors * lanes)
    body = term.replace(formula.body, dot, Reduce(dot.dtype, DOT, dot.axes, left, packed))
    return replace(formula, body=body, tilings=(tiling,))


def _tile_attention(tensor: Tensor, formula: Formula, attend: Reduce, target: Target) -> Formula:
    (key,), (score, value), lanes = attend.axes, attend.operands, target.lanes
    (dot,) = find(Reduce, score)
    query, keys = dot.operands
    batch, rows, column = roles(formula.axes, score, value, keys)
    assert column is not None
    count = product(axis.extent for axis in rows)
    mixing = best_tiling(count, column.extent, lanes, target)
    scoring = best_tiling(count, key.extent, lanes, target, rows=mixing.rows)
    keys = _packed(tensor, keys, batch, key, dot.axes, scoring.vectors * lanes)
    value = _packed(tensor, value, batch, column, (key,), mixing.vectors * lanes)
    score = term.replace(score, dot, Reduce(dot.dtype, DOT, dot.axes, query, keys))
    tiled = Reduce(attend.dtype, attend.reducer, attend.axes, score, value)
    tilings: tuple[Tiling, ...] = (scoring, mixing)
    return replace(formula, body=term.replace(formula.body, attend, tiled), tilings=tilings)


def _packed(
    user: Tensor,
    operand: Expr,
    batch: list[Axis],
    column: Axis,
    depth: tuple[Axis, ...],
    width: int,
) -> Expr:
    """The operand, read from panels of `width` columns that lie in the order a tile needs."""
    outer = [axis for axis in batch if axis in operand.free]
    panels = ceil_divide(column.extent, width)

    def element(*i: Index) -> Expr:
        *others, within = i
        panel = others.pop(len(outer))
        # The last panel repeats its last column, whose sums are never stored.
        position = minimum(panel * width + within, column.extent - 1)
        return substitute(
            operand, dict(zip((*outer, *depth, column), (*others, position), strict=True))
        )

    shape = (*(a.extent for a in outer), panels, *(a.extent for a in depth), width)
    pack = compute(shape, operand.dtype, element)
    pack.private = pack.row_major = True
    pack.origin = user.origin
    pack.constant = not depends_on_sizes(pack) and all(each.constant for each in pack.operands)
    return pack[*outer, column // width, *depth, column % width]
