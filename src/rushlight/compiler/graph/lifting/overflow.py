"""Sizes are reasoned about as exact integers, so generated code must never see one wrap around."""

import math

from rushlight.compiler.artifact import Problem
from rushlight.compiler.graph.expression import as_expr
from rushlight.compiler.graph.index import Atom, Polynomial, lower, upper
from rushlight.compiler.graph.lifting.sizes import Sizes
from rushlight.compiler.graph.operators.conditions import Refusal, site
from rushlight.compiler.graph.term import find

_BITS = 63


def keep_exact(sizes: Sizes, *terms: object) -> None:
    """Guard the terms' sums and products that may not fit in 64 bits, the inner ones first."""
    for polynomial in sorted(find(Polynomial, *terms), key=lambda each: each.serial):
        if lower(polynomial) >= -(1 << _BITS) and upper(polynomial) < 1 << _BITS:
            continue
        reach = _safe_reach(polynomial)
        problem = Problem(site.get().origin, ("a size or a position is too large to compute with",))
        for atom in polynomial.children:
            assert isinstance(atom, Atom)
            sizes.guard((as_expr(atom) >= -reach) & (as_expr(atom) <= reach), problem)


def _safe_reach(polynomial: Polynomial) -> int:
    """A magnitude that is small enough for all of its atoms."""
    for bits in reversed(range(_BITS)):
        greatest = sum(
            abs(factor) * math.prod(min(max(-lower(a), upper(a)), 1 << bits) for a in monomial)
            for monomial, factor in polynomial.terms.items()
        )
        if greatest < 1 << _BITS:
            return 1 << bits
    raise Refusal("a size or a position does not fit in 64 bits")
