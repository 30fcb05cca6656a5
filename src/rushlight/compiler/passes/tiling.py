"""Chooses a register tile for each matrix product, and packs its right operand to match.

Packing is a tensor like any other, so it folds away when the operand is a weight.
"""

from dataclasses import replace

from rushlight.compiler.dtypes import BOOL
from rushlight.compiler.ir import term
from rushlight.compiler.ir.expression import ATTEND, ATTEND_OR_ZERO, DOT, Reduce, reduce_over
from rushlight.compiler.ir.graph import Formula, Method, Tensor, Tiling
from rushlight.compiler.ir.index import product
from rushlight.compiler.ir.term import find
from rushlight.compiler.kernels.arrangement import split
from rushlight.compiler.kernels.tile import best_tiling, roles
from rushlight.compiler.passes.packing import packed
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


def _tile_attention(tensor: Tensor, formula: Formula, attend: Reduce, target: Target) -> Formula:
    (key,), (score, value), lanes = attend.axes, attend.operands, target.lanes
    (dot,) = find(Reduce, score)
    query, keys = dot.operands
    batch, rows, column = roles(formula.axes, score, value, keys)
    assert column is not None
    count = product(axis.extent for axis in rows)
    mixing = best_tiling(count, column.extent, lanes, target.registers)
    scoring = best_tiling(count, key.extent, lanes, target.registers, rows=mixing.rows)
    keys = packed(tensor, keys, batch, key, dot.axes, scoring.vectors * lanes)
    value = packed(tensor, value, batch, column, (key,), mixing.vectors * lanes)
    score = term.replace(score, dot, Reduce(dot.dtype, DOT, dot.axes, query, keys))
    tiled = Reduce(attend.dtype, attend.reducer, attend.axes, score, value)
    tilings: tuple[Tiling, ...] = (scoring, mixing)
    return replace(formula, body=term.replace(formula.body, attend, tiled), tilings=tilings)
