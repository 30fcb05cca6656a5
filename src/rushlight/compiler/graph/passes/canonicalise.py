"""Absorbs views into their users, and merges tensors that are computed twice."""

from rushlight.compiler.graph.expression import Const, Load, Lookup, Position
from rushlight.compiler.graph.index import is_intricate
from rushlight.compiler.graph.method import Formula, Given, Method, Step, Tensor, compute
from rushlight.compiler.graph.quantization import as_dequantized
from rushlight.compiler.graph.term import Term, find, rewrite


def is_view(tensor: Tensor) -> bool:
    """Whether reading the tensor's definition costs no more than reading the tensor."""
    formula = tensor.formula
    if formula is None or tensor.private:
        return False
    # A dequantized tensor is never stored: whatever reads it converts the integers itself.
    cheap = isinstance(formula.body, Load | Const | Position) or as_dequantized(formula.body)
    return bool(cheap) and not find(Lookup, formula.body) and not is_intricate(formula.body)


def reads_a_variable(tensor: Tensor) -> bool:
    return any(each.definition == Given(mutable=True) for each in tensor.operands)


def canonicalise(method: Method) -> None:
    regions = method.regions()
    views: set[Tensor] = set()
    first: dict[tuple[object, ...], Tensor] = {}

    def absorb(step: Step, part: Term) -> Term | None:
        if not isinstance(part, Load) or part.tensor not in views:
            return None
        if regions[part.tensor] != regions[step] and reads_a_variable(part.tensor):
            return None  # the variable may have changed since
        return part.tensor.inlined(part.indices)

    for step in method.steps:
        step.map(lambda term: rewrite(term, lambda part: absorb(step, part)))  # noqa: B023
        if not isinstance(step, Tensor) or step.private or not isinstance(step.definition, Formula):
            continue
        twin = first.setdefault((regions[step], step.shape, step.definition), step)
        if twin is not step and not is_view(step):
            step.definition = compute(step.shape, step.dtype, lambda *i: twin[i]).definition  # noqa: B023
        if is_view(step):
            views.add(step)
    method.tidy()
