"""Fusion: pointwise work moves into the loop that uses it, or into the reduction that feeds it."""

from dataclasses import replace

from rushlight.compiler.graph import term
from rushlight.compiler.graph.expression import (
    ATTEND,
    ATTEND_OR_ZERO,
    DOT,
    Expr,
    Load,
    Reduce,
    arguments_of,
    cast,
    cost,
)
from rushlight.compiler.graph.index import (
    Axis,
    flatten,
    prod,
    size_of,
    stride_along,
    unflatten,
    upper,
)
from rushlight.compiler.graph.method import Formula, Method, Step, Tensor, users_of
from rushlight.compiler.graph.quantization import narrow
from rushlight.compiler.graph.term import Term, find, rewrite, substitute, walk

# Keeps expressions shallow, and the time to compile them in proportion to the model.
_MOST_PARTS = 96
# What may be recomputed for each use, to spare a tensor much larger than its operands.
_CHEAP = 12


def _parts(expr: Expr) -> list[Expr]:
    return find(Expr, expr)


def _multiplied(formula: Formula) -> set[Term]:
    """The parts of matrix operands. A tile reads each many times, so they stay plain loads."""
    operands: list[Expr] = []
    for each in find(Reduce, formula.body):
        if each.reducer is DOT:
            operands += each.operands
        elif each.reducer in (ATTEND, ATTEND_OR_ZERO):
            operands.append(each.operands[1])
    return set(walk(*operands))


def _is_broadcast(tensor: Tensor, formula: Formula) -> bool:
    """Whether the tensor is cheap and mostly repetition, as a mask is."""
    operands = sum(upper(each.count) for each in formula.operands)
    return 4 * operands <= upper(tensor.count) and sum(map(cost, walk(formula.body))) <= _CHEAP


def _is_read_once(tensor: Tensor, user: Formula, loads: list[Load]) -> bool:
    if len(loads) > 1:
        return False
    # A load may run on every iteration of the user's loops and of its enclosing reductions.
    loops = set(user.axes).union(
        *(each.axes for each in find(Reduce, user.body) if loads[0] in walk(each))
    )
    return upper(size_of(loops)) <= upper(tensor.count)


def inline_pointwise(method: Method) -> None:
    regions, users = method.regions(), users_of(method.steps)
    # A mask may show itself to be cheap only when its own operands have moved into it.
    for tensor in (*reversed(method.tensors), *method.tensors):
        formula = tensor.formula
        if formula is None or formula.reductions or tensor.private or not users[tensor]:
            continue
        repeats = _is_broadcast(tensor, formula)
        for user in list(users[tensor]):
            if not isinstance(user, Tensor) or (into := user.looped) is None:
                continue
            loads = [load for load in into.loads if load.tensor is tensor]
            if regions[user] != regions[tensor] or not _multiplied(into).isdisjoint(loads):
                continue
            alone = len(users[tensor]) == 1 and user.constant == tensor.constant
            if len(_parts(into.body)) > _MOST_PARTS:
                continue
            # Quantizing belongs with the layer before, whose result is then a quarter the size.
            narrows = bool(into.reductions and arguments_of(narrow, formula.body))
            if repeats or (alone and not narrows and _is_read_once(tensor, into, loads)):
                write_out(tensor, user, users)
        if not users[tensor]:
            for operand in tensor.operands:
                users[operand].discard(tensor)
    method.tidy()


def write_out(tensor: Tensor, user: Tensor, users: dict[Tensor, set[Step]]) -> None:
    def rule(part: Term) -> Expr | None:
        matches = isinstance(part, Load) and part.tensor is tensor
        return tensor.inlined(part.args[2:]) if matches else None

    user.map(lambda each: rewrite(each, rule))
    users[tensor].discard(user)
    for operand in tensor.operands:
        users[operand].add(user)


def fuse_epilogues(method: Method) -> None:
    """A pointwise tensor takes over the loops of the latest reduction that only it reads."""
    regions, users = method.regions(), users_of(method.steps)
    positions = {step: position for position, step in enumerate(method.steps)}
    for tensor in method.tensors:
        formula = tensor.formula
        if formula is None or formula.reductions:
            continue
        for load in sorted(formula.loads, key=lambda each: -positions[each.tensor]):
            source = load.tensor
            if source.formula is None or not source.formula.reductions or source.private:
                continue
            if (
                users[source] != {tensor}
                or sum(each.tensor is source for each in formula.loads) > 1
            ):
                continue
            if (regions[source], source.constant) != (regions[tensor], tensor.constant):
                continue
            fused = _fused(source, source.formula, formula, load)
            if fused is not None and len(_parts(fused.body)) <= 2 * _MOST_PARTS:
                tensor.definition, tensor.origin = fused, source.origin
                for operand in source.operands:
                    users[operand] = users[operand] - {source} | {tensor}
                break
    method.tidy()


def _fused(source: Tensor, producer: Formula, consumer: Formula, load: Load) -> Formula | None:
    """The consumer over the producer's axes, if its load reads each element exactly once."""
    read, written = flatten(load.indices, source.shape), flatten(producer.index, source.shape)
    strides = {axis: stride_along(read, axis) for axis in consumer.axes}
    order: list[Axis] = []
    while len(order) < len(strides):
        stride = size_of(order)
        axis = next((a for a, each in strides.items() if each == stride and a not in order), None)
        if axis is None:
            return None
        order.insert(0, axis)
    extents = [axis.extent for axis in order]
    if prod(extents) != source.count or read != flatten(order, extents):
        return None
    inverse = dict(zip(order, unflatten(written, extents), strict=True))
    moved = consumer.map(lambda each: substitute(each, inverse))
    body = term.replace(moved.body, substitute(load, inverse), cast(producer.body, load.dtype))
    return replace(producer, index=moved.index, body=body)
