"""Chooses whether a short call uses the pool, by timing both ways from time to time.

No rule can know whether other cores pay on work of microseconds. It depends on how far apart they
are, on what else they run, and on whether the workers have gone to sleep since the last call.
Either way runs the same tasks, so the choice never changes an answer. Times are in nanoseconds.
"""

from enum import IntEnum

from llvmlite import ir

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.values import Value, where
from rushlight.compiler.graph.primitives.maths import at_most
from rushlight.compiler.support import Habit, Pace
from rushlight.compiler.target import Target

CHOOSE, LEARN = "rushlight_choose", "rushlight_learn"

_PAUSE = 40_000
"""About as long as a worker spins."""
_SHORT = 200_000
"""A call that takes longer with the pool is never tried without it."""
_WINDOW, _FEWEST_CALLS = 300_000, 6
_PATIENCE = 64
"""The time between trials, as a multiple of what the last one lost."""
_LEAST_WAIT, _MOST_WAIT = 32 * _WINDOW, 500_000_000


class _Phase(IntEnum):
    WAITING = 0
    TIMING = 1
    WARMING = 2
    """This phase and the next take the other way. Workers must wake, and caches fill."""
    TRYING = 3


def add_pacing(module: ir.Module, target: Target) -> tuple[Function, Function, Function]:
    """What comes before a call, what comes after it, and a stand-in for the pool."""
    return (
        _choose(Function(module, target, CHOOSE, 3, public=True)),
        _learn(Function(module, target, LEARN, 2, public=True)),
        _alone(Function(module, target, "alone", 4)),
    )


def _is_late(pace: Pointer) -> Value:
    return pace[Pace.STARTED] - pace[Pace.ENDED] > _PAUSE


def _habit(pace: Pointer) -> Pointer:
    return pace + Pace.HABITS + _is_late(pace).astype(INT64) * len(Habit)


def _is_alone(habit: Pointer) -> Value:
    return habit[Habit.ALONE].ne((habit[Habit.PHASE] >= _Phase.WARMING).astype(INT64))


def _choose(function: Function) -> Function:
    """(pace, now, a digest of the shapes): 1 if this call should run alone."""
    address, now, shapes = function.parameters
    pace = Pointer.at(address, INT64)
    pace[Pace.STARTED] = now
    habit = _habit(pace)
    with function.when(habit[Habit.SHAPES].ne(shapes)):
        for word in Habit:
            habit[word] = 0
        habit[Habit.SHAPES] = shapes
    function.finish(_is_alone(habit).astype(INT64))
    return function


def _learn(function: Function) -> Function:
    """(pace, now): count the call that has just ended."""
    address, now = function.parameters
    pace = Pointer.at(address, INT64)
    habit = _habit(pace)
    taken = now - pace[Pace.STARTED]
    spent, calls = habit[Habit.SPENT] + taken, habit[Habit.CALLS] + 1
    slowest = where(taken > habit[Habit.SLOWEST], taken, habit[Habit.SLOWEST])
    # Calls after a pause are few, and warm nothing for the next.
    window = where(_is_late(pace), 0, function.constant(_WINDOW))
    habit[Habit.SLOWEST] = slowest
    pace[Pace.ENDED], habit[Habit.SPENT], habit[Habit.CALLS] = now, spent, calls
    with function.when((spent >= habit[Habit.WAIT] + window) & (calls >= _FEWEST_CALLS)):
        # The slowest call may only have been interrupted.
        mean = (spent - slowest) / (calls - 1)
        # The pool must win clearly, above all after a pause, when times scatter.
        margin = where(_is_alone(habit), 0, where(_is_late(pace), mean / 6, mean / 50))
        _end_phase(function, habit, mean + margin, calls)
    function.finish()
    return function


def _end_phase(function: Function, habit: Pointer, mean: Value, calls: Value) -> None:
    phase = habit[Habit.PHASE]
    habit[Habit.PHASE] = (phase + 1) % len(_Phase)
    habit[Habit.SPENT] = habit[Habit.CALLS] = habit[Habit.SLOWEST] = habit[Habit.WAIT] = 0
    with function.when(phase.eq(_Phase.TIMING)):
        habit[Habit.USUAL] = mean
        with function.when(habit[Habit.ALONE].eq(0) & (mean > _SHORT)):
            habit[Habit.PHASE] = _Phase.WAITING
    with function.when(phase.eq(_Phase.TRYING)):
        lost = (mean - habit[Habit.USUAL]) * calls * 2  # in this phase, and in warming
        habit[Habit.ALONE] = habit[Habit.ALONE] ^ (lost < 0).astype(INT64)
        # Waits grow by steps, so that one unlucky trial does not settle the matter for long.
        wait = at_most(at_most(lost * _PATIENCE, 4 * habit[Habit.LAST_WAIT]), _MOST_WAIT)
        habit[Habit.WAIT] = habit[Habit.LAST_WAIT] = where(lost < 0, 0, wait) + _LEAST_WAIT


def _alone(function: Function) -> Function:
    """(context, kernel, table, tasks): run all the tasks on this thread."""
    context, kernel, table, tasks = function.parameters
    scratch = Pointer.at(context, INT64)[Slot.SCRATCH]
    function.call(kernel, context, table, 0, tasks, scratch, returns=INT64)
    function.finish()
    return function
