"""Shortens the arithmetic between one quantized tensor and the next.

Scales, biases and the output's scale multiply out into one factor and one offset, computed at
load, and an activation's limits join the clamp. The result is within one step of the long way.
"""

from dataclasses import replace
from functools import reduce

from rushlight.compiler.dtypes import FLOAT32, INT32
from rushlight.compiler.graph.expression import (
    Apply,
    Expr,
    Load,
    Reduce,
    apply,
    arguments_of,
    as_expr,
    cast,
    number,
)
from rushlight.compiler.graph.index import Axis, prod, upper
from rushlight.compiler.graph.method import Formula, Method, Tensor
from rushlight.compiler.graph.passes.constants import tabulated
from rushlight.compiler.graph.primitives import add, convert, mul, multiply_add, sub
from rushlight.compiler.graph.primitives.maths import maximum, minimum
from rushlight.compiler.graph.quantization import (
    centre,
    centre_whole,
    narrow,
    narrow_number,
    round_within,
)
from rushlight.compiler.graph.term import Term, find, rewrite
from rushlight.compiler.schedule.algorithm import Tiled

_ONE = as_expr(1, FLOAT32)


def simplify_requantization(method: Method) -> None:
    for tensor in method.tensors:
        formula = tensor.formula
        if formula is None or tensor.constant:
            continue
        from_integers = isinstance(formula, Tiled) and formula.left.dtype.kind in "iu"
        if from_integers or any(
            each.primitive in (centre, centre_whole) for each in find(Apply, formula.body)
        ):
            body = _tabulate_constants(
                tensor, formula, _absorb_zero(rewrite(formula.body, _shorten))
            )
            tensor.definition = replace(formula, body=_without_nan(body))
    method.tidy()


def _shorten(part: Term) -> Expr | None:
    if (outer := arguments_of(centre, part)) and (inner := arguments_of(narrow, outer[0])):
        exact = inner[3] is outer[1] and outer[0].dtype.itemsize <= 2
        return round_within(*inner[:3]) if exact else None
    if not (arguments := arguments_of(narrow, part)):
        return None
    steps, least, greatest, *others = arguments
    factors = arguments_of(mul, steps)
    if not factors or not (inverse := number(factors[1]) or 0) > 0:
        return None
    value, low, high = factors[0], number(least), number(greatest)
    while low is not None and high is not None:
        raised, lowered = arguments_of(maximum, value), arguments_of(minimum, value)
        if not (limited := raised or lowered) or (limit := number(limited[1])) is None:
            break
        bound = min(max(limit * inverse, low), high)
        value, low, high = limited[0], *((bound, high) if raised else (low, bound))
        least, greatest = as_expr(low, FLOAT32), as_expr(high, FLOAT32)
    return apply(
        narrow, _multiplied_out(value, factors[1]), least, greatest, *others, dtype=others[1]
    )


def _absorb_zero(body: Expr) -> Expr:
    """A stored result's zero point joins the offset, where there is one."""
    if not (arguments := arguments_of(narrow, body)) or number(arguments[3]) is None:
        return body
    steps, least, greatest, zero, dtype = arguments
    shift = cast(zero, FLOAT32)
    if not any(varying is None for varying, _ in _terms(steps, _ONE)):
        return body
    steps = _multiplied_out(steps + shift, _ONE)
    limits = (_sum(limit, shift) for limit in (least, greatest))
    return apply(narrow, steps, *limits, as_expr(0, INT32), dtype, dtype=dtype)


def _sum(left: Expr, right: Expr) -> Expr:
    a, b = number(left), number(right)
    return left + right if a is None or b is None else as_expr(a + b, FLOAT32)


def _without_nan(body: Expr) -> Expr:
    """Integers times fixed factors cannot give NaN."""
    arguments = arguments_of(narrow, body)
    if not arguments or body.dtype.itemsize > 2:
        return body
    for varying, _ in _terms(arguments[0], _ONE):
        source = arguments_of(convert, varying) or arguments_of(centre, varying)
        is_whole = arguments_of(round_within, varying) or (source and source[0].dtype.kind in "iu")
        if varying is not None and not is_whole:
            return body
    return apply(narrow_number, *arguments, dtype=body.dtype)


def _is_fixed(expr: Expr) -> bool:
    """Whether it may be computed at load. A sum stays with its tile, even one of constants."""
    if find(Reduce, expr):
        return False
    loads = find(Load, expr)
    return all(load.tensor.constant for load in loads) and (bool(loads) or not expr.free)


def _terms(expr: Expr, factor: Expr) -> list[tuple[Expr | None, Expr]]:
    """`expr * factor` as a sum of varying values times fixed ones. None stands for 1."""
    if _is_fixed(expr):
        return [(None, expr * factor)]
    if addends := arguments_of(add, expr):
        return _terms(addends[0], factor) + _terms(addends[1], factor)
    if addends := arguments_of(sub, expr):
        return _terms(addends[0], factor) + _terms(addends[1], -factor)
    if both := arguments_of(multiply_add, expr):
        return _terms(both[0] * both[1], factor) + _terms(both[2], factor)
    factors = arguments_of(mul, expr)
    for varying, fixed in (factors, factors[::-1]) if factors else ():
        if _is_fixed(fixed):
            return _terms(varying, fixed * factor)
    return [(expr, factor)]


def _multiplied_out(expr: Expr, factor: Expr) -> Expr:
    terms = _terms(expr, factor)
    offsets = [fixed for varying, fixed in terms if varying is None]
    total = reduce(add, offsets) if offsets else None
    for varying, fixed in terms:
        if varying is not None:
            total = varying * fixed if total is None else multiply_add(varying, fixed, total)
    assert total is not None
    return total


def _tabulate_constants(tensor: Tensor, formula: Formula, body: Expr) -> Expr:
    done: dict[Term, Term] = {}

    def visit(part: Term) -> Term:
        if part not in done:
            done[part] = part if isinstance(part, Reduce | Load) else table_or_parts(part)
        return done[part]

    def table_or_parts(part: Term) -> Term:
        if isinstance(part, Apply) and _is_fixed(part) and (loads := find(Load, part)):
            size = prod(each.extent for each in part.free if isinstance(each, Axis))
            if isinstance(size, int) and size <= max(upper(load.tensor.count) for load in loads):
                return tabulated(tensor, part, formula.axes)
        return part.map(visit)

    return body if isinstance(body, Reduce) else body.map(visit)
