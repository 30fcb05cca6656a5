"""Chooses a register tile for each matrix product, and packs its right operand to match.

Packing is a tensor like any other, so it folds away when the operand is a weight.
"""

from dataclasses import replace
from functools import partial

from rushlight.compiler.dtypes import BOOL
from rushlight.compiler.ir import term
from rushlight.compiler.ir.expression import ATTEND, ATTEND_OR_ZERO, DOT, Reduce, reduce_over
from rushlight.compiler.ir.graph import Formula, Method, Tensor
from rushlight.compiler.ir.index import Axis, Quotient, product, upper
from rushlight.compiler.ir.term import find, substitute
from rushlight.compiler.ir.tiling import Tiling
from rushlight.compiler.kernels.arrangement import split
from rushlight.compiler.kernels.tile import MOST_ROWS, best_tiling, cycles, roles
from rushlight.compiler.passes.packing import packed, untiled_reductions
from rushlight.compiler.target import Target

_ROWS_TO_HIDE_LOADS = 3
"""Keys and values come from the second-level cache, which fewer rows would have to wait for."""


def tile_products(method: Method, target: Target) -> None:
    for tensor, formula, reduction in untiled_reductions(method):
        if reduction.reducer is DOT and reduction.dtype != BOOL:
            tensor.definition = _tile_product(tensor, formula, reduction, target)
        elif reduction.reducer in (ATTEND, ATTEND_OR_ZERO):
            tensor.definition = _tile_attention(formula, target)
    method.tidy()


def _tile_product(tensor: Tensor, formula: Formula, dot: Reduce, target: Target) -> Formula:
    depth, (left, right) = split(dot.axes, dot.operands)
    batch, rows, column = roles(formula.axes, left, right)
    tilings: tuple[Tiling, ...] = ()
    if column is not None:
        height, lanes = product(axis.extent for axis in rows), target.lanes_of(dot.dtype.itemsize)
        tilings = (best_tiling(height, column.extent, lanes, target.registers),)
        right = packed(tensor, right, batch, column, depth, tilings[0].vectors * lanes)
    elif rows and batch and batch[-1] is formula.axes[-1]:
        # Depthwise: vectors run along the channels, of the weights as of the input.
        right = packed(tensor, right, batch[:-1], batch[-1], depth, batch[-1].extent)
    body = term.replace(formula.body, dot, reduce_over(DOT, depth, left, right))
    return replace(formula, body=body, tilings=tilings)


def _tile_attention(formula: Formula, target: Target) -> Formula:
    formula = _by_shared_heads(formula)
    (attend,) = formula.reductions
    (key,), (score, value), lanes = attend.axes, attend.operands, target.lanes
    (dot,) = find(Reduce, score)
    _, rows, column = roles(formula.axes, score, value, dot.operands[1])
    assert column is not None
    count = product(axis.extent for axis in rows)
    widths = key.extent, column.extent
    expected_keys = key.extent if isinstance(key.extent, int) else upper(key.extent) / 2
    depths = upper(dot.axes[0].extent), expected_keys

    def both(tilings: tuple[Tiling, ...]) -> float:
        parts = zip(tilings, widths, depths, strict=True)
        total = sum(cycles(tiling, count, width, lanes) * depth for tiling, width, depth in parts)
        return total * max(_ROWS_TO_HIDE_LOADS / tilings[0].rows, 1)

    pairs = (
        tuple(best_tiling(count, width, lanes, target.registers, rows=rows) for width in widths)
        for rows in range(1, min(MOST_ROWS, target.registers - 2) + 1)
    )
    return replace(formula, tilings=min(pairs, key=both))


def _by_shared_heads(formula: Formula) -> Formula:
    """Split off the heads that share keys and values, so that they become rows of one tile."""
    for quotient in find(Quotient, formula.reductions[0].operands[1]):
        heads, group = quotient.args
        is_proper = isinstance(group, int) and heads in formula.axes[:-1] and heads.extent != group
        if is_proper and heads.extent % group == 0:
            parts = Axis(f"{heads}a", heads.extent // group), Axis(f"{heads}b", group)
            at = formula.axes.index(heads)
            axes = (*formula.axes[:at], *parts, *formula.axes[at + 1 :])
            point = {heads: parts[0] * group + parts[1]}
            return _by_shared_heads(
                replace(formula.map(partial(substitute, values=point)), axes=axes)
            )
    return formula
