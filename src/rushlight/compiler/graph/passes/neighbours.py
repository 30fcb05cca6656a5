"""Fuses the small steps around a layer that are neither pointwise nor contractions."""

from rushlight.compiler.graph.expression import GREATEST, LEAST, SUM, Expr, as_expr, cost, where
from rushlight.compiler.graph.index import Axis, Index
from rushlight.compiler.graph.method import Assembly, Method, Tensor, compute, users_of
from rushlight.compiler.graph.operators.views import replaced
from rushlight.compiler.graph.passes.fusion import write_out
from rushlight.compiler.graph.term import walk

_SHORTEST_HALF, _CHEAP = 8, 4


def fuse_rotations(method: Method) -> None:
    """Two halves of one tensor, joined again as in rotary embedding, become a formula."""
    regions, users = method.regions(), users_of(method.steps)
    for tensor in method.tensors:
        dim = _halved_dimension(tensor)
        if dim is None or any(regions[each] != regions[tensor] for each in tensor.operands):
            continue
        first, second = tensor.operands

        def element(
            *i: Index, first: Tensor = first, second: Tensor = second, dim: int = dim
        ) -> Expr:
            half, within = i[dim] // first.shape[dim], replaced(i, dim, i[dim] % first.shape[dim])
            return where(as_expr(half).eq(0), first.inlined(within), second.inlined(within))

        tensor.definition = compute(tensor.shape, tensor.dtype, element).definition
        user, *others = users[tensor]
        if not others and isinstance(user, Tensor) and regions[user] == regions[tensor]:
            formula = user.looped
            if formula and not formula.reductions and user.constant == tensor.constant:
                write_out(tensor, user, users)
    method.tidy()


def _halved_dimension(tensor: Tensor) -> int | None:
    if not isinstance(tensor.definition, Assembly) or len(tensor.operands) != 2 or tensor.constant:
        return None
    first, second = tensor.operands
    if first.shape != second.shape or first.operands != second.operands:
        return None
    for piece in tensor.operands:
        formula = piece.formula
        if formula is None or formula.reductions or sum(map(cost, walk(formula.body))) > _CHEAP:
            return None
    origin = (0,) * tensor.rank
    for dim, size in enumerate(first.shape):
        if tensor.definition.corners == (origin, tuple(replaced(origin, dim, size))):
            return dim if isinstance(size, int) and size >= _SHORTEST_HALF else None
    return None


def fuse_norms(method: Method) -> None:
    """A statistic of each row moves into the loop that applies it to the same rows."""
    regions, users = method.regions(), users_of(method.steps)
    for tensor in method.tensors:
        formula = tensor.formula
        if formula is None or not formula.reductions or tensor.private or len(users[tensor]) != 1:
            continue
        (user,) = users[tensor]
        if not isinstance(user, Tensor) or user.formula is None or user.formula.reductions:
            continue
        if (regions[user], user.constant) != (regions[tensor], tensor.constant):
            continue
        load, *others = (each for each in user.formula.loads if each.tensor is tensor)
        rows = tuple(index for index in load.indices if index != 0)
        leads = rows == user.formula.axes[: len(rows)] and len(rows) < len(user.formula.axes)
        is_statistic = all(each.reducer in (SUM, GREATEST, LEAST) for each in formula.reductions)
        is_of_rows = not set(formula.operands).isdisjoint(user.operands)
        in_order = all(isinstance(index, Axis) or index == 0 for index in formula.index)
        # One row of a large tensor is better shared between threads than fused.
        if leads and is_statistic and is_of_rows and in_order and not others and rows:
            write_out(tensor, user, users)
    method.tidy()
