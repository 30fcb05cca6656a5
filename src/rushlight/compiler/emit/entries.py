"""Each method as one function, which checks its sizes and runs its kernels in order.

A kernel takes (context, table, first task, end task, scratch). The table is constant, and says
where each operand lies as a slot of the context and an offset.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from llvmlite import ir

from rushlight.compiler.artifact import Callback, Entry, Port, Problem, Slot, Trace
from rushlight.compiler.dtypes import INT64, UINT8
from rushlight.compiler.emit import interrupts
from rushlight.compiler.emit.kernels.evaluator import Evaluator
from rushlight.compiler.emit.kernels.kernel import CpuKernel
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value, where
from rushlight.compiler.emit.objects import new_module
from rushlight.compiler.emit.tracing import add_marker, bytes_moved, weights_read
from rushlight.compiler.graph.index import Index, maximum, minimum, upper
from rushlight.compiler.graph.method import (
    Assign,
    Call,
    Effect,
    Guard,
    Jump,
    Label,
    Rescue,
    Return,
    Tensor,
)
from rushlight.compiler.schedule.kernel import Kernel
from rushlight.compiler.schedule.launches import Launch
from rushlight.compiler.schedule.nest import Lowering
from rushlight.compiler.schedule.plan import Dispatch, Plan
from rushlight.compiler.support import RAISED, Host
from rushlight.compiler.target import Target

# An entry runs each instruction once, and optimising it would cost more than all the kernels.
_UNOPTIMISED = ("noinline", "optnone")
_SMALL = ("optsize", "minsize")


class Emitter:
    """Adds methods to a module. They share its kernels."""

    def __init__(self, target: Target, traced: bool = False) -> None:
        self.module, self.target = new_module(target), target
        self.marker = add_marker(self.module, target) if traced else None
        self._functions: dict[object, Function] = {}
        self._dispatch = self._dispatcher() if target.threaded else None

    def run(
        self, caller: Function, group: list[Launch], tasks: Value, work: Value, backwards: bool
    ) -> None:
        """Have an entry run all the tasks of a group."""
        context, code = caller.parameters[0], self._function_for(group)
        table = _table(caller, group)
        if self._dispatch:
            caller.call(self._dispatch, context, caller.address_of(code), table, tasks, work)
            return
        scratch, count = caller.word(Pointer.at(context, INT64)[Slot.SCRATCH]), caller.word(tasks)
        if backwards:
            with caller.loop(0, count) as done:
                caller.call(code, context, table, count - done - 1, count - done, scratch)
        else:
            caller.call(code, context, table, 0, count, scratch)

    def run_polling(
        self, caller: Function, group: list[Launch], tasks: Value, work: Value, effort: Value
    ) -> Value:
        """As `run`, and gives whether a signal handler stopped it."""
        code = caller.address_of(self._function_for(group))
        if interrupts.may_have_long_tasks(group[0], self.target):
            polling = caller.address_of(self._function_for(group, interrupts.PollingKernel))
            code = where(effort / interrupts.LONG_TASK >= tasks, polling, code)
        arguments = caller.parameters[0], code, _table(caller, group), tasks, work, effort
        return caller.call(self._polling_dispatch, *arguments).ne(0)

    @cached_property
    def _polling_dispatch(self) -> Function:
        assert self._dispatch
        return interrupts.add_polling_dispatcher(self.module, self.target, self._dispatch)

    def _function_for(self, group: list[Launch], kind: type[Function] = Function) -> Function:
        """For several kernels, a function that runs the same share of each."""
        members = tuple((each.kernel, len(each.operands.tensors), each.tasks) for each in group)
        if len(members) == 1:
            return self._kernel(*members[0][:2], kind)
        if (members, kind) not in self._functions:
            function = Function(self.module, self.target, f"group.{len(self._functions)}", 5)
            self._functions[members, kind] = function
            context, table, begin, end, scratch = function.parameters
            code = Evaluator(function, Pointer.at(context, INT64), (), lambda *failure: None)
            for kernel, operand_count, tasks in members:
                share = (n * code.word(tasks) / code.word(_shares(group)) for n in (begin, end))
                member = self._kernel(kernel, operand_count, kind)
                function.call(member, context, table, *share, scratch)
                table += 2 * self.target.word.itemsize * operand_count
            function.finish()
        return self._functions[members, kind]

    def _kernel(self, kernel: Kernel, operand_count: int, kind: type[Function]) -> Function:
        assert isinstance(kernel, CpuKernel)
        if (kernel, kind) not in self._functions:
            name = f"{kernel.name}.{len(self._functions)}"
            function = self._functions[kernel, kind] = kind(self.module, self.target, name, 5)
            context = Pointer.at(function.parameters[0], INT64)
            table = Pointer.at(function.parameters[1], self.target.word)
            begin, end, scratch = function.parameters[2:]
            operands = [
                function.word(context[table[2 * n]]) + table[2 * n + 1]
                for n in range(operand_count)
            ]

            def fail(number: int, details: Sequence[Value]) -> None:
                context[Slot.FAILURE] = number
                _record(context, details)

            code = Evaluator(function, context, operands, fail)
            with code.tasks(kernel.tasks, begin, end) as task:
                kernel.emit(code, task, Pointer.at(scratch, UINT8))
            function.finish()
        return self._functions[kernel, kind]

    def _dispatcher(self) -> Function:
        function = Function(self.module, self.target, "dispatch", 5)
        address, kernel, table, tasks, work = function.parameters
        context = Pointer.at(address, INT64)
        is_large = work >= self.target.machine.sharing_instructions
        with function.when(is_large & (tasks > 1) & (context[Slot.THREADS] > 1)):
            function.call(context[Slot.PARALLEL], address, kernel, table, tasks, returns=INT64)
            function.finish()
        with function.when(tasks > 0):
            function.call(kernel, address, table, 0, tasks, context[Slot.SCRATCH], returns=INT64)
        function.finish()
        return function


def _table(caller: Function, group: list[Launch]) -> Value:
    return caller.table([word for each in group for word in each.operands.addresses()])


def _shares(group: list[Launch]) -> Index:
    return group[0].tasks if len(group) == 1 else maximum(group[0].tasks, 1)


def _record(context: Pointer, details: Sequence[Value]) -> None:
    for number, detail in enumerate(details):
        context[Slot.DETAIL + number] = detail.astype(INT64)


def _tensor_ports(ports: Any) -> Iterator[Port]:
    for port in ports:
        if not isinstance(port, Port):
            yield from _tensor_ports(port)
        elif port.dtype is not None:
            yield port


class EntryWriter:
    def __init__(self, emitter: Emitter, plan: Plan, symbol: str) -> None:
        self._emitter, self._plan, self._method, self._symbol = emitter, plan, plan.method, symbol
        self._function = Function(emitter.module, emitter.target, symbol, 1, public=True)
        for attribute in _SMALL if emitter.target.machine.prefers_small_code else _UNOPTIMISED:
            self._function.llvm.attributes.add(attribute)
        self._context = Pointer.at(self._function.parameters[0], INT64)
        self._problems: list[Problem] = []
        self._callbacks: list[Callback] = []
        self._status = Variable(self._function.word(0))
        self._labels: dict[Label, ir.Block] = defaultdict(self._function.label)
        self._rescue: ir.Block | None = None
        self._trace = Trace(plan.method.slots, ()) if emitter.marker else None

    def write(self) -> Entry:
        plan, method = self._plan, self._method
        self._context[Slot.FAILURE] = 0
        self._mark("", "")
        for step in plan.steps:
            self._step(step)
        self._function.finish()
        usual = [kernel for kernel in plan.kernels if not kernel.is_alternative]
        most_work = max((upper(kernel.work) for kernel in plan.kernels), default=0)
        return Entry(
            symbol=self._symbol,
            slots=method.slots + 2 * bool(self._trace),
            arena_bytes=plan.arena.size,
            scratch_bytes=plan.scratch_bytes,
            problems=tuple(self._problems),
            callbacks=tuple(self._callbacks),
            signature=method.signature,
            states=tuple(method.states),
            multiply_adds=sum(upper(kernel.multiply_adds) for kernel in usual),
            weight_bytes=plan.weight_bytes,
            kernels=tuple(kernel.name for kernel in usual),
            fullest=plan.arena.fullest,
            shares_work=most_work >= self._emitter.target.machine.sharing_instructions,
            trace=self._trace,
        )

    def _step(self, step: Dispatch | Effect) -> None:
        if isinstance(step, Dispatch):
            self._launch(step)
        elif isinstance(step, Guard):
            holds, *details = self._evaluate(step.value, *step.details)
            with self._function.when(~holds):
                self._fail(step.problem, details)
        elif isinstance(step, Assign):
            (self._context[step.symbol.slot],) = self._evaluate(step.value)
        elif isinstance(step, Call):
            self._call(step)
        elif isinstance(step, Label):
            self._function.place(self._labels[step])
        elif isinstance(step, Jump):
            (stays,) = self._evaluate(step.value)
            with self._function.when(~stays):
                self._function.jump(self._labels[step.label])
        elif isinstance(step, Rescue):
            self._rescue = self._labels[step.label]
        elif isinstance(step, Return):
            self._function.finish(self._status.get())
            self._function.place(self._function.label())

    def _mark(
        self, name: str, origin: str, multiply_adds: Index = 0, moved: Index = 0, weights: int = 0
    ) -> None:
        if self._trace and self._emitter.marker:
            words, span = (self._context + self._trace.slot).address(), len(self._trace.spans)
            work = self._evaluate(multiply_adds, moved)
            self._function.call(self._emitter.marker, words, span, *work)
            slot, spans, sizes = self._trace
            self._trace = Trace(slot, (*spans, (name, origin)), (*sizes, weights))

    def _fail(self, problem: Problem, details: Sequence[Value]) -> None:
        self._problems.append(problem)
        _record(self._context, details)
        self._stop(len(self._problems))

    def _stop(self, status: Value | int) -> None:
        if self._rescue is None:
            self._function.finish(status)
        else:
            self._status.set(self._function.word(status))
            self._context[Slot.FAILURE] = 0
            self._function.jump(self._rescue)

    def _addresses(self, lowering: Lowering) -> list[Value]:
        words = lowering.addresses()
        return [self._context[slot] + n for slot, n in zip(words[::2], words[1::2], strict=True)]

    def _evaluate(self, *terms: Any) -> list[Value]:
        lowering = Lowering()
        lowered = [lowering.lowered(term) for term in terms]
        problems = list(lowering.problems)
        code = Evaluator(
            self._function,
            self._context,
            self._addresses(lowering),
            lambda number, details: self._fail(problems[number - 1], details),
        )
        return [code.value(term) for term in lowered]

    def _launch(self, step: Dispatch) -> None:
        function, group = self._function, step.launches
        kernel, operands, tasks = group[0]
        self._run(step, *self._evaluate(_shares(group), kernel.work))
        if self._trace:
            result, runs = group[0].result, minimum(tasks, 1)
            with function.when(self._evaluate(runs)[0] > 0):
                moved = bytes_moved(result), weights_read(operands.tensors)
                self._mark(kernel.name, result.origin, kernel.multiply_adds, *moved)
        if operands.problems:
            failure = self._context[Slot.FAILURE]
            with function.when(failure.ne(0)):
                self._stop(failure + len(self._problems))
            self._problems += operands.problems

    def _run(self, step: Dispatch, tasks: Value, work: Value) -> None:
        self._emitter.run(self._function, step.launches, tasks, work, step.backwards)

    def _call(self, call: Call) -> None:
        ports = _tensor_ports((call.callback.arguments, call.callback.results))
        tensor: Tensor
        for port, tensor in zip(ports, call.tensors + call.results, strict=True):
            lowering = Lowering()
            lowering.read(tensor, (0,) * tensor.rank)
            (self._context[port.slot],) = self._addresses(lowering)
        host, number = interrupts.host_of(self._context), len(self._callbacks)
        raised = self._function.call(host[Host.CALL_BACK], host, number, returns=INT64)
        with self._function.when(raised.ne(0)):
            self._stop(RAISED)
        self._callbacks.append(call.callback)
        self._mark(call.callback.name, call.callback.origin)
