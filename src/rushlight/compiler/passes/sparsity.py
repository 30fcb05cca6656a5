"""Gives a product whose input is rectified, and so is about half zeros, a tile that skips them."""

from dataclasses import replace

from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.ir import term
from rushlight.compiler.ir.expression import (
    DOT,
    SUM,
    Expr,
    Load,
    Reduce,
    reduce,
    reduce_over,
)
from rushlight.compiler.ir.graph import Assembly, Formula, Method, Tensor
from rushlight.compiler.ir.index import Index, ceil_divide, product, upper
from rushlight.compiler.ir.quantization import arguments_of, number
from rushlight.compiler.ir.tiling import Tiling
from rushlight.compiler.kernels.sparse_product import WORDS_IN_MASK
from rushlight.compiler.kernels.tile import roles
from rushlight.compiler.language import values
from rushlight.compiler.passes.packing import packed, side_tensor, untiled_products
from rushlight.compiler.target import Target

_DENSITY = 0.5
_CYCLES_FOR_EACH_MASK = 30
"""Mostly the branch that ends its loop, which cannot be predicted."""
_FIRST_LEVEL_BYTES = 32 << 10
_WORTHWHILE = 0.85


def skip_zeros(method: Method, target: Target) -> None:
    for tensor, formula, dot in untiled_products(method):
        if choice := _choice(formula, dot, target):
            tensor.definition = _sparse(tensor, formula, dot, choice[1], target.lanes)
    method.tidy()


def share_of_cycles(formula: Formula, dot: Reduce, target: Target) -> float:
    """What the product will take, as a share of what a dense tile would."""
    choice = _choice(formula, dot, target)
    return choice[0] if choice else 1.0


def sparse_tiling(words: Index, width: Index, target: Target) -> tuple[float, Tiling] | None:
    """The best tile for rows of so many 32-bit words, and its share of a dense tile's cycles."""
    if not target.skips_zeros or not isinstance(words, int) or not isinstance(width, int):
        return None
    dense = words * -(-width // target.lanes) / 2
    if not dense:
        return None

    def share(vectors: int) -> float:
        # Each multiply-add loads its own weights, two a cycle, and waits four for the one before.
        row = _DENSITY * words * max((vectors + 1) / 2, 4)
        row += _CYCLES_FOR_EACH_MASK * -(-words // WORDS_IN_MASK)
        return -(-width // (vectors * target.lanes)) * row / dense

    most = min(target.registers - 4, _FIRST_LEVEL_BYTES // (WORDS_IN_MASK * 4 * target.lanes))
    best = min(range(1, most + 1), key=lambda vectors: share(vectors) + 0.01 * vectors)
    return (share(best), Tiling(1, best, sparse=True)) if share(best) < _WORTHWHILE else None


def _choice(formula: Formula, dot: Reduce, target: Target) -> tuple[float, Tiling] | None:
    (left, right), (_, _, column) = dot.operands, roles(formula.axes, *dot.operands)
    if column is None or dot.dtype != FLOAT32 or not _is_rectified(left):
        return None
    if not (isinstance(right, Load) and right.tensor.constant and right.free.issuperset(dot.axes)):
        return None
    return sparse_tiling(product(axis.extent for axis in dot.axes), column.extent, target)


def _is_rectified(expr: Expr) -> bool:
    """Whether its negative values have just been replaced with 0."""
    while True:
        if isinstance(expr, Load):
            tensor = expr.tensor
            while isinstance(tensor.definition, Assembly):
                tensor = max(
                    tensor.operands, key=lambda each: (bool(each.operands), upper(each.count))
                )
            if tensor.formula is None:
                return False
            expr = tensor.formula.body
        elif capped := arguments_of(values.minimum, expr):
            expr = capped[0]
        else:
            return any(number(each) == 0 for each in arguments_of(values.maximum, expr))


def _sparse(user: Tensor, formula: Formula, dot: Reduce, tiling: Tiling, lanes: int) -> Formula:
    (left, right), width = dot.operands, tiling.vectors * lanes
    batch, _, column = roles(formula.axes, left, right)
    assert column is not None
    right = packed(user, right, batch, column, dot.axes, width)
    assert isinstance(right, Load)
    # Zero times infinity is NaN, so a panel that holds such a weight may skip nothing.
    outer = [axis for axis in batch if axis in right.free]
    shape, rank = right.tensor.shape, len(outer) + 1
    spoiled = side_tensor(
        user,
        (*shape[: rank - 1], ceil_divide(column.extent, width)),
        FLOAT32,
        lambda *i: reduce(SUM, shape[rank:], lambda *r: right.tensor[*i, *r] * 0.0),
    )
    sparse = reduce_over(DOT, dot.axes, left, right, spoiled[*outer, column // width])
    return replace(formula, body=term.replace(formula.body, dot, sparse), tilings=(tiling,))
