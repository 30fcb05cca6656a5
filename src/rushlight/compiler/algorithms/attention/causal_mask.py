"""Which keys an attention's mask hides from a query, so that the kernel can skip them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rushlight.compiler.dtypes import FLOAT32
from rushlight.compiler.graph.expression import (
    ATTEND_OR_ZERO,
    Expr,
    Lookup,
    Reduce,
    arguments_of,
    as_expr,
    as_index,
)
from rushlight.compiler.graph.index import Axis, Index, Symbol, ceil_divide, lower, upper
from rushlight.compiler.graph.primitives import add, and_, le, lt, where
from rushlight.compiler.graph.term import find, free

_FUSED_BLOCK = 512
"""PyTorch's fused kernel skips hidden keys only in whole blocks of this many."""


class CausalMask(NamedTuple):
    end: Index
    """The key from which on a query's scores are minus infinity."""
    reach: Index
    """A hidden value before this key is still multiplied by 0, which NaN and infinity survive."""
    is_added: bool
    """It is added to the scores, so that they survive in a hidden key too."""


def causal_mask(attend: Reduce) -> CausalMask | None:
    (key,), score = attend.axes, attend.operands[0]
    ends = (_end_of_true(each, key) for each in _masks(score))
    end = next((end for end in ends if end is not None), None)
    if end is None:
        return None
    is_added = bool(arguments_of(add, score))
    if any(symbol not in free(key.extent) for symbol in find(Symbol, end)):
        return CausalMask(end, end, is_added)  # the rest of a cache is too long to read in vain
    is_fused = attend.reducer is ATTEND_OR_ZERO and not is_added
    reach = ceil_divide(end, _FUSED_BLOCK) * _FUSED_BLOCK if is_fused else key.extent
    return CausalMask(end, reach, is_added)


def _masks(score: Expr) -> Iterator[Expr]:
    """Conditions, each of which must hold for the score to be above minus infinity."""
    for addend in arguments_of(add, score):
        yield from _masks(addend)
    choice = arguments_of(where, score)
    pending = [choice[0]] if choice and choice[2] is as_expr(-math.inf, FLOAT32) else []
    while pending:
        condition = pending.pop()
        pending += arguments_of(and_, condition)
        yield condition


def _end_of_true(condition: Expr, key: Axis) -> Index | None:
    """The `end` for which a comparison of indices says `key < end`."""
    sides = arguments_of(le, condition) or arguments_of(lt, condition)
    left, right = map(as_index, sides) if sides else (None, None)
    if left is None or right is None or find(Lookup, left, right):
        return None
    end = right - left + key + (1 if arguments_of(le, condition) else 0)
    is_small = abs(lower(end)) + abs(upper(end)) < 1 << 31
    return end if is_small and key not in free(end) else None
