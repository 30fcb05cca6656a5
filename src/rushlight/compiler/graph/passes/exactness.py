"""Finds the sums whose last bits matter, because a jump or a pole follows them.

A direct sum of zeros or of whole numbers is exact, and models rely on that, as when a partial
convolution compares a summed mask with 0. The search runs backwards from each comparison,
rounding and divisor, through everything but another contraction.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Flag, auto

from rushlight.compiler.dtypes import is_complex, is_float
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import (
    CONTRACTIONS,
    Apply,
    Expr,
    Load,
    Reduce,
    arguments_of,
    number,
)
from rushlight.compiler.graph.method import Evaluation, Method, Routine, Store, Tensor, Update
from rushlight.compiler.graph.primitives import maths
from rushlight.compiler.graph.quantization import narrow, narrow_number, round_within
from rushlight.compiler.graph.term import Term


class _Need(Flag):
    """What a value is on its way to."""

    NOTHING = 0
    JUMP = auto()
    """A comparison, a sign or a rounding."""
    POLE = auto()
    """A divisor, a logarithm or a root."""
    SQUARED = auto()
    REDUCED = auto()
    VARIANCE = POLE | SQUARED | REDUCED
    """A norm's divisor, to which no single value matters."""


_Use = tuple[Term | Tensor, _Need]

_SOFTPLUS_MEETS = 15
_ORDERINGS = {primitives.lt, primitives.le, primitives.gt, primitives.ge}
_ROUNDINGS = {*primitives.ROUNDINGS, primitives.copysign}
_QUANTIZERS = {narrow, narrow_number, round_within, maths.at_least}
"""They round far more coarsely than any sum does. The last bounds a scale."""
_POSITIVE = {maths.exp, maths.exp_of_nonpositive, maths.sigmoid}
_ZERO_AT_ZERO = {primitives.mul, primitives.neg, primitives.absolute, maths.expm1, maths.tanh}
_CONTINUOUS = {
    *_POSITIVE,
    *_ZERO_AT_ZERO,
    *(primitives.add, primitives.sub, primitives.convert, maths.erf, maths.sin, maths.cos),
    *(maths.maximum, maths.minimum, primitives.multiply_add, primitives.where),
}
"""Any primitive that is not listed is taken to have a pole."""


def exact_sums(method: Method) -> set[Reduce]:
    """Those that must be summed term by term."""
    stored = defaultdict(list)
    for step in method.steps:
        if isinstance(step, Store):
            for variable, tensor in zip(step.variables, step.tensors, strict=True):
                stored[variable].append(tensor)
    tested = [step.value for step in method.steps if isinstance(step, Evaluation)]
    roots: list[Term | Tensor] = [*tested, *(t for t in method.tensors if not t.constant)]
    pending: list[_Use] = [(root, _Need.NOTHING) for root in roots]
    seen = set(pending)
    while pending:
        part, need = pending.pop()
        if isinstance(part, Tensor):
            uses: Iterable[_Use] = _tensor_uses(part, need, stored[part])
        else:
            uses = _term_uses(part, need)
        for used, its_need in uses:
            matters = _is_inexact(used) and its_need != _Need.VARIANCE
            if (use := (used, its_need if matters else _Need.NOTHING)) not in seen:
                seen.add(use)
                pending.append(use)
    return {part for part, need in seen if need and isinstance(part, Reduce)}


def _is_inexact(part: Term | Tensor) -> bool:
    return isinstance(part, Expr | Tensor) and (is_float(part.dtype) or is_complex(part.dtype))


def _tensor_uses(tensor: Tensor, need: _Need, stored: list[Tensor]) -> Iterator[_Use]:
    definition = tensor.definition
    if isinstance(definition, Routine) and not _is_inexact(tensor):
        need = _Need.JUMP
    sources: list[object] = list(stored)
    if (formula := tensor.looped) is not None:
        sources += [formula.body, *formula.index]
        sources += [definition.base] if isinstance(definition, Update) else []
    else:
        sources += tensor.operands
    return ((each, need) for each in sources if isinstance(each, Term | Tensor))


def _term_uses(term: Term, need: _Need) -> Iterator[_Use]:
    if isinstance(term, Apply):
        yield from _argument_uses(term, need)
        return
    if isinstance(term, Load):
        yield term.tensor, need
    elif isinstance(term, Reduce) and term.reducer in CONTRACTIONS:
        need = _Need.NOTHING
    elif isinstance(term, Reduce) and _Need.POLE in need:
        need |= _Need.REDUCED
    yield from ((child, need) for child in term.children)


def _argument_uses(call: Apply, need: _Need) -> Iterator[_Use]:
    primitive, arguments = call.primitive, call.children
    pole = _Need.JUMP if need is _Need.JUMP else _Need.POLE
    if primitive is primitives.div:
        yield from zip(arguments, (need, pole), strict=True)
        return
    if primitive in _QUANTIZERS or _tests_finiteness(call):
        need = _Need.NOTHING
    elif primitive in _ROUNDINGS or not _is_inexact(call):
        need = _Need.JUMP
    elif primitive not in _CONTINUOUS:
        need = pole
    elif primitive is primitives.where and _is_kink(*call.arguments):
        arguments = (*arguments[0].children, *arguments[1:])
    elif _Need.POLE in need and primitive in _POSITIVE:
        need = _Need.NOTHING
    elif _Need.POLE in need and primitive is primitives.mul and arguments[0] is arguments[1]:
        need |= _Need.SQUARED
    yield from ((each, need) for each in arguments)


def _tests_finiteness(call: Apply) -> bool:
    if _is_inexact(call) or len(call.children) != 2:
        return False
    left, right = call.arguments[:2]
    return left is right or number(right) in (math.inf, -math.inf)


def _is_kink(condition: Expr, *branches: Expr) -> bool:
    """Whether both branches have one value where the choice changes, as in a leaky ReLU."""
    if not (isinstance(condition, Apply) and condition.primitive in _ORDERINGS):
        return False
    value, bound = condition.arguments
    if number(bound) == 0:
        return all(_vanishes(branch, value) for branch in branches)
    return _is_softplus(value, bound, *branches) or set(branches) == {value, bound}


def _is_softplus(scaled: Expr, threshold: Expr, linear: Expr, curved: Expr) -> bool:
    """`x if beta * x > threshold else log1p(exp(beta * x)) / beta`, whose branches meet."""
    logarithm, *_ = arguments_of(primitives.div, curved) or [curved]
    (power,) = arguments_of(maths.log1p, logarithm) or [None]
    is_curve = power is not None and arguments_of(maths.exp, power) == (scaled,)
    is_line = linear is scaled or linear in (arguments_of(primitives.mul, scaled) or ())
    return is_curve and is_line and (number(threshold) or 0) >= _SOFTPLUS_MEETS


def _vanishes(expr: Expr, value: Expr) -> bool:
    """Whether `expr` is 0 where `value` is."""
    if isinstance(expr, Apply) and expr is not value:
        if expr.primitive is primitives.div:
            return _vanishes(expr.arguments[0], value)
        is_kept = expr.primitive in _ZERO_AT_ZERO
        return is_kept and any(_vanishes(each, value) for each in set(expr.arguments))
    return expr is value or number(expr) == 0
