"""Holds a program to its limits on work, loop trips and memory.

Code is added only to a method that could pass one: it has loops, or its sizes may be vast.
"""

from itertools import groupby

from rushlight.compiler.artifact import Entry, Port, Problem, Source
from rushlight.compiler.dtypes import extremes
from rushlight.compiler.ir.expression import Reduce, as_expr
from rushlight.compiler.ir.graph import (
    Assign,
    Guard,
    Jump,
    Label,
    Method,
    Return,
    Routine,
    Step,
    Store,
    Tensor,
)
from rushlight.compiler.ir.index import Axis, Index, Symbol, product, total, upper
from rushlight.compiler.ir.term import find
from rushlight.compiler.target import Target
from rushlight.errors import UnsupportedError
from rushlight.formats.scalar_types import dtype_named
from rushlight.limits import Limits

_COUNTABLE = 1 << 62
# Packed weights may be wider than stored ones, or transformed, without counting as memory.
_WEIGHTS_GROWTH = 8


def meter(method: Method, limits: Limits, target: Target, file_name: str) -> None:
    where = f"{file_name}, method {method.name!r},"
    costs = {step: _work(step, target) for step in method.steps}
    most = sum(map(upper, costs.values()))
    loops = _backward_jumps(method)
    if most <= limits.work and not loops:
        return
    branches = any(isinstance(step, Jump) for step in method.steps)
    certain = 0 if branches else sum(cost for cost in costs.values() if isinstance(cost, int))
    limits.check("work", certain, f"{where} takes {certain:,} operations")
    if most >= _COUNTABLE:
        limits.check("work", most, f"{where} may take {most:.1e} operations")
    work = _Allowance(method, limits, "work", "the call takes too many operations")
    trips = _Allowance(method, limits, "loop_trips", "the call's loops do not end")
    steps: list[Step] = [work.filled(), trips.filled()]
    returned = False  # what follows a return undoes a failed call, and must run
    for computes, group in groupby(method.steps, lambda step: isinstance(step, Tensor)):
        run = list(group)
        if computes and not returned:
            steps += work.spent(total(costs[step] for step in run))
        for step in run:
            steps += trips.spent(1) if step in loops else []
            steps.append(step)
            returned |= isinstance(step, Return)
    method.steps = steps


class _Allowance:
    """A word of the context that counts down."""

    def __init__(self, method: Method, limits: Limits, name: str, fault: str) -> None:
        self._limit = getattr(limits, name)
        self._left = Symbol(method.new_slot(), -_COUNTABLE, _COUNTABLE)
        self._problem = Problem(f"method {method.name!r}", (f"{fault}, {limits.advice(name)}",))

    def filled(self) -> Step:
        return Assign(as_expr(self._limit), self._left)

    def spent(self, amount: Index) -> list[Step]:
        left = as_expr(self._left)
        return [Guard(left >= amount, self._problem), Assign(left - amount, self._left)]


def _backward_jumps(method: Method) -> set[Step]:
    labels: set[Step] = set()
    jumps: set[Step] = set()
    for step in method.steps:
        if isinstance(step, Label):
            labels.add(step)
        elif isinstance(step, Jump) and step.label in labels:
            jumps.add(step)
    return jumps


def _work(step: Step, target: Target) -> Index:
    if not isinstance(step, Tensor):
        stored = step.tensors if isinstance(step, Store) else ()
        return total(tensor.count for tensor in stored)
    if isinstance(routine := step.definition, Routine):
        _require_countable(step, [step.count], target)
        return total(each.count for each in (step, *routine.operands)) * routine.sweeps
    if (formula := step.looped) is None:
        return 0
    reductions = find(Reduce, formula.body)
    nests = [formula.axes, *(each.axes for each in reductions)]
    _require_countable(step, [product(axis.extent for axis in axes) for axes in nests], target)
    # A reduction runs only in the loops that change it.
    nests[1:] = (
        (*(a for a in each.free if isinstance(a, Axis)), *each.axes) for each in reductions
    )
    return total(product(axis.extent for axis in axes) for axes in nests)


def _require_countable(tensor: Tensor, counts: list[Index], target: Target) -> None:
    """Kernels count iterations and bytes in the target's word."""
    sizes = (each.most_bytes for each in (tensor, *tensor.operands))
    if (most := max(*map(upper, counts), *sizes)) > extremes(target.word)[1]:
        raise UnsupportedError(
            f"{tensor.origin}: it may count to {most:,}, which is beyond a processor of "
            f"{8 * target.word.itemsize} bits; export with lower maxima"
        )


def memory_needed(entries: list[Entry], weight_bytes: int, stored_bytes: int) -> int:
    """Methods share one arena. Weights and payloads count where they far outgrow what is stored."""
    held = sum(state.size for entry in entries for state in entry.states)
    for signature in (entry.signature for entry in entries):
        ports = (*signature.inputs, *signature.outputs, *(p for _, p in signature.mutations))
        held += sum(map(_port_bytes, ports))
    weight_bytes += sum(
        size for _, size in {c.payload or (0, 0) for e in entries for c in e.callbacks}
    )
    arena = max(entry.arena_bytes + entry.scratch_bytes for entry in entries)
    return held + arena + max(weight_bytes - _WEIGHTS_GROWTH * stored_bytes, 0)


def external_bytes(sources: dict[int, Source]) -> int:
    return sum({each.key: each.size for each in sources.values() if each.key}.values())


def _port_bytes(port: Port) -> int:
    """NumPy refuses even an empty array whose other sizes are vast."""
    if port.dtype is None:
        return 0
    return upper(product(size or 1 for size in port.shape)) * dtype_named(port.dtype).itemsize
