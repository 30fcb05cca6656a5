"""Where a long call polls for Ctrl-C and other signals.

It polls after each large kernel, between slices of a very large one, now and then in a loop, and
inside a task that is long in itself. Effort is counted in instructions, roughly.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from rushlight.compiler.artifact import Slot
from rushlight.compiler.dtypes import INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable, stack_array
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.index import Index, Symbol, upper
from rushlight.compiler.graph.method import Routine
from rushlight.compiler.graph.primitives.maths import at_least, at_most
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.schedule.kernel import thread_count
from rushlight.compiler.schedule.launches import Launch
from rushlight.compiler.support import Host
from rushlight.compiler.target import Target

WORTH_POLLING = 1 << 18
"""The effort of a kernel beside which reading the clock costs nothing."""
STEPS_BETWEEN_POLLS = 1024
"""In a loop, whose kernels may all be too small to poll."""
LONG_TASK = 1 << 28
_SLICE = 1 << 26
"""The effort of each thread between two polls."""
_ITERATIONS_BETWEEN_POLLS = 1 << 16
# A routine's work is counted as a few passes over its row, where a sort makes dozens.
_ROUTINE_PASSES = 32


def host_of(context: Pointer) -> Pointer:
    return Pointer.at(context[Slot.HOST], INT64)


def is_interrupted(context: Pointer) -> Value:
    return context.function.call(host_of(context)[Host.POLL], context, returns=INT64).ne(0)


def effort_of(launch: Launch) -> Index:
    routine = launch.result.definition
    passes = _ROUTINE_PASSES * routine.sweeps if isinstance(routine, Routine) else 1
    return launch.kernel.work * passes


def may_have_long_tasks(launch: Launch, target: Target) -> bool:
    threads, tasks = thread_count(target), launch.kernel.task_count
    on_one_thread = substitute(tasks, {threads: 1}) if isinstance(threads, Symbol) else tasks
    return upper(effort_of(launch)) > LONG_TASK * max(upper(on_one_thread), 1)


def add_polling_dispatcher(module: ir.Module, target: Target, dispatch: Function) -> Function:
    """(context, kernel, table, tasks, work, effort): as `dispatch`, and 1 if it was interrupted."""
    shifted = _shifted(Function(module, target, "shifted", 5))
    function = Function(module, target, "dispatch_polling", 6)
    address, kernel, table, tasks, work, effort = function.parameters
    context = Pointer.at(address, INT64)
    with function.when((effort < WORTH_POLLING) | (tasks <= 0)):
        function.finish(function.call(dispatch, address, kernel, table, tasks, work))
    with function.when(host_of(context)[Host.DUE].eq(0)):
        is_interrupted(context)  # The first poll only starts the clock.
    size = at_least(_SLICE / at_least(effort / tasks, 1), 1) * context[Slot.THREADS]
    record = stack_array(function, INT64, 3)
    with function.loop(0, (tasks + size - 1) / size) as number:
        record[0], record[1], record[2] = kernel, table, number * size
        count = at_most(tasks - number * size, size)
        function.call(
            dispatch, address, function.address_of(shifted), record.address(), count, work
        )
        with function.when(is_interrupted(context)):
            function.finish(1)
    function.finish()
    return function


def _shifted(function: Function) -> Function:
    """A kernel whose table holds another kernel, that one's table, and the task to count from."""
    context, address, begin, end, scratch = function.parameters
    kernel, table, first = (Pointer.at(address, INT64)[word] for word in range(3))
    function.call(kernel, context, table, first + begin, first + end, scratch, returns=INT64)
    function.finish()
    return function


class PollingKernel(Function):
    """A kernel's function that counts the iterations of its loops, and returns if interrupted."""

    def __init__(self, module: ir.Module, target: Target, name: str, parameters: int) -> None:
        super().__init__(module, target, name, parameters)
        self._iterations = Variable(self.constant(0))

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int) -> Iterator[Value]:
        """It runs in blocks, so that an innermost loop's body stays as it is."""
        dtype = next((each.dtype for each in (start, stop) if isinstance(each, Value)), INT64)
        first, end = (self.value(each, dtype).astype(INT64) for each in (start, stop))
        size = _ITERATIONS_BETWEEN_POLLS
        with super().loop(0, (end - first + size - 1) / size) as block:
            low = first + block * size
            high = at_most(low + size, end)
            with super().loop(low.astype(dtype), high.astype(dtype)) as counter:
                yield counter
            self._count(high - low)

    @contextmanager
    def forever(self) -> Iterator[ir.Block]:
        with super().forever() as after:
            self._count(1)
            yield after

    def _count(self, iterations: Value | int) -> None:
        self._iterations.set(self._iterations.get() + iterations)
        with self.when(self._iterations.get() >= _ITERATIONS_BETWEEN_POLLS):
            self._iterations.set(0)
            with self.when(is_interrupted(Pointer.at(self.parameters[0], INT64))):
                self.finish()
