"""Holds a program to its limits on work, loop trips and memory.

Code is added only to a method that could pass one: it has loops, or its sizes may be vast.
"""

from itertools import groupby

from rushlight.compiler.artifact import Port, Problem
from rushlight.compiler.dtypes import extremes
from rushlight.compiler.graph.expression import Reduce, as_expr
from rushlight.compiler.graph.index import Axis, Index, Symbol, prod, size_of, total, upper
from rushlight.compiler.graph.method import (
    Assign,
    Call,
    Guard,
    Jump,
    Method,
    Return,
    Routine,
    Step,
    Store,
    Tensor,
    stored_sources,
)
from rushlight.compiler.graph.term import find
from rushlight.compiler.schedule.plan import Plan
from rushlight.compiler.target import Target
from rushlight.errors import UnsupportedError
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import dtype_named
from rushlight.limits import Limits

_COUNTABLE = 1 << 62
# Packed weights may be wider than stored ones, or transformed, without counting as memory.
_WEIGHTS_GROWTH = 8


def meter(method: Method, limits: Limits, target: Target, file_name: str) -> None:
    where = f"{file_name}, method {method.name!r},"
    costs = {step: _work(step, target) for step in method.steps}
    most = sum(map(upper, costs.values()))
    loops = {method.steps[jump] for _, jump in method.loops()}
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
    _require_countable(step, [size_of(axes) for axes in nests], target)
    # A reduction runs only in the loops that change it.
    nests[1:] = (
        (*(a for a in each.free if isinstance(a, Axis)), *each.axes) for each in reductions
    )
    return total(size_of(axes) for axes in nests)


def _require_countable(tensor: Tensor, counts: list[Index], target: Target) -> None:
    """Kernels count iterations and bytes in the target's word."""
    sizes = (each.most_bytes for each in (tensor, *tensor.operands))
    if (most := max(*map(upper, counts), *sizes)) > extremes(target.word)[1]:
        raise UnsupportedError(
            f"{tensor.origin}: it may count to {most:,}, which is beyond a processor of "
            f"{8 * target.word.itemsize} bits; export with lower maxima"
        )


def check_memory(file: ProgramFile, plans: list[Plan], weight_bytes: int, limits: Limits) -> None:
    """Methods share one arena. Weights and payloads count where they far outgrow what is stored."""
    methods = [plan.method for plan in plans]
    held = sum(state.size for method in methods for state in method.states)
    for signature in (method.signature for method in methods):
        ports = (*signature.inputs, *signature.outputs, *(p for _, p in signature.mutations))
        held += sum(map(_port_bytes, ports))
    calls = (step for method in methods for step in method.steps if isinstance(step, Call))
    weight_bytes += sum(size for _, size in {call.callback.payload or (0, 0) for call in calls})
    external = {each.key: each.size for each in stored_sources(methods[-1]).values() if each.key}
    stored = len(file.data) + sum(external.values())
    arena = max(plan.arena.size + plan.scratch_bytes for plan in plans)
    needed = held + arena + max(weight_bytes - _WEIGHTS_GROWTH * stored, 0)
    limits.check("memory", needed, f"{file.name} needs {needed:,} bytes at its greatest sizes")


def _port_bytes(port: Port) -> int:
    """NumPy refuses even an empty array whose other sizes are vast."""
    if port.dtype is None:
        return 0
    return upper(prod(size or 1 for size in port.shape)) * dtype_named(port.dtype).itemsize
