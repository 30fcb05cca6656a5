"""Keeps quantized tensors as integers through padding, concatenation and maximum pooling."""

import math
from dataclasses import replace

from rushlight.compiler.dtypes import extremes
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import (
    GREATEST,
    Expr,
    Load,
    Reduce,
    arguments_of,
    as_expr,
    cast,
    number,
)
from rushlight.compiler.graph.index import Index, at_most, stride_along
from rushlight.compiler.graph.method import Assembly, Method, Step, Tensor, compute, users_of
from rushlight.compiler.graph.passes.canonicalise import canonicalise
from rushlight.compiler.graph.quantization import Dequantized, as_dequantized, centre, narrow
from rushlight.compiler.graph.term import Term, find, free, rewrite


def keep_integers(method: Method) -> None:
    """Each round moves dequantization past one more step, which may expose the next."""
    while _move_once(method):
        method.tidy()
        canonicalise(method)


def _move_once(method: Method) -> bool:
    users, moved = users_of(method.steps), False
    for tensor in method.tensors:
        before = tensor.definition
        if isinstance(before, Assembly):
            _assemble_integers(tensor, before, users[tensor])
        elif tensor.formula and any(
            arguments_of(centre, e) for e in find(Expr, tensor.formula.body)
        ):
            tensor.map(lambda term: rewrite(term, _cancel))
            _pool_integers(tensor)
        moved |= tensor.definition != before
    return moved


def _per_tensor(expr: Expr) -> Dequantized | None:
    parts = as_dequantized(expr)
    if parts is None or number(parts.zero) is None:
        return None
    return parts if 0 < (number(parts.scale) or 0) < math.inf else None


def _cancel(part: Term) -> Expr | None:
    """Quantizing what was just dequantized with the same parameters gives it back."""
    if not (arguments := arguments_of(narrow, part)):
        return None
    steps, least, greatest, zero, dtype = arguments
    factors = arguments_of(primitives.mul, steps)
    source = _per_tensor(factors[0]) if factors else None
    if source is None or source.zero is not zero or source.stored.dtype != dtype:
        return None
    ratio = (number(source.scale) or 0) * (number(factors[1]) or 0)
    limits = [(number(limit) or 0) + (number(zero) or 0) for limit in (least, greatest)]
    exact = dtype.itemsize == 1 and abs(ratio - 1) < 1e-6 and tuple(limits) == extremes(dtype)
    return source.stored if exact else None


def _redefine(tensor: Tensor, integers: Tensor, parameters: Dequantized) -> None:
    integers.origin, integers.row_major, tensor.row_major = tensor.origin, tensor.row_major, False
    view = compute(tensor.shape, tensor.dtype, lambda *i: parameters.of(integers[i]))
    tensor.definition = view.definition


def _is_pool(step: Step) -> bool:
    body = step.formula.body if isinstance(step, Tensor) and step.formula else None
    return isinstance(body, Reduce) and body.reducer is GREATEST and len(step.operands) == 1


def _never_picks_padding(step: Step, padded: Tensor, assembly: Assembly) -> bool:
    """Whether the step takes maxima of windows that each reach the assembly's first piece."""
    if not (isinstance(step, Tensor) and step.formula and _is_pool(step)):
        return False
    pool, inner = step.formula.body, assembly.operands[0]
    assert isinstance(pool, Reduce)
    if not isinstance(load := pool.operands[0], Load):
        return False
    if inner.formula is None or _per_tensor(inner.formula.body) is None:
        return False
    unused = set(pool.axes)
    axes = zip(load.indices, assembly.corners[0], inner.shape, padded.shape, strict=True)
    for index, before, length, whole in axes:
        if length == whole:
            continue
        taps = [axis for axis in pool.axes if axis in free(index)]
        if len(taps) != 1 or taps[0] not in unused:
            return False
        unused.remove(taps[0])
        gap = stride_along(index, taps[0])
        if gap is None or not _reaches(taps[0].extent, gap, before, length, whole):
            return False
    return True


def _reaches(taps: Index, gap: Index, before: Index, length: Index, whole: Index) -> bool:
    """Whether a window can neither fit in a margin nor step over what lies between the margins."""
    reach, after = (taps - 1) * gap, whole - before - length
    if gap == 1 and at_most(before + after, reach):
        return True
    return at_most(before, reach) and at_most(after, reach) and at_most(gap, length)


def _pool_integers(tensor: Tensor) -> None:
    formula = tensor.formula
    if formula is None or not isinstance(body := formula.body, Reduce) or not _is_pool(tensor):
        return
    if (source := _per_tensor(body.operands[0])) is not None:
        greatest = Reduce(source.stored.dtype, GREATEST, body.axes, source.stored)
        _redefine(
            tensor, Tensor(tensor.shape, greatest.dtype, replace(formula, body=greatest)), source
        )


def _assemble_integers(tensor: Tensor, assembly: Assembly, users: set[Step]) -> None:
    formulas = [piece.formula for piece in assembly.operands if piece.formula]
    sources = [each for formula in formulas if (each := _per_tensor(formula.body)) is not None]
    if not sources:
        return
    first, dtype = sources[0], sources[0].stored.dtype
    fills = (
        {0.0: first.zero}
        if extremes(dtype)[0] <= (number(first.zero) or 0) <= extremes(dtype)[1]
        else {}
    )
    if len(sources) == 1 and all(_never_picks_padding(user, tensor, assembly) for user in users):
        fills[-math.inf] = as_expr(extremes(dtype)[0], dtype)
    pieces = []
    for piece, formula in zip(assembly.operands, formulas, strict=True):
        source = _per_tensor(formula.body)
        if source is not None and source[1:] == first[1:] and source.stored.dtype == dtype:
            stored = source.stored
        elif (fill := number(formula.body)) in fills:
            stored = cast(fills[fill], dtype)
        else:
            return
        pieces.append(replace(piece, dtype=dtype, definition=replace(formula, body=stored)))
    _redefine(tensor, Tensor(tensor.shape, dtype, Assembly(tuple(pieces), assembly.corners)), first)
